import math

import numpy as np
import pytest
import torch
from support import (
    ALL_DTYPES,
    LAYOUTS,
    ONE_OF_EACH_SIZE,
    REALS,
    assert_same,
    check_derivatives,
    deterministic,
    leaf,
    random,
    saved_bytes,
)

import torchmask as tm

MODES = ["raise", "clip", "wrap", "fill"]


def python_row(index, n, mode):
    """The row that an index names, in Python's unbounded integers. None is filled or an error."""
    if mode == "clip":
        return min(max(index, 0), n - 1)
    if mode == "wrap":
        return index % n
    return index % n if (-n if mode == "raise" else 0) <= index < n else None


def test_examples(device):
    def take(x, index, *args, **options):
        return tm.take(
            torch.tensor(x, device=device), torch.tensor(index), *args, **options
        ).tolist()

    assert take([4, 5, 6], [3], mode="clip") == [6]
    wrapped = take([[1, 2], [3, 4], [5, 6]], [[0, 3], [-1, -2]], 1, mode="wrap")
    assert wrapped == [[[1, 2], [2, 1]], [[3, 4], [4, 3]], [[5, 6], [6, 5]]]


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(300,), (17, 3), (9, 64), (4, 11, 33), (3, 5, 2)])
def test_every_dim_mode_and_layout(device, dtype, layout, shape):
    x = LAYOUTS[layout](random(shape, dtype, device))
    for dim in (None, *range(-len(shape), 0)):
        source = x.flatten() if dim is None else x
        d = (dim or 0) % source.dim()
        n = source.shape[d]
        for mode, index_dtype in zip(MODES, [torch.int64, torch.int32] * 2, strict=True):
            reach = n if mode == "raise" else 3 * n
            index = torch.randint(-reach, reach, (7, 19), dtype=index_dtype)
            rows = [python_row(i, n, mode) for i in index.flatten().tolist()]
            rows = torch.tensor([n if row is None else row for row in rows])
            padded = torch.cat([source, torch.full_like(source.narrow(d, 0, 1), 5)], d).cpu()
            expected = padded.index_select(d, rows).unflatten(d, index.shape)
            result = tm.take(x, LAYOUTS[layout](index.to(device)), dim, mode=mode, fill_value=5)
            assert_same(result, expected)
            assert result.is_contiguous()


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("width", [1024, 1025, 1039, 1040, 2051])
def test_wide_rows_at_every_alignment(device, dtype, width):
    x = random((2, 19, width), dtype, device)
    index = torch.randint(-1, 19, (300,), device=device)
    index[:3] = torch.tensor([0, 18, -1])
    expected = x[:, index].masked_fill(index[:, None] < 0, 3)
    assert_same(tm.take(x, index, 1, mode="fill", fill_value=3), expected)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_narrow_rows_of_every_width(device, dtype):
    index = torch.randint(-1, 19, (101,), device=device)
    for width in range(1, 70):
        x = random((3, 19, width), dtype, device)
        expected = x[:, index].masked_fill(index[:, None] < 0, 3)
        assert_same(tm.take(x, index, 1, mode="fill", fill_value=3), expected)


def test_a_large_gather_checks_its_indices(device):
    x, index = random((50, 1024), device=device), torch.randint(-50, 50, (2000,), device=device)
    assert_same(tm.take(x, index, 0), x[index])
    index[-1] = 50
    with pytest.raises(IndexError, match="index 50 is out of range"):
        tm.take(x, index, 0)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("layout", ["contiguous", "misaligned"])
@pytest.mark.parametrize(("rows", "count"), [(1300, 270), (5003, 1100)])
def test_many_columns_of_many_short_rows(device, dtype, index_dtype, layout, rows, count):
    x = LAYOUTS[layout](random((rows, 301), dtype, device))
    index = torch.randint(-1, 301, (count,), dtype=index_dtype, device=device)
    index[0] = -1
    assert_same(tm.take(x, index, 1), x[:, index])
    assert_same(
        tm.take(x, index, 1, mode="fill", fill_value=2), x[:, index].masked_fill(index < 0, 2)
    )


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_dtype(device, dtype):
    x, index = random((9, 5), dtype), torch.tensor([8, 0, 8])
    assert_same(tm.index_select(x.to(device), 0, index.to(device)), torch.stack([x[8], x[0], x[8]]))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int32, torch.uint16, torch.uint32, torch.uint64]
)
def test_narrow_indices(device, dtype):
    index = torch.tensor([150], dtype=dtype, device=device)
    assert tm.take(torch.arange(256, device=device), index).tolist() == [150]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("n", [1, 3, 7, 1000])
