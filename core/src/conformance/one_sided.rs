//! Cases on windows. A window's first use goes by frames, and later ones may go direct.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use super::side::{Check, Side, ensure, holds, numbered, payload, refused, same, stalled};
use crate::{
    Access, Atomic, Denial, Error, Filter, Integer, Key, Label, SharedBuffer, Target, Transport,
};

/// A copy of this length may take a good part of the timeout on a slow or lossy path.
const LONG_COPY: usize = 512 << 10;

/// Each side's own window, and the way to the other's.
struct Windows {
    memory: SharedBuffer,
    key: Key,
    theirs: Target,
}

/// Runs `work` while each side has a zeroed window open.
fn with_windows<T: Transport>(
    side: &mut Side<T>,
    len: usize,
    access: Access,
    work: impl FnOnce(&mut Side<T>, &Windows) -> Check,
) -> Check {
    let memory = side.endpoint.alloc(len)?;
    let key = side.endpoint.register(&memory, access);
    let theirs = Target::new(side.peer, side.swap(key.into())?);
    let windows = Windows {
        memory,
        key,
        theirs,
    };
    work(side, &windows)?;
    side.meet()?;
    side.endpoint.revoke(key);
    Ok(())
}

impl Windows {
    fn holds(&self, offset: usize, len: usize, tag: u64) -> Check {
        holds(&self.memory.slice(offset..offset + len).to_vec(), tag)
    }

    fn is_zero_from(&self, offset: usize) -> Check {
        let rest = self.memory.slice(offset..self.memory.len()).to_vec();
        ensure!(
            rest == vec![0; rest.len()],
            "the window changed where nothing was to be written"
        );
        Ok(())
    }
}

/// Sizes laid end to end, each with its tag and its offset, and the length of them all.
fn laid_out(sizes: &[usize]) -> (Vec<(u64, usize, usize)>, usize) {
    let mut end = 0;
    let place = |(tag, len)| {
        end += len;
        (tag, end - len, len)
    };
    (numbered(sizes).into_iter().map(place).collect(), end)
}

/// The target checks the puts, and the gets read what the target wrote.
pub fn put_and_get<T: Transport>(side: &mut Side<T>) -> Check {
    let (places, end) = laid_out(&side.sizes.all);
    // The target sees no progress, so each of its waits spans only one long copy.
    let rounds: Vec<_> = places.chunk_by(|_, &(.., len)| len < LONG_COPY).collect();
    with_windows(side, end + 64, Access::ReadWrite, |side, windows| {
        let at = |offset| windows.theirs.at(offset as u64);
        if !side.active {
            rounds.iter().try_for_each(|_| side.meet())?;
            for &(tag, offset, len) in &places {
                windows.holds(offset, len, tag)?;
                windows.memory.write(offset, &payload(!tag, len));
            }
            windows.is_zero_from(end)?;
            side.meet()?;
            return rounds.iter().try_for_each(|_| side.meet());
        }
        side.endpoint.get(at(0), &mut [0])?;
        // Backwards, so that one which writes too much spoils one that is done.
        for round in rounds.iter().rev() {
            let put =
                |&(tag, offset, len): &_| side.endpoint.post_put(at(offset), payload(tag, len));
            let puts = round.iter().rev().map(put).collect();
            side.finish_all(puts)?;
            side.meet()?;
        }
        side.meet()?;
        for round in &rounds {
            let get = |&(_, offset, len): &_| side.endpoint.post_get(at(offset), vec![0; len]);
            let gets: Vec<_> = round.iter().map(get).collect();
            for (ticket, &(tag, ..)) in gets.into_iter().zip(*round) {
                holds(&side.finish(ticket)?.1.into_vec(), !tag)?;
            }
            side.meet()?;
        }
        Ok(())
    })
}

/// Each size as a window's first operation and again after, from the heap and from library memory.
pub fn first_use<T: Transport>(side: &mut Side<T>) -> Check {
    for (tag, len) in numbered(&side.sizes.few) {
        with_windows(side, len, Access::Write, |side, windows| {
            if side.active {
                side.endpoint.put(windows.theirs, &payload(tag, len))?;
                side.meet()?;
                windows.memory.write(0, &payload(!tag, len));
                side.meet()?;
                let ticket = (side.endpoint).post_put(windows.theirs, windows.memory.clone());
                side.finish(ticket)?;
                return side.meet();
            }
            side.meet()?;
            windows.holds(0, len, tag)?;
            side.meet()?;
            side.meet()?;
            windows.holds(0, len, !tag)
        })?;
        with_windows(side, len, Access::Read, |side, windows| {
            if !side.active {
                windows.memory.write(0, &payload(tag, len));
                return side.meet();
            }
            side.meet()?;
            let mut buffer = vec![0; len];
            side.endpoint.get(windows.theirs, &mut buffer)?;
            holds(&buffer, tag)?;
            let ticket = (side.endpoint).post_get(windows.theirs, windows.memory.clone());
            side.finish(ticket)?;
            windows.holds(0, len, tag)
        })?;
    }
    Ok(())
}

