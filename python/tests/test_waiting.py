import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import LONG, PATIENCE, Pair, child, noise, output

import tautline


def test_threads_share_an_endpoint_while_others_wait_in_it(pair: Pair) -> None:
    here, peer, there = pair
    lengths = [8, 70_000, 1, 600_000] * 3

    def echo(tag: int) -> None:
        into = bytearray(max(lengths))
        for _ in lengths:
            message = there.recv(tag, into)
            there.send(message.peer, tag, memoryview(into)[: message.len])

    def ask(tag: int) -> None:
        for length in lengths:
            here.send(peer, tag, sent := noise(length, tag))
            here.recv(tag, into := bytearray(here.probe(tag).len))
            assert into == sent.tobytes()

    with ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(role, tag) for role in (echo, ask) for tag in range(4)]:
            future.result()


def test_closing_ends_the_waits_of_other_threads(pair: Pair) -> None:
    here = pair[0]
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(here.recv, 7), pool.submit(here.probe, 7)]
        time.sleep(0.05)
        here.close()
        for wait in waits:
            with pytest.raises(tautline.Invalid, match="closed"):
                wait.result()


def test_both_sides_may_send_before_they_receive(pair: Pair) -> None:
    def swap(endpoint: tautline.Endpoint, other: tautline.Endpoint) -> int:
        endpoint.send(endpoint.peer(other.address), 7, noise(LONG))
        return endpoint.recv(7, bytearray(LONG)).len

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(swap, pair[::2], pair[::-2])) == [LONG, LONG]


def test_a_deadlock_is_an_error() -> None:
    def flood(endpoint: tautline.Endpoint, other: tautline.Endpoint) -> None:
        peer = endpoint.peer(other.address)
        try:
            endpoint.send(peer, 7, noise(LONG), timeout=PATIENCE / 2)
        finally:
            endpoint.abort(peer)

    ends = [tautline.Endpoint(unexpected_limit=1 << 20) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        floods = [pool.submit(flood, *ends), pool.submit(flood, *reversed(ends))]
        assert tautline.Deadlock in [type(it.exception()) for it in floods]


@pytest.mark.parametrize(
    "call",
    [
        "endpoint.recv(7)",
        "endpoint.post_recv(7).wait()",
        "endpoint.probe(7)",
        "endpoint.next_event()",
        "tautline.Subscriber(f'topic {os.getpid()}')",
        "publisher = tautline.Publisher(name := str(os.getpid())); tautline.Subscriber(name).recv()",
        "endpoint.send(endpoint.peer(idle.address), 7, bytes(1 << 24))",
        "endpoint.dial(idle.listen('127.0.0.1:0'), timeout=float('inf'))",
        "tautline.Job.rendezvous(idle.listen('127.0.0.1:0'), 1, 2)",
    ],
)
def test_ctrl_c_ends_a_wait(call: str) -> None:
    program = f"""
        import os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        endpoint, idle = tautline.Endpoint(), tautline.Endpoint(progress="manual")
        try:
            print(flush=True)
            {call}
        except KeyboardInterrupt:
            endpoint.send(endpoint.peer(endpoint.address), 8, b"alive")
            print(endpoint.recv(8, bytearray(5)).len, flush=True)
            os._exit(0)
    """
    with child(program) as process:
        assert process.stdout and process.stdout.readline()
        while Path(f"/proc/{process.pid}/stat").read_text().split()[2] == "R":
            time.sleep(0.001)
        process.send_signal(signal.SIGINT)
        assert output(process) == "5"


def test_a_silent_peer_is_logged_before_it_is_given_up(capfd: pytest.CaptureFixture[str]) -> None:
    program = """
        import signal
        endpoint = tautline.Endpoint()
        endpoint.send(endpoint.peer(sys.argv[1]), 7, until="matched")
        signal.raise_signal(signal.SIGSTOP)
    """
    with (
        tautline.Endpoint(unreachable_after=2, timeout=PATIENCE) as endpoint,
        child(program, endpoint.address) as process,
    ):
        with pytest.raises(tautline.PeerGone):
            endpoint.recv(8, source=endpoint.recv(7).peer)
        warnings = [line for line in capfd.readouterr().err.splitlines() if "is waited for" in line]
        assert len(warnings) == 1 and f"pid {process.pid}" in warnings[0]


def test_a_message_that_came_with_the_signal_is_kept(pair: Pair) -> None:
    here, peer, there = pair

    def interrupt(*_: object) -> None:
        here.send(peer, 7, b"hello", until="delivered")
        raise InterruptedError

    before = signal.signal(signal.SIGALRM, interrupt)
    with pytest.raises(InterruptedError):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        there.recv(7, bytearray(8))
    signal.signal(signal.SIGALRM, before)
    assert there.probe(7).len == 5
    assert (there.recv(7, into := bytearray(5)).len, into) == (5, b"hello")
