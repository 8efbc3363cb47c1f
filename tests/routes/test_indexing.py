"""Random indexing expressions, read and written, give torch's values, strides and errors."""

import random as choices

import pytest
import torch
from routing import check_unchanged, routed_ops
from support import LAYOUTS, random

DTYPES = [torch.float64, torch.float64, torch.float32, torch.int64, torch.bool, torch.complex128]


def laid_out(pick, x):
    kind = pick.choice([*LAYOUTS, "contiguous", "contiguous", "shuffled", "expanded"])
    if kind == "expanded":
        return x[tuple(slice(pick.choice([1, None])) for _ in x.shape)].expand(x.shape)
    if kind == "shuffled":
        order = pick.sample(range(x.dim()), x.dim())
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
    return LAYOUTS[kind](x)


def index_for(pick, sizes, device, action):
    """An entry for the next of `sizes`, and how many of them it covers."""
    kinds = ["all"] * 4 + ["mask", "ids"] * 2 + ["part", "one", "new"] * (action != "accumulate")
    kind, distinct = pick.choice(kinds), action in ("write", "add")
    if kind == "mask":
        shape = list(sizes[: pick.randint(1, len(sizes))])
        shape[-1] += pick.random() < 0.05
        mask = torch.rand(shape) < pick.choice([0, 0.5, 0.5, 1])
        return laid_out(pick, mask.to(device, torch.uint8 if pick.random() < 0.05 else None)), len(
            shape
        )
    if kind == "ids" and sizes[0] > 0:
        n, shape = sizes[0], pick.choice([(), (0,), (1,), (3,), (5,), (2, 3), (1, 2)])
        ids = torch.randperm(n)[: pick.randint(1, n)] if distinct else torch.randint(n, shape)
        ids = ids - n * (torch.rand(ids.shape) < 0.3)
        if device == "cpu" and pick.random() < 0.05:  # On a GPU this is a device assertion.
            ids = ids + 2 * n
        ids = ids.to(pick.choice([device, device, "cpu"]), pick.choice([torch.int64, torch.int32]))
        return (ids if distinct else laid_out(pick, ids)), 1
    plain = {"part": slice(1, None, pick.choice([1, 2])), "one": 0, "new": None}
    return plain.get(kind, slice(None)), int(kind != "new")


def expression(seed, device):
    pick = choices.Random(seed)
    action = pick.choice(["read", "read", "write", "write", "add", "accumulate"])
    shape = [
        pick.choice([1, 2, 3, 5, 8, 8, 0 if pick.random() < 0.2 else 4])
        for _ in range(pick.randint(1, 4))
    ]
    dtype = pick.choice(DTYPES)
    torch.manual_seed(seed)
    key, covered = [], 0
    while covered < len(shape) and (not key or pick.random() < 0.6):
        entry, dims = index_for(pick, shape[covered:], device, action)
        key.append(entry)
        covered += dims
    key, state = tuple(key), pick.getstate()
    derives = (dtype.is_floating_point or dtype.is_complex) and pick.random() < 0.6

    def run():
        pick.setstate(state)
        torch.manual_seed(seed)
        leaves = [random(shape, dtype, device).requires_grad_(derives)]
        x = laid_out(pick, leaves[0].clone())
        if action == "read":
            result = x[key]
        else:
            selection = torch.empty(shape, device=device)[key].shape
            sizes = [
                pick.choice([n] * 8 + [1, 1, n + 1]) for n in selection[pick.choice([0, 0, 1, 9]) :]
            ]
            leaves.append(random(sizes, dtype, device).requires_grad_(derives))
            values = laid_out(pick, leaves[1]) if pick.random() < 0.85 else 1
            if action == "write":
                x[key] = values
            elif action == "add":
                x[key] += values
            else:
                indices = [entry if torch.is_tensor(entry) else None for entry in key]
                torch.ops.aten.index_put_(x, indices, values, True)
            result = x
        grads = [None, None]
        if derives:
            grad = random(result.shape, dtype, device)
            grads[: len(leaves)] = torch.autograd.grad(result, leaves, grad, allow_unused=True)
        return result, x._version, grads

    return run


@pytest.mark.parametrize("first", range(0, 4000, 500))
def test_random_expressions(device, first):
    with routed_ops() as routed:
        for seed in range(first, first + 500):
            try:
                check_unchanged(expression(seed, device), grads=2)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}: {error}") from error
    assert {"index", "index_put_"} <= routed
