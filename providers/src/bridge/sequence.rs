//! Order, acknowledgements and the send window of one connection.
#![forbid(unsafe_code)]

use tautline_hw::shared::Payload;
use tautline_transport::{Loss, PeerId, Sink};

use super::wire::{Header, class};

/// The most frames that a peer may have unacknowledged. Without it libfabric would buffer without
/// limit for a receiver that is slow.
pub(super) const WINDOW: u16 = 64;

#[derive(Debug, Default)]
pub(super) struct Sequence {
    sent: u16,
    acknowledged: u16,
    received: u16,
    /// The value of `received` that the peer was last told.
    told: u16,
    asked: bool,
    /// Frames that completed before an earlier one.
    early: Vec<(Header, Vec<u8>)>,
    /// How many frames the peer sent before it said goodbye.
    last: Option<u16>,
}

impl Sequence {
    #[inline]
    pub fn has_room(&self) -> bool {
        self.sent.wrapping_sub(self.acknowledged) < WINDOW
    }

    pub fn is_settled(&self) -> bool {
        self.sent == self.acknowledged
    }

    pub fn is_over(&self) -> bool {
        self.last == Some(self.received)
    }

    pub fn owes_ack(&self) -> bool {
        self.asked || self.received != self.told
    }

    /// Whether the acknowledgement should not wait for a frame to ride on.
    #[inline]
    pub fn owes_ack_now(&self) -> bool {
        self.asked || self.received.wrapping_sub(self.told) >= WINDOW / 4
    }

    #[inline]
    pub fn header(&self, session: u64, class: u8) -> Header {
        Header {
            session: session.into(),
            sequence: self.sent.into(),
            received: self.received.into(),
            class,
            ..Header::default()
        }
    }

    /// Notes that a message with the last [`header`](Self::header) went out.
    #[inline]
    pub fn did_send(&mut self, class: u8) {
        self.sent = self.sent.wrapping_add((class == class::FRAME).into());
        self.asked = false;
        self.told = self.received;
    }

    /// Takes in a message, and says whether all frames before it have arrived.
    #[inline]
    pub fn accept(
        &mut self,
        from: PeerId,
        header: Header,
        payload: Payload<'_>,
        sink: &mut impl Sink,
    ) -> Result<bool, Loss> {
        let newly = header.received.get().wrapping_sub(self.acknowledged);
        if newly <= self.sent.wrapping_sub(self.acknowledged) {
            self.acknowledged = header.received.get();
        }
        let ahead = header.sequence.get().wrapping_sub(self.received);
        match header.class {
            class::FRAME if ahead == 0 => {
                self.deliver(from, header, payload, sink);
                if !self.early.is_empty() {
                    self.catch_up(from, sink);
                }
            }
            class::FRAME if ahead < WINDOW && self.early.len() < WINDOW.into() => {
                let mut copy = Vec::new();
                payload.append_to(&mut copy);
                self.early.push((header, copy));
            }
            class::ACK => {}
            class::PING => self.asked = true,
            class::BYE => self.last = Some(header.sequence.get()),
            _ => return Err(Loss::misbehaved("a message out of sequence")),
        }
        Ok(ahead == 0)
    }

    #[inline]
    fn deliver(&mut self, from: PeerId, head: Header, body: Payload<'_>, sink: &mut impl Sink) {
        self.received = self.received.wrapping_add(1);
        sink.frame(from, head.kind, head.word.get(), body);
    }

    #[cold]
    fn catch_up(&mut self, from: PeerId, sink: &mut impl Sink) {
        while let Some(next) =
            (self.early.iter()).position(|(header, _)| header.sequence == self.received)
        {
            let (header, payload) = self.early.swap_remove(next);
            self.deliver(from, header, payload[..].into(), sink);
        }
    }
}

#[cfg(test)]
mod tests {
    use tautline_hw::shared::Landing;
    use tautline_transport::{Address, Started};

    use super::*;

    #[derive(Default)]
    struct Words(Vec<u64>);

    impl Sink for Words {
        fn frame(&mut self, _: PeerId, _: u8, word: u64, _: Payload<'_>) {
            self.0.push(word);
        }
        fn admit(&mut self, _: &Address) -> Option<PeerId> {
            None
        }
        fn landing(&mut self, _: PeerId) -> Option<Landing<'_>> {
            None
        }
        fn landed(&mut self, _: PeerId, _: usize) {}
        fn finished(&mut self, _: u64, _: Started) {}
        fn lost(&mut self, _: PeerId, _: Loss) {}
        fn starved(&mut self, _: String) {}
    }

    fn send(from: &mut Sequence, class: u8, word: u64) -> Header {
        let mut header = from.header(1, class);
        header.word = word.into();
        from.did_send(class);
        header
    }

    fn accept(to: &mut Sequence, header: Header, words: &mut Words) -> Result<bool, Loss> {
        to.accept(PeerId(0), header, Payload::EMPTY, words)
    }

    #[test]
    fn whole_windows_in_reverse_arrive_in_order_across_the_wrap() {
        let (mut sender, mut receiver) = (Sequence::default(), Sequence::default());
        let (mut words, mut numbers) = (Words::default(), 0..);
        while words.0.len() < 70_000 {
            let mut window = Vec::new();
            while sender.has_room() {
                window.push(send(&mut sender, class::FRAME, numbers.next().unwrap()));
            }
            assert_eq!(window.len(), WINDOW.into());
            for header in window.into_iter().rev() {
                accept(&mut receiver, header, &mut words).unwrap();
            }
            assert!(receiver.owes_ack_now() && !sender.is_settled());
            accept(&mut sender, send(&mut receiver, class::ACK, 0), &mut words).unwrap();
            assert!(sender.is_settled());
        }
        assert!(words.0.iter().copied().eq(0..words.0.len() as u64));
    }

    #[test]
    fn a_goodbye_waits_for_the_frames_before_it() {
        let (mut sender, mut receiver) = (Sequence::default(), Sequence::default());
        let mut words = Words::default();
        let frame = send(&mut sender, class::FRAME, 7);
        accept(&mut receiver, send(&mut sender, class::BYE, 0), &mut words).unwrap();
        assert!(!receiver.is_over());
        accept(&mut receiver, frame, &mut words).unwrap();
        assert!(receiver.is_over());
        assert_eq!(words.0, [7]);
    }

    #[test]
    fn a_peer_that_ignores_the_window_is_refused() {
        let (mut sender, mut receiver) = (Sequence::default(), Sequence::default());
        send(&mut sender, class::FRAME, 0);
        let early = send(&mut sender, class::FRAME, 1);
        let held =
            (0..1000).take_while(|_| accept(&mut receiver, early, &mut Words::default()).is_ok());
        assert_eq!(held.count(), WINDOW.into());
    }
}
