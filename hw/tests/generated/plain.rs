//! Plain memory in the place of a device's.

use tautline_hw::Registers;
use tautline_hw::ring::{Consumer, FromDevice, Memory, Producer, ToDevice, Unindexed};

/// Lies on both sides of the memory, to catch a stray store.
const GUARD: [u8; 64] = [0x5a; 64];

/// Memory that is never freed, and so outlives whatever uses it.
pub struct Plain {
    pub memory: Memory,
    len: usize,
}

impl Plain {
    pub fn new(slots: u32, stride: usize, fill: u8) -> Self {
        let len = slots as usize * stride;
        let words =
            vec![u64::from_ne_bytes([GUARD[0]; 8]); (len + 2 * GUARD.len()).div_ceil(8)].leak();
        let start = words.as_mut_ptr().cast::<u8>().wrapping_add(GUARD.len());
        let plain = Self {
            memory: Memory {
                start,
                slots,
                stride,
            },
            len,
        };
        plain.write(0, &vec![fill; len]);
        plain
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.len);
        // SAFETY: the range is inside, and no other thread is running.
        unsafe { std::slice::from_raw_parts(self.memory.start.add(offset), len) }.to_vec()
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: as in `read`.
        unsafe {
            self.memory
                .start
                .add(offset)
                .copy_from(bytes.as_ptr(), bytes.len())
        };
    }

    pub fn producer<R: ToDevice + Unindexed>(&self) -> Producer<R> {
        // SAFETY: the memory is never freed, and no device acts on it.
        unsafe { Producer::new(self.memory) }.unwrap()
    }

    pub fn consumer<R: FromDevice + Unindexed>(&self) -> Consumer<R> {
        // SAFETY: as in `producer`.
        unsafe { Consumer::new(self.memory) }.unwrap()
    }

    pub fn registers<B>(&self) -> Registers<B> {
        // SAFETY: as in `producer`.
        unsafe { Registers::new(self.memory.start, self.len) }.unwrap()
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        for offset in [-(GUARD.len() as isize), self.len as isize] {
            // SAFETY: `new` put a guard there.
            let guard = unsafe { self.memory.start.offset(offset).cast::<[u8; 64]>().read() };
            assert!(
                guard == GUARD || std::thread::panicking(),
                "a store left the memory"
            );
        }
    }
}

pub fn hex(text: &str) -> Vec<u8> {
    data_encoding::HEXLOWER
        .decode(text.replace(' ', "").as_bytes())
        .unwrap()
}
