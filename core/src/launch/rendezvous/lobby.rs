//! Rank 0, while it admits the other ranks and turns strangers away.

use std::collections::{BTreeMap, VecDeque};
use std::hint::black_box;
use std::net::{SocketAddr, TcpListener};
use std::{io, mem};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::frame::Frame;
use super::hub::{self, Hub};
use crate::launch::deadline::Deadline;
use crate::launch::stream::Stream;
use crate::launch::{Error, Place, Result};

/// Callers that have not said who they are. Past this the oldest is dropped; a rank dials again.
pub(super) const MAX_STRANGERS: usize = 64;

struct Caller {
    stream: Stream,
    from: SocketAddr,
}

struct Lobby<'a> {
    listener: TcpListener,
    size: usize,
    token: &'a [u8],
    strangers: VecDeque<Caller>,
    admitted: BTreeMap<usize, Caller>,
    /// The likeliest reason for a rank to be missing.
    last_refusal: Option<Error>,
}

/// Returns once every rank has joined, and closes the port.
pub(super) fn admit_all(
    listener: TcpListener,
    size: usize,
    token: &[u8],
    deadline: Deadline,
) -> Result<Hub> {
    let mut lobby = Lobby {
        listener,
        size,
        token,
        strangers: VecDeque::new(),
        admitted: BTreeMap::new(),
        last_refusal: None,
    };
    lobby
        .fill(deadline)
        .inspect_err(|error| hub::report(lobby.admitted.values().map(|c| &c.stream), error))?;
    // Closed before anyone is released, so that the next job may use the same port.
    drop(lobby.listener);
    let members = lobby.admitted.into_iter();
    let hub = Hub {
        members: members
            .map(|(rank, caller)| (rank, caller.stream))
            .collect(),
    };
    hub.broadcast(&Frame::Ready.encode(), deadline)?;
    Ok(hub)
}

impl Lobby<'_> {
    fn fill(&mut self, deadline: Deadline) -> Result<()> {
        self.listener.set_nonblocking(true).map_err(cannot_accept)?;
        loop {
            self.watch_admitted()?;
            self.accept()?;
            self.hear_strangers()?;
            if self.admitted.len() == self.size - 1 {
                return Ok(());
            }
            if deadline.passed() {
                return Err(deadline.missed(self.missing()));
            }
            let callers = self.strangers.iter().chain(self.admitted.values());
            let callers = callers.map(|caller| PollFd::new(&caller.stream, PollFlags::IN));
            let listener = PollFd::new(&self.listener, PollFlags::IN);
            hub::wait(callers.chain([listener]), deadline)?;
        }
    }

    fn accept(&mut self) -> Result<()> {
        // A bounded batch, so that a flood cannot push a rank out before it is heard.
        for _ in 0..MAX_STRANGERS / 2 {
            match self.listener.accept() {
                Ok((socket, from)) => {
                    drop(socket.set_nodelay(true));
                    if self.strangers.len() == MAX_STRANGERS {
                        self.strangers.pop_front();
                    }
                    let stream = Stream::new(socket);
                    self.strangers.push_back(Caller { stream, from });
                }
                Err(error) => match Errno::from_io_error(&error) {
                    Some(Errno::MFILE | Errno::NFILE) => {
                        self.hear_strangers()?;
                        let full = self.admitted.len() == self.size - 1;
                        if !full && self.strangers.pop_front().is_none() {
                            return Err(cannot_accept(error));
                        }
                    }
                    // Nobody is calling, or one caller's connection failed.
                    _ => break,
                },
            }
        }
        Ok(())
    }

    fn hear_strangers(&mut self) -> Result<()> {
        for mut caller in mem::take(&mut self.strangers) {
            match caller.stream.try_receive(Frame::parse) {
                Ok(None) => self.strangers.push_back(caller),
                Ok(Some(Frame::Hello { place, token })) => self.admit(caller, place, &token)?,
                _ => tracing::debug!(from = %caller.from, "dropped a stray connection"),
            }
        }
        Ok(())
    }

    fn admit(&mut self, caller: Caller, place: Place, token: &[u8]) -> Result<()> {
        let Place { rank, size } = place;
        let from = caller.from;
        self.watch(rank)?;
        let cause = if !same_secret(token, self.token) {
            "its token differs from rank 0's".to_owned()
        } else if size != self.size {
            format!("its job has size {size}, but rank 0's has {}", self.size)
        } else if rank == 0 {
            "that rank is taken".to_owned()
        } else if let Some(first) = self.admitted.get(&rank) {
            // Nothing says which of the two belongs, so the job cannot go on with either.
            let error = Error::Failed(format!(
                "rank {rank} joined twice, from {} and from {from}: give each process its own rank",
                first.from
            ));
            hub::report([&caller.stream], &error);
            return Err(error);
        } else {
            self.admitted.insert(rank, caller);
            return self.watch(rank);
        };
        let refusal = Error::Failed(format!("rank {rank} from {from} was refused: {cause}"));
        tracing::warn!("{refusal}");
        hub::report([&caller.stream], &refusal);
        self.last_refusal = Some(refusal);
        Ok(())
    }

    fn watch_admitted(&mut self) -> Result<()> {
        let ranks: Vec<_> = self.admitted.keys().copied().collect();
        ranks.into_iter().try_for_each(|rank| self.watch(rank))
    }

    /// A rank that leaves before the job has formed may come back.
    fn watch(&mut self, rank: usize) -> Result<()> {
        let caller = self.admitted.get_mut(&rank);
        match caller.map(|caller| caller.stream.try_receive(Frame::parse)) {
            Some(Ok(None)) => {}
            Some(Ok(Some(Frame::GiveUp))) => return Err(hub::gave_up(rank, &self.missing())),
            _ => drop(self.admitted.remove(&rank)),
        }
        Ok(())
    }

    fn missing(&self) -> String {
        let missing = (1..self.size).filter(|rank| !self.admitted.contains_key(rank));
        let mut missing: Vec<_> = missing.collect();
        if missing.is_empty() {
            missing.push(0);
        }
        let mut text = format!("{} to join", hub::name_ranks(&missing));
        if let Ok(address) = self.listener.local_addr() {
            text += &format!(" at {address}");
        }
        if let Some(refusal) = &self.last_refusal {
            text += &format!(" ({refusal})");
        }
        text
    }
}

/// Takes as long wherever the first difference lies.
fn same_secret(given: &[u8], ours: &[u8]) -> bool {
    let pairs = given.iter().zip(ours);
    let difference = pairs.fold(0, |difference, (a, b)| black_box(difference | (a ^ b)));
    given.len() == ours.len() && difference == 0
}

fn cannot_accept(error: io::Error) -> Error {
    Error::Failed(format!(
        "rank 0 cannot accept a rank ({error}): it needs a descriptor for each, so raise ulimit -n"
    ))
}
