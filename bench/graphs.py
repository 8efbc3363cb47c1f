"""torch-geometric's nets: stock, compiled, on a sparse adjacency, and patched."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchmask as tm
from bench import measure, tables
from bench.case import Row

# The most time that a patched net may take on the large graph, over that of its best peer.
_NETS = {"GraphSAGE": 0.65, "GCN": 0.6, "GIN": 0.68, "GAT": 0.7, "GATv2": 0.18, "Transformer": 0.4}
_AT_96 = {"GraphSAGE": 0.7, "GCN": 0.7, "GAT": 0.8}  # The same, with 3 heads of 32.
_MOST_GIB = {"GAT": 5.3, "GATv2": 6, "Transformer": 8}
# Nodes, edges, and the most time over stock's.
_GRAPHS: dict[str, dict[str, tuple[int, int, float | None]]] = {
    "cuda": {
        "large": (500_000, 8_000_000, None),
        "96 wide": (400_000, 7_000_000, None),
        "sampled": (200_000, 400_000, 0.85),
        "molecules": (3_000, 6_400, 1.03),
    },
    "cpu": {"large": (500_000 // 64, 8_000_000 // 64, 0.3)},
}


def make_net(name: str, device: str, width: int = 128) -> Any:
    from torch_geometric import nn

    class Transformer(nn.GraphSAGE):
        def init_conv(self, inputs: int, outputs: int) -> Any:
            return nn.TransformerConv(inputs, 32, heads=width // 32)

    kinds: dict[str, Any] = {
        "GAT": partial(nn.GAT, heads=width // 32),
        "GATv2": partial(nn.GAT, heads=width // 32, v2=True),
        "Transformer": Transformer,
    }
    return (kinds.get(name) or getattr(nn, name))(width, width, 3, dropout=0.2).to(device)


def _patched(model: Any) -> Any:
    model = copy.deepcopy(model)
    tm.patch(model)
    return model


def make_graph(nodes: int, edges: int, device: str, width: int = 128) -> tuple[Tensor, Tensor]:
    """The degrees are skewed: of 500,000 nodes, the first has one edge in 80."""
    edge_index = torch.randint(nodes, (2, edges), device=device)
    edge_index[1] = (nodes * torch.rand(edges, device=device) ** 3).clamp_(max=nodes - 1)
    return torch.randn(nodes, width, device=device), edge_index


def _step(model: Any, x: Tensor, adjacency: Tensor) -> None:
    model(x, adjacency).square().mean().backward()
    model.zero_grad()


def _compare(name: str, graph: str, device: str, compiles: bool) -> Row:
    from torch_geometric.utils import to_torch_csr_tensor

    torch.compiler.reset()
    nodes, edges, most = _GRAPHS[device][graph]
    width = 96 if graph == "96 wide" else 128
    stock, (x, edge_index) = make_net(name, device, width), make_graph(nodes, edges, device, width)
    ours = _patched(stock)
    with torch.no_grad():
        expected = stock.eval()(x, edge_index)
        assert (ours.eval()(x, edge_index) - expected).norm() < 1e-3 * expected.norm()

    steps = {"stock": partial(_step, stock.train(), x, edge_index)}
    if most is None and compiles:
        steps["compiled"] = partial(_step, torch.compile(stock), x, edge_index)
    if graph == "large" and most is None and name not in _MOST_GIB:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")
            adjacency = to_torch_csr_tensor(edge_index.flip(0), size=nodes)
        steps["CSR"] = partial(_step, stock, x, adjacency)
    steps["ours"] = partial(_step, ours.train(), x, edge_index)
    rounds = 45 if graph == "molecules" else 5
    times = measure.median_times(steps, device, back_to_back=True, rounds=rounds)
    peaks = {name: measure.peak_and_kept(step, device)[0] for name, step in steps.items()}

    best, limit = min(time for n, time in times.items() if n != "ours"), most or _NETS[name]
    limit = _AT_96[name] if graph == "96 wide" else limit
    met, target = times["ours"] <= limit * best, f"<= {limit:g}x the best peer"
    if graph == "large" and most is None and name in _MOST_GIB:
        met = met and peaks["ours"] <= _MOST_GIB[name] * 2**30
        target += f", {_MOST_GIB[name]:g} GiB"
    times = {name: round(time / 1e3, 2) for name, time in times.items()}
    return {"ms": times, "peak_bytes": peaks, "target": target, "met": met}


def runs(device: str, compiles: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    for graph in _GRAPHS[device]:
        for name in _AT_96 if graph == "96 wide" else _NETS:
            yield f"{name}, {graph}", partial(_compare, name, graph, device, compiles)


def describe(row: Row) -> str:
    return "; ".join(f"{name} {tables.step(row, name)}" for name in row["ms"])
