//! PMI 1.1, the line protocol that MPICH's `mpiexec` and `srun --mpi=pmi2` speak on `PMI_FD`.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use data_encoding::{BASE64URL_NOPAD, HEXLOWER};
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_getfd, fcntl_setfd};
use rustix::net::{SocketType, sockopt};

use super::deadline::Deadline;
use super::stream::{Stream, malformed};
use crate::backend::{Backend, MAX_GATHER_LEN, Place, Store};
use crate::error::{Error, Result};

/// Launchers read a request in one piece of 1024 bytes, which must also hold a store's name
/// (up to 256 bytes) and a key.
const MAX_VALUE_LEN: usize = 640;
const MAX_REPLY_LEN: usize = 4096;

/// A rank's bytes are stored as hexadecimal pieces, each led by one of these.
const MORE: char = 'm';
const LAST: char = 'z';

/// Takes over the socket that the launcher left open, and keeps it from programs that we run.
pub(super) fn inherit(descriptor: RawFd) -> Result<OwnedFd> {
    let lost = || {
        Error::NoInterface(format!(
            "PMI_FD is {descriptor}, but this process inherited no such socket: \
             a wrapper closed it or a parent joined the job; unset PMI_FD to run outside the job"
        ))
    };
    if descriptor < 0 {
        return Err(lost());
    }
    // SAFETY: the launcher gave this number to the process, and we never close it. If the
    // variable is stale, the queries below change nothing and find it closed or another's.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    // A descriptor that closes on exec cannot have come through one.
    let inherited = fcntl_getfd(socket).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC));
    if !inherited || sockopt::socket_type(socket) != Ok(SocketType::STREAM) {
        return Err(lost());
    }
    fcntl_setfd(socket, FdFlags::CLOEXEC)
        .and_then(|()| fcntl_dupfd_cloexec(socket, 3))
        .map_err(|errno| Error::Failed(format!("cannot take over PMI_FD: {errno}")))
}

pub(super) struct Pmi {
    stream: Stream,
    place: Place,
    store: String,
    piece_len: usize,
    /// Part of every key, since a key can be written only once.
    round: u64,
}

impl Pmi {
    pub fn join(socket: OwnedFd, place: Place, deadline: Deadline) -> Result<Self> {
        let mut pmi = Self {
            stream: Stream::new(socket),
            place,
            store: String::new(),
            piece_len: 0,
            round: 0,
        };
        let init = "init pmi_version=1 pmi_subversion=1";
        pmi.call(init, "response_to_init", deadline)?;
        let maxes = pmi.call("get_maxes", "maxes", deadline)?;
        // The launcher's limit counts a terminating zero, and we add a leading letter.
        pmi.piece_len = field(&maxes, "vallen_max")
            .and_then(|max| max.parse::<usize>().ok())
            .map(|max| max.min(MAX_VALUE_LEN).saturating_sub(2) / 2)
            .filter(|len| *len > 0)
            .ok_or_else(|| unexpected("get_maxes", &maxes))?;
        let reply = pmi.call("get_my_kvsname", "my_kvsname", deadline)?;
        pmi.store = field(&reply, "kvsname")
            .ok_or_else(|| unexpected("get_my_kvsname", &reply))?
            .to_owned();
        Ok(pmi)
    }

    /// Returns the reply, once it has proved to be a success named `answer`.
    fn call(&mut self, request: &str, answer: &str, deadline: Deadline) -> Result<String> {
        let command = request.split(' ').next().unwrap_or(request);
        let reply = self
            .send(request, deadline)
            .and_then(|()| self.stream.receive(line, deadline))
            .map_err(|error| broken(command, &error, deadline))?;
        if field(&reply, "cmd") != Some(answer) || field(&reply, "rc").is_some_and(|rc| rc != "0") {
            return Err(unexpected(command, &reply));
        }
        Ok(reply)
    }

    fn send(&self, request: &str, deadline: Deadline) -> io::Result<()> {
        let line = format!("cmd={request}\n");
        self.stream.send(line.as_bytes(), deadline)
    }

    fn entry(&self, round: u64, rank: usize, piece: usize) -> String {
        format!("kvsname={} key={}", self.store, key(round, rank, piece))
    }

