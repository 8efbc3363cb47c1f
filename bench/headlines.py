"""The figures that the README repeats, each beside the best that a user has without torchmask."""

from collections.abc import Callable

from bench import tables
from bench.case import Row

Find = Callable[[str, str], Row]  # Gives the GPU's row of that suite and name.

_PROGRAMS = {
    "BERT-base, 58% padding": ("tokens", "BERT-base, 128 rows"),
    "Llama, GRPO's groups of 8": ("tokens", "Llama, groups of 8"),
    "Llama, checkpointed, 58% padding": ("recipes", "LoRA, padded rows"),
    "Llama in 4 bits, checkpointed, no padding": ("recipes", "QLoRA, packed rows"),
    "Llama, LoRA dropout, no padding": ("recipes", "LoRA with dropout, not checkpointed"),
    "GraphSAGE": ("graphs", "GraphSAGE, large"),
    "GAT": ("graphs", "GAT, large"),
    "GATv2": ("graphs", "GATv2, large"),
}
_OPS = {
    "`dropout`, forward and backward": "dropout bf16 fwd+bwd",
    "`masked_select` of half": "masked_select bf16 50%",
    "`masked_scatter` to half": "masked_scatter bf16 50%",
    "`nonzero` of half": "nonzero 1-D 50%",
}
_PEERS_OF_OPS = {"stock": "stock", "cub": "CUB", "index": "`nonzero` and `index_copy`"}

SERIES = ["Stock", "The best without torchmask", "Patched", "Patched, compiled"]


def programs(find: Find) -> dict[str, tuple[Row, list[str]]]:
    """Each program's row, and its contestant for each of the series that it has."""
    found = {}
    for title, source in _PROGRAMS.items():
        row = find(*source)
        best = min((name for name in tables.PEERS if name in row["ms"]), key=row["ms"].get)
        found[title] = row, [n for n in ("stock", best, "ours", "ours compiled") if n in row["ms"]]
    return found


def table_of_programs(find: Find) -> str:
    def cells(title: str, row: Row, names: list[str]) -> list[str]:
        steps = [tables.step(row, name) for name in names]
        steps[1] += f" ({tables.PEERS[names[1]].lower()})"
        return [title, *steps, *[""] * (len(SERIES) - len(steps))]

    return tables.table(["Program", *SERIES], (cells(t, *p) for t, p in programs(find).items()))


def table_of_ops(find: Find) -> str:
    def cells(title: str, name: str) -> list[str]:
        row = find("large", name)
        peers = row["peers_us"]
        best = min(peers, key=peers.get)
        times = peers | {"ours": row["ours_us"]}
        stock, peer, ours = (
            f"{times[name] / 1e3:.2f} ms, {row['peak_bytes'][name] / 2**30:.2f} GiB"
            for name in ("stock", best, "ours")
        )
        floor = f"{row['floor_us'] / 1e3:.2f} ms"
        return [title, stock, f"{peer} ({_PEERS_OF_OPS.get(best, best)})", ours, floor]

    header = ["Op", *SERIES[:2], "torchmask", "A copy of as many bytes"]
    return tables.table(header, (cells(*op) for op in _OPS.items()))
