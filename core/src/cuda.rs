//! GPU memory, through NVIDIA's driver, which is loaded when one of these types is first used.
//!
//! Every posted operation takes a [`DeviceBuffer`], and the other side may use any memory:
//!
//! ```no_run
//! use tautline::Endpoint;
//! use tautline::cuda::{Device, Stream};
//!
//! let (mut here, mut there) = (Endpoint::open()?, Endpoint::open()?);
//! let peer = here.peer(&there.address())?;
//! let gpu = Device::open(0)?;
//! let (source, destination) = (gpu.alloc(1 << 20)?, gpu.alloc(1 << 20)?);
//!
//! // It starts when the kernels that are filling `source` have finished.
//! let send = here.post_send(peer, 7, source.after(Stream::DEFAULT)?);
//! let receive = there.post_recv(7, destination.clone());
//! there.wait(receive)?.result?;
//! here.wait(send)?.result?;
//! println!("{}", here.device_route(peer, &source)?.device_path.unwrap());
//! # Ok::<(), tautline::Error>(())
//! ```

use std::fmt;
use std::sync::Arc;

pub use tautline_cuda::{Device, DeviceBuffer, Error, Stream};

/// How long messages, puts and gets travel between GPU memory here and GPU memory at a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DevicePath {
    /// One copy, by CUDA IPC or within this process.
    Ipc,
    /// The NIC reads and writes the GPU's memory.
    DmaBuf,
    /// Through pinned host memory, for this reason.
    Staged(Arc<str>),
}

impl fmt::Display for DevicePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ipc => f.write_str("CUDA IPC"),
            Self::DmaBuf => f.write_str("RDMA by dma-buf"),
            Self::Staged(why) => write!(f, "staged through host memory: {why}"),
        }
    }
}
