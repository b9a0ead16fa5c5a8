"""The types of arguments, and what the keyword arguments mean."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from ._tautline import Peer


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    @property
    def __dlpack__(self) -> Any: ...


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


Buffer: TypeAlias = SupportsBuffer | SupportsDLPack | SupportsCudaArrayInterface
Pages: TypeAlias = Buffer | Iterable[Sequence[int]]
Level: TypeAlias = Literal["local", "delivered", "matched"]
Access: TypeAlias = Literal["read", "write", "read_write"]
Atomic: TypeAlias = Literal["load", "swap", "add", "and", "or", "xor", "min", "max", "compare_swap"]


class Selection(TypedDict, total=False):
    """What to ask of selection. The environment fills in whatever is left out."""

    providers: str | Sequence[str] | None
    device: str | Sequence[str] | None
    require: str | Sequence[str] | None
    prefer: str | Sequence[str] | None
    profile: str | None
    allow_beta: bool | None


class Settings(Selection, total=False):
    """An endpoint's settings. Times are in seconds, and limits in bytes."""

    wait: Literal["spin", "adaptive", "block"] | None
    progress: Literal["auto", "manual"] | None
    unreachable_after: float | None
    ports: tuple[int, int] | None
    unexpected_limit: int | None
    total_unexpected_limit: int | None


class Label(TypedDict, total=False):
    """`data` is 64 bits that travel with the message, and `until` says when the send is complete."""

    data: int | None
    until: Level | None


class Filter(TypedDict, total=False):
    """Takes only messages from `source`, and leaves the bits of `ignore` out of the tag."""

    source: Peer | None
    ignore: int


class Transfer(TypedDict, total=False):
    """Which bytes a put or a get moves.

    `offset` counts from the window's start. `pages` has rows of (local offset, remote offset,
    length) in bytes, or with `page_size` rows of (local page, remote page). `notify` is the tag of an
    empty message that the peer gets once everything has been moved.
    """

    offset: int
    pages: Pages | None
    page_size: int | None
    notify: int | None


class Cell(TypedDict, total=False):
    """Where an atomic's number is, its size of 4 or 8 bytes, and what `compare_swap` expects."""

    offset: int
    expected: int | None
    size: Literal[4, 8]
