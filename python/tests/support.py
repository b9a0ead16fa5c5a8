"""What the tests share."""

import os
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

import tautline

# Only a test that is failing waits this long.
PATIENCE = 60
# A message of this length waits for its receive.
LONG = 3 << 20

# An endpoint, its handle for a second one, and that second one.
Pair = tuple[tautline.Endpoint, tautline.Peer, tautline.Endpoint]


def noise(length: int, seed: int = 0) -> NDArray[np.uint8]:
    return np.random.default_rng(seed).integers(0, 256, length, np.uint8)


def is_held(buffer: bytearray) -> bool:
    """A bytearray cannot change its size while it is exported."""
    try:
        buffer.append(0)
    except BufferError:
        return True
    buffer.pop()
    return False


@contextmanager
def child(program: str, *arguments: object, **variables: str) -> Iterator[subprocess.Popen[str]]:
    """Runs a program that has `sys` and `tautline` imported, and kills it afterwards."""
    source = "import sys, tautline\n" + textwrap.dedent(program)
    command = [sys.executable, "-P", "-c", source, *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output(process: subprocess.Popen[str]) -> str:
    text, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    return text.strip()
