"""Writes stored results into the docs: the tables of two pages, and the chart.

The pages are the docs' performance.md, and the README.md beside the results.

A table goes between the lines `<!-- DEVICE SUITE -->` and `<!-- end -->`.
"""

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from bench import chart, cliffs, graphs
from bench.case import Row

_CHARTED = [
    "dropout bf16 fwd+bwd",
    "dropout_add bf16 fwd+bwd",
    "dropout_linear bf16 weight fwd+bwd",
    "masked_select bf16 50%",
    "masked_scatter bf16 50%",
    "masked_scatter rows fwd+bwd",
    "masked_fill causal bf16",
    "nonzero 1-D 50%",
    "unmask fp32 2 masks",
    "take clip, 256 B rows",
    "embedding fwd+bwd, Zipf ids, 8 KiB rows",
]


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def _verdict(row: Row) -> str:
    target = (row["target"] or "").replace("<=", "≤").replace(">=", "≥")
    return f"**missed:** {target}" if row["met"] is False else target


def _micros(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:.0f}"


def _against_peers(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        peers = row["peers_us"]
        best = min(peers, key=peers.get)
        return [
            row["name"],
            _micros(row["ours_us"]),
            _micros(peers["stock"]) if "stock" in peers else "",
            f"{_micros(peers[best])} ({best})",
            f"{row['speedup']:.2f}",
            *([f"{row['over_floor']:.2f}"] if has_floor else []),
            _verdict(row),
        ]

    has_floor = any("floor" in (row["target"] or "") for row in rows)
    header = ["Case", "Ours, µs", "Stock", "Best peer", "Speedup", *["Over floor"] * has_floor]
    return _table([*header, "Target"], map(cells, rows))


def _sweep(rows: list[Row]) -> str:
    """Rows are named by an op and then a point of the sweep."""
    points: dict[str, dict[str, str]] = {}
    for row in rows:
        op, point = row["name"].split(" ", 1)
        points.setdefault(point, {})[op] = f"{row['speedup']:.2f}"
    ops = list(next(iter(points.values())))
    return _table(["Speedup", *ops], ([point, *cells.values()] for point, cells in points.items()))


def _memory(rows: list[Row]) -> str:
    return _table(
        [f"Bytes, for {rows[0]['elements']:,} bf16 elements", "Ours", "Stock", "Target"],
        ([r["name"], f"{r['ours_bytes']:,}", f"{r['stock_bytes']:,}", _verdict(r)] for r in rows),
    )


def _models(rows: list[Row]) -> str:
    def change(row: Row, key: str, unit: float) -> str:
        stock, ours = row[f"stock_{key}"] / unit, row[f"ours_{key}"] / unit
        return f"{stock:.1f} → {ours:.1f} ({ours / stock - 1:+.1%})"

    columns = {"ms": 1, "saved_bytes": 2**30, "peak_bytes": 2**30}
    headers = {"ms": "Step, ms", "saved_bytes": "Saved, GiB", "peak_bytes": "Peak, GiB"}
    columns = {key: unit for key, unit in columns.items() if f"ours_{key}" in rows[0]}
    return _table(
        ["Stock → torchmask", *(headers[key] for key in columns), "Target"],
        ([r["name"], *(change(r, *c) for c in columns.items()), _verdict(r)] for r in rows),
    )


def _lora(rows: list[Row]) -> str:
    def cell(row: Row, key: str, unit: float) -> str:
        figures = (row[name][key] / unit for name in ("frozen", "stock", "ours") if name in row)
        return " / ".join(f"{x:,.0f}" if key == "launches" else f"{x:#.4g}" for x in figures)

    columns = {"ms": 1, "wall_ms": 1, "launches": 1, "peak_bytes": 2**30}
    return _table(
        [
            "Frozen / stock / torchmask",
            "Kernels, ms",
            "Wall, ms",
            "Launches",
            "Peak, GiB",
            "Target",
        ],
        ([r["name"], *(cell(r, *c) for c in columns.items()), _verdict(r)] for r in rows),
    )


def _tokens(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["ms"]))

    def cell(row: Row, name: str) -> str:
        if name not in row["ms"]:
            return ""
        return f"{row['ms'][name]:.1f}; {row['peak_bytes'][name] / 2**30:.1f}"

    return _table(
        ["Case", "Needed", *map(str.capitalize, names)],
        ([r["name"], f"{r['needed']:.2f}", *(cell(r, name) for name in names)] for r in rows),
    )


def _graphs(rows: list[Row]) -> str:
    names = [
        n for n in ("stock", "compiled", "CSR", "ours") if any(n in graphs.cells(r) for r in rows)
    ]
    return _table(
        ["Net, graph", *(name[0].upper() + name[1:] for name in names)],
        ([r["name"], *(graphs.cells(r).get(name, "") for name in names)] for r in rows),
    )


