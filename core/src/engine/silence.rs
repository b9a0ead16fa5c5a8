//! Giving up on peers that are waited for and do not answer.

#![forbid(unsafe_code)]

use std::time::Duration;

use tautline_transport::connection::Pulse;
use tautline_transport::{Loss, LossKind, PeerId};

use super::state::State;
use super::wire;

/// A peer that leaves the first ping unanswered for as long again is logged.
const PING_AFTER: Duration = Duration::from_secs(10);

impl State {
    /// Pings the peers that something waits for, and gives up on those that stay silent. True if any
    /// is waited for.
    pub fn watch_silence(&mut self, now: Duration, limit: Duration) -> bool {
        for source in self.posted.sources().chain(self.watchers.sources()) {
            if let Some(connection) = self.peers.connection(PeerId(source)) {
                connection.awaited = true;
            }
        }
        // A program that waits for ever expects its peers to fall silent, as under a debugger.
        let is_limited = limit != Duration::MAX;
        let mut is_any_awaited = false;
        for at in 1..self.peers.connected().len() {
            let id = self.peers.connected()[at];
            let Some(with) = self.peers.connection(id) else {
                continue;
            };
            let is_awaited = std::mem::take(&mut with.awaited) || !with.ops.is_empty();
            is_any_awaited |= is_awaited;
            // A program may poll more rarely than this runs, so only an answer stops the clock.
            let goes_on = with.is_timed && !with.liveness.was_heard();
            with.is_timed = is_awaited || goes_on;
            if !goes_on {
                with.liveness.heard();
            } else if !is_awaited {
                continue;
            }
            match with.liveness.check(now, PING_AFTER, limit) {
                Pulse::Fine => {}
                Pulse::Probe => {
                    if let Some(quiet) = with.liveness.first_lapse().filter(|_| is_limited) {
                        tracing::warn!(
                            "{} is waited for and has not answered for {quiet:.0?}, and is given up after \
                             {limit:?}; check that it is not stopped and that the network reaches it",
                            self.who(id)
                        );
                    }
                    self.say(id, wire::PING, 0);
                }
                Pulse::Silent => {
                    let why = format!(
                        "it has not answered for {limit:?}; check that it is not stopped and that the \
                         network reaches it. If it computes with manual progress, raise Config::unreachable_after"
                    );
                    self.part_with(id, Loss::new(LossKind::Unreachable, why), wire::BYE_SILENT);
                }
            }
        }
        is_any_awaited
    }
}
