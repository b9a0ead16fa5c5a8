//! The case on GPU memory.

use super::side::{Check, Side, holds, numbered, payload};
use crate::cuda::Device;
use crate::{Access, Error, Target, Transport};

/// Bytes go there by a message and a put, and come back by a get. The last message is to the host.
pub fn transfers<T: Transport>(side: &mut Side<T>) -> Check {
    let gpu = Device::open(0).map_err(Error::from)?;
    for (tag, len) in numbered(&side.sizes.few) {
        let all = gpu.alloc(2 * len + 1).map_err(Error::from)?;
        let [first, second] = [1, len + 1].map(|at| all.slice(at..at + len));
        let key = side.endpoint.register_device(&second, Access::ReadWrite);
        let theirs = Target::new(side.peer, side.swap(key.into())?);
        if side.active {
            first.write(0, &payload(tag, len)).map_err(Error::from)?;
            let put = side.endpoint.post_put(theirs, first.clone());
            side.finish(put)?;
            let get = side.endpoint.post_get(theirs, second.clone());
            side.finish(get)?;
            let sends =
                [&first, &second].map(|it| side.endpoint.post_send(side.peer, tag, it.clone()));
            side.finish_all(sends.into())?;
        } else {
            let receive = side.endpoint.post_recv(tag, first.clone());
            side.finish(receive)?;
            side.receive(tag, tag, len)?;
        }
        side.meet()?;
        side.endpoint.revoke(key);
        for buffer in [first, second] {
            holds(&buffer.to_vec().map_err(Error::from)?, tag)?;
        }
    }
    Ok(())
}
