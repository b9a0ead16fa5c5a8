//! The file in which an endpoint publishes its figures.
//!
//! It is in memory and has no name, so it ends with the process. Others open it through `/proc`,
//! as far as the kernel lets them look at that process's descriptors, and the process need not run.
//! Its two halves are written in turn, so one is whole wherever the process is stopped.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use tautline_hw::shared::Mapping;
use tautline_transport::os::grow_memory_file;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::figures::{PeerStatus, Status, Summary};

/// Its number changes with the layout.
const NAME: &str = "tautline-status-1";
/// Further peers are left out.
const MAX_PEERS: usize = 1 << 16;
const FIRST_HALF: usize = 2048;
const TRIES: usize = 10;

/// It starts each half. The summary and the peers follow it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    peers: u32,
    /// Tells a reader that the half is whole.
    checksum: u32,
}

/// Writing takes no system call, unless the file must grow.
pub(super) struct Writer {
    file: OwnedFd,
    mapping: Mapping,
    is_second_next: bool,
}

impl Writer {
    pub fn new() -> io::Result<Self> {
        let file = memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self {
            mapping: map(&file, FIRST_HALF)?,
            file,
            is_second_next: false,
        })
    }

    pub fn write(&mut self, status: &Status) -> io::Result<()> {
        let peers = &status.peers[..status.peers.len().min(MAX_PEERS)];
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(status.endpoint.as_bytes());
        checksum.update(peers.as_bytes());
        let header = Header {
            peers: peers.len() as u32,
            checksum: checksum.finalize(),
        };
        let parts = [
            header.as_bytes(),
            status.endpoint.as_bytes(),
            peers.as_bytes(),
        ];
        let len: usize = parts.iter().map(|part| part.len()).sum();
        if len > self.mapping.view().len() / 2 {
            // The first half stays where it is.
            (self.mapping, self.is_second_next) = (map(&self.file, len.next_power_of_two())?, true);
        }
        let all = self.mapping.view();
        let mut rest = all.skip(usize::from(self.is_second_next) * all.len() / 2);
        for part in parts {
            rest = rest.skip(rest.copy_from(part.into()));
        }
        self.is_second_next ^= true;
        Ok(())
    }
}

fn map(file: &OwnedFd, half: usize) -> io::Result<Mapping> {
    grow_memory_file(file, 2 * half as u64)?;
    Mapping::sealed(file, 0, 2 * half)
}

/// Whether a link in `/proc/PID/fd` leads to such a file.
pub(super) fn is_link_to_one(link: &str) -> bool {
    link.strip_prefix("/memfd:")
        .and_then(|rest| rest.strip_suffix(" (deleted)"))
        == Some(NAME)
}

/// The newer of the halves that are whole.
pub(super) fn read(file: &File) -> Option<Status> {
    (0..TRIES).find_map(|_| {
        let starts = [0, file.metadata().ok()?.len() / 2];
        let halves = starts
            .into_iter()
            .filter_map(|start| read_half(file, start));
        halves.max_by_key(|status| status.endpoint.taken_at)
    })
}

fn read_half(file: &File, start: u64) -> Option<Status> {
    let mut header = [0; size_of::<Header>()];
    file.read_exact_at(&mut header, start).ok()?;
    let Header { peers, checksum } = zerocopy::transmute!(header);
    let peers = Some(peers as usize).filter(|peers| *peers <= MAX_PEERS)?;
    let mut body = vec![0; size_of::<Summary>() + peers * size_of::<PeerStatus>()];
    file.read_exact_at(&mut body, start + header.len() as u64)
        .ok()?;
    let whole = Some(&body).filter(|body| crc32fast::hash(body) == checksum)?;
    let (endpoint, rest) = Summary::try_read_from_prefix(whole).ok()?;
    let peers = rest.chunks(size_of::<PeerStatus>());
    let peers = peers.map(|bytes| PeerStatus::try_read_from_bytes(bytes).ok());
    Some(Status {
        endpoint,
        peers: peers.collect::<Option<_>>()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_the_newest_figures_that_are_whole() {
        let mut writer = Writer::new().unwrap();
        let file = File::from(writer.file.try_clone().unwrap());
        let peers = || read(&file).map(|status| status.peers.len());
        assert_eq!(peers(), None);
        for (taken_at, count) in (0..).zip([3, 0, 100, 1000, 1, 2]) {
            let peer = |id| PeerStatus {
                id,
                ..PeerStatus::default()
            };
            let status = Status {
                endpoint: Summary {
                    taken_at,
                    ..Summary::default()
                },
                peers: (0..count).map(peer).collect(),
            };
            writer.write(&status).unwrap();
            assert_eq!(read(&file).unwrap().peers, status.peers);
        }
        // As if the process had been stopped in the middle of its last write.
        let all = writer.mapping.view();
        let last = all.skip(usize::from(!writer.is_second_next) * all.len() / 2);
        last.skip(300).copy_from(b"torn"[..].into());
        assert_eq!(peers(), Some(1));
    }

    #[test]
    fn garbage_with_the_right_checksum_is_refused_or_harmless() {
        let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), [0; 2]);
        let file = File::from(Writer::new().unwrap().file);
        for _ in 0..2000 {
            let peers = rng.choice([0, 1, 2, 2, 2, 1000, u32::MAX]).unwrap();
            let mut body = vec![0; size_of::<Summary>() + 2 * size_of::<PeerStatus>()];
            for _ in 0..rng.u8(..100) {
                *rng.choice(&mut body).unwrap() = rng.u8(..);
            }
            let len = size_of::<Summary>() + peers.min(2) as usize * size_of::<PeerStatus>();
            let checksum = crc32fast::hash(&body[..len]);
            let bytes = [Header { peers, checksum }.as_bytes(), &body].concat();
            file.write_all_at(&bytes, 0).unwrap();
            let status = read(&file);
            accepted[usize::from(status.is_some())] += 1;
            if let Some(Status { endpoint, peers }) = status {
                let oldest = peers.iter().filter_map(PeerStatus::oldest);
                let times = Vec::from_iter(oldest.map(|waiting| waiting.time()));
                let text = format!("{endpoint:?} {} {peers:?} {times:?}", endpoint.is_stale());
                assert!(!text.contains(char::is_control), "{text}");
            }
        }
        assert!(!accepted.contains(&0), "{accepted:?}");
    }
}
