//! Packet buffers, used again so that steady traffic allocates nothing.

/// The least capacity of a buffer. The larger ones are this much above a power of two, as are the
/// frames that carry such a message.
const SMALL: usize = 64;
/// What it takes to keep track of a packet.
const OVERHEAD: usize = 64;
/// Spare buffers past this weight are freed.
const MAX_SPARE: usize = 4 << 20;
/// The number of capacities, up to 64 KiB.
const SIZES: usize = 12;
/// The longest body of a packet.
pub const MAX_BODY: usize = capacity(SIZES - 1);

/// The memory that a packet of `len` bytes takes.
#[inline(always)]
pub fn weight(len: usize) -> usize {
    if len <= SMALL {
        return SMALL + OVERHEAD;
    }
    capacity(shelf(len)) + OVERHEAD
}

#[inline(always)]
const fn capacity(shelf: usize) -> usize {
    SMALL + SMALL * (1 << shelf >> 1)
}

/// The first shelf whose buffers hold `len` bytes.
#[inline(always)]
fn shelf(len: usize) -> usize {
    match len.saturating_sub(SMALL).div_ceil(SMALL) {
        0 => 0,
        units => 1 + units.next_power_of_two().ilog2() as usize,
    }
}

#[derive(Debug, Default)]
pub struct Pool {
    shelves: [Vec<Vec<u8>>; SIZES],
    spare: usize,
    /// The weight of all packets that wait for an acknowledgement.
    pub outgoing: usize,
    /// The weight of all packets that wait to be delivered.
    pub incoming: usize,
}

impl Pool {
    /// An empty buffer with room for `len` bytes, which is at most [`MAX_BODY`].
    #[inline(never)]
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let Some(buffer) = self.shelves[shelf(len)].pop() else {
            return Vec::with_capacity(capacity(shelf(len)));
        };
        self.spare -= buffer.capacity() + OVERHEAD;
        buffer
    }

    /// Frees the spare buffers.
    pub fn shrink(&mut self) {
        (self.shelves, self.spare) = Default::default();
    }

    #[inline(never)]
    pub fn give(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() >= SMALL && self.spare < MAX_SPARE {
            buffer.clear();
            self.spare += buffer.capacity() + OVERHEAD;
            self.shelves[shelf(buffer.capacity())].push(buffer);
        }
    }
}
