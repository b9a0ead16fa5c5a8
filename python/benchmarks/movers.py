"""Each library's quickest documented way to write scattered pages into another process's pool."""

import os
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Pool = NDArray[np.uint64]
Rows = NDArray[np.int64]


class Mover(Protocol):
    """One side. Its pool has a row for each page, and is registered before anything is timed."""

    def __init__(self, name: str, pool: Pool, over_tcp: bool) -> None: ...
    def card(self) -> Any:
        """What the other side needs to reach the pool."""

    def connect(self, card: Any) -> None: ...
    def write(self, pages: Rows) -> None:
        """Moves rows of (local page, remote page), and returns when they are in place."""


class Tautline:
    def __init__(self, name: str, pool: Pool, over_tcp: bool) -> None:
        import tautline

        self.endpoint = tautline.Endpoint(providers="tcp" if over_tcp else None)
        self.pool, self.page_size = tautline.Region(pool), pool[0].nbytes

    def card(self) -> Any:
        return self.endpoint.address, self.endpoint.register(self.pool)

    def connect(self, card: Any) -> None:
        self.peer, self.key = self.endpoint.peer(card[0]), card[1]

    def write(self, pages: Rows) -> None:
        self.endpoint.put(self.peer, self.key, self.pool, pages=pages, page_size=self.page_size)


class Nixl:
    def __init__(self, name: str, pool: Pool, over_tcp: bool) -> None:
        if over_tcp:
            os.environ.update(UCX_TLS="tcp,self", UCX_NET_DEVICES="lo")
        from nixl_cu13 import nixl_agent

        self.agent, self.pool = nixl_agent(name), pool
        self.agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")

    def card(self) -> Any:
        return self.agent.get_agent_metadata(), self.pool.ctypes.data

    def connect(self, card: Any) -> None:
        def prepare(agent: str, start: int) -> Any:
            size = self.pool[0].nbytes
            pages = [(start + page * size, size, 0) for page in range(len(self.pool))]
            return self.agent.prep_xfer_dlist(agent, pages, "DRAM")

        self.local = prepare("NIXL_INIT_AGENT", self.pool.ctypes.data)
        self.remote = prepare(self.agent.add_remote_agent(card[0]), card[1])

    def write(self, pages: Rows) -> None:
        local, remote = np.ascontiguousarray(pages.T, dtype=np.int32)
        handle = self.agent.make_prepped_xfer("WRITE", self.local, local, self.remote, remote)
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        assert state == "DONE", state
        handle.release()


class Mooncake:
    """Between two processes' own arrays it has only TCP."""

    def __init__(self, name: str, pool: Pool, over_tcp: bool) -> None:
        # Its queue would refuse a list of more than 1,024 pages.
        os.environ.update(
            MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER="65535",
            MC_TCP_ENABLE_CONNECTION_POOL="1",
            MC_LOG_LEVEL="ERROR",
        )
        from mooncake.engine import TransferEngine

        self.engine, self.pool = TransferEngine(), pool
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(pool.ctypes.data, pool.nbytes) == 0

    def card(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.pool.ctypes.data

    def connect(self, card: Any) -> None:
        self.target, self.start = card

    def write(self, pages: Rows) -> None:
        size = self.pool[0].nbytes
        local, remote = (pages * size + [self.pool.ctypes.data, self.start]).T.tolist()
        status = self.engine.batch_transfer_sync_write(
            self.target, local, remote, [size] * len(pages)
        )
        assert status == 0, status


MOVERS: dict[str, type[Mover]] = {"tautline": Tautline, "NIXL": Nixl, "Mooncake": Mooncake}
