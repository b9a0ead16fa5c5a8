//! The secret that stands between a listening endpoint and whoever can reach its port.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tautline::select::variable;
use tautline_abi::libfabric::FI_EACCES;
use tautline_transport::random;

use crate::status::Status;

const VARIABLE: &str = "TAUTLINE_OFI_TOKEN";

/// The token that the user has given, if any.
pub fn given() -> Option<String> {
    variable(VARIABLE)
}

/// As [`given`], or else one in the user's home folder, which a cluster's hosts share.
pub fn required() -> Status<String> {
    if let Some(token) = given() {
        return Ok(token);
    }
    let folder = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let folder = folder.filter(|folder| folder.is_absolute());
    let folder = folder.or_else(|| Some(std::env::home_dir()?.join(".config")));
    let file = folder.map(|folder| folder.join("tautline/token"));
    let kept = file
        .as_deref()
        .ok_or(io::Error::other("there is no home folder"));
    kept.and_then(read_or_create).map_err(|error| {
        let file = file.unwrap_or_default();
        tracing::warn!(
            "a socket address needs a token, and {file:?} gives none ({error}); \
             set {VARIABLE} to the same secret for every process"
        );
        FI_EACCES
    })
}

fn read_or_create(file: &Path) -> io::Result<String> {
    if !file.exists() {
        let folder = file.parent().unwrap_or(file);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        // The ranks of a job race here. A link lets one win, with a file that is whole.
        let draft = file.with_extension(format!("{:016x}", random()));
        let mut options = OpenOptions::new();
        let mut out = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;
        let written = writeln!(out, "{:016x}{:016x}", random(), random());
        let linked =
            (written.and_then(|()| out.sync_all())).and_then(|()| fs::hard_link(&draft, file));
        fs::remove_file(&draft)?;
        if let Err(error) = linked
            && error.kind() != ErrorKind::AlreadyExists
        {
            return Err(error);
        }
    }
    if fs::metadata(file)?.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other("others can use it, so give it mode 600"));
    }
    match fs::read_to_string(file)?.trim() {
        "" => Err(io::Error::other("it is empty")),
        token => Ok(token.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_processes_agree_on_one_private_token() {
        let home = tempfile::tempdir().unwrap();
        let file = home.path().join("config/tautline/token");
        let tokens = std::thread::scope(|scope| {
            let racers = [(); 8].map(|()| scope.spawn(|| read_or_create(&file).unwrap()));
            racers.map(|racer| racer.join().unwrap())
        });
        assert!(
            tokens
                .iter()
                .all(|token| token.len() == 32 && *token == tokens[0])
        );
        assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);

        fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(read_or_create(&file).is_err());
    }
}
