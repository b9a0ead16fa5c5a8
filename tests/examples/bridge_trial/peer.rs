//! The other processes of a trial.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tautline::{Access, Address, Peer};

use crate::{Endpoint, Result, Trial};

pub const GREETING: u64 = 1;
pub const DATA: u64 = 2;
pub const LONG: usize = 3 << 20;
pub const SHORT: usize = 512;
pub const PAUSE: Duration = Duration::from_millis(200);
/// How many messages the `quit` role sends.
pub const LAST_MESSAGES: usize = 300;

/// The bytes of a role's message with this number. The sizes cover every protocol.
pub fn message(number: usize) -> Vec<u8> {
    let sizes = [8, 40_000, 300, LONG];
    vec![number as u8; sizes[number % sizes.len()]]
}

/// The same, short enough that its send needs no receive.
pub fn last_message(number: usize) -> Vec<u8> {
    vec![number as u8; number * 5]
}

/// Sleeps or polls for longer than the bridge keeps an unused address.
pub fn pass_time(here: &mut Endpoint, sleeps: bool) {
    let end = std::time::Instant::now() + Duration::from_secs(3);
    while std::time::Instant::now() < end {
        if !sleeps {
            here.progress();
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A process that is killed on drop.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Trial {
    /// Starts a peer that has made no contact.
    pub fn start_stranger(&self) -> Result<(Process, Address)> {
        let mut command = Command::new("env");
        command.args(&self.launcher).arg(std::env::current_exe()?);
        let command = command.args([self.spec.name, "stranger"]);
        let mut process = Process(command.stdout(Stdio::piped()).spawn()?);
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().ok_or("no pipe")?).read_line(&mut line)?;
        Ok((process, line.trim().parse()?))
    }

    /// Prints its address, and answers one message.
    pub fn stranger(&self) -> Result {
        let mut here = self.open()?;
        println!("{}", here.address());
        let peer = here.recv(DATA, &mut [])?.peer;
        Ok(here.send(peer, DATA, &[])?)
    }

    /// Starts a peer in a role, and waits for its greeting, which holds the key of its window.
    pub fn start(&self, here: &mut Endpoint, role: &str) -> Result<(Process, Peer, u64)> {
        let mut command = Command::new("env");
        command.args(&self.launcher).arg(std::env::current_exe()?);
        let command = command.args([self.spec.name, role, &here.address().to_string()]);
        let process = Process(command.spawn()?);
        let mut key = [0; 8];
        let greeting = loop {
            match here.recv(GREETING, &mut key) {
                // A receive from any source is told once that the last peer has gone.
                Err(tautline::Error::PeerGone(_)) => {}
                result => break result?,
            }
        };
        Ok((process, greeting.peer, u64::from_le_bytes(key)))
    }

    pub fn serve(&self, role: &str, parent: Address) -> Result {
        let mut here = self.open()?;
        let mut peer = here.peer(&parent)?;
        let window = here.alloc(LONG)?;
        window.write(0, &message(3));
        let key = here.register(&window, Access::Read);
        here.send(peer, GREETING, &u64::from(key).to_le_bytes())?;
        let mut buffer = vec![0; LONG];
        match role {
            "echo" => loop {
                let got = here.recv(DATA, &mut buffer)?;
                if got.len == 0 {
                    here.revoke(key);
                }
                here.send(peer, DATA, &buffer[..got.len])?;
            },
            "lend" => loop {
                let page = here.alloc(SHORT)?;
                let key = here.register(&page, Access::Read);
                here.send(peer, DATA, &u64::from(key).to_le_bytes())?;
                here.recv(DATA, &mut [])?;
                // Time for the gets that came first to be taken in.
                let _ = here.within(PAUSE / 2, |here| here.recv(GREETING, &mut []));
                here.revoke(key);
                drop(page);
                here.recv(DATA, &mut [])?;
            },
            "quit" => {
                for number in 0..LAST_MESSAGES {
                    here.send(peer, DATA, &last_message(number))?;
                }
                here.flush(peer)?;
                // SAFETY: it only ends the process, and skips libfabric's exit handlers.
                unsafe { libc::_exit(0) }
            }
            // One side leaves and then computes, while the other polls.
            "return" => [true, false].into_iter().try_for_each(|sleeps| {
                let len = here.recv(DATA, &mut buffer)?.len;
                here.send(peer, DATA, &buffer[..len])?;
                here.disconnect(peer)?;
                pass_time(&mut here, sleeps);
                peer = here.peer(&parent)?;
                here.send(peer, GREETING, &[])?;
                if !sleeps {
                    let len = here.recv(DATA, &mut buffer)?.len;
                    here.send(peer, DATA, &buffer[..len])?;
                }
                Ok(())
            }),
            "flit" => (0..20u8).try_for_each(|number| {
                here.recv(DATA, &mut [])?;
                here.disconnect(peer)?;
                peer = here.peer(&parent)?;
                Ok(here.send(peer, GREETING, &[number])?)
            }),
            _ => Err("no such role".into()),
        }
    }
}
