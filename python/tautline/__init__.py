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
    Error,
    Invalid,
    JobFailed,
    NoProvider,
    NoRoute,
    PeerGone,
    ResourceError,
    TimedOut,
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
    Region,
    Report,
    Request,
    Route,
    __version__,
    select,
)

if TYPE_CHECKING:
    from ._asyncio import AsyncEndpoint
else:

    def __getattr__(name: str) -> object:
        # Importing asyncio takes far longer than importing all the rest.
        if name != "AsyncEndpoint":
            raise AttributeError(f"module 'tautline' has no attribute {name!r}")
        from ._asyncio import AsyncEndpoint

        return AsyncEndpoint


__all__ = [
    "Address",
    "AsyncEndpoint",
    "BadBuffer",
    "Cancelled",
    "Candidate",
    "Choice",
    "Deadlock",
    "Denied",
    "DialFailed",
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
    "Region",
    "Report",
    "Request",
    "ResourceError",
    "Route",
    "TimedOut",
    "Truncated",
    "Undelivered",
    "Withdrawn",
    "__version__",
    "select",
]
