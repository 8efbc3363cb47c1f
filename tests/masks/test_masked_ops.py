"""masked_select, masked_scatter and masked_fill."""

import math

import numpy as np
import pytest
import torch
from support import (
    ALL_DTYPES,
    BOUNDARY_SIZES,
    LAYOUTS,
    ONE_OF_EACH_SIZE,
    assert_same,
    assert_same_strides,
    bits,
    check_derivatives,
    leaf,
    on_host,
    random,
    random_mask,
    saved_bytes,
)

import torchmask as tm


def check_against_torch(x, mask, source, given_mask=None):
    """All three ops and their in-place forms, with `given_mask` standing for `mask`."""
    given = mask if given_mask is None else given_mask
    host, host_mask = on_host(x), mask.cpu()
    scattered = host.masked_scatter(host_mask, on_host(source))
    filled = host.masked_fill(host_mask, 3)
    for result, expected in [
        (tm.masked_select(x, given), host.masked_select(host_mask)),
        (tm.masked_scatter(x, given, source), scattered),
        (tm.masked_fill(x, given, 3), filled),
    ]:
        assert result.device == x.device
        assert_same(result, expected)
        assert_same_strides(result, expected)
    assert_same(x, host)
    if filled.shape == x.shape and 0 not in x.stride():
        assert tm.masked_scatter_(x, given, source) is x
        assert_same(x, scattered)
        assert tm.masked_fill_(x, given, 3) is x
        assert_same(x, filled)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("density", [0, 0.02, 0.5, 0.98, 1])
def test_every_boundary(device, dtype, density):
    for n in BOUNDARY_SIZES:
        mask = random_mask((n,), density, device)
        source = random((int(mask.sum()),), dtype, device)
        check_against_torch(random((n,), dtype, device), mask, source)


@pytest.mark.parametrize("length", [1023, 1025, 4096, 5000])
def test_a_burst_in_a_sparse_mask(device, length):
    mask = random_mask((200_001,), 0.002, device)
    mask[8000 : 8000 + length] = True
    x = random(mask.shape, device=device)
    check_against_torch(x, mask, random(mask.shape, device=device))
    assert_same(tm.masked_select(x, mask, size=1500), tm.masked_select(x, mask, size=10**5)[:1500])
    assert_same(tm.nonzero(mask.view(3, -1)), mask.view(3, -1).nonzero())


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_dtype(device, dtype):
    x, source, mask = random((300,), dtype), random((300,), dtype), random_mask((300,))
    wide = torch.complex128 if dtype.is_complex else torch.float64
    on_device = x.to(device), mask.to(device)
    assert_same(tm.masked_select(*on_device), x.to(wide)[mask].to(dtype))
    assert_same(tm.masked_fill(*on_device, 1), x.to(wide).masked_fill(mask, 1).to(dtype))
    scattered = x.to(wide).masked_scatter(mask, source.to(wide)).to(dtype)
    assert_same(tm.masked_scatter(*on_device, source.to(device)), scattered)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mask_layout", LAYOUTS)
def test_every_layout(device, dtype, layout, mask_layout):
    x, source = (LAYOUTS[layout](random((5, 13, 37), dtype, device)) for _ in range(2))
    check_against_torch(x, LAYOUTS[mask_layout](random_mask(x.shape, 0.5, device)), source)