def _edges(rows: list[Row]) -> str:
    """Rows are named by a layer and then a variant. The first variant also times stock."""
    layers: dict[str, dict[str, Row]] = {}
    for row in rows:
        layer, variant = row["name"].split(": ")
        layers.setdefault(layer, {})[variant] = row

    def cells(layer: str) -> list[str]:
        first = next(iter(layers[layer].values()))
        passes = (
            f"**{r['passes']:.2f}**" if r["met"] is False else f"{r['passes']:.2f}"
            for r in layers[layer].values()
        )
        times = f"{first['ms']['stock']:.1f} → {first['ms']['ours']:.1f}"
        return [layer, times, *passes, (first["target"] or "").replace("<=", "≤")]

    variants = [variant.capitalize() for variant in next(iter(layers.values()))]
    return _table(["Layer", "Stock → ours, ms", *variants, "Target"], map(cells, layers))


def _routes(rows: list[Row]) -> str:
    ops = sorted(rows[0]["routed"] | rows[0]["left"])

    def cells(row: Row) -> list[str]:
        figures = {op: f"({x:.2f})" for op, x in row["if_forced"].items()}
        figures |= {
            op: f"{x:.2f}" if x >= 0.95 else f"**{x:.2f}**" for op, x in row["routed"].items()
        }
        return [row["name"], *(figures[op] for op in ops)]

    return _table(["Speedup", *(f"`{op}`" for op in ops)], map(cells, rows))


def _cliffs(rows: list[Row]) -> str:
    on_gpu = any("kernel_speedup" in row for row in rows)

    def cells(family: str) -> list[str]:
        own = sorted((r for r in rows if r["family"] == family), key=lambda r: r["speedup"])
        missed, worst = [r for r in own if not r["met"]], own[0]
        slow_kernels = sum(r.get("kernel_speedup", 0) < cliffs.LEAST_SPEEDUP for r in missed)
        return [
            family,
            f"{statistics.median(r['speedup'] for r in own):.2f}",
            f"{len(missed)} of {len(own)}",
            *[str(slow_kernels)] * on_gpu,
            f"{worst['speedup']:.2f}",
            f"`{worst['name'].split()[0]}`: {worst['case']}",
        ]

    header = ["Family", "Median", "Below 0.8", *["In kernel time too"] * on_gpu, "Worst", "Which"]
    return _table(header, map(cells, dict.fromkeys(row["family"] for row in rows)))


def _startup(rows: list[Row]) -> str:
    return _table(
        ["Step", "Seconds", "Target"],
        ([r["name"], f"{r['seconds']:.2f}", _verdict(r)] for r in rows),
    )


_TABLES: dict[str, Callable[[list[Row]], str]] = {
    **dict.fromkeys(["large", "odd", "small", "writing"], _against_peers),
    **dict.fromkeys(["sizes", "densities"], _sweep),
    "memory": _memory,
    **dict.fromkeys(["models", "programs"], _models),
    "lora": _lora,
    "tokens": _tokens,
    "graphs": _graphs,
    "edges": _edges,
    "routes": _routes,
    "cliffs": _cliffs,
    "startup": _startup,
}


def _hardware(machine: dict[str, Any]) -> str:
    host = f"{machine['threads']} threads of an {machine['processor']}"
    where = host if machine["device"] == "CPU" else machine["device"]
    seed = f", seed {machine['seed']}" if "seed" in machine else ""
    return f"{where}, torch {machine['torch']}, copy at {machine['copy_gb_per_s']:,.0f} GB/s{seed}"


def write(results: Path, docs: Path) -> None:
    def load(device: str, suite: str) -> Any:
        return json.loads((results / device / f"{suite}.json").read_text())

    def fill(marker: re.Match[str]) -> str:
        suite = load(marker["device"], marker["suite"])
        table = _TABLES[marker["suite"]](suite["rows"])
        return f"{marker[1]}\n{_hardware(suite['machine'])}:\n\n{table}\n<!-- end -->"

    markers = r"(?s)(<!-- (?P<device>\w+) (?P<suite>\w+) -->).*?<!-- end -->"
    for page in (docs / "performance.md", results / "README.md"):
        page.write_text(re.sub(markers, fill, page.read_text()))
    large = load("cuda", "large")
    rows = {row["name"]: row for row in large["rows"]}
    title = f"Time as a multiple of the memory floor, on an {large['machine']['device']}"
    (docs / "chart.svg").write_text(chart.draw(title, [rows[name] for name in _CHARTED]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the folder given to `python -m bench --out`")
    parser.add_argument("docs", type=Path, help="the folder that holds performance.md")
    write(**vars(parser.parse_args()))
