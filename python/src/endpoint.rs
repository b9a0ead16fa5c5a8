//! The class `Endpoint`, which reads each call's arguments.

#![expect(
    clippy::too_many_arguments,
    reason = "they are Python's keyword arguments"
)]

use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tautline::{Access, Atomic, Error, Inquiry, Label, Level, Piece, Stall, Target};

use crate::action::{Action, Transfer, Wanted};
use crate::errors::plain;
use crate::exceptions::{exception, invalid};
use crate::helper::on_helper;
use crate::memory::{Location, Memory};
use crate::options::{self, word};
use crate::pages;
use crate::region::{Bytes, Region};
use crate::report::{Report, Route};
use crate::request::{Request, perform, post};
use crate::sharing::Shared;
use crate::state::State;
use crate::values::{Address, Event, Message, Peer};
use crate::watcher::{SPIN, Watcher};

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// For a server that has just answered to do so again, which Ctrl-C cannot cut short.
const DIAL_ANSWER: Duration = Duration::from_secs(10);

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

#[pyclass(module = "tautline", frozen, weakref)]
pub struct Endpoint {
    shared: Arc<Shared>,
    address: tautline::Address,
    /// The handle by which it knows itself.
    itself: tautline::Peer,
    report: tautline::select::Report,
    sleeps_at_once: bool,
}

impl Endpoint {
    fn call<R>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> tautline::Result<R>,
    ) -> PyResult<R> {
        self.shared.raise(self.shared.visit(py, work))
    }

    fn wait<R: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        attempt: impl FnMut(&mut State, Duration) -> tautline::Result<R> + Send,
    ) -> PyResult<R> {
        let limit = self.shared.limit(timeout)?;
        self.shared.raise(self.shared.wait(py, limit, attempt)?)
    }

    #[inline]
    fn handle(&self, peer: &Peer) -> PyResult<tautline::Peer> {
        self.shared.owner.unwrap(peer)
    }

    #[inline]
    fn wanted(&self, tag: Option<u64>, source: Option<&Peer>, ignore: u64) -> PyResult<Wanted> {
        Ok(Wanted {
            tag: tag.unwrap_or(0),
            ignore: tag.map_or(u64::MAX, |_| ignore),
            source: source.map(|peer| self.handle(peer)).transpose()?,
        })
    }

    fn transfer(
        &self,
        is_get: bool,
        (peer, key, offset): (&Peer, u64, u64),
        buffer: Any<'_, '_>,
        (pages, page_size): (Option<Any<'_, '_>>, Option<u64>),
        notify: Option<u64>,
    ) -> PyResult<(Action, Memory)> {
        let mut memory = Memory::of(Some(buffer), is_get)?;
        let len = memory.len();
        let pieces = match pages {
            Some(pages) => Some(pages::pieces(pages, page_size)?),
            None if page_size.is_some() => return Err(invalid("page_size needs pages")),
            // Only a get of pieces can notify.
            None => notify.filter(|_| is_get).map(|_| {
                vec![Piece {
                    len,
                    ..Piece::default()
                }]
            }),
        };
        if pieces.is_some() {
            memory.as_region(buffer.py())?;
        }
        let transfer = Transfer {
            at: Target::new(self.handle(peer)?, key).at(offset),
            pieces,
            notify: notify.map(Label::tag),
        };
        Ok((
            if is_get { Action::Get } else { Action::Put }(transfer),
            memory,
        ))
    }
}

#[inline]
fn label(tag: u64, data: Option<u64>, until: Option<&str>) -> PyResult<Label> {
    const LEVELS: [(&str, Level); 3] = [
        ("local", Level::Local),
        ("delivered", Level::Delivered),
        ("matched", Level::Matched),
    ];
    let level = until.map_or(Ok(Level::Local), |text| word("until", text, &LEVELS))?;
    let label = Label::tag(tag).until(level);
    Ok(data.map_or(label, |data| label.with_data(data)))
}