@pytest.mark.parametrize(
    ("shape", "mask_shape"),
    [
        ((6, 7, 8), (6, 7, 1)),
        ((6, 7, 3), (6, 1, 1)),
        ((60, 7, 2), (7, 1)),
        ((6, 7, 33), (33,)),
        ((6, 2, 9, 9), (6, 1, 9, 9)),
        ((6, 7, 8), ()),
        ((1, 8), (5, 1)),
        ((), (4,)),
        ((), ()),
        ((0, 3), (3,)),
        ((3, 0), (3, 1)),
        ((2000, 1), (2000, 1)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("form", ["plain", "expanded", "packed", "on_cpu", "packed_on_cpu"])
def test_broadcasting(device, shape, mask_shape, dtype, form):
    full = torch.broadcast_shapes(shape, mask_shape)
    for density in (0.5, 1):
        mask = random_mask(mask_shape, density, "cpu" if "cpu" in form else device)
        given = tm.PackedMask(mask) if "packed" in form else mask
        given = mask.expand(full) if form == "expanded" else given
        source = random((math.prod(full) + 1,), dtype, device)
        check_against_torch(random(shape, dtype, device), mask, source, given)


def test_clustered_mask(device):
    mask = random_mask((40,), 0.5, device).repeat_interleave(1777)
    check_against_torch(random(mask.shape, device=device), mask, random(mask.shape, device=device))


def test_order_is_logical(device):
    x = torch.arange(6, device=device).view(2, 3).T
    assert tm.masked_select(x, x >= 0).tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool])
def test_any_nonzero_byte_is_true(device, dtype):
    mask = torch.tensor([2, 0, 255, 1], dtype=torch.uint8, device=device).view(dtype)
    x = torch.arange(4, device=device)
    assert tm.masked_copy(x, mask, x + 10).tolist() == [10, 1, 11, 12]
    assert tm.masked_select(x, mask).tolist() == [0, 2, 3]
    assert tm.masked_fill(x, mask, 9).tolist() == [9, 1, 9, 9]


def test_conjugated_and_expanded_data(device):
    x, mask = random((50,), torch.complex64, device), random_mask((50,), 0.5, device)
    check_against_torch(x.clone().conj(), mask, x.conj())
    check_against_torch(x.clone().conj().imag, mask, x.conj().imag)
    check_against_torch(x[:1].expand(50), mask, x[1:2].expand(50))


@pytest.mark.parametrize("mask_shape", [(5, 4), (5, 1), (4,)])
@pytest.mark.parametrize("size", [0, 3, 9, 30])
def test_fixed_size(device, mask_shape, size):
    x, mask = random((5, 4), device=device), random_mask(mask_shape, 0.6, device)
    expected = torch.cat([x.masked_select(mask), x.new_full((size,), -7)])[:size]
    assert_same(tm.masked_select(x, mask, size=size, fill_value=-7), expected)
    assert_same(
        tm.masked_select(x, mask, size=size, fill_value=x.new_tensor([-7]).squeeze()), expected
    )


def test_overlapping_arguments_give_the_out_of_place_result(device):
    x, mask = random((5000,), device=device), random_mask((5000,), 0.5, device)
    expected = x.masked_scatter(mask, x.clone())
    assert_same(tm.masked_copy_(x, mask, x), expected)
    expected = x.masked_fill(mask, x[0].item())
    assert_same(tm.masked_fill_(x, mask, x[0]), expected)
    expected = mask[1:].masked_fill(mask[:-1], True)
    assert_same(tm.masked_fill_(mask[1:], mask[:-1], True), expected)
    source = random_mask((5000,), 0.5, device)
    expected = mask.masked_scatter(mask, source)
    assert_same(tm.masked_scatter_(mask, mask, source), expected)


def test_in_place_spares_a_lazy_clone(device):
    x = torch.zeros(8, device=device)
    tm.masked_fill_(torch._lazy_clone(x), x == 0, 1)
    assert not x.any()


@pytest.mark.parametrize("packed", [False, True])
def test_short_source_raises_and_writes_nothing(device, packed):
    x, mask = torch.zeros(4, 3, device=device), bits("TTTT", device)
    wrap = tm.PackedMask if packed else torch.clone
    with pytest.raises(RuntimeError, match="selects 4 elements, but source has only 2"):
        tm.masked_scatter_(x.view(-1)[:4], wrap(mask), x.new_ones(2))
    with pytest.raises(RuntimeError, match="selects 4 rows of 3 elements, but source fills only 3"):
        tm.masked_scatter_(x, wrap(mask[:, None]), x.new_ones(11))
    assert not x.any()


def test_short_source_raises_on_the_cpu_even_unchecked():
    with pytest.raises(RuntimeError, match="source has only 1"):
        tm.masked_scatter(torch.zeros(2), bits("TT"), torch.ones(1), check=False)


def test_long_source_gets_zeros_in_its_gradient(device):
    source = leaf(5, device=device)
    tm.masked_scatter(source.new_zeros(3), bits("TFT", device), source).sum().backward()
    assert source.grad.tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        (torch.float16, -math.inf, -math.inf),
        (torch.int32, 2.7, 2),
        (torch.int64, 2**53 + 1, 2**53 + 1),
        (torch.uint64, 2**64 - 1, 2**64 - 1),
        (torch.bool, 2, True),
        (torch.complex64, 1 - 2j, 1 - 2j),
        (torch.int64, torch.tensor(2**53 + 1), 2**53 + 1),
    ],
)
def test_fill_values(device, dtype, value, expected):
    x = torch.zeros(2, dtype=dtype, device=device)
    assert tm.masked_fill(x, bits("TF", device), value).tolist() == [expected, 0]


