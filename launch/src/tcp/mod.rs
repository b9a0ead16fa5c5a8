//! A job without a launcher: rank 0 is a hub that the other ranks dial over TCP.

mod acceptor;
mod frame;
mod hub;
mod member;
#[cfg(test)]
mod tests;

use std::net::TcpListener;

use self::frame::MAX_TOKEN_LEN;
use self::member::resolve;
use super::deadline::Deadline;
use crate::backend::{Alone, Backend, Place};
use crate::error::{Error, Result};

pub(super) fn join(
    address: &str,
    place: Place,
    token: &[u8],
    deadline: Deadline,
) -> Result<Box<dyn Backend>> {
    let address = address.trim();
    let well_formed = address.rsplit_once(':').is_some_and(|(host, port)| {
        !host.is_empty() && !host.contains('/') && port.parse().is_ok_and(|port: u16| port != 0)
    });
    if !well_formed {
        return Err(Error::Invalid(format!(
            "the rendezvous address {address:?} must be HOST:PORT, with a port from 1 to 65535"
        )));
    }
    if token.len() > MAX_TOKEN_LEN {
        return Err(Error::Invalid(format!(
            "a rendezvous token has at most {MAX_TOKEN_LEN} bytes, not {}",
            token.len()
        )));
    }
    Ok(match place {
        Place { size: 1, .. } => Box::new(Alone),
        Place { rank: 0, size } => {
            let listener = listen(address, deadline)?;
            Box::new(acceptor::admit_all(listener, size, token, deadline)?)
        }
        _ => Box::new(member::Member::join(address, place, token, deadline)?),
    })
}

fn listen(address: &str, deadline: Deadline) -> Result<TcpListener> {
    TcpListener::bind(&*resolve(address, deadline)?).map_err(|error| {
        let remedy = match error.kind() {
            std::io::ErrorKind::AddrInUse => "start rank 0 only once, or choose another port",
            _ => "choose an address of rank 0's host, and a port that it may use",
        };
        Error::Failed(format!(
            "rank 0 cannot listen at {address} ({error}): {remedy}"
        ))
    })
}
