//! Takes one side through the cases, in step with the other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{fmt, vec};

use super::cases::{self, Case};
use super::options::{Error, Options, Ranks};
use super::side::{Check, Failure, Fault, Side};
use super::sizes::{self, Sizes};
use super::{Outcome, Summary, Verdict};
use crate::select::Report;
use crate::{Address, Caps, Config, Endpoint, Transport, Wait};

/// A run that is older than this stops repeating cases in the other direction, and leaves the
/// longest sizes out of the rest.
const SLOW: Duration = Duration::from_secs(8);
/// How long an endpoint that is being replaced waits for its peer.
const LINGER: Duration = Duration::from_millis(100);
const MAX_FAILURE_LEN: usize = 1000;

/// One side of a run.
pub struct Session<'a, T: Transport> {
    opener: Opener<'a, T>,
    /// There is none between a case that spoilt it and the next.
    side: Option<Side<T>>,
    wait: Wait,
    cases: vec::IntoIter<Case<T>>,
    offers: Offers,
    summary: Summary,
    report: Report,
    start: Instant,
    stalled: Option<&'static str>,
}

impl<T: Transport> fmt::Debug for Session<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("summary", &self.summary)
            .finish_non_exhaustive()
    }
}

struct Opener<'a, T: Transport> {
    config: Config,
    open: &'a dyn Fn(&Config) -> crate::Result<Endpoint<T>>,
    ranks: &'a mut dyn Ranks,
    options: Options,
    leads: bool,
}

/// What both ends of a route can do, and which of `local_comm` and `remote_comm` it takes.
struct Offers {
    all: Caps,
    native: Caps,
    reach: Caps,
}

impl<T: Transport> Opener<'_, T> {
    fn swap(&mut self, mine: String) -> Result<String, Error> {
        let mut all = self.ranks.gather(mine)?;
        let (rank, half) = (self.ranks.rank(), all.len() / 2);
        if half == 0 || all.len() % 2 == 1 {
            return Err("the suite needs an even number of sides".into());
        }
        self.leads = rank < half;
        Ok(all.swap_remove((rank + half) % all.len()))
    }

    fn in_common(&mut self, mine: Caps) -> Result<Caps, Error> {
        Ok(mine.intersection(self.swap(mine.to_string())?.parse()?))
    }

    fn open(&mut self, wait: Wait) -> Result<(Side<T>, Offers), Error> {
        let Options { timeout, quick } = self.options;
        let config = self.config.clone().wait(wait).timeout(timeout);
        let mut endpoint = (self.open)(&config.unexpected_limit(0))?;
        let address: Address = self.swap(endpoint.address().to_string())?.parse()?;
        let peer = endpoint.peer(&address)?;
        let route = endpoint.route(peer)?;
        let link = (endpoint.link_route(peer)).ok_or("the two sides are one endpoint")?;

        let mine = sizes::limits(&route, &link);
        let theirs = self.swap(mine.iter().map(|limit| format!("{limit} ")).collect())?;
        let theirs = theirs.split_whitespace().map(str::parse);
        let theirs: Vec<usize> = theirs.collect::<Result<_, _>>()?;

        let mut candidates = endpoint.report().candidates().iter();
        let probed = candidates.find(|candidate| candidate.spec.name == route.provider);
        let offers = Offers {
            all: self.in_common(probed.map_or(link.spec.offered(), |probed| probed.caps))?,
            native: self.in_common(route.native)?,
            reach: match address.identity().host == endpoint.address().identity().host {
                true => Caps::LOCAL_COMM,
                false => Caps::REMOTE_COMM,
            },
        };
        let side = Side {
            endpoint,
            peer,
            route,
            sizes: Sizes::new([&mine, &theirs], quick),
            active: self.leads,
            timeout,
            quick,
        };
        Ok((side, offers))
    }
}

impl<'a, T: Transport> Session<'a, T> {
    /// Meets the other side. `open` is called again, with a variant of `config`, whenever a case
    /// needs a fresh endpoint.
    ///
    /// # Errors
    ///
    /// If the endpoint cannot be opened, or has no route to the other side's.
    pub fn open(
        config: &Config,
        open: &'a dyn Fn(&Config) -> crate::Result<Endpoint<T>>,
        ranks: &'a mut dyn Ranks,
        options: Options,
    ) -> Result<Self, Error> {
        let mut opener = Opener {
            config: config.clone(),
            open,
            ranks,
            options,
            leads: false,
        };
        let wait = Wait::Adaptive;
        let (side, offers) = opener.open(wait)?;
        Ok(Self {
            summary: Summary {
                route: side.route.clone(),
                outcomes: Vec::new(),
                unexercised: offers.all,
                sizes: side.sizes.all.clone(),
                both_ways: !options.quick,
            },
            report: side.endpoint.report().clone(),
            opener,
            side: Some(side),
            wait,
            cases: cases::all(offers.all).into_iter(),
            offers,
            start: Instant::now(),
            stalled: None,
        })
    }

