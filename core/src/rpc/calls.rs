//! A client's calls, from their first poll to their answer. It does no I/O.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use bytes::Bytes;
use slab::Slab;
use tokio::time::Instant;

use super::request::{Error, Request};
use super::wire::{Garbage, Head, Kind, Limits, Load, is_apart};

#[derive(Debug)]
enum Stage {
    /// It waits for the server to have room. The number gives its turn.
    Queued(Kind, Request, u64),
    /// It was dropped while it was queued.
    Withdrawn,
    Sent,
    /// The answer's body is on its way.
    Arriving(Head),
    Done(Result<Bytes, Error>),
}

#[derive(Debug)]
struct Entry {
    stage: Stage,
    len: usize,
    /// `None` once the caller has gone or been woken.
    waker: Option<Waker>,
}

/// An entry's key is its call's id.
#[derive(Debug)]
pub(super) struct Calls {
    entries: Slab<Entry>,
    /// The short calls and the long ones, so that a short one never waits for room for a long one.
    queues: [VecDeque<usize>; 2],
    turns: u64,
    withdrawn: usize,
    cancels: Vec<usize>,
    load: Load,
    pub limits: Limits,
    failure: Option<Error>,
    /// The driver's, while it sleeps.
    pub driver: Option<Waker>,
    /// Whether the last handle has gone.
    pub is_closed: bool,
}

impl Default for Calls {
    fn default() -> Self {
        Self {
            entries: Slab::new(),
            queues: Default::default(),
            turns: 0,
            withdrawn: 0,
            cancels: Vec::new(),
            load: Load::default(),
            limits: Limits {
                calls: 1.into(),
                bytes: 0.into(),
            },
            failure: None,
            driver: None,
            is_closed: false,
        }
    }
}

