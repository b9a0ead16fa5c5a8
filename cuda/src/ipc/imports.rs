//! The memory of other processes that this one has mapped.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType};
use tautline_transport::RemoteKey;
use tautline_transport::os::Socket;
use zerocopy::{FromBytes, IntoBytes};

use super::mapping::Mapped;
use super::tables::{Grants, SLOTS, Table, Uses};
use super::wire::{self, Answer, Question};
use crate::driver::{Context, Error, Result, lock};

/// How long an exporter may take over one answer. It is then left alone until the next sweep but one.
const PATIENCE: Duration = Duration::from_secs(2);
/// Mappings of one exporter's memory. One more closes those that are idle.
const MAX_MAPPINGS: usize = 4096;
/// An exporter that could not be called is tried again after this long.
const RETRY: Duration = Duration::from_secs(10);

/// By name. A failure is kept with its time.
type Known = std::result::Result<Arc<Exporter>, (Error, Instant)>;
static EXPORTERS: Mutex<BTreeMap<u64, Known>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
struct Entry {
    mapped: Result<Arc<Mapped>>,
    /// The slot and the token that it was last used with.
    grant: (u32, u64),
    /// Whether that was since the last sweep.
    is_recent: bool,
}

impl Entry {
    fn is_busy(&self) -> bool {
        self.mapped
            .as_ref()
            .is_ok_and(|it| Arc::strong_count(it) > 1)
    }
}

#[derive(Debug, Default)]
struct Mappings {
    /// By context and identity, which no later allocation at the same address shares.
    entries: HashMap<(usize, u64), Entry>,
    /// Questions whose answers did not come in time, and may yet.
    owed: usize,
}

#[derive(Debug)]
struct Exporter {
    socket: Socket,
    grants: Grants,
    uses: Uses,
    is_self: bool,
    mappings: Mutex<Mappings>,
}

fn await_word<T: FromBytes + IntoBytes>(
    socket: &Socket,
) -> std::result::Result<(T, Vec<OwnedFd>), Errno> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match wire::hear(socket) {
            Err(Errno::AGAIN | Errno::INTR) if left.is_zero() => return Err(Errno::TIMEDOUT),
            Err(Errno::AGAIN | Errno::INTR) => {}
            heard => return heard,
        }
        let left = Timespec::try_from(left).ok();
        let _ = poll(&mut [PollFd::new(socket, PollFlags::IN)], left.as_ref());
    }
}

fn unheard(errno: Errno) -> Error {
    match errno {
        Errno::ACCESS => Error::new("the peer belongs to another user"),
        _ => Error::os("asking the peer for its GPU memory", errno),
    }
}

impl Exporter {
    fn call(name: u64, is_self: bool) -> Result<Self> {
        let dial = || {
            let socket = Socket::new(AddressFamily::UNIX, SocketType::SEQPACKET)?.withheld();
            net::connect(&socket, &wire::address(name)?)?;
            socket.process_of_same_user()?;
            match await_word(&socket)? {
                (wire::GREETING, files) if files.len() == 2 => Ok((socket, files)),
                _ => Err(Errno::PROTO),
            }
        };
        let (socket, files) = dial().map_err(unheard)?;
        Ok(Self {
            socket,
            grants: Grants(Table::map(&files[0])?),
            uses: Uses(Table::map(&files[1])?),
            is_self,
            mappings: Mutex::default(),
        })
    }

    /// `None` if the grant has ended.
    fn ask(
        &self,
        owed: &mut usize,
        key: RemoteKey,
        offset: u64,
    ) -> Result<Option<(Answer, Vec<OwnedFd>)>> {
        while *owed > 0 {
            wire::hear::<Answer>(&self.socket).map_err(unheard)?;
            *owed -= 1;
        }
        let (slot, token) = (key.index.into(), key.key);
        wire::say(
            &self.socket,
            &Question {
                slot,
                token,
                offset,
            },
            &[],
        )
        .map_err(unheard)?;
        let heard = await_word::<Answer>(&self.socket);
        *owed += usize::from(matches!(heard, Err(Errno::TIMEDOUT)));
        let (answer, files) = heard.map_err(unheard)?;
        match answer.kind {
            Answer::GONE => Ok(None),
            Answer::PLACE if self.is_self => Ok(Some((answer, files))),
            Answer::HANDLE | Answer::DESCRIPTOR => Ok(Some((answer, files))),
            _ => Err(Error::new(format!("the peer says: {}", answer.why()))),
        }
    }

