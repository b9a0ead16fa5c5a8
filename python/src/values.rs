//! The small values that a program passes around: addresses, peers, messages and events.

use std::sync::atomic::{AtomicU64, Ordering};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyType};

use crate::exceptions::invalid;

/// Names an endpoint, so that its peers are not taken for another's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner(u64);

impl Owner {
    pub const NONE: Self = Self(0);

    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub fn wrap(self, peer: tautline::Peer) -> Peer {
        Peer(peer, self)
    }

    #[inline]
    pub fn unwrap(self, peer: &Peer) -> PyResult<tautline::Peer> {
        if peer.1 != self {
            return Err(invalid(
                "this peer belongs to another endpoint; get one from this endpoint's peer()",
            ));
        }
        Ok(peer.0)
    }
}

#[pyclass(module = "tautline", frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub struct Peer(tautline::Peer, Owner);

#[pymethods]
impl Peer {
    fn __repr__(&self) -> String {
        format!("<tautline.Peer {}>", self.0.index())
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "a peer means nothing to another endpoint; pass on its address instead",
        ))
    }
}

#[pyclass(module = "tautline", frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub struct Address(pub tautline::Address);

#[pymethods]
impl Address {
    #[new]
    pub fn new(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        let parsed = if let Ok(address) = value.cast::<Self>() {
            Ok(address.get().0)
        } else if let Ok(text) = value.cast::<PyString>() {
            text.to_str()?.parse()
        } else if let Ok(view) = pyo3::buffer::PyBuffer::<u8>::get(value) {
            tautline::Address::from_bytes(&view.to_vec(value.py())?)
        } else {
            return Err(PyTypeError::new_err(format!(
                "expected an endpoint's .address, or that as text or bytes, and got {}",
                value.get_type().name()?
            )));
        };
        parsed.map(Self).map_err(invalid)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    /// Without the secret, since reprs end up in logs.
    fn __repr__(&self) -> String {
        format!("<tautline.Address of {:016x}>", self.0.identity().id)
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.to_bytes())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Bound<'py, PyBytes>,)) {
        (py.get_type::<Self>(), (self.__bytes__(py),))
    }
}

#[pyclass(module = "tautline", frozen)]
pub struct Message(pub tautline::Message, pub Owner);

#[pymethods]
impl Message {
    #[getter]
    fn peer(&self) -> Peer {
        self.1.wrap(self.0.peer)
    }

    #[getter]
    fn tag(&self) -> u64 {
        self.0.tag
    }

    #[getter]
    fn len(&self) -> usize {
        self.0.len
    }

    #[getter]
    fn data(&self) -> Option<u64> {
        self.0.data
    }

    fn __repr__(&self) -> String {
        let tautline::Message { peer, tag, len, .. } = self.0;
        let peer = peer.index();
        format!("<tautline.Message of {len} bytes with tag {tag} from peer {peer}>")
    }
}

#[pyclass(module = "tautline", frozen)]
pub struct Event {
    #[pyo3(get)]
    kind: &'static str,
    peer: tautline::Peer,
    owner: Owner,
    text: String,
}

impl Event {
    /// `None` for an event that is not about a peer.
    pub fn of(event: tautline::Event, owner: Owner) -> Option<Self> {
        use tautline::Event::{Arrived, Blocked, Gone, Rerouted};
        let (kind, peer, text) = match event {
            Arrived(peer) => ("arrived", peer, format!("peer {} arrived", peer.index())),
            Gone(gone) => ("gone", gone.peer, gone.to_string()),
            Blocked(backlog) => ("blocked", backlog.peer, backlog.to_string()),
            Rerouted(to) => ("rerouted", to.peer, to.to_string()),
            _ => return None,
        };
        Some(Self {
            kind,
            peer,
            owner,
            text,
        })
    }
}

#[pymethods]
impl Event {
    #[getter]
    fn peer(&self) -> Peer {
        self.owner.wrap(self.peer)
    }

    fn __str__(&self) -> &str {
        &self.text
    }

    fn __repr__(&self) -> String {
        format!("<tautline.Event: {}>", self.text)
    }
}
