//! What Slurm has granted the job.

use tautline_transport::OpenError;

const VNIS: &str = "SLINGSHOT_VNIS";
const DEVICES: &str = "SLINGSHOT_DEVICES";
const SERVICES: &str = "SLINGSHOT_SVC_IDS";

/// The job's rights on one NIC.
#[derive(Debug, PartialEq, Eq)]
pub struct Job {
    /// The virtual network, which peers must share.
    pub vni: u16,
    /// The administrator's grant of that network and of the NIC's resources.
    pub service: u32,
}

impl Job {
    pub fn new(device: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, OpenError> {
        let list = |name: &str| {
            let text = variable(name).filter(|text| !text.trim().is_empty());
            let items = text.ok_or_else(|| {
                OpenError(format!(
                    "{name} is not set, so this process has no Slingshot VNI; start it with srun, \
                     and on one node add --network=single_node_vni"
                ))
            })?;
            Ok(items.split(',').map(|item| item.trim().into()).collect())
        };
        let [vnis, devices, services]: [Vec<String>; 3] =
            [list(VNIS)?, list(DEVICES)?, list(SERVICES)?];
        let position = (devices.iter())
            .position(|name| name.eq_ignore_ascii_case(device))
            .ok_or_else(|| {
                OpenError(format!(
                    "the job has no service on {device}; choose one of {DEVICES}: {}",
                    devices.join(", ")
                ))
            })?;
        Ok(Self {
            vni: number(VNIS, &vnis, 0)?,
            service: number(SERVICES, &services, position)?,
        })
    }
}

fn number<T: std::str::FromStr>(name: &str, list: &[String], index: usize) -> Result<T, OpenError> {
    let value = list.get(index).and_then(|item| item.parse().ok());
    value.ok_or_else(|| {
        OpenError(format!(
            "item {} of {name}={} is missing or not a valid number; leave it as Slurm set it",
            index + 1,
            list.join(",")
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(vnis: &str, devices: &str, services: &str) -> Result<Job, String> {
        let variable = |name: &str| match name {
            VNIS => Some(vnis.into()),
            DEVICES => Some(devices.into()),
            _ => Some(services.into()),
        };
        Job::new("cxi1", variable).map_err(|error| error.0)
    }

    #[test]
    fn pairs_devices_with_services_and_takes_the_first_network() {
        let (vni, service) = (4034, 7);
        assert_eq!(
            job("4034,4035", "cxi0, CXI1\r\n", "6, 7"),
            Ok(Job { vni, service })
        );
    }

    #[test]
    fn names_the_variable_at_fault() {
        let fault = |vnis, devices, services| job(vnis, devices, services).unwrap_err();
        assert!(fault(" ", "cxi1", "7").starts_with("SLINGSHOT_VNIS is not set"));
        assert!(fault("70000", "cxi1", "7").starts_with("item 1 of SLINGSHOT_VNIS=70000"));
        assert!(fault("1", "cxi0,cxi1", "7").starts_with("item 2 of SLINGSHOT_SVC_IDS=7"));
        assert!(fault("1", "cxi10", "7").ends_with("SLINGSHOT_DEVICES: cxi10"));
    }
}
