//! Finds the endpoints of this host's processes.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use super::figures::{Name, Status};
use super::file;

/// Whose processes to look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Users {
    /// The caller's.
    Own,
    /// All that the caller may inspect, which for root is everyone's.
    All,
}

/// An endpoint of some process on this host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Running {
    /// The process, as the caller's namespace numbers it.
    pub pid: u32,
    /// The kernel's short name for its program.
    pub program: Name,
    /// Whether a signal or a debugger has stopped it.
    pub is_stopped: bool,
    /// What it last published. A change shows within about a second, unless the process is
    /// stopped, or has manual progress and makes none.
    pub status: Status,
}

/// The endpoints that are open on this host, by process. It needs nothing of those processes, and
/// does not disturb them.
pub fn running(users: Users) -> Vec<Running> {
    let own = rustix::process::geteuid().as_raw();
    let mut all = Vec::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse().ok());
        if let Some(pid) = pid
            && (users == Users::All || entry.metadata().is_ok_and(|it| it.uid() == own))
        {
            all.extend(of_process(pid, &entry.path()).unwrap_or_default());
        }
    }
    all.sort_by_key(|one| (one.pid, one.status.endpoint.id));
    all.dedup_by_key(|one| (one.pid, one.status.endpoint.id));
    all
}

fn of_process(pid: u32, folder: &Path) -> Option<Vec<Running>> {
    let descriptors = fs::read_dir(folder.join("fd")).ok()?.flatten();
    let found = Vec::from_iter(descriptors.filter_map(|entry| read(&entry.path())));
    if found.is_empty() {
        return None;
    }
    let facts = fs::read(folder.join("status")).ok()?;
    let facts = String::from_utf8_lossy(&facts);
    let fact = |key| {
        facts
            .lines()
            .find_map(|line| Some(line.strip_prefix(key)?.trim()))
    };
    let innermost = fact("NSpid:").and_then(|pids| pids.split_whitespace().last()?.parse().ok());
    // A forked child has its parent's files.
    let is_its_own = |status: &Status| status.endpoint.process.pid() == innermost.or(Some(pid));
    let running = found.into_iter().filter(is_its_own).map(|status| Running {
        pid,
        program: Name::new(fact("Name:").unwrap_or_default()),
        is_stopped: fact("State:").is_some_and(|state| state.starts_with(['T', 't'])),
        status,
    });
    Some(running.collect())
}

fn read(descriptor: &Path) -> Option<Status> {
    if !file::is_link_to_one(fs::read_link(descriptor).ok()?.to_str()?) {
        return None;
    }
    // By now the number may stand for a pipe or a terminal.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = File::from(rustix::fs::open(descriptor, flags, Mode::empty()).ok()?);
    opened
        .metadata()
        .ok()?
        .is_file()
        .then(|| file::read(&opened))?
}
