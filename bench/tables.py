"""The rows of each suite as a Markdown table, for the manual. Targets stay out of them."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from bench import cliffs
from bench.case import Row

# The contestants of a whole step, as the manual names them: first the ways without torchmask.
PEERS = {
    "stock": "Stock",
    "compiled": "Compiled",
    "sorted and compiled": "Sorted, compiled",
    "CSR": "CSR",
}
_CONTESTANTS = PEERS | {
    "ours": "Patched",
    "ours compiled": "Patched, compiled",
    "full rows": "Patched, full rows",
}


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def rounded(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:.0f}"


def step(row: Row, name: str) -> str:
    gib = row["peak_bytes"][name] / 2**30
    return f"{rounded(row['ms'][name])} ms, {gib:.{1 if gib >= 1 else 2}f} GiB"


def _against_peers(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        peers = row["peers_us"]
        best = min(peers, key=peers.get)
        return [
            row["name"],
            rounded(row["ours_us"]),
            rounded(peers["stock"]) if "stock" in peers else "",
            f"{rounded(peers[best])} ({best})",
            f"{row['speedup']:.2f}",
            *([f"{row['over_floor']:.2f}"] if has_floor else []),
        ]

    has_floor = any("floor" in (row["target"] or "") for row in rows)
    header = ["Case", "Ours, µs", "Stock", "Best peer", "Speedup", *["Over floor"] * has_floor]
    return table(header, map(cells, rows))


def _sweep(rows: list[Row]) -> str:
    """Rows are named by an op and then a point of the sweep."""
    points: dict[str, dict[str, str]] = {}
    for row in rows:
        op, point = row["name"].split(" ", 1)
        points.setdefault(point, {})[op] = f"{row['speedup']:.2f}"
    ops = list(next(iter(points.values())))
    return table(["Speedup", *ops], ([point, *cells.values()] for point, cells in points.items()))


def _memory(rows: list[Row]) -> str:
    return table(
        [f"Bytes, for {rows[0]['elements']:,} bf16 elements", "Ours", "Stock"],
        ([r["name"], f"{r['ours_bytes']:,}", f"{r['stock_bytes']:,}"] for r in rows),
    )


def _models(rows: list[Row]) -> str:
    def change(row: Row, key: str, unit: float) -> str:
        stock, ours = row[f"stock_{key}"] / unit, row[f"ours_{key}"] / unit
        return f"{stock:.1f} → {ours:.1f} ({ours / stock - 1:+.1%})"

    columns = {"ms": 1, "saved_bytes": 2**30, "peak_bytes": 2**30}
    headers = {"ms": "Step, ms", "saved_bytes": "Saved, GiB", "peak_bytes": "Peak, GiB"}
    columns = {key: unit for key, unit in columns.items() if f"ours_{key}" in rows[0]}
    return table(
        ["Stock → torchmask", *(headers[key] for key in columns)],
        ([r["name"], *(change(r, *c) for c in columns.items())] for r in rows),
    )


def _lora(rows: list[Row]) -> str:
    def cell(row: Row, key: str, unit: float) -> str:
        figures = (row[name][key] / unit for name in ("frozen", "stock", "ours") if name in row)
        return " / ".join(f"{x:,.0f}" if key == "launches" else f"{x:#.4g}" for x in figures)

    columns = {"ms": 1, "launches": 1, "peak_bytes": 2**30}
    return table(
        ["Frozen / stock / torchmask", "Kernels, ms", "Launches", "Peak, GiB"],
        ([r["name"], *(cell(r, *c) for c in columns.items())] for r in rows),
    )


def _steps(rows: list[Row]) -> str:
    """A column for each contestant that any row has."""
    figure = "million_edges" if "million_edges" in rows[0] else "ms"
    names = [name for name in _CONTESTANTS if any(name in row[figure] for row in rows)]
    has_share = "needed" in rows[0]

    def cell(row: Row, name: str) -> str:
        if name not in row[figure]:
            return ""
        return step(row, name) if figure == "ms" else f"{row[figure][name]}M"

    def cells(row: Row) -> list[str]:
        share = [f"{row['needed']:.0%}"] if has_share else []
        return [row["name"], *share, *(cell(row, name) for name in names)]

    header = ["Case", *["Needed"] * has_share, *(_CONTESTANTS[name] for name in names)]
    return table(header, map(cells, rows))


def _replays(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        ms, reserved = row["ms"], row["reserved_bytes"]
        return [
            row["name"],
            *(rounded(ms[name]) if name in ms else "" for name in ("stock", "peer", "patched")),
            rounded(ms["graphs"]),
            rounded(row["kernel_ms"]["patched"]),
            f"{row['capture_seconds']:.1f}",
            f"{reserved['patched'] / 2**30:.1f} → {reserved['graphs'] / 2**30:.1f}",
        ]

    times = ["Stock, ms", "Compiled", "`skip_padding`", "`cuda_graphs`", "Kernels"]
    return table(["Case", *times, "Captures, s", "Reserved, GiB"], map(cells, rows))


def _families(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        kernels = " → ".join(map(rounded, row["kernel_ms"].values()))
        return [row["name"], f"{row['needed']:.0%}", step(row, "stock"), step(row, "ours"), kernels]

    return table(["Case", "Needed", "Stock", "Patched", "Kernels, ms"], map(cells, rows))


def _prompts(rows: list[Row]) -> str:
    return table(
        ["Case", "Without", "With"],
        ([row["name"], *(step(row, name) for name in row["ms"])] for row in rows),
    )


def _trainer(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        figures = row["seconds"], row["training_seconds"], row["peak_bytes"] / 2**30
        return [row["name"], *(f"{x:.1f}" for x in figures), f"{row['loss']:.3f}"]

    return table(["Run", "In all, s", "Training, s", "Peak, GiB", "Mean loss"], map(cells, rows))


def _edges(rows: list[Row]) -> str:
    """Rows are named by a layer and then a variant. The first variant also times stock."""
    layers: dict[str, dict[str, Row]] = {}
    for row in rows:
        layer, variant = row["name"].split(": ")
        layers.setdefault(layer, {})[variant] = row

    def cells(layer: str) -> list[str]:
        first = next(iter(layers[layer].values()))
        passes = (f"{row['passes']:.2f}" for row in layers[layer].values())
        times = f"{first['ms']['stock']:.1f} → {first['ms']['ours']:.1f}"
        return [layer, times, *passes]

    variants = [variant.capitalize() for variant in next(iter(layers.values()))]
    return table(["Layer", "Stock → ours, ms", *variants], map(cells, layers))


def _routes(rows: list[Row]) -> str:
    ops = sorted(rows[0]["routed"] | rows[0]["left"])

    def cells(row: Row) -> list[str]:
        figures = {op: f"({x:.2f})" for op, x in row["if_forced"].items()}
        figures |= {op: f"{x:.2f}" for op, x in row["routed"].items()}
        return [row["name"], *(figures[op] for op in ops)]

    return table(["Speedup", *(f"`{op}`" for op in ops)], map(cells, rows))


def _cliffs(rows: list[Row]) -> str:
    on_gpu = any("kernel_speedup" in row for row in rows)

    def cells(family: str) -> list[str]:
        own = sorted((r for r in rows if r["family"] == family), key=lambda r: r["speedup"])
        slow, worst = [r for r in own if not r["met"]], own[0]
        slow_kernels = sum(r.get("kernel_speedup", 0) < cliffs.LEAST_SPEEDUP for r in slow)
        return [
            family,
            f"{statistics.median(r['speedup'] for r in own):.2f}",
            f"{len(slow)} of {len(own)}",
            *[str(slow_kernels)] * on_gpu,
            f"{worst['speedup']:.2f}",
            f"`{worst['name'].split()[0]}`: {worst['case']}",
        ]

    header = ["Family", "Median", "Below 0.8", *["In kernel time too"] * on_gpu, "Worst", "Which"]
    return table(header, map(cells, dict.fromkeys(row["family"] for row in rows)))


def _startup(rows: list[Row]) -> str:
    return table(["Step", "Seconds"], ([r["name"], f"{r['seconds']:.2f}"] for r in rows))


OF_SUITE: dict[str, Callable[[list[Row]], str]] = {
    **dict.fromkeys(["large", "odd", "small", "writing"], _against_peers),
    **dict.fromkeys(["sizes", "densities"], _sweep),
    "memory": _memory,
    **dict.fromkeys(["models", "programs"], _models),
    "lora": _lora,
    **dict.fromkeys(["tokens", "recipes", "graphs"], _steps),
    "replays": _replays,
    "families": _families,
    "prompts": _prompts,
    "trainer": _trainer,
    "edges": _edges,
    "routes": _routes,
    "cliffs": _cliffs,
    "startup": _startup,
}
