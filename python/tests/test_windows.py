from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from support import Pair, noise

import tautline

PAGE, COUNT = 1000, 3000


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.asfortranarray,
        lambda rows: rows.astype(np.int32),
        lambda rows: rows.astype(np.uint64),
        lambda rows: rows[::-1],
        np.ndarray.tolist,
    ],
)
def test_pages_go_there_and_back(pair: Pair, form: Callable[[Any], Any]) -> None:
    here, peer, there = pair
    source = noise(COUNT * PAGE).reshape(COUNT, PAGE)
    window, back, expected = (np.zeros_like(source) for _ in range(3))
    order = np.random.default_rng(1).permutation
    local, remote = order(COUNT)[:2000], order(COUNT)[:2000]
    pages = form(np.column_stack([local, remote]))
    key = there.register(window)

    request = here.post_put(peer, key, source, pages=pages, page_size=PAGE, notify=9)
    there.recv(9)
    expected[remote] = source[local]
    assert np.array_equal(window, expected)
    request.wait()

    here.get(peer, key, back, pages=pages, page_size=PAGE)
    assert np.array_equal(back[local], source[local])
    assert not np.delete(back, local, axis=0).any()


def test_rows_of_bytes_count_from_the_offset(pair: Pair) -> None:
    here, peer, there = pair
    key = there.register(window := bytearray(b"." * 10))
    here.put(peer, key, b"abcdef", offset=2, pages=np.array([[0, 5, 2], [3, 0, 3]]))
    here.put(peer, key, b"z", offset=9)
    here.put(peer, key, b"unused", pages=np.empty((0, 3), int))
    here.get(peer, key, into := bytearray(4), offset=6, notify=9)
    assert (window, into, there.recv(9).len) == (b"..def..abz", b".abz", 0)


@pytest.mark.parametrize(
    ("pages", "page_size", "error", "words"),
    [
        (np.zeros((2, 2), int), None, tautline.Invalid, r"shape \[2, 2\]"),
        (np.zeros((2, 3), int), 4, tautline.Invalid, "local page"),
        (np.zeros((2, 3)), None, tautline.Invalid, "whole numbers"),
        (np.ones((2, 3), ">i8"), None, tautline.Invalid, "whole numbers"),
        (np.arange(3), None, tautline.Invalid, "rows"),
        ([(0, 0)], None, tautline.Invalid, "rows"),
        (np.array([[0, 0], [0, -1]]), 4, tautline.Invalid, "row 1"),
        (np.array([[0, 2**62]]), 4, tautline.Invalid, "row 0"),
        (np.array([[0, 0]]), 0, tautline.Invalid, "page_size"),
        (None, 4, tautline.Invalid, "needs pages"),
        (np.array([[0, 0], [2, 0]]), 4, tautline.Invalid, "outside the buffer"),
        (np.array([[0, 0], [1, 2]]), 4, tautline.Denied, "8 bytes"),
    ],
)
def test_a_bad_list_touches_nothing(
    pair: Pair, pages: Any, page_size: int | None, error: type[Exception], words: str
) -> None:
    here, peer, there = pair
    key = there.register(window := bytearray(8))
    with pytest.raises(error, match=words):
        here.put(peer, key, b"abcdefgh", pages=pages, page_size=page_size)
    assert window == bytes(8)


def test_atomics_on_library_memory(pair: Pair) -> None:
    here, peer, there = pair
    key = there.register(memory := there.alloc(16))
    assert here.atomic(peer, key, "add", 10) == 0
    assert here.post_atomic(peer, key, "add", -3).wait() == 10
    assert here.atomic(peer, key, "compare_swap", 99, expected=6) == 7
    assert here.atomic(peer, key, "compare_swap", 5, expected=7) == 7
    assert here.atomic(peer, key, "max", 2**32 - 1, offset=8, size=4) == 0
    assert list(memoryview(memory).cast("Q")) == [5, 2**32 - 1]
    with pytest.raises(tautline.Invalid, match="does not fit"):
        here.atomic(peer, key, "add", 2**32, size=4)
    there.revoke(key)
    with pytest.raises(tautline.Denied, match="revoked"):
        here.atomic(peer, key, "load")


@pytest.mark.parametrize("as_list", [False, True])
def test_more_than_a_cache_holds(pair: Pair, as_list: bool) -> None:
    here, peer, there = pair
    count, size = 700, 33_333
    source = noise(count * size).reshape(count, size)
    window, back = np.zeros(count * size + 9, np.uint8), np.zeros_like(source)
    key = there.register(window)
    pages = np.arange(count).repeat(2).reshape(count, 2)[::-1] if as_list else None
    page_size = size if as_list else None
    here.put(peer, key, source, offset=5, pages=pages, page_size=page_size)
    assert window.tobytes() == bytes(5) + source.tobytes() + bytes(4)
    here.get(peer, key, back, offset=5, pages=pages, page_size=page_size)
    assert np.array_equal(back, source)
