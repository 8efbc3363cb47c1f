import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    LAYOUTS,
    REALS,
    assert_near,
    check_derivatives,
    leaf,
    random,
    reference_dropout,
    reference_mask,
    saved_bytes,
)

import torchmask as tm

HALF, BF16, FLOAT, DOUBLE = REALS


def check_linear(x, weight, bias, p=0.3):
    inputs = [t.detach().requires_grad_() for t in (x, weight, bias)]
    exact_inputs = [t.detach().to(weight.dtype).double().requires_grad_() for t in inputs]
    exact = F.linear(reference_dropout(exact_inputs[0], p, 7), *exact_inputs[1:])
    result = tm.dropout_linear(*inputs, p, seed=7)
    assert result.dtype == weight.dtype
    assert_near(result, exact, weight.dtype)

    grad = torch.randn_like(result)
    grads = torch.autograd.grad(result, inputs, grad)
    exact_grads = torch.autograd.grad(exact, exact_inputs, grad.double())
    for actual, wanted in zip(grads, exact_grads, strict=True):
        coarser = max(actual.dtype, weight.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        assert_near(actual, wanted, coarser)
    assert not grads[0][~reference_mask(x.shape, p, 7)].any()


@pytest.mark.parametrize(("dtype", "weight_dtype"), list(itertools.product(REALS, REALS)))
@pytest.mark.parametrize("rank", [16, 40, 65])
def test_in_every_pair_of_dtypes(device, dtype, weight_dtype, rank):
    weight, bias = random((rank, 264), weight_dtype, device), random((rank,), weight_dtype, device)
    check_linear(random((2, 37, 264), dtype, device), weight, bias)


@pytest.mark.parametrize("dtype", [BF16, FLOAT])
@pytest.mark.parametrize(
    ("tokens", "features", "rank"),
    [
        (1, 1, 1),
        (3, 7, 2),
        (33, 65, 17),
        (700, 301, 8),
        (64, 4096, 64),
        (9, 12, 15),
        (130, 2050, 4),
    ],
)
def test_at_odd_sizes(device, dtype, tokens, features, rank):
    shapes = [(tokens, features), (rank, features), (rank,)]
    check_linear(*(random(shape, dtype, device) for shape in shapes))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_any_layout(device, layout):
    check_linear(*(LAYOUTS[layout](random(s, device=device)) for s in [(3, 11, 40), (5, 40), (5,)]))


@pytest.mark.parametrize("dtype", [BF16, FLOAT])
@pytest.mark.parametrize(
    ("tokens", "features", "rank"),
    [(3, 300_001, 5), (8, 2**19, 16), (17, 300_000, 2), (70_000, 4, 2)],
)
def test_at_extreme_shapes(device, dtype, tokens, features, rank):
    # Integers, so that these long sums are exact in float32.
    x, weight = (torch.randint(-2, 3, (n, features)).to(device, dtype) for n in (tokens, rank))
    grad = torch.randint(-2, 3, (tokens, rank)).to(device, dtype)
    inputs = x.requires_grad_(), weight.requires_grad_()
    result = tm.dropout_linear(x, weight, seed=7)
    exact = F.linear(reference_dropout(x.double(), 0.5, 7), weight.double())
    assert_near(result, exact, dtype)
    grads = (torch.autograd.grad(y, inputs, grad.to(y.dtype)) for y in (result, exact))
    for actual, wanted in zip(*grads, strict=True):
        assert_near(actual, wanted, dtype)


@pytest.mark.parametrize("shape", [(4095, 64), (4096, 64), (4096, 256)])
@pytest.mark.parametrize("layout", ["contiguous", "permuted"])
def test_the_gradient_of_a_float32_weight_need_not_fit_float16(device, shape, layout):
    x = LAYOUTS[layout](torch.ones(shape, device=device))
    weight = torch.zeros(8, shape[1], device=device, requires_grad=True)
    with torch.autocast(device, HALF):
        y = tm.dropout_linear(x, weight, seed=1)
    y.backward(torch.full_like(y, 32))
    assert torch.equal(weight.grad[0].cpu(), 64.0 * reference_mask(shape, 0.5, 1).sum(0))


def test_a_large_transposed_input(device):
    weight, bias = random((8, 520), BF16, device), random((8,), BF16, device)
    check_linear(random((520, 600), BF16, device).T, weight, bias)


def test_keeps_non_numbers(device):
    x, weight = torch.ones(16, 24, device=device), torch.ones(3, 24, device=device)
    x[:, 5], x[0, 0] = math.inf, math.nan
    expected = F.linear(reference_dropout(x, 0.5, 1).cpu(), weight.cpu())
    torch.testing.assert_close(tm.dropout_linear(x, weight, seed=1).cpu(), expected, equal_nan=True)


@pytest.mark.parametrize(("shape", "rank"), [((0, 4), 3), ((2, 0), 3), ((2, 4), 0), ((4,), 3)])
def test_of_degenerate_shapes(device, shape, rank):
    x = leaf(*shape, dtype=HALF, device=device)
    weight, bias = leaf(rank, shape[-1], device=device), leaf(rank, device=device)
    result = tm.dropout_linear(x, weight, bias, seed=1)
    expected = F.linear(reference_dropout(x.double(), 0.5, 1), weight, bias)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), (x, weight, bias)) for y in (result, expected))
    )


@pytest.mark.parametrize("shape", [(), (1,), (1, 3), (5, 1), (5, 3)])
def test_broadcasts_its_bias(device, shape):
    x, weight = random((5, 8), FLOAT, device), random((3, 8), FLOAT, device)
    check_linear(x, weight, random(shape, FLOAT, device))


def test_derivatives(device):
    inputs = leaf(2, 2, 3, device=device), leaf(2, 3, device=device), leaf(2, device=device)
    check_derivatives(lambda *args: tm.dropout_linear(*args, seed=42), *inputs)


def test_follows_autocast_and_saves_no_copy(device):
    x, weight = leaf(64, 96, dtype=FLOAT, device=device), leaf(8, 96, dtype=FLOAT, device=device)
    with torch.autocast(device, BF16):
        result = tm.dropout_linear(x, weight, seed=1)
        assert saved_bytes(lambda: tm.dropout_linear(x, weight), x, weight) <= 16
    assert result.dtype == BF16
    exact = F.linear(reference_dropout(x.double(), 0.5, 1), weight.double())
    assert_near(result, exact, BF16)
    for actual, wanted in zip(
        *(torch.autograd.grad(y.sum(), (x, weight)) for y in (result, exact)), strict=True
    ):
        assert_near(actual, wanted, BF16)


def test_saves_no_cast_copy_and_no_needless_input(device):
    x, weight = leaf(64, 96, dtype=BF16, device=device), leaf(8, 96, dtype=FLOAT, device=device)
    assert saved_bytes(lambda: tm.dropout_linear(x, weight), x, weight) <= 16
    assert saved_bytes(lambda: tm.dropout_linear(x, weight.detach()), weight) <= 16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tm.dropout_linear(x, x.T), r"\[2, 4\] and \[4, 2\]"),
        (lambda x: tm.dropout_linear(x, x, x[0]), r"bias of shape \[4\]"),
        (lambda x: tm.dropout_linear(x, x, x.new_ones(3, 1, 2)), "must broadcast to"),
        (lambda x: tm.dropout_linear(x, x, x[:, 0].double()), "weight's dtype"),
        (lambda x: tm.dropout_linear(x, x.long()), "weight must be float16"),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, 4, device=device))
