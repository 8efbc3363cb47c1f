"""The ops that write and reduce, beside their peers, and their targets."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import torchmask as tm
from bench import workloads as w
from bench.case import Case, Target
from bench.cases import BF16, DTYPES, FP32, floor, peer
from bench.measure import Call
from bench.workloads import Workload, make_ids, random_data

Forwards = dict[str, Callable[..., Tensor]]
Reduce = Literal["sum", "amax"]

# Of a float32 sum of up to a few million terms, by atomics.
_TOLERANCE = {BF16: 2**-7, FP32: 1e-3}


def _rows_touched(ids: Tensor, size: int) -> int:
    return int(ids.bincount(minlength=size).count_nonzero())


def _csr(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
    """A CSR matrix with int32 indices, whose entries count the pairs (row, column)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CSR is in beta.
        ones = torch.ones_like(rows, dtype=FP32)
        coo = torch.sparse_coo_tensor(torch.stack([rows, columns]), ones, shape)
        matrix = coo.coalesce().to_sparse_csr()
        narrow = matrix.crow_indices().int(), matrix.col_indices().int()
        return torch.sparse_csr_tensor(*narrow, matrix.values(), shape)


def index_add(
    device: str, kind: str, count: int, size: int, width: int, dtype: torch.dtype
) -> Workload:
    ids, source = (
        make_ids(kind, count, size, device),
        random_data((count, width), dtype, device).squeeze(1),
    )
    ours, theirs = (source.new_zeros(size, *source.shape[1:]) for _ in range(2))
    expanded = ids[:, None].expand_as(source) if width > 1 else ids
    forwards: Forwards = {
        "stock": lambda x, ids, source: x.index_add_(0, ids, source),
        "scatter_add": lambda x, ids, source: x.scatter_add_(0, expanded, source),
        "index_put": lambda x, ids, source: x.index_put_((ids,), source, accumulate=True),
    }
    if (
        kind == "Zipf" and device == "cuda"
    ):  # There it goes down the commonest id's rows one by one.
        del forwards["index_put"]
    peers = w.calls_of(forwards | w.compiled_peer(forwards["stock"], device), (theirs, ids, source))
    return Workload(
        lambda: tm.index_add_(ours, 0, ids, source),
        peers,
        ids.nbytes + source.nbytes + 2 * _rows_touched(ids, size) * width * source.itemsize,
        lambda: torch.zeros_like(ours, dtype=FP32).index_add_(0, ids, source.float()),
        _TOLERANCE[dtype],
    )


def narrow_in_place(
    device: str,
    count: int,
    size: int,
    width: int,
    dtype: torch.dtype,
    reduce: Any,
) -> Workload:
    source = random_data((count, width), dtype, device)
    index = make_ids("uniform", count, size, device)[:, None].expand_as(source)
    ours, theirs = (source.new_zeros(size, width) for _ in range(2))
    return Workload(
        lambda: tm.scatter_reduce_(ours, 0, index, source, reduce),
        {"stock": lambda: theirs.scatter_reduce_(0, index, source, reduce)},
        8 * count + source.nbytes + 2 * ours.nbytes,
        lambda: torch.zeros_like(ours, dtype=FP32).scatter_reduce_(
            0, index, source.float(), reduce
        ),
        _TOLERANCE[dtype],
    )


def aggregate(
    device: str, kind: str, count: int, size: int, dtype: torch.dtype, reduce: Reduce
) -> Workload:
    ids, values = make_ids(kind, count, size, device), random_data((count, 128), dtype, device)
    groups, expanded = tm.Groups(ids, size), ids[:, None].expand_as(values)

    def stock(values: Tensor) -> Tensor:
        zeros = values.new_zeros(size, 128)
        if reduce == "sum":
            return zeros.index_add_(0, ids, values)
        return zeros.scatter_reduce_(0, expanded, values, reduce, include_self=False)

    forwards: Forwards = {
        "ours": lambda values: tm.aggregate(values, groups, reduce),
        "stock": stock,
        "expected": lambda values: stock(values.float()),
    } | w.compiled_peer(stock, device)
    # On a GPU, index_put adds the rows of one id serially, so Zipf's commonest would stall it.
    if reduce == "sum" and kind != "Zipf":
        forwards["index_put"] = lambda values: values.new_zeros(size, 128).index_put_(
            (ids,), values, accumulate=True
        )
    if reduce == "sum" and dtype == FP32:  # Like the Groups, the matrix is made before.
        forwards["csr"] = _csr(ids, torch.arange(count, device=device), (size, count)).mm
    least = values.nbytes + size * values[0].nbytes + ids.nbytes
    return w.workload_of(w.calls_of(forwards, (values,)), least, _TOLERANCE[dtype])


