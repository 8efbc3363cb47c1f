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


def _cold(library: str) -> Row:
    """The limits are for two cores. The CUDA library is built for one architecture."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "torchmask", "build", f"--only={library}"]
        settings = {
            "TORCH_EXTENSIONS_DIR": cache,
            "TORCH_CUDA_ARCH_LIST": "9.0",
            "CCACHE_DISABLE": "1",
        }
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)
        return _row(time.perf_counter() - start, 165 if library == "cuda" else 80)


def _warm(device: str) -> Row:
    command = [sys.executable, "-c", _WARM_START, device]
    return _row(statistics.median(float(subprocess.check_output(command)) for _ in range(3)), 0.3)


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    yield "first build of the main library", partial(_cold, "cpu")
    yield "first build of the CUDA library", partial(_cold, "cuda")
    yield "import and first call, with nothing to build", partial(_warm, device)


def describe(row: Row) -> str:
    return f"{row['seconds']:7.2f} s"
