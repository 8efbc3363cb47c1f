"""Random shapes, strides, offsets, dtypes, broadcasts and densities, against torch and NumPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    BOUNDARY_SIZES,
    ONE_OF_EACH_SIZE,
    REALS,
    assert_same,
    deterministic,
    random,
    random_mask,
    raw,
    reference_dropout,
)

import torchmask as tm

quick = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def poisoned_outputs():
    with deterministic():
        yield


@st.composite
def shapes(draw, least_dims=0):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 0, 5, 8]), min_size=least_dims, max_size=4))
    torch.manual_seed(draw(st.integers(0, 99)))
    if shape:
        fitting = [n for n in BOUNDARY_SIZES if n * math.prod(s or 1 for s in shape) < 300_000]
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([*fitting, 0]))
    return tuple(shape)


class Guarded:
    """The values of a tensor at drawn strides and a drawn offset, in a buffer of guard bytes."""

    GUARD = 0xA5

    def __init__(self, data, values, device):
        strides, extent = [0] * values.dim(), 1
        for d in data.draw(st.permutations(range(values.dim())[::-1])):
            strides[d] = extent * data.draw(st.sampled_from([1, 1, 1, 2]))
            extent = strides[d] * max(1, values.shape[d]) + data.draw(st.sampled_from([0, 0, 1]))
        size = (extent + 160) * values.itemsize
        self.bytes = torch.full((size,), self.GUARD, dtype=torch.uint8, device=device)
        offset = 64 + data.draw(st.integers(0, 17))
        self.tensor = self.bytes.view(values.dtype).as_strided(values.shape, strides, offset)
        self.tensor.copy_(values)

    def assert_holds(self, expected):
        assert_same(self.tensor, expected)
        self.tensor.copy_(self.bytes[: expected.itemsize].view(expected.dtype)[0].clone())
        assert (raw(self.bytes) == self.GUARD).all()


def draw_mask(data, shape):
    return random_mask(shape, data.draw(st.sampled_from([0.5, 0, 0.01, 0.1, 0.95, 1])))


@quick
@given(data=st.data(), shape=shapes(), dtype=st.sampled_from(REALS), p=st.floats(0.01, 1))
def test_dropout(device, data, shape, dtype, p):
    x, seed = random(shape, dtype), data.draw(st.integers(-(2**63), 2**64))
    shared = tuple(d for d in range(len(shape)) if data.draw(st.booleans()))
    guarded, expected = Guarded(data, x, device), reference_dropout(x, p, seed, shared)
    assert_same(tm.dropout(guarded.tensor, p, shared_dims=shared, seed=seed), expected)
    tm.dropout(guarded.tensor, p, inplace=True, shared_dims=shared, seed=seed)
    guarded.assert_holds(expected)


@quick
@given(
    data=st.data(), shape=shapes(), dtype=st.sampled_from(ONE_OF_EACH_SIZE), packed=st.booleans()
)
def test_masked_ops(device, data, shape, dtype, packed):
    mask_shape = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
    x, mask = random(shape, dtype), draw_mask(data, mask_shape[data.draw(st.integers(0, 1)) :])
    selected = x.masked_select(mask)
    source = random((len(selected) + data.draw(st.integers(0, 2)),), dtype)
    given_mask, given_source = (Guarded(data, t, device).tensor for t in (mask, source))
    given_mask = tm.PackedMask(given_mask) if packed else given_mask
    assert_same(tm.nonzero(given_mask), mask.nonzero())

    out = Guarded(data, torch.zeros_like(selected), device)
    tm.masked_select(Guarded(data, x, device).tensor, given_mask, out=out.tensor)
    out.assert_holds(selected)
    for name, ours, theirs in [("masked_scatter", given_source, source), ("masked_fill", 3, 3)]:
        guarded, expected = Guarded(data, x, device), getattr(x, name)(mask, theirs)
        assert_same(getattr(tm, name)(guarded.tensor, given_mask, ours), expected)
        getattr(tm, f"{name}_")(guarded.tensor, given_mask, ours)
        guarded.assert_holds(expected)


@quick
@given(data=st.data(), shape=shapes(1), dtype=st.sampled_from(ONE_OF_EACH_SIZE))
def test_compress_and_unmask(device, data, shape, dtype):
    dim = data.draw(st.integers(0, len(shape) - 1))
    x = random(shape, dtype)
    mask = draw_mask(data, shape[dim : data.draw(st.integers(dim + 1, len(shape)))])
    parts = [x[(slice(None),) * dim + (m,)] for m in (mask, ~mask)]
    given_x, given_mask, *given_parts = (Guarded(data, t, device).tensor for t in (x, mask, *parts))
    assert_same(tm.compress(given_x, given_mask, dim), parts[0])
    assert_same(tm.unmask([given_mask, torch.ones_like(mask)], given_parts, dim), x)


@quick
@given(data=st.data(), shape=shapes(1), mode=st.sampled_from(["raise", "clip", "wrap"]))
def test_take(device, data, shape, mode):
    dim = data.draw(st.integers(0, len(shape) - 1))
    dtype = data.draw(
        st.sampled_from([torch.uint8, torch.float16, torch.float32, torch.complex128])
    )
    shape = (*shape[:dim], n := max(1, shape[dim]), *shape[dim + 1 :])
    reach = n if mode == "raise" else 2 * n + 2
    x, index = random(shape, dtype), torch.randint(-reach, reach, (data.draw(st.integers(0, 9)), 2))
    expected = torch.from_numpy(np.take(x.numpy(), index.numpy(), dim, mode=mode))
    given_x, given_index = (Guarded(data, t, device).tensor for t in (x, index))
    assert_same(tm.take(given_x, given_index, dim, mode=mode), expected)
