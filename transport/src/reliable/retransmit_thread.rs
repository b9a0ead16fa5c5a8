//! The thread that keeps a link going while the application is away from its endpoint.
//!
//! It does what the kernel does for a TCP socket: it repeats lost packets, acknowledges, and keeps
//! what arrives. It never runs the engine, and stays off the link while the application polls.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::shared::Shared;
use crate::datagram::Datagram;

/// How often it looks whether the application has polled.
const TIMEOUT: Duration = Duration::from_millis(20);
/// Its pause while packets are moving. The pause doubles when none do.
const BRISK: Duration = Duration::from_micros(100);

pub(super) fn spawn<D: Datagram>(shared: Arc<Shared<D>>) -> io::Result<JoinHandle<()>> {
    crate::os::spawn_with_signals_blocked("tautline-retx", move || {
        let mut pause = TIMEOUT;
        loop {
            thread::park_timeout(pause);
            if shared.is_closing.load(Relaxed) {
                return;
            }
            pause = if shared.is_attended.swap(false, Relaxed) {
                TIMEOUT
            } else if shared.poll_for_application() {
                BRISK
            } else {
                (2 * pause).min(TIMEOUT)
            };
        }
    })
}
