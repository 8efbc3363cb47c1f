"""gather, index_add, index_copy, scatter_add and scatter_reduce."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loops import REDUCTIONS, ids_of, reduce_rows, small_integers
from support import (
    ALL_DTYPES,
    LAYOUTS,
    REALS,
    assert_same,
    check_derivatives,
    deterministic,
    leaf,
    random,
    saved_bytes,
)
from torch.testing import assert_close

import torchmask as tm
from bench.measure import peak_and_kept

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.uint8]


def assert_equal(actual, expected):
    assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def both_forms(name, x, *args, **options):
    """The result, once the in-place form has given the same."""
    before = x.clone()
    result = getattr(tm, name)(x, *args, **options)
    assert_same(x, before)
    assert getattr(tm, name + "_")(x, *args, **options) is x
    assert_same(x, result)
    x.copy_(before)
    return result


def expanded(ids, source):
    return ids[:, None].expand_as(source)


# Few and many terms, narrow and wide rows, few and many rows: with and without the sort.
SIZES = [(9, 4, 3), (3, 5000, 2), (700, 90, 1), (3000, 50, 100), (2100, 9000, 130)]


@pytest.mark.parametrize("dtype", [*REALS, *INTEGERS])
@pytest.mark.parametrize(("count", "size", "width"), SIZES)
@pytest.mark.parametrize("fixed_order", [False, True])
def test_index_add_against_a_loop(device, dtype, count, size, width, fixed_order):
    x, source = (small_integers((n, width), dtype, device) for n in (size, count))
    ids = ids_of("zipf", count, size, device)
    expected = reduce_rows(source, ids, x, "sum", True)
    with deterministic() if fixed_order else torch.no_grad():
        assert_equal(both_forms("index_add", x, 0, ids, source), expected)
        assert_equal(both_forms("scatter_add", x, 0, expanded(ids, source), source), expected)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32, torch.int8])
@pytest.mark.parametrize(("count", "size", "width"), SIZES[:4])
def test_scatter_reduce_against_a_loop(device, reduce, include_self, dtype, count, size, width):
    x, source = (small_integers((n, width), dtype, device) for n in (size, count))
    ids = ids_of("zipf", count, size, device)
    result = both_forms(
        "scatter_reduce", x, 0, expanded(ids, source), source, reduce, include_self=include_self
    )
    assert_equal(result, reduce_rows(source, ids, x, reduce, include_self))


@pytest.mark.parametrize(
    ("dtype", "alpha"),
    [
        (torch.float32, -0.5),
        (torch.bfloat16, 2),
        (torch.int64, 2**40 + 1),
        (torch.int8, 3),
        (torch.complex64, 2j),
        (torch.complex128, 0.5),
        (torch.bool, True),
        (torch.bool, False),
    ],
)
def test_alpha(device, dtype, alpha):
    x, source = (small_integers((2, n, 3), dtype, device) for n in (4, 7))
    ids = ids_of("uniform", 7, 4, device)
    expected = x.cpu().index_add(1, ids.cpu(), source.cpu(), alpha=alpha)
    assert_equal(both_forms("index_add", x, 1, ids, source, alpha=alpha), expected)


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_dtype_is_gathered_copied_and_added(device, dtype):
    x, source = random((5, 6), dtype, device), random((3, 6), dtype, device)
    ids, index = torch.tensor([4, 0, 2], device=device), torch.randint(5, (7, 6), device=device)
    as_bytes = x.view(torch.uint8).view(5, 6, -1)
    picked = as_bytes.gather(0, index[..., None].expand(7, 6, dtype.itemsize))
    assert_same(tm.gather(x, 0, index), picked.flatten(1).view(dtype))
    copied = x.view(torch.uint8).index_copy(0, ids, source.view(torch.uint8)).view(dtype)
    assert_same(both_forms("index_copy", x, 0, ids, source), copied)
    zeros = torch.zeros(5, 6).to(device, dtype)
    assert_equal(
        *(
            f(zeros, 0, ids, source).cpu().to(torch.complex128)
            for f in (tm.index_add, tm.index_copy)
        )
    )


@st.composite
def aligned_calls(draw):
    """An index that may be smaller than the input and the source, and expanded along any dims."""
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    dim = draw(st.integers(-len(shape), len(shape) - 1))
    index_shape = [draw(st.sampled_from([n, n, max(1, n - 1)])) for n in shape]
    index_shape[dim] = draw(st.integers(0, 9))
    stored = [draw(st.sampled_from([n, min(n, 1)])) for n in index_shape]
    source_shape = [n + draw(st.sampled_from([0, 0, 2])) for n in index_shape]
    layouts = [LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))] for _ in range(3)]
    return shape, dim, index_shape, stored, source_shape, layouts, draw(st.integers(0, 99))


def test_random_calls_agree_with_torch(device):
    @settings(max_examples=300, derandomize=True, database=None)
    @given(
        aligned_calls(),
        st.sampled_from(REDUCTIONS),
        st.booleans(),
        st.sampled_from([torch.int32, torch.int64]),
    )
    def check(call, reduce, include_self, index_dtype):
        shape, dim, index_shape, stored, source_shape, layouts, seed = call
        torch.manual_seed(seed)
        x = layouts[0](random(shape, torch.float64, device)).requires_grad_()
        source = layouts[1](random(source_shape, torch.float64, device)).requires_grad_()
        index = layouts[2](torch.randint(shape[dim], stored, dtype=index_dtype).to(device)).expand(
            index_shape
        )
        corner = source[tuple(map(slice, index_shape))]  # torch has no gradient for a larger one.
        written = x.clone()
        tm.scatter_reduce_(written, dim, index, source, reduce, include_self=include_self)
        reduced = x.scatter_reduce(dim, index.long(), corner, reduce, include_self=include_self)
        for actual, expected in [
            (tm.gather(x, dim, index), x.gather(dim, index.long())),
            (tm.scatter_add(x, dim, index, source), x.scatter_add(dim, index.long(), corner)),
            (tm.scatter_reduce(x, dim, index, source, reduce, include_self=include_self), reduced),
            (written, reduced),
        ]:
            assert_close(actual, expected)
            grad = torch.randn_like(actual)
            assert_close(
                *(
                    torch.autograd.grad(
                        y, (x, source), grad, retain_graph=True, materialize_grads=True
                    )
                    for y in (actual, expected)
                )
            )

    check()


@pytest.mark.parametrize("shape", [(64, 196, 4), (5, 40, 300), (3, 700, 1), (900, 3, 17)])
@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("fixed_order", [False, True])
def test_gathers_for_each_sample(device, shape, rows, fixed_order):
    x = small_integers(shape, torch.float32, device).requires_grad_()
    index = torch.randint(shape[1], (shape[0], 49, 1 if rows else shape[2]), device=device).expand(
        -1, -1, shape[2]
    )
    expected = x.gather(1, index)
    with deterministic() if fixed_order else torch.enable_grad():
        result = tm.gather(x, 1, index)
        (grad,) = torch.autograd.grad(result, x, expected)
    assert_same(result, expected)
    assert_equal(grad, torch.autograd.grad(expected, x, expected)[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_slices_in_any_layout(device, layout, dim):
    x = LAYOUTS[layout](small_integers((6, 7, 8), torch.float32, device))
    ids = LAYOUTS[layout](torch.tensor([5, 0, 3], device=device))
    source = LAYOUTS[layout](x.narrow(dim, 0, 3) * 2)
    for name in ("index_add", "index_copy"):
        assert_equal(both_forms(name, x, dim, ids, source), getattr(x, name)(dim, ids, source))


def test_zero_dim_and_empty_tensors(device):
    x, zero = torch.tensor(2.0, device=device), torch.tensor(0, device=device)
    none, empty = zero[None][:0], torch.ones(2, 0, device=device)
    for name, *args in [
        ("index_add", x, 0, zero, x * 3),
        ("index_copy", x, 0, zero[None], x * 3),
        ("scatter_add", x, 0, zero, x * 3),
        ("scatter_reduce", x, 0, zero, x * 3, "amax"),
        ("index_add", x.repeat(2), 0, none, x[None][:0]),
        ("index_copy", empty, 0, zero[None], empty[:1]),
        ("index_add", empty, 0, zero[None], empty[:1]),
        ("scatter_add", x.repeat(2, 2), 1, none, x.repeat(2, 2)),
        ("scatter_reduce", empty, 1, none, empty, "mean"),
    ]:
        assert_same(both_forms(name, *args), getattr(torch, name)(*args))
    for args in [(x, 0, zero), (x, 0, zero.repeat(3)), (x[None], 0, zero), (empty, 1, none)]:
        assert_same(tm.gather(*args), torch.gather(*args))


def test_a_cpu_index_of_a_narrow_dtype(device):
    x, index = random((3, 4), device=device), torch.randint(3, (5, 4), dtype=torch.uint8)
    assert_same(tm.gather(x, 0, index), x.gather(0, index.long().to(device)))
    assert_close(
        tm.index_add(x, 0, index[:3, 0], x), x.index_add(0, index[:3, 0].long().to(device), x)
    )


CALLS = {
    "index_add": lambda f, x, ids, source: f(x, 0, ids, source),
    "index_add alpha": lambda f, x, ids, source: f(x, 0, ids, source, alpha=2),
    "index_copy": lambda f, x, ids, source: f(x, 0, ids, source),
    "scatter_add": lambda f, x, ids, source: f(x, 0, expanded(ids, source).contiguous(), source),
    **{
        f"scatter_reduce {reduce} {own}": lambda f, x, ids, source, reduce=reduce, own=own: f(
            x, 0, expanded(ids, source), source, reduce, include_self=own
        )
        for reduce in REDUCTIONS
        for own in (False, True)
    },
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("suffix", ["", "_"])
def test_derivatives(device, call, suffix):
    function, ids = getattr(tm, call.split()[0] + suffix), torch.tensor([2, 0, 2, 2], device=device)
    check_derivatives(
        lambda x, source: CALLS[call](function, x * 1, ids, source),
        leaf(3, 2, device=device),
        leaf(4, 2, device=device),
    )


def test_derivatives_of_gather(device):
    index = torch.tensor([[1, 1], [0, 2]], device=device)
    check_derivatives(lambda x: tm.gather(x, 1, index), leaf(3, 3, device=device))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("count", "size", "width"), SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bad_index_raises_before_anything_is_written(device, call, count, size, width, dtype):
    x, source = (torch.ones(n, width, dtype=dtype, device=device) * n for n in (size, count))
    ids, before = ids_of("uniform", count, size, device), x.clone()
    for bad in (size, -1):
        ids[-1] = bad
        for suffix in ("", "_"):
            with pytest.raises(IndexError, match=f"index {bad} is out of range") as caught:
                CALLS[call](getattr(tm, call.split()[0] + suffix), x, ids, source)
            assert isinstance(caught.value, RuntimeError)
    assert_same(x, before)
    assert x._version == 0


@pytest.mark.parametrize("call", CALLS)
def test_the_source_may_overlap_the_target(device, call):
    x, ids = small_integers((4, 3), torch.float32, device), torch.tensor([3, 2, 1], device=device)
    expected = CALLS[call](getattr(tm, call.split()[0]), x, ids, x[1:])
    assert_same(CALLS[call](getattr(tm, call.split()[0] + "_"), x, ids, x[1:]), expected)


def test_600_bfloat16_terms_in_one_cell(device):
    ids, ones = (
        torch.zeros(600, dtype=torch.int64, device=device),
        torch.ones(600, dtype=torch.bfloat16, device=device),
    )
    for size in (1, 5000):
        cells = ones.new_zeros(size)
        assert tm.index_add(cells, 0, ids, ones)[0] == 600
        assert tm.scatter_reduce(cells, 0, ids, ones * 3, "mean", include_self=False)[0] == 3


@pytest.mark.parametrize(
    ("include_self", "grads"), [(False, [[0], [1, 0]]), (True, [[0.5], [0.5, 0]])]
)
def test_the_input_shares_a_maximum_only_if_it_is_included(device, include_self, grads):
    x, source = (torch.tensor(v, device=device, requires_grad=True) for v in ([5.0], [5.0, 2.0]))
    result = tm.scatter_reduce(
        x, 0, torch.tensor([0, 0]), source, "amax", include_self=include_self
    )
    assert [g.tolist() for g in torch.autograd.grad(result, (x, source))] == grads


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("reduce", ["amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
def test_extremes_of_either_sign_and_of_any_nan(device, dtype, reduce, include_self):
    numbers = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 2, -2])
    x, first, second = torch.cartesian_prod(*[numbers] * 3).to(device, dtype).unbind(1)
    ids, source = torch.arange(len(x), device=device).repeat(2), torch.cat([first, second])
    expected = reduce_rows(source[:, None], ids, x[:, None], reduce, include_self)[:, 0]
    for function in (tm.scatter_reduce, tm.scatter_reduce_):
        assert_equal(function(x, 0, ids, source, reduce, include_self=include_self), expected)


@pytest.mark.parametrize("width", [1, 3, 16])
@pytest.mark.parametrize("last", [0, 4999])
def test_millions_of_ids_that_are_sorted_or_nearly(device, width, last):
    ids = ids_of("sorted", 2**21 + 3, 5000, device)
    ids[-1] = last
    x, source = (small_integers((n, width), torch.float32, device) for n in (5000, len(ids)))
    assert_equal(both_forms("index_add", x, 0, ids, source), x.index_add(0, ids, source))


@pytest.mark.parametrize("size", [40, 10**6])
def test_the_last_copy_wins_among_ids_far_apart(device, size):
    ids = torch.randint(size, (30,))[torch.randint(30, (500,))]
    expected = torch.zeros(size)
    for j, row in enumerate(ids.tolist()):
        expected[row] = j
    x, source = torch.zeros(size, device=device), torch.arange(500.0, device=device)
    assert_equal(both_forms("index_copy", x, 0, ids, source), expected)


@pytest.mark.parametrize("layout", ["permuted", "every_other", "padded_rows"])
@pytest.mark.parametrize("name", ["index_add_", "index_copy_", "masked_put_"])
def test_a_few_rows_of_a_strided_table_are_written_where_they_lie(device, layout, name):
    x, rows = LAYOUTS[layout](random((50_000, 20), device=device)), random((3, 20), device=device)
    ids = torch.tensor([5, 70, 49_999], device=device)
    expected = x.index_add(0, ids, rows) if name == "index_add_" else x.index_copy(0, ids, rows)
    mask = torch.zeros(len(x), dtype=torch.bool, device=device).index_fill_(0, ids, True)
    where = (mask,) if name == "masked_put_" else (0, ids)
    assert peak_and_kept(lambda: getattr(tm, name)(x, *where, rows), device)[0] < x.nbytes / 100
    assert_equal(x, expected)


def test_nan_wins_a_maximum(device):
    source = torch.tensor([math.nan, 3], device=device)
    assert tm.scatter_reduce(source.new_zeros(1), 0, torch.tensor([0, 0]), source, "amax").isnan()


@pytest.mark.parametrize(("count", "width"), [(2, 1), (5000, 33)])
def test_the_last_copy_wins_whole_and_alone_gets_a_gradient(device, count, width):
    source, ids = leaf(count, width, device=device), torch.zeros(count, dtype=torch.int64)
    result = tm.index_copy(source.new_zeros(1, width), 0, ids, source)
    assert_same(result[0], source[-1])
    assert torch.autograd.grad(result.sum(), source)[0].sum(1).tolist() == [0] * (count - 1) + [
        width
    ]


@pytest.mark.parametrize("width", [1, 40])
def test_repeats_bit_for_bit_when_asked(device, width):
    ids, source = ids_of("zipf", 100_000, 50, device), random((100_000, width), device=device)
    with deterministic():
        assert_same(*(tm.index_add(source[:50], 0, ids, source) for _ in range(2)))


def test_an_expanded_index_is_never_materialised(device):
    x, ids = (
        leaf(8, 100, 512, dtype=torch.float32, device=device),
        torch.randint(100, (8, 50, 1), device=device),
    )
    index, source = ids.expand(-1, -1, 512), x[:, :50].clone()
    assert saved_bytes(lambda: tm.gather(x, 1, index)) == ids.nbytes
    for call in (
        lambda: tm.gather(x, 1, index),
        lambda: tm.scatter_reduce(x, 1, index, source, "amax"),
    ):
        peak, kept = peak_and_kept(call, device)
        assert peak - kept < source.nbytes / 8


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_few_rows_of_a_large_table_need_little_scratch(device, call, dtype):
    x, ids = (
        torch.zeros(10**6, 2, dtype=dtype, device=device),
        torch.tensor([5, 999_999], device=device),
    )
    function, source = getattr(tm, call.split()[0] + "_"), x.new_ones(2, 2)
    assert peak_and_kept(lambda: CALLS[call](function, x, ids, source), device)[0] < 50_000


def test_bad_input(device):
    x, ids = torch.ones(3, 2, device=device), torch.tensor([0, 1, 1], device=device)
    index = expanded(ids, x)
    for call, error, message in [
        (lambda: tm.gather(x, 2, index), IndexError, "dim must lie in"),
        (lambda: tm.gather(x, 0, ids), RuntimeError, "as many dims as input"),
        (lambda: tm.gather(x[:, :1], 0, index), RuntimeError, "no larger in any but dim 0"),
        (lambda: tm.gather(x, 0, index.float()), RuntimeError, "integer dtype"),
        (
            lambda: tm.gather(x, 1, index + 1),
            RuntimeError,
            "index 2 is out of range for an axis of length 2",
        ),
        (lambda: tm.index_add(x, 0, index, x), IndexError, "must be a vector"),
        (lambda: tm.index_add(x, 0, ids[:2], x), RuntimeError, "for each of 2 indices"),
        (lambda: tm.index_add(x, 0, ids, x[:, :1]), RuntimeError, r"must have shape \[3, 2\]"),
        (lambda: tm.index_add(x, 0, ids, x, alpha="1"), TypeError, "alpha must be a number"),
        (lambda: tm.index_add(x, 0, ids, x, alpha=1j), RuntimeError, "alpha"),
        (lambda: tm.index_add(x[:0], 0, ids, x), IndexError, "axis of length 0"),
        (lambda: tm.index_copy(x, 0, ids, x.double()), RuntimeError, "the input's dtype"),
        (lambda: tm.scatter_add(x, 0, index, x[:2]), RuntimeError, "as many dims as src"),
        (lambda: tm.scatter_add(x, 0, index, 1.0), TypeError, "src must be a tensor"),
        (lambda: tm.scatter_reduce(x, 0, index, x, "prod"), RuntimeError, "not 'prod'"),
        (
            lambda: tm.index_add_(x[:1].expand(3, 2), 0, ids, x),
            RuntimeError,
            "share one memory location",
        ),
        (
            lambda: tm.index_add_(leaf(3, device=device), 0, ids, x[:, 0].double()),
            RuntimeError,
            "leaf",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("dtype", "layout", "alpha"),
    [
        (torch.int8, "contiguous", 1),
        (torch.float32, "every_other", 2),
        (torch.bfloat16, "permuted", 1),
    ],
)
@pytest.mark.parametrize("op", ["index_add_", "index_copy_", "mean", "masked_put_"])
def test_a_few_rows_need_no_copy_of_the_table(device, dtype, layout, alpha, op):
    table = LAYOUTS[layout](torch.ones(2**16, 16, dtype=dtype, device=device))
    ids = torch.tensor([70, 5, 2**16 - 1, 5], device=device)
    rows, expected = table[:4] * 3, table.clone()
    mask = torch.zeros(2**16, dtype=torch.bool, device=device).index_fill_(0, ids, True)
    calls = {
        "index_add_": (
            lambda: tm.index_add_(table, 0, ids, rows, alpha=alpha),
            [1 + 3 * alpha, 1 + 6 * alpha],
        ),
        "index_copy_": (lambda: tm.index_copy_(table, 0, ids, rows), [3, 3]),
        "mean": (
            lambda: tm.scatter_reduce_(
                table, 0, ids[:, None].expand(4, 16), rows, "mean", include_self=False
            ),
            [3, 3],
        ),
        "masked_put_": (lambda: tm.masked_put_(table, mask, rows[:3], accumulate=True), [4, 4]),
    }
    call, (once, twice) = calls[op]
    assert peak_and_kept(call, device)[0] < table.nbytes / 16
    expected[ids] = once
    expected[5] = twice
    assert_same(table, expected)


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("width", [1, 20])
def test_a_mean_of_large_integers(device, include_self, width):
    terms = [1_750_000_000_000_000_003 + k for k in range(6)] + [-(2**63), -(2**63) + 3, 2**63 - 1]
    ids, starts = [0] * 6 + [1, 1, 2], [2**63 - 1, -5, 2**63 - 1, -7]
    lists = [[t for t, i in zip(terms, ids, strict=True) if i == g] for g in range(4)]
    lists = [
        own + [start] * (include_self or not own) for own, start in zip(lists, starts, strict=True)
    ]
    expected = torch.tensor([sum(own) // len(own) for own in lists], device=device)
    source, index, base = (
        torch.tensor(each, device=device)[:, None].expand(-1, width)
        for each in (terms, ids, starts)
    )
    for function in (tm.scatter_reduce, tm.scatter_reduce_):
        result = function(
            base.contiguous().clone(), 0, index, source, "mean", include_self=include_self
        )
        assert_same(result, expected[:, None].expand(-1, width))
    if not include_self:
        groups, order = tm.Groups(index[:, 0], 3), torch.arange(9, device=device)
        for options in ({}, {"index": order}, {"index": order, "weights": torch.ones_like(order)}):
            assert_same(tm.aggregate(source, groups, "mean", **options)[:, 0], expected[:3])


def test_a_complex_scatter_into_a_corner_has_a_gradient(device):
    x, source = (leaf(4, 5, device=device, dtype=torch.complex128) for _ in range(2))
    index, results = torch.randint(4, (3, 2), device=device), []
    for library in (tm, torch):
        y = library.scatter_add(x, 0, index, source[:3, :2])
        results.append((y, torch.autograd.grad(y, (x, source), y.detach())))
    torch.testing.assert_close(*results)
