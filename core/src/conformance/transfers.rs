//! Cases on the bytes of messages: every size, and every kind of buffer.

use std::io::{IoSlice, IoSliceMut};

use super::side::{Check, Side, ensure, holds, numbered, payload, refused, same};
use crate::{Buffer, Error, Filter, Label, SharedBuffer, Transport};

pub fn untagged<T: Transport>(side: &mut Side<T>) -> Check {
    for len in side.sizes.few.clone() {
        if side.active {
            let bytes = payload(0, len);
            side.endpoint.send(side.peer, Label::UNTAGGED, &bytes)?;
        } else {
            side.receive(Filter::UNTAGGED, 0, len)?;
        }
    }
    Ok(())
}

/// Every receive is posted before its message is sent.
pub fn expected<T: Transport>(side: &mut Side<T>) -> Check {
    let messages = numbered(&side.sizes.all);
    if side.active {
        side.meet()?;
        return side.send_all(&messages);
    }
    let post = |&(tag, len): &(u64, usize)| side.endpoint.post_recv(tag, vec![0; len + 8]);
    let tickets: Vec<_> = messages.iter().map(post).collect();
    side.meet()?;
    let mut receives = tickets.into_iter().zip(messages);
    receives.try_for_each(|(ticket, (tag, len))| side.collect(ticket, tag, len))
}

/// Every message has arrived before its receive is posted.
pub fn unexpected<T: Transport>(side: &mut Side<T>) -> Check {
    let messages = numbered(&side.sizes.all);
    if side.active {
        return side.send_all(&messages);
    }
    for (tag, len) in messages {
        let probed = side.endpoint.probe(tag)?;
        same("a probed message", probed, side.receive(tag, tag, len)?)?;
    }
    Ok(())
}

/// Each message is cut to nothing, to half and by one byte, both posted early and late.
pub fn truncation<T: Transport>(side: &mut Side<T>) -> Check {
    for (tag, len) in numbered(&side.sizes.few[1..]) {
        for (room, early) in [(0, true), (len / 2, false), (len - 1, true)] {
            if side.active {
                side.meet()?;
                side.send(tag, len)?;
                continue;
            }
            let mut buffer = vec![0; len];
            let result = if early {
                let ticket = side.endpoint.post_recv(tag, vec![0; room]);
                side.meet()?;
                let completion = side.endpoint.wait(ticket)?;
                buffer[..room].copy_from_slice(&completion.buffer.into_vec());
                completion.result
            } else {
                side.meet()?;
                side.endpoint.probe(tag)?;
                side.endpoint.recv(tag, &mut buffer[..room])
            };
            refused(&format!("{len} bytes into {room}"), result, |error| {
                matches!(error, Error::Truncated { message, capacity }
                    if (message.len, *capacity) == (len, room))
            })?;
            holds(&buffer[..room], tag)?;
            ensure!(
                buffer[room..].iter().all(|&byte| byte == 0),
                "{len} bytes overran a buffer of {room}"
            );
        }
    }
    Ok(())
}

/// The two sides cut each message differently, into borrowed pieces and then into owned ones.
pub fn vectored<T: Transport>(side: &mut Side<T>) -> Check {
    for (tag, len) in numbered(&side.sizes.few) {
        if side.active {
            let bytes = payload(tag, len);
            let (first, rest) = bytes.split_at(len.min(1));
            let (second, third) = rest.split_at(rest.len() / 3);
            let pieces = [first, &[], second, third];
            (side.endpoint).send_vectored(side.peer, tag, &pieces.map(IoSlice::new))?;
            let owned = Vec::from(pieces.map(<[u8]>::to_vec));
            let ticket = side.endpoint.post_send(side.peer, tag, owned);
            side.finish(ticket)?;
        } else {
            let mut buffer = vec![0; len + 8];
            let (front, back) = buffer.split_at_mut(len / 2);
            let mut pieces = [front, &mut [], back].map(IoSliceMut::new);
            let message = side.endpoint.recv_vectored(tag, &mut pieces)?;
            side.verify(message, &buffer, tag, len)?;
            let owned = vec![vec![0; len / 7], vec![0; len]];
            let ticket = side.endpoint.post_recv(tag, owned);
            side.collect(ticket, tag, len)?;
        }
    }
    Ok(())
}

/// The data takes room in a frame, which moves the boundaries of short messages.
pub fn immediate_data<T: Transport>(side: &mut Side<T>) -> Check {
    let sizes = Vec::from_iter((0..130).chain(side.sizes.few.clone()));
    for (tag, len) in numbered(&sizes) {
        let kinds = [Some(!tag), Some(0), None];
        for &data in &kinds[..if len <= 1 { kinds.len() } else { 1 }] {
            if side.active {
                let label = data.map_or(tag.into(), |data| Label::tag(tag).with_data(data));
                side.endpoint.send(side.peer, label, &payload(tag, len))?;
            } else {
                same("immediate data", side.receive(tag, tag, len)?.data, data)?;
            }
        }
    }
    Ok(())
}

/// From library memory to the heap, from the heap to library memory, and between library buffers.
pub fn library_buffers<T: Transport>(side: &mut Side<T>) -> Check {
    let largest = side.sizes.all[side.sizes.all.len() - 1];
    let memory = side.endpoint.alloc(largest + 64)?;
    ensure!(
        memory.to_vec().iter().all(|&byte| byte == 0),
        "fresh library memory is not zeroed"
    );
    let sampled = |(index, len): &(u64, usize)| *len > 256 || index % 16 == 1;
    let all = numbered(&side.sizes.all).into_iter().filter(sampled);
    let few = numbered(&[&side.sizes.few[..], &[largest.min(1 << 20)]].concat());
    for (from_library, to_library, messages) in [
        (true, false, few.clone()),
        (false, true, few),
        (true, true, all.collect()),
    ] {
        for (tag, len) in messages {
            // Unaligned starts, which differ between the sides.
            let start = (tag as usize * if side.active { 3 } else { 5 }) % 32;
            let buffer = |in_library: bool, bytes: Vec<u8>| match in_library {
                true => filled(memory.slice(start..start + bytes.len()), &bytes),
                false => bytes.into(),
            };
            if side.active {
                let bytes = buffer(from_library, payload(tag, len));
                let ticket = side.endpoint.post_send(side.peer, tag, bytes);
                side.finish(ticket)?;
            } else {
                let room = buffer(to_library, vec![0; len + 8]);
                let ticket = side.endpoint.post_recv(tag, room);
                side.collect(ticket, tag, len)?;
            }
        }
    }
    Ok(())
}

fn filled(buffer: SharedBuffer, bytes: &[u8]) -> Buffer {
    buffer.write(0, bytes);
    buffer.into()
}

pub fn to_self<T: Transport>(side: &mut Side<T>) -> Check {
    let endpoint = &mut side.endpoint;
    let own = endpoint.peer(&endpoint.address())?;
    for (tag, len) in numbered(&side.sizes.few) {
        let early = endpoint.post_recv(tag, vec![0; len]);
        for _ in 0..2 {
            endpoint.send(own, tag, &payload(tag, len))?;
        }
        let late = endpoint.post_recv(tag, vec![0; len]);
        for ticket in [early, late] {
            let completion = endpoint.wait(ticket)?;
            let message = completion.result?;
            same(
                "the source and length",
                (message.peer, message.len),
                (own, len),
            )?;
            holds(&completion.buffer.into_vec(), tag)?;
        }
    }
    Ok(())
}
