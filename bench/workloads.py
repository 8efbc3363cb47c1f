"""Each op beside its peers, at any size, with the fewest bytes that it must move."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import torchmask as tm
from bench import cub
from bench.measure import Call

Shape = tuple[int, ...]
SECTOR = 32


@dataclasses.dataclass
class Workload:
    ours: Call
    peers: dict[str, Call]  # "stock" is the obvious torch code.
    floor_bytes: int
    expected: Call | None = None  # Where the stock result is random or rounds too often.
    tolerance: float = 0  # As a part of the largest element.

    def verify(self) -> None:
        results = []
        for call in (self.ours, self.expected or self.peers["stock"]):
            torch.manual_seed(0)
            result = call()
            results.append(result if isinstance(result, tuple) else (result,))
        for actual, expected in zip(*results, strict=True):
            if self.tolerance:
                error = (actual - expected).abs().max()
                agree = bool(error <= self.tolerance * expected.abs().max())
            else:
                agree = torch.equal(actual, expected)
            if not agree:
                raise AssertionError("torchmask's result differs from the reference")


def make_mask(shape: Shape, density: float, device: str, cluster: int = 1) -> Tensor:
    """Independent draws, each of which holds for `cluster` elements."""
    numel = math.prod(shape)
    draws = torch.rand(-(-numel // cluster), device=device) < density
    return draws[:, None].expand(-1, cluster).flatten()[:numel].view(shape)


def make_ids(kind: str, count: int, size: int, device: str) -> Tensor:
    """Uniform, sorted, or by Zipf's law in no order."""
    if kind == "Zipf":
        ranks = (size ** torch.rand(count, dtype=torch.float64, device=device)).long() - 1
        return torch.randperm(size, device=device)[ranks]
    ids = torch.randint(size, (count,), device=device)
    return ids.sort().values if kind == "sorted" else ids


def random_data(shape: Shape, dtype: torch.dtype, device: str, grad: bool = False) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=grad)


def sector_bytes(mask: Tensor, itemsize: int) -> int:
    """Of the sectors that hold an element where the mask is true."""
    width = SECTOR // itemsize
    return (
        int(F.pad(mask.flatten(), (0, -mask.numel() % width)).view(-1, width).any(1).sum()) * SECTOR
    )


def calls_of(
    forwards: dict[str, Callable[..., Tensor]],
    inputs: tuple[Tensor, ...],
    grad: Tensor | None = None,
) -> dict[str, Call]:
    """Each function on the inputs; with a `grad`, followed by its backward."""

    def run(forward: Callable[..., Tensor]) -> Any:
        result = forward(*inputs)
        if grad is None:
            return result
        # Waking autograd's thread for the GPU takes longer than some of these kernels run.
        with torch.autograd.set_multithreading_enabled(False):
            return (result.detach(), *torch.autograd.grad(result, inputs, grad))

    return {name: functools.partial(run, forward) for name, forward in forwards.items()}


def compiled_peer(function: Callable[..., Tensor], device: str) -> dict[str, Callable[..., Tensor]]:
    if device != "cuda":
        return {}
    torch.compiler.reset()
    return {"compile": torch.compile(function, dynamic=False)}


def workload_of(calls: dict[str, Call], floor_bytes: int, tolerance: float = 0) -> Workload:
    ours, expected = calls.pop("ours"), calls.pop("expected", None)
    return Workload(ours, calls, floor_bytes, expected, tolerance)


def plain_dropout(x: Tensor, p: float, shared_dims: Shape = ()) -> Tensor:
    """In float32, with the mask that the next torchmask call would draw."""
    seed = torch.randint(-(2**63), 2**63 - 1, (), device=x.device)
    return x.float() * (tm.dropout_mask(x.shape, p, seed=seed, shared_dims=shared_dims) / (1 - p))


ROUNDING = {torch.bfloat16: 2**-7, torch.float32: 1e-6}


