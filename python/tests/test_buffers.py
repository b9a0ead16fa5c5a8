import array
import gc
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from support import LONG, Pair, is_held, noise

import tautline


class Tensor:
    """It has DLPack and no buffer protocol, as PyTorch's tensors have."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()


class OldTensor(Tensor):
    def __dlpack__(self, stream: None = None) -> Any:  # type: ignore[override]
        return self.array.__dlpack__()


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(48),
        lambda: memoryview(bytearray(50))[2:],
        lambda: array.array("d", [0] * 6),
        lambda: mmap.mmap(-1, 48),
        lambda: np.zeros((2, 3), "datetime64[s]"),
        lambda: np.zeros((4, 3), np.complex64)[1:3],
        lambda: tautline.Region(bytearray(100))[10:58],
        lambda: Tensor(np.zeros((5, 1, 12), np.float16)[3:]),
        lambda: OldTensor(np.zeros((2, 3))),
    ],
)
def test_each_kind_is_filled_in_place_and_sent(pair: Pair, make: Callable[[], Any]) -> None:
    here, peer, there = pair
    here.send(peer, 7, noise(48))
    source = there.recv(7, buffer := make()).peer
    there.send(source, 8, buffer)
    assert here.recv(8, back := bytearray(99)).len == 48
    assert back[:48] == noise(48).tobytes()


def frozen() -> Any:
    return np.frombuffer(b"12345678")


@pytest.mark.parametrize(
    "buffer", [b"12345678", frozen(), Tensor(frozen()), tautline.Region(b"12345678")[1:]]
)
def test_a_read_only_buffer_is_only_read(pair: Pair, buffer: Any) -> None:
    here, peer, there = pair
    key = there.register(buffer, "read")
    writers: list[Callable[[], object]] = [
        lambda: here.recv(7, buffer),
        lambda: here.post_get(peer, key, buffer, pages=[(0, 0, 1)]),
        lambda: here.register(buffer),
    ]
    for writer in writers:
        with pytest.raises(tautline.BadBuffer, match="read-only"):
            writer()
    with pytest.raises(tautline.Denied):
        here.put(peer, key, buffer)
    here.get(peer, key, into := bytearray(3))
    assert into in b"12345678"


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, Tensor])
@pytest.mark.parametrize(
    "view", [np.zeros(8)[::2], np.zeros(8)[::-1], np.zeros((2, 3)).T, np.zeros((2, 3))[:, :2]]
)
def test_a_scattered_buffer_is_refused(wrap: Callable[[Any], Any], view: Any) -> None:
    with tautline.Endpoint() as endpoint, pytest.raises(tautline.BadBuffer, match="not contiguous"):
        endpoint.post_send(endpoint.peer(endpoint.address), 7, wrap(view))


def test_so_is_one_whose_type_has_no_format(pair: Pair) -> None:
    with pytest.raises(tautline.BadBuffer, match="not contiguous"):
        pair[0].post_recv(7, np.zeros(8, "datetime64[s]")[::2])


@pytest.mark.parametrize("dtype", [object, "M8[s],O", np.dtypes.StringDType()])
def test_an_array_of_objects_is_refused(pair: Pair, dtype: Any) -> None:
    with pytest.raises(tautline.BadBuffer, match="Python objects"):
        pair[0].post_recv(7, np.empty(3, dtype))


def test_text_is_not_a_buffer(pair: Pair) -> None:
    with pytest.raises(TypeError, match="str is not a buffer"):
        pair[0].send(pair[1], 7, "hello")  # type: ignore[arg-type]


def test_an_export_lasts_as_long_as_its_use(pair: Pair) -> None:
    here, peer, there = pair
    buffer = bytearray(8)
    request = there.post_recv(7, buffer)
    assert is_held(buffer)
    here.send(peer, 7)
    request.wait()
    assert not is_held(buffer)

    with pytest.raises(tautline.TimedOut):
        there.recv(7, buffer, timeout=0)
    assert not is_held(buffer)

    key = there.register(buffer)
    assert is_held(buffer)
    assert there.revoke(key)
    assert not is_held(buffer)

    there.register(buffer)
    there.post_recv(7, buffer)
    there.close()
    assert not is_held(buffer)


@pytest.mark.parametrize("wrap", [np.asarray, Tensor, tautline.Region])
def test_a_dropped_request_keeps_its_array(pair: Pair, wrap: Callable[[Any], Any]) -> None:
    here, peer, there = pair
    sent = noise(LONG)
    is_alive = weakref.ref(sent)
    here.post_send(peer, 7, wrap(sent))
    del sent
    gc.collect()
    assert is_alive() is not None
    there.recv(7, into := bytearray(LONG))
    here.flush(peer)
    assert is_alive() is None
    assert into == noise(LONG).tobytes()


def test_a_finalizer_may_use_the_endpoint(pair: Pair) -> None:
    here, peer, there = pair
    sent = noise(LONG)
    weakref.finalize(sent, here.send, peer, 8)
    here.post_send(peer, 7, sent)
    del sent
    there.recv(7, bytearray(LONG))
    here.flush(peer)
    assert there.recv(8).len == 0
