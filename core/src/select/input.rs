//! Names as people type them.

use std::net::IpAddr;

use ipnet::IpNet;
use tautline_transport::{Profile, Spec};

use super::list::{ProviderList, words};
use super::spelling::{printable, unknown};

/// A flag, variable or setting that cannot be understood.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InputError(String);

impl InputError {
    pub(crate) fn new(message: String) -> Self {
        Self(printable(message))
    }
}

/// Finds a built-in profile by its name, in any letter case.
///
/// # Errors
///
/// If there is none. It suggests the nearest name.
pub fn parse_profile(name: &str) -> Result<Profile, InputError> {
    let name = name.trim().to_lowercase().replace('_', "-");
    let found = Profile::ALL.iter().find(|profile| profile.name == name);
    found.copied().ok_or_else(|| {
        let known: Vec<_> = Profile::ALL.iter().map(|profile| profile.name).collect();
        InputError(unknown("profile", &name, &known))
    })
}

/// Finds the providers of a list such as `tcp,udp` or `^shm` in `specs`.
///
/// # Errors
///
/// If a name is misspelt, or the list includes only what libfabric alone has.
pub fn parse_providers(list: &str, specs: &[Spec]) -> Result<Vec<Spec>, InputError> {
    let Some(list) = ProviderList::parse(list, "the list", false) else {
        return Ok(specs.to_vec());
    };
    let admission = list.resolve(specs).map_err(InputError)?;
    let mut admitted = admission.order(specs, true);
    admitted.retain(|spec| admission.admits(spec.name));
    Ok(admitted)
}

/// What `-d` says: devices to use, devices to leave out, or both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct DeviceList {
    pub text: String,
    pub included: Vec<DeviceName>,
    pub excluded: Vec<DeviceName>,
}

impl DeviceList {
    /// A list without names is no list.
    pub fn parse(text: &str, source: &'static str) -> Option<Self> {
        let (mut included, mut excluded) = (Vec::new(), Vec::new());
        for (word, is_excluded) in words(text) {
            let names = if is_excluded {
                &mut excluded
            } else {
                &mut included
            };
            names.push(DeviceName::new(word, source));
        }
        (included.len() + excluded.len() > 0).then(|| Self {
            text: text.trim().to_owned(),
            included,
            excluded,
        })
    }
}

/// One name in such a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct DeviceName {
    pub text: String,
    /// The addresses that it covers, if it is an address or a subnet.
    pub subnet: Option<IpNet>,
    pub source: &'static str,
}

impl DeviceName {
    fn new(text: &str, source: &'static str) -> Self {
        let address = text.trim_matches(['[', ']']).parse::<IpAddr>();
        Self {
            text: text.to_owned(),
            subnet: address.map(IpNet::from).or_else(|_| text.parse()).ok(),
            source,
        }
    }
}
