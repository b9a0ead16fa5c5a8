//! The ways to get a channel to a peer.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use tracing::level_filters::LevelFilter;

use super::channel::Channel;

/// Marks a process whose standard input is a socket to the command that started it.
const OWN_PEER: &str = "TAUTLINE_OWN_PEER";
const RETRY: Duration = Duration::from_millis(20);
/// How long a stray connection can keep the real peer waiting.
const GREETING_TIME: Duration = Duration::from_secs(2);
/// How long a peer gets to close its endpoint.
const EXIT_TIME: Duration = Duration::from_secs(1);

/// A copy of this command, which ends no later than this value or this process does.
pub struct OwnPeer(Child);

impl OwnPeer {
    pub fn start() -> io::Result<(Channel, Self)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env(OWN_PEER, "1");
        if LevelFilter::current() == LevelFilter::WARN {
            // Its warnings would repeat ours.
            command.env("TAUTLINE_LOG", "error");
        }
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        Ok((Channel::new(ours), Self(command.spawn()?)))
    }
}

impl Drop for OwnPeer {
    fn drop(&mut self) {
        let start = Instant::now();
        while matches!(self.0.try_wait(), Ok(None)) && start.elapsed() < EXIT_TIME {
            thread::sleep(Duration::from_millis(1));
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The channel to the command that started this process as its peer, if one did.
pub fn parent() -> Result<Option<Channel>> {
    if env::var_os(OWN_PEER).is_none_or(|value| value.is_empty()) {
        return Ok(None);
    }
    // If the parent has died already, the channel says so.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    Ok(Some(Channel::new(socket)))
}

pub fn parse_place(text: &str) -> Result<String, &'static str> {
    match text.trim().rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.trim().into())
        }
        _ => Err("expected HOST:PORT, such as 10.0.0.1:7000 or [::1]:7000"),
    }
}

/// Waits for the first caller that runs the same command.
pub fn listen(place: &str, greeting: &str, limit: Duration) -> Result<(Channel, IpAddr)> {
    let listener = TcpListener::bind(place).with_context(|| {
        format!("cannot listen at {place}; it takes an address of this host and a free port")
    })?;
    listener.set_nonblocking(true)?;
    let (place, start) = (listener.local_addr()?, Instant::now());
    let _ = io::Write::write_all(
        &mut io::stderr(),
        format!("waiting for a peer at {place}\n").as_bytes(),
    );
    while start.elapsed() < limit {
        match listener.accept() {
            Ok((stream, caller)) => match greet(stream, greeting, GREETING_TIME) {
                Ok(met) => return Ok(met),
                Err(error) => tracing::warn!("turned away {caller}: {error:#}"),
            },
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(RETRY),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => return Err(error).context("cannot accept a peer"),
        }
    }
    bail!("no peer came to {place} in {limit:?}; start it with --connect, or raise --timeout")
}

/// Dials until the peer listens, so that the two may start in either order.
pub fn connect(place: &str, greeting: &str, limit: Duration) -> Result<(Channel, IpAddr)> {
    let addresses = place.to_socket_addrs();
    let addresses = Vec::from_iter(addresses.with_context(|| format!("cannot resolve {place}"))?);
    let (start, mut failure) = (Instant::now(), io::Error::from(ErrorKind::TimedOut));
    for address in addresses.iter().cycle() {
        let left = limit.saturating_sub(start.elapsed());
        if left.is_zero() {
            break;
        }
        match TcpStream::connect_timeout(address, (left / addresses.len() as u32).max(RETRY)) {
            Ok(stream) => {
                return greet(stream, greeting, limit)
                    .with_context(|| format!("cannot pair with {place}"));
            }
            Err(error) => failure = error,
        }
        thread::sleep(RETRY);
    }
    bail!(
        "found no peer at {place} in {limit:?} ({failure}); \
         start it there with --listen, or raise --timeout"
    )
}

fn greet(stream: TcpStream, greeting: &str, time: Duration) -> Result<(Channel, IpAddr)> {
    stream.set_nodelay(true)?;
    let local = stream.local_addr()?.ip().to_canonical();
    let mut channel = Channel::new(stream);
    channel.set_timeout(time)?;
    let theirs = channel.swap(&greeting.to_owned())?;
    ensure!(
        theirs == greeting,
        "the peer runs {theirs:?}, and this side {greeting:?}; run the same on both"
    );
    Ok((channel, local))
}
