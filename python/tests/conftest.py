from collections.abc import Iterator

import pytest
from support import PATIENCE, Pair

import tautline


@pytest.fixture(params=["shm", "tcp"])
def pair(request: pytest.FixtureRequest) -> Iterator[Pair]:
    with (
        tautline.Endpoint(providers=request.param, timeout=PATIENCE) as here,
        tautline.Endpoint(providers=request.param, timeout=PATIENCE) as there,
    ):
        yield here, here.peer(there.address), there
