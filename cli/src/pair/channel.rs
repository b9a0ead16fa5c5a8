//! Lines of JSON over a socket, with a deadline on each.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_LINE: usize = 64 << 10;
const LAST_WORDS: Duration = Duration::from_millis(500);
const GONE: &str = "the peer has gone";

pub fn silence(time: Duration) -> String {
    format!("the peer has not answered in {time:?}; on a slow host, raise --timeout")
}

pub struct Channel {
    socket: OwnedFd,
    unread: Vec<u8>,
    timeout: Duration,
}

impl Channel {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self {
            socket: socket.into(),
            unread: Vec::new(),
            timeout: Duration::ZERO,
        }
    }

    pub fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.timeout = timeout;
        let limit = Some(timeout.max(Duration::from_millis(1)));
        Ok(set_socket_timeout(&self.socket, Timeout::Send, limit)?)
    }

    pub fn swap<V: Serialize + DeserializeOwned>(&mut self, mine: &V) -> Result<V> {
        // A peer that has gone may have said why.
        let sent = self.send(Ok(mine));
        let theirs = self
            .receive()?
            .map_err(|why| anyhow!("the peer says: {why}"))?;
        sent.map(|()| theirs)
    }

    /// Tells the peer why this side stops.
    pub fn complain(&mut self, error: &anyhow::Error) -> Result<()> {
        self.send::<()>(Err(format!("{error:#}")))
    }

    /// The peer's complaint, if one comes promptly.
    pub fn last_words(&mut self) -> Option<String> {
        self.timeout = LAST_WORDS;
        self.receive::<serde::de::IgnoredAny>().ok()?.err()
    }

    fn send<V: Serialize>(&mut self, value: Result<V, String>) -> Result<()> {
        let line = serde_json::to_string(&value)? + "\n";
        let sent = send(&self.socket, line.as_bytes(), SendFlags::NOSIGNAL).context(GONE)?;
        ensure!(sent == line.len(), GONE);
        Ok(())
    }

    fn receive<V: DeserializeOwned>(&mut self) -> Result<Result<V, String>> {
        const FOREIGN: &str = "the peer is not this version of tautline";
        let start = Instant::now();
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=end).collect();
                return serde_json::from_slice(&line).context(FOREIGN);
            }
            ensure!(self.unread.len() < MAX_LINE, FOREIGN);
            let left = self.timeout.saturating_sub(start.elapsed());
            ensure!(!left.is_zero(), silence(self.timeout));
            set_socket_timeout(&self.socket, Timeout::Recv, Some(left))?;
            let mut chunk = [0; 4096];
            match recv(&self.socket, &mut chunk, RecvFlags::empty()) {
                Ok((0, _)) => bail!(GONE),
                Ok((len, _)) => self.unread.extend(&chunk[..len]),
                Err(Errno::INTR | Errno::AGAIN) => {}
                Err(error) => return Err(error).context(GONE),
            }
        }
    }
}
