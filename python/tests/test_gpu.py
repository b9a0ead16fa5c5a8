"""These need a `libcuda.so.1`. The lab suite gives them its model, whose memory no CPU can touch."""

import asyncio
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
from gpu import Array, Tensor, filling_later
from support import LONG, PATIENCE, Pair, child, noise, output

import tautline


@pytest.mark.parametrize("length", [8, LONG])
@pytest.mark.parametrize("wrap", [lambda it: it, Tensor, tautline.Region])
def test_messages_go_to_a_gpu_across_it_and_back(
    pair: Pair, wrap: Callable[[Array], Any], length: int
) -> None:
    here, peer, there = pair
    first, second = Array(bytes(length)), Array(bytes(length))
    hops = [noise(length), wrap(first), wrap(second), last := bytearray(length)]
    for source, destination in itertools.pairwise(hops):
        request = there.post_recv(7, destination)
        here.send(peer, 7, source)
        assert request.wait().len == length
    assert second.read() == last == noise(length).tobytes()


def test_pages_reach_another_process() -> None:
    program = """
        import numpy as np
        sys.path.append(sys.argv[1])
        from gpu import Array
        pool = tautline.Region(Array(np.arange(100, dtype=np.uint8).repeat(4096).tobytes()))
        with tautline.Endpoint() as endpoint:
            peer, key = endpoint.peer(sys.argv[2]), int(sys.argv[3])
            pages = np.column_stack([np.arange(100), np.arange(100)[::-1]])
            endpoint.put(peer, key, pool, pages=pages, page_size=4096)
            endpoint.put(peer, key, pool[-4096:], offset=99 * 4096, notify=9)
            print(endpoint.route(peer, pool).device_path)
    """
    with tautline.Endpoint(timeout=PATIENCE) as endpoint:
        key = endpoint.register(window := Array(bytes(100 * 4096)))
        with child(program, __file__.rpartition("/")[0], endpoint.address, key) as process:
            endpoint.recv(9)
            assert list(window.read()[::4096]) == [*range(99, 0, -1), 99]
            assert output(process) == "CUDA IPC"


@pytest.mark.parametrize("way", ["array", "region", "after"])
def test_a_send_follows_the_stream(pair: Pair, way: str) -> None:
    here, peer, there = pair
    region = tautline.Region(array := Array(bytes(64)))
    request = there.post_recv(7, into := bytearray(64))
    with filling_later(array, 5) as stream:
        if way == "after":
            here.post_send(peer, 7, region.after(SimpleNamespace(cuda_stream=stream)))
        else:
            array.interface["stream"] = stream
            here.post_send(peer, 7, array if way == "array" else region)
        with pytest.raises(tautline.TimedOut):
            request.wait(0.02)
    assert request.wait().len == 64
    assert list(into) == [5] * 64


def test_a_tensor_is_asked_to_order_its_work_before_each_use(pair: Pair) -> None:
    here, peer, there = pair
    region = tautline.Region(tensor := Tensor(Array(bytes(8))))
    tensor.streams.clear()
    for _ in range(2):
        here.send(peer, 7, region[:4])
        assert there.recv(7, bytearray(8)).len == 4
    assert tensor.streams == [1, 1]


def test_a_cancelled_receive_loses_nothing(pair: Pair) -> None:
    here, peer, there = pair[0], pair[1], tautline.AsyncEndpoint(pair[2])

    async def test() -> None:
        task = asyncio.create_task(there.recv(7, Array(bytes(8))))
        await asyncio.sleep(0)
        here.send(peer, 7, b"12345678", until="matched")
        task.cancel()
        await asyncio.wait([task])
        await there.recv(7, into := Array(bytes(8)))
        assert into.read() == b"12345678"

    asyncio.run(asyncio.wait_for(test(), PATIENCE))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda start: {"data": (start, True)}, "read-only"),
        (lambda start: {"strides": (2, 4)}, "not contiguous"),
        (lambda start: {"mask": np.ones(1)}, "mask"),
        (lambda start: {"shape": (1 << 40,)}, "GPU"),
        (lambda start: {"data": (id(np), False)}, "GPU"),
    ],
)
def test_a_bad_array_is_refused(change: Callable[[int], dict[str, object]], words: str) -> None:
    array = Array(bytes(64))
    array.interface |= change(array.start.value)
    with tautline.Endpoint() as endpoint, pytest.raises(tautline.BadBuffer, match=words):
        endpoint.post_recv(7, array)


def test_a_region_on_a_gpu_is_no_host_buffer() -> None:
    with pytest.raises(BufferError, match="on a GPU"):
        memoryview(tautline.Region(Array(bytes(8))))
