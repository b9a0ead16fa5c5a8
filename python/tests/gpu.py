"""Arrays on a GPU, straight from the driver or from the lab's model of it."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

NON_BLOCKING = 1
DLPACK_CUDA = 2


@functools.cache
def driver() -> ctypes.CDLL:
    library, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert library.cuInit(0) == 0
    assert library.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert library.cuCtxPushCurrent_v2(context) == 0
    return library


def call(name: str, *arguments: object) -> None:
    assert getattr(driver(), name)(*arguments) == 0, name


class Array:
    """It has the CUDA array interface."""

    def __init__(self, content: bytes) -> None:
        self.start, self.len = c_uint64(), len(content)
        call("cuMemAlloc_v2", byref(self.start), c_size_t(self.len))
        self.copy(self.start, content)
        self.interface: dict[str, Any] = {
            "version": 3,
            "data": (self.start.value, False),
            "shape": (2, self.len // 4),
            "typestr": "<f2",
            "stream": None,
        }

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self.interface

    def copy(self, to: object, source: object) -> None:
        call("cuMemcpyAsync", to, source, c_size_t(self.len), None)
        call("cuStreamSynchronize", None)

    def read(self) -> bytes:
        self.copy(into := ctypes.create_string_buffer(self.len), self.start)
        return into.raw


class Tensor:
    """Another's memory by DLPack. NumPy makes the capsule, and never touches the bytes."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.streams: list[int] = []
        self.__array_interface__ = array.interface

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, 0

    def __dlpack__(self, stream: int, max_version: tuple[int, int]) -> object:
        self.streams.append(stream)
        return np.asarray(self).__dlpack__(max_version=max_version)


@contextmanager
def filling_later(array: Array, value: int) -> Iterator[int]:
    """Gives a stream that fills the array, but is held up until the end of the block."""
    stream, gate = c_void_p(), c_void_p()
    call("cuStreamCreate", byref(stream), NON_BLOCKING)
    call("cuMemHostAlloc", byref(gate), c_size_t(4), 0)
    assert stream.value and gate.value
    flag = ctypes.c_uint32.from_address(gate.value)
    flag.value = 0
    call("cuStreamWaitValue32_v2", stream, gate, 1, 0)
    call("cuMemsetD8Async", array.start, value, c_size_t(array.len), stream)
    try:
        yield stream.value
    finally:
        flag.value = 1
