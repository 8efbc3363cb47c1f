"""The figures that the README repeats, each beside the best that a user has without torchmask."""

from collections.abc import Callable

from bench import tables
from bench.case import Row

Find = Callable[[str, str], Row]  # Gives the GPU's row of that suite and name.

_TRANSFORMERS = {
    "Llama 1.1B, LoRA, checkpointed, 8 rows": "Llama 1.1B, 8 rows",
    "The same in 4 bits (QLoRA)": "Llama 1.1B in 4 bits",
    "BERT-base, 32 rows": "BERT-base, 32 rows",
    "LFM2 1.2B, a hybrid, LoRA, 8 rows": "LFM2 1.2B, 8 rows",
}
_GRAPH_NETS = {"GraphSAGE, 8M edges": "GraphSAGE, large", "GAT, 8M edges": "GAT, large"}
_OPS = {
    "`dropout`, forward and backward": "dropout bf16 fwd+bwd",
    "`masked_select` of half": "masked_select bf16 50%",
    "`masked_scatter` to half": "masked_scatter bf16 50%",
    "`nonzero` of half": "nonzero 1-D 50%",
}
_PEERS_OF_OPS = {
    "stock": "stock",
    "cub": "CUB",
    "static": "`nonzero_static`",
    "index": "`nonzero` and `index_copy`",
}

_HEADER = ["Stock", "The best without torchmask", "torchmask"]


def table_of_programs(find: Find) -> str:
    def cells(title: str, row: Row, ours: str) -> list[str]:
        def cell(name: str) -> str:
            start = row.get("start_seconds", {}).get(name)
            return tables.step(row, name) + (f"; starts in {start:.0f} s" if start else "")

        best = tables.best_peer(row)
        return [title, cell("stock"), f"{cell(best)} ({best})", cell(ours)]

    replays = ((title, find("replays", name)) for title, name in _TRANSFORMERS.items())
    lines = [cells(t, row | {"peak_bytes": row["reserved_bytes"]}, "graphs") for t, row in replays]
    lines += [cells(title, find("graphs", name), "ours") for title, name in _GRAPH_NETS.items()]
    return tables.table(["A training step", *_HEADER], lines)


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

    header = ["Op", *_HEADER, "Limit of memory bandwidth"]
    return tables.table(header, (cells(*op) for op in _OPS.items()))
