"""One graph layer's op, forward and backward, in passes: the time of one `aggregate`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import torchmask as tm
from bench import measure
from bench.case import Row
from torchmask._ops.edges import additive_scores

_HEADS = 4
_SIZES = {"cuda": (500_000, 8_000_000), "cpu": (500_000 // 64, 8_000_000 // 64)}


class _Ours:
    def __init__(self, to: Tensor, fro: Tensor, nodes: int) -> None:
        self.to, self.fro = tm.Groups(to, nodes), tm.Groups(fro, nodes)

    def sum(self, v: Tensor, weights: Tensor | None = None) -> Tensor:
        return tm.aggregate(v, self.to, index=self.fro, weights=weights)

    def add(self, q: Tensor, k: Tensor) -> Tensor:
        return tm.take(q, self.to, 0) + tm.take(k, self.fro, 0)

    def dot(self, q: Tensor, k: Tensor) -> Tensor:
        return tm.edge_dot(q, k, self.to, self.fro)

    def additive(self, q: Tensor, k: Tensor, vector: Tensor) -> Tensor:
        return additive_scores(q, k, self.to, self.fro, vector, 0.2)

    def softmax(self, scores: Tensor) -> Tensor:
        return tm.segment_softmax(scores, self.to)


class _Stock(NamedTuple):
    """The gathers and scatters that torch-geometric's layers make."""

    to: Tensor
    fro: Tensor
    nodes: int

    def sum(self, v: Tensor, weights: Tensor | None = None) -> Tensor:
        rows = v.index_select(0, self.fro)
        if weights is not None:
            rows = rows * weights.view(len(rows), -1, 1)
        return self._summed(rows)

    def add(self, q: Tensor, k: Tensor) -> Tensor:
        return q.index_select(0, self.to) + k.index_select(0, self.fro)

    def dot(self, q: Tensor, k: Tensor) -> Tensor:
        return (q.index_select(0, self.to) * k.index_select(0, self.fro)).sum(-1)

    def additive(self, q: Tensor, k: Tensor, vector: Tensor) -> Tensor:
        return (vector * F.leaky_relu(self.add(q, k), 0.2)).sum(-1)

    def softmax(self, scores: Tensor) -> Tensor:
        greatest = scores.new_zeros(self.nodes, _HEADS).scatter_reduce_(
            0, self.to[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
        )
        powers = (scores - greatest.index_select(0, self.to)).exp()
        return powers / self._summed(powers).index_select(0, self.to)

    def _summed(self, rows: Tensor) -> Tensor:
        zeros = rows.new_zeros(self.nodes, *rows.shape[1:])
        to = self.to.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
        return zeros.scatter_add_(0, to, rows)


class _Layer(NamedTuple):
    function: Callable[..., Tensor]  # Of the ops above, and the inputs.
    inputs: str  # A letter for the shape of each: see `_compare`. Capitals need a gradient.
    passes: float


_LAYERS = {
    "weighted sum": _Layer(lambda g, v, w: g.sum(v, w), "Ne", 2.1),
    "weights by head": _Layer(lambda g, v, w: g.sum(v, w), "NS", 3.5),
    "GAT": _Layer(lambda g, v, q, k: g.sum(v, g.softmax(F.leaky_relu(g.add(q, k), 0.2))), "NHH", 6),
    "dot-product attention": _Layer(lambda g, q, k, v: g.sum(v, g.softmax(g.dot(q, k))), "NNN", 8),
    "GATv2": _Layer(lambda g, q, k, a: g.sum(k, g.softmax(g.additive(q, k, a))), "NNR", 8.5),
    "edge_dot fwd, sorted": _Layer(lambda g, q, k: g.dot(q, k), "nn", 1.2),
    "segment_softmax fwd": _Layer(lambda g, scores: g.softmax(scores), "s", 0.4),
}


def _step(layer: _Layer, ops: Any, inputs: list[Tensor]) -> Callable[[], list[Tensor]]:
    trained = [each for each in inputs if each.requires_grad]
    grad = inputs[0].detach()

    def step() -> list[Tensor]:
        result = layer.function(ops, *inputs)
        return [result.detach(), *(torch.autograd.grad(result, trained, grad) if trained else ())]

    return step


def _compare(name: str, width: int, dtype: torch.dtype, kind: str, device: str) -> Row:
    layer = _LAYERS[name]

    def draw(nodes: int, edges: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        to, fro = torch.randint(nodes, (2, edges), device=device)
        if kind == "one hub":  # It has half of the edges, and nine nodes in ten have none.
            to = (to // 10).masked_fill(torch.rand(edges, device=device) < 0.5, 0)
        shapes = {"n": (nodes, _HEADS, width), "h": (nodes, _HEADS), "r": (_HEADS, width)}
        by_edge = {"e": (edges,), "s": (edges, _HEADS)}
        inputs = [
            (torch.randn((shapes | by_edge)[c.lower()], device=device) / 2).to(dtype)
            for c in layer.inputs
        ]
        inputs = [x.requires_grad_(c.isupper()) for x, c in zip(inputs, layer.inputs, strict=True)]
        return to.sort().values if name.endswith("sorted") else to, fro, inputs

    nodes, edges = _SIZES[device]
    to, fro, inputs = draw(nodes // 100, edges // 100)
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    for actual, expected in zip(
        _step(layer, _Ours(to, fro, nodes // 100), inputs)(),
        _step(layer, _Stock(to, fro, nodes // 100), wide)(),
        strict=True,
    ):
        assert (actual - expected).norm() <= max(8 * torch.finfo(dtype).eps, 1e-4) * expected.norm()

    to, fro, inputs = draw(nodes, edges)
    ours, rows = _Ours(to, fro, nodes), torch.randn(nodes, _HEADS, width, device=device).to(dtype)
    calls: dict[str, measure.Call] = {
        "pass": partial(ours.sum, rows),
        "ours": _step(layer, ours, inputs),
    }
    if (width, dtype, kind) == (32, torch.float32, ""):
        calls["stock"] = _step(layer, _Stock(to, fro, nodes), inputs)
    times = measure.median_times(calls, device, rounds=5)
    passes, has_target = times["ours"] / times["pass"], device == "cuda"
    return {
        "ms": {name: round(time / 1e3, 2) for name, time in times.items()},
        "passes": round(passes, 2),
        "target": f"<= {layer.passes} passes" if has_target else None,
        "met": passes <= layer.passes if has_target else None,
    }


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    variants = {f"width {width}": (width, torch.float32, "") for width in (32, 8, 24, 100)}
    variants |= {"bf16": (32, torch.bfloat16, ""), "one hub": (32, torch.float32, "one hub")}
    for label, variant in variants.items():
        for name in _LAYERS:
            yield f"{name}: {label}", partial(_compare, name, *variant, device)


def describe(row: Row) -> str:
    return f"{row['passes']} passes; " + ", ".join(f"{n} {ms} ms" for n, ms in row["ms"].items())
