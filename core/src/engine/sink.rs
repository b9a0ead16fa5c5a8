//! Where the transport's reports enter the engine.

#![forbid(unsafe_code)]

use super::delivery::RunEnd;
use crate::status::Process;
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::{Address, Change, Frame, Loss, PeerId, Received, Route, Sink, Started};

use super::peers::OWN;
use super::state::State;
use super::wire::{self, MAX_REQUESTS};
use crate::engine::wire::Violation;
use crate::{Error, Event};

impl Sink for State {
    fn admit(&mut self, address: &Address) -> Option<PeerId> {
        let id = self
            .peers
            .find(address, false)
            .or_else(|| self.peers.add(*address));
        let id = id.filter(|id| *id != OWN)?;
        if !self.peers.is_dormant(id) {
            return Some(id);
        }
        let deserted = self.deserted.clone();
        self.begin(id);
        if self.budget.admits_peers() {
            self.note(Event::Arrived(self.peers.handle(id)));
        } else {
            // It is let in only to be told why not.
            self.turn_away(id);
            self.peers.connection(id)?.is_stranger = true;
            self.deserted = deserted;
            self.counters.rejected += 1;
        }
        Some(id)
    }

    #[inline(always)]
    fn frames<'a>(
        &mut self,
        from: PeerId,
        mut frames: impl Iterator<Item = Received<'a>>,
    ) -> usize {
        if frames.size_hint().1 != Some(1) {
            return self.take_frames(from, frames);
        }
        match self.deliver_awaited(
            from,
            #[inline(always)]
            || frames.next(),
        ) {
            None => return 0,
            Some(Ok(())) => {}
            Some(Err(Received {
                kind,
                word,
                payload,
            })) => {
                std::hint::cold_path();
                self.take_frame(from, kind, word, payload);
            }
        }
        1
    }

    #[inline(always)]
    fn frame(&mut self, from: PeerId, kind: u8, word: u64, payload: SourceBuf<'_>) {
        self.frames(
            from,
            std::iter::once(Received {
                kind,
                word,
                payload,
            }),
        );
    }

    #[inline(always)]
    fn stops_polling(&self) -> bool {
        self.stops_polling
    }

    fn dest_buf(&mut self, from: PeerId) -> Option<DestBuf<'_>> {
        self.inflow_dest_buf(from)
    }

    fn wrote(&mut self, from: PeerId, len: usize) {
        self.advance_inflow(from, len);
    }

    fn finished(&mut self, token: u64, outcome: Started) {
        if let Some(peer) = self.copy_finished(token.into(), outcome) {
            self.attend(peer);
        }
    }

    fn lost(&mut self, peer: PeerId, loss: Loss) {
        if let Some(connection) = self.peers.connection(peer) {
            connection.failure.get_or_insert(loss);
            self.attend(peer);
        }
    }

    fn rerouted(&mut self, peer: PeerId, route: &Route, change: Change) {
        self.follow(peer, route, change);
    }

    fn out_of_resources(&mut self, why: String) {
        self.out_of_resources = Some(Error::System(why.into()));
    }
}

