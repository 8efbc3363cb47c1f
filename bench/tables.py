"""The rows of each suite as a Markdown table, for the manual. Targets stay out of them."""

from collections.abc import Callable, Iterable, Sequence

from bench.case import Row

# The contestants of a whole step, as the manual names them: first the ways without torchmask.
PEERS = {
    "stock": "Stock",
    "compiled": "Compiled",
    "sorted and compiled": "Sorted, compiled",
    "reduce-overhead": "`reduce-overhead`",
    "CSR": "CSR",
}
_CONTESTANTS = PEERS | {
    "ours": "Patched",
    "ours compiled": "Patched, compiled",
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
        figures = [rounded(row["ours_us"]), f"{rounded(peers[best])} ({best})"]
        return [row["name"], *figures, *[f"{row['over_floor']:.2f}"] * has_floor]

    has_floor = any("floor" in (row["target"] or "") for row in rows)
    return table(["Case", "Ours, µs", "Best peer", *["Over floor"] * has_floor], map(cells, rows))


def _memory(rows: list[Row]) -> str:
    return table(
        [f"Bytes, for {rows[0]['elements']:,} bf16 elements", "Ours", "Stock"],
        ([r["name"], f"{r['ours_bytes']:,}", f"{r['stock_bytes']:,}"] for r in rows),
    )


def _steps(rows: list[Row]) -> str:
    """A column for each contestant that any row has."""
    names = [name for name in _CONTESTANTS if any(name in row["ms"] for row in rows)]
    lines = ([r["name"], *(step(r, n) if n in r["ms"] else "" for n in names)] for r in rows)
    return table(["Case", *(_CONTESTANTS[name] for name in names)], lines)


def best_peer(row: Row) -> str:
    return min((name for name in PEERS if name in row["ms"]), key=row["ms"].get)


def _replays(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        ms, reserved, best = row["ms"], row["reserved_bytes"], best_peer(row)
        return [
            row["name"],
            rounded(ms["stock"]),
            f"{rounded(ms[best])} ({best})" if len(ms) > 3 else "",
            *map(rounded, (ms["patched"], ms["graphs"], row["kernel_ms"]["patched"])),
            f"{reserved['patched'] / 2**30:.1f} → {reserved['graphs'] / 2**30:.1f}",
        ]

    times = ["Stock, ms", "Best peer", "`skip_padding`", "`cuda_graphs`", "Kernels"]
    return table(["Case", *times, "Reserved, GiB"], map(cells, rows))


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
    def cell(run: Row) -> str:
        return (
            f"{run['seconds']:.0f} s, {run['reserved_bytes'] / 2**30:.1f} GiB, loss {run['loss']}"
        )

    return table(
        ["Case", "Stock", "`run --skip-padding`", "`run --cuda-graphs`"],
        ([row["name"], *map(cell, row["runs"].values())] for row in rows),
    )


def _startup(rows: list[Row]) -> str:
    return table(["Step", "Seconds"], ([r["name"], f"{r['seconds']:.2f}"] for r in rows))


OF_SUITE: dict[str, Callable[[list[Row]], str]] = {
    **dict.fromkeys(["large", "odd", "small", "writing", "stand_in"], _against_peers),
    **dict.fromkeys(["tokens", "graphs"], _steps),
    "memory": _memory,
    "replays": _replays,
    "families": _families,
    "prompts": _prompts,
    "trainer": _trainer,
    "startup": _startup,
}
