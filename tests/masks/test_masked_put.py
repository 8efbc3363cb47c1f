import pytest
import torch
from support import (
    ALL_DTYPES,
    LAYOUTS,
    assert_same,
    bits,
    check_derivatives,
    leaf,
    random,
    random_mask,
)

import torchmask as tm


def by_torch(x, mask, values, dim, accumulate):
    result, key = x.cpu().clone(), (*[slice(None)] * dim, mask.cpu())
    values = values.cpu() if torch.is_tensor(values) else values
    result[key] = result[key] + values if accumulate else values
    return result


def check_put(x, mask, values, dim=0, accumulate=False):
    expected, before = by_torch(x, mask, values, dim, accumulate), x.clone()
    for given in (mask, mask.cpu(), tm.PackedMask(mask)):
        assert_same(tm.masked_put(x, given, values, dim, accumulate=accumulate), expected)
        assert (
            tm.masked_put_(
                x, given, values, dim - x.dim() if mask.dim() else dim, accumulate=accumulate
            )
            is x
        )
        assert_same(x, expected)
        x.copy_(before)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.int8, torch.complex64],
)
@pytest.mark.parametrize("density", [0, 0.4, 1])
@pytest.mark.parametrize(
    ("shape", "dim", "dims"),
    [
        ((5003,), 0, 1),
        ((9, 7), 0, 2),
        ((70, 4), 0, 1),
        ((3, 5, 131), 0, 2),
        ((3, 1100), 1, 1),
        ((2, 9, 3), 1, 1),
        ((4, 2), 0, 0),
    ],
)
def test_agrees_with_assignment(device, accumulate, dtype, density, shape, dim, dims):
    x, mask = random(shape, dtype, device), random_mask(shape[dim : dim + dims], density, device)
    outer, row, count = shape[:dim], shape[dim + dims :], int(mask.sum())
    for values in [(*outer, count, *row), (*outer, 1, *row), row, (count, *[1] * len(row)), ()]:
        check_put(x, mask, random(values, dtype, device), dim, accumulate)
    check_put(x, mask, 3, dim, accumulate)


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_dtype(device, dtype):
    x, values = random((4, 3), dtype, device), random((2, 3), dtype, device)
    expected = torch.cat([t.view(torch.uint8) for t in (values[:1], x[1:3], values[1:])])
    assert_same(tm.masked_put(x, bits("1001", device), values), expected.view(dtype))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [1, 2])
def test_any_layout(device, accumulate, layout, dims):
    x, mask = random((40, 33), device=device), random_mask((40, 33)[:dims], 0.5, device)
    check_put(*map(LAYOUTS[layout], (x, mask, x[mask] * 3)), accumulate=accumulate)


def test_leading_dims_of_size_one_do_not_count(device):
    check_put(
        random((3, 2), device=device), bits("101", device), random((1, 1, 2, 2), device=device)
    )


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("function", [tm.masked_put, tm.masked_put_])
@pytest.mark.parametrize(
    ("shape", "values"), [((3,), (2,)), ((3,), ()), ((3, 2), (2, 2)), ((3, 2), (2,)), ((3, 2), ())]
)
def test_derivatives(device, accumulate, function, shape, values):
    mask = bits("101", device)
    check_derivatives(
        lambda x, v: function(x * 1, mask, v, accumulate=accumulate),
        leaf(*shape, device=device),
        leaf(*values, device=device),
    )


def test_the_values_may_overlap_the_target(device):
    x = torch.arange(4.0, device=device)
    assert tm.masked_put_(x, bits("0111", device), x[:3], accumulate=True).tolist() == [0, 1, 3, 5]


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_bad_input_changes_nothing(device, accumulate, packed):
    x, mask = torch.zeros(4, 2, device=device), bits("1101", device)
    mask, ones = tm.PackedMask(mask) if packed else mask, torch.ones(5, 3, device=device)
    for values, dim, error, message in [
        (
            ones[:2, :2],
            0,
            RuntimeError,
            "selects 3 slices, so values must have that many or one, but has 2",
        ),
        (ones[:4, :2], 0, RuntimeError, "but has 4"),
        (ones[:0, :2], 0, RuntimeError, "but has 0"),
        (ones[:3], 0, RuntimeError, r"values of shape \[3, 3\]"),
        (ones[:3, :2].double(), 0, RuntimeError, "the input's dtype"),
        (1, 1, IndexError, "does not match"),
        (1j, 0, RuntimeError, "cannot be converted"),
        ("1", 0, TypeError, "values must be a number or a tensor"),
    ]:
        with pytest.raises(error, match=message):
            tm.masked_put_(x, mask, values, dim, accumulate=accumulate)
    assert not x.any()
