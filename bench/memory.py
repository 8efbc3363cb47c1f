"""What each op saves for backward, and the scratch that it needs, beside torch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import torchmask as tm
from bench import measure
from bench.case import Row


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    n = 2**24 if device == "cuda" else 2**22
    x = torch.randn(n // 1024, 1024, dtype=torch.bfloat16, device=device, requires_grad=True)
    data, weight = x.detach(), torch.randn(16, 1024, device=device, requires_grad=True)
    mask = torch.rand(x.shape, device=device) < 0.5
    rows = mask[:, :1].expand_as(mask)
    values = [data[mask], data[~mask]]
    masks = [mask, ~mask]

    def lora(library: Any) -> Any:
        if library is tm:
            return tm.dropout_linear(x, weight, p=0.05)
        return F.linear(F.dropout(x.float(), 0.05), weight)

    def unmask(library: Any) -> Any:
        if library is tm:
            return tm.unmask(masks, values)
        result = torch.empty_like(data)
        return result.masked_scatter_(masks[0], values[0]).masked_scatter_(masks[1], values[1])

    def compare(
        gauge: Callable[..., int], op: Callable[[Any], Any], stock: Any, limit: float
    ) -> Row:
        ours, theirs = gauge(partial(op, tm)), gauge(partial(op, stock))
        return {
            "elements": n,
            "ours_bytes": ours,
            "stock_bytes": theirs,
            "target": f"<= {limit:.0f} B",
            "met": ours <= limit,
        }

    saved = partial(compare, measure.saved_bytes)
    beyond_inputs = partial(compare, lambda call: measure.saved_bytes(call, x, weight))
    scratch = partial(compare, partial(measure.scratch_bytes, device=device))
    bits = 0.15 * n
    yield "saved by dropout", partial(saved, lambda t: t.dropout(x), F, 16)
    yield (
        "saved by dropout in place",
        partial(saved, lambda t: t.dropout(x * 1, inplace=True), F, 16),
    )
    yield "saved by LoRA's first linear, beyond its inputs", partial(beyond_inputs, lora, F, 16)
    yield "saved by masked_select", partial(saved, lambda t: t.masked_select(x, mask), torch, bits)
    yield (
        "saved by masked_scatter",
        partial(saved, lambda t: t.masked_scatter(x, mask, x), torch, bits),
    )
    yield "saved by masked_fill", partial(saved, lambda t: t.masked_fill(x, mask, 0), torch, bits)
    yield (
        "scratch of masked_select",
        partial(scratch, lambda t: t.masked_select(data, mask), torch, bits),
    )
    scatter = partial(scratch, lambda t: t.masked_scatter(data, mask, data), torch, bits)
    yield "scratch of masked_scatter", scatter
    scatter = partial(scratch, lambda t: t.masked_scatter(data, rows, data), torch, 16 * len(rows))
    yield "scratch of masked_scatter, rows", scatter
    yield "scratch of nonzero", partial(scratch, lambda t: t.nonzero(mask), torch, bits)
    yield "scratch of unmask, 2 masks", partial(scratch, unmask, torch, 2 * bits)

    # Rows of 64 bytes. The tree of partial sums has one of 128 bytes for every 31 members.
    terms = data.view(-1, 32)
    ids = torch.randint(len(terms) // 8, (len(terms),), device=device)
    sums, limit = terms[: len(terms) // 8], (32 + 128 / 31) * len(terms)
    yield (
        "scratch of index_add",
        partial(scratch, lambda t: t.index_add(sums, 0, ids, terms), torch, limit),
    )
    index = ids[:, None].expand_as(terms)
    maximum = partial(
        scratch, lambda t: t.scatter_reduce(sums, 0, index, terms, "amax"), torch, limit
    )
    yield "scratch of scatter_reduce", maximum


def describe(row: Row) -> str:
    return f"{row['ours_bytes']:12,} B  torch {row['stock_bytes']:12,} B"
