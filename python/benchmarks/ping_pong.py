"""Prints the one-way latency of 8 bytes, in seconds, as JSON. Run it as two ranks of an MPI job."""

import json
import os
import statistics
import time

from mpi4py import MPI

import tautline

TRIPS = 20_000
BATCHES = 15


def main() -> None:
    world = MPI.COMM_WORLD
    rank, other = world.rank, 1 - world.rank
    # The launcher may have bound the ranks already.
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[rank % len(cpus)]})
    endpoint = tautline.Endpoint()
    peer = endpoint.peer(world.allgather(endpoint.address)[other])
    out, back = bytearray(b"rank %d.." % rank), bytearray(8)

    def by_mpi4py() -> None:
        for _ in range(TRIPS):
            if rank == 0:
                world.Send(out, other, 7)
                world.Recv(back, other, 7)
            else:
                world.Recv(back, other, 7)
                world.Send(out, other, 7)

    def by_tautline() -> None:
        for _ in range(TRIPS):
            if rank == 0:
                endpoint.send(peer, 7, out)
                endpoint.recv(7, back)
            else:
                endpoint.recv(7, back)
                endpoint.send(peer, 7, out)

    rival = f"mpi4py on {MPI.get_vendor()[0]}"
    times: dict[str, list[float]] = {"tautline": [], rival: []}
    for _ in range(BATCHES):
        for name, play in ("tautline", by_tautline), (rival, by_mpi4py):
            back[:] = bytes(8)
            world.Barrier()
            began = time.perf_counter()
            play()
            times[name].append((time.perf_counter() - began) / TRIPS / 2)
            assert back == b"rank %d.." % other
    endpoint.close()
    if rank == 0:
        print(json.dumps({name: statistics.median(each) for name, each in times.items()}))


if __name__ == "__main__":
    main()
