//! The credits that keep a receiver's buffers and event queue from running out.
//!
//! A sender stamps each packet with the credits that it has spent so far, and asks for an answer
//! twice in a window. The receiver answers once it has read that packet, with the stamp and with
//! the window that it has set aside for the sender.

#![forbid(unsafe_code)]

use foldhash::HashMap;
use slab::Slab;
use tautline_transport::Loss;

use super::spec::limits::{
    BASE_CREDITS, CREDIT_BYTES, MAX_EXTRA_CREDITS, MAX_PACKET, PEER_SEND_SLOTS, SPARE_CREDITS,
};

// Up to half a window may go unanswered, and the longest packet must fit in the rest.
const _: () = assert!(2 * MAX_PACKET <= BASE_CREDITS * CREDIT_BYTES);

/// A new peer gets this share of the credits that are still spare.
const SHARE: usize = 16;

/// An endpoint on the fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    pub nid: u32,
    pub pid: u16,
    /// Tells it from an earlier holder of the same PID. Its buffers match only this.
    pub incarnation: u32,
}

/// What is known of the traffic with one peer.
pub struct Flow {
    pub place: Place,
    /// The credits spent, those asked about, and those that have come back. All wrap.
    spent: u16,
    asked: u16,
    returned: u16,
    window: u16,
    /// The spare credits that are set aside for the peer's packets.
    extra: u16,
    paths: u32,
    /// The send slots that hold packets for the peer.
    pub slots: usize,
    /// Whether it has lacked credit, or refused a packet, since it was last probed.
    pub is_stuck: bool,
    /// Whether its loss has yet to be reported.
    pub is_lost: bool,
}

/// A packet's cost, which has yet to be spent.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub stamp: u16,
    pub wants_answer: bool,
}

impl Flow {
    /// Prices a packet, if there is credit for it.
    #[inline(always)]
    pub fn quote(&mut self, len: usize) -> Option<Ticket> {
        let stamp = self.spent.wrapping_add(len.div_ceil(CREDIT_BYTES) as u16);
        if stamp.wrapping_sub(self.returned) > self.window || self.slots >= PEER_SEND_SLOTS {
            self.is_stuck = true;
            return None;
        }
        Some(Ticket {
            stamp,
            wants_answer: stamp.wrapping_sub(self.asked) >= self.window / 2,
        })
    }

    #[inline(always)]
    pub fn spend(&mut self, ticket: Ticket) {
        self.spent = ticket.stamp;
        if ticket.wants_answer {
            self.asked = ticket.stamp;
        }
    }

    /// Takes the peer's answer. One that was overtaken, or was for an earlier flow, does nothing.
    pub fn answered(&mut self, stamp: u16, window: u64) {
        if stamp.wrapping_sub(self.returned) <= self.asked.wrapping_sub(self.returned) {
            self.returned = stamp;
            let most = (BASE_CREDITS + MAX_EXTRA_CREDITS) as u64;
            self.window = window.clamp(self.window.into(), most) as u16;
        }
    }

    pub fn has_paths(&self) -> bool {
        self.paths > 0
    }
}

/// Every flow, each with a number that lasts while a path or a send slot has it.
pub struct Flows {
    flows: Slab<Flow>,
    numbers: HashMap<Place, usize>,
    spare: usize,
    losses: Vec<(Place, Loss)>,
}

impl Flows {
    pub fn new() -> Self {
        Self {
            flows: Slab::new(),
            numbers: HashMap::default(),
            spare: SPARE_CREDITS,
            losses: Vec::new(),
        }
    }

    /// Adds a path to the flow for `place`.
    pub fn open(&mut self, place: Place) -> usize {
        let number = *self.numbers.entry(place).or_insert_with(|| {
            let extra = (self.spare / SHARE).min(MAX_EXTRA_CREDITS);
            self.spare -= extra;
            self.flows.insert(Flow {
                place,
                spent: 0,
                asked: 0,
                returned: 0,
                window: BASE_CREDITS as u16,
                extra: extra as u16,
                paths: 0,
                slots: 0,
                is_stuck: false,
                is_lost: false,
            })
        });
        self.flows[number].paths += 1;
        number
    }

