"""A seeded sweep of random shapes, layouts and dtypes, in search of calls where torch is faster."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchmask as tm
from bench import measure
from bench import workloads as w
from bench.case import Row
from bench.measure import Call
from bench.random_inputs import Draw

CASES_A_FAMILY = 200
LEAST_SPEEDUP = 0.8
# Powers of two of the number of elements. Smaller calls are bound by the host.
_POWERS = {"cuda": (24, 27), "cpu": (18, 21)}

Forward = Callable[..., Tensor]
# Ours, torch's, the tensors that both take, and what to expect if torch's result will not do.
Pair = tuple[Forward, Forward, tuple[Tensor, ...], Forward | None]


def _both(name: str, *args: Any) -> tuple[Forward, Forward]:
    """torchmask's function and the Tensor method of one name. `...` stands for a second input."""

    def forward(owner: Any, x: Tensor, *other: Tensor) -> Tensor:
        result: Tensor = getattr(owner, name)(x, *(other[0] if a is ... else a for a in args))
        return result

    return partial(forward, tm), partial(forward, Tensor)


def _in_float32(forward: Forward) -> Forward:
    return lambda *inputs: forward(*(tensor.float() for tensor in inputs))


def dropout(d: Draw) -> Pair:
    stock = partial(F.dropout, p=0.1)
    return partial(tm.dropout, p=0.1), stock, (d.data(),), partial(w.plain_dropout, p=0.1)


def dropout_in_place(d: Draw) -> Pair:
    d.backward = False
    ours, stock = (partial(f, p=0.1, inplace=True) for f in (tm.dropout, F.dropout))
    return ours, stock, (d.data(),), partial(w.plain_dropout, p=0.1)


def channel_dropout(d: Draw) -> Pair:
    shared = tuple(range(2, len(d.shape)))
    return (
        partial(tm.dropout, p=0.1, shared_dims=shared),
        partial(torch.feature_dropout, p=0.1, train=True),
        (d.data(),),
        partial(w.plain_dropout, p=0.1, shared_dims=shared),
    )


def dropout_add(d: Draw) -> Pair:
    return (
        partial(tm.dropout_add, p=0.1),
        lambda x, residual: residual + F.dropout(x, 0.1),
        (d.data(), d.data()),
        lambda x, residual: residual + w.plain_dropout(x, 0.1),
    )


def dropout_linear(d: Draw) -> Pair:
    rank = d.note("rank", d.width(1, 2, 4, 8, 16, 17, 32, 64, 128))
    return (
        partial(tm.dropout_linear, p=0.1),
        lambda x, a: F.linear(F.dropout(x, 0.1), a),
        (d.data(), d.weight(rank, d.shape[-1])),
        lambda x, a: F.linear(w.plain_dropout(x, 0.1), a.float()),
    )