def dropout(
    device: str,
    shape: Shape,
    dtype: torch.dtype,
    *,
    backward: bool = False,
    channels: bool = False,
    channels_last: bool = False,
) -> Workload:
    x = random_data(shape, dtype, device)
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    ours, stock = (tm.dropout2d, F.dropout2d) if channels else (tm.dropout, F.dropout)
    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x: ours(x, 0.1),
        "stock": lambda x: stock(x, 0.1),
        "expected": lambda x: plain_dropout(x, 0.1, (2, 3) if channels else ()).to(dtype),
    }
    if backward:
        forwards |= compiled_peer(forwards["stock"], device)
    grad = torch.randn_like(x) if backward else None
    calls = calls_of(forwards, (x.requires_grad_(backward),), grad)
    return workload_of(calls, x.nbytes * (4 if backward else 2), ROUNDING[dtype])


def dropout_in_place(device: str, shape: Shape, dtype: torch.dtype) -> Workload:
    ours, theirs = random_data(shape, dtype, device), random_data(shape, dtype, device)
    original = ours.clone()
    return Workload(
        lambda: tm.dropout(ours, 0.1, inplace=True),
        {"stock": lambda: F.dropout(theirs, 0.1, inplace=True)},
        2 * ours.nbytes,
        lambda: plain_dropout(original, 0.1),
        ROUNDING[dtype],
    )


def alpha_dropout(device: str, shape: Shape, dtype: torch.dtype) -> Workload:
    def expected(x: Tensor) -> Tensor:
        p, saturation = 0.1, 1.7580993408473766
        kept = plain_dropout(torch.ones_like(x), p) != 0
        scale: float = ((saturation**2 * p + 1) * (1 - p)) ** -0.5
        return scale * (torch.where(kept, x.float(), -saturation) + saturation * p)

    x = random_data(shape, dtype, device)
    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x: tm.alpha_dropout(x, 0.1, True),
        "stock": lambda x: F.alpha_dropout(x, 0.1, True),
        "expected": expected,
    }
    return workload_of(calls_of(forwards, (x,)), 2 * x.nbytes, ROUNDING[dtype])


def dropout_add(device: str, shape: Shape, dtype: torch.dtype) -> Workload:
    x, residual = (random_data(shape, dtype, device, grad=True) for _ in range(2))
    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x, r: tm.dropout_add(x, r, 0.1),
        "stock": lambda x, r: r + F.dropout(x, 0.1),
        "expected": lambda x, r: (r + plain_dropout(x, 0.1)).to(dtype),
    }
    forwards |= compiled_peer(forwards["stock"], device)
    calls = calls_of(forwards, (x, residual), torch.randn_like(x))
    return workload_of(calls, 5 * x.nbytes, ROUNDING[dtype])


def dropout_linear(device: str, shape: Shape, dtype: torch.dtype, rank: int = 16) -> Workload:
    x = random_data(shape, torch.bfloat16, device, grad=True)
    weight = random_data((rank, shape[1]), dtype, device, grad=True)
    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x, w: tm.dropout_linear(x, w, p=0.05),
        "stock": lambda x, w: F.linear(F.dropout(x.to(dtype), 0.05), w),
        "expected": lambda x, w: F.linear(plain_dropout(x, 0.05), w.float()).to(dtype),
    }
    forwards |= compiled_peer(forwards["stock"], device)
    calls = calls_of(forwards, (x, weight), random_data((shape[0], rank), dtype, device))
    return workload_of(calls, 3 * x.nbytes, ROUNDING[torch.bfloat16])


def masked_select(mask: Tensor, dtype: torch.dtype, *, backward: bool = False) -> Workload:
    x, count = random_data(mask.shape, dtype, mask.device.type, grad=backward), int(mask.sum())
    floor = mask.numel() + sector_bytes(mask, x.itemsize) + count * x.itemsize
    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x: tm.masked_select(x, mask),
        "stock": lambda x: torch.masked_select(x, mask),
        "index": lambda x: x.index_select(0, mask.nonzero()[:, 0]),
    }
    if backward:
        grad = random_data((count,), dtype, mask.device.type)
        return workload_of(calls_of(forwards, (x,), grad), floor + grad.nbytes + x.nbytes)
    calls = calls_of(forwards, (x,))
    if x.is_cuda:
        calls["cub"] = lambda: cub.select(mask, x)
    elif dtype == torch.float32:
        calls["numpy"] = functools.partial(np.compress, mask.numpy(), x.numpy())
    return workload_of(calls, floor)


