import pickle

import numpy as np
import pytest
from support import LONG, PATIENCE, Pair, child, noise, output

import tautline


@pytest.mark.parametrize("length", [0, 1, 8, 4097, 65537, LONG])
def test_a_message_arrives_whole(pair: Pair, length: int) -> None:
    here, peer, there = pair
    sent, into = noise(length), np.zeros(length + 3, np.uint8)
    request = there.post_recv(2**64 - 1, into)
    here.send(peer, 2**64 - 1, sent, data=42)
    message = request.wait()
    assert (message.len, message.tag, message.data) == (length, 2**64 - 1, 42)
    assert there.address_of(message.peer) == here.address
    assert into.tobytes() == sent.tobytes() + bytes(3)


def test_filters(pair: Pair) -> None:
    here, peer, there = pair
    itself = there.peer(there.address)
    for tag in 0x107, 0x208, 0x309:
        here.send(peer, tag, until="delivered")
    there.send(itself, 0x107, noise(LONG))
    assert there.probe(0x107, source=itself).len == LONG
    assert there.recv(0x107, bytearray(LONG), source=itself).peer == itself
    assert there.recv(0x200, ignore=0xFF).tag == 0x208
    assert [there.recv(None).tag for _ in range(2)] == [0x107, 0x309]


def test_a_short_buffer_gives_the_start_and_the_length(pair: Pair) -> None:
    here, peer, there = pair
    here.send(peer, 7, b"hello")
    with pytest.raises(tautline.Truncated, match="use a larger buffer") as caught:
        there.recv(7, into := bytearray(2))
    assert (caught.value.message.len, into) == (5, b"he")


def test_a_receive_that_times_out_loses_nothing(pair: Pair) -> None:
    here, peer, there = pair
    with pytest.raises(TimeoutError, match="nothing was lost"):
        there.recv(7, stale := bytearray(5), timeout=0.01)
    request = there.post_recv(7, into := bytearray(5))
    with pytest.raises(tautline.TimedOut):
        request.wait(0)
    here.send(peer, 7, b"hello")
    assert (request.wait().len, into, stale) == (5, b"hello", bytes(5))


def test_cancelling(pair: Pair) -> None:
    request = pair[2].post_recv(7)
    assert not request.done()
    assert request.cancel()
    with pytest.raises(tautline.Cancelled):
        request.wait()


def test_a_flush_reports_a_dropped_request() -> None:
    # With manual progress, it cannot fail before it has been dropped.
    with (
        tautline.Endpoint(progress="manual", timeout=PATIENCE) as here,
        tautline.Endpoint() as there,
    ):
        peer = here.peer(there.address)
        here.post_put(peer, 1234, b"x")
        with pytest.raises(tautline.Denied, match="no window"):
            here.flush(peer)
        here.flush(peer)


@pytest.mark.parametrize(
    "form", [str, bytes, lambda it: pickle.loads(pickle.dumps(it)), lambda it: f" {it}\r\n"]
)
def test_an_address_travels_in_any_form(form: object) -> None:
    assert callable(form)
    with tautline.Endpoint() as endpoint:
        assert endpoint.peer(form(endpoint.address)) == endpoint.peer(endpoint.address)
        assert str(endpoint.address) not in repr(endpoint.address)


def test_a_peer_of_another_endpoint_is_refused(pair: Pair) -> None:
    _, peer, there = pair
    with pytest.raises(ValueError, match="another endpoint"):
        there.send(peer, 7)


def test_a_killed_peer_is_an_error_that_pickles() -> None:
    program = """
        endpoint = tautline.Endpoint()
        endpoint.send(endpoint.peer(sys.argv[1]), 7)
        endpoint.recv(8)
    """
    with tautline.Endpoint(timeout=PATIENCE) as endpoint:
        with child(program, endpoint.address):
            peer = endpoint.recv(7).peer
        with pytest.raises(tautline.PeerGone) as caught:
            endpoint.recv(7, source=peer)
        assert caught.value.peer == peer
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
        events = [endpoint.next_event() for _ in range(2)]
        assert [(it.kind, it.peer) for it in events] == [("arrived", peer), ("gone", peer)]


def test_what_was_sent_arrives_without_a_close() -> None:
    program = """
        endpoint = tautline.Endpoint(providers="tcp")
        endpoint.post_send(endpoint.peer(sys.argv[1]), 7, b"last" * 100_000)
    """
    with (
        tautline.Endpoint(timeout=PATIENCE) as endpoint,
        child(program, endpoint.address) as process,
    ):
        endpoint.recv(7, into := bytearray(400_000))
        assert (into, output(process)) == (b"last" * 100_000, "")


def test_a_closed_endpoint_says_so(pair: Pair) -> None:
    here, peer, _ = pair
    request = here.post_recv(7)
    here.close()
    with pytest.raises(tautline.Cancelled):
        request.wait()
    with pytest.raises(tautline.Invalid, match="closed"):
        here.send(peer, 7)


def test_a_forked_child_is_told_to_open_its_own() -> None:
    program = """
        import os
        with tautline.Endpoint() as endpoint:
            if os.fork() == 0:
                try:
                    endpoint.recv(7)
                except tautline.Invalid as error:
                    sys.exit(print(error))
            assert os.wait()[1] == 0
            endpoint.send(endpoint.peer(endpoint.address), 7)
            endpoint.recv(7)
    """
    with child(program, PYTHONWARNINGS="ignore") as process:
        assert "a forked child must open its own" in output(process)


def test_dialling() -> None:
    with tautline.Endpoint(timeout=PATIENCE) as server, tautline.Endpoint() as client:
        place = server.listen("127.0.0.1:0", token="secret")
        with pytest.raises(tautline.DialFailed, match="token"):
            client.dial(place, token="guess")
        client.send(client.dial(place, token="secret\n"), 7, b"hi")
        assert server.recv(7, bytearray(2)).len == 2
        server.close()
        with pytest.raises(ConnectionError, match="check that the server is running"):
            client.dial(place, timeout=0.05)
