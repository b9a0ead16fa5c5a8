//! How `bench` and `check` find the process at the other end, and talk to it beside the provider.

mod channel;
mod meeting;
mod route;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tautline::launch::{self, Job};
use tautline::{Address, Error};

use self::channel::{Channel, silence};
use self::meeting::OwnPeer;
pub use self::route::Carrier;
use crate::exit::Usage;

const HEADING: &str = "Peer";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SECONDS: f64 = 86_400.0;

#[derive(Args)]
pub struct PairArgs {
    /// Wait here for a peer that was given --connect, and run what it asks for
    #[arg(long, value_name = "HOST:PORT", value_parser = meeting::parse_place)]
    #[arg(conflicts_with = "connect", help_heading = HEADING)]
    listen: Option<String>,

    /// Use the peer that was given --listen, instead of starting one
    #[arg(long, value_name = "HOST:PORT", value_parser = meeting::parse_place)]
    #[arg(help_heading = HEADING)]
    connect: Option<String>,

    /// How long to wait for the peer at any point [default: 10, and 120 for --listen's to come]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = HEADING)]
    timeout: Option<Duration>,
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok();
    let seconds = seconds.filter(|seconds| (0.001..=MAX_SECONDS).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| format!("expected a number of seconds from 0.001 to {MAX_SECONDS}"))
}

enum Partner {
    /// A copy of this command. The handle is the parent's.
    Own(Channel, Option<OwnPeer>),
    /// The other end of a connection from this address.
    Dialled(Channel, IpAddr),
    /// The rank half a job away.
    Rank(Job),
}

/// This process's half of a pair.
pub struct Pair {
    partner: Partner,
    /// Whether this half's options rule.
    pub leads: bool,
    /// How long to wait for the peer.
    pub timeout: Duration,
}

impl Pair {
    /// Finds or starts the peer, which must be running the same `command`, and does `work` with it.
    pub fn run(
        args: &PairArgs,
        command: &str,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut pair = Self::meet(args, command)?;
        let outcome = pair.agree(pair.timeout).and_then(|timeout| {
            pair.set_timeout(timeout)?;
            work(&mut pair)
        });
        outcome.or_else(|error| pair.fail(error))
    }

    fn meet(args: &PairArgs, command: &str) -> Result<Self> {
        let timeout = args.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let greeting = format!("tautline {} {command}", env!("CARGO_PKG_VERSION"));
        let (partner, leads) = if let Some(channel) = meeting::parent()? {
            (Partner::Own(channel, None), false)
        } else if let Some(place) = &args.listen {
            let limit = args.timeout.unwrap_or(launch::DEFAULT_TIMEOUT);
            let (channel, local) = meeting::listen(place, &greeting, limit)?;
            (Partner::Dialled(channel, local), false)
        } else if let Some(place) = &args.connect {
            let (channel, local) = meeting::connect(place, &greeting, timeout)?;
            (Partner::Dialled(channel, local), true)
        } else if let Some(job) = Job::from_env()?.filter(|job| job.size() > 1) {
            let size = job.size();
            if size % 2 == 1 {
                let why = format!("ranks pair up, so start an even number of them, not {size}");
                return Err(Usage(why).into());
            }
            let leads = job.rank() < size / 2;
            (Partner::Rank(job), leads)
        } else {
            let (channel, peer) = OwnPeer::start().context("cannot start a peer")?;
            (Partner::Own(channel, Some(peer)), true)
        };
        let mut pair = Self {
            partner,
            leads,
            timeout,
        };
        pair.set_timeout(timeout)?;
        Ok(pair)
    }

    fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.timeout = timeout.min(Duration::from_secs_f64(MAX_SECONDS));
        if let Partner::Own(channel, _) | Partner::Dialled(channel, _) = &mut self.partner {
            // The peer may have to wait out a timeout of its own before it can say so.
            channel.set_timeout(self.timeout * 2 + Duration::from_secs(1))?;
        }
        Ok(())
    }

    /// This process's place in what [`Pair::gather`] gives.
    pub fn rank(&self) -> usize {
        match &self.partner {
            Partner::Rank(job) => job.rank(),
            _ => usize::from(!self.leads),
        }
    }

    /// Whether this process prints the results.
    pub fn prints(&self) -> bool {
        self.rank() == 0
    }

    /// Whether this process started its peer, or was started by it.
    pub fn is_own(&self) -> bool {
        matches!(self.partner, Partner::Own(..))
    }

    /// Whether a launcher placed this process.
    pub fn is_launched(&self) -> bool {
        matches!(self.partner, Partner::Rank(_))
    }

    /// What every process of the run gives, leaders first. Each must make the same calls.
    pub fn gather<V: Serialize + DeserializeOwned>(&mut self, mine: V) -> Result<Vec<V>> {
        match &mut self.partner {
            Partner::Own(channel, _) | Partner::Dialled(channel, _) => {
                let theirs = channel.swap(&mine)?;
                Ok(match self.leads {
                    true => vec![mine, theirs],
                    false => vec![theirs, mine],
                })
            }
            Partner::Rank(job) => {
                let all = job.all_gather(&serde_json::to_vec(&mine)?)?;
                let parsed = all.iter().map(|bytes| serde_json::from_slice(bytes));
                (parsed.collect::<Result<_, _>>()).context("the ranks run different commands")
            }
        }
    }

    /// What the peer gives.
    pub fn swap<V: Serialize + DeserializeOwned>(&mut self, mine: V) -> Result<V> {
        let mut all = self.gather(mine)?;
        Ok(all.swap_remove((self.rank() + all.len() / 2) % all.len()))
    }

    /// What the first leader gives.
    pub fn agree<V: Serialize + DeserializeOwned>(&mut self, mine: V) -> Result<V> {
        Ok(self.gather(mine)?.swap_remove(0))
    }

    /// The address of the peer's endpoint.
    pub fn swap_addresses(&mut self, mine: Address) -> Result<Address> {
        Ok(self.swap(mine.to_string())?.parse()?)
    }

    /// Leaves no other process waiting, and adds the peer's side of the story.
    fn fail(self, error: anyhow::Error) -> Result<()> {
        match self.partner {
            // The parent reports it, unless it has stopped for a reason of its own.
            Partner::Own(mut channel, None) => channel.complain(&error).or(Ok(())),
            Partner::Own(mut channel, _) | Partner::Dialled(mut channel, _) => {
                let _ = channel.complain(&error);
                let Some(symptom) = error.chain().find_map(symptom) else {
                    return Err(error);
                };
                Err(match (channel.last_words(), symptom) {
                    (Some(words), _) => anyhow!("{error:#}\nthe peer says: {words}"),
                    (None, Error::TimedOut(_)) => anyhow!("{error}: {}", silence(self.timeout)),
                    (None, _) => error,
                })
            }
            // Leaving without a word makes the launcher end the others, after this has been printed.
            Partner::Rank(job) => {
                let rank = job.rank();
                std::mem::forget(job);
                Err(error.context(format!("rank {rank}")))
            }
        }
    }
}

/// An error whose cause may well lie with the peer.
fn symptom<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a Error> {
    let error = match error.downcast_ref() {
        Some(tautline::bench::Error::Endpoint(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    error.filter(|error| matches!(error, Error::PeerGone(_) | Error::TimedOut(_)))
}
