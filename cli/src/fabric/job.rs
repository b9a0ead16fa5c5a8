//! Runs rounds on a real job. Ranks keep in step and share figures through the launcher, so no
//! fault of the fabric under test can stop the run.

use std::collections::HashMap;
use std::fs;
use std::marker::PhantomData;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tautline::launch::{self, Job, MAX_GATHER_LEN};
use tautline::select::Request;
use tautline::{Address, Auto, Config, Endpoint, Registry};
use zerocopy::{IntoBytes, TryFromBytes};

use super::probe::{self, Limits, Probe};
use super::progress;
use super::reading::{Failure, Place, Reading};
use super::schedule::Round;
use crate::host::Host;
use crate::pair::Carrier;

const MISMATCH: &str = "the ranks run different commands or releases; start the same on all";

/// This process's part in the job.
pub struct Ranks<R> {
    job: Job,
    pub places: Vec<Place>,
    request: Request,
    /// What [`Reading::route`] refers to.
    routes: Vec<String>,
    buffer: Vec<u8>,
    passes: usize,
    registry: PhantomData<R>,
}

impl<R: Registry> Ranks<R> {
    pub fn join(mut job: Job, request: Request) -> Result<Self> {
        let name = rustix::system::uname().nodename().to_string_lossy().into();
        let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let all: Vec<(String, _, _)> = gather(&mut job, (name, kernel, network))?;
        let (mut hosts, mut machines) = (HashMap::new(), HashMap::new());
        let places = all.iter().enumerate();
        let places = Vec::from_iter(places.map(|(rank, (name, kernel, network))| Place {
            name: name.clone(),
            host: *hosts.entry((kernel, network)).or_insert(rank),
            machine: *machines.entry(kernel).or_insert(rank),
        }));
        Ok(Self {
            job,
            places,
            request: Host::new::<R>().for_a_test(request, hosts.len() == 1),
            routes: Vec::new(),
            buffer: probe::buffer(),
            passes: 0,
            registry: PhantomData,
        })
    }

    /// What rank 0 gives.
    pub fn agree<V: Serialize + DeserializeOwned>(&mut self, mine: Option<V>) -> Result<Option<V>> {
        let mine = mine.filter(|_| self.job.rank() == 0);
        Ok(gather(&mut self.job, mine)?.swap_remove(0))
    }

    /// Each rank's list of routes.
    pub fn leave(mut self) -> Result<Vec<Vec<String>>> {
        gather(&mut self.job, self.routes)
    }

    /// Each pass has new endpoints, so a pair that failed starts afresh.
    pub fn pass(&mut self, rounds: &[Round], limits: Limits) -> Result<Vec<[Reading; 2]>> {
        let longest_round = 8 * (limits.time + limits.timeout);
        if longest_round > launch::DEFAULT_TIMEOUT {
            self.job.set_timeout(longest_round);
        }
        let rank = self.job.rank();
        let config = Config::new().request(self.request.clone());
        let mut opened = config.timeout(limits.timeout).open_in::<R>();
        let address = opened.as_ref().map(|it| it.address().to_bytes().to_vec());
        let addresses = self.job.all_gather(&address.unwrap_or_default())?;
        if let Err(error) = &opened {
            if addresses.iter().all(Vec::is_empty) {
                return Err(error.clone()).with_context(|| format!("rank {rank}"));
            } else if self.passes == 0 {
                tracing::warn!("rank {rank}: {error}");
            }
        }

        let doing = ["testing pairs", "testing outliers again"][self.passes.min(1)];
        self.passes += 1;
        let mut mine = Vec::new();
        for (number, round) in rounds.iter().enumerate() {
            if let Some(&[low, high]) = round.iter().find(|pair| pair.contains(&rank)) {
                let other = Address::from_bytes(&addresses[low + high - rank]);
                mine.push(match (&mut opened, other) {
                    (Ok(endpoint), Ok(other)) => self.meet(endpoint, &other, rank == low, limits),
                    _ => Reading::failed(Failure::NoEndpoint),
                });
            }
            self.job.barrier()?;
            if rank == 0 {
                progress::show(doing, number + 1, rounds.len());
            }
        }
        if let Ok(mut endpoint) = opened {
            // All that mattered has been answered.
            endpoint.set_timeout(Some(Duration::ZERO));
            let _ = endpoint.close();
        }
        self.share(&mine, rounds)
    }

    fn meet(
        &mut self,
        endpoint: &mut Endpoint<Auto<R>>,
        other: &Address,
        goes_first: bool,
        limits: Limits,
    ) -> Reading {
        let peer = match endpoint.peer(other) {
            Ok(peer) => peer,
            Err(error) => return Reading::failed(probe::failure(&error)),
        };
        let mut probe = Probe {
            endpoint,
            peer,
            buffer: &mut self.buffer,
            limits,
        };
        let mut reading = probe.measure(goes_first);
        if let Ok(route) = endpoint.route(peer) {
            let route = Carrier::new(&route, endpoint.report()).to_string();
            if !self.routes.contains(&route) {
                self.routes.push(route.clone());
            }
            let at = self.routes.iter().position(|known| *known == route);
            reading.route = at.and_then(|at| at.try_into().ok()).unwrap_or(u8::MAX);
        }
        if reading.failure != Failure::None {
            // What is still queued for it must not weigh on later rounds.
            let _ = endpoint.within(Duration::ZERO, |endpoint| endpoint.disconnect(peer));
        }
        reading
    }

    /// Gives every rank every reading, in the order of the rounds' pairs.
    fn share(&mut self, mine: &[Reading], rounds: &[Round]) -> Result<Vec<[Reading; 2]>> {
        let mut all = vec![Vec::new(); self.places.len()];
        let mut parts = mine.as_bytes().chunks(MAX_GATHER_LEN);
        for _ in 0..(rounds.len() * size_of::<Reading>()).div_ceil(MAX_GATHER_LEN) {
            let gathered = self.job.all_gather(parts.next().unwrap_or_default())?;
            for (bytes, part) in all.iter_mut().zip(gathered) {
                bytes.extend(part);
            }
        }
        let mut all = Vec::from_iter(all.iter().map(|bytes| bytes.chunks(size_of::<Reading>())));
        let mut next = |rank: usize| Reading::try_read_from_bytes(all[rank].next()?).ok();
        let pairs = rounds.iter().flatten();
        let readings = pairs.map(|&[low, high]| Some([next(low)?, next(high)?]));
        (readings.collect::<Option<_>>()).ok_or_else(|| anyhow!(MISMATCH))
    }
}

fn gather<V: Serialize + DeserializeOwned>(job: &mut Job, mine: V) -> Result<Vec<V>> {
    let all = job.all_gather(&serde_json::to_vec(&mine)?)?;
    let parsed = all.iter().map(|bytes| serde_json::from_slice(bytes));
    parsed.collect::<Result<_, _>>().context(MISMATCH)
}
