//! What to make of each packet that comes in.

use tautline_hw::shared::{DestBuf, SourceBuf};

use super::connection::{RESERVE, sum};
use super::connection_table::ConnectionTable;
use super::pool::MAX_BODY;
use super::receiver::OutOfOrder;
use super::wire::{Context, Head, Purpose};
use super::{ACK_DELAY, Nanos};
use crate::datagram::{Arrivals, Datagram, Header, MIN_BODY};
use crate::{Loss, Sink, Started};

/// Past this weight of undelivered packets in all, a lossy link keeps only each peer's reserve.
const INCOMING_BUDGET: usize = 8 << 20;

/// A connection table that is taking packets.
pub struct Intake<'a, D: Datagram, S> {
    table: &'a mut ConnectionTable<D>,
    sink: &'a mut S,
    now: Nanos,
}

impl<D: Datagram> ConnectionTable<D> {
    #[inline(always)]
    pub fn intake<'a, S>(&'a mut self, sink: &'a mut S, now: Nanos) -> Intake<'a, D, S> {
        Intake {
            table: self,
            sink,
            now,
        }
    }

    #[inline(always)]
    pub(super) fn touch(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.connections[slot].is_touched, true) {
            self.touched.push(slot as u32);
        }
    }
}

impl<D: Datagram, S: Sink> Intake<'_, D, S> {
    /// Takes a packet if it is the next frame of a connection on which all is well. Nothing is then
    /// left to do but the acknowledgement.
    #[inline(always)]
    fn routine(&mut self, head: Head, body: SourceBuf<'_>) -> Option<()> {
        let (table, now) = (&mut *self.table, self.now);
        let connection = table.connections.get_mut(head.slot())?;
        let is_up = connection.is_up();
        let (sender, receiver) = (&mut connection.sender, &mut connection.receiver);
        let context = Context {
            key: connection.far.inbound_key,
            seq: receiver.next_seq(),
            ack: head.ack(sender.next_seq()),
            sum: 0,
        };
        let peer = connection.peer?;
        let is_well = is_up && sender.is_calm();
        let is_next = head.has_seq(context.seq) && receiver.holds_nothing();
        (is_well && is_next && head.is_genuine(context)).then_some(())?;
        sender.acknowledge_calmly(context.ack, now, D::LINK, &mut table.common.pool);
        receiver.pass_alone();
        receiver.ack_at = receiver.ack_at.min(now + ACK_DELAY);
        connection.state.heard();
        (table.timers).set(&mut connection.is_timed, head.slot(), receiver.ack_at);
        self.sink.frame(peer, head.kind(), head.word(), body);
        Some(())
    }

    /// Takes any packet.
    #[inline(never)]
    fn examine(
        &mut self,
        head: Head,
        body: SourceBuf<'_>,
        origin: impl FnOnce() -> Option<D::Path>,
    ) {
        let purpose = head.purpose().filter(|_| body.len() <= MAX_BODY);
        let verdict = match purpose {
            None => None,
            Some(Purpose::Hello) => self.table.greeting(head, body, origin),
            Some(purpose) if D::LINK.checked => self.numbered(head, purpose, body, 0),
            Some(purpose) => {
                // The checksum must be of the very bytes that are used.
                let mut copy = self.table.common.pool.take(body.len());
                body.append_to(&mut copy);
                let verdict = self.numbered(head, purpose, copy[..].into(), sum::<D>(&copy));
                self.table.common.pool.give(copy);
                verdict
            }
        };
        // The spare copies of a close find their connection gone.
        if verdict.is_none() && purpose != Some(Purpose::Close) {
            self.rejected();
        }
    }

    /// Takes a packet of a connection. `None` rejects it.
    #[inline(always)]
    fn numbered(
        &mut self,
        head: Head,
        purpose: Purpose,
        body: SourceBuf<'_>,
        sum: u32,
    ) -> Option<()> {
        let (table, now) = (&mut *self.table, self.now);
        let connection = table.connections.get_mut(head.slot())?;
        let context = Context {
            key: connection.far.inbound_key,
            seq: head.seq(connection.receiver.next_seq()),
            ack: head.ack(connection.sender.next_seq()),
            sum,
        };
        let state = &connection.state;
        let is_reported_lost = state.is_over() && !state.has_report();
        if !head.is_genuine(context) || state.peer_epoch().is_none() || is_reported_lost {
            return None;
        }
        connection.state.heard();
        let pool = &mut table.common.pool;
        if matches!(purpose, Purpose::Ack | Purpose::Close) {
            let mut bits = [0; MIN_BODY];
            let len = DestBuf::from(&mut bits[..]).copy_from(body);
            let sender = &mut connection.sender;
            let owed = sender.unconfirmed();
            sender.acknowledge(context.ack, &bits[..len], now, D::LINK, pool);
            if head.word() == 1 && sender.unconfirmed() < owed {
                sender.end_backoff();
            }
            if purpose == Purpose::Close {
                connection.state.fail(Loss::exited());
            }
            table.touch(head.slot());
            return Some(());
        }
        let (sender, receiver) = (&mut connection.sender, &mut connection.receiver);
        sender.acknowledge(context.ack, &[], now, D::LINK, pool);
        let is_next = context.seq == receiver.next_seq() && !receiver.is_ready();
        let taker = connection.peer.filter(|_| is_next);
        // A gap means a loss only where packets can be lost.
        let is_routine = D::LINK.reliable || (taker.is_some() && receiver.holds_nothing());
        let can_wait = purpose == Purpose::Data && is_routine;
        let ack_at = if can_wait { now + ACK_DELAY } else { now };
        receiver.ack_at = receiver.ack_at.min(ack_at);
        receiver.saw_repeat |= purpose == Purpose::Repeat;
        let mut verdict = Some(());
        if let Some(peer) = taker {
            receiver.pass();
            self.sink.frame(peer, head.kind(), head.word(), body);
        } else if receiver.has_seen(context.seq) {
            // A needless repeat is the sender's caution, and no replay.
            verdict = (purpose == Purpose::Repeat).then_some(());
        } else if !receiver.is_in_window(context.seq, body.len()) {
            connection
                .state
                .fail(Loss::misbehaved("more than its window allows"));
        } else if D::LINK.reliable || pool.incoming < INCOMING_BUDGET || receiver.weight() < RESERVE
        {
            let mut held = OutOfOrder {
                kind: head.kind(),
                word: head.word(),
                body: pool.take(body.len()),
            };
            body.append_to(&mut held.body);
            receiver.hold(context.seq, held, pool);
        }
        table.touch(head.slot());
        verdict
    }
}

impl<D: Datagram, S: Sink> Arrivals<D::Path> for Intake<'_, D, S> {
    #[inline(always)]
    fn packet(
        &mut self,
        header: &Header,
        body: SourceBuf<'_>,
        origin: impl FnOnce() -> Option<D::Path>,
    ) {
        let head = Head::of(header);
        let is_plain = D::LINK.checked && head.is_data() && body.len() <= MAX_BODY;
        if !is_plain || self.routine(head, body).is_none() {
            self.examine(head, body, origin);
        }
    }

    #[cold]
    fn bounced(&mut self, path: &D::Path, header: Option<&Header>, loss: Loss) {
        let quote = header.map(Head::of);
        for (slot, connection) in &mut self.table.connections {
            if connection.path == *path && quote.is_none_or(|head| connection.has_sent(head)) {
                connection.state.fail(loss.clone());
                connection.is_touched = true;
                self.table.touched.push(slot as u32);
            }
        }
    }

    fn rejected(&mut self) {
        self.table.rejected += 1;
    }

    #[inline]
    fn finished(&mut self, token: u64, outcome: Started) {
        self.table.end_operation(token);
        self.sink.finished(token, outcome);
    }
}