@pytest.mark.parametrize("value", [np.finfo(np.float32).min, np.int64(3), np.bool_(True)])
def test_numpy_fill_values(device, value):
    x = torch.zeros(2, device=device)
    assert tm.masked_fill(x, bits("TF", device), value).tolist() == [float(value), 0]


@pytest.mark.parametrize("value", [-1e9, torch.tensor(-1e9), 1j])
def test_fill_value_that_does_not_fit(device, value):
    x = torch.zeros(2, dtype=torch.float16, device=device)
    with pytest.raises(
        RuntimeError, match=r"masked_fill_: value .* cannot be converted to dtype Half"
    ):
        tm.masked_fill_(x, bits("TF", device), value)
    assert not x.any()


def test_gradient_under_a_fill_is_exactly_zero(device):
    x, value = leaf(3, device=device), leaf(device="cpu")
    tm.masked_fill(x, bits("TFT", device), value).backward(x.new_tensor([math.nan, 2, 3]))
    assert x.grad.tolist() == [0, 2, 0]
    value.grad = None
    tm.masked_fill(x, bits("TFT", device), value).backward(x.new_tensor([1, math.nan, 3]))
    assert value.grad == 4


@pytest.mark.parametrize("mask_shape", [(3, 2), (3, 1), (2,), (2, 3, 2)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives(device, mask_shape, dtype):
    mask = (torch.arange(math.prod(mask_shape), device=device) % 3 != 1).view(mask_shape)
    x, source, value = (leaf(*s, dtype=dtype, device=device) for s in [(3, 2), (9,), ()])
    check_derivatives(lambda x: tm.masked_select(x, mask), x)
    check_derivatives(lambda x, v: tm.masked_select(x, mask, size=5, fill_value=v), x, value)
    check_derivatives(lambda x, s: tm.masked_scatter(x, mask, s), x, source)
    check_derivatives(lambda x, v: tm.masked_fill(x, mask, v), x, value)
    if len(mask_shape) <= 2:
        check_derivatives(lambda x, s: tm.masked_scatter_(x * 1, mask, s), x, source)
        check_derivatives(lambda x, v: tm.masked_fill_(x * 1, mask, v), x, value)
        check_derivatives(lambda s: tm.masked_scatter_(x.detach().clone(), mask, s), source)


@pytest.mark.parametrize("row", [1, 64])
def test_saves_only_packed_bits(device, row):
    n = 1 << 15
    x, mask = leaf(n, row, device=device), random_mask((n, 1), 0.5, device).expand(n, row)
    for call in (
        lambda: tm.masked_select(x, mask),
        lambda: tm.masked_scatter(x, mask, x),
        lambda: tm.masked_fill(x, mask, 0),
        lambda: tm.masked_fill_(x * 1, mask, 0),
    ):
        assert saved_bytes(call) <= 0.15 * n


def test_changing_the_mask_after_forward_does_not_change_the_gradient(device):
    x, mask = leaf(3, device=device), bits("TFT", device)
    loss = tm.masked_fill(x, mask, 0).sum() + 2 * tm.masked_select(x, mask).sum()
    mask.logical_not_()
    loss.backward()
    assert x.grad.tolist() == [2, 1, 2]


def test_out(device):
    x, mask = torch.arange(6.0, device=device), bits("TTFFTT", device)
    for out in (x.new_empty(0), x.new_empty(4, 2)[:, 0]):
        assert tm.masked_select(x, mask, out=out) is out
        assert out.tolist() == [0, 1, 4, 5]
    block = x.new_full((4, 2), -1)
    column = block[:2, 0]
    with pytest.warns(UserWarning, match=r"out has shape \(2,\)"):
        tm.masked_select(x, mask, out=column)
    assert column.tolist() == [0, 1, 4, 5]
    assert (block == -1).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, m: tm.masked_select(x, m.float()), RuntimeError, r"Float; PackedMask\(t\)"),
        (lambda x, m: tm.masked_fill_(x, m.long(), 1), RuntimeError, r"Long; PackedMask\(t\)"),
        (lambda x, m: tm.masked_select(x, [True]), TypeError, "mask must be a tensor"),
        (lambda x, m: tm.masked_select(x, None), TypeError, "mask must be a tensor"),
        (lambda x, m: tm.masked_select(x, m[:3]), RuntimeError, "do not broadcast"),
        (lambda x, m: tm.masked_select(x, m, size=-1), RuntimeError, "must not be negative"),
        (lambda x, m: tm.masked_select(x, m, size=1.5), TypeError, "size must be an int"),
        (lambda x, m: tm.masked_select(x, m.to("meta")), RuntimeError, "it is on meta"),
        (
            lambda x, m: tm.masked_select(x, m, out=x.long()),
            RuntimeError,
            "out must be torch.float32",
        ),
        (
            lambda x, m: tm.masked_select(x.clone().requires_grad_(), m, out=x),
            RuntimeError,
            "not diff",
        ),
        (lambda x, m: tm.masked_fill_(x, m.expand(2, 4), 1), RuntimeError, "must broadcast to"),
        (lambda x, m: tm.masked_fill_(x, m, x), RuntimeError, "0-dim"),
        (lambda x, m: tm.masked_fill_(x, m, "1"), TypeError, "number or a tensor"),
        (lambda x, m: tm.masked_fill_(x.expand(2, 4), m, 1), RuntimeError, "share one memory"),
        (lambda x, m: tm.masked_scatter_(x, m, x.double()), RuntimeError, "input's dtype"),
        (lambda x, m: tm.masked_scatter_(x, m, x.to("meta")), RuntimeError, "source must be on"),
        (lambda x, m: tm.masked_select(x.to_sparse(), m), RuntimeError, "dense"),
    ],
)
def test_bad_input_changes_nothing(device, call, error, message):
    x = torch.zeros(4, device=device)
    with pytest.raises(error, match=message):
        call(x, bits("TTTT", device))
    assert not x.any()


