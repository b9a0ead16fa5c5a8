//! Reading what changes about a port, for whichever kind it is.

use super::port::{Details, Port};
use super::{cray, netdev, rdma};

impl Port {
    /// Reads the port's addresses on the fabric, its MTU and its counters, as they are now.
    pub fn details(&self) -> Details {
        match self.own_dir() {
            None => Details::default(),
            Some(dir) if self.fabric.is_netdev() => netdev::details(dir),
            Some(dir) => match self.number {
                Some(number) => rdma::details(dir, number),
                None => cray::details(dir),
            },
        }
    }
}
