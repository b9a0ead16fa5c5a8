//! Sending the frames that need no credit.

#![forbid(unsafe_code)]

use super::state::State;
use crate::Denial;
use tautline_hw::shared::SourceBuf;
use tautline_transport::{Access, Frame};
use tautline_transport::{PeerId, Transport};
use zerocopy::little_endian::U64;

use super::connection::Control;
use super::wire::{self, Head};
use super::{Engine, Pass};

/// The requests that one frame says are done.
const MAX_DONE: usize = 8;

impl State {
    /// The requests whose bare successes follow a peer's first control frame.
    #[inline]
    fn done_after_first(&mut self, to: PeerId) -> impl Iterator<Item = u64> {
        let queued = self
            .peers
            .connection(to)
            .into_iter()
            .flat_map(|with| with.control.range(1..));
        queued.map_while(|control| match control {
            Control::Reply {
                theirs,
                outcome: Ok(0),
                key: None,
            } => Some(*theirs),
            _ => None,
        })
    }
}

impl<T: Transport> Engine<T> {
    pub(super) fn send_control(&mut self, to: PeerId, pass: &mut Pass) {
        while let Some(connection) = self.state.peers.connection(to).filter(|_| !pass.link_full) {
            // These two wait for an empty queue, so that a peer cannot make them pile up.
            if connection.control.is_empty() {
                if connection.allowance.owe(0) {
                    let owed = self.state.budget.settle(&mut connection.allowance);
                    connection.give_credit(owed);
                }
                if std::mem::take(&mut connection.pong_due) {
                    connection.say(wire::PONG, 0);
                }
            }
            let Some(&control) = connection.control.front() else {
                return;
            };
            // Afterwards the link could not tell this frame from a message.
            self.has_flushed_messages(to);
            let (mut body, mut count, mut served) = (SourceBuf::EMPTY, 1, None);
            let (kind, word, head) = match control {
                Control::Reply {
                    theirs,
                    outcome: Ok(0),
                    key: None,
                } => {
                    let mut head = Head::EMPTY;
                    for other in self.state.done_after_first(to).take(MAX_DONE - 1) {
                        (head, count) = (head.and(Some(&U64::new(other))), count + 1);
                    }
                    (wire::DONE, theirs, head)
                }
                Control::Got {
                    theirs,
                    key,
                    offset,
                    len,
                } => {
                    match self
                        .state
                        .windows
                        .range(key, offset, len as u64, Access::Read)
                    {
                        Ok(bytes) if bytes.len() == len => {
                            (body, served) = (bytes.as_source(), Some(key));
                            (wire::GOT, theirs, Head::EMPTY)
                        }
                        // The window was closed meanwhile.
                        _ => (
                            wire::REPLY,
                            theirs,
                            Head::of(&wire::Reply::from(Err(Denial::Key))),
                        ),
                    }
                }
                Control::Bare { kind, word } => (kind, word, Head::EMPTY),
                Control::Cts { theirs, cts, into } => {
                    let into = into.map(wire::Reachable::from);
                    (wire::CTS, theirs, Head::of(&cts).and(into.as_ref()))
                }
                Control::Written { attempt, part } => (wire::WRITTEN, attempt, Head::of(&part)),
                Control::Backlog { flags, backlog } => (wire::BACKLOG, flags, Head::of(&backlog)),
                Control::About => {
                    let (word, host) = self.state.peers.process.to_wire();
                    (wire::ABOUT, word, Head::of(&host))
                }
                Control::Path(number) => (
                    wire::PATH,
                    0,
                    Head::of(&self.state.peers.own_path(number).to_bytes()),
                ),
                Control::Reply {
                    theirs,
                    outcome,
                    key,
                } => {
                    let info = key.and_then(|key| self.describe_window(to, key));
                    if let (Some(key), None) = (key, &info) {
                        self.state.undescribed.insert((to, key));
                    }
                    (
                        wire::REPLY,
                        theirs,
                        Head::of(&wire::Reply::from(outcome)).and(info.as_ref()),
                    )
                }
            };
            if self.emit(
                to,
                Frame {
                    body,
                    ..head.frame(kind, word)
                },
                pass,
            ) && let Some(connection) = self.state.peers.connection(to)
            {
                (0..count).for_each(|_| _ = connection.control.pop_front());
                if let Some(key) = served {
                    self.state.windows.served(key, Ok(0), false);
                }
            }
        }
    }
}