def test_huge_indices_act_as_pythons(device, mode, n):
    x = torch.arange(n, device=device)
    for value, dtype in [
        (-(2**63), torch.int64),
        (2**63 - 1, torch.int64),
        (2**64 - 1, torch.uint64),
    ]:
        index = torch.tensor([value], dtype=dtype, device=device)
        if mode == "raise":
            with pytest.raises(IndexError, match=f"index {value} is out of range .* length {n}"):
                tm.take(x, index)
        else:
            row = python_row(value, n, mode)
            assert tm.take(x, index, mode=mode, fill_value=-1).item() == (
                -1 if row is None else row
            )


@pytest.mark.parametrize("mode", ["clip", "wrap"])
@pytest.mark.parametrize("dtype", REALS)
def test_floating_indices(device, mode, dtype):
    index = torch.tensor([2.9, -0.9, -1.5, 8, 1e30, -1e30, math.nan, math.inf, -math.inf]).to(dtype)
    special = {"nan": 0, "inf": 2**63 - 1, "-inf": -(2**63)}
    integers = [int(i) if math.isfinite(i) else special[str(i)] for i in index.tolist()]
    result = tm.take(torch.arange(7, device=device), index.to(device), mode=mode)
    assert result.tolist() == [python_row(i, 7, mode) for i in integers]


def test_degenerate_shapes_are_torchs(device):
    scalar, zero = torch.tensor(5.0, device=device), torch.tensor(0, device=device)
    x = random((3, 4), device=device)
    for args in [(scalar, zero), (scalar, zero.expand(2, 2)), (x, zero), (x[:0], zero.expand(0))]:
        assert_same(tm.take(*args), torch.take(*args))
    for args in [(scalar, 0, zero), (scalar, -1, zero[None]), (x, 1, zero), (x[:0], 1, zero[None])]:
        # Importing torch-geometric replaces the function with one that refuses a scalar.
        assert_same(tm.index_select(*args), torch.Tensor.index_select(*args))
    assert_same(tm.take(x, zero, 1), torch.from_numpy(np.take(x.cpu().numpy(), 0, 1)))


def test_empty_axis(device):
    x, index = torch.ones(0, 2, device=device), torch.tensor([0], device=device)
    for mode in MODES[:3]:
        with pytest.raises(IndexError, match="empty axis"):
            tm.take(x, index, 0, mode=mode)
    assert tm.take(x, index, 0, mode="fill", fill_value=4).tolist() == [[4, 4]]


def test_bad_index_raises_and_the_next_op_works(device):
    x, out = torch.eye(3, device=device), torch.zeros(2, 3, device=device)
    for call, bad in [
        (lambda i: tm.take(x, i, 0, out=out), 3),
        (lambda i: tm.take(x, i, 0, out=out), -4),
        (lambda i: tm.take(x[:, :0], i, 0), 3),
        (lambda i: tm.take(x, i.short(), 0), 3),
        (lambda i: tm.index_select(x, 0, i, out=out), -1),
        (lambda i: tm.embedding(i, x), -1),
    ]:
        with pytest.raises(
            IndexError, match=f"index {bad} is out of range for an axis of length 3"
        ):
            call(torch.tensor([0, bad], device=device))
        assert not out.any()
    assert tm.take(x, torch.tensor([2, -3]), 0, out=out) is out
    assert out.tolist() == [[0, 0, 1], [1, 0, 0]]


def test_the_cpu_raises_even_unchecked():
    with pytest.raises(IndexError, match="index 3"):
        tm.take(torch.ones(3), torch.tensor(3), check=False)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives(device, mode, dim, dtype):
    index = torch.tensor([[1, -1], [1, 0 if mode == "raise" else 9]], device=device)
    x, fill = leaf(3, 2, dtype=dtype, device=device), leaf(dtype=dtype, device=device)
    check_derivatives(lambda x, v: tm.take(x, index, dim, mode=mode, fill_value=v), x, fill)


