//! An open device, and its port's place on the fabric.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tautline_transport::memory::Domain;
use tautline_transport::{Device, Identity, OpenError};

use super::Object;
use super::abi::*;
use super::object::check;
use super::settings::Settings;

const HOP_LIMIT: u8 = 64;
/// DSCP 26 with ECN, which is what RoCE fabrics usually make lossless.
const ROCE_TRAFFIC_CLASS: u8 = 106;
/// From this release on, Linux gives a forked child its own copy of every pinned page.
const COPIES_ON_FORK: [u32; 2] = [5, 12];

/// How a port is addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    /// Its global identifier, which on RoCE is an IP address.
    pub gid: [u8; 16],
    /// Its local identifier on InfiniBand, and otherwise zero.
    pub lid: u16,
}

impl Port {
    /// Whether both are in one subnet of InfiniBand, or both on RoCE with one version of IP.
    pub fn shares_network_with(self, other: Self) -> bool {
        let network = |Self { gid, lid }| {
            let subnet = (lid != 0).then_some(u128::from_be_bytes(gid) >> 64);
            (subnet, Ipv6Addr::from(gid).to_ipv4_mapped().is_some())
        };
        network(self) == network(other)
    }
}

/// The key that datagrams to an endpoint must show, so that none reaches a later owner of its
/// queue pair's number. Keys with the top bit set are privileged.
pub fn queue_key(identity: Identity) -> u32 {
    identity.id as u32 >> 1
}

/// The verbs that the header defines inline, over a context's table.
#[derive(Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code))]
pub(crate) struct DataPath {
    pub poll_cq: unsafe extern "C" fn(Opaque, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(Opaque, c_int) -> c_int,
    pub post_srq_recv: Post<c_void, ibv_recv_wr>,
    pub post_send: Post<ibv_qp, ibv_send_wr>,
    pub post_recv: Post<ibv_qp, ibv_recv_wr>,
}

/// One port of an open device, with a protection domain.
#[derive(Debug)]
pub struct Nic {
    domain: Object,
    context: Object<ibv_context>,
    gid_index: u8,
    pub(super) port_number: u8,
    pub(super) pkey_index: u16,
    /// What the site has set.
    pub(crate) settings: Settings,
    pub(super) memory: &'static Domain,
    /// The library's functions.
    pub(crate) verbs: &'static Ibverbs,
    /// The driver's functions.
    pub(crate) data_path: DataPath,
    /// The kernel's name for the device.
    pub(crate) name: String,
    /// The device's limits.
    pub(crate) limits: ibv_device_attr,
    /// The port's limits.
    pub(crate) link: ibv_port_attr,
    /// The port's address.
    pub port: Port,
}

impl Nic {
    /// Opens the device.
    ///
    /// # Errors
    ///
    /// If rdma-core or its driver for the device is missing, or the port has no usable address.
    pub fn open(device: &Device) -> Result<Arc<Self>, OpenError> {
        let verbs = Ibverbs::get()?;
        let settings = Settings::read(|name| std::env::var(name).ok())?;
        protect_from_forks(verbs);
        let context = open_context(verbs, &device.name)?;
        let raw = context.raw();
        let failed = |error| OpenError::os(&format!("querying {device}"), error);
        let port_number = device.port.unwrap_or(1);
        let mut limits = ibv_device_attr::default();
        // A newer library may know of a longer structure.
        let mut link = [ibv_port_attr::default(); 2];
        // SAFETY: the context is open, and outlives the domain by the order of the fields.
        let (domain, table) = unsafe {
            check((verbs.ibv_query_device)(raw, &mut limits)).map_err(failed)?;
            check((verbs.ibv_query_port)(
                raw,
                port_number,
                link.as_mut_ptr().cast(),
            ))
            .map_err(failed)?;
            (
                Object::new((verbs.ibv_alloc_pd)(raw), verbs.ibv_dealloc_pd).map_err(failed)?,
                *raw,
            )
        };
        let [link, _] = link;
        let is_roce = link.link_layer == IBV_LINK_LAYER_ETHERNET;
        let gids = (0..if is_roce {
            link.gid_tbl_len.clamp(0, 256) as u32
        } else {
            1
        })
            .filter_map(|index| {
                let mut entry = ibv_gid_entry::default();
                // SAFETY: the context is open, and the entry is as long as the call is told.
                let code = unsafe {
                    (verbs._ibv_query_gid_ex)(
                        raw,
                        port_number.into(),
                        index,
                        &mut entry,
                        0,
                        size_of_val(&entry),
                    )
                };
                (code == 0).then_some(entry)
            });
        let gid = best_gid(gids, &device.addresses).ok_or_else(|| {
            OpenError(format!(
                "{device} has no GID; on RoCE, give its interface an IP address"
            ))
        })?;
        let pkey_index = if link.link_layer == IBV_LINK_LAYER_INFINIBAND {
            let table = (0..link.pkey_tbl_len.into()).map_while(|index| {
                let mut key = 0;
                // SAFETY: the context is open.
                let code = unsafe { (verbs.ibv_query_pkey)(raw, port_number, index, &mut key) };
                (code == 0).then_some(u16::from_be(key))
            });
            settings.key_index(&device.to_string(), &Vec::from_iter(table))?
        } else {
            0
        };
        let data_path = || {
            Some(DataPath {
                poll_cq: table.poll_cq?,
                req_notify_cq: table.req_notify_cq?,
                post_srq_recv: table.post_srq_recv?,
                post_send: table.post_send?,
                post_recv: table.post_recv?,
            })
        };
        Ok(Arc::new(Self {
            data_path: data_path().ok_or_else(|| failed(Errno::OPNOTSUPP.into()))?,
            domain,
            context,
            gid_index: gid.gid_index as u8,
            port_number,
            pkey_index,
            settings,
            memory: Domain::get(),
            verbs,
            name: device.name.clone(),
            limits,
            link,
            port: Port {
                gid: zerocopy::transmute!(gid.gid),
                lid: if is_roce { 0 } else { link.lid },
            },
        }))
    }

