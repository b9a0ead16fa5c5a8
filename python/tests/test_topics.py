import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, child, noise

import tautline
from tautline import Publisher, Subscriber


@pytest.fixture
def name() -> str:
    return str(uuid.uuid4())


@pytest.mark.parametrize("dials", [False, True])
def test_every_message_arrives_if_the_publisher_waits(name: str, dials: bool) -> None:
    sent = [noise(number * 30, number).tobytes() for number in range(300)]

    def publish() -> None:
        with publisher:
            publisher.wait_for_subscribers(1)
            for message in sent:
                publisher.publish(message)

    publisher = Publisher(
        name, depth=8, max_len=9000, slow="wait", providers="tcp", timeout=PATIENCE
    )
    place = publisher.listen("127.0.0.1:0", token="secret") if dials else None
    with (
        Subscriber(name, dial=place, token="secret", timeout=PATIENCE) as subscriber,
        ThreadPoolExecutor(1) as pool,
    ):
        publishing = pool.submit(publish)
        assert [(it.sequence, it.data) for it in subscriber] == list(enumerate(sent))
        publishing.result()


def test_a_slow_subscriber_learns_what_it_missed(name: str) -> None:
    with Publisher(name, depth=4) as publisher, Subscriber(name) as subscriber:
        with pytest.raises(tautline.TimedOut):
            subscriber.recv(timeout=0.001)
        for number in range(10):
            publisher.publish(np.array([number, 7]))
        sample = subscriber.recv(into := np.zeros(3, int))
        assert (sample.missed, sample.len, list(into)) == (6, 16, [6, 7, 0])
        with pytest.raises(tautline.Truncated, match="16 bytes"):
            subscriber.recv(bytearray(8))
        with pytest.raises(tautline.Invalid, match="max_len"):
            publisher.publish(bytes(5000))
    with pytest.raises(tautline.Invalid, match="closed"):
        subscriber.recv()


def test_a_killed_publisher_is_not_a_clean_end(name: str) -> None:
    with child(
        "publisher = tautline.Publisher(sys.argv[1]); publisher.wait_for_subscribers(2)", name
    ):
        subscriber = Subscriber(name, timeout=PATIENCE)
    with pytest.raises(tautline.Ended, match="died"):
        list(subscriber)


def test_tasks_lose_nothing_by_being_cancelled(name: str) -> None:
    publisher = tautline.AsyncPublisher(Publisher(name, depth=2, slow="wait"))
    subscriber = tautline.AsyncSubscriber(Subscriber(name))

    async def publish() -> None:
        with publisher.publisher:
            await publisher.wait_for_subscribers(1)
            for number in range(20):
                await publisher.publish(bytes([number]))

    async def test() -> None:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(subscriber.recv(), 0.005)
        publishing = asyncio.create_task(publish())
        await subscriber.recv(first := bytearray(b"x"))
        assert [first, *[it.data async for it in subscriber]] == [bytes([n]) for n in range(20)]
        await publishing

    asyncio.run(asyncio.wait_for(test(), PATIENCE))