impl State {
    #[inline(always)]
    fn take_frames<'a>(
        &mut self,
        from: PeerId,
        mut frames: impl Iterator<Item = Received<'a>>,
    ) -> usize {
        let mut taken = 0;
        loop {
            match self.deliver_run(from, &mut frames, &mut taken) {
                RunEnd::Over => return taken,
                RunEnd::Interrupted => {}
                RunEnd::Other(Received {
                    kind,
                    word,
                    payload,
                }) => {
                    self.other_frame(from, kind, word, payload);
                    taken += 1;
                }
            }
        }
    }

    #[inline(never)]
    fn take_frame(&mut self, from: PeerId, kind: u8, word: u64, payload: SourceBuf<'_>) {
        match kind & wire::FORM {
            wire::WHOLE => {
                _ = self.take_frames(
                    from,
                    std::iter::once(Received {
                        kind,
                        word,
                        payload,
                    }),
                )
            }
            _ => self.other_frame(from, kind, word, payload),
        }
    }

    /// Takes any frame but a whole message for a receive or for the overflow.
    #[inline(never)]
    fn other_frame(&mut self, from: PeerId, kind: u8, word: u64, payload: SourceBuf<'_>) {
        self.stops_polling = false;
        self.happenings += 1;
        match self.peers.connection(from) {
            Some(connection) if connection.failure.is_none() => connection.liveness.heard(),
            _ => return,
        }
        let outcome = match kind {
            _ if kind & wire::FORM == wire::WHOLE => self.unexpected(
                from,
                Received {
                    kind,
                    word,
                    payload,
                },
            ),
            Frame::STREAM => self.write_stream(from, payload),
            _ => self
                .dispatch(from, kind, word, payload)
                .and_then(|()| self.check_backlog(from)),
        };
        if let Err(violation) = outcome {
            self.lost(from, Loss::misbehaved(violation));
        }
    }

    fn dispatch(
        &mut self,
        from: PeerId,
        kind: u8,
        word: u64,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        match kind {
            _ if kind & wire::FORM == wire::OPENING => {
                self.opened(from, wire::label(kind, word), payload)?
            }
            _ if kind & wire::FORM == wire::RTS => {
                self.got_rts(from, wire::label(kind, word), payload)?
            }
            wire::CREDIT => self.credited(from, word),
            wire::CTS => self.got_cts(from, word.into(), payload)?,
            wire::PART => self.part_begun(from, word, payload)?,
            wire::WRITTEN => self.written(from, word, payload)?,
            wire::PAUSE => self.paused(from)?,
            wire::STOP => self.stopped(from, word.into()),
            wire::STALLED => {
                self.unpack();
                self.answer_stalled(from, word);
            }
            wire::BACKLOG => self.heard_backlog(from, word, payload)?,
            wire::DEADLOCK => self.heard_deadlock(from),
            wire::BYE => self.heard_farewell(from, word),
            wire::CUT => self.cut(from),
            wire::FIN | wire::RETURNED | wire::DECLINED => self.answered(from, word.into(), kind),
            wire::WITHDRAW | wire::RECALL => self.called_off(from, word, kind),
            wire::PUT => self.serve_put(from, word, payload)?,
            wire::GET => self.serve_get(from, word, payload)?,
            wire::PUT_LIST | wire::GET_LIST => self.serve_list(from, kind, word, payload)?,
            wire::ABOUT => {
                let (host, _) = payload.read().ok_or(wire::SHORT_FRAME)?;
                if let Some(connection) = self.peers.connection(from) {
                    connection.process = Process::from_wire(word, host);
                }
            }
            wire::PATH => self
                .peers
                .add_path(from, payload)
                .ok_or("a path that is not its own")?,
            wire::ATOMIC => self.serve_atomic(from, word, payload)?,
            wire::REPLY => self.replied(from, word.into(), payload)?,
            wire::DONE => self.heard_done(from, word.into(), payload)?,
            wire::GOT => self.got(from, word.into(), payload)?,
            wire::PING | wire::PONG => self.pinged(from, kind),
            _ => return Err("a frame of an unknown kind"),
        }
        Ok(())
    }

    fn credited(&mut self, from: PeerId, credit: u64) {
        if let Some(connection) = self.peers.connection(from) {
            connection.credited(credit as usize);
        }
    }

    fn pinged(&mut self, from: PeerId, kind: u8) {
        if let Some(connection) = self.peers.connection(from) {
            match kind {
                wire::PING => connection.pong_due = true,
                _ => connection.heard_pong(),
            }
        }
    }

    /// A correct peer can make us queue only so many answers: a few for each operation of ours,
    /// one for each message that it has credit for, and one for each request.
    #[inline]
    fn check_backlog(&mut self, from: PeerId) -> Result<(), Violation> {
        let Some(with) = self.peers.connection(from) else {
            return Ok(());
        };
        if !std::mem::replace(&mut with.attended, true) {
            self.attention.push(from);
        }
        let queued = with.control.len() + with.asked.len() + with.asked_long.len();
        let most = || 4 * self.ops.capacity() + self.budget.most_messages(&with.allowance);
        match (queued > MAX_REQUESTS && queued - MAX_REQUESTS > most())
            || with.get_lists.len() > MAX_REQUESTS
        {
            true => Err("more requests than it may have unanswered"),
            false => Ok(()),
        }
    }
}
