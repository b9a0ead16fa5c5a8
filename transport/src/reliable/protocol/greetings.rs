//! Taking hellos, and answering those that belong to no connection.

use tautline_hw::shared::SourceBuf;
use zerocopy::IntoBytes;

use super::Nanos;
use super::connection::{send_hello, sum};
use super::connection_table::{ConnectionTable, DeferredReply};
use super::wire::{Context, Head};
use crate::connection::{Hello, Outcome};
use crate::datagram::Datagram;
use crate::{Address, LossKind};

impl<D: Datagram> ConnectionTable<D> {
    /// `None` rejects the packet.
    #[cold]
    pub(super) fn greeting(
        &mut self,
        head: Head,
        body: SourceBuf<'_>,
        origin: impl FnOnce() -> Option<D::Path>,
    ) -> Option<()> {
        let (hello, _) = body.read::<Hello>()?;
        let context = Context {
            sum: sum::<D>(hello.as_bytes()),
            seq: head.seq(0),
            ack: head.ack(0),
            key: 0,
        };
        head.is_genuine(context).then_some(())?;
        if self.take_hello(&hello) {
            return Some(());
        }
        if let Some(caller) = self.common.manager.caller(&hello) {
            self.deferred_replies
                .push(DeferredReply::Answer(hello, caller));
            return Some(());
        }
        let denial = self
            .common
            .manager
            .denial(&hello)
            .filter(|_| self.upkeep.admit_denial());
        self.deferred_replies
            .extend(denial.map(|denial| DeferredReply::Deny(denial, hello.sender(), origin())));
        None
    }

    /// False if it is for no connection that stands.
    fn take_hello(&mut self, hello: &Hello) -> bool {
        let Some(&slot) = self.by_id.get(&hello.sender()) else {
            return false;
        };
        let connection = &mut self.connections[slot as usize];
        // A caller that is told to wait repeats its request.
        let outcome = connection.state.receive(&self.common.manager, hello);
        if outcome == Outcome::Paired {
            connection.pair(hello);
        }
        self.touch(slot as usize);
        outcome != Outcome::Foreign
    }

    #[cold]
    pub(super) fn run_deferred_replies(&mut self, link: &mut D, now: Nanos) {
        for deferred_reply in std::mem::take(&mut self.deferred_replies) {
            match deferred_reply {
                DeferredReply::Answer(hello, caller) => self.answer(link, &hello, &caller, now),
                DeferredReply::Deny(denial, id, origin) => {
                    let known = self
                        .by_id
                        .get(&id)
                        .map(|&slot| &self.connections[slot as usize].path);
                    if let Some(path) = origin.as_ref().or(known) {
                        let _ = send_hello(link, path, &denial);
                    }
                }
            }
        }
    }

    fn answer(&mut self, link: &mut D, hello: &Hello, caller: &Address, now: Nanos) {
        if !self.by_id.contains_key(&hello.sender()) && !self.upkeep.admit_caller() {
            return;
        }
        match self.find_or_add(link, caller) {
            Ok(slot) => {
                self.take_hello(hello);
                self.serve(link, slot, now);
            }
            Err(loss) if loss.kind == LossKind::Limit => self.out_of_resources = Some(loss.detail),
            Err(_) => self.rejected += 1,
        }
    }
}
