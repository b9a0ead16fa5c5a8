//! Entries: plain bytes with named fields.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A layout generated from a spec's `[entries]`. It has alignment 1, and any bytes are a valid value.
pub trait Entry: Copy + FromBytes + IntoBytes + Immutable + KnownLayout + 'static {
    /// The length in bytes.
    const SIZE: usize;
    /// Every field, in the spec's order.
    const FIELDS: &'static [Field];
}

/// The order of a word's bytes in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endian {
    /// Least significant first.
    Little,
    /// Most significant first.
    Big,
}

/// Bits `shift..shift + width` of the `size`-byte word at `offset`, or `size` plain bytes there.
///
/// On a constant, the methods compile to loads, shifts and stores. They panic if `bytes` ends
/// before the field does, and `get` and `set` if the field is longer than 8 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// Its name in the spec.
    pub name: &'static str,
    /// Where its word starts, in bytes.
    pub offset: usize,
    /// The length of its word, in bytes.
    pub size: usize,
    /// Its lowest bit in the word.
    pub shift: u32,
    /// Its length in bits.
    pub width: u32,
    /// The byte order of its word.
    pub endian: Endian,
}

impl Field {
    /// The largest number that fits.
    #[inline(always)]
    pub const fn max(self) -> u64 {
        u64::MAX >> 64u32.saturating_sub(self.width)
    }

    /// Reads the field from its entry's `bytes`.
    ///
    /// # Panics
    ///
    /// If `bytes` ends before the field does.
    #[inline(always)]
    pub const fn get(self, bytes: &[u8]) -> u64 {
        (self.reorder(load(bytes, self.offset, self.size)) >> self.shift) & self.max()
    }

    /// Sets the field to the low bits of `value`, and leaves its neighbours alone.
    ///
    /// # Panics
    ///
    /// If `bytes` ends before the field does.
    #[inline(always)]
    pub const fn set(self, bytes: &mut [u8], value: u64) {
        // Changing a whole aligned word lets the compiler build the entry in registers. Byte stores
        // followed by a copy in words would stall on store forwarding.
        let skew = self.offset % 8;
        let (offset, size, lift) = if skew + self.size <= 8 && self.offset - skew + 8 <= bytes.len()
        {
            (self.offset - skew, 8, 8 * skew)
        } else {
            (self.offset, self.size, 0)
        };
        let mask = self.reorder(self.max() << self.shift) << lift;
        let bits = self.reorder((value & self.max()) << self.shift) << lift;
        let word = (load(bytes, offset, size) & !mask) | bits;
        let target = bytes.split_at_mut(offset).1.split_at_mut(size).0;
        target.copy_from_slice(word.to_le_bytes().split_at(size).0);
    }

    /// Borrows the `N` bytes at the field's offset.
    ///
    /// # Panics
    ///
    /// If `bytes` ends before the field does.
    #[inline(always)]
    pub const fn array<const N: usize>(self, bytes: &[u8]) -> &[u8; N] {
        bytes
            .split_at(self.offset)
            .1
            .first_chunk()
            .expect("the field lies in its entry")
    }

    /// Borrows the `N` bytes at the field's offset, to change them.
    ///
    /// # Panics
    ///
    /// If `bytes` ends before the field does.
    #[inline(always)]
    pub const fn array_mut<const N: usize>(self, bytes: &mut [u8]) -> &mut [u8; N] {
        bytes
            .split_at_mut(self.offset)
            .1
            .first_chunk_mut()
            .expect("the field lies in its entry")
    }

    /// Converts between the field's word and its bytes as a little-endian number.
    #[inline(always)]
    const fn reorder(self, word: u64) -> u64 {
        match self.endian {
            Endian::Little => word,
            Endian::Big => word.swap_bytes() >> (64 - 8 * self.size),
        }
    }
}

/// The `size` bytes at `offset`, as a little-endian number.
#[inline(always)]
const fn load(bytes: &[u8], offset: usize, size: usize) -> u64 {
    let mut word = [0; 8];
    let source = bytes.split_at(offset).1.split_at(size).0;
    word.split_at_mut(size).0.copy_from_slice(source);
    u64::from_le_bytes(word)
}

/// Fails compilation unless `E` is laid out as its constants say.
pub const fn assert_layout<E: Entry>() {
    assert!(size_of::<E>() == E::SIZE && align_of::<E>() == 1);
    let mut fields = E::FIELDS;
    while let [field, rest @ ..] = fields {
        assert!(field.offset + field.size <= E::SIZE);
        assert!((field.shift + field.width) as usize <= 8 * field.size);
        fields = rest;
    }
}
