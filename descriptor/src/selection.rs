//! The `[select]` table of a spec: which devices a provider serves, and what it needs of the host.

use std::fmt;

/// The kind of network that a port is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Fabric {
    /// This host's memory. Every host has it.
    Memory,
    /// HPE Slingshot.
    Slingshot,
    /// AWS Elastic Fabric Adapter.
    Efa,
    /// Omni-Path.
    OmniPath,
    /// InfiniBand.
    Infiniband,
    /// QLogic or Intel True Scale InfiniBand.
    TrueScale,
    /// RDMA over Converged Ethernet.
    Roce,
    /// RDMA over TCP.
    Iwarp,
    /// Cisco usNIC.
    Usnic,
    /// Cray Aries.
    Aries,
    /// The Blue Gene/Q torus.
    BlueGene,
    /// An Ethernet interface.
    Ethernet,
    /// Any other IP interface, such as IPoIB or a tunnel.
    Ip,
    /// The loopback interface.
    Loopback,
}

impl Fabric {
    /// Whether its ports are the kernel's network interfaces, which need an IP address.
    pub const fn is_netdev(self) -> bool {
        matches!(self, Self::Ethernet | Self::Ip | Self::Loopback)
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Memory => "memory",
            Self::Slingshot => "Slingshot",
            Self::Efa => "EFA",
            Self::OmniPath => "Omni-Path",
            Self::Infiniband => "InfiniBand",
            Self::TrueScale => "True Scale",
            Self::Roce => "RoCE",
            Self::Iwarp => "iWARP",
            Self::Usnic => "usNIC",
            Self::Aries => "Aries",
            Self::BlueGene => "Blue Gene/Q",
            Self::Ethernet => "Ethernet",
            Self::Ip => "IP",
            Self::Loopback => "loopback",
        })
    }
}

/// What selection knows of a provider, besides its priority, status and capabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    /// The fabrics that it serves, best first.
    pub fabrics: &'static [Fabric],
    /// Further fabrics, which it serves only when the user names it.
    pub fabrics_if_named: &'static [Fabric],
    /// The PCI ids (`15b3:101b`) and kernel drivers that it is limited to; empty for any.
    pub hardware: &'static [&'static str],
    /// The Cargo feature that builds it. Every built-in provider has one.
    pub feature: Option<&'static str>,
    /// The shared library that it loads when opened.
    pub library: Option<&'static str>,
    /// Whether it is opened beside a better provider, to reach peers that lack that one.
    pub fallback: bool,
    /// Whether opening it can interrupt the device's other traffic.
    pub intrusive: bool,
    /// The environment that it needs.
    pub variables: &'static [Variable],
}

/// An environment variable that a provider needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable {
    /// Its name.
    pub name: &'static str,
    /// The value it should have, if only one will do.
    pub value: Option<&'static str>,
    /// What it is for, or who sets it.
    pub why: &'static str,
}
