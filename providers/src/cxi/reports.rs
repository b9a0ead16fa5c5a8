//! What each event leads to.

use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, HEADER, Header};
use tautline_transport::{Loss, LossKind, Started};
use zerocopy::FromBytes;

use super::events::WholeEvent;
use super::flows::Place;
use super::memory::Ended;
use super::path::{NO_FLOW, Path};
use super::spec::{Code, EventType, Note, Purpose, TargetEvent};
use super::{Cxi, target};

/// How often a packet is sent again when no path leads to its target any more.
const ORPHAN_TRIES: u32 = 100;
/// The most answers about credit that wait for a send slot. Correct peers cannot reach it.
const MAX_OWED: usize = 1 << 16;

/// The loss that an event's code stands for, if it says that the peer is out of reach.
fn loss_for(code: Code) -> Option<Loss> {
    match code {
        Code::VNI_NOT_FOUND | Code::PORTAL_NOT_FOUND => Some(Loss::exited()),
        Code::UNDELIVERABLE => Some(Loss::new(
            LossKind::Unreachable,
            "the fabric cannot deliver to its NIC; check its node and its link",
        )),
        _ => None,
    }
}

impl Cxi {
    /// Handles an event of the packets' queue.
    #[inline(always)]
    pub(super) fn handle(&mut self, report: WholeEvent, arrivals: &mut impl Arrivals<Path>) {
        match report.kind {
            EventType::PUT => {
                let verdict = self.receive(&report.target, report.code, arrivals);
                verdict.unwrap_or_else(|| arrivals.rejected());
            }
            EventType::ACKNOWLEDGEMENT => self.acknowledged(&report),
            EventType::LINK if report.code == Code::NO_SPACE => {
                self.inbox.declined(report.target.buffer().into());
            }
            EventType::LINK | EventType::COMMAND_FAILURE if report.code != Code::OK => {
                self.fail(target::refusal(report.code));
            }
            EventType::STATE_CHANGE => {
                self.fail("the Slingshot NIC disabled this endpoint; see the kernel's log".into());
            }
            _ => {}
        }
    }

    /// Takes a message from the receive buffers. `None` rejects it.
    #[inline(always)]
    fn receive(
        &mut self,
        event: &TargetEvent,
        code: Code,
        arrivals: &mut impl Arrivals<Path>,
    ) -> Option<()> {
        let note: Note = zerocopy::transmute!(event.note().to_le_bytes());
        let nic = &self.nic;
        let place = || Place {
            nid: event.initiator() & ((1 << nic.nid_bits()) - 1),
            pid: (event.initiator() >> nic.nid_bits()) as u16,
            incarnation: note.incarnation(),
        };
        let (message, empties_buffer) = self.inbox.take(event)?;
        let packet = message.read::<Header>().filter(|_| code == Code::OK);
        match (packet, note.purpose()) {
            (None, _) => {}
            (Some((header, _)), Purpose::CREDIT) => {
                let flow = self.flows.number_of(place());
                if let Some(flow) = flow.and_then(|number| self.flows.get(number))
                    && let Ok((window, _)) = u64::read_from_prefix(&header)
                {
                    flow.answered(note.stamp(), u64::from_le(window));
                }
            }
            (Some((header, body)), purpose) => {
                arrivals.packet(&header, body, || {
                    Some(Path {
                        place: place(),
                        flow: NO_FLOW,
                    })
                });
                if purpose == Purpose::PACKET_WANTING_CREDIT && self.owed.len() < MAX_OWED {
                    self.owed.push_back((place(), note.stamp()));
                }
            }
        }
        let verdict = packet.map(drop);
        if empties_buffer && !self.inbox.post(event.buffer().into(), &mut self.target) {
            self.inbox.declined(event.buffer().into());
        }
        verdict
    }

    #[inline(always)]
    pub(super) fn acknowledged(&mut self, report: &WholeEvent) {
        let slot = report.outcome().user() as usize;
        if let Some(sent) = self.outbox.sent(slot)
            && (report.code == Code::OK || !self.should_resend(slot, report.code))
        {
            self.outbox.finish(slot);
            self.flows.vacate(sent.flow);
        }
    }

    /// Deals with a packet or a probe that its target did not take.
    #[cold]
    fn should_resend(&mut self, slot: usize, code: Code) -> bool {
        let Some(sent) = self.outbox.sent(slot) else {
            return false;
        };
        let loss = match code {
            // Another process has the PID now.
            Code::ENTRY_NOT_FOUND | Code::NO_MATCH if sent.is_probe => Loss::exited(),
            Code::ENTRY_NOT_FOUND
            | Code::NO_MATCH
            | Code::NO_SPACE
            | Code::DROPPED
            | Code::PORTAL_DISABLED => {
                let again = match self.flows.get(sent.flow) {
                    _ if sent.is_probe => false,
                    Some(flow) if flow.is_lost => false,
                    Some(flow) if flow.has_paths() => {
                        flow.is_stuck = true;
                        true
                    }
                    _ => sent.refusals < ORPHAN_TRIES,
                };
                if again {
                    self.outbox.postpone(slot);
                }
                return again;
            }
            _ => loss_for(code).unwrap_or_else(|| {
                let why = format!("a packet for it failed with {code:?}; see the kernel's log");
                Loss::new(LossKind::Unreachable, why)
            }),
        };
        self.flows.lose(sent.flow, loss);
        false
    }

    /// Tells peers that their packets have been read.
    #[cold]
    pub(super) fn answer(&mut self) {
        while let Some(&(place, stamp)) = self.owed.front() {
            let flow = self.flows.number_of(place).unwrap_or(NO_FLOW);
            let note = self.note(Purpose::CREDIT).with_stamp(stamp);
            let mut header = [0; HEADER];
            header[..8].copy_from_slice(&self.flows.grant(flow).to_le_bytes());
            if (self
                .outbox
                .send((place, flow), note, &header, SourceBuf::EMPTY))
            .is_err()
            {
                break;
            }
            if let Some(flow) = self.flows.get(flow) {
                flow.slots += 1;
            }
            self.owed.pop_front();
        }
        self.outbox.flush();
    }

    /// Reports the one-sided operations that have ended, and says whether there were any.
    #[inline(never)]
    pub(super) fn report_operations(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let mut moved = false;
        while let Some(Ended { token, flow, code }) = self.memory.poll() {
            moved = true;
            match loss_for(code) {
                // The operation ends with its peer.
                Some(loss) => self.flows.lose(flow, loss),
                None if code == Code::OK => arrivals.finished(token, Started::Done(0)),
                None => arrivals.finished(token, Started::Refused),
            }
        }
        moved
    }

    #[inline(always)]
    pub(super) fn note(&self, purpose: Purpose) -> Note {
        Note::new()
            .with_incarnation(self.incarnation)
            .with_purpose(purpose)
    }

    /// Ends every flow, since packets or their outcomes may have been lost.
    #[cold]
    pub(super) fn fail(&mut self, cause: String) {
        for flow in self.flows.numbers() {
            self.flows
                .lose(flow, Loss::new(LossKind::Unreachable, &cause));
        }
        self.memory.abandon();
        self.failure.get_or_insert(cause);
    }
}
