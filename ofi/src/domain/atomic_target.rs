//! Carries out peers' [requests](super::atomic_request) for atomic operations.

use tautline::{Access, Atomic, Completion, Filter, Label};
use tautline_abi::libfabric::*;
use tautline_hw::shared::{DestBuf, Width};
use zerocopy::FromBytes;

use super::arithmetic::Arithmetic;
use super::atomic_request::{Header, REQUEST, reply_tag};
use super::operations::Session;
use super::pending::{CqInfo, Kind};
use super::region::Regions;
use crate::attributes::MAX_ATOMIC_BYTES;
use crate::status::{Status, ensure};

impl Session<'_> {
    /// One receive at a time keeps each peer's requests in order.
    pub(super) fn await_atomic_request(&mut self, buffer: Vec<u8>) {
        let ticket = self.engine.post_recv(Filter::notice(REQUEST), buffer);
        self.track(ticket, CqInfo::NONE, Kind::AtomicRequest, false);
    }

    pub(super) fn serve_atomic(&mut self, completion: Completion) {
        let buffer = completion.buffer.into_vec();
        if let Ok(request) = completion.result {
            let outcome = carry_out(self.regions, &buffer[..request.len]).map(|done| {
                self.count_served(done.key, done.changed, done.fetched.is_some());
                done.fetched.unwrap_or_default()
            });
            let label = Label::notice(reply_tag(request.data.unwrap_or(0)));
            let label = label.with_data(outcome.as_ref().err().map_or(0, |error| *error as u64));
            let ticket = (self.engine).post_send(request.peer, label, outcome.unwrap_or_default());
            // The peer's own operation tells it of a failure.
            self.track(ticket, CqInfo::NONE, Kind::Unreported, true);
        }
        self.await_atomic_request(buffer);
    }
}

struct Done {
    key: u64,
    changed: bool,
    /// The earlier values, if they were wanted.
    fetched: Option<Vec<u8>>,
}

fn carry_out(regions: &Regions, request: &[u8]) -> Status<Done> {
    let (header, rest) = Header::read_from_prefix(request).map_err(|_| FI_EINVAL)?;
    let arithmetic = Arithmetic::new(header.datatype.into(), header.operation.into());
    let arithmetic = arithmetic.ok_or(FI_EOPNOTSUPP)?;
    let (size, changes) = (arithmetic.size(), arithmetic.has_operand());
    let len = size * header.count.get() as usize;
    let lists = usize::from(changes) + usize::from(arithmetic.compares());
    ensure(
        len <= MAX_ATOMIC_BYTES && rest.len() == lists * len,
        FI_EINVAL,
    )?;

    let (key, fetches) = (header.key.get(), header.fetches != 0);
    let region = regions
        .open
        .get(&key)
        .filter(|it| it.device.is_none())
        .ok_or(FI_EACCES)?;
    let needed = match (changes, fetches) {
        (true, true) => Access::ReadWrite,
        (true, false) => Access::Write,
        (false, _) => Access::Read,
    };
    let start = region.locate(header.offset.get(), len as u64, needed);
    let start = start.ok_or(FI_EACCES)?;

    let mut earlier = Vec::with_capacity(if fetches { len } else { 0 });
    for at in (0..len).step_by(size) {
        let [operand, compare] = [at, len + at].map(|at| rest.get(at..at + size).map_or(0, bits));
        // SAFETY: the region has these bytes, with the access that the operation needs.
        let value = unsafe { update(start.wrapping_add(at), arithmetic, operand, compare) };
        if fetches {
            earlier.extend(&value.to_le_bytes()[..size]);
        }
    }
    Ok(Done {
        key,
        changed: changes,
        fetched: fetches.then_some(earlier),
    })
}

