import math

import pytest
import torch
from loops import REDUCTIONS, ids_of, reduce_rows, small_integers
from support import LAYOUTS, REALS, assert_same, check_derivatives, deterministic, leaf, random
from torch.testing import assert_close

import torchmask as tm
from bench.measure import peak_and_kept

every_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)


def by_loop(values, ids, size, reduce, index=None, weights=None):
    rows = (values if index is None else values[index]).cpu()
    rows = rows.double() if rows.is_floating_point() else rows.long()
    rows = rows if weights is None else rows * weights.cpu()[:, None]
    zeros = torch.zeros(size, values.shape[1], dtype=values.dtype)
    return reduce_rows(rows, ids, zeros, reduce, False)


def by_torch(values, ids, size, reduce, index=None, weights=None):
    rows = values if index is None else values[index]
    rows = (rows if weights is None else rows * weights[:, None])[ids >= 0]
    # torch counts a base that is not included among the ties, so this one ties with nothing.
    base = rows.new_full((size, rows.shape[1]), 0.123)
    targets = ids[ids >= 0]
    result = base.scatter_reduce(
        0, targets[:, None].expand_as(rows), rows, reduce, include_self=False
    )
    return result * (targets.bincount(minlength=size) > 0)[:, None]


def assert_equal(actual, expected):
    assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


@every_reduction
@pytest.mark.parametrize("dtype", [*REALS, torch.int64, torch.int32, torch.int8, torch.uint8])
@pytest.mark.parametrize("width", [1, 3, 8, 40, 131])
def test_every_dtype_and_width(device, reduce, dtype, width):
    ids, values = ids_of("zipf", 700, 90, device), small_integers((700, width), dtype, device)
    ids[::11] = -1
    with deterministic():
        result = tm.aggregate(values, tm.Groups(ids, 90), reduce)
    assert_equal(result, by_loop(values, ids, 90, reduce))


@every_reduction
@pytest.mark.parametrize("kind", ["uniform", "zipf", "sorted", "one"])
@pytest.mark.parametrize(
    ("count", "size", "width"),
    [
        (0, 3, 4),
        (5, 5000, 4),
        (127, 2, 1),
        (256, 1, 16),
        (9000, 3, 2),
        (20_011, 40, 4),
        (300, 9, 2056),
    ],
)
def test_short_and_long_groups(device, reduce, kind, count, size, width):
    ids = ids_of(kind, count, size, device)
    values, index = (
        small_integers((50, width), torch.float32, device),
        ids_of("uniform", count, 50, device),
    )
    weights = small_integers((count,), torch.float32, device)
    result = tm.aggregate(values, tm.Groups(ids, size), reduce, index=index, weights=weights)
    assert_equal(result, by_loop(values, ids, size, reduce, index, weights))


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_millions_of_members_with_an_index_and_weights(device, reduce):
    count = 2**22 + 5
    ids, index = ids_of("zipf", count, 9000, device), ids_of("uniform", count, 7000, device)
    x, weights = (
        small_integers((7000, 2), torch.float64, device),
        random((count, 2), torch.float64, device)[:, 0],
    )
    inputs = x.requires_grad_(), weights.requires_grad_()
    results = (
        tm.aggregate(x, tm.Groups(ids, 9000), reduce, index=index, weights=weights),
        by_torch(x, ids, 9000, reduce, index, weights),
    )
    assert_close(*((y, *torch.autograd.grad(y.sum(), inputs)) for y in results))


def test_groups_that_reach_every_level_of_the_tree(device):
    lengths = torch.tensor([31, 1, 32, 33, 64, 1023, 0, 1025, 600_001, 32768, 3], device=device)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    values = torch.randint(-(2**40), 2**40, (int(offsets[-1]) + 200, 2), device=device)
    totals = torch.cat([values.new_zeros(1, 2), values.cumsum(0)])[offsets]
    assert_same(
        tm.aggregate(values, tm.Groups.from_offsets(offsets, len(values))), totals.diff(dim=0)
    )


