//! Tautline's side of the lab suites `verbs`, `mlx5` and `efa`.
//!
//! | Arguments | Prints |
//! |---|---|
//! | `mlx5 library\|direct REQUESTS LONGEST_BATCH` | The completions of random requests |
//! | `mlx5 misuse REQUESTS BYTES` | Nothing: the model must object |
//! | `efa` | The completions of the script on standard input; see `tests/lab/nic/vendor.c` |
//! | `count mlx5\|efa SENDS` | Nothing: callgrind counts the functions called `measured_*` |

mod count;
mod efa;
mod mlx5;

use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use tautline::providers::rdma::abi::*;
use tautline::providers::rdma::{IbvMr, Nic, Sge};
use tautline::providers::verbs::LibraryQueues;
use tautline::providers::{efa_direct, mlx5_direct};
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::Device;

fn main() {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let number = |word: &str| word.parse().expect("a number");
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["mlx5", "library", requests, batch] => {
            mlx5::run::<LibraryQueues>(number(requests), number(batch))
        }
        ["mlx5", "direct", requests, batch] => {
            mlx5::run::<mlx5_direct::Mlx5Rings>(number(requests), number(batch))
        }
        ["mlx5", "misuse", requests, len] => mlx5::misuse(number(requests), number(len)),
        ["efa"] => efa::run(),
        ["count", "mlx5", sends] => {
            count::transport::<mlx5_direct::Mlx5Direct>("mlx5_0", number(sends))
        }
        ["count", "efa", sends] => count::datagram::<efa_direct::EfaDirect>("efa_0", number(sends)),
        _ => panic!("unknown arguments {words:?}"),
    }
}

fn device(name: &str) -> Device {
    Device {
        name: name.into(),
        port: Some(1),
        ..Device::default()
    }
}

/// Lets the device model do all that it can. If `is_settled`, no request may lack its doorbell.
fn step(is_settled: bool) {
    // SAFETY: the shim defines the function so.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"nic_step".as_ptr());
        let nic_step: Option<extern "C" fn(libc::c_int)> = std::mem::transmute(found);
        nic_step.expect("the shim is preloaded")(is_settled.into());
    }
}

/// FNV-1a.
fn digest(bytes: SourceBuf<'_>) -> u32 {
    let mut copy = Vec::new();
    bytes.append_to(&mut copy);
    copy.iter().fold(0x811c_9dc5, |sum, byte| {
        (sum ^ u32::from(*byte)).wrapping_mul(0x0100_0193)
    })
}

/// Patterned memory that lies at the same address in every run.
struct Arena {
    region: IbvMr,
    pages: DestBuf<'static>,
}

impl Arena {
    const SIZE: usize = 1 << 16;
    const START: u64 = 0x1122_3344_0000;

    fn new(nic: &Arc<Nic>, rights: i32) -> Self {
        let (rights_here, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE,
        );
        // SAFETY: nothing is replaced, and the pages are never unmapped.
        let pages = unsafe {
            let start = mmap_anonymous(Self::START as _, Self::SIZE, rights_here, flags).unwrap();
            DestBuf::from_raw(start.cast(), Self::SIZE)
        };
        let pattern: Vec<_> = (0..Self::SIZE)
            .map(|at| (at * 7 + at / 251) as u8)
            .collect();
        pages.copy_from(pattern[..].into());
        let access =
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | rights;
        // SAFETY: the pages are never unmapped.
        let region = unsafe { IbvMr::new(nic, pages.as_source(), Self::START, access) }.unwrap();
        Self { region, pages }
    }

    fn bytes(&self, offset: usize, len: usize) -> SourceBuf<'_> {
        self.pages.as_source().range(offset, len).unwrap()
    }

    fn piece(&self, offset: usize, len: usize) -> Sge {
        Sge {
            address: Self::START + offset as u64,
            len: len as u32,
            key: self.region.local_key,
        }
    }

    fn print_digest(&self) {
        println!("memory {:08x}", digest(self.bytes(0, Self::SIZE)));
    }
}
