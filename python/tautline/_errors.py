"""The exceptions. Each one's text gives the cause and the remedy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._tautline import Message, Peer, Report


class Error(Exception):
    """The base of all the others. Unless it says otherwise, the endpoint goes on working."""

    __module__ = "tautline"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "tautline"

    def __reduce__(self) -> tuple[object, ...]:
        # Worker pools pickle exceptions, and a peer means nothing in another process.
        return type(self), self.args


class Invalid(Error, ValueError):
    """An argument, a setting or an environment variable cannot be used."""


class BadBuffer(Invalid, BufferError):
    """A buffer is read-only, not contiguous, or on a device that is not supported."""


class ResourceError(Error, OSError):
    """A resource or a limit of this process is in the way."""


class NoProvider(Error):
    """No provider meets the request."""

    report: "Report"


class NoRoute(Error, ConnectionError):
    """This endpoint and the other have no provider in common."""


class DialFailed(Error, ConnectionError):
    """A server could not be reached, or turned this endpoint away."""


class PeerGone(Error, ConnectionError):
    """The peer is gone. Its messages that had arrived can still be received."""

    peer: "Peer"


class TimedOut(Error, TimeoutError):
    """The deadline passed. A receive that times out loses nothing."""


class Truncated(Error):
    """The buffer holds the start of the message, and the rest is discarded."""

    message: "Message"  # Unless it is a topic's.


class Denied(Error):
    """The target turned down a put, a get or an atomic, which touched nothing."""


class Cancelled(Error):
    """The operation was cancelled before it had any effect."""


class Withdrawn(Error):
    """The sender gave up on the message before it was whole."""


class Deadlock(Error):
    """This endpoint and a peer each wait to send to the other, and neither has room."""


class Undelivered(Error):
    """The endpoint closed with messages that their peers did not receive."""


class Ended(Error):
    """A subscription has no more messages: its publisher has gone, or has evicted it."""


class TopicClosed(Ended):
    """The publisher has closed the topic, and every message has been received."""


class JobFailed(Error):
    """The launcher, the network or another rank failed."""
