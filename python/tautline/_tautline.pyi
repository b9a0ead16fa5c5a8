from types import GenericAlias
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, final

from ._types import (
    Access,
    Atomic,
    Buffer,
    Cell,
    Filter,
    Label,
    Selection,
    Settings,
    SupportsBuffer,
    Transfer,
)

__all__ = [
    "Address",
    "Candidate",
    "Choice",
    "Endpoint",
    "Event",
    "Job",
    "Message",
    "Peer",
    "Publisher",
    "Region",
    "Report",
    "Request",
    "Route",
    "Sample",
    "Subscriber",
    "_Watcher",
    "__version__",
    "select",
]
__version__: str

_Result_co = TypeVar("_Result_co", covariant=True)

@final
class Endpoint:
    """A place on the network. Threads may share it.

    Waiting releases the GIL and runs signal handlers. A `timeout` is in seconds. `None` means the
    endpoint's own, which is for ever unless one is given here.
    """

    def __new__(cls, *, timeout: float | None = None, **options: Unpack[Settings]) -> Self: ...
    @property
    def address(self) -> Address:
        """What others need to reach this endpoint."""
    @property
    def report(self) -> Report:
        """What selection chose, and why."""
    def peer(self, address: Address | str | SupportsBuffer) -> Peer:
        """The handle for the endpoint at an address. It connects on first use."""
    def address_of(self, peer: Peer) -> Address | None:
        """A peer's address, unless the handle is stale."""
    def route(self, peer: Peer, buffer: Buffer | None = None) -> Route:
        """What carries the traffic to a peer, and with a buffer on a GPU how that travels."""
    def listen(self, host_port: str, *, token: str | None = None) -> str:
        """Lets clients dial this endpoint, and returns the HOST:PORT that was bound."""
    def dial(
        self, host_port: str, *, token: str | None = None, timeout: float | None = None
    ) -> Peer:
        """Connects to an endpoint that listens. With no timeout it keeps trying for 30 seconds."""
    def send(
        self,
        peer: Peer,
        tag: int,
        buffer: Buffer | None = None,
        *,
        timeout: float | None = None,
        **label: Unpack[Label],
    ) -> None:
        """Sends a message, and returns when the buffer may be used again."""
    def recv(
        self,
        tag: int | None,
        buffer: Buffer | None = None,
        *,
        timeout: float | None = None,
        **filter: Unpack[Filter],
    ) -> Message:
        """Receives the oldest message that matches. A tag of `None` matches any."""
    def probe(
        self, tag: int | None, *, timeout: float | None = None, **filter: Unpack[Filter]
    ) -> Message:
        """Waits for a message and describes it, without receiving it."""
    def alloc(self, len: int) -> Region:
        """Zeroed memory that peers on this host reach by themselves."""
    def register(self, buffer: Buffer, access: Access = "read_write") -> int:
        """Opens a window onto the buffer, for every peer that is given the key that this returns."""
    def revoke(self, key: int) -> bool:
        """Closes a window and lets go of its buffer. False if no window has the key."""
    def put(
        self,
        peer: Peer,
        key: int,
        buffer: Buffer,
        *,
        timeout: float | None = None,
        **transfer: Unpack[Transfer],
    ) -> None:
        """Writes to a peer's window, and returns when the peer can see the bytes."""
    def get(
        self,
        peer: Peer,
        key: int,
        buffer: Buffer,
        *,
        timeout: float | None = None,
        **transfer: Unpack[Transfer],
    ) -> None:
        """Fills the buffer, or its pages, from a peer's window."""
    def atomic(
        self,
        peer: Peer,
        key: int,
        operation: Atomic,
        value: int = 0,
        *,
        timeout: float | None = None,
        **cell: Unpack[Cell],
    ) -> int:
        """Changes an unsigned number in a peer's window, and returns what it was before."""
    def post_send(
        self, peer: Peer, tag: int, buffer: Buffer | None = None, **label: Unpack[Label]
    ) -> Request[None]:
        """Starts a `send`."""
    def post_recv(
        self, tag: int | None, buffer: Buffer | None = None, **filter: Unpack[Filter]
    ) -> Request[Message]:
        """Starts a `recv`."""
    def post_put(
        self, peer: Peer, key: int, buffer: Buffer, **transfer: Unpack[Transfer]
    ) -> Request[None]:
        """Starts a `put`."""
    def post_get(
        self, peer: Peer, key: int, buffer: Buffer, **transfer: Unpack[Transfer]
    ) -> Request[None]:
        """Starts a `get`."""
    def post_atomic(
        self, peer: Peer, key: int, operation: Atomic, value: int = 0, **cell: Unpack[Cell]
    ) -> Request[int]:
        """Starts an `atomic`."""
    def flush(self, peer: Peer | None = None, *, timeout: float | None = None) -> None:
        """Waits until a peer, or every peer, has all that was sent to it.

        It raises the failure of any request that was dropped before it had ended.
        """
    def disconnect(self, peer: Peer, *, timeout: float | None = None) -> None:
        """Flushes a peer, and ends the connection even if that fails."""
    def abort(self, peer: Peer) -> None:
        """Ends a connection at once. What is under way with the peer fails."""
    def next_event(self, *, timeout: float | None = None) -> Event:
        """Waits for news of a peer."""
    def progress(self) -> bool:
        """Moves whatever can move, and says whether anything did. Manual progress needs it."""
    def close(self) -> None:
        """Flushes every peer and closes. Receives that are still posted end as cancelled."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    def _watcher(self) -> _Watcher: ...

@final
class Request(Generic[_Result_co]):
    """An operation under way. It holds its buffer until it has ended, even if it is dropped."""

    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    def wait(self, timeout: float | None = None) -> _Result_co:
        """Gives the result, or raises the failure. After a timeout the operation goes on."""
    def done(self) -> bool:
        """Whether it has ended, so that `wait` returns at once."""
    def cancel(self) -> bool:
        """Asks for it to end early. True means that `wait` will raise `Cancelled`."""
    def _disown(self) -> None: ...

@final
class _Watcher:
    @property
    def descriptors(self) -> tuple[int, int]: ...
    def turn(self) -> list[int]: ...
    def watch(self, request: Request[object]) -> int | None: ...

@final
class Region:
    """Memory that is examined and pinned once, for all endpoints. It serves wherever a buffer does."""

    def __new__(cls, buffer: Buffer) -> Self: ...
    def after(self, stream: object) -> Region:
        """The same GPU memory, for operations that also wait for the work now queued on a stream.

        That is a stream of PyTorch, CuPy or CUDA Python, or its handle as a number.
        """
    def __len__(self) -> int:
        """Its length in bytes."""
    def __getitem__(self, part: slice, /) -> Region:
        """Some of its bytes, without a copy."""
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Address:
    """It pickles, and converts to and from `str` and `bytes`. It holds a secret."""

    def __new__(cls, value: Address | str | SupportsBuffer) -> Self: ...
    def __bytes__(self) -> bytes: ...

@final
class Peer:
    """Another endpoint, as one endpoint knows it. It can be compared and hashed."""

@final
class Message:
    """A message, without its bytes."""

    @property
    def peer(self) -> Peer: ...
    @property
    def tag(self) -> int: ...
    @property
    def len(self) -> int: ...
    @property
    def data(self) -> int | None: ...

@final
class Event:
    """A peer has come or gone, or waits for messages to be received. `str` gives the details."""

    @property
    def kind(self) -> Literal["arrived", "gone", "blocked", "rerouted"]: ...
    @property
    def peer(self) -> Peer: ...

@final
class Route:
    @property
    def provider(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def mode(self) -> str:
        """How the provider works on this route, where it has a choice."""
    @property
    def native(self) -> list[str]:
        """The capabilities that the provider has by itself."""
    @property
    def device_path(self) -> str | None:
        """How GPU memory travels, and why."""
    @property
    def max_eager(self) -> int:
        """The longest message that is sent before a receive has asked for it."""

@final
class Choice:
    @property
    def provider(self) -> str: ...
    @property
    def device(self) -> str: ...

@final
class Candidate:
    @property
    def provider(self) -> str: ...
    @property
    def device(self) -> str | None: ...
    @property
    def caps(self) -> list[str]: ...
    @property
    def verdict(self) -> str: ...
    @property
    def reason(self) -> str: ...

@final
class Report:
    """What selection chose, and why. `str` gives it as `tautline info` does."""

    @property
    def local(self) -> Choice | None: ...
    @property
    def remote(self) -> Choice | None: ...
    @property
    def fallback(self) -> Choice | None: ...
    @property
    def candidates(self) -> list[Candidate]: ...
    @property
    def warnings(self) -> list[str]: ...
    @property
    def failure(self) -> str | None: ...

def select(**options: Unpack[Selection]) -> Report:
    """What an endpoint would choose on this host. It opens nothing."""

@final
class Job:
    """The ranks of a parallel job. All make the same calls in the same order, but for `fetch`."""

    @staticmethod
    def from_env() -> Job | None:
        """Joins the launcher or the rendezvous that the environment names, if there is one."""
    @staticmethod
    def rendezvous(
        host_port: str,
        rank: int,
        size: int,
        *,
        token: str | None = None,
        timeout: float | None = None,
    ) -> Job:
        """Meets the other ranks where rank 0 listens."""
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def all_gather(self, mine: Address | SupportsBuffer) -> list[bytes]:
        """Every rank's bytes, in rank order."""
    def publish(self, mine: Address | SupportsBuffer) -> None:
        """Offers some bytes, and waits for the other ranks to do so."""
    def fetch(self, rank: int) -> bytes:
        """One rank's last offer."""
    def barrier(self) -> None: ...
    def abort(self) -> None:
        """Asks the launcher to kill every rank, this one included."""
    def close(self) -> None:
        """Tells the launcher that this rank has ended well."""
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, *_rest: object) -> None: ...

