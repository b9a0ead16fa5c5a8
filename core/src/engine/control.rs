//! Sending the frames that need no credit.

#![forbid(unsafe_code)]

use tautline_transport::{PeerId, Transport};
use zerocopy::little_endian::U64;

use super::conversation::Control;
use super::wire::{self, Head};
use super::{Engine, Pass};

impl<T: Transport> Engine<T> {
    pub(super) fn send_control(&mut self, to: PeerId, pass: &mut Pass) {
        while let Some(conversation) = self
            .state
            .peers
            .conversation(to)
            .filter(|_| !pass.link_full)
        {
            // These two wait for an empty queue, so that a peer cannot make them pile up.
            if conversation.control.is_empty() {
                if conversation.owed >= conversation.instalment {
                    let owed = std::mem::take(&mut conversation.owed);
                    conversation.say(wire::CREDIT, owed as u64);
                }
                if std::mem::take(&mut conversation.pong_due) {
                    conversation.say(wire::PONG, 0);
                }
            }
            let Some(&control) = conversation.control.front() else {
                return;
            };
            // Afterwards the link could not tell this frame from a message.
            self.has_settled_messages(to);
            let (kind, word, head) = match control {
                Control::Bare { kind, word } => (kind, word, Head::EMPTY),
                Control::Grant {
                    theirs,
                    grant,
                    into,
                } => {
                    let into = into.map(wire::Reachable::from);
                    (wire::GRANT, theirs, Head::of(&grant).and(into.as_ref()))
                }
                Control::Written { theirs, len } => {
                    (wire::WRITTEN, theirs, Head::of(&U64::new(len as u64)))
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
                && let Some(conversation) = self.state.peers.conversation(to)
            {
                conversation.control.pop_front();
            }
        }
    }
}
