//! Asking libfabric for one provider on one device.

use std::ffi::{CStr, CString};
use std::net::SocketAddr;
use std::ptr::{null, null_mut};

use tautline_abi::libfabric::*;
use tautline_transport::{OpenError, Setup};

use super::library::Library;

/// An `fi_info` that libfabric allocated, with all its attribute structures.
pub(super) struct Offer {
    pub library: &'static Library,
    pub info: *mut fi_info,
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: it came from this library, and nothing else frees it.
        unsafe { (self.library.freeinfo)(self.info) };
    }
}

impl Offer {
    /// The provider's offer of `caps`. One that runs over IP is to listen `at` an address.
    pub fn find(
        library: &'static Library,
        setup: &Setup,
        caps: u64,
        at: Option<SocketAddr>,
    ) -> Result<Self, OpenError> {
        let name = setup.spec.name;
        let hints = Self::hints(library, name, caps)?;
        let text = |value: String| CString::new(value).unwrap_or_default();
        let node = at.map(|at| match at {
            SocketAddr::V6(at) if at.scope_id() != 0 => {
                text(format!("{}%{}", at.ip(), at.scope_id()))
            }
            _ => text(at.ip().to_string()),
        });
        let service = at.map(|at| text(at.port().to_string()));
        let [node, service] =
            [&node, &service].map(|text| text.as_deref().map_or(null(), CStr::as_ptr));
        // Selection has already applied FI_PROVIDER, if the user meant it for us.
        let flags = OFI_GETINFO_HIDDEN | at.map_or(0, |_| FI_SOURCE);
        let mut info = null_mut();
        // SAFETY: the hints have their domain attributes, and they and the strings outlive the call.
        let mut ask = |control_progress| unsafe {
            (*(*hints.info).domain_attr).control_progress = control_progress;
            (library.getinfo)(library.api(), node, service, flags, hints.info, &mut info)
        };
        // The promise that no two calls overlap spares each poll a lock, where it is understood.
        let unified =
            (library.version() >= version(2, 0)).then(|| ask(FI_PROGRESS_CONTROL_UNIFIED));
        let status = unified
            .filter(|status| *status == 0)
            .unwrap_or_else(|| ask(0));
        if status == -FI_ENODATA {
            return Err(OpenError(format!(
                "{} has no `{name}` provider that serves {}; see `fi_info -p {name}`, and \
                 FI_LOG_LEVEL=warn for its reasons",
                library.release(),
                setup.device
            )));
        }
        library.check("fi_getinfo", status)?;
        Self { library, info }.pick(at.is_none().then_some(&setup.device.name))
    }

