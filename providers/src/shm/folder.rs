//! The folder in which endpoints of different network namespaces find each other's sockets.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;
use tautline_transport::os::Socket;

use super::handshake;

/// The folder that is used if it exists, and no other is named.
const USUAL: &str = "/dev/shm/tautline";
/// A younger socket that refuses may only be about to listen.
const STALE_AFTER: Duration = Duration::from_secs(60);

/// An endpoint's socket there, which goes with it.
#[derive(Debug)]
pub(super) struct Folder {
    pub path: PathBuf,
    id: u64,
}

impl Folder {
    pub fn join(id: u64) -> io::Result<Option<(Self, Socket)>> {
        let named = ["TAUTLINE_SHM_DIR", "FI_TAUTLINE_SHM_DIR"]
            .into_iter()
            .find_map(|name| {
                Some(PathBuf::from(std::env::var(name).ok()?.trim()))
                    .filter(|path| path != Path::new(""))
            });
        let bind = |path: &Path| {
            let path = path.canonicalize()?;
            sweep(&path);
            let socket = handshake::bind(id, Some(&path))?;
            Ok((Self { path, id }, socket))
        };
        let Some(path) = named else {
            return Ok(bind(Path::new(USUAL)).ok());
        };
        bind(&path).map(Some).map_err(|error: io::Error| {
            let why = format!(
                "TAUTLINE_SHM_DIR is {path:?}: {error}; name a writable folder, in at most 80 bytes"
            );
            io::Error::new(error.kind(), why)
        })
    }

    pub fn has(&self, id: u64) -> bool {
        handshake::file(&self.path, id).exists()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(handshake::file(&self.path, self.id));
    }
}

/// Removes the sockets of processes that were killed.
fn sweep(folder: &Path) {
    use std::os::unix::fs::FileTypeExt;
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let is_old = |it: std::fs::Metadata| {
            it.file_type().is_socket()
                && it
                    .modified()
                    .is_ok_and(|at| at.elapsed().is_ok_and(|age| age > STALE_AFTER))
        };
        // A datagram socket cannot connect to ours, so the owner of one that is alive notices nothing.
        let is_dead = || {
            let probe = std::os::unix::net::UnixDatagram::unbound()
                .and_then(|probe| probe.connect(entry.path()));
            probe.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::CONNREFUSED))
        };
        if entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(b"tautline-")
            && entry.metadata().is_ok_and(is_old)
            && is_dead()
        {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