def test_too_many_irregular_dims_are_refused(device):
    x = torch.zeros([2] * 17, device=device).permute(list(reversed(range(17))))
    with pytest.raises(RuntimeError, match=r"more than 16 dims .* \.contiguous\(\)"):
        tm.masked_select(x, torch.ones(x.shape, dtype=torch.bool))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, m: tm.compress(x, m, 2**63 - 1), IndexError, "dim 9223372036854775807 is out"),
        (lambda x, m: tm.compress(x, m, -(2**63)), IndexError, "is out of range"),
        (lambda x, m: tm.compress(x, m, size=2**63 - 1), RuntimeError, "size is too large"),
        (lambda x, m: tm.masked_select(x, m[:, None], size=2**63 - 1), RuntimeError, "too large"),
        (lambda x, m: tm.nonzero_static(x, size=2**63 - 1), RuntimeError, "size is too large"),
        (lambda x, m: tm.dropout_mask((2**40, 2**40), 0.5, seed=1), RuntimeError, "too large"),
    ],
)
def test_a_huge_dim_or_size_is_named(device, call, error, message):
    x = torch.ones(2, 3, device=device)
    with pytest.raises(error, match=message):
        call(x, x[:, 0] > 0)


def test_a_mask_that_is_broadcast_in_every_second_dim_is_named_as_the_cause(device):
    x = torch.ones([2] * 18, device=device)
    mask = torch.ones([1, 2] * 9, dtype=torch.bool, device=device)
    for call in (tm.masked_select, lambda x, mask: tm.masked_fill(x, mask, 0)):
        with pytest.raises(RuntimeError, match="is broadcast along dims that alternate"):
            call(x, mask)
    assert len(tm.masked_select(x, mask.expand_as(x).contiguous())) == 2**18