/// A negative number stands for its two's complement, so that `add` can subtract.
fn atomic(
    at: Target,
    name: &str,
    value: i128,
    expected: Option<i128>,
    size: u32,
) -> PyResult<Action> {
    if size != 4 && size != 8 {
        return Err(invalid(format!("size is {size}; use 4 or 8")));
    }
    let range = -(1 << (8 * size - 1))..1 << (8 * size);
    if !range.contains(&value) || !range.contains(&expected.unwrap_or(0)) {
        return Err(invalid(format!("the value does not fit in {size} bytes")));
    }
    let (new, old) = (value as u64, expected.unwrap_or(0) as u64);
    let operations = [
        ("load", Atomic::Load),
        ("swap", Atomic::Swap(new)),
        ("add", Atomic::Add(new)),
        ("and", Atomic::And(new)),
        ("or", Atomic::Or(new)),
        ("xor", Atomic::Xor(new)),
        ("min", Atomic::Min(new)),
        ("max", Atomic::Max(new)),
        ("compare_swap", Atomic::CompareSwap { expected: old, new }),
    ];
    let operation = word("the operation", name, &operations)?;
    if matches!(operation, Atomic::CompareSwap { .. }) != expected.is_some() {
        return Err(invalid(
            "give expected for compare_swap, and for nothing else",
        ));
    }
    Ok(match size {
        4 => Action::Atomic32(at, operation.map(|value| value as u32)),
        _ => Action::Atomic64(at, operation),
    })
}

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (*, timeout = None, **options))]
    fn new(
        py: Python<'_>,
        timeout: Option<f64>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let (config, timeout) = options::config(timeout, options)?;
        let mut endpoint = py.detach(|| config.open()).map_err(plain)?;
        let address = endpoint.address();
        Ok(Self {
            address,
            sleeps_at_once: config == config.clone().wait(tautline::Wait::Block),
            itself: endpoint.peer(&address).map_err(plain)?,
            report: endpoint.report().clone(),
            shared: Shared::new(endpoint, timeout),
        })
    }

    #[getter]
    fn address(&self) -> Address {
        Address(self.address)
    }

    #[getter]
    fn report(&self) -> Report {
        Report(self.report.clone())
    }

    fn peer(&self, address: Any<'_, '_>) -> PyResult<Peer> {
        let (py, Address(address)) = (address.py(), Address::new(address)?);
        let peer = self.call(py, |state| state.endpoint.peer(&address))?;
        Ok(self.shared.owner.wrap(peer))
    }

    fn address_of(&self, py: Python<'_>, peer: &Peer) -> PyResult<Option<Address>> {
        let peer = self.handle(peer)?;
        self.call(py, |state| Ok(state.endpoint.address_of(peer).map(Address)))
    }

    #[pyo3(signature = (peer, buffer = None))]
    fn route(&self, py: Python<'_>, peer: &Peer, buffer: Option<Any<'_, '_>>) -> PyResult<Route> {
        let (peer, memory) = (self.handle(peer)?, Memory::of(buffer, false)?);
        let route = self.call(py, |state| match memory.locate() {
            Location::Host(_) => state.endpoint.route(peer),
            Location::Gpu(bytes) => state.endpoint.device_route(peer, bytes),
        });
        route.map(Route::from)
    }

    #[pyo3(signature = (host_port, *, token = None))]
    fn listen(&self, py: Python<'_>, host_port: &str, token: Option<&str>) -> PyResult<String> {
        let listen = |state: &mut State| state.endpoint.listen(host_port.trim(), token);
        Ok(self
            .shared
            .raise(self.shared.visit_detached(py, listen))?
            .to_string())
    }

    /// The wait for the server to come up is made here, where it holds up no other thread.
    #[pyo3(signature = (host_port, *, token = None, timeout = None))]
    fn dial(
        &self,
        py: Python<'_>,
        host_port: String,
        token: Option<&str>,
        timeout: Option<f64>,
    ) -> PyResult<Peer> {
        let limit = match self.shared.limit(timeout)? {
            Duration::MAX if timeout.is_none() => DIAL_TIMEOUT,
            limit => limit,
        };
        let began = Instant::now();
        let places =
            on_helper(py, move || host_port.trim().to_socket_addrs())?.map_err(|error| {
                exception(
                    "DialFailed",
                    format!("the server's HOST:PORT does not resolve: {error}"),
                )
            })?;
        let inquiries = places.map(|at| Ok((at, Inquiry::new(at, token)?)));
        let mut inquiries: Vec<_> = self.shared.raise(inquiries.collect())?;
        let found = self.shared.wait(py, limit, |state, _| {
            state.endpoint.progress();
            for (at, inquiry) in &mut inquiries {
                if inquiry.poll()?.is_some() {
                    return Ok(*at);
                }
            }
            Err(Error::TimedOut(Stall::Waiting))
        })?;
        let at = self.shared.raise(match (found, inquiries.first()) {
            (Err(Error::TimedOut(_)), Some((_, inquiry))) => Err(inquiry.give_up()),
            (found, _) => found,
        })?;
        let left = limit.saturating_sub(began.elapsed()).min(DIAL_ANSWER);
        let dial = |state: &mut State| state.endpoint.within(left, |it| it.dial(at, token));
        let peer = self.shared.raise(self.shared.visit_detached(py, dial))?;
        Ok(self.shared.owner.wrap(peer))
    }

    #[pyo3(signature = (peer, tag, buffer = None, *, data = None, until = None, timeout = None))]
    fn send(
        &self,
        py: Python<'_>,
        peer: &Peer,
        tag: u64,
        buffer: Option<Any<'_, '_>>,
        data: Option<u64>,
        until: Option<&str>,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (to, label) = (self.handle(peer)?, label(tag, data, until)?);
        let memory = &mut Memory::none();
        memory.hold(buffer, false)?;
        if to == self.itself {
            // Nobody could post the receive while this call waits, so the endpoint takes a copy.
            let send =
                |state: &mut State| state.endpoint.send(to, label, &memory.read(usize::MAX)?);
            self.shared.raise(self.shared.visit_detached(py, send))?;
            return Ok(py.None());
        }
        // SAFETY: a send only reads.
        unsafe { perform(py, &self.shared, Action::Send(to, label), memory, timeout) }
    }

    #[pyo3(signature = (peer, tag, buffer = None, *, data = None, until = None))]
    fn post_send(
        &self,
        py: Python<'_>,
        peer: &Peer,
        tag: u64,
        buffer: Option<Any<'_, '_>>,
        data: Option<u64>,
        until: Option<&str>,
    ) -> PyResult<Request> {
        let action = Action::Send(self.handle(peer)?, label(tag, data, until)?);
        // SAFETY: a send only reads.
        unsafe { post(py, &self.shared, action, Memory::of(buffer, false)?) }
    }

    #[pyo3(signature = (tag, buffer = None, *, source = None, ignore = 0, timeout = None))]
    fn recv(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        buffer: Option<Any<'_, '_>>,
        source: Option<&Peer>,
        ignore: u64,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let action = Action::Receive(self.wanted(tag, source, ignore)?);
        let memory = &mut Memory::none();
        memory.hold(buffer, true)?;
        // SAFETY: the memory is taken for writing.
        unsafe { perform(py, &self.shared, action, memory, timeout) }
    }

    #[pyo3(signature = (tag, buffer = None, *, source = None, ignore = 0))]
    fn post_recv(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        buffer: Option<Any<'_, '_>>,
        source: Option<&Peer>,
        ignore: u64,
    ) -> PyResult<Request> {
        let action = Action::Receive(self.wanted(tag, source, ignore)?);
        // SAFETY: the memory is taken for writing.
        unsafe { post(py, &self.shared, action, Memory::of(buffer, true)?) }
    }

    #[pyo3(signature = (tag, *, source = None, ignore = 0, timeout = None))]
    fn probe(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        source: Option<&Peer>,
        ignore: u64,
        timeout: Option<f64>,
    ) -> PyResult<Message> {
        let wanted = self.wanted(tag, source, ignore)?;
        let message = self.wait(py, timeout, |state, turn| state.probe(wanted, turn))?;
        Ok(Message(message, self.shared.owner))
    }

    fn alloc(&self, py: Python<'_>, len: usize) -> PyResult<Region> {
        self.call(py, |state| state.endpoint.alloc(len).map(Region::from))
    }

    #[pyo3(signature = (buffer, access = "read_write"))]
    fn register(&self, buffer: Any<'_, '_>, access: &str) -> PyResult<u64> {
        const RIGHTS: [(&str, Access); 3] = [
            ("read", Access::Read),
            ("write", Access::Write),
            ("read_write", Access::ReadWrite),
        ];
        let access = word("access", access, &RIGHTS)?;
        let py = buffer.py();
        let region = Memory::of(Some(buffer), access != Access::Read)?
            .as_region(py)?
            .clone();
        // A window opens at once, so the kernels that fill it must have finished.
        while let Bytes::Gpu(bytes) = &region.bytes
            && !bytes.is_ready().map_err(plain)?
        {
            py.detach(|| std::thread::sleep(Duration::from_micros(100)));
            py.check_signals()?;
        }
        self.call(py, |state| {
            let key = u64::from(match &region.bytes {
                Bytes::Host(bytes) => state.endpoint.register(bytes, access),
                Bytes::Gpu(bytes) => state.endpoint.register_device(bytes, access),
            });
            state.windows.insert(key, region.clone());
            Ok(key)
        })
    }

    fn revoke(&self, py: Python<'_>, key: u64) -> PyResult<bool> {
        let region = self.call(py, |state| {
            state.endpoint.revoke(key.into());
            Ok(state.windows.remove(&key))
        })?;
        Ok(region.is_some())
    }

    #[pyo3(signature = (
        peer, key, buffer, *, offset = 0, pages = None, page_size = None, notify = None, timeout = None
    ))]
    fn put(
        &self,
        peer: &Peer,
        key: u64,
        buffer: Any<'_, '_>,
        offset: u64,
        pages: Option<Any<'_, '_>>,
        page_size: Option<u64>,
        notify: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (action, memory) = self.transfer(
            false,
            (peer, key, offset),
            buffer,
            (pages, page_size),
            notify,
        )?;
        // SAFETY: `transfer` has suited the memory to the action.
        unsafe { perform(buffer.py(), &self.shared, action, &mut { memory }, timeout) }
    }

    #[pyo3(signature = (
        peer, key, buffer, *, offset = 0, pages = None, page_size = None, notify = None
    ))]
    fn post_put(
        &self,
        peer: &Peer,
        key: u64,
        buffer: Any<'_, '_>,
        offset: u64,
        pages: Option<Any<'_, '_>>,
        page_size: Option<u64>,
        notify: Option<u64>,
    ) -> PyResult<Request> {
        let (action, memory) = self.transfer(
            false,
            (peer, key, offset),
            buffer,
            (pages, page_size),
            notify,
        )?;
        // SAFETY: `transfer` has suited the memory to the action.
        unsafe { post(buffer.py(), &self.shared, action, memory) }
    }

    #[pyo3(signature = (
        peer, key, buffer, *, offset = 0, pages = None, page_size = None, notify = None, timeout = None
    ))]
    fn get(
        &self,
        peer: &Peer,
        key: u64,
        buffer: Any<'_, '_>,
        offset: u64,
        pages: Option<Any<'_, '_>>,
        page_size: Option<u64>,
        notify: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let (action, memory) = self.transfer(
            true,
            (peer, key, offset),
            buffer,
            (pages, page_size),
            notify,
        )?;
        // SAFETY: `transfer` has suited the memory to the action.
        unsafe { perform(buffer.py(), &self.shared, action, &mut { memory }, timeout) }
    }

    #[pyo3(signature = (
        peer, key, buffer, *, offset = 0, pages = None, page_size = None, notify = None
    ))]
    fn post_get(
        &self,
        peer: &Peer,
        key: u64,
        buffer: Any<'_, '_>,
        offset: u64,
        pages: Option<Any<'_, '_>>,
        page_size: Option<u64>,
        notify: Option<u64>,
    ) -> PyResult<Request> {
        let (action, memory) = self.transfer(
            true,
            (peer, key, offset),
            buffer,
            (pages, page_size),
            notify,
        )?;
        // SAFETY: `transfer` has suited the memory to the action.
        unsafe { post(buffer.py(), &self.shared, action, memory) }
    }

    #[pyo3(signature = (
        peer, key, operation, value = 0, *, offset = 0, expected = None, size = 8, timeout = None
    ))]
    fn atomic(
        &self,
        py: Python<'_>,
        peer: &Peer,
        key: u64,
        operation: &str,
        value: i128,
        offset: u64,
        expected: Option<i128>,
        size: u32,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let at = Target::new(self.handle(peer)?, key).at(offset);
        let action = atomic(at, operation, value, expected, size)?;
        // SAFETY: an atomic has no memory.
        unsafe { perform(py, &self.shared, action, &mut Memory::none(), timeout) }
    }

    #[pyo3(signature = (
        peer, key, operation, value = 0, *, offset = 0, expected = None, size = 8
    ))]
    fn post_atomic(
        &self,
        py: Python<'_>,
        peer: &Peer,
        key: u64,
        operation: &str,
        value: i128,
        offset: u64,
        expected: Option<i128>,
        size: u32,
    ) -> PyResult<Request> {
        let at = Target::new(self.handle(peer)?, key).at(offset);
        let action = atomic(at, operation, value, expected, size)?;
        // SAFETY: an atomic has no memory.
        unsafe { post(py, &self.shared, action, Memory::none()) }
    }

    #[pyo3(signature = (peer = None, *, timeout = None))]
    fn flush(&self, py: Python<'_>, peer: Option<&Peer>, timeout: Option<f64>) -> PyResult<()> {
        let peer = peer.map(|peer| self.handle(peer)).transpose()?;
        self.wait(py, timeout, |state, turn| state.flush(peer, turn))
    }

    #[pyo3(signature = (peer, *, timeout = None))]
    fn disconnect(&self, py: Python<'_>, peer: &Peer, timeout: Option<f64>) -> PyResult<()> {
        let flushed = self.flush(py, Some(peer), timeout);
        self.abort(py, peer).and(flushed)
    }

    fn abort(&self, py: Python<'_>, peer: &Peer) -> PyResult<()> {
        let peer = self.handle(peer)?;
        self.call(py, |state| {
            state.endpoint.abort(peer);
            Ok(())
        })
    }

    #[pyo3(signature = (*, timeout = None))]
    fn next_event(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Event> {
        self.wait(py, timeout, |state, turn| {
            let event = Event::of(state.next_event(turn)?, self.shared.owner);
            event.ok_or(Error::TimedOut(Stall::Waiting))
        })
    }

    fn progress(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |state| Ok(state.endpoint.progress()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.close(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Any<'_, '_>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("<tautline.Endpoint {:016x}>", self.address.identity().id)
    }

    fn _watcher(&self, py: Python<'_>) -> PyResult<Watcher> {
        Watcher::new(
            py,
            &self.shared,
            if self.sleeps_at_once {
                Duration::ZERO
            } else {
                SPIN
            },
        )
    }
}
