import math

import pytest
import torch
from support import (
    ALL_DTYPES,
    BOUNDARY_SIZES,
    LAYOUTS,
    ONE_OF_EACH_SIZE,
    assert_same,
    assert_same_strides,
    random,
    random_mask,
)

import torchmask as tm


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
def test_every_boundary(device, dtype, density):
    for n in BOUNDARY_SIZES:
        x = random_mask((n,), density, device).to(dtype)
        assert_same(tm.nonzero(x), x.nonzero())


@pytest.mark.parametrize("shape", [(), (1,), (37, 61), (5, 1, 9, 130), (2, 0, 3), (2, 1) * 10])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_any_rank_and_layout(device, shape, layout, dtype):
    for density in (0, 0.5, 1):
        x = LAYOUTS[layout](random_mask(shape, density, device).to(dtype))
        expected, result = x.cpu().nonzero(), tm.nonzero(x)
        assert_same(result, expected)
        assert result.T.is_contiguous()
        assert_same(tm.argwhere(tm.PackedMask(x)), expected)
        columns = zip(tm.nonzero(x, as_tuple=True), x.cpu().nonzero(as_tuple=True), strict=True)
        for own, other in columns:
            assert_same(own, other)


def test_examples(device):
    assert tm.nonzero(torch.tensor([[1, 0], [1, 1]], device=device)).T.tolist() == [
        [0, 1, 1],
        [0, 0, 1],
    ]
    assert tm.nonzero(torch.ones(2, 0, 3, device=device)).shape == (0, 3)
    assert tm.nonzero(torch.ones((), device=device)).shape == (1, 0)
    assert tm.nonzero(torch.ones(3, 2, device=device)).stride() == (1, 6)


def test_the_limit_on_dims(device):
    assert tm.nonzero(torch.ones([1] * 64, device=device)).tolist() == [[0] * 64]
    with pytest.raises(RuntimeError, match="at most 64 dims"):
        tm.nonzero(torch.ones([1] * 65, device=device))


@pytest.mark.parametrize("dtype", [*ALL_DTYPES, torch.float8_e8m0fnu])
def test_every_bit_of_every_dtype(device, dtype):
    """One element for each single bit: signs, denormals and all."""
    width = dtype.itemsize * 8
    bytes_ = torch.zeros(width + 1, dtype.itemsize, dtype=torch.uint8)
    for bit in range(width):
        bytes_[bit, bit // 8] = 1 << bit % 8
    x = bytes_.view(dtype).flatten()
    truth = (
        bytes_.any(1)
        if not (dtype.is_floating_point or dtype.is_complex)
        else x.to(torch.complex128) != 0
    )
    assert_same(tm.nonzero(x.to(device)), truth.bool().nonzero())


def test_nan_is_nonzero(device):
    x = torch.tensor([0.0, math.nan, -0.0, 1e-45, math.inf], device=device)
    assert tm.nonzero(x).flatten().tolist() == [1, 3, 4]


@pytest.mark.parametrize("shape", [(3000,), (40, 50), (4, 5, 6), (0, 2), ()])
@pytest.mark.parametrize("size", [0, 5, 1100, 5000])
def test_static(device, shape, size):
    x = random(shape, device=device).relu()
    found = x.nonzero()
    expected = torch.cat([found, found.new_full((size, x.dim()), -5)])[:size]
    result = tm.nonzero_static(x, size=size, fill_value=-5)
    assert_same(result, expected)
    if x.numel() and result.numel():
        assert_same_strides(result, torch.nonzero_static(x, size=size))


def test_out(device):
    x, out = torch.eye(2, device=device), torch.empty(0, dtype=torch.int64, device=device)
    assert tm.nonzero(x, out=out) is out
    assert out.tolist() == [[0, 0], [1, 1]]
    assert tm.nonzero_static(x[:1], size=2, out=out).tolist() == [[0, 0], [-1, -1]]
    with pytest.raises(TypeError, match="as_tuple"):
        tm.nonzero(x, out=out, as_tuple=True)
    with pytest.raises(RuntimeError, match="size must not be negative"):
        tm.nonzero_static(x, size=-1)
