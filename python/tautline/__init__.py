"""Low-latency tagged messaging and remote memory access.

>>> with Endpoint() as here, Endpoint() as there:
...     here.send(here.peer(there.address), 7, b"hello")
...     there.recv(7, bytearray(64)).len
5

Each call is described in `_tautline.pyi`, beside this file.
"""

from typing import TYPE_CHECKING

from ._errors import (
    BadBuffer,
    Cancelled,
    Deadlock,
    Denied,
    DialFailed,
    Ended,
    Error,
    Invalid,
    JobFailed,
    NoProvider,
    NoRoute,
    PeerGone,
    ResourceError,
    TimedOut,
    TopicClosed,
    Truncated,
    Undelivered,
    Withdrawn,
)
from ._tautline import (
    Address,
    Candidate,
    Choice,
    Endpoint,
    Event,
    Job,
    Message,
    Peer,
    Publisher,
    Region,
    Report,
    Request,
    Route,
    Sample,
    Subscriber,
    __version__,
    select,
)

if TYPE_CHECKING:
    from ._asyncio import AsyncEndpoint, AsyncPublisher, AsyncSubscriber
else:

    def __getattr__(name: str) -> object:
        # Importing asyncio takes far longer than importing all the rest.
        if name not in __all__:
            raise AttributeError(f"module 'tautline' has no attribute {name!r}")
        from . import _asyncio

        return getattr(_asyncio, name)


__all__ = [
    "Address",
    "AsyncEndpoint",
    "AsyncPublisher",
    "AsyncSubscriber",
    "BadBuffer",
    "Cancelled",
    "Candidate",
    "Choice",
    "Deadlock",
    "Denied",
    "DialFailed",
    "Ended",
    "Endpoint",
    "Error",
    "Event",
    "Invalid",
    "Job",
    "JobFailed",
    "Message",
    "NoProvider",
    "NoRoute",
    "Peer",
    "PeerGone",
    "Publisher",
    "Region",
    "Report",
    "Request",
    "ResourceError",
    "Route",
    "Sample",
    "Subscriber",
    "TimedOut",
    "TopicClosed",
    "Truncated",
    "Undelivered",
    "Withdrawn",
    "__version__",
    "select",
]
