"""Times Tautline beside mpi4py, NIXL and Mooncake. `benches/python` installs them and runs this."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from movers import MOVERS, Pool, Rows

ROUNDS = 9
PATIENCE = 120


@dataclass(frozen=True)
class Case:
    count: int
    page_size: int
    over_tcp: bool
    goal: float

    def __str__(self) -> str:
        return f"{self.count} pages of {self.page_size / 1024:g} KiB" + ", TCP" * self.over_tcp

    def pool(self) -> Pool:
        """Half of it is moved each time."""
        return np.full((2 * self.count, self.page_size // 8), 0, np.uint64)

    def pages(self, number: int) -> Rows:
        order = np.random.default_rng(number).permutation
        return np.column_stack([order(2 * self.count)[: self.count] for _side in range(2)])


CASES = {
    "long": Case(4096, 32768, False, 2),
    "short": Case(20000, 2048, False, 5),
    "long-tcp": Case(4096, 32768, True, 1.5),
    "short-tcp": Case(20000, 2048, True, 1.5),
}


def own(library: str, case: Case, writer: Connection, results: Connection) -> None:
    """Makes no call into the library while pages arrive, and checks the last round's."""
    pool = case.pool()
    mover = MOVERS[library]("owner", pool, case.over_tcp)
    writer.send(mover.card())
    times = writer.recv()
    local, remote = case.pages(ROUNDS).T
    assert (pool[remote] == local[:, None] + 1).all(), f"{library} delivered wrong bytes"
    results.send(statistics.median(times))
    time.sleep(PATIENCE)


def write(library: str, case: Case, owner: Connection) -> None:
    pool = case.pool()
    pool += np.arange(1, len(pool) + 1, dtype=np.uint64)[:, None]
    mover = MOVERS[library]("writer", pool, case.over_tcp)
    mover.connect(owner.recv())
    times = []
    for number in range(ROUNDS + 1):
        pages = case.pages(number)
        began = time.perf_counter()
        mover.write(pages)
        times.append(time.perf_counter() - began)
    # The first round connects.
    owner.send(times[1:])
    time.sleep(PATIENCE)


def time_pages(library: str, case: Case) -> float | None:
    """`None` if the library fails, which the failing process has then explained."""
    context = multiprocessing.get_context("spawn")
    (to_writer, to_owner), (results, report) = context.Pipe(), context.Pipe()
    sides = [
        context.Process(target=own, args=(library, case, to_writer, report)),
        context.Process(target=write, args=(library, case, to_owner)),
    ]
    for side in sides:
        side.start()
    multiprocessing.connection.wait([results, *(side.sentinel for side in sides)], PATIENCE)
    seconds: float | None = results.recv() if results.poll() else None
    for side in sides:
        side.kill()
        side.join()
    return seconds


def time_ping_pong(prefix: Path) -> dict[str, float | None]:
    """On the MPI library under that prefix."""
    script = Path(__file__).with_name("ping_pong.py")
    command = [str(prefix / "bin/mpiexec"), "-n", "2", sys.executable, str(script)]
    environment = os.environ | {"MPI4PY_LIBMPI": str(prefix / "lib")}
    return dict(json.loads(subprocess.check_output(command, env=environment, timeout=PATIENCE)))


def show(title: str, times: dict[str, float | None], unit: str, goal: float) -> None:
    scale = {"ms": 1e3, "ns": 1e9}[unit]
    cells = [
        f"{name} {t * scale:.1f} {unit}" if t else f"{name} failed" for name, t in times.items()
    ]
    ours = times.pop("tautline") or sys.exit(f"{title}: tautline failed")
    best = min(filter(None, times.values()), default=None)
    ratio = f"{best / ours:.2f}x as fast" if best else "no ratio"
    print(f"{title:<26} {ratio} (goal {goal:g}x): {', '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=["ping-pong", *CASES])
    parser.add_argument("--without", action="append", choices=["NIXL", "Mooncake"], default=[])
    parser.add_argument("--mpi", action="append", type=Path, default=[], metavar="PREFIX")
    arguments = parser.parse_args()
    for name in arguments.case or ["ping-pong", *CASES]:
        if case := CASES.get(name):
            libraries = [it for it in MOVERS if it not in arguments.without]
            show(str(case), {it: time_pages(it, case) for it in libraries}, "ms", case.goal)
        else:
            for prefix in arguments.mpi:
                show("8-byte ping-pong", time_ping_pong(prefix), "ns", 2)


if __name__ == "__main__":
    main()
