"""A run of TRL from start to end, in a process of its own: as it is, and under `torchmask run`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from bench import models
from bench.case import Row

_RUN = ["-m", "torchmask", "run", "--skip-padding"]
_CONTESTANTS = {
    "stock": ([], "random"),
    "stock, sorted by length": ([], "group_by_length"),
    "`run --skip-padding`": (_RUN, "random"),
    "`run --skip-padding`, sorted by length": (_RUN, "group_by_length"),
}
# The model, the number of examples, and the size of a batch.
_SIZES: dict[str, tuple[Callable[[], Any], int, int]] = {
    "cuda": (models.llama_config, 1280, 32),
    "cpu": (models.small_llama_config, 256, 8),
}


def _train(device: str, launcher: list[str], sampling: str, small_batch: int = 0) -> Row:
    config, examples, batch = _SIZES[device]
    examples, batch = (examples // 2, small_batch) if small_batch else (examples, batch)
    with tempfile.TemporaryDirectory() as folder:
        config().save_pretrained(folder)
        options = {"device": device, "sampling": sampling, "examples": examples, "batch": batch}
        flags = (f"--{name}={value}" for name, value in options.items())
        command = [sys.executable, *launcher, "-m", "bench.sft", folder, *flags]
        start = time.perf_counter()
        output = subprocess.check_output(command, text=True)
    row: Row = json.loads(output.splitlines()[-1])
    return row | {"seconds": round(time.perf_counter() - start, 1), "target": None, "met": None}


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    for name, contestant in _CONTESTANTS.items():
        yield name, partial(_train, device, *contestant)
    for flag in ("--skip-padding", "--cuda-graphs") if device == "cuda" else ():
        yield f"`run {flag}`, 4 rows", partial(_train, device, [*_RUN[:-1], flag], "random", 4)


def describe(row: Row) -> str:
    return (
        f"{row['seconds']} s, of which training {row['training_seconds']}; "
        f"{row['peak_bytes'] / 2**30:.1f} GiB; loss {row['loss']}"
    )
