//! Who is compared.

use crate::test::Provider;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Library {
    Tautline,
    /// With buffers from the library, whatever the test says.
    TautlineAlloc,
    Ucx,
    Libfabric,
    /// libfabric's client, over our plug-in.
    PlugIn,
    /// Over its own shared memory.
    Mpich,
    MpichOverLibfabric,
    MpichOverPlugIn,
    Iceoryx2,
    /// Without the copies into and out of its samples.
    Iceoryx2InPlace,
}

impl Library {
    /// Those in every table.
    pub const COLUMNS: [Self; 5] = [
        Self::Tautline,
        Self::Ucx,
        Self::Libfabric,
        Self::Mpich,
        Self::Iceoryx2,
    ];

    /// Those that goals refer to.
    pub const RIVALS: [Self; 2] = [Self::Ucx, Self::Libfabric];

    pub fn peers() -> impl Iterator<Item = Self> {
        Self::COLUMNS.into_iter().filter(|each| !each.is_ours())
    }

    pub fn is_ours(self) -> bool {
        matches!(self, Self::Tautline | Self::TautlineAlloc)
    }

    pub fn is_over_plug_in(self) -> bool {
        matches!(self, Self::PlugIn | Self::MpichOverPlugIn)
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Tautline => "Tautline",
            Self::TautlineAlloc => "Tautline, --alloc",
            Self::Ucx => "UCX",
            Self::Libfabric | Self::PlugIn => "libfabric",
            Self::Mpich | Self::MpichOverLibfabric | Self::MpichOverPlugIn => "MPICH",
            Self::Iceoryx2 => "iceoryx2",
            Self::Iceoryx2InPlace => "iceoryx2, in place",
        }
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::Tautline | Self::TautlineAlloc => "tautline",
            Self::Ucx => "ucx",
            Self::Libfabric | Self::PlugIn => "libfabric",
            Self::Mpich | Self::MpichOverLibfabric | Self::MpichOverPlugIn => "mpich",
            Self::Iceoryx2 | Self::Iceoryx2InPlace => "iceoryx2",
        }
    }

    /// What its program calls the counterpart of our provider, if it has one.
    pub fn transport(self, provider: Provider) -> Option<&'static str> {
        match (self, provider) {
            (Self::PlugIn, _) => Some("tautline"),
            (Self::MpichOverPlugIn, _) => Some("ofi:tautline"),
            (Self::MpichOverLibfabric, Provider::Shm) => Some("ofi:shm"),
            (Self::MpichOverLibfabric, Provider::Tcp) => Some("ofi:tcp"),
            (Self::Ucx, Provider::Shm) => Some("sm"),
            (Self::Iceoryx2, Provider::Shm) => Some("copy"),
            (Self::Iceoryx2InPlace, Provider::Shm) => Some("in-place"),
            (_, Provider::Shm) => Some("shm"),
            (Self::Tautline | Self::Ucx | Self::Libfabric, Provider::Tcp) => Some("tcp"),
            (Self::Tautline, Provider::Udp) => Some("udp"),
            (Self::Libfabric, Provider::Udp) => Some("udp;ofi_rxd"),
            _ => None,
        }
    }
}
