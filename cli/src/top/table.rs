//! Running endpoints as text.

use std::cmp::Reverse;
use std::fmt::Write;
use std::time::Duration;

use tautline::status::{Flow, Operation, PeerStatus, Process, Running, Waiting};

use crate::output::{columns, si};

/// An operation that is younger is part of the traffic, and no news.
const NOTEWORTHY: Duration = Duration::from_millis(500);

const HEADINGS: [&str; 12] = [
    "  PEER",
    "ROUTE",
    "OUT/S",
    "MSG",
    "IN/S",
    "MSG",
    "SEND",
    "RECV",
    "RMA",
    "HELD",
    "CREDIT",
    "RETRY/FALL",
];

pub fn of(endpoints: &[Running]) -> String {
    match endpoints {
        [] => "no endpoint is running".into(),
        _ => Vec::from_iter(endpoints.iter().map(endpoint)).join("\n\n"),
    }
}

fn endpoint(one: &Running) -> String {
    let own = &one.status.endpoint;
    let mut text = format!(
        "{} (pid {}) on {}",
        one.program,
        one.pid,
        place(&own.process)
    );
    if one.is_stopped {
        text += ", STOPPED";
    }
    if own.is_stale() {
        let _ = write!(text, ", last published {} s ago", own.age().as_secs());
    }
    for (count, what) in [(own.retransmits, "retransmits"), (own.rejected, "rejected")] {
        if count > 0 {
            let _ = write!(text, ", {count} {what}");
        }
    }

    // What explains a hang comes first, and then the busiest peers.
    let mut peers = Vec::from_iter(&one.status.peers);
    let noteworthy = |waiting: Option<Waiting>| waiting.filter(|it| it.time() >= NOTEWORTHY);
    peers.sort_by_cached_key(|peer| {
        let seconds = noteworthy(peer.oldest()).map(|it| it.time().as_secs());
        let rate = (peer.sent.bytes_per_s + peer.received.bytes_per_s) as u64;
        (
            Reverse(seconds),
            Reverse(rate.checked_ilog2()),
            peer.process.rank(),
            peer.id,
        )
    });
    let rows = [HEADINGS.map(String::from)].into_iter();
    let table = columns(rows.chain(peers.iter().map(|peer| row(peer))));
    let notes = peers.iter().map(|peer| noteworthy(peer.oldest()));
    let mut lines = table.lines().zip([None].into_iter().chain(notes));
    if let Some(waiting) = noteworthy(own.oldest()) {
        let _ = write!(text, "\n  from any peer: {}", describe(waiting));
    }
    if peers.is_empty() {
        return text + "\n  no peer is connected";
    }
    let _ = lines.try_for_each(|(line, note)| {
        write!(text, "\n{line}")?;
        note.map_or(Ok(()), |waiting| {
            write!(text, "\n    {}", describe(waiting))
        })
    });
    text
}

fn place(process: &Process) -> String {
    match (process.rank(), process.host.is_empty()) {
        (_, true) => "?".into(),
        (Some(rank), _) => format!("{} rank {rank}", process.host),
        (None, _) => process.host.to_string(),
    }
}

fn row(peer: &PeerStatus) -> [String; 12] {
    let short = |value: f64, unit| si(value.round(), unit).replace(' ', "");
    let bytes = |flow: Flow| short(flow.bytes_per_s, "B");
    let messages = |flow: Flow| short(flow.messages_per_s, "");
    let who = match (peer.process.rank(), peer.process.pid()) {
        (None, Some(pid)) => format!("  {} pid {pid}", place(&peer.process)),
        _ => format!("  {}", place(&peer.process)),
    };
    [
        who,
        format!("{} {}", peer.provider, peer.device),
        bytes(peer.sent),
        messages(peer.sent),
        bytes(peer.received),
        messages(peer.received),
        peer.sends.to_string(),
        peer.receives.to_string(),
        peer.one_sided.to_string(),
        peer.unexpected.to_string(),
        short(peer.credit as f64, "B"),
        format!("{}/{}", peer.retries, peer.fallbacks),
    ]
}

fn describe(waiting: Waiting) -> String {
    let tag = match waiting.operation {
        Operation::Send | Operation::Receive => format!(", tag {:#x}", waiting.tag),
        _ => String::new(),
    };
    format!(
        "{} ({} bytes{tag}) has waited {} s for {}",
        format!("{:?}", waiting.operation).to_lowercase(),
        waiting.len,
        waiting.time().as_secs(),
        waiting.waits_for
    )
}
