//! How messages are labelled, picked out and described.

use tautline_transport::PeerId;

/// Another endpoint, as one endpoint knows it. It means nothing to any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer {
    pub(crate) number: u32,
    pub(crate) generation: u32,
}

impl Peer {
    pub(crate) const ANY: Peer = Peer {
        number: u32::MAX,
        generation: 0,
    };

    #[inline(always)]
    pub(crate) fn id(self) -> PeerId {
        PeerId(self.number)
    }

    /// A small number for indexing a table. One that has long been gone may be given out again.
    #[inline]
    pub fn index(self) -> usize {
        self.number as usize
    }
}

/// Messages of one class never match receives of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Class(u8);

impl Class {
    pub const UNTAGGED: Class = Class(0);
    pub const TAGGED: Class = Class(1);
    pub const NOTICE: Class = Class(2);
    /// As many as the wire can name.
    pub const COUNT: usize = CLASS as usize + 1;
    /// Those that a receive can have.
    pub const ALL: [Class; 3] = [Self::UNTAGGED, Self::TAGGED, Self::NOTICE];

    #[inline(always)]
    pub fn index(self) -> usize {
        usize::from(self.0 & CLASS)
    }
}

/// The bits of a label's marks, which go on the wire as they are.
const CLASS: u8 = 0x03;
pub(crate) const HAS_DATA: u8 = 0x04;

/// When a send counts as complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Level {
    /// Its buffer may be used again.
    #[default]
    Local,
    /// The peer's endpoint has the message, so this process may exit.
    Delivered,
    /// A receive of the peer has taken the message.
    Matched,
}

/// What a send puts on its message. A plain `u64` converts to a tag.
///
/// ```
/// use tautline::{Label, Level};
///
/// let label = Label::tag(7).with_data(42).until(Level::Delivered);
/// assert_eq!(Label::from(7), Label::tag(7));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Label {
    pub(crate) tag: u64,
    pub(crate) data: u64,
    pub(crate) marks: u8,
    pub(crate) level: Level,
}

impl Label {
    /// A message with no tag, which only [`Filter::UNTAGGED`] matches.
    pub const UNTAGGED: Label = Label::new(Class::UNTAGGED, 0);

    #[inline(always)]
    pub(crate) const fn new(class: Class, tag: u64) -> Self {
        Self {
            tag,
            data: 0,
            marks: class.0,
            level: Level::Local,
        }
    }

    /// A tagged message.
    #[inline(always)]
    pub const fn tag(tag: u64) -> Self {
        Self::new(Class::TAGGED, tag)
    }

    /// A tag from a separate space, which only [`Filter::notice`] matches. It keeps notifications
    /// and a library's own traffic away from a program's wildcard receives.
    #[inline(always)]
    pub const fn notice(tag: u64) -> Self {
        Self::new(Class::NOTICE, tag)
    }

    /// Adds 64 bits of immediate data, which the receiver finds in [`Message::data`].
    #[inline(always)]
    pub const fn with_data(mut self, data: u64) -> Self {
        (self.data, self.marks) = (data, self.marks | HAS_DATA);
        self
    }

    /// Sets when the send completes.
    #[inline(always)]
    pub const fn until(mut self, level: Level) -> Self {
        self.level = level;
        self
    }

    /// A copy for a call out of line. Passing the original would make the fast path store it too.
    #[inline(always)]
    pub(crate) fn behind_barrier(self) -> Self {
        Self {
            tag: std::hint::black_box(self.tag),
            ..self
        }
    }

    #[inline(always)]
    pub(crate) fn class(self) -> Class {
        Class(self.marks & CLASS)
    }

    #[inline(always)]
    pub(crate) fn has_data(self) -> bool {
        self.marks & HAS_DATA != 0
    }

    #[inline(always)]
    pub(crate) fn describe(self, peer: Peer, len: usize) -> Message {
        Message {
            peer,
            tag: self.tag,
            len,
            data: self.has_data().then_some(self.data),
        }
    }
}

impl From<u64> for Label {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// Which messages a receive takes. A plain `u64` converts to that tag from any source.
///
/// ```
/// use tautline::{Config, Filter};
///
/// let mut endpoint = Config::new().providers("shm").open()?;
/// let own = endpoint.peer(&endpoint.address())?;
/// endpoint.send(own, 0x0107, b"")?;
///
/// let family = Filter::tag(0x0100).ignoring(0xff).from_peer(own);
/// assert_eq!(endpoint.recv(family, &mut [])?.tag, 0x0107);
/// # Ok::<(), tautline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Filter {
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) source: Peer,
    pub(crate) class: Class,
}

impl Filter {
    /// Untagged messages.
    pub const UNTAGGED: Filter = Filter::new(Class::UNTAGGED, 0);
    /// Tagged messages with any tag.
    pub const ANY_TAG: Filter = Filter::tag(0).ignoring(u64::MAX);

    #[inline(always)]
    const fn new(class: Class, tag: u64) -> Self {
        Self {
            tag,
            ignore: 0,
            source: Peer::ANY,
            class,
        }
    }

    /// As [`Label::behind_barrier`].
    #[inline(always)]
    pub(crate) fn behind_barrier(self) -> Self {
        Self {
            tag: std::hint::black_box(self.tag),
            ..self
        }
    }

    /// Messages with this tag.
    #[inline(always)]
    pub const fn tag(tag: u64) -> Self {
        Self::new(Class::TAGGED, tag)
    }

    /// Messages labelled with [`Label::notice`] and this tag.
    #[inline(always)]
    pub const fn notice(tag: u64) -> Self {
        Self::new(Class::NOTICE, tag)
    }

    /// Leaves the bits that are set in `mask` out of the comparison.
    #[inline(always)]
    pub const fn ignoring(mut self, mask: u64) -> Self {
        self.ignore = mask;
        self
    }

    /// Takes only one peer's messages. The receive fails if that peer goes.
    #[inline(always)]
    pub const fn from_peer(mut self, peer: Peer) -> Self {
        self.source = peer;
        self
    }
}

impl From<u64> for Filter {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// A message, without its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Message {
    /// The other side: the source of a received message, the destination of a sent one.
    pub peer: Peer,
    /// Its tag, or 0 if it has none.
    pub tag: u64,
    /// Its whole length in bytes.
    pub len: usize,
    /// Its immediate data.
    pub data: Option<u64>,
}