@pytest.mark.parametrize("reduce", ["sum", "amin"])
@pytest.mark.parametrize(
    ("dtype", "width", "longest"),
    [
        (torch.float32, 1, 2**23),
        (torch.float32, 3, 9000),
        (torch.float32, 12, 600_001),
        (torch.bfloat16, 8, 9000),
        (torch.float16, 17, 600_001),
    ],
)
def test_narrow_rows_in_groups_of_very_unequal_lengths(device, reduce, dtype, width, longest):
    short = torch.randint(40, (3000,)).tolist()
    lengths = torch.tensor([0, 1024, 1024, *short, *[0] * 5000, longest, 32, 33, *short, 2049, 0])
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    members = int(offsets[-1])
    values = small_integers((members + 3000, width), torch.float32, "cpu")
    values[offsets[1:] - 1] -= 20  # So that a minimum misses no group's last member.
    expected = torch.segment_reduce(values[:members], reduce.removeprefix("a"), lengths=lengths)
    expected[lengths == 0] = 0
    groups = tm.Groups.from_offsets(offsets.to(device), len(values))
    assert_equal(tm.aggregate(values.to(device, dtype), groups, reduce), expected.to(dtype))


@pytest.mark.parametrize("width", [1, 4, 16, 64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_does_not_change_the_rounding(device, width, layout):
    groups = tm.Groups(ids_of("zipf", 30_000, 200, device), 200)
    values = random((30_000, width), torch.float32, device)
    assert_same(tm.aggregate(LAYOUTS[layout](values), groups), tm.aggregate(values, groups))


@every_reduction
@pytest.mark.parametrize("indexed", ["no", "tensor", "groups"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (torch.float64, 5),
        (torch.float32, 4),
        (torch.float32, 1100),
        (torch.bfloat16, 24),
        (torch.float16, 7),
    ],
)
def test_gradients_are_torchs(device, reduce, indexed, weighted, dtype, width):
    """Small integers tie often."""
    count, size = 400, 30
    ids, index = ids_of("zipf", count, size, device), ids_of("zipf", count, 20, device)
    ids[::9] = -1
    index = None if indexed == "no" else index
    inputs = [
        small_integers((count if index is None else 20, width), dtype, device).requires_grad_()
    ]
    inputs += [small_integers((count,), dtype, device).requires_grad_()] * weighted
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    given = tm.Groups(index, 20) if indexed == "groups" else index
    weights = inputs[1] if weighted else None
    with deterministic():
        result = tm.aggregate(inputs[0], tm.Groups(ids, size), reduce, index=given, weights=weights)
        grad = torch.randn_like(result)
        grads = torch.autograd.grad(result, inputs, grad)
    expected = by_torch(exact[0], ids, size, reduce, index, *exact[1:])
    for actual, wanted in zip(
        grads, torch.autograd.grad(expected, exact, grad.double()), strict=True
    ):
        tolerance = (
            (4 if dtype.itemsize == 2 else 64) * torch.finfo(dtype).eps * float(wanted.abs().max())
        )
        assert_close(actual.double(), wanted, rtol=0, atol=tolerance)


@every_reduction
@pytest.mark.parametrize("indexed", [False, True])
def test_derivatives(device, reduce, indexed):
    groups = tm.Groups(torch.tensor([2, 0, -1, 2, 2, 0], device=device), 4)
    index = tm.Groups(torch.tensor([1, 0, 1, 2, -1, 0], device=device), 3) if indexed else None
    check_derivatives(
        lambda x, w: tm.aggregate(x, groups, reduce, index=index, weights=w),
        leaf(3 if indexed else 6, 2, device=device),
        leaf(6, device=device),
    )


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_complex_values(device, reduce):
    ids = torch.tensor([1, 0, 1], device=device)
    x, w = leaf(3, 2, device=device, dtype=torch.complex128), leaf(3, device=device)

    def function(x, w):
        return tm.aggregate(x, tm.Groups(ids, 2), reduce, weights=w)

    parts = (by_torch(part, ids, 2, reduce, weights=w) for part in (x.real, x.imag))
    assert_close(function(x, w), torch.complex(*parts))
    check_derivatives(function, x, w)


def test_the_weights_gradient_over_very_wide_rows(device):
    values = small_integers((3, 40_004), torch.float32, device)
    weights, grad = leaf(3, dtype=torch.float32, device=device), values[1:].flip(1)
    ids = torch.tensor([1, 0, 1], device=device)
    result = tm.aggregate(values.requires_grad_(), tm.Groups(ids, 2), weights=weights)
    by_values, by_weights = torch.autograd.grad(result, (values, weights), grad)
    assert_equal(by_values, grad[ids] * weights[:, None])
    assert_equal(by_weights, (grad[ids] * values).sum(1))


@every_reduction
@pytest.mark.parametrize("layout", [*LAYOUTS, "expanded"])
def test_any_layout_and_trailing_dims(device, reduce, layout):
    ids, index = ids_of("uniform", 40, 6, device), ids_of("uniform", 40, 9, device)
    values, weights = (small_integers(s, torch.float32, device) for s in [(9, 2, 4), (40,)])
    change = LAYOUTS.get(layout, lambda t: t[:1].expand_as(t))
    values, index, weights = map(change, (values, index, weights))
    result = tm.aggregate(values, tm.Groups(ids, 6), reduce, index=index, weights=weights)
    assert_equal(result, by_loop(values.flatten(1), ids, 6, reduce, index, weights).view(6, 2, 4))


def test_groups_and_an_index_on_the_cpu(device):
    ids, values = ids_of("uniform", 9, 3, "cpu"), random((3,), device=device)
    groups = tm.Groups(ids, 3)
    for index in (groups, ids):
        assert_close(tm.aggregate(values, groups, index=index), values * groups.counts.to(device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_and_counts_go_past_16_bits(device, dtype):
    groups = tm.Groups(torch.zeros(6000, dtype=torch.int64, device=device), 1)
    threes = torch.full((6000,), 3, dtype=dtype, device=device, requires_grad=True)
    assert_same(tm.aggregate(threes, groups), threes.new_tensor([18000]))
    assert tm.aggregate(threes * 100, groups, "mean").item() == 300
    for reduce in ("mean", "amax"):
        (grad,) = torch.autograd.grad(tm.aggregate(threes, groups, reduce), threes)
        assert_same(grad, torch.full_like(threes, 1 / 6000))


def test_a_float16_mean_has_derivatives_that_neither_underflow_nor_overflow(device):
    ids = torch.zeros(5000, dtype=torch.int64, device=device)
    x, groups = torch.full((1, 8), 200, dtype=torch.float16, device=device), tm.Groups(ids, 1)

    def mean(x, weights):
        return tm.aggregate(x, groups, "mean", index=ids, weights=weights)

    weights, small = torch.ones(5000, device=device), torch.full_like(x, 2**-13)
    by_values, by_weights = torch.func.vjp(mean, x, weights)[1](small)
    assert_same(by_values, small)
    assert_close(by_weights, weights * 8 * 200 * 2**-13 / 5000)
    assert_same(torch.func.jvp(mean, (x, weights), (x, weights))[1], x * 2)


def test_the_result_of_a_maximum_may_be_changed_in_place(device):
    x = torch.tensor([1.0, 2, 3, 4], device=device, requires_grad=True)
    ids = torch.tensor([0, 0, 1, 1], device=device)
    for result in (
        tm.aggregate(x, tm.Groups(ids, 2), "amax"),
        tm.scatter_reduce(x.new_zeros(2), 0, ids, x, "amax"),
    ):
        assert torch.autograd.grad(result.sub_(1).sum(), x)[0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("reduce", ["amax", "amin"])
@pytest.mark.parametrize("dtype", REALS)
def test_nan_wins_and_infinities_stay(device, reduce, dtype):
    nan, inf = math.nan, math.inf
    x = torch.tensor(
        [nan, 3, 3, nan, nan, inf, -inf], dtype=dtype, device=device, requires_grad=True
    )
    result = tm.aggregate(
        x, tm.Groups(torch.tensor([0, 0, 1, 1, 1, 2, 3], device=device), 5), reduce
    )
    assert_equal(result, x.new_tensor([nan, nan, inf, -inf, 0]))
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1, 0, 0, 0.5, 0.5, 1, 1]


@every_reduction
@pytest.mark.parametrize("size", [0, 1])
def test_a_member_of_no_group_counts_for_nothing(device, reduce, size):
    x = torch.tensor([[0.0], [math.nan]], device=device, requires_grad=True)
    weights = torch.tensor([1.0, math.nan], device=device, requires_grad=True)
    groups = tm.Groups(torch.tensor([size - 1, -1], device=device), size)
    result = tm.aggregate(x, groups, reduce, weights=weights)
    grads = torch.autograd.grad(result.sum(), (x, weights))
    assert [t.flatten().tolist() for t in (result, *grads)] == [[0] * size, [size, 0], [0, 0]]


@every_reduction
def test_repeats_bit_for_bit_on_any_number_of_threads(device, reduce):
    ids, index = ids_of("zipf", 50_000, 300, device), ids_of("zipf", 50_000, 900, device)
    inputs = (
        leaf(900, 20, dtype=torch.float32, device=device),
        leaf(50_000, dtype=torch.float32, device=device),
    )
    runs, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            y = tm.aggregate(inputs[0], tm.Groups(ids, 300), reduce, index=index, weights=inputs[1])
            runs.append([y, *torch.autograd.grad(y, inputs, y)])
    finally:
        torch.set_num_threads(threads)
    for first, second in zip(*runs, strict=True):
        assert_same(first, second)


@every_reduction
def test_makes_no_row_for_each_member(device, reduce):
    members, width = 100_000, 256
    groups, index = (tm.Groups(ids_of("uniform", members, 500, device), 500) for _ in range(2))
    inputs = [
        leaf(*shape, dtype=torch.float32, device=device) for shape in [(500, width), (members,)]
    ]

    def step():
        result = tm.aggregate(inputs[0], groups, reduce, index=index, weights=inputs[1])
        return torch.autograd.grad(result.sum(), inputs)

    assert peak_and_kept(step, device)[0] < members * width * 4 / 10


def test_bad_input(device):
    x, ids = torch.ones(3, 2, device=device), torch.tensor([0, 1, 1], device=device)
    groups = tm.Groups(ids, 2)
    for call, error, message in [
        (lambda: tm.aggregate(x, ids), TypeError, "groups must be a Groups"),
        (lambda: tm.aggregate(x, groups, "prod"), RuntimeError, "not 'prod'"),
        (
            lambda: tm.aggregate(x.cfloat(), groups, "amax"),
            RuntimeError,
            "complex numbers have no amax",
        ),
        (lambda: tm.aggregate(x[:2], groups), RuntimeError, "a row for each of the 3 members"),
        (lambda: tm.aggregate(x[0, 0], groups), RuntimeError, "0-dim"),
        (
            lambda: tm.aggregate(x, groups, index=ids[:2]),
            RuntimeError,
            "each of the 3 members, but has 2",
        ),
        (lambda: tm.aggregate(x, groups, index=ids * 3), IndexError, "index 3 is out of range"),
        (lambda: tm.aggregate(x, groups, index=ids - 1), IndexError, "index -1 is out of range"),
        (lambda: tm.aggregate(x, groups, index=groups), RuntimeError, "3 rows.*size is 2"),
        (lambda: tm.aggregate(x, groups, index=[0]), TypeError, "index must be a tensor"),
        (lambda: tm.aggregate(x, groups, weights=x[1:]), RuntimeError, "weights must have a row"),
        (
            lambda: tm.aggregate(ids, groups, weights=x[:, 0]),
            RuntimeError,
            "weights must be integers",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