def masked_scatter(mask: Tensor, dtype: torch.dtype, *, check: bool = True) -> Workload:
    device = mask.device.type
    x, source = (
        random_data(mask.shape, dtype, device),
        random_data((int(mask.sum()),), dtype, device),
    )

    def assign() -> Any:
        result = x.numpy().copy()
        result[mask.numpy()] = source.numpy()
        return result

    peers: dict[str, Call] = {
        "stock": lambda: x.masked_scatter(mask, source),
        "index": lambda: x.index_copy(0, mask.nonzero()[:, 0], source),
    }
    if x.is_cpu and dtype == torch.float32:
        peers["numpy"] = assign
    floor = mask.numel() + sector_bytes(~mask, x.itemsize) + source.nbytes + x.nbytes
    return Workload(lambda: tm.masked_scatter(x, mask, source, check=check), peers, floor)


def masked_fill(mask: Tensor, dtype: torch.dtype, batch: Shape = ()) -> Workload:
    x = random_data((*batch, *mask.shape), dtype, mask.device.type)
    value = x.new_tensor(-1.0)
    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x, mask: tm.masked_fill(x, mask, -1.0),
        "stock": lambda x, mask: x.masked_fill(mask, -1.0),
        "where": lambda x, mask: torch.where(mask, value, x),
    }
    calls = calls_of(forwards | compiled_peer(forwards["stock"], mask.device.type), (x, mask))
    if x.is_cpu and dtype == torch.float32:
        calls["numpy"] = functools.partial(np.where, mask.numpy(), np.float32(-1), x.numpy())
    floor = mask.numel() + math.prod(batch) * sector_bytes(~mask, x.itemsize) + x.nbytes
    return workload_of(calls, floor)


def nonzero(mask: Tensor) -> Workload:
    count = int(mask.sum())
    peers: dict[str, Call] = {
        "stock": lambda: mask.nonzero(),
        "static": lambda: torch.nonzero_static(mask, size=count),
    }
    if mask.dim() == 1 and mask.is_cuda:
        peers["cub"] = lambda: cub.select(mask)
    elif mask.dim() == 1:
        peers["numpy"] = functools.partial(np.flatnonzero, mask.numpy())
    return Workload(lambda: tm.nonzero(mask), peers, mask.numel() + 8 * count * mask.dim())


