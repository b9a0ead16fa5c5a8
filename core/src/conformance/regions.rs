//! Cases on the program's own memory, and on operations of many pieces.

use super::side::{Check, Side, ensure, holds, numbered, payload, refused, same};
use crate::{Access, Denial, Error, Filter, Label, Piece, Region, Target, Transport};

/// Messages, puts and gets between slices of two vectors, which are whole again afterwards.
pub fn own_memory<T: Transport>(side: &mut Side<T>) -> Check {
    for (tag, len) in numbered(&side.sizes.few) {
        let region = Region::new(vec![0u8; 2 * len + 3]);
        let [first, second] = [1, len + 2].map(|at| region.slice(at..at + len));
        let key = side.endpoint.register(&second, Access::ReadWrite);
        let theirs = Target::new(side.peer, side.swap(key.into())?);
        let ticket = if side.active {
            first.write(0, &payload(tag, len));
            // The second of each can go direct.
            for _ in 0..2 {
                let put = side.endpoint.post_put(theirs, first.clone());
                side.finish(put)?;
                let get = side.endpoint.post_get(theirs, second.clone());
                side.finish(get)?;
            }
            side.endpoint.post_send(side.peer, tag, first)
        } else {
            side.endpoint.post_recv(tag, first)
        };
        side.finish(ticket)?;
        side.meet()?;
        side.endpoint.revoke(key);
        drop(second);
        let bytes = region
            .into_inner()
            .map_err(|_| "something still holds a region".to_owned())?;
        same(
            "the bytes between slices",
            [0, len + 1, 2 * len + 2].map(|at| bytes[at]),
            [0; 3],
        )?;
        holds(&bytes[1..][..len], tag)?;
        holds(&bytes[len + 2..][..len], tag)?;
    }
    Ok(())
}

/// A stride is put with one notification, and got back as a list in another order.
pub fn pieces<T: Transport>(side: &mut Side<T>) -> Check {
    for (count, len) in [
        (side.times(2000) as usize, 24),
        (side.times(20) as usize, 9000),
    ] {
        let stride = len + 8;
        let (sent, window) = (
            payload(1, count * len),
            side.endpoint.alloc(count * stride)?,
        );
        let key = side.endpoint.register(&window, Access::ReadWrite);
        let theirs = Target::new(side.peer, side.swap(key.into())?).at(8);
        let pieces = Piece {
            local: 0,
            remote: 0,
            len,
        }
        .strided(count, len, stride as u64);
        for round in 0..2 {
            if side.active {
                let past_the_end = pieces.clone().chain([Piece {
                    local: 0,
                    remote: (count * stride) as u64,
                    len: 1,
                }]);
                let denied = side.endpoint.put_pieces(
                    theirs,
                    &vec![1; sent.len()],
                    past_the_end,
                    Some(Label::tag(9)),
                );
                refused("a piece outside the window", denied, |error| {
                    matches!(error, Error::Denied(Denial::Range { .. }))
                })?;
                side.meet()?;
                side.meet()?;
                side.endpoint
                    .put_pieces(theirs, &sent, pieces.clone(), Some(Label::tag(1)))?;
                let (mut got, mut list) = (vec![0; sent.len()], Vec::from_iter(pieces.clone()));
                fastrand::Rng::with_seed(round).shuffle(&mut list);
                side.endpoint
                    .get_pieces(theirs, &mut got, list, Some(Label::tag(2)))?;
                holds(&got, 1)?;
            } else {
                side.meet()?;
                ensure!(
                    window.to_vec().iter().all(|byte| *byte == 0),
                    "a put that was denied wrote to the window"
                );
                side.meet()?;
                side.receive(Filter::ANY_TAG, 1, 0)?;
                let wanted = sent
                    .chunks(len)
                    .flat_map(|piece| [0; 8].iter().chain(piece));
                ensure!(
                    window.to_vec().iter().eq(wanted),
                    "the pieces were not all in place at their notification"
                );
                side.receive(Filter::ANY_TAG, 2, 0)?;
                window.write(0, &vec![0; window.len()]);
            }
            side.meet()?;
        }
        side.endpoint.revoke(key);
    }
    Ok(())
}