@final
class Publisher:
    """The one writer of a topic. Subscribers come and go without its help."""

    def __new__(
        cls,
        name: str,
        *,
        depth: int | None = None,
        history: int | None = None,
        max_len: int | None = None,
        max_subscribers: int | None = None,
        slow: Literal["drop_oldest", "wait", "evict"] | None = None,
        timeout: float | None = None,
        **options: Unpack[Settings],
    ) -> Self: ...
    def publish(self, buffer: Buffer, *, timeout: float | None = None) -> None:
        """Publishes a copy of the buffer. It waits only under `slow="wait"`."""
    def listen(self, host_port: str, *, token: str | None = None) -> str:
        """Lets subscribers dial the topic, and returns the HOST:PORT that was bound."""
    @property
    def subscribers(self) -> int: ...
    def wait_for_subscribers(self, count: int, *, timeout: float | None = None) -> None: ...
    def close(self) -> None:
        """Ends the topic. Subscribers still get what is queued for them."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Subscriber:
    """One reader of a topic on this host, or where `dial` says. Iterating ends when the topic closes."""

    def __new__(
        cls,
        name: str,
        *,
        dial: str | None = None,
        token: str | None = None,
        timeout: float | None = None,
        **options: Unpack[Settings],
    ) -> Self: ...
    def recv(self, buffer: Buffer | None = None, *, timeout: float | None = None) -> Sample:
        """Waits for the next message, and copies it to the buffer or else to the sample's `data`."""
    def __iter__(self) -> Self: ...
    def __next__(self) -> Sample: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    def _wait(self, timeout: float) -> None: ...

@final
class Sample:
    @property
    def sequence(self) -> int:
        """How many messages had been published before this one."""
    @property
    def missed(self) -> int:
        """How many messages this subscriber lost just before this one, for being slow."""
    @property
    def len(self) -> int: ...
    @property
    def data(self) -> bytes:
        """It is empty if `recv` was given a buffer."""
