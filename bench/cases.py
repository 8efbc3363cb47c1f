"""The timed cases and their targets."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from bench import workloads as w
from bench.case import Case, Target

BF16, FP32 = torch.bfloat16, torch.float32
DTYPES = {"bf16": BF16, "fp32": FP32}
CLUSTER = 777

floor = partial(Target, "floor")
peer = partial(Target, "peer")


def _masked(
    build: Callable[..., w.Workload], mask: tuple[Any, ...], *args: Any, **options: Any
) -> Callable[[], w.Workload]:
    return lambda: build(w.make_mask(*mask), *args, **options)


def large(device: str) -> Iterator[Case]:
    return _large_on_gpu(odd=False) if device == "cuda" else _large_on_cpu(odd=False)


def odd(device: str) -> Iterator[Case]:
    """The large cases again, with odd sizes and clustered masks."""
    return _large_on_gpu(odd=True) if device == "cuda" else _large_on_cpu(odd=True)


def _large_on_gpu(odd: bool) -> Iterator[Case]:
    gpu, cluster = "cuda", CLUSTER if odd else 1
    flat, image = (2**27 - odd,), (128, 256 - odd, 64 - odd, 64 - odd)
    width = 4096 - odd

    for name, dtype in DTYPES.items():
        make = partial(w.dropout, gpu, flat, dtype, backward=True)
        yield Case(f"dropout {name} fwd+bwd", make, floor(1.1))
        yield Case(
            f"dropout_add {name} fwd+bwd", partial(w.dropout_add, gpu, flat, dtype), floor(1.05)
        )
    images = partial(w.dropout, gpu, image, BF16)
    yield Case("dropout channels_last bf16", partial(images, channels_last=True), floor(1.4))
    yield Case("dropout2d bf16", partial(images, channels=True), floor(1.1))
    make = partial(images, channels=True, channels_last=True)
    yield Case("dropout2d channels_last bf16", make, floor(1.4))
    yield Case("alpha_dropout bf16", partial(w.alpha_dropout, gpu, flat, BF16), floor(1.1))
    yield Case("dropout in place bf16", partial(w.dropout_in_place, gpu, flat, BF16), floor(1.05))
    for name, dtype in DTYPES.items():
        make = partial(w.dropout_linear, gpu, (32768 - odd, width), dtype)
        yield Case(f"dropout_linear {name} weight fwd+bwd", make, peer(1.5))
    for rank in (8, 32, 64):
        make = partial(w.dropout_linear, gpu, (32768 - odd, width), BF16, rank)
        yield Case(f"dropout_linear bf16 rank {rank} fwd+bwd", make, None if odd else peer(1.4))

    for percent in (1, 50, 99):
        mask = (flat, percent / 100, gpu, cluster)
        reading = floor(1.7 if percent == 1 else 1.25)
        for name, dtype in DTYPES.items():
            label = f"{name} {percent}%"
            yield Case(f"masked_select {label}", _masked(w.masked_select, mask, dtype), reading)
            yield Case(
                f"masked_scatter {label}", _masked(w.masked_scatter, mask, dtype), floor(1.25)
            )
            if percent == 50:
                yield Case(f"masked_fill {label}", _masked(w.masked_fill, mask, dtype), floor(1.05))
                both = _masked(w.masked_select, mask, dtype, backward=True)
                yield Case(f"masked_select {label} fwd+bwd", both, floor(1.35))
        yield Case(f"nonzero 1-D {percent}%", _masked(w.nonzero, mask), reading)
    cube = ((512 - odd,) * 3, 0.5, gpu, cluster)
    yield Case("nonzero 3-D 50%", _masked(w.nonzero, cube), floor(1.25))
    for count in (2, 8):
        make = partial(w.unmask, gpu, 2**26 - odd, count, cluster)
        yield Case(f"unmask fp32 {count} masks", make, floor(1.35))

    rows = ((16, 2048 - odd), 0.5, gpu, 77 if odd else 1)
    yield Case("compress rows fwd+bwd", _masked(w.compress_rows, rows, width), floor(1.25))
    yield Case("masked_scatter rows fwd+bwd", _masked(w.scatter_rows, rows, width), floor(1.25))
    edges = ((2**26 - odd,), 0.5, gpu, cluster)
    yield Case("one mask, three tensors", _masked(w.three_tensors, edges), floor(1.2))

    def causal() -> w.Workload:
        future = torch.ones(2048 - odd, 2048 - odd, dtype=torch.bool, device=gpu).triu(1)
        return w.masked_fill(future, BF16, (2, 16))

    yield Case("masked_fill causal bf16", causal, floor(1.2))

    clip = partial(w.take, gpu, mode="clip")
    for name, table in {
        "8 KiB rows": ((128256, width), BF16, 32768 - odd),
        "256 B rows": ((4_000_000, 64 - odd), FP32, 2_000_000 - odd),
    }.items():
        yield Case(f"take clip, {name}", partial(clip, *table), floor(1.1))
        yield Case(
            f"embedding fwd+bwd, Zipf ids, {name}", partial(w.embedding, gpu, *table), peer(1.5)
        )
    make = partial(clip, (16_000_000, 3), FP32, 8_000_000 - odd)
    yield Case("take clip, 12 B rows", make, peer(0.97))
    yield Case("take clip, single elements", partial(clip, flat, FP32, 2**25 - odd), peer(0.97))
    make = partial(w.take, gpu, (16384, width), FP32, 2048 - odd, 1)
    yield Case("take along the last dim", make, peer(1.2))


def _large_on_cpu(odd: bool) -> Iterator[Case]:
    n = 2**22 - odd
    cpu, cluster = "cpu", CLUSTER if odd else 1
    yield Case("dropout fp32 fwd+bwd", partial(w.dropout, cpu, (n,), FP32, backward=True), peer(8))
    yield Case("dropout bf16", partial(w.dropout, cpu, (n,), BF16), peer(8))
    for percent, ratio in [(1, 1.2), (50, 2.5)]:
        mask = ((n,), percent / 100, cpu, cluster)
        for op in (w.masked_select, w.masked_scatter, w.masked_fill):
            yield Case(f"{op.__name__} {percent}%", _masked(op, mask, FP32), peer(ratio))
        yield Case(f"nonzero {percent}%", _masked(w.nonzero, mask), peer(1.5))
    yield Case("unmask 2 masks", partial(w.unmask, cpu, n, 2, cluster), peer(6), ("stock",))
    yield Case("take single elements", partial(w.take, cpu, (n,), FP32, n // 4), peer(1.3))
    rows = partial(w.take, cpu, (n // 64, 64 - odd), FP32, n // 64)
    yield Case("take 256 B rows", rows, peer(0.95))


def small(device: str) -> Iterator[Case]:
    """Calls are back to back, so the host's time counts."""
    n, on_gpu = 16384, device == "cuda"
    mask = ((n,), 0.5, device)
    scatter = partial(_masked, w.masked_scatter, mask, FP32)
    take = partial(w.take, device, (n,), FP32, n)
    cases: list[tuple[str, Callable[[], w.Workload], Target | None]] = [
        ("dropout", partial(w.dropout, device, (n,), FP32), peer(0.95)),
        ("masked_select", _masked(w.masked_select, mask, FP32), peer(0.9)),
        ("masked_scatter", scatter(), None),
        ("masked_scatter check=False", scatter(check=False), peer(0.9)),
        ("masked_fill", _masked(w.masked_fill, mask, FP32), peer(0.9)),
        ("nonzero", _masked(w.nonzero, mask), peer(0.9)),
        ("take", take, peer(0.55) if on_gpu else None),
        ("take check=False", partial(take, check=False), peer(0.9)),
    ]
    for name, make, target in cases:
        torch_op = "take" if name.startswith("take") else "stock"
        yield Case(name, make, target, (torch_op,), back_to_back=True)
