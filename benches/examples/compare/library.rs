//! Who is compared.

use crate::test::{Kind, Provider, Test};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Library {
    Tautline,
    Ucx,
    Libfabric,
    /// libfabric's client, over our plug-in.
    PlugIn,
    /// Over its own shared memory.
    Mpich,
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
        self == Self::Tautline
    }

    /// Whether its client has the calls that a test needs.
    pub fn runs(self, test: Test) -> bool {
        match self {
            Self::Tautline | Self::Ucx => true,
            // libfabric has no call that allocates, and its `tcp` no atomics.
            Self::PlugIn => test.flag.is_none(),
            Self::Libfabric => test.provider == Provider::Shm || test.kind != Kind::Add,
            Self::Iceoryx2 => matches!(test.kind, Kind::Lat | Kind::Rate | Kind::Bw),
            Self::Iceoryx2InPlace => matches!(test.kind, Kind::Lat | Kind::Rate),
            _ => !test.kind.is_one_sided(),
        }
    }

    pub fn is_over_plug_in(self) -> bool {
        matches!(self, Self::PlugIn | Self::MpichOverPlugIn)
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Tautline => "Tautline",
            Self::Ucx => "UCX",
            Self::Libfabric | Self::PlugIn => "libfabric",
            Self::Mpich | Self::MpichOverPlugIn => "MPICH",
            Self::Iceoryx2 => "iceoryx2",
            Self::Iceoryx2InPlace => "iceoryx2, in place",
        }
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::Tautline => "tautline",
            Self::Ucx => "ucx",
            Self::Libfabric | Self::PlugIn => "libfabric",
            Self::Mpich | Self::MpichOverPlugIn => "mpich",
            Self::Iceoryx2 | Self::Iceoryx2InPlace => "iceoryx2",
        }
    }

    /// What its program calls the counterpart of our provider, if it has one.
    pub fn transport(self, provider: Provider) -> Option<&'static str> {
        match (self, provider) {
            (Self::PlugIn, _) => Some("tautline"),
            (Self::MpichOverPlugIn, _) => Some("ofi:tautline"),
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
