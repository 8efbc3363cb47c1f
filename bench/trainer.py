"""A run of TRL from start to end, in a process of its own: as it is, and under `torchmask run`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

from bench import models
from bench.case import Row

_RUN = ["-m", "torchmask", "run", "--skip-padding"]
_CONTESTANTS = {
    "stock": ([], "random"),
    "stock, sorted by length": ([], "group_by_length"),
    "`run --skip-padding`": (_RUN, "random"),
}


def _train(launcher: list[str], sampling: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        models.llama_config().save_pretrained(folder)
        command = [sys.executable, *launcher, "-m", "bench.sft", folder, sampling]
        start = time.perf_counter()
        output = subprocess.check_output(command, text=True)
    row: Row = json.loads(output.splitlines()[-1])
    return row | {"seconds": round(time.perf_counter() - start, 1), "target": None, "met": None}


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    for name, contestant in _CONTESTANTS.items() if device == "cuda" else ():
        yield name, partial(_train, *contestant)


def describe(row: Row) -> str:
    return (
        f"{row['seconds']} s, of which training {row['training_seconds']}; "
        f"{row['peak_bytes'] / 2**30:.1f} GiB; loss {row['loss']}"
    )