    fn put(&mut self, mut bytes: &[u8], deadline: Deadline) -> Result<()> {
        for index in 0.. {
            let (piece, rest) = bytes.split_at(bytes.len().min(self.piece_len));
            let mark = if rest.is_empty() { LAST } else { MORE };
            let entry = self.entry(self.round, self.place.rank, index);
            let request = format!("put {entry} value={mark}{}", HEXLOWER.encode(piece));
            self.call(&request, "put_result", deadline)?;
            if rest.is_empty() {
                break;
            }
            bytes = rest;
        }
        Ok(())
    }
}

/// Slurm hashes a key by xoring every fourth byte, which crowds decimal numbers into a few chains.
/// The ending spreads them out.
fn key(round: u64, rank: usize, piece: usize) -> String {
    let scrambled = (rank as u32).wrapping_mul(0x9e37_79b9).to_be_bytes();
    format!(
        "tautline-{round}-{rank}-{piece}-{}",
        BASE64URL_NOPAD.encode(&scrambled[..3])
    )
}

impl Store for Pmi {
    fn publish(&mut self, mine: &[u8], deadline: Deadline) -> Result<u64> {
        self.round += 1;
        self.put(mine, deadline)?;
        self.barrier(deadline)?;
        Ok(self.round)
    }

    fn fetch(&mut self, round: u64, rank: usize, deadline: Deadline) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for index in 0.. {
            let request = format!("get {}", self.entry(round, rank, index));
            let reply = self
                .call(&request, "get_result", deadline)
                .map_err(|error| error.reading_from(rank))?;
            let value = field(&reply, "value").unwrap_or_default();
            let piece = value
                .strip_prefix([MORE, LAST])
                .and_then(|digits| HEXLOWER.decode(digits.as_bytes()).ok())
                .filter(|piece| bytes.len() + piece.len() <= MAX_GATHER_LEN)
                .filter(|piece| !piece.is_empty() || value.starts_with(LAST))
                .ok_or_else(|| unexpected("get", &reply))?;
            bytes.extend(piece);
            if value.starts_with(LAST) {
                break;
            }
        }
        Ok(bytes)
    }
}

impl Backend for Pmi {
    fn all_gather(&mut self, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        let round = self.publish(mine, deadline)?;
        (0..self.place.size)
            .map(|rank| self.fetch(round, rank, deadline))
            .collect()
    }

    fn store(&mut self) -> Option<&mut dyn Store> {
        Some(self)
    }

    fn barrier(&mut self, deadline: Deadline) -> Result<()> {
        self.call("barrier_in", "barrier_out", deadline).map(drop)
    }

    fn finalize(&mut self, deadline: Deadline) -> Result<()> {
        self.call("finalize", "finalize_ack", deadline).map(drop)
    }

    fn abort(&mut self, deadline: Deadline) -> Result<()> {
        self.send("abort exitcode=1", deadline)
            .map_err(|error| broken("abort", &error, deadline))
    }
}

fn line(bytes: &[u8]) -> io::Result<Option<(String, usize)>> {
    match bytes.iter().position(|byte| *byte == b'\n') {
        Some(end) => Ok(Some((
            String::from_utf8_lossy(&bytes[..end]).into_owned(),
            end + 1,
        ))),
        None if bytes.len() > MAX_REPLY_LEN => Err(malformed("its reply does not end")),
        None => Ok(None),
    }
}

fn field<'a>(reply: &'a str, name: &str) -> Option<&'a str> {
    reply
        .split_ascii_whitespace()
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn unexpected(command: &str, reply: &str) -> Error {
    Error::Failed(format!(
        "the launcher answered PMI's {command} with {reply:?}"
    ))
}

fn broken(command: &str, error: &io::Error, deadline: Deadline) -> Error {
    match (error.kind(), command) {
        (ErrorKind::TimedOut, "barrier_in") => deadline.missed("the other ranks"),
        (ErrorKind::TimedOut, _) => deadline.missed(format!("the launcher's PMI ({command})")),
        _ => Error::Failed(format!("lost the launcher during PMI's {command}: {error}")),
    }
}

#[cfg(test)]
mod tests;
