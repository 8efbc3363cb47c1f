"""What `enable()` promises, on whole programs: several routed ops in a row, and their gradients.

A program is judged as a user would judge it. Beside the same program in float64, it must be about
as near with `enable()` as without. The thresholds are the real ones, and sizes fall on both sides.
"""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from routing import enabled, routed_ops
from support import assert_same_strides, rng_state


def spread(ids, x):
    return ids[:, None].expand_as(x)


def total(x, ids, how):
    zeros = x.new_zeros(x.shape)
    if how == "scatter_add":
        return zeros.scatter_add_(0, spread(ids, x), x)
    if how == "index_add":
        return zeros.index_add_(0, ids, x)
    return zeros.index_put_((ids,), x, accumulate=True)


def read(x, ids, how):
    if how == "gather":
        return x.gather(0, spread(ids, x))
    if how == "embedding":
        return F.embedding(ids, x)
    return x[ids] if how == "index" else x.index_select(0, ids)


def group_mean(x, ids, mask, choose):
    """As graph libraries take it: a wide sum over a narrow count."""
    how = choose(["scatter_add", "index_add", "index_put"])
    count = total(torch.ones_like(x[:, :1]), ids, how).clamp(min=1)
    return x + read(total(x.abs(), ids, how) / count, ids, choose(["index", "index_select"]))


def scatter_mean(x, ids, mask, choose):
    means = torch.zeros_like(x).scatter_reduce(0, spread(ids, x), x, "mean", include_self=False)
    return x - means[ids]


def group_maximum(x, ids, mask, choose):
    """Detached, as in a softmax: rounding may decide which term gets a maximum's gradient."""
    return x - x.detach().scatter_reduce(0, spread(ids, x), x.detach(), "amax")[ids] / 4


def neighbours(x, ids, mask, choose):
    return x + read(x, ids.flip(0), choose(["gather", "embedding", "index", "index_select"]))


def masked_rows(x, ids, mask, choose):
    y = x.clone()
    y[mask[:, 0]] = x[mask[:, 0]].flip(0)
    return y


def masked_elements(x, ids, mask, choose):
    return x.masked_fill(mask, 0.5).masked_scatter(~mask, x.masked_select(~mask).sin())


def noise(x, ids, mask, choose):
    return x * F.dropout(torch.ones(x.shape, device=x.device), 0.2).to(x.dtype)


def transposed(x, ids, mask, choose):
    return x.T.contiguous().T


STEPS = [
    group_mean,
    group_mean,
    scatter_mean,
    group_maximum,
    neighbours,
    masked_rows,
    masked_elements,
    noise,
    transposed,
]
# The powers of two around which a device's thresholds lie.
POWERS = {"cpu": [12, 19, 20, 22, 22], "cuda": [12, 19, 21, 25, 26, 26]}


def run(seed, device, dtype):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    width = choose([16, 64, 128])
    rows = 2 ** POWERS[device][seed % len(POWERS[device])] // width
    x = torch.randn(rows, width, device=device).bfloat16().half().to(dtype).requires_grad_()
    ids = torch.randint(max(1, rows // choose([2, 40, 4096])), (rows,), device=device)
    y, mask = x, torch.rand(rows, width, device=device) < choose([0.1, 0.5])
    for step in [choose(STEPS) for _ in range(3)]:
        y = step(y, ids, mask, choose)
    grad = torch.rand(y.shape, device=device).to(dtype)
    return y.detach(), torch.autograd.grad(y, x, grad)[0], rng_state(device)


@pytest.mark.parametrize("seed", range(18))
def test_a_program_is_no_further_from_the_truth(device, seed):
    dtype = [torch.bfloat16, torch.float32, torch.float16, torch.float32][seed % 4]
    *exact, _ = run(seed, device, torch.float64)
    *stock, stock_state = run(seed, device, dtype)
    with enabled(), routed_ops() as routed:
        *ours, state = run(seed, device, dtype)
    assert torch.equal(state, stock_state)
    assert_same_strides(ours[0], stock[0])
    # torch's 16-bit atomics add in any order, so on a GPU its own error varies tenfold.
    again = (run(seed, device, dtype) for _ in range(30 * (device == "cuda")))
    runs = itertools.tee(itertools.chain([stock], again), len(ours))
    for k, (own, truth) in enumerate(zip(ours, exact, strict=True)):
        assert own.dtype == stock[k].dtype
        error = (own - truth).norm() - 2 * torch.finfo(dtype).eps * truth.norm()
        assert any(error <= 1.5 * (each[k] - truth).norm() for each in runs[k])
    assert routed or ours[0].numel() < 2**22