/// When the notice is received, the bytes are in place.
pub fn notify<T: Transport>(side: &mut Side<T>) -> Check {
    let (places, end) = laid_out(&side.sizes.few.repeat(2));
    with_windows(side, end, Access::Write, |side, windows| {
        for &(tag, offset, len) in &places {
            let (at, label) = (windows.theirs.at(offset as u64), Label::notice(tag));
            if !side.active {
                side.receive(Filter::notice(tag), tag, 0)?;
                windows.holds(offset, len, tag)?;
            } else if tag as usize <= places.len() / 2 {
                side.endpoint.put_notify(at, &payload(tag, len), label)?;
            } else {
                let ticket = side.endpoint.post_put_notify(at, payload(tag, len), label);
                side.finish(ticket)?;
            }
        }
        Ok(())
    })
}

/// A flush waits for operations that nobody watches, and reports their failure.
pub fn flush<T: Transport>(side: &mut Side<T>) -> Check {
    let (places, end) = laid_out(&[&side.sizes.few[..], &[24; 300]].concat());
    with_windows(side, end, Access::Write, |side, windows| {
        if !side.active {
            side.meet()?;
            return (places.iter()).try_for_each(|&(tag, at, len)| windows.holds(at, len, tag));
        }
        let put = |side: &mut Side<T>, &(tag, offset, len): &(u64, usize, usize)| {
            let at = windows.theirs.at(offset as u64);
            let ticket = side.endpoint.post_put(at, payload(tag, len));
            side.endpoint.detach(ticket);
        };
        places.iter().for_each(|place| put(side, place));
        side.endpoint.flush(side.peer)?;
        side.meet()?;
        put(side, &(0, end, 1));
        let range = Denial::Range { window: end as u64 };
        denied("a flush after a bad put", side.endpoint.flush_all(), range)
    })
}

fn denied<V: Debug>(what: &str, result: crate::Result<V>, why: Denial) -> Check {
    refused(
        what,
        result,
        |error| matches!(error, Error::Denied(denial) if *denial == why),
    )
}

/// Tries a put, a get and an atomic, each of which must be turned down.
fn all_denied<T: Transport>(side: &mut Side<T>, at: Target, len: usize, why: Denial) -> Check {
    let (endpoint, mut bytes) = (&mut side.endpoint, payload(1, len));
    denied("a bad put", endpoint.put(at, &bytes), why)?;
    denied("a bad put", endpoint.put_notify(at, &bytes, 1), why)?;
    denied("a bad get", endpoint.get(at, &mut bytes), why)?;
    holds(&bytes, 1)?;
    if len == size_of::<u64>() {
        denied("a bad atomic", endpoint.atomic(at, Atomic::Add(1u64)), why)?;
    }
    Ok(())
}

/// A bad key, range, access or alignment touches nothing, before and after a good operation.
pub fn denials<T: Transport>(side: &mut Side<T>) -> Check {
    const LEN: u64 = 4100;
    for access in [Access::ReadWrite, Access::Read, Access::Write] {
        with_windows(side, LEN as usize, access, |side, windows| {
            let (at, range) = (windows.theirs, Denial::Range { window: LEN });
            for _ in 0..if side.active { 2 } else { 0 } {
                let (endpoint, add) = (&mut side.endpoint, Atomic::Add(1u32));
                match access {
                    Access::Read => denied("a put", endpoint.put(at, &[1]), Denial::Access)?,
                    Access::Write => denied("a get", endpoint.get(at, &mut [0]), Denial::Access)?,
                    Access::ReadWrite => {
                        let odd = endpoint.atomic(at.at(2), add);
                        denied("a misaligned atomic", odd, Denial::Alignment)?;
                        let forged = Target::new(at.peer, u64::from(at.key) ^ 1);
                        all_denied(side, forged, 8, Denial::Key)?;
                        all_denied(side, at.at(LEN - 4), 8, range)?;
                        all_denied(side, at.at(u64::MAX - 7), 8, range)?;
                        all_denied(side, at, side.sizes.long + LEN as usize, range)?;
                    }
                }
                if access != Access::ReadWrite {
                    denied("an atomic", side.endpoint.atomic(at, add), Denial::Access)?;
                }
                match access {
                    Access::Write => side.endpoint.put(at, &[0])?,
                    _ => side.endpoint.get(at, &mut [0])?,
                }
            }
            side.meet()?;
            windows.is_zero_from(0)
        })?;
    }
    Ok(())
}

