import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import (
    LAYOUTS,
    REALS,
    assert_same,
    assert_same_strides,
    check_derivatives,
    leaf,
    random,
    reference_dropout,
    rng_state,
    saved_bytes,
)

import torchmask as tm

HALF, BF16, FLOAT, DOUBLE = REALS


@pytest.mark.parametrize(("dtype", "residual_dtype"), list(itertools.product(REALS, REALS)))
@pytest.mark.parametrize("with_bias", [False, True])
def test_add_promotes_and_rounds_once(device, dtype, residual_dtype, with_bias):
    x, residual = leaf(9, 131, dtype=dtype, device=device), random((9, 131), residual_dtype, device)
    bias = random((131,), dtype, device) if with_bias else None
    result_dtype = torch.promote_types(dtype, residual_dtype)
    wide = torch.promote_types(result_dtype, FLOAT)
    biased = x.to(wide) + bias if with_bias else x.to(wide)
    expected = (residual + reference_dropout(biased, 0.2, 1)).to(result_dtype)
    result = tm.dropout_add(x, residual, 0.2, bias=bias, seed=1)
    assert_same(result, expected)
    grad = torch.randn_like(result)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (result, expected)))


@pytest.mark.parametrize(("layout", "residual_layout"), list(itertools.product(LAYOUTS, LAYOUTS)))
def test_add_in_any_layout(device, layout, residual_layout):
    x = LAYOUTS[layout](random((12, 5, 24), device=device))
    residual = LAYOUTS[residual_layout](random((12, 5, 24), device=device))
    result = tm.dropout_add(x, residual, seed=1)
    assert_same(result, residual + reference_dropout(x, 0.5, 1))
    assert_same_strides(result, residual + x)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3), (2, 3), (3,)),
        ((3,), (2, 3), ()),
        ((2, 1), (3,), (2, 1)),
        ((3,), (), (2, 1)),
        ((), (2,), ()),
    ],
)
def test_add_broadcasts_and_differentiates(device, shapes):
    x, residual, bias = (leaf(*shape, device=device) for shape in shapes)
    expected = residual + reference_dropout(x + bias, 0.5, 42)
    assert_same(tm.dropout_add(x, residual, bias=bias, seed=42), expected)
    check_derivatives(lambda x, r, b: tm.dropout_add(x, r, bias=b, seed=42), x, residual, bias)
    assert saved_bytes(lambda: tm.dropout_add(x, residual, bias=bias)) <= 16


@pytest.mark.parametrize("shared_dims", [(1, 2), (0,), (-1,)])
def test_add_shares_decisions(device, shared_dims):
    x, residual = leaf(9, 5, 24, device=device), leaf(2, 9, 5, 24, device=device)
    result = tm.dropout_add(x, residual, 0.3, shared_dims=shared_dims, seed=1)
    expected = residual + reference_dropout(x, 0.3, 1, shared_dims)
    assert_same(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, expected)))
    with pytest.raises(IndexError, match="dropout_add: shared_dims"):
        tm.dropout_add(x, residual, shared_dims=(3,))


@pytest.mark.parametrize("shape", [(200,), (200, 3), (200, 2, 3, 4, 5)])
def test_drop_path_decides_once_a_sample(device, shape):
    module, x = tm.nn.DropPath(0.75), torch.ones(shape, device=device)
    samples = module(x).view(200, -1)
    assert (samples == samples[:, :1]).all()
    assert samples.unique().tolist() == [0, 4]
    assert 25 < samples[:, 0].count_nonzero() < 75
    assert module.eval()(x) is x


def test_drop_path_is_an_ordinary_module():
    model = pickle.loads(pickle.dumps(torch.nn.Sequential(tm.nn.DropPath(0.1))))
    assert (repr(model[0]), model.state_dict(), tm.unpatch(model)) == ("DropPath(p=0.1)", {}, [])
    assert torch.fx.symbolic_trace(model)(torch.ones(99, 2)).min() == 0
    with pytest.raises(ValueError, match="DropPath: p must lie"):
        tm.nn.DropPath(2)


def test_eval_draws_nothing(device):
    x, residual, weight = (random(s, device=device) for s in [(5, 8), (5, 8), (3, 8)])
    state = rng_state(device)
    assert_same(tm.dropout_add(x, residual, training=False, bias=x[0]), residual + (x + x[0]))
    assert_same(tm.dropout_linear(x, weight, training=False), F.linear(x, weight))
    narrow = x.bfloat16()
    torch.testing.assert_close(
        tm.dropout_linear(narrow, weight, p=0), F.linear(narrow.float(), weight)
    )
    assert torch.equal(rng_state(device), state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tm.dropout_add(x, x[:, :3]), r"input of shape \[2, 4\] and residual"),
        (lambda x: tm.dropout_add(x, x, bias=x[0, :3]), "bias of shape"),
        (lambda x: tm.dropout_add(x, x.cfloat()), "must be real"),
        (lambda x: tm.dropout_add(x, x.to("meta")), "residual must be on"),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, 4, device=device))
