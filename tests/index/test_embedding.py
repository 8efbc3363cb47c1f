import math

import pytest
import torch
import torch.nn.functional as F
from support import LAYOUTS, REALS, assert_same, check_derivatives, leaf, random

import torchmask as tm
from bench.measure import peak_and_kept


@pytest.mark.parametrize("padding_idx", [None, 0, -2])
@pytest.mark.parametrize("max_norm", [None, 2.0])
@pytest.mark.parametrize("scale_grad_by_freq", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_every_option_of_torchs(device, padding_idx, max_norm, scale_grad_by_freq, sparse):
    theirs = leaf(12, 6, device="cpu")
    ours = theirs.detach().clone().to(device).requires_grad_()
    ids = torch.tensor([[0, 3, 10, 3], [3, 7, 0, 11]])
    options = (padding_idx, max_norm, 3.0, scale_grad_by_freq)
    expected = F.embedding(ids, theirs, *options)
    result = tm.embedding(ids.to(device), ours, *options, sparse)
    torch.testing.assert_close(result.cpu(), expected)
    torch.testing.assert_close(ours.cpu(), theirs)

    grad = torch.randn_like(expected)
    expected.backward(grad)
    result.backward(grad.to(device))
    assert ours.grad.is_sparse == sparse
    torch.testing.assert_close(ours.grad.to_dense().cpu(), theirs.grad)
    if sparse:
        assert ours.grad.is_coalesced()
        assert ours.grad.indices()[0].tolist() == theirs.grad.any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("mode", ["clip", "wrap", "fill"])
@pytest.mark.parametrize("sparse", [False, True])
def test_modes(device, mode, sparse):
    weight, ids = leaf(5, 3, device=device), torch.tensor([-1, 2, 7, 2], device=device)
    result, expected = (
        tm.embedding(ids, weight, sparse=sparse, mode=mode),
        tm.take(weight, ids, 0, mode=mode),
    )
    assert_same(result, expected)
    grads = [torch.autograd.grad(y.sum(), weight)[0].to_dense() for y in (result, expected)]
    assert_same(*grads)


@pytest.mark.parametrize(("ids", "changed"), [([-1, 2], [2]), ([-1, 9], []), ([], [])])
def test_max_norm_touches_only_the_rows_named(device, ids, changed):
    weight = torch.full((4, 3), 5.0, device=device)
    tm.embedding(torch.tensor(ids, dtype=torch.int64), weight, max_norm=1, mode="fill")
    assert (weight[:, 0] != 5).nonzero().flatten().tolist() == changed


@pytest.mark.parametrize("dtype", [*REALS, torch.complex64])
@pytest.mark.parametrize("order", [2, 1, 0, 0.5, 3, -1, math.inf, -math.inf])
@pytest.mark.parametrize(("layout", "width"), [("contiguous", 2500), ("permuted", 7)])
def test_max_norm_of_every_order(device, dtype, order, layout, width):
    weight, ids = LAYOUTS[layout](random((9, width), dtype, device)), torch.arange(12) % 8
    exact = weight.to(torch.promote_types(dtype, torch.float64), copy=True)
    norms = torch.linalg.vector_norm(exact[:8], order, 1, keepdim=True)
    limit = float(norms.mean()) * 0.99
    exact[:8] *= torch.where(norms > limit, limit / (norms + 1e-7), 1)
    tm.embedding(ids, weight, max_norm=limit, norm_type=order)
    loose = {"rtol": 1e-4, "atol": 0} if dtype in (torch.float32, torch.complex64) else {}
    torch.testing.assert_close(weight, exact.to(dtype), **loose)


def test_max_norm_with_no_ids_asks_nothing_of_the_weight(device):
    weight, ids = torch.ones(1, 3, device=device).expand(4, 3), torch.ones(0, dtype=torch.int64)
    assert tm.embedding(ids, weight, max_norm=1).shape == (0, 3)


def test_max_norm_needs_no_row_for_each_id(device):
    weight, ids = random((50, 512), device=device), torch.randint(50, (4000,), device=device)
    peak, result = peak_and_kept(lambda: tm.embedding(ids, weight, max_norm=1), device)
    assert peak < 1.05 * result


def test_bad_id_leaves_the_weight_alone(device):
    weight = torch.full((4, 3), 5.0, device=device)
    with pytest.raises(IndexError, match="embedding: index 4"):
        tm.embedding(torch.tensor([0, 4]), weight, max_norm=1)
    assert (weight == 5).all()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_hot_row_does_not_stall_in_bfloat16(device, sparse):
    weight = leaf(3, 8, dtype=torch.bfloat16, device=device)
    tm.embedding(torch.ones(5000, dtype=torch.int64), weight, sparse=sparse).sum().backward()
    assert weight.grad.to_dense()[:, 0].tolist() == [0, 4992, 0]


def test_gradient_is_always_deterministic(device):
    weight = leaf(50, 4, dtype=torch.float32, device=device)
    y = tm.embedding((torch.rand(30_000) ** 6 * 50).long(), weight)
    grad = random(y.shape, device=device)
    assert_same(*(torch.autograd.grad(y, weight, grad, retain_graph=True)[0] for _ in range(2)))


@pytest.mark.parametrize("sparse", [False, True])
def test_no_ids(device, sparse):
    weight = leaf(3, 2, device=device)
    tm.embedding(torch.ones(0, 4, dtype=torch.int64), weight, sparse=sparse).sum().backward()
    assert not weight.grad.to_dense().any()


def test_derivatives(device):
    ids = torch.tensor([[1, 1], [3, 0]], device=device)
    check_derivatives(lambda w: tm.embedding(ids, w), leaf(4, 2, device=device))


def test_bad_input(device):
    weight, ids = torch.ones(3, 2, device=device), torch.tensor([0], device=device)
    with pytest.raises(RuntimeError, match="weight must have 2 dims"):
        tm.embedding(ids, weight[0])
    with pytest.raises(AssertionError, match=r"padding_idx must lie in \[-3, 3\)"):
        tm.embedding(ids, weight, 3)
    with pytest.raises(RuntimeError, match="input must have an integer dtype"):
        tm.embedding(ids.float(), weight)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_float8_table_scales_its_gradient_by_frequency(device, sparse):
    weight = torch.ones(3, 2, device=device).to(torch.float8_e4m3fn).requires_grad_()
    ids = torch.tensor([2, 0, 2], device=device)
    rows = tm.embedding(ids, weight, scale_grad_by_freq=True, sparse=sparse)
    grad = torch.tensor([[1.0], [4], [2]], device=device).expand(3, 2).to(weight.dtype)
    result = torch.autograd.grad(rows, weight, grad)[0]
    used = result.values().float() if sparse else result.float()[[0, 2]]
    assert used.tolist() == [[4, 4], [1.5, 1.5]]
