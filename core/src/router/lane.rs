//! One connection among those that carry a session.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::Duration;

use tautline_transport::{Busy, Frame, Loss, PeerId, Route, Transport};
use zerocopy::IntoBytes;

use super::links::{Link, Merit, Nic};
use super::wire::{self, Join};

/// A lane that is one of several acknowledges this much at once, and so shows its rate.
pub(super) const SAMPLE: u64 = 64 << 10;

/// The steps by which a lane that still works is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leaving {
    No,
    /// We want it gone, and close it once the peer has agreed.
    Asking,
    /// The peer does, and will close it.
    Agreeing,
    Agreed,
}

/// The rate that a lane has shown while it was busy.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pace {
    bytes: f32,
    seconds: f32,
    /// When the bytes that are acknowledged next began to move, if they are a stripe's.
    pub since: Option<Duration>,
}

impl Pace {
    /// Takes an acknowledgement of `bytes`, after which `left` are still on their way.
    pub fn sample(&mut self, bytes: u64, left: u64, now: Duration) {
        const KEPT: f32 = 15.0 / 16.0;
        if let Some(since) = std::mem::replace(&mut self.since, (left >= SAMPLE).then_some(now)) {
            self.bytes = self.bytes * KEPT + bytes as f32;
            self.seconds = self.seconds * KEPT + now.saturating_sub(since).as_secs_f32();
        }
    }

    /// A lane that is passed over gets no new samples, so its old ones count for less and less.
    pub fn doubt(&mut self) {
        self.seconds *= 127.0 / 128.0;
    }
}

#[derive(Debug)]
pub(super) struct Lane {
    /// The link's number for it.
    pub id: PeerId,
    pub link: u8,
    pub class: u8,
    /// The path that we dialled, unless the peer did.
    pub path: Option<usize>,
    /// `None` until the link has been asked, which cannot be while it reports.
    pub route: Option<Route>,
    pub nics: [Nic; 2],
    pub born: Duration,
    /// Whether our `JOIN` is out, and when the peer's came.
    pub has_joined: bool,
    pub answered: Option<Duration>,
    pub leaving: Leaving,
    pub has_left: bool,
    pub loss: Option<Loss>,

    /// The position that the peer expects next on it, and the furthest that it has carried.
    pub cursor: u64,
    pub carried: u64,
    /// How much it has carried in all, and how much of that has arrived.
    pub sent: u64,
    pub arrived: u64,
    pub pace: Pace,
    /// How much of the log's next frame has gone as fragments.
    pub fragmented: usize,
    /// The tokens of its one-sided operations.
    pub copies: VecDeque<u64>,

    /// The position of its next frame from the peer.
    pub position: u64,
    /// How much it has brought, and how much of that the peer has been told of.
    pub brought: u64,
    pub told: u64,
    pub fragments: Vec<u8>,
    pub owes_ack: bool,
    pub owes_probe: bool,

    /// What has happened since the last check.
    pub was_heard: bool,
    pub was_used: bool,
    pub heard_at: Duration,
    /// Since when something that was sent has had no answer.
    pub waiting: Option<Duration>,
    /// Since when the link has also been stuck, and since when the peer has answered elsewhere.
    pub suspect: Option<Duration>,
    pub condemned: Option<Duration>,
}

impl Lane {
    pub fn new(id: PeerId, link: u8, now: Duration) -> Self {
        Self {
            id,
            link,
            class: 0,
            path: None,
            route: None,
            nics: [Nic::UNKNOWN; 2],
            born: now,
            has_joined: false,
            answered: None,
            leaving: Leaving::No,
            has_left: false,
            loss: None,
            cursor: 0,
            carried: 0,
            sent: 0,
            arrived: 0,
            pace: Pace::default(),
            fragmented: 0,
            copies: VecDeque::new(),
            position: 0,
            brought: 0,
            told: 0,
            fragments: Vec::new(),
            owes_ack: false,
            owes_probe: false,
            was_heard: false,
            was_used: false,
            heard_at: now,
            waiting: None,
            suspect: None,
            condemned: None,
        }
    }

    pub fn describe<L: Transport>(&mut self, link: &Link<L>) {
        let route = link.link.route(self.id);
        (self.class, self.nics[0]) = (link.class, link.nic(&route.device));
        self.route = Some(route);
    }

    pub fn merit(&self) -> Merit {
        (
            Reverse(self.class),
            self.nics[0].rate.min(self.nics[1].rate),
        )
    }

    pub fn ends(&self) -> [u8; 2] {
        self.nics.map(|nic| nic.number)
    }

    /// Whether the peer has answered on it, and nothing speaks against it.
    pub fn is_sound(&self) -> bool {
        self.answered.is_some() && self.suspect.is_none() && self.is_open()
    }

    pub fn is_open(&self) -> bool {
        self.leaving == Leaving::No && self.loss.is_none()
    }

    /// The longest payload of a frame of this kind.
    #[inline(always)]
    pub fn capacity(&self, kind: u8) -> usize {
        self.route.as_ref().map_or(0, |route| match kind {
            Frame::STREAM => route.max_stream_frame,
            _ => route.max_frame,
        })
    }

    /// The seconds until `more` bytes would have arrived after those on their way.
    pub fn delay(&self, more: usize) -> f32 {
        // The nominal rate counts as one sample.
        let nominal = SAMPLE as f32 * 8e-6 / self.merit().1.max(1) as f32;
        let rate = (self.pace.bytes + SAMPLE as f32) / (self.pace.seconds + nominal);
        (self.sent - self.arrived + more as u64) as f32 / rate
    }

    #[inline(always)]
    pub fn say<L: Transport>(
        &mut self,
        link: &mut Link<L>,
        frame: Frame<'_>,
        more: bool,
    ) -> Result<(), Busy> {
        self.was_used = true;
        link.link.try_send(self.id, frame, more)
    }

    /// Prepares for a frame that has a position.
    #[inline(always)]
    pub fn seek<L: Transport>(&mut self, link: &mut Link<L>, position: u64) -> Result<(), Busy> {
        if !self.has_joined {
            return Err(Busy);
        }
        if self.cursor != position {
            self.say(link, wire::frame(wire::SEEK, position, &[]), true)?;
            (self.cursor, self.fragmented) = (position, 0);
        }
        Ok(())
    }

    /// Follows that frame.
    #[inline(always)]
    pub fn advance(&mut self, span: u64) {
        self.cursor += span;
        self.sent += span;
        self.carried = self.carried.max(self.cursor);
    }

    /// Sends what it owes the peer, of whose frames those before `received` have arrived.
    pub fn settle<L: Transport>(
        &mut self,
        link: &mut Link<L>,
        join: impl FnOnce() -> Join,
        received: u64,
    ) -> Result<(), Busy> {
        if !self.has_joined {
            let join = Join {
                rate: self.nics[0].rate.into(),
                nic: self.nics[0].number,
                ..join()
            };
            self.say(link, wire::frame(wire::JOIN, 0, join.as_bytes()), false)?;
            self.has_joined = true;
        }
        if self.owes_ack && !self.has_left {
            self.say(
                link,
                wire::frame(wire::ACK, received, &self.brought.to_le_bytes()),
                false,
            )?;
            self.told = self.brought;
        }
        self.owes_ack = false;
        if self.owes_probe && !self.has_left {
            self.say(link, wire::frame(wire::PROBE, 0, &[]), false)?;
        }
        self.owes_probe = false;
        if self.leaving != Leaving::No && !self.has_left {
            self.say(link, wire::frame(wire::LEAVE, 0, &[]), false)?;
            self.has_left = true;
        }
        Ok(())
    }
}
