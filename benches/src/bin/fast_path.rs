//! The program that the lab's `instructions` suite counts: `fast_path shm|default TRAFFIC MESSAGES`.
//!
//! Both endpoints are in one thread, so nothing waits and every run takes the same paths. It is no
//! example, because development dependencies would change features and force a second build.

use std::error::Error;
use std::hint::black_box;

use tautline::providers::shm::Shm;
use tautline::select::Request;
use tautline::{
    Access, Atomic, Config, Endpoint, Event, Peer, Progress, RawBytes, Region, Result,
    SharedBuffer, Target, Ticket, Transport,
};

const TAG: u64 = 7;
/// The messages of a round, where several are in flight.
const WINDOW: usize = 64;

#[inline(never)]
fn counted_send<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[inline(never)]
fn counted_recv<R>(work: impl FnOnce() -> R) -> R {
    work()
}

struct Pair<T: Transport> {
    sender: Endpoint<T>,
    receiver: Endpoint<T>,
    peer: Peer,
    messages: u64,
}

impl<T: Transport> Pair<T> {
    /// One message at a time, in one way of calling.
    fn each(
        &mut self,
        is_answered: bool,
        mut send: impl FnMut(&mut Endpoint<T>, Peer, &[u8; 8]) -> Result<()>,
        mut receive: impl FnMut(&mut Endpoint<T>) -> Result<[u8; 8]>,
    ) -> Result<()> {
        let (mut sender, mut receiver) = (&mut self.sender, &mut self.receiver);
        let (mut peer, mut back) = (self.peer, receiver.peer(&sender.address())?);
        for number in 0..self.messages {
            let bytes = black_box(number.to_ne_bytes());
            counted_send(|| send(sender, peer, &bytes))?;
            assert_eq!(counted_recv(|| receive(receiver))?, bytes);
            if is_answered {
                (sender, receiver, peer, back) = (receiver, sender, back, peer);
            }
        }
        Ok(())
    }

    /// Windows of messages, whose receives are posted `late` or in steps of `stride`.
    fn windows(&mut self, late: bool, stride: usize) -> Result<()> {
        let (mut tickets, mut words) = (Vec::with_capacity(WINDOW), [0u64; WINDOW]);
        for _ in 0..self.messages / WINDOW as u64 {
            for tag in 0..WINDOW as u64 {
                counted_send(|| self.sender.send(self.peer, tag, &tag.to_ne_bytes()))?;
            }
            counted_recv(|| {
                while late && self.receiver.progress() {}
                for at in (0..WINDOW).map(|turn| turn * stride % WINDOW) {
                    let into = RawBytes::new(words.as_mut_ptr().wrapping_add(at).cast(), 8);
                    // SAFETY: it is finished below.
                    tickets.push(unsafe { self.receiver.post_recv_raw(at as u64, &[into]) });
                }
                finish_all(&mut self.receiver, &mut tickets)
            })?;
            assert!((0..).zip(words).all(|(tag, word)| tag == word));
        }
        Ok(())
    }

    /// Windows of one-sided operations, on memory that the initiator maps or that its owner serves.
    fn one_sided(
        &mut self,
        is_mapped: bool,
        start: impl Fn(&mut Endpoint<T>, Target) -> Ticket,
    ) -> Result<()> {
        let region = Region::new(vec![0u8; 4096]);
        let memory = match is_mapped {
            true => self.receiver.alloc(4096)?,
            false => SharedBuffer::clone(&region),
        };
        let key = self.receiver.register(&memory, Access::ReadWrite);
        let (at, mut tickets) = (Target::new(self.peer, key), Vec::with_capacity(WINDOW));
        for _ in 0..self.messages / WINDOW as u64 {
            counted_send(|| tickets.extend((0..WINDOW).map(|_| start(&mut self.sender, at))));
            counted_recv(|| while self.receiver.progress() {});
            counted_send(|| finish_all(&mut self.sender, &mut tickets))?;
        }
        assert_ne!(memory.to_vec()[..8], [0; 8]);
        Ok(())
    }
}

fn finish_all<T: Transport>(endpoint: &mut Endpoint<T>, tickets: &mut Vec<Ticket>) -> Result<()> {
    (tickets.drain(..)).try_for_each(|ticket| endpoint.finish(ticket).map(drop))
}

