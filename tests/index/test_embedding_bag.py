import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check_derivatives, leaf
from torch.testing import assert_close

import torchmask as tm

every_mode = pytest.mark.parametrize("mode", ["sum", "mean", "max"])


def compare(ids, weight, *args, **options):
    """With torch on the CPU."""
    outcomes = []
    for function, device in [(tm.embedding_bag, weight.device), (F.embedding_bag, "cpu")]:
        table = weight.detach().to(device, copy=True).requires_grad_()
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
        result = function(ids.to(device), table, *(arg.to(device) for arg in args), **moved)
        (grad,) = torch.autograd.grad(result.square().sum(), table)
        assert grad.is_sparse == options.get("sparse", False)
        outcomes.append((result, grad.to_dense(), table))
    assert_close(*outcomes, check_device=False)


@every_mode
@pytest.mark.parametrize("padding_idx", [None, 3, -1])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_agrees_with_torch(device, mode, padding_idx, dtype):
    weight, ids = leaf(7, 5, device=device), torch.randint(7, (300,), dtype=dtype)
    offsets = torch.tensor([0, 0, 1, 4, 4, 290, 300], dtype=dtype)
    options = {"mode": mode, "padding_idx": padding_idx}
    compare(ids, weight, offsets, **options)
    compare(ids, weight, offsets[:-1], **options)
    compare(ids, weight, offsets, include_last_offset=True, **options)
    compare(ids.view(100, 3), weight, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": 1.5},
        {"max_norm": 2.0, "norm_type": 1.0},
        {"sparse": True},
        {"sparse": True, "padding_idx": 2},
        {"mode": "sum", "per_sample_weights": torch.arange(12.0).double().view(4, 3)},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(device, options):
    compare(torch.randint(6, (4, 3)), leaf(9, 5, device=device), **options)


def test_two_maxima_over_one_renormalised_table(device):
    weight, ids = leaf(3, 2, device=device), torch.tensor([[0, 2]], device=device)
    first, second = (tm.embedding_bag(ids, weight, mode="max", max_norm=0.1) for _ in range(2))
    assert torch.autograd.grad((first + second).sum(), weight)[0].sum(0).tolist() == [2, 2]


def test_scale_grad_by_freq(device):
    weight, ids = leaf(4, 1, device=device), torch.tensor([[0, 0], [0, 2]], device=device)
    result = tm.embedding_bag(ids, weight, mode="sum", scale_grad_by_freq=True)
    (grad,) = torch.autograd.grad(result, weight, weight.new_tensor([[3], [6]]))
    assert grad.flatten().tolist() == [4, 0, 6, 0]


def test_derivatives(device):
    ids, offsets = torch.tensor([2, 0, 2, 1], device=device), torch.tensor([0, 3], device=device)
    check_derivatives(
        lambda table, weights: tm.embedding_bag(
            ids, table, offsets, mode="sum", per_sample_weights=weights
        ),
        leaf(3, 2, device=device),
        leaf(4, device=device),
    )


@every_mode
def test_ids_after_the_last_offset_are_in_no_bag(device, mode):
    weight = torch.tensor([[9.0], [1.0], [1.0]], device=device, requires_grad=True)
    ids, offsets = (
        torch.tensor([1, 2, 0, -1], device=device),
        torch.tensor([0, 1, 2], device=device),
    )
    result = tm.embedding_bag(ids, weight, offsets, 5.0, mode=mode, include_last_offset=True)
    assert result.tolist() == [[1], [1]]
    assert torch.autograd.grad(result.sum(), weight)[0].tolist() == [[0], [1], [1]]
    assert weight[0] == 9


@every_mode
def test_empty_bags_are_zeros(device, mode):
    weight, ids = -torch.ones(3, 2, device=device), torch.tensor([1], device=device)
    result = tm.embedding_bag(ids, weight, ids.new_tensor([0, 0, 1]), mode=mode)
    assert result.tolist() == [[0, 0], [-1, -1], [0, 0]]
    assert tm.embedding_bag(ids, weight, ids[:0], mode=mode).shape == (0, 2)
    assert_same(tm.embedding_bag(ids[:0].view(2, 0), weight, mode=mode), weight.new_zeros(2, 2))


def test_ids_and_offsets_on_the_cpu(device):
    weight, ids = leaf(5, 2, device=device), torch.tensor([4, 1, 1])
    result = tm.embedding_bag(ids, weight, torch.tensor([0, 2]), mode="sum", padding_idx=4)
    assert_same(result, weight[[1, 1]])


def test_bad_input(device):
    weight, ids = torch.ones(3, 2, device=device), torch.tensor([0, 1, 2], device=device)
    for arguments, options, error, message in [
        ((ids + 1, weight, ids), {"max_norm": 0.1}, IndexError, "index 3 is out of range"),
        ((ids, weight, ids + 1), {}, RuntimeError, r"offsets\[0\] must be 0"),
        (
            (ids, weight, ids * 2),
            {"max_norm": 0.1},
            RuntimeError,
            r"offsets\[2\] is 4, past the end",
        ),
        ((ids, weight, ids[[0, 2, 1]]), {}, RuntimeError, r"must not fall, but offsets\[2\]"),
        ((ids, weight), {}, ValueError, "offsets is None"),
        ((ids[None], weight, ids), {}, ValueError, "a matrix with none"),
        ((ids, weight[0], ids), {}, ValueError, "weight must have 2 dims"),
        ((ids, weight, ids), {"mode": "min"}, ValueError, "not 'min'"),
        ((ids, weight, ids), {"mode": "max", "sparse": True}, ValueError, "neither"),
        ((ids, weight, ids), {"padding_idx": 3}, RuntimeError, "padding_idx must lie"),
        ((ids, weight, ids), {"per_sample_weights": weight}, ValueError, "the input's shape"),
        ((ids, weight, ids), {"per_sample_weights": weight[:, 0]}, NotImplementedError, "'sum'"),
        (
            (ids, weight, ids, 0.1),
            {"mode": "sum", "per_sample_weights": ids * 1j},
            RuntimeError,
            "real",
        ),
    ]:
        with pytest.raises(error, match=message):
            tm.embedding_bag(*arguments, **options)
    assert (weight == 1).all()