def unmask(device: str, numel: int, count: int, cluster: int = 1) -> Workload:
    owner = torch.randint(count, (-(-numel // cluster), 1), dtype=torch.uint8, device=device)
    masks = [owner.expand(-1, cluster).flatten()[:numel] == k for k in range(count)]
    values = [random_data((int(mask.sum()),), torch.float32, device) for mask in masks]

    def merge(write: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        result = torch.empty(numel, device=device)
        for mask, source in zip(masks, values, strict=True):
            write(result, mask, source)
        return result

    peers: dict[str, Call] = {
        "stock": lambda: merge(Tensor.masked_scatter_),
        "index": lambda: merge(lambda x, mask, v: x.index_copy_(0, mask.nonzero()[:, 0], v)),
    }
    return Workload(lambda: tm.unmask(masks, values), peers, numel * (count + 8))


def compress_rows(mask: Tensor, width: int) -> Workload:
    x = random_data((*mask.shape, width), torch.bfloat16, mask.device.type, grad=True)
    grad = torch.randn_like(x.detach()[mask])
    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x: tm.compress(x, mask),
        "stock": lambda x: x[mask],
        "index": lambda x: x.view(-1, width).index_select(0, mask.flatten().nonzero()[:, 0]),
    }
    return workload_of(calls_of(forwards, (x,), grad), 3 * grad.nbytes + x.nbytes)


def scatter_rows(mask: Tensor, width: int) -> Workload:
    x = random_data((*mask.shape, width), torch.bfloat16, mask.device.type, grad=True)
    source = torch.randn_like(x.detach()[mask], requires_grad=True)
    expanded = mask[..., None].expand_as(x)

    def by_index(x: Tensor, source: Tensor) -> Tensor:
        return x.view(-1, width).index_copy(0, mask.flatten().nonzero()[:, 0], source).view_as(x)

    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x, source: tm.masked_scatter(x, expanded, source),
        "stock": lambda x, source: x.masked_scatter(expanded, source),
        "index": by_index,
    }
    calls = calls_of(forwards, (x, source), torch.randn_like(x))
    return workload_of(calls, 4 * x.nbytes + source.nbytes)


def three_tensors(mask: Tensor) -> Workload:
    edges = torch.randint(2**40, (2, len(mask)), device=mask.device)
    a, b = (random_data(mask.shape, torch.float32, mask.device.type) for _ in range(2))

    def ours() -> tuple[Tensor, ...]:
        packed = tm.PackedMask(mask)
        return tm.compress(edges, packed, 1), tm.compress(a, packed), tm.compress(b, packed)

    def by_index() -> tuple[Tensor, ...]:
        index = mask.nonzero()[:, 0]
        return edges.index_select(1, index), a.index_select(0, index), b.index_select(0, index)

    floor = len(mask) + 2 * (sector_bytes(mask, 8) + sector_bytes(mask, 4)) + 24 * int(mask.sum())
    peers: dict[str, Call] = {
        "stock": lambda: (edges[:, mask], a[mask], b[mask]),
        "index": by_index,
    }
    return Workload(ours, peers, floor)


def take(
    device: str, shape: Shape, dtype: torch.dtype, count: int, dim: int = 0, **options: Any
) -> Workload:
    x, length = random_data(shape, dtype, device), shape[dim]
    index = torch.randint(length, (count,), device=device)
    clips, axis = options.get("mode") == "clip", dim if len(shape) > 1 else None
    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda x, index: tm.take(x, index, axis, **options),
        "stock": lambda x, index: x.index_select(
            dim, index.clamp(0, length - 1) if clips else index
        ),
        "index": lambda x, index: x[(slice(None),) * dim + (index,)],
    }
    if len(shape) == 1 and not clips:  # Small calls time Python, so both sides are spelt alike.
        check = options.get("check", True)
        forwards["ours"] = lambda x, index: tm.take(x, index, check=check)
        forwards["take"] = lambda x, index: torch.take(x, index)
    calls = calls_of(forwards | compiled_peer(forwards["stock"], device), (x, index))
    if x.is_cpu and dtype == torch.float32:
        calls["numpy"] = functools.partial(np.take, x.numpy(), index.numpy(), dim)
    row = math.prod(shape[dim + 1 :]) * x.itemsize
    sectors = (index * row + row - 1) // SECTOR - index * row // SECTOR + 1
    read = x.nbytes if dim > 0 else int(sectors.sum()) * SECTOR
    return workload_of(calls, index.nbytes + read + x.nbytes // length * count)


def embedding(device: str, shape: Shape, dtype: torch.dtype, count: int) -> Workload:
    weight = random_data(shape, dtype, device, grad=True)
    ids = make_ids("Zipf", count, shape[0], device)
    forwards: dict[str, Callable[..., Tensor]] = {
        "ours": lambda w: tm.embedding(ids, w),
        "stock": lambda w: F.embedding(ids, w),
        "atomics": lambda w: w.index_select(0, ids),
        "expected": lambda w: w.float().index_select(0, ids).to(dtype),
    }
    grad = random_data((count, shape[1]), dtype, device)
    floor = len(ids.unique()) * grad[0].nbytes + 2 * (grad.nbytes + ids.nbytes) + weight.nbytes
    return workload_of(calls_of(forwards, (weight,), grad), floor, max(1e-4, ROUNDING[dtype]))