    fn hints(library: &'static Library, provider: &str, caps: u64) -> Result<Self, OpenError> {
        let hints = Self::copy(library, null())?;
        let provider = CString::new(provider).unwrap_or_default();
        // SAFETY: a fresh `fi_info` has every attribute structure, and frees the name with `free`.
        unsafe {
            let info = hints.info;
            (*info).caps = caps;
            // `efa` would otherwise reach this host through `shm`, whose reads no NIC answers.
            if &*provider == c"efa" {
                (*info).caps |= FI_REMOTE_COMM;
            }
            (*info).mode = FI_CONTEXT | FI_CONTEXT2;
            (*(*info).ep_attr).r#type = FI_EP_RDM;
            (*(*info).tx_attr).msg_order = FI_ORDER_SAS;
            (*(*info).rx_attr).msg_order = FI_ORDER_SAS;
            // Naming the provider also keeps libfabric from calling Tautline's own plug-in.
            (*(*info).fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            let domain = (*info).domain_attr;
            (*domain).threading = FI_THREAD_DOMAIN;
            (*domain).data_progress = FI_PROGRESS_MANUAL;
            (*domain).resource_mgmt = FI_RM_ENABLED;
            (*domain).mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_ENDPOINT;
            // The keys that `cxi` makes open all of its cached memory, and outlast their MRs.
            if &*provider != c"cxi" {
                (*domain).mr_mode |= FI_MR_PROV_KEY;
            }
        }
        Ok(hints)
    }

    fn copy(library: &'static Library, from: *const fi_info) -> Result<Self, OpenError> {
        // SAFETY: the callers pass null, for an empty one, or an entry of a live list.
        let info = unsafe { (library.dupinfo)(from) };
        library.check("fi_dupinfo", if info.is_null() { FI_ENOMEM } else { 0 })?;
        Ok(Self { library, info })
    }

    /// Whether the provider goes through the kernel's sockets, as `psm3` can.
    pub fn uses_sockets(&self) -> bool {
        self.fabric().starts_with(b"TCP-") || self.fabric().starts_with(b"UDP-")
    }

    /// Whether it is `psm3` over TCP, where a send to a dead peer fails at once and raises `SIGPIPE`.
    pub fn is_psm3_over_tcp(&self) -> bool {
        self.fabric().starts_with(b"TCP-")
    }

    fn fabric(&self) -> &[u8] {
        // SAFETY: every offer has its fabric attributes, whose name is null or a string.
        let name = unsafe {
            let name = (*(*self.info).fabric_attr).name;
            (!name.is_null()).then(|| CStr::from_ptr(name).to_bytes())
        };
        name.unwrap_or_default()
    }

    /// The first entry of this list that is on `device`. One that is layered, and so has a second
    /// protocol's headers and copies, comes only after those that are not.
    fn pick(&self, device: Option<&String>) -> Result<Self, OpenError> {
        let mut domains = Vec::new();
        let mut entry = self.info;
        while !entry.is_null() {
            // SAFETY: every entry of a result has its domain attributes.
            let (name, next) = unsafe { ((*(*entry).domain_attr).name, (*entry).next) };
            // SAFETY: a name is null or a string.
            let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
            // SAFETY: every entry of a result names its provider.
            let provider = unsafe { CStr::from_ptr((*(*entry).fabric_attr).prov_name) };
            let is_layered = provider.to_bytes().contains(&b';');
            domains.push((
                name.unwrap_or_default().to_string_lossy(),
                entry,
                is_layered,
            ));
            entry = next;
        }
        domains.sort_by_key(|(.., is_layered)| *is_layered);
        let names: Vec<&str> = domains.iter().map(|(name, ..)| &**name).collect();
        let index = device.map_or(Ok(0), |device| domain_of(device, &names))?;
        Self::copy(self.library, domains[index].1)
    }
}

/// Providers name a domain after its device, some with a suffix (`efa_0-rdm`). Those that have
/// one domain for every device name it after themselves. Up to 2.5, `opx` calls `hfi1_0` `ib0`.
fn domain_of(device: &str, domains: &[&str]) -> Result<usize, OpenError> {
    let unit = device.strip_prefix("hfi1_");
    let is_on_device = |domain: &&str| {
        if unit.is_some() && domain.strip_prefix("ib") == unit {
            return true;
        }
        let suffix = domain.strip_prefix(device);
        suffix.is_some_and(|suffix| !suffix.starts_with(char::is_alphanumeric))
    };
    let stem = device.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_shared = |domain: &&str| *domain == domains[0] && !domain.starts_with(stem);
    let shared = domains.iter().all(is_shared).then_some(0);
    let found = domains.iter().position(is_on_device).or(shared);
    found.ok_or_else(|| {
        OpenError(format!(
            "libfabric offers {} but not {device}; pick one of those with TAUTLINE_DEVICE",
            domains.join(", ")
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::domain_of;

    #[test]
    fn finds_the_domain_of_a_device_and_never_that_of_its_sibling() {
        assert_eq!(domain_of("cxi1", &["cxi0", "cxi10", "cxi1"]), Ok(2));
        assert_eq!(domain_of("efa_1", &["efa_0-rdm", "efa_1-rdm"]), Ok(1));
        assert_eq!(domain_of("hfi1_0", &["psm2", "psm2"]), Ok(0));
        assert_eq!(domain_of("hfi1_1", &["ib0", "ib10", "ib1"]), Ok(2));
        assert!(domain_of("cxi1", &["cxi0"]).is_err());
    }
}
