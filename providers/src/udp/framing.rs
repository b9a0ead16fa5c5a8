//! A datagram holds one or more packets, each after its length.
//!
//! So short packets that are sent together share one, and a train that the kernel has joined comes
//! apart without asking it where.

use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, HEADER, Header};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What precedes a packet's body.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Lead {
    body_len: U16,
    pub header: Header,
}

pub const LEAD: usize = size_of::<U16>() + HEADER;

impl Lead {
    #[inline(always)]
    pub fn new(header: &Header, body: SourceBuf<'_>) -> Self {
        Self {
            body_len: (body.len() as u16).into(),
            header: *header,
        }
    }
}

/// Delivers the packets of a datagram, or of several that lie end to end.
#[inline(always)]
pub fn deliver<P>(
    mut datagram: SourceBuf<'_>,
    origin: impl Fn() -> Option<P>,
    arrivals: &mut impl Arrivals<P>,
) {
    while let Some((lead, rest)) = datagram.read::<Lead>()
        && let Some(body) = rest.range(0, lead.body_len.get().into())
    {
        arrivals.packet(&lead.header, body, &origin);
        datagram = rest.skip(body.len());
        if datagram.is_empty() {
            return;
        }
    }
    arrivals.rejected();
}