impl Calls {
    pub fn start(&mut self, kind: Kind, request: Request, waker: &Waker) -> Result<usize, Error> {
        let (len, limit) = (request.body.len(), self.limits.bytes.get() as usize);
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        } else if len > limit {
            return Err(Error::TooLong { len, limit });
        }
        self.turns += 1;
        let stage = Stage::Queued(kind, request, self.turns);
        let id = self.entries.insert(Entry {
            stage,
            len,
            waker: Some(waker.clone()),
        });
        self.queues[usize::from(is_apart(len))].push_back(id);
        Ok(id)
    }

    pub fn poll(&mut self, id: usize, waker: &Waker) -> Poll<Result<Bytes, Error>> {
        let entry = &mut self.entries[id];
        match (&mut entry.stage, &mut entry.waker) {
            (Stage::Done(result), _) => {
                let result = std::mem::replace(result, Err(Error::TimedOut));
                self.entries.remove(id);
                return Poll::Ready(result);
            }
            (_, Some(known)) => known.clone_from(waker),
            (_, None) => {}
        }
        Poll::Pending
    }

    /// The caller has gone.
    pub fn abandon(&mut self, id: usize) {
        let entry = &mut self.entries[id];
        entry.waker = None;
        match entry.stage {
            Stage::Queued(..) => {
                (entry.stage, self.withdrawn) = (Stage::Withdrawn, self.withdrawn + 1)
            }
            Stage::Sent => self.cancels.push(id),
            Stage::Done(_) => drop(self.entries.remove(id)),
            Stage::Withdrawn | Stage::Arriving(_) => {}
        }
        // Finding each one at once would take as long as the queue is.
        if self.withdrawn > self.queues.iter().map(VecDeque::len).sum::<usize>() / 2 {
            self.withdrawn = 0;
            for queue in &mut self.queues {
                queue.retain(|&id| {
                    !matches!(self.entries[id].stage, Stage::Withdrawn)
                        || self.entries.try_remove(id).is_none()
                });
            }
        }
    }

    /// The queue whose first call goes next.
    fn next_queue(&self) -> Option<usize> {
        let turn = |queue: usize| {
            let entry = &self.entries[*self.queues[queue].front()?];
            match entry.stage {
                Stage::Queued(.., turn) => self
                    .load
                    .has_room(entry.len, self.limits)
                    .then_some((turn, queue)),
                _ => Some((0, queue)),
            }
        };
        [0, 1]
            .into_iter()
            .filter_map(turn)
            .min()
            .map(|(_, queue)| queue)
    }

    pub fn has_work(&self) -> bool {
        self.is_closed || !self.cancels.is_empty() || self.next_queue().is_some()
    }

    /// Gives the records that can be sent now.
    pub fn take_records(&mut self, records: &mut Vec<(Head, Bytes)>) {
        // They go first, since one's id may have been answered and given to a new call.
        let cancel = |id| (Head::new(Kind::Cancel, id as u32, 0), Bytes::new());
        records.extend(self.cancels.drain(..).map(cancel));
        let mut now = None;
        while let Some(id) = self
            .next_queue()
            .and_then(|queue| self.queues[queue].pop_front())
        {
            let entry = &mut self.entries[id];
            let Stage::Queued(kind, request, _) = std::mem::replace(&mut entry.stage, Stage::Sent)
            else {
                self.entries.remove(id);
                self.withdrawn -= 1;
                continue;
            };
            let mut head = Head::new(kind, id as u32, entry.len);
            head.method = request.method.into();
            if let Some(deadline) = request.deadline {
                let left = deadline - *now.get_or_insert_with(Instant::now);
                head.micros = u64::try_from(left.as_micros() + 1).unwrap_or(0).into();
            }
            self.load.add(entry.len);
            records.push((head, request.body));
        }
    }

    /// An answer's head has come. True if the caller still wants its body.
    pub fn hear(&mut self, head: Head) -> Result<bool, Garbage> {
        let entry = self.entries.get_mut(head.id.get() as usize);
        let entry = entry
            .filter(|entry| matches!(entry.stage, Stage::Sent))
            .ok_or(Garbage)?;
        entry.stage = Stage::Arriving(head);
        let is_answer = matches!(head.kind, Kind::Reply | Kind::Failed | Kind::Dropped);
        is_answer.then_some(entry.waker.is_some()).ok_or(Garbage)
    }

    /// The head of the answer whose body is awaited.
    pub fn arriving(&self, id: u32) -> Result<Head, Garbage> {
        match self.entries.get(id as usize).map(|entry| &entry.stage) {
            Some(Stage::Arriving(head)) => Ok(*head),
            _ => Err(Garbage),
        }
    }

    /// Ends a call whose head has been [heard](Calls::hear), and gives whom to wake.
    pub fn answer(&mut self, head: Head, body: Option<Bytes>) -> Option<Waker> {
        let id = head.id.get() as usize;
        let entry = &mut self.entries[id];
        self.load.remove(entry.len);
        if entry.waker.is_none() {
            self.entries.remove(id);
            return None;
        }
        entry.stage = Stage::Done(match (head.kind, body) {
            (Kind::Reply, Some(body)) => Ok(body),
            (Kind::Failed, Some(text)) => Err(Error::Failed(String::from_utf8_lossy(&text).into())),
            (_, Some(_)) => Err(Error::TimedOut),
            (_, None) => Err(Error::Failed(format!(
                "no memory for a reply of {} bytes",
                head.len
            ))),
        });
        entry.waker.take()
    }

    /// Ends every call, now and later.
    pub fn fail(&mut self, why: crate::Error, woken: &mut Vec<Waker>) {
        let why = self.failure.get_or_insert(why.into());
        (self.queues, self.cancels, self.withdrawn) = Default::default();
        self.entries.retain(|_, entry| {
            if let Some(waker) = entry.waker.take() {
                entry.stage = Stage::Done(Err(why.clone()));
                woken.push(waker);
            }
            matches!(entry.stage, Stage::Done(_))
        });
    }
}
