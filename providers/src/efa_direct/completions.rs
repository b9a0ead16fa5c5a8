//! What each completion leads to.

use tautline_transport::datagram::{Arrivals, Header};
use tautline_transport::{Loss, LossKind, Started};

use super::rma_qp::RmaQp;
use super::spec::{Completion, Queue, Status, limits};
use super::{EfaDirect, NO_PATH, Path, Sent};

/// The most completions that one poll takes.
const BUDGET: usize = 32;

impl EfaDirect {
    #[inline(always)]
    pub(super) fn take_completions(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let mut taken = 0;
        while taken < BUDGET
            && let Some(completion) = self.rings.take()
        {
            taken += 1;
            match completion.queue() {
                Queue::SEND if completion.status() == Status::OK => self.finish(completion.id()),
                Queue::SEND => self.fail(completion.id(), completion.status(), arrivals),
                _ => self.receive(completion, arrivals),
            }
        }
        if taken > 0 {
            self.rings.give_back();
        }
        taken > 0
    }

    #[inline(always)]
    fn receive(&mut self, completion: Completion, arrivals: &mut impl Arrivals<Path>) {
        let id = completion.id();
        let packet = self
            .incoming
            .get(id)
            .as_source()
            .take(completion.length().into());
        match (completion.status(), packet.read::<Header>()) {
            (Status::OK, Some((header, body))) => arrivals.packet(&header, body, || None),
            // Offering a buffer to a queue pair that has failed would only fail again.
            (Status::FLUSHED, _) => return,
            _ => arrivals.rejected(),
        }
        if usize::from(id) < limits::RECEIVE_DEPTH {
            // SAFETY: the buffer outlives the rings, and has just left them.
            unsafe {
                self.rings
                    .offer(id, self.incoming.piece(id, self.max_packet))
            };
        }
    }

    #[inline(always)]
    fn finish(&mut self, id: u16) {
        if let Some(sent) = self
            .sent
            .get_mut(usize::from(id))
            .filter(|sent| sent.path != NO_PATH)
        {
            self.paths.land(std::mem::replace(&mut sent.path, NO_PATH));
            self.free.push(id);
        }
    }

    #[cold]
    fn fail(&mut self, id: u16, status: Status, arrivals: &mut impl Arrivals<Path>) {
        let state = self
            .sent
            .get(usize::from(id))
            .and_then(|sent| self.paths.states.get(sent.path));
        if let Some(state) = state.filter(|state| !state.is_forgotten) {
            let unreachable = |why| Loss::new(LossKind::Unreachable, why);
            let loss = match status {
                Status::RECEIVER_NOT_READY if self.refused.contains(&id) => return,
                Status::RECEIVER_NOT_READY => return self.refused.push(id),
                Status::BAD_DESTINATION | Status::ABORTED => Loss::exited(),
                Status::RECEIVER_TOO_SHORT => {
                    Loss::misbehaved("an address that overstates its buffers")
                }
                Status::STOPPED_ANSWERING => unreachable("its EFA has stopped answering".into()),
                Status::NEVER_ANSWERED => unreachable(
                    "its EFA never answered; the security group must allow all traffic to and \
                     from itself"
                        .into(),
                ),
                other => unreachable(format!(
                    "the EFA reported status {other:?}; see the kernel's log"
                )),
            };
            arrivals.bounced(&state.path, None, loss);
        }
        self.finish(id);
    }

    pub(super) fn repeat_refused(&mut self) {
        while let Some(id) = self.refused.pop() {
            let Sent { request, path } = self.sent[usize::from(id)];
            if self
                .paths
                .states
                .get(path)
                .is_some_and(|state| !state.is_forgotten)
            {
                // SAFETY: it has kept its buffer and its share of the ring.
                unsafe { self.rings.post(request) };
            } else {
                self.finish(id);
            }
        }
        self.rings.ring();
    }

    #[inline(never)]
    pub(super) fn poll_operations(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let had_stopped = !self.stopped.is_empty();
        for (_, token) in self.stopped.drain(..) {
            arrivals.finished(token, Started::Unsupported);
        }
        let moved = self
            .rma_qp
            .as_mut()
            .is_some_and(|rma_qp| rma_qp.poll(arrivals));
        self.has_operations = self.rma_qp.as_ref().is_some_and(RmaQp::is_busy);
        moved || had_stopped
    }
}