    fn map(&self, all: &mut Mappings, key: RemoteKey, context: Context) -> Result<Option<Mapped>> {
        let offset = if self.is_self { wire::ONLY_PLACE } else { 0 };
        let Some((mut answer, mut files)) = self.ask(&mut all.owed, key, offset)? else {
            return Ok(None);
        };
        let mut mapped = match Mapped::open(context, &answer)? {
            Some(mapped) => mapped,
            None => {
                all.entries.retain(|_, entry| entry.is_busy());
                let again = Mapped::open(context, &answer)?;
                again.ok_or_else(|| Error::new("the peer's GPU memory is mapped already"))?
            }
        };
        while mapped.missing().is_some() {
            mapped.add(
                answer.segment,
                files.first().ok_or_else(|| unheard(Errno::PROTO))?,
            )?;
            if let Some(offset) = mapped.missing() {
                match self.ask(&mut all.owed, key, offset)? {
                    Some(next) => (answer, files) = next,
                    None => return Ok(None),
                }
            }
        }
        Ok(Some(mapped))
    }

    /// The grant must be in use, so that its slot stays the same.
    fn mapping(&self, key: RemoteKey, context: Context) -> Result<Option<Arc<Mapped>>> {
        let (name, grant) = (
            (context.raw, self.grants.identity(key.index)),
            (key.index, key.key),
        );
        let mut all = lock(&self.mappings);
        if let Some(entry) = all.entries.get_mut(&name) {
            (entry.grant, entry.is_recent) = (grant, entry.is_recent || entry.mapped.is_ok());
            return entry.mapped.clone().map(Some);
        }
        if all.entries.len() >= MAX_MAPPINGS {
            all.entries.retain(|_, entry| entry.is_busy());
        }
        let Some(mapped) = self.map(&mut all, key, context).transpose() else {
            return Ok(None);
        };
        let (mapped, is_recent) = (mapped.map(Arc::new), true);
        let entry = Entry {
            mapped: mapped.clone(),
            grant,
            is_recent,
        };
        all.entries.insert(name, entry);
        mapped.map(Some)
    }
}

pub(super) fn reach(key: RemoteKey, context: Context, own: u64) -> Result<Option<Reach>> {
    let name = key.extra[0];
    let known = lock(&EXPORTERS).get(&name).cloned();
    let known = known.unwrap_or_else(|| {
        let called = Exporter::call(name, name == own);
        let called = called.map(Arc::new).map_err(|why| (why, Instant::now()));
        lock(&EXPORTERS).entry(name).or_insert(called).clone()
    });
    let exporter = known.map_err(|(why, _)| why)?;
    if key.index as usize >= SLOTS {
        return Ok(None);
    }
    exporter.uses.begin(key.index);
    let used = Use { exporter, key };
    if !used.stands() {
        return Ok(None);
    }
    let mapped = used.exporter.mapping(key, context)?;
    Ok(mapped.map(|mapped| Reach { mapped, used }))
}

/// Closes the mappings of memory that is no longer on offer, since they would keep it from being
/// freed, and forgets exporters that have gone.
pub(super) fn sweep() {
    let mut exporters = lock(&EXPORTERS);
    let all = Vec::from_iter(exporters.values().flatten().cloned());
    exporters.retain(|_, known| match known {
        Ok(exporter) => !exporter.socket.has_hung_up(),
        Err((_, since)) => since.elapsed() < RETRY,
    });
    drop(exporters);
    for exporter in all {
        // Its holder may be waiting for this very thread.
        let Ok(mut mappings) = exporter.mappings.try_lock() else {
            continue;
        };
        let is_stale = |_: &_, entry: &mut Entry| {
            let is_offered =
                entry.mapped.is_ok() && exporter.grants.stands(entry.grant.0, entry.grant.1);
            !(std::mem::take(&mut entry.is_recent) || is_offered || entry.is_busy())
        };
        mappings.entries.extract_if(is_stale).for_each(drop);
    }
}

/// Keeps an exporter from letting go of a grant's memory.
#[derive(Debug)]
struct Use {
    exporter: Arc<Exporter>,
    key: RemoteKey,
}

impl Use {
    fn stands(&self) -> bool {
        self.exporter.grants.stands(self.key.index, self.key.key)
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.exporter.uses.end(self.key.index);
    }
}

/// Another process's memory, which stays mapped and allocated until this is dropped.
#[derive(Debug)]
pub struct Reach {
    mapped: Arc<Mapped>,
    used: Use,
}

impl Reach {
    /// Our address for `len` bytes at `offset` in the granted buffer, if they are mapped.
    pub fn address_of(&self, offset: u64, len: usize) -> Option<u64> {
        self.mapped
            .address_of(self.used.key.address.checked_add(offset)?, len)
    }

    /// Whether the grant has lasted until now. If not, the bytes may have been put to another use.
    pub fn is_granted(&self) -> bool {
        self.used.stands()
    }

    /// Whether the exporter has. Copies to and from a dead one's memory go through without complaint.
    pub fn is_alive(&self) -> bool {
        !self.used.exporter.socket.has_hung_up()
    }
}