def lora_linear(d: Draw) -> Pair:
    rank = d.note("rank", d.width(2, 4, 8, 16, 17, 32, 64, 128))
    out, p = d.note("out", d.width(2, 17, 250, 768, 1024)), d.note("p", d.choice([0.0, 0.1]))
    base = d.weight(out, d.shape[-1])

    def layer(drop: Forward, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return F.linear(x, base.to(x.dtype)) + F.linear(F.linear(drop(x, p), a), b) * 2

    return (
        lambda x, a, b: tm.lora_linear(x, base, None, a, b, 2.0, p),
        partial(layer, F.dropout),
        (d.data(), d.weight(rank, d.shape[-1]), d.weight(out, rank)),
        _in_float32(partial(layer, w.plain_dropout)),
    )


def masked_fill(d: Draw) -> Pair:
    x = d.data()
    return *_both("masked_fill", d.mask_for(x), -1.0), (x,), None


def masked_fill_(d: Draw) -> Pair:
    d.backward = False
    x = d.data()
    return *_both("masked_fill_", d.mask_for(x), -1.0), (x,), None


def masked_select(d: Draw) -> Pair:
    x = d.data()
    return *_both("masked_select", d.mask_for(x)), (x,), None


def masked_scatter(d: Draw) -> Pair:
    x = d.data()
    mask = d.mask_for(x)
    source = torch.randn_like(x.masked_select(mask))
    return *_both("masked_scatter", mask, ...), (x, source), None


def compress(d: Draw) -> Pair:
    mask, dim = d.mask_over_dims()
    key = (*[slice(None)] * dim, mask)
    return lambda x: tm.compress(x, mask, dim), lambda x: x[key], (d.data(),), None


def masked_put_(d: Draw) -> Pair:
    d.backward = False
    x, (mask, dim) = d.data(), d.mask_over_dims()
    key: Any = (*[slice(None)] * dim, mask)

    def stock(x: Tensor, values: Tensor) -> Tensor:
        x[key] = values
        return x

    values = torch.randn_like(x[key])
    return lambda x, values: tm.masked_put_(x, mask, values, dim), stock, (x, values), None


def nonzero(d: Draw) -> Pair:
    d.backward = False
    return *_both("nonzero"), (d.mask_for(d.data(), may_broadcast=False),), None


def index_select(d: Draw) -> Pair:
    dim = d.dim()
    ours, stock = _both("index_select", dim, d.index(d.shape[dim]))
    return ours, stock, (d.data(),), _in_float32(stock)


def take(d: Draw) -> Pair:
    numel = math.prod(d.shape)
    ours, stock = _both("take", d.index(numel))
    return ours, stock, (d.data(),), _in_float32(stock)


def embedding(d: Draw) -> Pair:
    d.shape = (math.prod(d.shape[:-1]), d.shape[-1])
    ids, limit = d.index(d.shape[0]), d.note("max_norm", d.choice([None, None, 1.0]))
    ours, stock = (partial(f, ids, max_norm=limit) for f in (tm.embedding, F.embedding))
    # torch's max_norm misreads a table that is not contiguous, on a GPU.
    return ours, stock, (d.data(),), lambda weight: stock(weight.float().contiguous())


def gather(d: Draw) -> Pair:
    dim = d.dim()
    ours, stock = _both("gather", dim, d.aligned_index(dim))
    return ours, stock, (d.data(),), _in_float32(stock)


def _write(d: Draw, name: str, dim: int, index: Tensor, *args: str) -> Pair:
    """Half of the calls that have no backward are in place."""
    in_place = d.note("in place", not d.backward and d.choice([False, True]))
    ours, stock = _both(name + "_" * in_place, dim, index, ..., *args)
    count = index.shape[dim if index.dim() > 1 else 0]
    source = d.data((*d.shape[:dim], count, *d.shape[dim + 1 :]))
    return ours, stock, (d.data(), source), _in_float32(stock)


def index_add(d: Draw) -> Pair:
    dim = d.dim()
    return _write(d, "index_add", dim, d.index(d.shape[dim]))


def index_copy(d: Draw) -> Pair:
    dim = d.dim()
    distinct = torch.randperm(d.shape[dim], device=d.device)[: -(-d.shape[dim] // 2)]
    return _write(d, "index_copy", dim, distinct)


def scatter_add(d: Draw) -> Pair:
    dim = d.dim()
    return _write(d, "scatter_add", dim, d.aligned_index(dim))


def scatter_reduce(d: Draw) -> Pair:
    dim = d.dim()
    reduce = d.note("reduce", d.choice(["mean", "amax"]))
    return _write(d, "scatter_reduce", dim, d.aligned_index(dim), reduce)


def embedding_bag(d: Draw) -> Pair:
    d.shape = (math.prod(d.shape[:-1]), d.shape[-1])
    ids = d.index(d.shape[0])
    mode: Any = d.note("mode", d.choice(["sum", "mean"]))
    offsets = torch.arange(0, len(ids), d.note("bag", d.choice([2, 17, 250])), device=d.device)
    ours, stock = (
        partial(f, ids, offsets=offsets, mode=mode) for f in (tm.embedding_bag, F.embedding_bag)
    )
    return ours, stock, (d.data(),), _in_float32(stock)


def aggregate(d: Draw) -> Pair:
    size = -(-d.shape[0] // d.note("members a group", d.choice([2, 17, 250])))
    ids = torch.randint(size, d.shape[:1], device=d.device)
    groups = tm.Groups(ids, size)

    def stock(x: Tensor) -> Tensor:
        return x.new_zeros(size, *x.shape[1:]).index_add_(0, ids, x)

    return lambda x: tm.aggregate(x, groups), stock, (d.data(),), _in_float32(stock)


FAMILIES: dict[str, list[Callable[[Draw], Pair]]] = {
    "dropout": [dropout, dropout_in_place, channel_dropout, dropout_add],
    "LoRA": [dropout_linear, lora_linear],
    "masks": [
        *(masked_fill, masked_fill_, masked_select, masked_scatter),
        *(compress, masked_put_, nonzero),
    ],
    "take": [index_select, take, embedding],
    "writing": [
        *(gather, index_add, index_copy, scatter_add, scatter_reduce),
        *(embedding_bag, aggregate),
    ],
}


def verify(d: Draw, pair: Pair) -> None:
    """Compares the results, each from inputs of its own, since the op may change them."""
    ours, stock, inputs, expected = pair

    def on_copies(forward: Forward) -> Call:
        return lambda: forward(*(d.copy_of(tensor) for tensor in inputs))

    tolerance = 0 if not expected else 2**-5 if d.dtype.itemsize == 2 else 1e-3
    w.Workload(on_copies(ours), {}, 0, on_copies(expected or stock), tolerance).verify()


def _case(device: str, family: str, op: Callable[[Draw], Pair], seed: int) -> Row:
    d = Draw(seed, device, _POWERS[device])
    ours, stock, inputs, _ = pair = op(d)
    verify(d, pair)
    grad = torch.randn_like(stock(*inputs)) if d.backward else None
    inputs = tuple(tensor.requires_grad_(d.backward) for tensor in inputs)
    calls = w.calls_of({"ours": ours, "stock": stock}, inputs, grad)
    times = measure.median_times(calls, device, rounds=3 if device == "cuda" else 5)
    speedup = times["stock"] / times["ours"]
    row: Row = {
        "family": family,
        "case": str(d),
        "ours_us": round(times["ours"], 1),
        "stock_us": round(times["stock"], 1),
        "speedup": round(speedup, 3),
        "target": f">= {LEAST_SPEEDUP}x stock",
        "met": speedup >= LEAST_SPEEDUP,
    }
    if (
        device == "cuda" and not row["met"]
    ):  # Tells a slow kernel from a GPU that waits for the host.
        own, other = (measure.kernel_time_and_launches(call)[0] for call in calls.values())
        row["kernel_speedup"] = round(other / own, 3)
    return row


def runs(device: str, seed: int) -> Iterator[tuple[str, Callable[[], Row]]]:
    """A case is named by its op and its own seed, which fixes all else."""
    seeds = random.Random(seed)
    for family, ops in FAMILIES.items():
        for k in range(CASES_A_FAMILY):
            op, own = ops[k % len(ops)], seeds.getrandbits(32)
            yield f"{op.__name__} {own}", partial(_case, device, family, op, own)


def describe(row: Row) -> str:
    return f"{row['ours_us']:8.1f} us {row['speedup']:5.2f}x  {row['case']}"