    /// The library's context.
    pub fn context(&self) -> *mut ibv_context {
        self.context.raw()
    }

    /// The library's protection domain.
    pub fn domain(&self) -> Opaque {
        self.domain.raw()
    }

    /// How packets get to `port`.
    pub fn path_to(&self, port: Port) -> ibv_ah_attr {
        let same_subnet = port.lid != 0 && port.gid[..8] == self.port.gid[..8];
        let is_roce = self.link.link_layer == IBV_LINK_LAYER_ETHERNET;
        let usual_class = if is_roce { ROCE_TRAFFIC_CLASS } else { 0 };
        ibv_ah_attr {
            traffic_class: self.settings.traffic_class.unwrap_or(usual_class),
            sl: self.settings.service_level.unwrap_or(0),
            dgid: zerocopy::transmute!(port.gid),
            sgid_index: self.gid_index,
            hop_limit: HOP_LIMIT,
            dlid: port.lid,
            is_global: (!same_subnet || self.link.flags & IBV_QPF_GRH_REQUIRED != 0).into(),
            port_num: self.port_number,
            ..Default::default()
        }
    }

    /// Says what failed. If locked memory may be why, it gives the limit, `need` and the remedy.
    #[cold]
    pub fn explain(&self, doing: &str, error: &io::Error, need: usize) -> String {
        let doing = format!("{doing} on {}", self.name);
        match (
            Errno::from_io_error(error),
            getrlimit(Resource::Memlock).current,
        ) {
            (Some(Errno::NOMEM | Errno::PERM), Some(limit)) => format!(
                "{doing}: {error}; the limit on locked memory is {} KiB, and this needs {} KiB \
                 beside what is locked already; raise it with `ulimit -l unlimited`, \
                 LimitMEMLOCK=infinity or `--ulimit memlock=-1`",
                limit / 1024,
                need.div_ceil(1024)
            ),
            _ => tautline_transport::os::explain(&doing, error),
        }
    }
}

/// On an older kernel, the parent's first write after a `fork` moves it to a new page while the NIC
/// keeps the old one. libibverbs prevents that by leaving registered pages out of the child.
fn protect_from_forks(verbs: &Ibverbs) {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let numbers = release.split(|c: char| !c.is_ascii_digit());
        let is_old = numbers
            .map_while(|it| it.parse::<u32>().ok())
            .lt(COPIES_ON_FORK);
        // SAFETY: it takes no arguments, and does nothing on a kernel that says it has the fix.
        if is_old && unsafe { (verbs.ibv_fork_init)() } != 0 {
            tracing::warn!(
                "a fork can corrupt messages on this kernel, since other code used libibverbs \
                 first; set RDMAV_FORK_SAFE=1"
            );
        }
    });
}

