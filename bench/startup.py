"""The cost of the first call: with an empty cache, and with a full one."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

from bench.case import Row

_WARM_START = """
import sys, time, torch
x = torch.ones(8, device=sys.argv[1]) + 1
start = time.perf_counter()
import torchmask
torchmask.dropout(x).tolist()
print(time.perf_counter() - start)
"""


def _row(seconds: float, limit: float) -> Row:
    return {"seconds": round(seconds, 3), "target": f"< {limit:g} s", "met": seconds < limit}


def _cold(device: str) -> Row:
    """With a GPU, the target is for 16 cores, and without one for 2."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "torchmask", "build", *["--only=cpu"] * (device == "cpu")]
        start = time.perf_counter()
        environment = os.environ | {"TORCH_EXTENSIONS_DIR": cache, "CCACHE_DISABLE": "1"}
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return _row(time.perf_counter() - start, 75 if device == "cuda" else 80)


def _warm(device: str) -> Row:
    command = [sys.executable, "-c", _WARM_START, device]
    return _row(statistics.median(float(subprocess.check_output(command)) for _ in range(3)), 0.3)


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    yield (
        f"cold build of {'both libraries' if device == 'cuda' else 'the CPU library'}",
        partial(_cold, device),
    )
    yield "import and first call, from the cache", partial(_warm, device)


def describe(row: Row) -> str:
    return f"{row['seconds']:7.2f} s"
