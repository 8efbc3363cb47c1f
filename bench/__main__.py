"""Runs benchmarks on the device at hand, checks each result, and says if its target is met."""

import argparse
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import (
    case,
    cases,
    cliffs,
    families,
    graphs,
    measure,
    memory,
    prompts,
    replays,
    routes,
    stand_in,
    startup,
    tokens,
    trainer,
    writing,
)
from bench.case import Row

_TIMED = {
    f.__name__: f for f in (cases.large, cases.odd, cases.small, writing.writing, stand_in.stand_in)
}
_OTHER: dict[str, Any] = {
    "memory": memory,
    "tokens": tokens,
    "replays": replays,
    "prompts": prompts,
    "families": families,
    "trainer": trainer,
    "graphs": graphs,
    "routes": routes,
    "cliffs": cliffs,
    "startup": startup,
}
_DEFAULT = ["large", "small", "memory"]


def _runs(suite: str, options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Row]]]:
    if suite == "cliffs":
        yield from cliffs.runs(options.device, options.seed)
    elif suite in ("tokens", "replays", "graphs"):
        yield from _OTHER[suite].runs(options.device, "compile" not in options.skip_peer)
    elif suite in _OTHER:
        yield from _OTHER[suite].runs(options.device)
    else:
        for one in _TIMED[suite](options.device):
            yield one.name, partial(case.run, one, options.device, options.skip_peer)


def _machine(device: str) -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "processor": processor[1] if processor else os.uname().machine,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "copy_gb_per_s": round(measure.copy_bandwidth(device) / 1e3, 1),
    }


def _parse() -> argparse.Namespace:
    suites = [*_TIMED, *_OTHER]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        help=f"any of {', '.join(suites)}, or all (default: {' '.join(_DEFAULT)})",
    )
    parser.add_argument(
        "-k", "--only", default="", help="a regular expression that names must match"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--skip-peer", action="append", default=[], help="such as compile or cub")
    parser.add_argument("--seed", type=int, default=0, help="of the cliffs sweep")
    parser.add_argument("--out", type=Path, help="a folder for the results, one file a suite")
    options = parser.parse_args()
    options.suites = suites if options.suites == ["all"] else options.suites or _DEFAULT
    if unknown := set(options.suites) - set(suites):
        parser.error(f"no such suite: {', '.join(unknown)}. To pick cases by name, use -k.")
    return options


def _store(path: Path, machine: dict[str, Any], rows: list[Row], keeps_others: bool) -> None:
    """Writes one row a line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    others = json.loads(path.read_text())["rows"] if keeps_others and path.exists() else []
    lines = ",\n".join(map(json.dumps, {row["name"]: row for row in others + rows}.values()))
    path.write_text(f'{{"machine": {json.dumps(machine)}, "rows": [\n{lines}\n]}}\n')


def main() -> None:
    options = _parse()
    machine = _machine(options.device)
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    verdicts = []
    for suite in options.suites:
        print(f"\n{suite}")
        describe = _OTHER.get(suite, case).describe
        rows = []
        for name, run in _runs(suite, options):
            if re.search(options.only, name):
                row: Row = {"name": name} | run()
                rows.append(row)
                verdict = "" if row["met"] is None else "met" if row["met"] else "MISSED"
                print(f"{name:42} {describe(row)}  {row['target'] or ''} {verdict}", flush=True)
        verdicts += [row["met"] for row in rows if row["met"] is not None]
        if options.out and rows:
            path = options.out / options.device / f"{suite}.json"
            conditions = machine | ({"seed": options.seed} if suite == "cliffs" else {})
            _store(path, conditions, rows, keeps_others=bool(options.only))
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met")


if __name__ == "__main__":
    main()
