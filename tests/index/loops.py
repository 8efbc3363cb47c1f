"""Reductions as plain loops over Python numbers, which round nothing until the end."""

import math

import torch

REDUCTIONS = ["sum", "mean", "amax", "amin"]


def reduce_numbers(numbers, reduce):
    if reduce in ("amax", "amin"):
        return (
            math.nan
            if any(x != x for x in numbers)
            else (max if reduce == "amax" else min)(numbers)
        )
    total = sum(numbers)
    if reduce == "sum":
        return total
    return total // len(numbers) if isinstance(total, int) else total / len(numbers)


def reduce_rows(rows, ids, base, reduce, include_base):
    """Row g of the result reduces the rows whose id is g. With none, it is the base's."""
    members = {}
    for row, g in zip(rows.tolist(), ids.tolist(), strict=True):
        members.setdefault(g, []).append(row)
    members.pop(-1, None)
    result = base.tolist()
    for g, own in members.items():
        columns = zip(*own, *[result[g]] * include_base, strict=True)
        result[g] = [reduce_numbers(column, reduce) for column in columns]
    wide = torch.promote_types(base.dtype, torch.float64) if base.is_floating_point() else None
    return torch.tensor(result, dtype=wide).to(base.dtype).view(base.shape)


def small_integers(shape, dtype, device):
    """Their sums are exact in float32, in any order."""
    return torch.randint(0 if dtype == torch.uint8 else -3, 4, shape).to(device, dtype)


def ids_of(kind, count, size, device):
    ids = {
        "uniform": lambda: torch.randint(size, (count,)),
        "zipf": lambda: torch.randperm(size)[(size ** torch.rand(count)).long() - 1],
        "sorted": lambda: torch.randint(size, (count,)).sort().values,
        "one": lambda: torch.full((count,), size // 2),
    }[kind]()
    return ids.to(device)
