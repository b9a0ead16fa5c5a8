//! What the user asks of selection.

use std::collections::BTreeMap;

use tautline_transport::{Caps, Profile};

use super::environment::{self, ALLOW_BETA, DEVICE, FI_PROVIDER, PROVIDER};
use super::input::{DeviceList, InputError};
use super::list::ProviderList;

/// Which providers and devices may be used, and what they must be able to do.
///
/// ```
/// use tautline::select::{Caps, Request};
///
/// let request = Request::new().providers("^udp").require(Caps::TAGGED).with_env()?;
/// # Ok::<(), tautline::select::InputError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Request {
    pub(super) providers: Option<ProviderList>,
    pub(super) device: Option<DeviceList>,
    pub(super) required: Caps,
    pub(super) preferred: Caps,
    pub(super) profiles: Vec<Profile>,
    pub(super) allow_beta: Option<bool>,
    pub(super) loopback_only: bool,
    ignores_fi_provider: bool,
    pub(super) warnings: Vec<String>,
}

impl Request {
    /// Asks for the best stable providers, whatever the environment says.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the environment asks for. Later settings replace the variables'.
    ///
    /// # Errors
    ///
    /// As [`with_env`](Self::with_env).
    pub fn from_env() -> Result<Self, InputError> {
        Self::new().with_env()
    }

    /// Takes from the environment whatever has not been set.
    ///
    /// # Errors
    ///
    /// If `TAUTLINE_ALLOW_BETA` is neither a yes nor a no. Names are checked later, by selection.
    pub fn with_env(self) -> Result<Self, InputError> {
        self.fill_from(&environment::variables())
    }

    /// Like [`with_env`](Self::with_env), with these variables in place of the process's.
    ///
    /// # Errors
    ///
    /// As [`with_env`](Self::with_env).
    pub fn with_variables<'a>(
        self,
        set: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, InputError> {
        self.fill_from(&environment::non_empty(set))
    }

    fn fill_from(mut self, variables: &BTreeMap<String, String>) -> Result<Self, InputError> {
        let list = |name, filter| ProviderList::parse(variables.get(name)?, name, filter);
        self.providers = (self.providers)
            .or_else(|| list(PROVIDER, false))
            .or_else(|| list(FI_PROVIDER, true).filter(|_| !self.ignores_fi_provider));
        self.device = (self.device).or_else(|| DeviceList::parse(variables.get(DEVICE)?, DEVICE));
        if let (None, Some(value)) = (self.allow_beta, variables.get(ALLOW_BETA)) {
            let unclear = || InputError::new(format!("{ALLOW_BETA} is {value:?}; use 1 or 0"));
            self.allow_beta =
                Some(tautline_transport::os::parse_switch(value).ok_or_else(unclear)?);
        }
        let near_misses = variables.keys().filter_map(|n| environment::near_miss(n));
        self.warnings = near_misses.collect();
        Ok(self)
    }

    /// Sets the providers to use, as a comma list in order of preference, or `^` and those not to
    /// use. A blank list changes nothing.
    pub fn providers(mut self, list: &str) -> Self {
        self.providers = ProviderList::parse(list, "the provider list", false).or(self.providers);
        self
    }

    /// Sets the device, by any of its names: `mlx5_0`, `mlx5_0:1`, `eth0`, a PCI address, an IP
    /// address or a subnet. It may also be a comma list, or `^` and the devices not to use. A blank
    /// name changes nothing.
    pub fn device(mut self, name: &str) -> Self {
        self.device = DeviceList::parse(name, "the request").or(self.device);
        self
    }

    /// Adds capabilities that every provider used must have.
    pub fn require(mut self, caps: Caps) -> Self {
        self.required |= caps;
        self
    }

    /// Adds capabilities that outweigh priority, but are dropped if no usable provider has them.
    pub fn prefer(mut self, caps: Caps) -> Self {
        self.preferred |= caps;
        self
    }

    /// Adds a profile's capabilities and limits.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.profiles.push(profile);
        self.require(profile.required).prefer(profile.preferred)
    }

    /// Lets beta providers compete without being named.
    pub fn allow_beta(mut self, allow: bool) -> Self {
        self.allow_beta = Some(allow);
        self
    }

    /// Keeps socket providers on loopback unless a device is named, for jobs on one host.
    pub fn loopback_only(mut self, only: bool) -> Self {
        self.loopback_only = only;
        self
    }

    /// Whether it names providers to use, beyond any to exclude.
    pub fn names_providers(&self) -> bool {
        self.providers.as_ref().is_some_and(ProviderList::includes)
    }

    /// Whether it names devices to use, beyond any to exclude.
    pub fn names_device(&self) -> bool {
        self.device
            .as_ref()
            .is_some_and(|list| !list.included.is_empty())
    }

    /// Whether it requires or prefers all of these capabilities.
    pub fn wants(&self, caps: Caps) -> bool {
        (self.required | self.preferred).contains(caps)
    }

    /// Leaves out `FI_PROVIDER`, whether the environment has been read yet or not. Inside libfabric
    /// it is the filter that let our plug-in be loaded.
    pub fn ignore_fi_provider(mut self) -> Self {
        self.ignores_fi_provider = true;
        self.providers.take_if(|list| list.filter);
        self
    }
}
