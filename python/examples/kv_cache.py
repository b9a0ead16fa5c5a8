"""Moves a paged KV cache from a prefill process to a decode process, while both compute.

Each side registers its pool once. For each request, decode says which blocks it has set aside.
Prefill writes every layer's keys and values there as one operation, and decode is told at the end.
"""

import multiprocessing
import time

import numpy as np
from numpy.typing import NDArray

import tautline

LAYERS, BLOCKS, TOKENS, HEADS, WIDTH = 8, 128, 16, 4, 64
PROMPTS = [5, 40, 17, 64]  # In blocks.
HELLO, WANTED, FILLED = 1, 2, 3

Cache = NDArray[np.float16]
Blocks = NDArray[np.int64]


def new_cache() -> Cache:
    return np.zeros((LAYERS, 2, BLOCKS, TOKENS, HEADS, WIDTH), np.float16)


def pages_of(blocks: Blocks) -> Blocks:
    """A block has a page of keys and a page of values in each layer."""
    return (np.arange(LAYERS * 2)[:, None] * BLOCKS + blocks).ravel()


def attention(request: int) -> Cache:
    """Stands in for the model."""
    shape = (LAYERS, 2, PROMPTS[request], TOKENS, HEADS, WIDTH)
    return np.random.default_rng(request).random(shape, np.float32).astype(np.float16)


def prefill(decode_address: tautline.Address, key: int) -> None:
    cache = new_cache()
    pool, page_size = tautline.Region(cache), cache[0, 0, 0].nbytes
    free = np.random.default_rng(1).permutation(BLOCKS)
    with tautline.Endpoint(timeout=60) as endpoint:
        decode = endpoint.peer(decode_address)
        endpoint.send(decode, HELLO)
        transfers = []
        for request, length in enumerate(PROMPTS):
            ours, free = free[:length], free[length:]
            # The last request's pages travel meanwhile.
            cache[:, :, ours] = attention(request)
            theirs = np.empty(length, np.int64)
            endpoint.recv(WANTED, theirs, source=decode)
            pages = np.column_stack([pages_of(ours), pages_of(theirs)])
            filled = FILLED + request
            transfers.append(
                endpoint.post_put(
                    decode, key, pool, pages=pages, page_size=page_size, notify=filled
                )
            )
        for transfer in transfers:
            transfer.wait()


def decode() -> None:
    cache = new_cache()
    free = np.random.default_rng(2).permutation(BLOCKS)
    tables = np.split(free, np.cumsum(PROMPTS))[:-1]
    with tautline.Endpoint(timeout=60) as endpoint:
        key = endpoint.register(cache, "write")
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=prefill, args=(endpoint.address, key))
        process.start()
        peer = endpoint.recv(HELLO).peer
        for table in tables:
            endpoint.send(peer, WANTED, table)
        for request, table in enumerate(tables):
            filled = endpoint.post_recv(FILLED + request, source=peer)
            while not filled.done():
                time.sleep(0.005)  # Stands in for a step of decoding other requests.
            filled.wait()
            assert np.array_equal(cache[:, :, table], attention(request))
            print(f"request {request}: {len(pages_of(table))} pages are in place")
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    decode()