def test_clipped_gradient_goes_to_the_element_read(device):
    x = leaf(1, device=device)
    tm.take(x, torch.tensor([1.0]), mode="clip").sum().backward()
    assert x.grad.tolist() == [1]


@pytest.mark.parametrize("dtype", [*REALS, torch.complex64])
@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((1, 50, 1), 3000),
        ((3, 7, 5), 1100),
        ((1, 900, 64), 33),
        ((2, 40, 1030), 70),
        ((1, 2, 9), 20_000),
    ],
)
def test_repeats_are_summed_wide_and_rounded_once(device, dtype, shape, count):
    """Small integers sum exactly in float32, in any order."""
    index = (torch.rand(count) ** 4 * (shape[1] + 1)).long() - 1
    grad = torch.randint(-8, 9, (shape[0], count, shape[2])).float()
    expected = torch.zeros(shape).index_add(1, index[index >= 0], grad[:, index >= 0]).to(dtype)
    x = leaf(*shape, dtype=dtype, device=device)
    y = tm.take(x, index.to(device), 1, mode="fill")
    assert_same(torch.autograd.grad(y, x, grad.to(y), retain_graph=True)[0], expected)
    with deterministic():
        for layout in ("contiguous", "misaligned"):
            terms = LAYOUTS[layout](grad.to(y))
            assert_same(torch.autograd.grad(y, x, terms, retain_graph=True)[0], expected)


def test_deterministic_gradient_repeats_exactly(device):
    x, index = (
        leaf(5, dtype=torch.float32, device=device),
        torch.randint(5, (50_000,), device=device),
    )
    y = tm.take(x, index)
    grad = torch.randn_like(y)
    with deterministic():
        grads = [torch.autograd.grad(y, x, grad, retain_graph=True)[0] for _ in range(3)]
    assert_same(grads[0], grads[1])
    assert_same(grads[0], grads[2])


def test_saves_only_the_index(device):
    x, index = leaf(100, 100, device=device), torch.tensor([3, 4], device=device)
    assert saved_bytes(lambda: tm.take(x, index, 0), index) == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_csr_rows(device, mode, index_dtype):
    dense = random((9, 6), device=device).relu()
    dense[4] = 0
    csr = dense.to_sparse_csr()
    offsets, columns = csr.crow_indices().to(index_dtype), csr.col_indices().to(index_dtype)
    csr = torch.sparse_csr_tensor(offsets, columns, csr.values(), csr.shape)
    for rows in ([8, 4, -2, 8, 0 if mode == "raise" else 20], []):
        index = torch.tensor(rows, dtype=torch.int64)
        result = tm.take(csr, index, 0, mode=mode)
        assert (result.layout, result.col_indices().dtype) == (torch.sparse_csr, index_dtype)
        assert_same(result.to_dense(), tm.take(dense, index, 0, mode=mode))
    assert_same(tm.index_select(csr, 0, torch.tensor([2, 2])).to_dense(), dense[[2, 2]])
    with pytest.raises(IndexError, match="take: index 9"):
        tm.take(csr, torch.tensor([9]), 0)
    with pytest.raises(RuntimeError, match="needs dim=0"):
        tm.take(csr, torch.tensor([0]), 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, i: tm.take(x, i, mode="mirror"), ValueError, "one of raise, clip, wrap, fill"),
        (lambda x, i: tm.take(x, i.float()), RuntimeError, "integer dtype, but has Float"),
        (lambda x, i: tm.take(x, i.float(), mode="fill"), RuntimeError, "integer dtype"),
        (lambda x, i: tm.take(x, i.bool(), mode="clip"), RuntimeError, "but has Bool"),
        (lambda x, i: tm.take(x, [0]), TypeError, "index must be a tensor"),
        (lambda x, i: tm.take(x, i.to("meta")), RuntimeError, "index must be on"),
        (lambda x, i: tm.take(x, i, 2), IndexError, r"dim must lie in \[-2, 2\)"),
        (lambda x, i: tm.take(x.half(), i, mode="fill", fill_value=1e9), RuntimeError, "overflow"),
        (lambda x, i: tm.index_select(x, 0, i[None]), IndexError, "must be a vector"),
        (lambda x, i: tm.index_select(x[0, 0], 0, i), RuntimeError, "exactly one index"),
    ],
)
def test_bad_input(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, device=device), torch.tensor([0, 1], device=device))
