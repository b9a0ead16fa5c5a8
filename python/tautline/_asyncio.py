"""Endpoints and topics for asyncio tasks."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Self, TypeVar, Unpack

from ._errors import Error, Invalid, TimedOut, TopicClosed
from ._tautline import Endpoint, Event, Message, Peer, Publisher, Request, Sample, Subscriber
from ._types import Atomic, Buffer, Cell, Filter, Label, Transfer

Result = TypeVar("Result")

# How often to look for what nothing announces, such as the kernel's queue running empty.
PAUSE = 0.001
# How long the thread of a cancelled `AsyncSubscriber.recv` may go on waiting.
LINGER = 0.1


async def _poll(attempt: Callable[[], None]) -> None:
    while True:
        with suppress(TimedOut):
            return attempt()
        await asyncio.sleep(PAUSE)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class AsyncEndpoint:
    """Gives an endpoint's waiting calls to the tasks of one event loop.

    Use `asyncio.timeout` for deadlines. A cancelled call has let go of its buffer when it raises. A
    cancelled `recv` loses no message, and a cancelled `send` arrives whole or not at all.
    """

    def __init__(self, endpoint: Endpoint | None = None) -> None:
        self.endpoint = endpoint = endpoint or Endpoint()
        self.address = endpoint.address
        self.report = endpoint.report
        self.peer = endpoint.peer
        self.address_of = endpoint.address_of
        self.route = endpoint.route
        self.listen = endpoint.listen
        self.alloc = endpoint.alloc
        self.register = endpoint.register
        self.revoke = endpoint.revoke
        self.abort = endpoint.abort
        self._watcher = endpoint._watcher()
        self._loop: asyncio.AbstractEventLoop | None = None
        # Who waits for each operation, by its number. Under `None`, who waits for any news.
        self._waiters: dict[int | None, set[asyncio.Future[None]]] = {}

    async def send(
        self, peer: Peer, tag: int, buffer: Buffer | None = None, **label: Unpack[Label]
    ) -> None:
        await self._finish(self.endpoint.post_send(peer, tag, buffer, **label))

    async def recv(
        self, tag: int | None, buffer: Buffer | None = None, **filter: Unpack[Filter]
    ) -> Message:
        return await self._finish(self.endpoint.post_recv(tag, buffer, **filter))

    async def put(self, peer: Peer, key: int, buffer: Buffer, **transfer: Unpack[Transfer]) -> None:
        await self._finish(self.endpoint.post_put(peer, key, buffer, **transfer))

    async def get(self, peer: Peer, key: int, buffer: Buffer, **transfer: Unpack[Transfer]) -> None:
        await self._finish(self.endpoint.post_get(peer, key, buffer, **transfer))

    async def atomic(
        self, peer: Peer, key: int, operation: Atomic, value: int = 0, **cell: Unpack[Cell]
    ) -> int:
        return await self._finish(self.endpoint.post_atomic(peer, key, operation, value, **cell))

    async def probe(self, tag: int | None, **filter: Unpack[Filter]) -> Message:
        return await self._retry(lambda: self.endpoint.probe(tag, timeout=0, **filter))

    async def next_event(self) -> Event:
        return await self._retry(lambda: self.endpoint.next_event(timeout=0))

    async def flush(self, peer: Peer | None = None) -> None:
        await _poll(lambda: self.endpoint.flush(peer, timeout=0))

    async def disconnect(self, peer: Peer) -> None:
        try:
            await self.flush(peer)
        finally:
            self.abort(peer)

    async def dial(
        self, host_port: str, *, token: str | None = None, timeout: float | None = None
    ) -> Peer:
        return await asyncio.to_thread(self.endpoint.dial, host_port, token=token, timeout=timeout)

    async def wait(self, request: Request[Result]) -> Result:
        """Waits for a request of `self.endpoint`, which goes on if the task is cancelled."""
        while (number := self._watcher.watch(request)) is not None:
            await self._sleep(number)
        return request.wait()

    async def close(self) -> None:
        """Closes the endpoint. Tasks that still wait for it get an exception."""
        try:
            await asyncio.to_thread(self.endpoint.close)
        finally:
            self._leave_loop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.close()

    async def _finish(self, request: Request[Result]) -> Result:
        try:
            while (number := self._watcher.watch(request)) is not None:
                await self._sleep(number)
        except BaseException:
            request._disown()
            raise
        return request.wait()

    async def _retry(self, attempt: Callable[[], Result]) -> Result:
        while True:
            with suppress(TimedOut):
                return attempt()
            await self._sleep(None)

    async def _sleep(self, number: int | None) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        waiters = self._waiters.setdefault(number, set())
        waiters.add(waiter)
        try:
            if loop is not self._loop:
                self._join(loop)
            await waiter
        finally:
            waiters.discard(waiter)
            if not waiters:
                del self._waiters[number]

    def _join(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._loop and self._loop.is_running():
            raise Invalid("this endpoint serves another event loop; open one for each")
        self._leave_loop()
        self._loop = loop
        for descriptor in self._watcher.descriptors:
            loop.add_reader(descriptor, self._turn)
        self._turn()

    def _leave_loop(self) -> None:
        if self._loop and not self._loop.is_closed():
            for descriptor in self._watcher.descriptors:
                self._loop.remove_reader(descriptor)
            for waiters in self._waiters.values():
                for waiter in waiters:
                    _wake(waiter)
        self._loop = None

    def _turn(self) -> None:
        try:
            ended = self._watcher.turn()
        except Error:
            # It has been closed, which each task will find out for itself.
            return self._leave_loop()
        for number in (None, *ended):
            for waiter in self._waiters.get(number, ()):
                _wake(waiter)


class AsyncPublisher:
    """Gives a publisher's waiting calls to tasks."""

    def __init__(self, publisher: Publisher) -> None:
        self.publisher = publisher

    async def publish(self, buffer: Buffer) -> None:
        await _poll(lambda: self.publisher.publish(buffer, timeout=0))

    async def wait_for_subscribers(self, count: int) -> None:
        await _poll(lambda: self.publisher.wait_for_subscribers(count, timeout=0))


class AsyncSubscriber:
    """Gives a subscriber's samples to tasks. A thread waits for them, and a cancelled call loses none."""

    def __init__(self, subscriber: Subscriber) -> None:
        self.subscriber = subscriber
        self._thread = ThreadPoolExecutor(1, "tautline-subscriber")
        self._waiting: asyncio.Future[None] | None = None

    async def recv(self, buffer: Buffer | None = None) -> Sample:
        loop = asyncio.get_running_loop()
        while True:
            # While the thread has the subscriber, a call from here would block the loop.
            if not self._waiting or self._waiting.done() or self._waiting.get_loop() is not loop:
                with suppress(TimedOut):
                    return self.subscriber.recv(buffer, timeout=0)
                self._waiting = loop.run_in_executor(self._thread, self._wait)
            await asyncio.shield(self._waiting)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Sample:
        try:
            return await self.recv()
        except TopicClosed:
            raise StopAsyncIteration from None

    def _wait(self) -> None:
        # The next `recv` meets the same failure.
        with suppress(Error):
            self.subscriber._wait(LINGER)
