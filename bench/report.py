"""Writes stored results into the manual: the tables of three pages.

A table goes between the lines `<!-- DEVICE SUITE -->` and `<!-- end -->`. A regular expression
after the suite picks rows by name. The README's tables start with `<!-- headline NAME -->`.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from bench import headlines, tables
from bench.case import Row

PAGES = ["README.md", "docs/performance.md", "bench/results/README.md"]

_MARKED = re.compile(r"(<!-- (\w+) (\w+) ?(.*?) -->)[\s\S]*?<!-- end -->")
_HEADLINES = {"programs": headlines.table_of_programs, "ops": headlines.table_of_ops}


def _hardware(machine: dict[str, Any]) -> str:
    host = f"{machine['threads']} threads of an {machine['processor']}"
    where = host if machine["device"] == "CPU" else machine["device"]
    return f"{where}, torch {machine['torch']}, copy at {machine['copy_gb_per_s']:,.0f} GB/s"


def write(results: Path, checkout: Path) -> None:
    def load(device: str, suite: str) -> Any:
        return json.loads((results / device / f"{suite}.json").read_text())

    def find(suite: str, name: str) -> Row:
        rows: dict[str, Row] = {row["name"]: row for row in load("cuda", suite)["rows"]}
        return rows[name]

    def fill(match: re.Match[str]) -> str:
        marker, device, suite, pattern = match.groups()
        if device == "headline":
            return f"{marker}\n{_HEADLINES[suite](find)}\n<!-- end -->"
        stored = load(device, suite)
        table = tables.OF_SUITE[suite]([r for r in stored["rows"] if re.search(pattern, r["name"])])
        return f"{marker}\n{_hardware(stored['machine'])}:\n\n{table}\n<!-- end -->"

    for page in (checkout / name for name in PAGES):
        page.write_text(_MARKED.sub(fill, page.read_text()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the folder given to `python -m bench --out`")
    parser.add_argument("checkout", type=Path, help="the folder that holds the pages to rewrite")
    write(**vars(parser.parse_args()))
