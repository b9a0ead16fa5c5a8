//! What the launcher or the administrator has granted the job.

use tautline_transport::OpenError;

use super::spec::{MemberKind, Service};

const VNIS: &str = "SLINGSHOT_VNIS";
const DEVICES: &str = "SLINGSHOT_DEVICES";
const SERVICES: &str = "SLINGSHOT_SVC_IDS";

/// For a service that allows any. It is libfabric's choice too.
const DEFAULT_VNI: u16 = 10;

/// The job's rights on one NIC.
#[derive(Debug, PartialEq, Eq)]
pub struct Job {
    /// The virtual network, which peers must share.
    pub vni: u16,
    /// The administrator's grant of that network and of the NIC's resources.
    pub service: u32,
}

impl Job {
    /// What the launcher's variables say. `None` if it has set none.
    pub fn from_variables(
        device: &str,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, OpenError> {
        let variable = |name| variable(name).filter(|text| !text.trim().is_empty());
        if variable(VNIS).is_none() {
            return Ok(None);
        }
        let list = |name| {
            let items = variable(name).ok_or_else(|| {
                OpenError(format!(
                    "{name} is not set, although {VNIS} is; set both or neither"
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
        Ok(Some(Self {
            vni: number(VNIS, &vnis, 0)?,
            service: number(SERVICES, &services, position)?,
        }))
    }

    /// The newest of a NIC's services that names this user, else this group, else nobody.
    pub fn from_services(
        device: &str,
        all: &[Service],
        user: u32,
        group: u32,
    ) -> Result<Self, OpenError> {
        let rank = |service: &Service| {
            let members = [
                (service.first_kind(), service.first_member()),
                (service.second_kind(), service.second_member()),
            ];
            let wanted = [(MemberKind::USER, user), (MemberKind::GROUP, group)];
            match service.has_members() {
                true => wanted.iter().position(|member| members.contains(member)),
                false => Some(wanted.len()),
            }
        };
        let usable = all.iter().rev().filter(|service| {
            service.enabled()
                && !service.is_system()
                && (!service.has_vnis() || service.vni_count() > 0)
        });
        let ranked = usable.filter_map(|service| Some((rank(service)?, service)));
        let (_, best) = ranked.min_by_key(|(rank, _)| *rank).ok_or_else(|| {
            OpenError(format!(
                "{VNIS} is not set, and {device} has no service for this user; start the program \
                 with the site's launcher (srun on one node: --network=single_node_vni), or see \
                 `cxi_service list`"
            ))
        })?;
        Ok(Self {
            vni: if best.has_vnis() {
                best.first_vni()
            } else {
                DEFAULT_VNI
            },
            service: best.id(),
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

    fn job(vnis: &str, devices: &str, services: &str) -> Result<Option<Job>, String> {
        let variable = |name: &str| match name {
            VNIS => Some(vnis.into()),
            DEVICES => Some(devices.into()),
            _ => Some(services.into()),
        };
        Job::from_variables("cxi1", variable).map_err(|error| error.0)
    }

    #[test]
    fn pairs_devices_with_services_and_takes_the_first_network() {
        let (vni, service) = (4034, 7);
        assert_eq!(
            job("4034,4035", "cxi0, CXI1\r\n", "6, 7"),
            Ok(Some(Job { vni, service }))
        );
        assert_eq!(job(" ", "", ""), Ok(None));
    }

    #[test]
    fn prefers_the_users_service_then_the_groups_then_an_open_one() {
        let open = Service::new().with_enabled(true).with_id(1);
        let closed = open
            .with_has_members(true)
            .with_has_vnis(true)
            .with_vni_count(1);
        let of_user = closed
            .with_second_kind(MemberKind::USER)
            .with_second_member(5);
        let of_group = closed
            .with_first_kind(MemberKind::GROUP)
            .with_first_member(6);
        let all = [
            of_user.with_id(2).with_first_vni(20),
            of_group.with_id(3).with_first_vni(30),
            open,
            of_user.with_enabled(false),
            of_user.with_is_system(true),
            of_user.with_vni_count(0),
            of_user.with_second_member(6),
        ];
        let pick =
            |from| Job::from_services("cxi0", &all[from..], 5, 6).map(|job| (job.service, job.vni));
        assert_eq!(
            [0, 1, 2].map(pick),
            [(2, 20), (3, 30), (1, DEFAULT_VNI)].map(Ok)
        );
        assert!(pick(3).is_err());
    }

    #[test]
    fn names_the_variable_at_fault() {
        let fault = |vnis, devices, services| job(vnis, devices, services).unwrap_err();
        assert!(fault("1", " ", "7").starts_with("SLINGSHOT_DEVICES is not set"));
        assert!(fault("70000", "cxi1", "7").starts_with("item 1 of SLINGSHOT_VNIS=70000"));
        assert!(fault("1", "cxi0,cxi1", "7").starts_with("item 2 of SLINGSHOT_SVC_IDS=7"));
        assert!(fault("1", "cxi10", "7").ends_with("SLINGSHOT_DEVICES: cxi10"));
    }
}
