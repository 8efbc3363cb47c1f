"""Programs that know nothing of torchmask, stock and under `enable()`."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import torchmask as tm
from bench import measure
from bench.case import Row
from bench.measure import Call


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    tm.enable()
    try:
        yield
    finally:
        tm.disable()


def _compare(
    step: Call, device: str, most: float | None, switch: Callable[[], Any], rounds: int
) -> Row:
    """The switch is set outside the clock, as a program sets it once."""
    switches: dict[str, Callable[[], Any]] = {"stock": contextlib.nullcontext, "ours": switch}

    def under(name: str, gauge: Callable[[Call, str], Any]) -> Any:
        with switches[name]():
            return gauge(step, device)

    row: Row = {f"{name}_peak_bytes": under(name, measure.peak_and_kept)[0] for name in switches}
    samples = [{name: under(name, measure.wall_clock) for name in switches} for _ in range(rounds)]
    times = {name: statistics.median(sample[name] for sample in samples) for name in switches}
    row |= {f"{name}_ms": round(time / 1e3, 2) for name, time in times.items()}
    met = None if most is None else times["ours"] <= most * times["stock"]
    return row | {"target": most and f"<= {most:g}x stock", "met": met}


def _graph_net(device: str, name: str, most: float | None, **options: Any) -> Row:
    import torch_geometric

    nodes = 500_000 if device == "cuda" else 500_000 // 64
    model = getattr(torch_geometric.nn, name)(128, 128, 3, dropout=0.2, **options).to(device)
    x, edges = (
        torch.randn(nodes, 128, device=device),
        torch.randint(nodes, (2, 16 * nodes), device=device),
    )

    def step() -> None:
        model(x, edges).square().mean().backward()
        model.zero_grad()

    return _compare(step, device, most, enabled, rounds=7)


def _nothing_routed(device: str, switch: Callable[[], Any]) -> Row:
    """A model so small that the host bounds it."""
    nn = torch.nn
    blocks = [
        (nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(12)
    ]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).to(device)
    x = torch.randn(16, 32, device=device)

    def step() -> None:
        model(x).square().mean().backward()
        model.zero_grad()

    return _compare(step, device, 1.01, switch, rounds=301)


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    for name, most, options in [
        ("GraphSAGE", 0.58, {}),
        ("GCN", 0.65, {}),
        ("GAT", 0.55, {"heads": 4}),
    ]:
        yield name, partial(_graph_net, device, name, most if device == "cuda" else None, **options)
    yield "an MLP with nothing routed", partial(_nothing_routed, device, enabled)
    yield "the same under override()", partial(_nothing_routed, device, tm.override)


def describe(row: Row) -> str:
    ratio = row["ours_ms"] / row["stock_ms"]
    return f"{row['ours_ms']:7.2f} ms  stock {row['stock_ms']:7.2f}  ({ratio:.3f}x)"
