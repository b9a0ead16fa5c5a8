//! What `Debug` shows of an endpoint. Its insides hold tokens, keys and other people's messages.

use std::fmt;

use crate::select::Choice;
use crate::{Endpoint, Transport};

impl<T: Transport> fmt::Debug for Endpoint<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("address", &self.address())
            .field("local", &self.report().local().map(Choice::to_string))
            .field("remote", &self.report().remote().map(Choice::to_string))
            .field("counters", &self.counters())
            .finish_non_exhaustive()
    }
}
