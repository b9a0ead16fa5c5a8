//! Cases on which receive gets which message.

use super::side::{Check, Side, numbered, payload, same};
use crate::{Filter, Label, Transport};

/// Messages match in the order sent, though a short one could overtake a long one.
pub fn ordering<T: Transport>(side: &mut Side<T>) -> Check {
    let down_and_up = side.sizes.few.iter().rev().chain(&side.sizes.few);
    let mixed = down_and_up.flat_map(|&len| [len, 8]);
    let burst = (0..side.times(1000)).map(|index| index as usize % 100);
    let messages = numbered(&Vec::from_iter(mixed.chain(burst)));
    if side.active {
        side.meet()?;
        side.send_all(&messages)?;
        return side.send_all(&messages);
    }
    let room = |&(_, len): &(u64, usize)| vec![0; len];
    let post = |room| side.endpoint.post_recv(Filter::ANY_TAG, room);
    let tickets: Vec<_> = messages.iter().map(room).map(post).collect();
    side.meet()?;
    for (ticket, &(tag, len)) in tickets.into_iter().zip(&messages) {
        side.collect(ticket, tag, len)?;
    }
    for (tag, len) in messages {
        side.receive(Filter::ANY_TAG, tag, len)?;
    }
    Ok(())
}

/// All 64 bits of a tag count, unless they are ignored.
pub fn masks<T: Transport>(side: &mut Side<T>) -> Check {
    const HIGH: u64 = 0xabcd << 48;
    let bits = (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]);
    let masked = [
        (Filter::tag(HIGH | 0x30).ignoring(0xf), HIGH | 0x37),
        (Filter::tag(0x21).ignoring(HIGH), HIGH | 0x21),
        (Filter::tag(HIGH | 0xff).ignoring(0xff), HIGH | 0x11),
    ];
    let exact = bits.map(|tag| (Filter::tag(tag), tag));
    let receives: Vec<_> = masked.into_iter().chain(exact).collect();
    if side.active {
        let backwards = Vec::from_iter(receives.iter().rev().map(|&(_, tag)| (tag, 16)));
        side.meet()?;
        side.send_all(&backwards)?;
        side.send_all(&backwards)?;
        return side.meet();
    }
    let post = |&(filter, _): &(Filter, u64)| side.endpoint.post_recv(filter, vec![0; 16]);
    let tickets: Vec<_> = receives.iter().map(post).collect();
    side.meet()?;
    side.meet()?;
    for (ticket, (filter, tag)) in tickets.into_iter().zip(receives) {
        side.collect(ticket, tag, 16)?;
        side.receive(filter, tag, 16)?;
    }
    Ok(())
}

/// Untagged messages, tagged ones and notices never match each other's receives.
pub fn spaces<T: Transport>(side: &mut Side<T>) -> Check {
    let spaces = [
        (Label::UNTAGGED, Filter::UNTAGGED, 1),
        (Label::notice(0), Filter::notice(0), 2),
        (Label::tag(0), Filter::ANY_TAG, 3),
    ];
    if side.active {
        for (label, _, len) in spaces {
            side.endpoint.send(side.peer, label, &payload(0, len))?;
        }
        return Ok(());
    }
    let mut backwards = spaces.into_iter().rev();
    backwards.try_for_each(|(_, filter, len)| side.receive(filter, 0, len).map(drop))
}

/// A receive for one peer passes over another's older message. The other is the endpoint itself.
pub fn directed<T: Transport>(side: &mut Side<T>) -> Check {
    for (tag, len) in numbered(&side.sizes.few) {
        if side.active {
            side.meet()?;
            side.send(tag, len)?;
            continue;
        }
        let own = side.endpoint.peer(&side.endpoint.address())?;
        let from_own = Filter::tag(tag).from_peer(own);
        let passed_over = (side.endpoint).post_recv(from_own.ignoring(!0), Vec::<u8>::new());
        side.meet()?;
        side.endpoint.probe(side.directed(tag))?;
        for _ in 0..2 {
            side.endpoint.send(own, tag, &[])?;
        }
        same("a source", side.finish(passed_over)?.0.peer, own)?;
        same("a source", side.endpoint.recv(from_own, &mut [])?.peer, own)?;
        side.receive(side.directed(tag), tag, len)?;
    }
    Ok(())
}

pub fn probe_and_claim<T: Transport>(side: &mut Side<T>) -> Check {
    for (tag, len) in numbered(&side.sizes.few) {
        if side.active {
            side.send_all(&[(tag, len), (tag, len), (tag, 5), (tag, len)])?;
            continue;
        }
        let probed = side.until("a probed message", |s| Ok(s.endpoint.try_probe(tag)?))?;
        same("a probed length", probed.len, len)?;
        let first = side.endpoint.claim(tag)?;
        same("a claimed message", first.message, probed)?;
        let second = side.until("a claimed message", |s| Ok(s.endpoint.try_claim(tag)?))?;
        let mut buffer = [0; 8];
        let third = side.until("a message", |s| {
            Ok(s.endpoint.try_recv(tag, &mut buffer)?)
        })?;
        side.verify(third, &buffer, tag, 5)?;
        let unwanted = side.endpoint.claim(tag)?;
        side.endpoint.discard_claimed(unwanted);

        let ticket = side.endpoint.post_claimed(second, vec![0; len]);
        side.collect(ticket, tag, len)?;
        let mut buffer = vec![0; len];
        let message = side.endpoint.recv_claimed(first, &mut buffer)?;
        side.verify(message, &buffer, tag, len)?;
    }
    Ok(())
}