def over_offsets(device: str, count: int, size: int, width: int) -> Workload:
    offsets = tm.Groups(make_ids("uniform", count, size, device), size).offsets
    values, groups = (
        random_data((count, width), FP32, device).squeeze(1),
        tm.Groups.from_offsets(offsets, count),
    )
    return Workload(
        lambda: tm.aggregate(values, groups),
        {"stock": lambda: torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True)},
        values.nbytes + offsets.nbytes + size * values[0].nbytes,
        tolerance=_TOLERANCE[FP32],
    )


def message_passing(device: str, kind: str, edges: int, nodes: int) -> Workload:
    targets, sources = (
        make_ids(kind, edges, nodes, device),
        make_ids("uniform", edges, nodes, device),
    )
    by_target, by_source = tm.Groups(targets, nodes), tm.Groups(sources, nodes)
    x, grad = (
        random_data((nodes, 128), FP32, device, grad=True),
        random_data((nodes, 128), FP32, device),
    )

    forwards: Forwards = {
        "ours": lambda x: tm.aggregate(x, by_target, index=by_source),
        "stock": lambda x: torch.zeros_like(x).index_add_(0, targets, x.index_select(0, sources)),
    }
    forward, backward = (
        _csr(*ends, (nodes, nodes)) for ends in [(targets, sources), (sources, targets)]
    )
    calls = w.calls_of(forwards, (x,), grad) | {
        "csr": lambda: (forward @ x.detach(), backward @ grad)
    }
    return w.workload_of(calls, 2 * (edges * (x[0].nbytes + 8) + x.nbytes), _TOLERANCE[FP32])


def embedding_bag(device: str, kind: str, bags: int, size: int) -> Workload:
    ids, table = (
        make_ids(kind, bags * 32, size, device),
        random_data((size, 128), FP32, device, grad=True),
    )
    offsets, grad = torch.arange(bags, device=device) * 32, random_data((bags, 128), FP32, device)
    forwards: Forwards = {
        "ours": lambda table: tm.embedding_bag(ids, table, offsets, mode="sum"),
        "stock": lambda table: F.embedding_bag(ids, table, offsets, mode="sum"),
    }
    least = (
        _rows_touched(ids, size) * table[0].nbytes + 2 * (grad.nbytes + ids.nbytes) + table.nbytes
    )
    return w.workload_of(w.calls_of(forwards, (table,), grad), least, _TOLERANCE[FP32])


def gather_patches(device: str, samples: int, check: bool) -> Workload:
    x = random_data((samples, 196, 1024), BF16, device, grad=True)
    index = torch.rand(samples, 196, device=device).argsort()[:, :49, None].expand(-1, -1, 1024)
    forwards: Forwards = {
        "ours": lambda x: tm.gather(x, 1, index, check=check),
        "stock": lambda x: x.gather(1, index),
    }
    grad = random_data(index.shape, BF16, device)
    return w.workload_of(w.calls_of(forwards, (x,), grad), 3 * grad.nbytes + x.nbytes)


