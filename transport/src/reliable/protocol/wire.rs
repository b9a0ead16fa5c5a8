//! The packets, and the check that ties each to its connection.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::datagram::Header;

const SLOT_BITS: u32 = 20;
/// They keep small numbers and a key of 0 from making a product small.
const SALTS: [u64; 2] = [0x243f_6a88_85a3_08d3, 0x9e37_79b9_7f4a_7c15];
/// How many connections an endpoint can tell apart.
pub const SLOTS: usize = 1 << SLOT_BITS;

/// What a packet is for. The first five belong to a connection, and carry an acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A frame, or a piece of a stream frame.
    Data,
    /// The same, from a sender that wants the acknowledgement at once.
    Urgent,
    /// The same, sent before.
    Repeat,
    /// The body has a bit for each packet from `ack` on that has arrived but is not delivered.
    /// The word is 1 if it answers a `Repeat`.
    Ack,
    /// A last `Ack`.
    Close,
    /// The body is a [`Hello`](crate::connection::Hello) with the sender's slot as private data. The
    /// word is the sender's epoch.
    Hello,
}

/// A packet's header. Sequence numbers travel as their low 16 bits.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Head {
    /// From the low bits up: the receiver's slot, the purpose and the frame's kind.
    label: U32,
    seq: U16,
    ack: U16,
    word: U64,
    check: U32,
}

/// What a packet's check covers without the packet's saying it. A packet from an earlier
/// connection, or from an earlier lap of the sequence numbers, therefore fails.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context {
    pub key: u64,
    pub seq: u64,
    pub ack: u64,
    /// The [`checksum`] of the body, or 0 on a link that has its own.
    pub sum: u32,
}

impl Head {
    #[inline(always)]
    pub fn seal(purpose: Purpose, slot: u32, kind: u8, word: u64, context: Context) -> Header {
        let label = slot | (purpose as u32) << SLOT_BITS | u32::from(kind) << 24;
        let mut head = Self {
            label: label.into(),
            seq: (context.seq as u16).into(),
            ack: (context.ack as u16).into(),
            word: word.into(),
            check: 0.into(),
        };
        head.check = head.expected_check(context).into();
        zerocopy::transmute!(head)
    }

    #[inline(always)]
    pub fn of(header: &Header) -> Self {
        zerocopy::transmute!(*header)
    }

    #[inline(always)]
    pub fn is_genuine(&self, context: Context) -> bool {
        self.check == self.expected_check(context)
    }

    #[inline(always)]
    fn expected_check(&self, context: Context) -> u32 {
        let label = u64::from(self.label.get()) << 32 | u64::from(context.sum);
        let (left, right) = (context.key ^ SALTS[0], context.key ^ SALTS[1]);
        let numbers = fold(left ^ context.seq, right ^ context.ack);
        let contents = fold(left ^ self.word.get(), right ^ label);
        (fold(left ^ numbers, right ^ contents) >> 32) as u32
    }

    #[inline(always)]
    pub fn purpose(&self) -> Option<Purpose> {
        use Purpose::{Ack, Close, Data, Hello, Repeat, Urgent};
        let code = (self.label.get() >> SLOT_BITS) as usize & 0xf;
        [Data, Urgent, Repeat, Ack, Close, Hello].get(code).copied()
    }

    #[inline(always)]
    pub fn is_data(&self) -> bool {
        (self.label.get() >> SLOT_BITS) & 0xf == Purpose::Data as u32
    }

    /// Whether its sequence number could be `seq`.
    #[inline(always)]
    pub fn has_seq(&self, seq: u64) -> bool {
        self.seq == seq as u16
    }

    #[inline(always)]
    pub fn slot(&self) -> usize {
        self.label.get() as usize % SLOTS
    }

    #[inline(always)]
    pub fn kind(&self) -> u8 {
        (self.label.get() >> 24) as u8
    }

    /// A frame's word.
    #[inline(always)]
    pub fn word(&self) -> u64 {
        self.word.get()
    }

    /// The whole sequence number, given one that is close to it.
    #[inline(always)]
    pub fn seq(&self, near: u64) -> u64 {
        widen(self.seq.get(), near)
    }

    /// The whole acknowledgement, given one that is close to it.
    #[inline(always)]
    pub fn ack(&self, near: u64) -> u64 {
        widen(self.ack.get(), near)
    }
}

#[inline(always)]
fn widen(low: u16, near: u64) -> u64 {
    near.wrapping_add_signed((low.wrapping_sub(near as u16) as i16).into())
}

/// The first sequence number of the end that has `epoch`. It leaves room to count both ways.
pub fn first_seq(epoch: u64) -> u64 {
    1 << 32 | mix(0, epoch) >> 32
}

/// The key of the packets that go from one end to the other.
pub fn key(from_epoch: u64, to_epoch: u64) -> u64 {
    mix(mix(0, from_epoch), to_epoch)
}

/// Stirs a value into a state. It guards against accidents and blind guesses, and is no cipher.
#[inline(always)]
pub fn mix(state: u64, value: u64) -> u64 {
    fold(state ^ value ^ SALTS[0], SALTS[1])
}

#[inline(always)]
fn fold(left: u64, right: u64) -> u64 {
    let product = u128::from(left) * u128::from(right);
    product as u64 ^ (product >> 64) as u64
}

#[inline]
pub fn checksum(body: &[u8]) -> u32 {
    crc32fast::hash(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXT: Context = Context {
        key: 0x1122_3344_5566_7788,
        seq: 0x1_0000_ffff,
        ack: 0x1_2345_0001,
        sum: 7,
    };

    fn passes(header: &Header, seq_near: u64) -> bool {
        let head = Head::of(header);
        head.is_genuine(Context {
            seq: head.seq(seq_near),
            ack: head.ack(CONTEXT.ack - 9),
            ..CONTEXT
        })
    }

    #[test]
    fn notices_any_flipped_bit() {
        let header = Head::seal(Purpose::Urgent, 5, 3, 99, CONTEXT);
        assert!(passes(&header, CONTEXT.seq + 9));
        for bit in 0..8 * header.len() {
            let mut damaged = header;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(!passes(&damaged, CONTEXT.seq), "bit {bit}");
        }
    }

    #[test]
    fn refuses_a_replay_from_an_earlier_lap() {
        let header = Head::seal(Purpose::Data, 5, 3, 99, CONTEXT);
        assert!(!passes(&header, CONTEXT.seq + (1 << 16)));
    }
}
