//! Rank 0, while it admits the other ranks and turns strangers away.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::net::{getpeername, sockopt};
use subtle::ConstantTimeEq;
use tautline_transport::os::{self, Listener, Socket, Verdict};

use super::frame::{Frame, MAX_HELLO_LEN};
use super::hub::{self, Hub};
use crate::backend::Place;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// How long descriptors may be short. By then the listener has taken back those of silent callers.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(1);

struct Caller {
    stream: Stream,
    from: SocketAddr,
}

/// What a caller said first, and whatever followed it.
struct Greeting {
    place: Place,
    token: Vec<u8>,
    unread: Vec<u8>,
    from: SocketAddr,
}

struct Acceptor<'a> {
    listener: Listener,
    address: SocketAddr,
    size: usize,
    token: &'a [u8],
    admitted: BTreeMap<usize, Caller>,
    /// The likeliest reason for a rank to be missing.
    last_refusal: Option<Error>,
}

/// Returns once every rank has joined, and closes the port.
pub(super) fn admit_all(
    listener: TcpListener,
    size: usize,
    token: &[u8],
    deadline: Deadline,
) -> Result<Hub> {
    let open = || {
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        Ok((
            Listener::new(vec![OwnedFd::from(listener).into()])?,
            address,
        ))
    };
    let (listener, address) =
        open().map_err(|error| Error::Failed(os::explain("rank 0 cannot listen", &error)))?;
    let mut acceptor = Acceptor {
        listener,
        address,
        size,
        token,
        admitted: BTreeMap::new(),
        last_refusal: None,
    };
    acceptor
        .fill(deadline)
        .inspect_err(|error| hub::report(acceptor.admitted.values().map(|c| &c.stream), error))?;
    // Closed before anyone is released, so that the next job may use the same port.
    drop(acceptor.listener);
    let members = acceptor.admitted.into_iter();
    let hub = Hub {
        members: members
            .map(|(rank, caller)| (rank, caller.stream))
            .collect(),
    };
    hub.broadcast(&Frame::Ready.encode(), deadline)?;
    Ok(hub)
}

fn hear(socket: &Socket, heard: &mut Vec<u8>) -> Verdict<Greeting> {
    let Ok(is_full) = socket.gather(heard, MAX_HELLO_LEN) else {
        return Verdict::Reject;
    };
    let from = getpeername(socket).ok().flatten();
    match (Frame::parse(heard), from.map(SocketAddr::try_from)) {
        (Ok(None), _) if !is_full => Verdict::Wait,
        (Ok(Some((Frame::Hello { place, token }, len))), Some(Ok(from))) => {
            Verdict::Accept(Greeting {
                place,
                token,
                unread: heard.split_off(len),
                from,
            })
        }
        _ => Verdict::Reject,
    }
}

impl Acceptor<'_> {
    fn fill(&mut self, deadline: Deadline) -> Result<()> {
        let mut shortage = None;
        loop {
            self.watch_admitted()?;
            let (greetings, short) = self.listener.answer(os::coarse_now(), hear);
            if short.is_none() || !greetings.is_empty() {
                shortage = None;
            }
            for (socket, greeting) in greetings {
                self.admit(socket, greeting)?;
            }
            if self.admitted.len() == self.size - 1 {
                return Ok(());
            }
            if let Some(why) = short
                && (shortage.get_or_insert_with(|| Deadline::after(SHORTAGE_LIMIT))).passed()
            {
                let why = format!("rank 0 needs a descriptor for each rank, and failed in {why}");
                return Err(Error::Failed(why));
            }
            if deadline.passed() {
                return Err(deadline.missed(self.missing()));
            }
            let ranks = self.admitted.values();
            let ranks = ranks.map(|caller| PollFd::new(&caller.stream, PollFlags::IN));
            let listener = PollFd::new(&self.listener, PollFlags::IN);
            let nap = self.listener.retry_after().unwrap_or(Duration::MAX);
            hub::wait(
                ranks.chain([listener]),
                Deadline::after(nap.min(deadline.left())),
            )?;
        }
    }

    fn admit(&mut self, socket: Socket, greeting: Greeting) -> Result<()> {
        let (Place { rank, size }, from) = (greeting.place, greeting.from);
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        let stream = Stream::resume(socket, greeting.unread);
        let caller = Caller { stream, from };
        self.watch(rank)?;
        let cause = if greeting.token.ct_ne(self.token).into() {
            "its token differs from rank 0's".to_owned()
        } else if size != self.size {
            format!("its job has size {size}, but rank 0's has {}", self.size)
        } else if rank == 0 {
            "that rank is taken".to_owned()
        } else if let Some(first) = self.admitted.get(&rank) {
            // Nothing says which of the two belongs, so the job cannot go on with either.
            let error = Error::Failed(format!(
                "rank {rank} joined twice, from {} and from {from}: give each process its own rank",
                first.from
            ));
            hub::report([&caller.stream], &error);
            return Err(error);
        } else {
            self.admitted.insert(rank, caller);
            return self.watch(rank);
        };
        let refusal = Error::Failed(format!("rank {rank} from {from} was refused: {cause}"));
        tracing::warn!("{refusal}");
        hub::report([&caller.stream], &refusal);
        self.last_refusal = Some(refusal);
        Ok(())
    }

    fn watch_admitted(&mut self) -> Result<()> {
        let ranks: Vec<_> = self.admitted.keys().copied().collect();
        ranks.into_iter().try_for_each(|rank| self.watch(rank))
    }

    /// A rank that leaves before the job has formed may come back.
    fn watch(&mut self, rank: usize) -> Result<()> {
        let caller = self.admitted.get_mut(&rank);
        match caller.map(|caller| caller.stream.try_receive(Frame::parse)) {
            Some(Ok(None)) => {}
            Some(Ok(Some(Frame::GiveUp))) => return Err(hub::gave_up(rank, &self.missing())),
            _ => drop(self.admitted.remove(&rank)),
        }
        Ok(())
    }

    fn missing(&self) -> String {
        let missing = (1..self.size).filter(|rank| !self.admitted.contains_key(rank));
        let mut missing: Vec<_> = missing.collect();
        if missing.is_empty() {
            missing.push(0);
        }
        let mut text = format!("{} to join at {}", hub::name_ranks(&missing), self.address);
        if let Some(refusal) = &self.last_refusal {
            text += &format!(" ({refusal})");
        }
        text
    }
}
