import asyncio
from collections.abc import Awaitable, Callable

import numpy as np
import pytest
from support import LONG, PATIENCE, Pair, is_held, noise

import tautline
from tautline import AsyncEndpoint


def run(test: Callable[[], Awaitable[None]]) -> None:
    async def bounded() -> None:
        await asyncio.wait_for(test(), PATIENCE)

    asyncio.run(bounded())


def test_tasks_share_an_endpoint(pair: Pair) -> None:
    here, peer, there = AsyncEndpoint(pair[0]), pair[1], AsyncEndpoint(pair[2])

    async def echo(tag: int) -> None:
        into = bytearray((await there.probe(tag)).len)
        await there.send((await there.recv(tag, into)).peer, tag, into)

    async def ask(tag: int) -> None:
        await here.send(peer, tag, sent := noise(tag**3, tag))
        await here.recv(tag, into := np.zeros_like(sent))
        assert np.array_equal(into, sent)

    async def test() -> None:
        await asyncio.gather(*(role(tag) for role in (echo, ask) for tag in range(0, 150, 5)))
        await here.flush()

    # One loop may follow another.
    run(test)
    run(test)


@pytest.mark.parametrize("provider", ["shm", "tcp"])
def test_the_loop_alone_keeps_a_server_going(provider: str) -> None:
    async def test() -> None:
        async with (
            AsyncEndpoint(tautline.Endpoint(providers=provider, progress="manual")) as server,
            AsyncEndpoint(tautline.Endpoint(providers=provider, progress="manual")) as client,
        ):
            key = server.register(window := bytearray(LONG))
            arrival = asyncio.create_task(server.next_event())
            peer = await client.dial(server.listen("127.0.0.1:0"))
            assert (await arrival).kind == "arrived"
            await client.put(peer, key, noise(LONG))
            assert window == noise(LONG).tobytes()
            await client.get(peer, key, first := bytearray(8))
            assert await client.atomic(peer, key, "load") == memoryview(first).cast("Q")[0]
            await client.disconnect(peer)
            assert (await server.next_event()).kind == "gone"

    run(test)


@pytest.mark.parametrize("has_arrived", [False, True])
@pytest.mark.parametrize("has_heir", [False, True])
def test_a_cancelled_receive_loses_nothing(pair: Pair, has_arrived: bool, has_heir: bool) -> None:
    here, peer, there = pair[0], pair[1], AsyncEndpoint(pair[2])

    async def test() -> None:
        task = asyncio.create_task(there.recv(7, stale := bytearray(8)))
        await asyncio.sleep(0)
        into = bytearray(5)
        heir = there.endpoint.post_recv(7, into) if has_heir else None
        if has_arrived:
            # The loop does not run meanwhile, so the task cannot take the message.
            here.send(peer, 7, b"hello", until="matched")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not is_held(stale)
        if not has_arrived:
            here.send(peer, 7, b"hello")
        message = await (there.wait(heir) if heir else there.recv(7, into))
        assert (into, there.address_of(message.peer)) == (b"hello", here.address)

    run(test)


def test_a_cancelled_send_lets_go_of_its_buffer(pair: Pair) -> None:
    here, peer, there = AsyncEndpoint(pair[0]), pair[1], AsyncEndpoint(pair[2])

    async def test() -> None:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(here.send(peer, 7, buffer := bytearray(LONG)), 0.02)
        assert not is_held(buffer)
        await here.send(peer, 8, until="delivered")
        assert (await there.recv(None)).tag == 8

    run(test)


def test_closing_ends_the_waits_of_tasks() -> None:
    async def test() -> None:
        endpoint = AsyncEndpoint()
        waits = asyncio.gather(endpoint.recv(7), endpoint.probe(7), return_exceptions=True)
        await asyncio.sleep(0)
        await endpoint.close()
        assert all(isinstance(it, tautline.Error) for it in await waits)

    run(test)


def test_an_idle_loop_sleeps() -> None:
    turns = 0

    class Counting(AsyncEndpoint):
        def _turn(self) -> None:
            nonlocal turns
            turns += 1
            super()._turn()

    async def test() -> None:
        async with Counting() as endpoint:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(endpoint.recv(7), 0.2)

    run(test)
    assert 0 < turns < 100
