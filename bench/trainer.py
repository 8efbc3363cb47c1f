"""A run of TRL from start to end, in a process of its own: as it is, and under `torchmask run`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

from bench import models
from bench.case import Row

_FLAGS = {"stock": None, "patched": "--skip-padding", "graphs": "--cuda-graphs"}


def _train(flag: str | None) -> Row:
    launcher = ["-m", "torchmask", "run", flag] if flag else []
    with tempfile.TemporaryDirectory() as folder:
        models.llama_config().save_pretrained(folder)
        output = subprocess.check_output([sys.executable, *launcher, "-m", "bench.sft", folder])
    figures: Row = json.loads(output.splitlines()[-1])
    return figures


def _compare() -> Row:
    runs = {name: _train(flag) for name, flag in _FLAGS.items()}
    met = runs["graphs"]["seconds"] <= 0.6 * runs["patched"]["seconds"]
    return {"runs": runs, "target": "<= 0.6x patched", "met": met}


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    if device == "cuda":
        yield "SFTTrainer, 4 rows", _compare


def describe(row: Row) -> str:
    return "; ".join(
        f"{n} {run['seconds']} s, loss {run['loss']}" for n, run in row["runs"].items()
    )
