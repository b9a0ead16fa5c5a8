//! Cases on when sends may start, and when they end.

use std::time::Duration;

use super::side::{Check, Side, ensure, numbered, payload, refused, same};
use crate::{Error, Filter, Label, Level, Transport};

/// Four times what the suite's endpoints hold of a peer's unreceived messages.
const FLOOD: usize = 4 << 20;

/// `Delivered` needs no receive, and `Matched` does.
pub fn levels<T: Transport>(side: &mut Side<T>) -> Check {
    for (tag, len) in numbered(&side.sizes.few) {
        // A longer one might have to wait for credit, and so for its receive.
        let short = len.min(side.sizes.long / 4).min(FLOOD / 64);
        if side.active {
            let (label, bytes) = (Label::tag(tag), payload(tag, len));
            (side.endpoint).send(side.peer, label.until(Level::Delivered), &bytes[..short])?;
            let matched = (side.endpoint).post_send(side.peer, label.until(Level::Matched), bytes);
            side.meet()?;
            ensure!(
                side.endpoint.test(matched).is_none(),
                "a send of {len} bytes counted as matched before there was a receive"
            );
            side.meet()?;
            side.finish(matched)?;
        } else {
            side.meet()?;
            side.meet()?;
            side.receive(tag, tag, short)?;
            side.receive(tag, tag, len)?;
        }
    }
    Ok(())
}

fn try_send_or_wait<T: Transport>(side: &mut Side<T>, tag: u64, bytes: &[u8]) -> Check {
    side.until("room to send", |side| {
        match side.endpoint.try_send(side.peer, tag, bytes) {
            Err(Error::Busy) => Ok(None),
            sent => Ok(Some(sent?)),
        }
    })
}

pub fn try_send<T: Transport>(side: &mut Side<T>) -> Check {
    let own = side.route.max_try_send;
    let theirs = side.swap(own as u64)?.min(FLOOD as u64) as usize;
    let limit = if side.active { own } else { theirs };
    if side.active {
        let result = side.endpoint.try_send(side.peer, 0, &vec![0; limit + 1]);
        refused("try_send past its limit", result, |error| {
            matches!(error, Error::TooLong { .. })
        })?;
    }
    for (tag, len) in numbered(&[0, 1, limit.saturating_sub(1), limit]) {
        match side.active {
            true => try_send_or_wait(side, tag, &payload(tag, len))?,
            false => drop(side.receive(Filter::ANY_TAG, tag, len)?),
        }
    }
    Ok(())
}

/// A sender is held back by a peer that polls but does not receive, and nothing is lost by that.
pub fn back_pressure<T: Transport>(side: &mut Side<T>) -> Check {
    // Too short to be announced instead of sent.
    const LEN: usize = 100;
    const STUCK: Duration = Duration::from_millis(20);
    let count = (FLOOD / 2 / (LEN + 256)) as u64;
    if !side.active {
        // The sender cannot say that it is stuck, so wait until nothing more arrives.
        side.endpoint.probe(Filter::ANY_TAG)?;
        let mut held = 0;
        while std::mem::replace(&mut held, side.endpoint.counters().unexpected) != held {
            let nothing = side.endpoint.within(STUCK, |endpoint| endpoint.probe(!0));
            refused("a probe", nothing, |e| matches!(e, Error::TimedOut(_)))?;
        }
        let last = side.endpoint.try_probe(count)?;
        ensure!(last.is_none(), "a flood was not held back");
        return (1..=count).try_for_each(|tag| side.receive(Filter::ANY_TAG, tag, LEN).map(drop));
    }
    (1..=count).try_for_each(|tag| match tag % 2 {
        0 => try_send_or_wait(side, tag, &payload(tag, LEN)),
        _ => side.send(tag, LEN),
    })
}

pub fn batching<T: Transport>(side: &mut Side<T>) -> Check {
    let sizes = (0..side.times(500)).map(|index| index as usize % 70);
    let messages = numbered(&Vec::from_iter(sizes.chain(side.sizes.few.clone())));
    // One message alone, which only the batch's end can push out, and then many.
    for batch in [&messages[..1], &messages] {
        if side.active {
            let peer = side.peer;
            side.endpoint.batch(|endpoint| {
                (batch.iter())
                    .try_for_each(|&(tag, len)| endpoint.send(peer, tag, &payload(tag, len)))
            })?;
            side.receive(0, 0, 0)?;
        } else {
            for &(tag, len) in batch {
                side.receive(Filter::ANY_TAG, tag, len)?;
            }
            side.send(0, 0)?;
        }
    }
    Ok(())
}

/// Both sides send more than the other can hold before either posts a receive.
pub fn both_ways<T: Transport>(side: &mut Side<T>) -> Check {
    let total = if side.quick { FLOOD / 8 } else { FLOOD / 2 };
    let rounds = (total / side.sizes.few.iter().sum::<usize>()).clamp(1, 100);
    let messages = numbered(&side.sizes.few.repeat(rounds));
    let outgoing = Vec::from_iter(messages.iter().map(|&(tag, len)| payload(tag, len)));
    let mut incoming = Vec::from_iter(messages.iter().map(|&(_, len)| vec![0; len]));
    let peer = side.peer;
    let received: Vec<_> = side.endpoint.scope(|scope| {
        for ((tag, _), bytes) in messages.iter().zip(&outgoing) {
            scope.send(peer, *tag, bytes);
        }
        let rooms = incoming.iter_mut();
        let receives = Vec::from_iter(rooms.map(|room| scope.recv(Filter::ANY_TAG, room)));
        receives.into_iter().map(|one| scope.wait(one)).collect()
    })?;
    for ((message, bytes), (tag, len)) in received.into_iter().zip(incoming).zip(messages) {
        side.verify(message, &bytes, tag, len)?;
    }
    Ok(())
}

/// A cancelled receive takes no message, and a cancelled send gives none.
pub fn cancel<T: Transport>(side: &mut Side<T>) -> Check {
    let len = side.sizes.long;
    let ticket = match side.active {
        true => side.post_send(1, len),
        false => side.endpoint.post_recv(2, vec![0; len]),
    };
    side.meet()?;
    side.endpoint.cancel(ticket);
    let completion = side.endpoint.wait(ticket)?;
    refused("a cancelled operation", completion.result, |error| {
        matches!(error, Error::Cancelled)
    })?;
    let returned = completion.buffer.into_vec().len();
    same("the length of the returned buffer", returned, len)?;
    side.meet()?;
    match side.active {
        true => side.send(2, 8),
        false => side.receive(Filter::ANY_TAG, 2, 8).map(drop),
    }
}

/// What was sent before a disconnection arrives.
pub fn disconnect<T: Transport>(side: &mut Side<T>) -> Check {
    const FAREWELL: Duration = Duration::from_secs(1);
    let messages = numbered(&[&side.sizes.few[..], &[8; 100]].concat());
    if side.active {
        for (tag, len) in messages {
            let ticket = side.post_send(tag, len);
            side.endpoint.detach(ticket);
        }
        return Ok(side.endpoint.disconnect(side.peer)?);
    }
    for (tag, len) in messages {
        side.receive(Filter::ANY_TAG, tag, len)?;
    }
    // A link that can lose packets may lose the last word too.
    let filter = side.directed(0).ignoring(!0);
    let limit = FAREWELL.max(side.timeout / 10);
    let more = side
        .endpoint
        .within(limit, |endpoint| endpoint.probe(filter));
    refused("a probe after the last message", more, |error| {
        matches!(error, Error::PeerGone(_) | Error::TimedOut(_))
    })
}