    /// What selection chose for this side.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The run so far.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The name of the case that is to run next.
    pub fn next_name(&self) -> Option<&'static str> {
        self.cases.as_slice().first().map(|case| case.name)
    }

    /// Runs the next case, if there is one. Every side gets the same verdict.
    ///
    /// # Errors
    ///
    /// As [`Session::open`], or if another side has gone.
    pub fn run_next(&mut self) -> Result<Option<&Outcome>, Error> {
        let Some(case) = self.cases.next() else {
            return Ok(None);
        };
        let (name, start) = (case.name, Instant::now());
        let verdict = match self.stalled {
            Some(stalled) => Verdict::Skipped(format!("the run ended when {stalled} stalled")),
            None => self.judge(&case)?,
        };
        if verdict == Verdict::Passed {
            let used = case.needs | self.offers.reach;
            self.summary.unexercised = self.summary.unexercised.difference(used);
        }
        self.summary.outcomes.push(Outcome {
            name,
            verdict,
            took: start.elapsed(),
        });
        Ok(self.summary.outcomes.last())
    }

    /// Closes the endpoint.
    pub fn finish(mut self) -> Summary {
        self.close();
        self.summary
    }

    fn close(&mut self) {
        if let Some(mut side) = self.side.take() {
            // The cases have checked what was sent, and the peer may have closed first.
            side.endpoint.set_timeout(Some(LINGER));
            let _ = side.endpoint.disconnect(side.peer);
            let _ = side.endpoint.close();
        }
    }

    fn judge(&mut self, case: &Case<T>) -> Result<Verdict, Error> {
        if self.side.is_none() || self.wait != case.wait {
            self.close();
            self.side = Some(self.opener.open(case.wait)?.0);
            self.wait = case.wait;
        }
        let lacking = case.needs.difference(self.offers.all);
        let emulated = case.native.difference(self.offers.native);
        let (verdict, result) = if !lacking.is_empty() {
            let why = format!("the provider does not offer {lacking}");
            (Verdict::Skipped(why), Ok(()))
        } else if !emulated.is_empty() {
            let why = format!("the provider does not claim native {emulated}");
            (Verdict::Skipped(why), Ok(()))
        } else {
            let played = catch_unwind(AssertUnwindSafe(|| self.play(case)));
            let panicked = |_| Err("the provider or the engine panicked".to_owned().into());
            (Verdict::Passed, played.unwrap_or_else(panicked))
        };
        if result.is_err() {
            // At once, so that the other side need not wait out its timeout.
            self.close();
        }
        let failures = self.share(result)?;
        if failures.iter().any(|(fault, _)| *fault == Fault::Stalled) {
            self.stalled = Some(case.name);
        }
        if case.parts || !failures.is_empty() {
            self.close();
        }
        let first = failures.into_iter().min_by_key(|(fault, _)| *fault);
        Ok(first.map_or(verdict, |(_, why)| Verdict::Failed(why)))
    }

    fn play(&mut self, case: &Case<T>) -> Check {
        let Some(side) = &mut self.side else {
            return Err("there is no endpoint".to_owned().into());
        };
        side.active = self.opener.leads;
        loop {
            (case.run)(side)?;
            if case.parts {
                return Ok(());
            }
            side.meet()?;
            side.expect_silence()?;
            let is_forward = side.active == self.opener.leads;
            let has_time = self.summary.both_ways && self.start.elapsed() < SLOW;
            self.summary.both_ways = (side.swap(has_time.into())? != 0) && has_time;
            if !self.summary.both_ways && !side.quick {
                side.sizes.shorten();
            }
            if !(is_forward && self.summary.both_ways) {
                return Ok(());
            }
            side.active = !side.active;
        }
    }

    /// Every side's failure. Each travels as the digit of its fault, and its text.
    fn share(&mut self, result: Check) -> Result<Vec<(Fault, String)>, Error> {
        let encode = |Failure(fault, why)| format!("{}{why:.MAX_FAILURE_LEN$}", fault as u8);
        let mine = result.err().map(encode).unwrap_or_default();
        let decode = |(rank, text): (usize, &String)| {
            let (digit, why) = text.split_at_checked(1)?;
            let mut faults = [Fault::Stalled, Fault::PeerGone].into_iter();
            let fault = faults.find(|fault| digit.parse() == Ok(*fault as u8));
            Some((fault.unwrap_or(Fault::Wrong), format!("side {rank}: {why}")))
        };
        let all = self.opener.ranks.gather(mine)?;
        Ok(all.iter().enumerate().filter_map(decode).collect())
    }
}