fn bits(bytes: &[u8]) -> u64 {
    let mut all = [0; 8];
    all[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(all)
}

/// Gives the earlier value.
///
/// # Safety
///
/// The value must be readable, and writable if the operation has an operand.
unsafe fn update(cell: *mut u8, arithmetic: Arithmetic, operand: u64, compare: u64) -> u64 {
    let size = arithmetic.size();
    let width = if size == 8 { Width::Eight } else { Width::Four };
    // A narrow value changes inside its word, which is in the same page.
    let before = cell.addr() % width as usize;
    // SAFETY: the caller's promise. The bytes around the value are only ever swapped for themselves.
    let (own, word) = unsafe {
        let word = DestBuf::from_raw(cell.wrapping_sub(before), width as usize);
        (DestBuf::from_raw(cell, size), word)
    };
    let mut bytes = [0; 8];
    DestBuf::from(&mut bytes[..size]).copy_from(own.as_source());
    let first = u64::from_le_bytes(bytes);
    if !arithmetic.has_operand() {
        return first;
    }
    let outcome = |value| arithmetic.outcome(value, operand, compare);
    if before + size > width as usize {
        // No instruction serves a misaligned value, but this domain's operations take turns.
        own.copy_from(outcome(first).to_le_bytes()[..size].into());
        return first;
    }
    let (shift, mask) = (8 * before, arithmetic.mask());
    let mut expected = first << shift;
    loop {
        let value = expected >> shift & mask;
        let new = expected & !(mask << shift) | outcome(value) << shift;
        match word.atomic(Atomic::CompareSwap { expected, new }, width) {
            Some(found) if found != expected => expected = found,
            _ => return value,
        }
    }
}

#[cfg(test)]
mod tests {
    use tautline::RawBytes;
    use zerocopy::IntoBytes;

    use super::super::region::Region;
    use super::*;

    #[test]
    fn a_random_request_touches_only_what_its_region_allows() {
        const GUARD: usize = 13;
        const LEN: usize = 100;
        let (mut rng, mut served) = (fastrand::Rng::with_seed(1), 0);
        let mut words = [0u64; 16];
        for _ in 0..200_000 {
            rng.fill(words.as_mut_bytes());
            let before = words;
            let access = [Access::Read, Access::Write, Access::ReadWrite][rng.usize(..3)];
            let start = words.as_mut_bytes()[GUARD..].as_mut_ptr();
            let region = Region {
                memory: RawBytes::new(start, LEN),
                device: None,
                access,
                is_sparse: false,
                counter: None,
            };
            let mut regions = Regions::default();
            regions.open.insert(1, region);
            let mut near = |usual: u64| match rng.u8(..12) {
                0 => rng.u64(..),
                1 => u64::MAX - rng.u64(..usual),
                _ => rng.u64(..usual),
            };
            let header = Header {
                key: near(2).into(),
                offset: near(LEN as u64 + 8).into(),
                count: (near(5) as u32).into(),
                datatype: near(12) as u8,
                operation: near(21) as u8,
                fetches: near(2) as u8,
            };
            let mut request = header.as_bytes().to_vec();
            let operands =
                (near(3) as usize % 3 * (header.count.get() as usize % 8)) << rng.u8(..4);
            request.extend(std::iter::repeat_with(|| rng.u8(..)).take(operands));
            if rng.u8(..10) == 0 {
                request.truncate(rng.usize(..request.len()));
            }

            let done = carry_out(&regions, &request).ok();
            let (before, after) = (before.as_bytes(), words.as_bytes());
            let may_change = done.is_some() && access.allows(Access::Write);
            let inside = GUARD..GUARD + if may_change { LEN } else { 0 };
            assert_eq!(before[..inside.start], after[..inside.start]);
            assert_eq!(before[inside.end..], after[inside.end..]);
            served += usize::from(done.is_some());
            if let Some(fetched) = done.and_then(|done| done.fetched) {
                assert!(access.allows(Access::Read));
                let offset = header.offset.get() as usize;
                assert!(before[GUARD..][..LEN][offset..].starts_with(&fetched));
            }
        }
        assert!(served > 3000, "only {served} requests were valid");
    }
}
