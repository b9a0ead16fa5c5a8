//! What a driver says of its receive rings.

use std::os::fd::{AsFd, AsRawFd};

use zerocopy::IntoBytes;

use super::spec::{Channels, Ethtool, Rings};

/// Fills in an answer that starts with its question.
fn ask(socket: impl AsFd, name: &str, answer: &mut [u8]) -> Option<()> {
    // SAFETY: zeros are an empty name and a null pointer.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let room = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
    room.zip(name.bytes())
        .for_each(|(to, byte)| *to = byte as _);
    request.ifr_ifru.ifru_data = answer.as_mut_ptr().cast();
    // SAFETY: the callers' answers are as long as their questions need.
    let code = unsafe {
        libc::ioctl(
            socket.as_fd().as_raw_fd(),
            libc::SIOCETHTOOL as _,
            &raw mut request,
        )
    };
    (code == 0).then_some(())
}

/// How many receive queues are switched on.
pub fn queues(socket: impl AsFd, name: &str) -> Option<usize> {
    let mut channels = Channels::new().with_question(Ethtool::CHANNELS);
    ask(socket, name, channels.as_mut_bytes())?;
    Some(channels.receiving() as usize + channels.combined() as usize).filter(|count| *count > 0)
}

/// How many buffers each of them holds.
pub fn ring_len(socket: impl AsFd, name: &str) -> Option<usize> {
    let mut rings = Rings::new().with_question(Ethtool::RINGS);
    ask(socket, name, rings.as_mut_bytes())?;
    Some(rings.receiving() as usize)
}