/// A peer that has used a window is shut out of it too.
pub fn revocation<T: Transport>(side: &mut Side<T>) -> Check {
    with_windows(side, side.sizes.long, Access::ReadWrite, |side, windows| {
        if side.active {
            side.endpoint.put(windows.theirs, &[0; 8])?;
            side.endpoint.get(windows.theirs, &mut [0; 8])?;
        }
        side.meet()?;
        ensure!(side.endpoint.revoke(windows.key), "a key was not known");
        ensure!(!side.endpoint.revoke(windows.key), "a key stayed known");
        side.meet()?;
        if side.active {
            all_denied(side, windows.theirs, 8, Denial::Key)?;
            all_denied(side, windows.theirs, side.sizes.long, Denial::Key)?;
        }
        side.meet()?;
        windows.is_zero_from(0)
    })
}

/// Every operation, with carries and with values that a signed comparison would misjudge.
pub fn atomics<T: Transport, I: Integer>(side: &mut Side<T>) -> Check {
    let width = size_of::<I>();
    let max = u64::MAX >> (64 - 8 * width);
    let (top, stripes) = (max / 2 + 1, max / 3);
    let swap_if = |expected, new| Atomic::CompareSwap { expected, new };
    // Each with the value that it leaves.
    let steps = [
        (Atomic::Swap(max - 1), max - 1),
        (Atomic::Add(3), 1),
        (Atomic::Add(top - 1), top),
        (Atomic::Load, top),
        (Atomic::Max(5), top),
        (Atomic::Min(5), 5),
        (Atomic::Min(top), 5),
        (Atomic::Max(max), max),
        (Atomic::And(stripes), stripes),
        (Atomic::Or(top | 1), stripes | top),
        (Atomic::Xor(stripes), top),
        (swap_if(0, 7), top),
        (swap_if(top, stripes), stripes),
    ];
    with_windows(side, 4 * width, Access::ReadWrite, |side, windows| {
        let mut value = 0;
        if side.active {
            for (operation, after) in steps {
                let at = windows.theirs.at(width as u64);
                let before = side.endpoint.atomic(at, operation.map(I::truncate))?;
                same(
                    &format!("the value before {operation:?}"),
                    before.into(),
                    value,
                )?;
                value = after;
            }
            return side.meet();
        }
        side.meet()?;
        for (index, wanted) in [0, stripes, 0, 0].into_iter().enumerate() {
            value = (windows.memory.atomic(index * width, Atomic::<I>::Load)?).into();
            same(&format!("word {index} of the window"), value, wanted)?;
        }
        Ok(())
    })
}

/// Posted atomics keep their order, and lose nothing to the target's own.
pub fn contention<T: Transport>(side: &mut Side<T>) -> Check {
    const OWN: u64 = 1 << 32;
    let count = side.times(1000);
    with_windows(side, 8, Access::ReadWrite, |side, windows| {
        if side.active {
            let add = |_| side.endpoint.post_atomic(windows.theirs, Atomic::Add(1u64));
            for (done, ticket) in (0..).zip(Vec::from_iter((0..count).map(add))) {
                let completion = side.endpoint.wait(ticket)?;
                completion.result?;
                same("the count before an add", completion.fetched % OWN, done)?;
            }
            return Ok(());
        }
        let mut own = 0;
        side.until("the last of the peer's atomics", |side| {
            let mut value = 0;
            for _ in 0..100 {
                side.endpoint.progress();
                value = windows.memory.atomic(0, Atomic::Add(OWN))?;
                same("the count of the target's own adds", value / OWN, own)?;
                own += 1;
            }
            Ok((value % OWN >= count).then_some(()))
        })
    })
}

/// A provider that claims to reach memory by itself needs nothing of the target's endpoint.
pub fn idle_target<T: Transport>(side: &mut Side<T>) -> Check {
    with_windows(side, 4096, Access::ReadWrite, |side, windows| {
        let (data, flag) = (windows.theirs.at(8), windows.theirs);
        if !side.active {
            side.receive(0, 0, 0)?;
            side.send(0, 0)?;
            side.endpoint.flush(side.peer)?;
            let deadline = Instant::now() + side.timeout;
            let is_put = || {
                windows
                    .memory
                    .atomic(0, Atomic::<u64>::Load)
                    .is_ok_and(|flag| flag != 0)
            };
            side.endpoint.without_progress(|| {
                while !is_put() && Instant::now() < deadline {
                    std::thread::sleep(Duration::from_micros(20));
                }
                is_put()
                    .then_some(())
                    .ok_or_else(|| stalled("a put to a target that does not poll"))
            })?;
            return windows.holds(8, 4088, 1);
        }
        let mut bytes = payload(1, 4088);
        side.endpoint.get(flag, &mut [0])?;
        side.send(0, 0)?;
        side.receive(0, 0, 0)?;
        // The target polls until its message is acknowledged, and would serve these.
        let began = Instant::now();
        side.until("the target to stop polling", |side| {
            side.endpoint.progress();
            Ok((began.elapsed() > Duration::from_millis(20)).then_some(()))
        })?;
        side.endpoint.put(data, &bytes)?;
        bytes.fill(0);
        side.endpoint.get(data, &mut bytes)?;
        holds(&bytes, 1)?;
        Ok(side.endpoint.put(flag, &[1])?)
    })
}
