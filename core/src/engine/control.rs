//! Sending the frames that need no credit.

#![forbid(unsafe_code)]

use tautline_transport::{PeerId, Transport};

use super::connection::Control;
use super::wire::{self, Head};
use super::{Engine, Pass};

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
            let (kind, word, head) = match control {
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
                    (
                        wire::REPLY,
                        theirs,
                        Head::of(&wire::Reply::from(outcome)).and(info.as_ref()),
                    )
                }
            };
            if self.emit(to, head.frame(kind, word), pass)
                && let Some(connection) = self.state.peers.connection(to)
            {
                connection.control.pop_front();
            }
        }
    }
}