def experts(device: str, tokens: int, top: int, count: int, width: int, check: bool) -> Workload:
    """Dispatch and combine, around experts that return what they are given."""
    gates, chosen = torch.rand(tokens, count, device=device).topk(top)
    x, grad = (
        random_data((tokens, width), BF16, device, grad=True),
        random_data((tokens, width), BF16, device),
    )

    def ours(x: Tensor, gates: Tensor) -> Tensor:
        order = tm.Groups(chosen.flatten(), count, check=check).order
        by_token = tm.Groups(order // top, tokens, check=check)
        return tm.aggregate(tm.take(x, by_token, 0), by_token, weights=gates.flatten()[order])

    def stock(x: Tensor, gates: Tensor) -> Tensor:
        order = chosen.flatten().argsort(stable=True)
        rows = order // top
        weighted = x.index_select(0, rows) * gates.flatten()[order, None].to(x.dtype)
        return torch.zeros_like(x).index_add_(0, rows, weighted)

    forwards: Forwards = {
        "ours": ours,
        "stock": stock,
        "expected": lambda x, gates: stock(x.float(), gates),
    }
    calls = w.calls_of(forwards, (x, gates.requires_grad_()), grad)
    return w.workload_of(calls, (5 * top + 4) * x.nbytes, 2 * _TOLERANCE[BF16])


def masked_put(device: str, shape: w.Shape, dtype: torch.dtype, accumulate: bool) -> Workload:
    mask, ours = w.make_mask(shape[:1], 0.5, device), random_data(shape, dtype, device)
    theirs, values = ours.clone(), torch.randn_like(ours[mask])

    def stock() -> Tensor:
        if accumulate:
            theirs[mask] += values
        else:
            theirs[mask] = values
        return theirs

    def by_index() -> Tensor:
        return (theirs.index_add_ if accumulate else theirs.index_copy_)(
            0, mask.nonzero()[:, 0], values
        )

    peers: dict[str, Call] = {"stock": stock, "index": by_index}
    if not accumulate:
        peers["scatter"] = lambda: theirs.masked_scatter_(
            mask.view(-1, *[1] * (len(shape) - 1)), values
        )
    # A sector that is only partly overwritten must be read too.
    changed = values.nbytes if len(shape) > 1 else w.sector_bytes(mask, ours.itemsize)
    least = len(mask) + values.nbytes + changed * (2 if accumulate or len(shape) == 1 else 1)
    return Workload(lambda: tm.masked_put_(ours, mask, values, accumulate=accumulate), peers, least)


def writing(device: str) -> Iterator[Case]:
    """On the CPU every size is a 64th, and every target is to match the best peer."""
    million = 10**6 if device == "cuda" else 10**6 // 64
    scaled = 1 if device == "cuda" else 64

    def case(name: str, target: Target, build: Callable[..., Workload], *args: Any) -> Case:
        on_cpu = peer(0.8 if build is message_passing else 1)
        return Case(name, partial(build, device, *args), target if device == "cuda" else on_cpu)

    for kind in ("uniform", "Zipf", "sorted"):
        skewed = kind == "Zipf"
        for label, count, width, dtype, ratio in [
            ("128 fp32", 8, 128, FP32, 1.35),
            ("128 bf16", 8, 128, BF16, 4 if skewed else 1.35),
            ("16 fp32", 16, 16, FP32, 2.3 if skewed else 1),
            ("single fp32", 32, 1, FP32, 0.95),
        ]:
            yield case(
                f"index_add_ {label}, {kind}",
                peer(ratio),
                index_add,
                kind,
                count * million,
                million,
                width,
                dtype,
            )
        for reduce, (label, dtype) in itertools.product(("sum", "amax"), DTYPES.items()):
            yield case(
                f"aggregate {reduce} {label}, {kind}",
                floor(1.3),
                aggregate,
                kind,
                8 * million,
                million,
                dtype,
                reduce,
            )
        yield case(
            f"message passing fwd+bwd, {kind}",
            peer(1),
            message_passing,
            kind,
            16 * million,
            million,
        )

    for reduce, (label, dtype) in itertools.product(("mean", "amax"), DTYPES.items()):
        name = f"scatter_reduce_ {reduce} 4 {label}"
        make = partial(narrow_in_place, device, 16 * million, million, 4, dtype, reduce)
        # A GPU sorts for a mean, to give the same bits at every run, and torch does not.
        yield Case(name, make, None if (device, reduce) == ("cuda", "mean") else peer(1))
    for width, length in itertools.product((1, 16, 128), (8, 1000)):
        name = f"aggregate over offsets, width {width}, {length} a group"
        yield case(name, peer(1), over_offsets, 8 * million, 8 * million // length, width)
    yield case(
        "embedding_bag fwd+bwd, Zipf", peer(3), embedding_bag, "Zipf", 65536 // scaled, 4 * million
    )
    for check, suffix in [(True, ""), (False, ", check=False")]:
        yield case(
            f"gather of rows fwd+bwd{suffix}", peer(1.7), gather_patches, 1024 // scaled, check
        )
        for top, count, width in [(2, 8, 4096), (8, 128, 2048)]:
            name = f"experts fwd+bwd, {top} of {count}{suffix}"
            yield case(name, floor(1.45), experts, 16384 // scaled, top, count, width, check)
    for accumulate, sign in [(False, "="), (True, "+=")]:
        target = peer(3 if accumulate else 2)
        yield case(
            f"x[mask] {sign} v, elements", target, masked_put, (64 * million,), FP32, accumulate
        )
        yield case(
            f"x[mask] {sign} v, rows", target, masked_put, (31250 // scaled, 4096), BF16, accumulate
        )