fn run<T: Transport>(
    open: impl Fn() -> Result<Endpoint<T>>,
    traffic: &str,
    messages: u64,
) -> Result<(), Box<dyn Error>> {
    let (mut sender, mut receiver) = (open()?, open()?);
    let peer = sender.peer(&receiver.address())?;
    // A burst, for which the sender gets a FIFO that holds a window.
    for _ in 0..4 * WINDOW {
        while sender.try_send(peer, TAG, &[]).is_err() {
            receiver.progress();
        }
    }
    (0..4 * WINDOW).try_for_each(|_| receiver.recv(TAG, &mut []).map(drop))?;
    assert_eq!(sender.route(peer)?.provider, "shm");
    let mut pair = Pair {
        sender,
        receiver,
        peer,
        messages,
    };

    let send = |endpoint: &mut Endpoint<T>, to, bytes: &[u8; 8]| endpoint.send(to, TAG, bytes);
    let (mut outgoing, mut incoming) = (vec![0; 8], vec![0; 8]);
    let put = |endpoint: &mut Endpoint<T>, at| {
        // SAFETY: the bytes are static.
        unsafe { endpoint.post_put_raw(at, &[RawBytes::new([1; 8].as_ptr(), 8)], None) }
    };
    let add = |endpoint: &mut Endpoint<T>, at| endpoint.post_atomic(at, Atomic::Add(1u64));
    match traffic {
        "one-way" | "answers" => pair.each(traffic == "answers", send, |endpoint| {
            filled(|into| endpoint.recv(TAG, into))
        }),
        "raw" => pair.each(
            false,
            // SAFETY: it is finished at once.
            |endpoint, to, bytes| match unsafe {
                endpoint.post_send_raw(to, TAG, &[RawBytes::new(bytes.as_ptr(), 8)])
            } {
                Some(ticket) => endpoint.finish(ticket).map(drop),
                None => Ok(()),
            },
            |endpoint| {
                filled(|into| {
                    // SAFETY: as above.
                    let ticket = unsafe {
                        endpoint.post_recv_raw(TAG, &[RawBytes::new(into.as_mut_ptr(), 8)])
                    };
                    endpoint.finish(ticket)
                })
            },
        ),
        "try" => pair.each(
            false,
            |endpoint, to, bytes| endpoint.try_send(to, TAG, bytes),
            |endpoint| filled(|into| endpoint.try_recv(TAG, into)),
        ),
        "scope" => pair.each(
            false,
            |endpoint, to, bytes| {
                endpoint
                    .scope(|scope| Ok(scope.send(to, TAG, bytes)))
                    .map(drop)
            },
            |endpoint| filled(|into| endpoint.scope(|scope| Ok(scope.recv(TAG, into)))),
        ),
        "owned" => pair.each(
            false,
            |endpoint, to, bytes| {
                outgoing.copy_from_slice(bytes);
                let ticket = endpoint.post_send(to, TAG, std::mem::take(&mut outgoing));
                let done = endpoint.wait(ticket)?;
                outgoing = done.buffer.into_vec();
                done.result.map(drop)
            },
            |endpoint| {
                let ticket = endpoint.post_recv(TAG, std::mem::take(&mut incoming));
                let done = endpoint.wait(ticket)?;
                incoming = done.buffer.into_vec();
                done.result
                    .map(|_| *incoming.first_chunk().expect("8 bytes"))
            },
        ),
        "events" => pair.each(false, send, |endpoint| {
            let ticket = endpoint.post_recv(TAG, std::mem::take(&mut incoming));
            endpoint.enqueue(ticket, 0);
            loop {
                if let Event::Done { completion, .. } = endpoint.next_event()? {
                    incoming = completion.buffer.into_vec();
                    return completion
                        .result
                        .map(|_| *incoming.first_chunk().expect("8 bytes"));
                }
            }
        }),
        "in-order" => pair.windows(false, 1),
        "late" => pair.windows(true, 1),
        "shuffled" => pair.windows(false, 37),
        "late-shuffled" => pair.windows(true, 37),
        "mapped-put" | "served-put" => pair.one_sided(traffic == "mapped-put", put),
        "mapped-add" | "served-add" => pair.one_sided(traffic == "mapped-add", add),
        _ => return Err(format!("no traffic is named {traffic}").into()),
    }
    .map_err(Into::into)
}

#[inline(always)]
fn filled<R>(fill: impl FnOnce(&mut [u8; 8]) -> Result<R>) -> Result<[u8; 8]> {
    let mut bytes = [0; 8];
    fill(&mut bytes).map(|_| bytes)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let config = Config::new().request(Request::new().loopback_only(true));
    // The thread would do some of the work whenever this one is descheduled.
    let config = config.progress(Progress::Manual);
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["shm", traffic, messages] => run(|| config.open_on::<Shm>(), traffic, messages.parse()?),
        ["default", traffic, messages] => run(|| config.open(), traffic, messages.parse()?),
        _ => Err("usage: fast_path shm|default TRAFFIC MESSAGES".into()),
    }
}