fn open_context(verbs: &Ibverbs, name: &str) -> Result<Object<ibv_context>, OpenError> {
    let mut count = 0;
    // SAFETY: the list has `count` devices, and one that is open outlives the list.
    let opened = unsafe {
        let list = (verbs.ibv_get_device_list)(&mut count);
        if list.is_null() {
            let error = io::Error::last_os_error();
            return Err(OpenError(format!(
                "listing RDMA devices: {error}; load the kernel module ib_uverbs"
            )));
        }
        let mut devices = (0..count as usize).map(|index| *list.add(index));
        let found = devices.find(|device| {
            CStr::from_ptr((verbs.ibv_get_device_name)(*device)).to_bytes() == name.as_bytes()
        });
        let opened = found
            .map(|device| Object::new((verbs.ibv_open_device)(device), verbs.ibv_close_device));
        (verbs.ibv_free_device_list)(list);
        opened
    };
    let opened = opened.ok_or_else(|| {
        OpenError(format!(
            "libibverbs does not list {name}; install its driver (Debian: ibverbs-providers), \
             and in a container pass /dev/infiniband in"
        ))
    })?;
    opened.map_err(|error| OpenError::os(&format!("opening {name} in /dev/infiniband"), error))
}

/// Prefers RoCE v2, which routers carry; then the order of `addresses`; then IPv4, global IPv6 and
/// link-local addresses, in that order.
fn best_gid(
    table: impl Iterator<Item = ibv_gid_entry>,
    addresses: &[IpAddr],
) -> Option<ibv_gid_entry> {
    table
        .filter(|entry| entry.gid != [0; 2])
        .min_by_key(|entry| {
            let octets: [u8; 16] = zerocopy::transmute!(entry.gid);
            let gid = Ipv6Addr::from(octets);
            let ip = gid.to_canonical();
            let rank = addresses
                .iter()
                .position(|wanted| *wanted == ip)
                .unwrap_or(usize::MAX);
            (
                entry.gid_type != IBV_GID_TYPE_ROCE_V2,
                rank,
                ip.is_ipv6(),
                gid.is_unicast_link_local(),
            )
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ConnectX lists each address as RoCE v1 and then as v2.
    fn pick(table: &[&str], addresses: &[&str]) -> Option<u32> {
        let entries = (0..)
            .zip(table.iter().flat_map(|gid| [(gid, 1), (gid, 2)]))
            .map(|(gid_index, (gid, gid_type))| {
                let gid = zerocopy::transmute!(gid.parse::<Ipv6Addr>().unwrap().octets());
                ibv_gid_entry {
                    gid,
                    gid_index,
                    gid_type,
                    ..Default::default()
                }
            });
        let addresses: Vec<_> = addresses.iter().map(|ip| ip.parse().unwrap()).collect();
        best_gid(entries, &addresses).map(|entry| entry.gid_index)
    }

    #[test]
    fn ports_meet_within_a_subnet_or_a_version_of_ip() {
        let port = |gid: &str, lid| {
            let gid = gid.parse::<Ipv6Addr>().unwrap().octets();
            Port { gid, lid }
        };
        let networks = [
            [port("fe80::1", 1), port("fe80::2", 2)],
            [port("fec0:0:0:1::1", 1), port("fec0:0:0:1::2", 2)],
            [port("fe80::1", 0), port("2001:db8::1", 0)],
            [port("::ffff:192.0.2.1", 0), port("::ffff:198.51.100.1", 0)],
        ];
        for (one, [a, _]) in networks.iter().enumerate() {
            for (other, [_, b]) in networks.iter().enumerate() {
                assert_eq!(a.shares_network_with(*b), one == other);
            }
        }
    }

    #[test]
    fn picks_the_routable_gid_of_the_chosen_address() {
        let table = [
            "fe80::1",
            "2001:db8::1",
            "::ffff:192.0.2.1",
            "::ffff:198.51.100.1",
        ];
        assert_eq!(pick(&table, &[]), Some(5));
        assert_eq!(pick(&table, &["198.51.100.1", "192.0.2.1"]), Some(7));
        assert_eq!(pick(&table, &["2001:db8::1"]), Some(3));
        assert_eq!(pick(&table[..2], &[]), Some(3));
        assert_eq!(pick(&table[..1], &[]), Some(1));
        assert_eq!(pick(&["::"], &[]), None);
    }
}
