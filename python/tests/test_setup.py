import doctest
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest
from support import PATIENCE, Pair, child, output

import tautline

ROOT = Path(__file__).parents[2]


def test_a_route_and_a_report_name_the_provider(pair: Pair) -> None:
    here, peer, _ = pair
    assert here.report.local
    assert here.route(peer).provider == here.report.local.provider
    verdicts = {it.provider: it.verdict for it in here.report.candidates}
    assert sorted([verdicts["shm"], verdicts["tcp"]]) == ["excluded", "selected"]


def test_selection_explains_a_failure() -> None:
    assert tautline.select(providers=["shm", "tcp"]).failure is None
    assert tautline.select(providers="tcp", device="nonesuch0").failure
    with pytest.raises(tautline.NoProvider, match="nonesuch0") as caught:
        tautline.Endpoint(providers="tcp", device="nonesuch0")
    assert caught.value.report.failure


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"provider": "shm"}, TypeError, "'provider'"),
        ({"providers": "tpc"}, tautline.Error, "tpc"),
        ({"wait": "nap"}, ValueError, "spin, adaptive, block"),
        ({"require": "magic"}, ValueError, "unknown capability"),
        ({"timeout": float("nan")}, ValueError, "seconds"),
        ({"unexpected_limit": "1M"}, TypeError, "unexpected_limit"),
    ],
)
def test_a_bad_setting_is_named(options: Any, error: type[Exception], words: str) -> None:
    with pytest.raises(error, match=words):
        tautline.Endpoint(**options)


def test_ranks_pass_a_message_round() -> None:
    assert tautline.Job.from_env() is None
    program = """
        with tautline.Job.from_env() as job, tautline.Endpoint() as endpoint:
            addresses = job.all_gather(endpoint.address)
            endpoint.send(endpoint.peer(addresses[(job.rank + 1) % job.size]), job.rank)
            tag = endpoint.recv(None).tag
            job.publish(b"%d" % tag)
            print(tag, job.fetch(0).decode())
            job.barrier()
    """
    with socket.socket() as reservation, ExitStack() as stack:
        # A bound port is given to nobody else, and with this option rank 0 may still listen on it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        job = {
            "TAUTLINE_RENDEZVOUS": f"127.0.0.1:{reservation.getsockname()[1]}",
            "TAUTLINE_SIZE": "3",
        }
        ranks = [stack.enter_context(child(program, TAUTLINE_RANK=rank, **job)) for rank in "012"]
        assert [output(rank) for rank in ranks] == ["2 2", "0 2", "1 2"]


def test_the_example() -> None:
    command = [sys.executable, str(ROOT / "python/examples/kv_cache.py")]
    assert subprocess.check_output(command, timeout=PATIENCE).count(b"in place") == 4


def test_the_manual() -> None:
    assert doctest.testmod(tautline) == (0, 1)
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert programs
    for program in programs:
        exec(program, {})  # noqa: S102
