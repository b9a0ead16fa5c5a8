//! Rank 0, once the job has formed.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::mem;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::frame::Frame;
use crate::backend::Backend;
use crate::deadline::Deadline;
use crate::error::{Error, IN_STEP, Result};
use crate::stream::{self, Stream};

pub(super) struct Hub {
    /// Every rank but 0.
    pub members: BTreeMap<usize, Stream>,
}

impl Hub {
    pub fn broadcast(&self, bytes: &[u8], deadline: Deadline) -> Result<()> {
        self.members.iter().try_for_each(|(rank, member)| {
            member
                .send(bytes, deadline)
                .map_err(|error| match error.kind() {
                    ErrorKind::TimedOut => deadline.missed(format!("rank {rank}")),
                    _ => left(*rank, &error),
                })
        })
    }

    /// Each rank's frame, all of the same kind as `mine`. A failure is passed on to every rank.
    fn collect(&mut self, mine: Frame, deadline: Deadline) -> Result<Vec<Frame>> {
        self.hear_all(mine, deadline)
            .inspect_err(|error| report(self.members.values(), error))
    }

    fn hear_all(&mut self, mine: Frame, deadline: Deadline) -> Result<Vec<Frame>> {
        let kind = mem::discriminant(&mine);
        let mut parts = vec![Some(mine)];
        parts.resize_with(self.members.len() + 1, || None);
        loop {
            let mut impatient = None;
            for (&rank, member) in &mut self.members {
                while let Some(frame) = member
                    .try_receive(Frame::parse)
                    .map_err(|error| left(rank, &error))?
                {
                    match frame {
                        Frame::GiveUp => {
                            impatient = Some(rank);
                            break;
                        }
                        _ if mem::discriminant(&frame) == kind && parts[rank].is_none() => {
                            parts[rank] = Some(frame)
                        }
                        _ => {
                            return Err(Error::Failed(format!(
                                "rank {rank} is out of step with rank 0: {IN_STEP}"
                            )));
                        }
                    }
                }
            }
            let missing = (0..parts.len()).filter(|rank| parts[*rank].is_none());
            let missing: Vec<_> = missing.collect();
            if let Some(rank) = impatient {
                // With nobody else missing, it was this rank that came late.
                let late = if missing.is_empty() {
                    &[0][..]
                } else {
                    &missing
                };
                return Err(gave_up(rank, &name_ranks(late)));
            }
            if missing.is_empty() {
                return Ok(parts.into_iter().flatten().collect());
            }
            if deadline.passed() {
                return Err(deadline.missed(name_ranks(&missing)));
            }
            let members = self.members.values();
            wait(members.map(|m| PollFd::new(m, PollFlags::IN)), deadline)?;
        }
    }
}

impl Backend for Hub {
    fn all_gather(&mut self, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        let frames = self.collect(Frame::Data(mine.to_vec()), deadline)?;
        let answer: Vec<_> = frames.iter().flat_map(Frame::encode).collect();
        self.broadcast(&answer, deadline)?;
        let parts = frames.into_iter().filter_map(|frame| match frame {
            Frame::Data(bytes) => Some(bytes),
            _ => None,
        });
        Ok(parts.collect())
    }

    fn barrier(&mut self, deadline: Deadline) -> Result<()> {
        self.collect(Frame::Ready, deadline)?;
        self.broadcast(&Frame::Ready.encode(), deadline)
    }
}

/// Passes an error on to whoever can take it without waiting.
pub(super) fn report<'a>(callers: impl IntoIterator<Item = &'a Stream>, error: &Error) {
    let frame = match error {
        Error::TimedOut(text) => Frame::TimedOut(text.clone()),
        other => Frame::Failed(other.to_string()),
    };
    let bytes = frame.encode();
    for caller in callers {
        drop(caller.send(&bytes, Deadline::after(Duration::ZERO)));
    }
}

/// Sleeps until a socket may be ready or the deadline passes; the caller knows who is late.
pub(super) fn wait<'a>(
    sockets: impl Iterator<Item = PollFd<'a>>,
    deadline: Deadline,
) -> Result<()> {
    match stream::wait(&mut sockets.collect::<Vec<_>>(), deadline) {
        Err(error) if error.kind() != ErrorKind::TimedOut => Err(Error::Failed(format!(
            "rank 0 cannot wait for the others: {error}"
        ))),
        _ => Ok(()),
    }
}

pub(super) fn gave_up(rank: usize, awaited: &str) -> Error {
    Error::TimedOut(format!("rank {rank} timed out waiting for {awaited}"))
}

pub(super) fn name_ranks(ranks: &[usize]) -> String {
    const NAMED: usize = 16;
    let names: Vec<_> = ranks.iter().take(NAMED).map(usize::to_string).collect();
    let names = names.join(", ");
    match ranks.len() {
        1 => format!("rank {names}"),
        ..=NAMED => format!("ranks {names}"),
        count => format!("ranks {names} and {} more", count - NAMED),
    }
}

fn left(rank: usize, error: &io::Error) -> Error {
    Error::Failed(format!("rank {rank} left the job: {error}"))
}
