//! What each completion leads to.

use tautline_hw::shared::SourceBuf;
use tautline_transport::{Loss, PeerId, Sink};
use zerocopy::little_endian::U64;

use super::spec::{Control, Immediate};
use super::{Completion, Connected, Failure, Purpose, Queues};

/// The most completions that one poll takes.
const BUDGET: usize = 32;

/// The label of control frames.
pub(super) const CONTROL: u32 = Immediate::LABEL.max() as u32;

impl<Q: Queues> Connected<Q> {
    /// Handles a bounded number of completions, and returns how many.
    #[inline(never)]
    pub(super) fn take_completions(&mut self, sink: &mut impl Sink) -> usize {
        for taken in 0..BUDGET {
            match self.pairs.queues.take() {
                None => return taken,
                Some(Completion::Received {
                    pair,
                    buffer,
                    immediate,
                    bytes,
                }) => {
                    // SAFETY: the bytes stay where they are until the buffer is recycled.
                    let bytes = unsafe { SourceBuf::from_raw(bytes.as_ptr(), bytes.len()) };
                    self.receive(pair, immediate, bytes, sink);
                    // SAFETY: it is from this completion.
                    unsafe { self.pairs.queues.recycle(buffer) };
                }
                Some(Completion::Done { pair }) => self.complete(pair, sink),
                Some(Completion::Failed {
                    pair,
                    buffer,
                    failure,
                }) => {
                    if let Some(buffer) = buffer {
                        // SAFETY: it is from this completion.
                        unsafe { self.pairs.queues.recycle(buffer) };
                    }
                    self.fail(pair, failure, sink);
                }
            }
        }
        BUDGET
    }

    /// Handles every completion that is in the queue now.
    pub(super) fn drain(&mut self, sink: &mut impl Sink) {
        for _ in 0..=self.pairs.queues.shared().capacity / BUDGET {
            if self.take_completions(sink) < BUDGET {
                break;
            }
        }
    }

    #[inline(always)]
    fn receive(
        &mut self,
        pair: u32,
        immediate: Option<[u8; 4]>,
        bytes: SourceBuf<'_>,
        sink: &mut impl Sink,
    ) {
        let immediate: Option<Immediate> = immediate.map(|bytes| zerocopy::transmute!(bytes));
        // The label saves a look-up. It is believed only if the NIC names that peer's queue pair.
        if let Some(immediate) = immediate
            && let peer = PeerId(immediate.label())
            && let Some(connection) = self.connections.get_mut(peer)
            && connection.open_pair == pair
            && let Some((word, payload)) = bytes.read::<U64>()
        {
            connection.received = connection.received.wrapping_add(1);
            sink.frame(peer, immediate.kind(), word.get(), payload);
        } else {
            self.receive_unusual(pair, immediate, bytes, sink);
        }
    }

    /// Takes a control frame, garbage, or a frame on a connection that is opening or has ended.
    #[cold]
    fn receive_unusual(
        &mut self,
        pair: u32,
        immediate: Option<Immediate>,
        bytes: SourceBuf<'_>,
        sink: &mut impl Sink,
    ) {
        let Some((peer, _)) = self.pairs.owner(pair) else {
            return;
        };
        let Some(connection) = self.connections.get_mut(peer).filter(|it| !it.is_ignored) else {
            return;
        };
        connection.state.heard();
        connection.follow_state();
        connection.received = connection.received.wrapping_add(1);
        let handled = match immediate.zip(bytes.read::<U64>()) {
            Some((immediate, (word, payload))) if immediate.label() == peer.0 => {
                sink.frame(peer, immediate.kind(), word.get(), payload);
                Ok(())
            }
            Some((immediate, (word, _))) if immediate.label() == CONTROL => {
                self.receive_control(peer, Control(immediate.kind()), zerocopy::transmute!(word))
            }
            _ => Err(Loss::misbehaved("a malformed frame")),
        };
        if let Err(loss) = handled {
            self.lose(peer, loss);
            if let Some(connection) = self.connections.get_mut(peer) {
                connection.is_ignored = true;
            }
        }
    }

    #[inline(always)]
    fn complete(&mut self, pair: u32, sink: &mut impl Sink) {
        match self.pairs.owner(pair) {
            Some((peer, Purpose::Messages)) => {
                if let Some(connection) = self.connections.get_mut(peer)
                    && let Some(done) = connection.messages.signalled.pop_front()
                {
                    self.pairs.release(
                        &mut connection.messages,
                        done.requests.into(),
                        done.has_buffer,
                    );
                }
            }
            Some((peer, _)) => self.finish_operation(peer, sink),
            None => {}
        }
    }

    #[cold]
    fn fail(&mut self, pair: u32, failure: Failure, sink: &mut impl Sink) {
        match self.pairs.owner(pair) {
            Some((peer, Purpose::Messages)) => self.lose(peer, failure.into()),
            Some((peer, _)) => self.abandon_rma_qp(peer, failure, sink),
            None => {}
        }
    }
}