    /// Takes a path from a flow. A later path to the same place starts a new one.
    pub fn close(&mut self, number: usize) {
        let Some(flow) = self.flows.get_mut(number) else {
            return;
        };
        flow.paths -= 1;
        if flow.paths == 0 {
            self.numbers.remove(&flow.place);
            self.spare += usize::from(flow.extra);
            if flow.slots == 0 {
                self.flows.remove(number);
            }
        }
    }

    /// Notes that one of a flow's send slots is free again.
    #[inline(always)]
    pub fn vacate(&mut self, number: usize) {
        if let Some(flow) = self.flows.get_mut(number) {
            flow.slots -= 1;
            if flow.slots == 0 && flow.paths == 0 {
                self.flows.remove(number);
            }
        }
    }

    #[inline(always)]
    pub fn get(&mut self, number: usize) -> Option<&mut Flow> {
        self.flows.get_mut(number)
    }

    pub fn number_of(&self, place: Place) -> Option<usize> {
        self.numbers.get(&place).copied()
    }

    /// The window that is set aside for a flow's peer, or for a stranger.
    pub fn grant(&self, number: usize) -> u64 {
        BASE_CREDITS as u64 + self.flows.get(number).map_or(0, |flow| flow.extra.into())
    }

    pub fn numbers(&self) -> Vec<usize> {
        self.numbers.values().copied().collect()
    }

    #[cold]
    pub fn lose(&mut self, number: usize, loss: Loss) {
        if let Some(flow) = self.flows.get_mut(number)
            && !std::mem::replace(&mut flow.is_lost, true)
            && flow.has_paths()
        {
            self.losses.push((flow.place, loss));
        }
    }

    pub fn has_losses(&self) -> bool {
        !self.losses.is_empty()
    }

    /// The next loss to report. Its flow can then be lost again.
    pub fn take_loss(&mut self) -> Option<(Place, Loss)> {
        let (place, loss) = self.losses.pop()?;
        if let Some(&number) = self.numbers.get(&place) {
            self.flows[number].is_lost = false;
        }
        Some((place, loss))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn place(nid: u32) -> Place {
        Place {
            nid,
            ..Place::default()
        }
    }

    #[test]
    fn a_flow_that_outlives_its_report_is_reported_again() {
        let mut flows = Flows::new();
        let number = flows.open(place(1));
        for _ in 0..2 {
            flows.lose(number, Loss::exited());
            flows.lose(number, Loss::exited());
            assert_eq!(flows.take_loss().map(|(place, _)| place), Some(place(1)));
            assert!(flows.take_loss().is_none());
        }
    }

    #[test]
    fn a_sender_never_passes_its_grant_and_never_stalls() {
        let (mut sender, mut receiver) = (Flows::new(), Flows::new());
        let (to, from) = (sender.open(place(1)), receiver.open(place(2)));
        let (flow, grant) = (sender.get(to).unwrap(), receiver.grant(from));
        let mut unread = VecDeque::new();
        for len in (1..=MAX_PACKET).step_by(7).cycle().take(20_000) {
            let ticket = loop {
                if let Some(ticket) = flow.quote(len) {
                    break ticket;
                }
                let (read, _): (Ticket, usize) = unread.pop_front().expect("the sender stalled");
                if read.wants_answer {
                    flow.answered(read.stamp, grant);
                    flow.answered(read.stamp.wrapping_sub(1), u64::MAX);
                }
            };
            flow.spend(ticket);
            unread.push_back((ticket, len.div_ceil(CREDIT_BYTES)));
            assert!(unread.iter().map(|(_, cost)| *cost as u64).sum::<u64>() <= grant);
        }
        assert_eq!(u64::from(flow.window), grant);
    }

    #[test]
    fn grants_stay_within_the_spare_credits_and_come_back() {
        let mut flows = Flows::new();
        let numbers: Vec<_> = (0..2000).map(|nid| flows.open(place(nid))).collect();
        let extra = |&number| flows.grant(number) as usize - BASE_CREDITS;
        assert!(numbers.iter().map(extra).sum::<usize>() <= SPARE_CREDITS);
        numbers.into_iter().for_each(|number| flows.close(number));
        assert_eq!((flows.spare, flows.flows.len()), (SPARE_CREDITS, 0));
    }
}
