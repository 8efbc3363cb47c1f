"""Each route by size: as `enable()` takes it, and forced, which is what its threshold rests on."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchmask as tm
from bench import measure
from bench.case import Row
from bench.measure import Call

_WIDTHS = (1, 4, 16, 256)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    tm.enable()
    try:
        yield
    finally:
        tm.disable()


def _mask_calls(device: str, elements: int, width: int) -> dict[str, Call]:
    x = torch.randn(elements // width, width, device=device).squeeze(1)
    mask = torch.rand(len(x), device=device) < 0.5
    column, values = mask[:, None] if width > 1 else mask, x[mask]
    return {
        "masked_select": lambda: x.masked_select(column),
        "masked_scatter_": lambda: x.masked_scatter_(column, values),
        "masked_fill_": lambda: x.masked_fill_(column, 1),
        "nonzero": lambda: x.nonzero(),
        "x[mask]": lambda: x[mask],
        "x[mask]=v": lambda: x.index_put_((mask,), values),
    }


def _index_calls(device: str, elements: int, width: int) -> dict[str, Call]:
    """Eight rows are gathered from, or added to, each row of a table."""
    rows = torch.randn(elements // width, width, device=device).squeeze(1)
    table = rows[: -(-len(rows) // 8)].clone()
    ids = torch.randint(len(table), (len(rows),), device=device)
    expanded = ids[:, None].expand_as(rows) if width > 1 else ids
    matrix, offsets = table.view(-1, width), torch.arange(0, len(rows), 32, device=device)

    def trained(forward: Callable[[Tensor], Tensor]) -> Call:
        weight, grad = matrix.detach().requires_grad_(), forward(matrix)

        def step() -> object:
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(forward(weight), weight, grad)

        return step

    return {
        "index_select": lambda: table.index_select(0, ids),
        "x[ids]": lambda: table[ids],
        "gather": lambda: table.gather(0, expanded),
        "index_add_": lambda: table.index_add_(0, ids, rows),
        "scatter_add_": lambda: table.scatter_add_(0, expanded, rows),
        "scatter_amax_": lambda: table.scatter_reduce_(0, expanded, rows, "amax"),
        "index_put_add_": lambda: table.index_put_((ids,), rows, accumulate=True),
        "embedding+bwd": trained(lambda weight: F.embedding(ids, weight)),
        "bag+bwd": trained(lambda weight: F.embedding_bag(ids, weight, offsets)),
    }


def _speedup(call: Call, device: str) -> tuple[float, bool]:
    """With the switch outside the clock. Also says whether any of the call was routed."""
    call()
    batch = max(1, min(50, int(500 / measure.wall_clock(call, device))))
    before, stock, ours = _routed_calls(), [], []
    for _ in range(7 if batch > 1 else 3):
        stock.append(measure.wall_clock(call, device, batch))
        with enabled():
            ours.append(measure.wall_clock(call, device, batch))
    return round(min(stock) / min(ours), 2), _routed_calls() > before


def _routed_calls() -> int:
    return sum(routed for routed, _ in tm.route_counts().values())


def _at(device: str, elements: int, width: int) -> Row:
    calls = _mask_calls(device, elements, width) | _index_calls(device, elements, width)
    taken = {name: _speedup(call, device) for name, call in calls.items()}
    torch.ops.torchmask._ignore_thresholds(True)
    forced = {name: _speedup(call, device)[0] for name, call in calls.items() if not taken[name][1]}
    torch.ops.torchmask._ignore_thresholds(False)
    return {
        "routed": {name: ratio for name, (ratio, routed) in taken.items() if routed},
        "left": {name: ratio for name, (ratio, routed) in taken.items() if not routed},
        "if_forced": forced,
        "target": ">= 0.95x torch",
        "met": all(ratio >= 0.95 for ratio, routed in taken.values() if routed),
    }


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    for width in _WIDTHS:
        for power in (10, 16, 20, 22, 24, 26, 28) if device == "cuda" else (10, 14, 18, 20, 22):
            yield f"2^{power}, rows of {width}", partial(_at, device, 2**power, width)


def describe(row: Row) -> str:
    """A figure in brackets is that of a call left to torch, had it been routed."""
    figures = {name: f"{x:.2f}" for name, x in row["routed"].items()}
    figures |= {name: f"({x:.2f})" for name, x in row["if_forced"].items()}
    return " ".join(f"{name} {figures[name]}" for name in sorted(figures))
