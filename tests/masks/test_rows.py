"""compress, decompress and unmask."""

import pytest
import torch
from support import (
    LAYOUTS,
    ONE_OF_EACH_SIZE,
    assert_same,
    bits,
    check_derivatives,
    leaf,
    random,
    random_mask,
)

import torchmask as tm

# The input's shape, the first dim that the mask covers, and how many it covers.
PLACEMENTS = [
    ((2100,), 0, 1),
    ((33, 70), 0, 2),
    ((70, 33), 0, 1),
    ((70, 64), 0, 1),
    ((21, 1027), 0, 1),
    ((1500, 2), 0, 1),
    ((3, 1501), 1, 1),
    ((300, 9), 1, 1),
    ((3, 5, 7, 6), 1, 2),
    ((2, 5, 3, 128), 1, 2),
    ((3, 4), 1, 0),
    ((4, 0, 3), 1, 1),
    ((4, 5, 0), 1, 1),
]


def at(dim, index):
    return (slice(None),) * dim + (index,)


@pytest.mark.parametrize(("shape", "dim", "dims"), PLACEMENTS)
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_compress_and_back(device, shape, dim, dims, dtype, layout):
    x = LAYOUTS[layout](random(shape, dtype, device))
    mask = random_mask(shape[dim : dim + dims], 0.6, device)
    expected = x[at(dim, mask)]
    assert_same(tm.compress(x, mask, dim), expected)
    assert_same(tm.compress(x, tm.PackedMask(mask), dim - len(shape)), expected)

    restored = torch.full_like(x, 5)
    restored[at(dim, mask)] = expected
    assert_same(tm.decompress(LAYOUTS[layout](expected), mask, dim, fill_value=5), restored)


@pytest.mark.parametrize(("shape", "dim", "dims"), PLACEMENTS)
@pytest.mark.parametrize("surplus", [-1000, -3, 0, 3, 3000])
def test_sizes_that_differ_from_the_count(device, shape, dim, dims, surplus):
    x, mask = random(shape, device=device), random_mask(shape[dim : dim + dims], 0.6, device)
    selected = x[at(dim, mask)]
    size = max(0, selected.shape[dim] + surplus)
    padding = x.new_full((*shape[:dim], size, *shape[dim + dims :]), 7)
    values = tm.compress(x, mask, dim, size=size, fill_value=7)
    assert_same(values, torch.cat([selected, padding], dim).narrow(dim, 0, size))

    served = mask & (mask.flatten().cumsum(0).view(mask.shape) <= size)
    served = served.view(*mask.shape, *[1] * (len(shape) - dim - dims))
    assert_same(tm.decompress(values, mask, dim, fill_value=-1), torch.where(served, x, -1))


@pytest.mark.parametrize("size", [None, 2, 5])
@pytest.mark.parametrize("dim", [0, 1])
def test_compress_derivatives(device, size, dim):
    mask, x, fill = bits("TFTT", device), leaf(4, 4, device=device), leaf(device=device)
    check_derivatives(lambda x, v: tm.compress(x, mask, dim, size=size, fill_value=v), x, fill)


@pytest.mark.parametrize("shape", [(2,), (3,), (5,), (2, 3), (5, 3)])
def test_decompress_derivatives(device, shape):
    mask, values, fill = bits("TFTT", device), leaf(*shape, device=device), leaf(device=device)
    check_derivatives(lambda x, v: tm.decompress(x, mask, fill_value=v), values, fill)


def unmask_lists(masks, values, device, **options):
    tensors = [torch.tensor(v, dtype=torch.int64, device=device) for v in values]
    return tm.unmask([bits(m, device) for m in masks], tensors, **options).tolist()


def test_unmask_examples(device):
    masks = ["TFTFF", "FTFFF", "FFFTT"]
    assert unmask_lists(masks, [[1, 3], [2], [4, 5]], device) == [1, 2, 3, 4, 5]
    assert unmask_lists(["TF", "TT"], [[1], [2]], device) == [1, 2]
    assert unmask_lists(["TF", "FF"], [[1], []], device, default=0) == [1, 0]
    with pytest.raises(RuntimeError, match="no mask covers position 1;"):
        unmask_lists(["TF", "FF"], [[1], []], device)
    with pytest.raises(RuntimeError, match=r"masks\[1\] wins 1 positions, but values\[1\] has 2"):
        unmask_lists(["TF", "TT"], [[1], [2, 3]], device)


def test_uncovered_position_is_named_by_its_coordinates(device):
    mask = torch.ones(50, 70, dtype=torch.bool, device=device)
    mask[31, 7] = mask[40, 0] = False
    with pytest.raises(RuntimeError, match=r"position \[31, 7\]"):
        tm.unmask([mask], [torch.ones(3498, device=device)])


def split(x, masks, dim):
    """The values that unmask needs to give `x` back, and the positions that no mask covers."""
    free, values = torch.ones_like(masks[0]), []
    for mask in masks:
        values.append(x[at(dim, mask & free)])
        free = free & ~mask
    return values, free


@pytest.mark.parametrize(("shape", "dim", "dims"), PLACEMENTS)
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("count", [2, 8, 11])
def test_unmask(device, shape, dim, dims, dtype, count):
    x = random(shape, dtype, device)
    masks = [random_mask(shape[dim : dim + dims], 1.5 / count, device) for _ in range(count)]
    values, free = split(x, masks, dim)
    forms = [
        torch.clone,
        tm.PackedMask,
        torch.Tensor.cpu,
        LAYOUTS["every_other"],
        torch.Tensor.byte,
    ]
    given = [forms[k % len(forms)](mask) for k, mask in enumerate(masks)]
    values = [list(LAYOUTS.values())[k % len(LAYOUTS)](v) for k, v in enumerate(values)]

    rest = x[at(dim, free)]
    assert_same(tm.unmask([*given, torch.ones_like(free)], [*values, rest], dim), x)
    assert_same(tm.unmask(given, values, dim, default=x), x)
    x[at(dim, free)] = 9
    assert_same(tm.unmask(given, values, dim, default=9, check=False), x)


@pytest.mark.parametrize("shape", [(3000,), (3000, 3)])
def test_a_thousand_masks(device, shape):
    x, owner = random(shape, device=device), torch.randint(1000, shape[:1], device=device)
    masks = [owner == k for k in range(1000)]
    assert_same(tm.unmask(masks, [x[mask] for mask in masks]), x)


@pytest.mark.parametrize(
    ("row", "default_shape"), [((), ()), ((), (5,)), ((2,), (2,)), ((2,), (5, 1))]
)
def test_unmask_derivatives(device, row, default_shape):
    masks = [bits("TFTFF", device), bits("TTFFT", device)]
    inputs = (leaf(*shape, device=device) for shape in [(2, *row), (2, *row), default_shape])
    check_derivatives(lambda a, b, default: tm.unmask(masks, [a, b], default=default), *inputs)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x, m: tm.compress(x, m, 1),
            IndexError,
            r"\[2\] does not match .* \[2, 3\] from dim 1",
        ),
        (lambda x, m: tm.compress(x, m, 2), IndexError, "does not match"),
        (lambda x, m: tm.compress(x, m[:1]), IndexError, "does not match"),
        (lambda x, m: tm.decompress(x, m, 2), IndexError, "no dim 2"),
        (lambda x, m: tm.decompress(x[0, 0], m), IndexError, "no dim 0"),
        (lambda x, m: tm.unmask([], []), RuntimeError, "at least one pair"),
        (lambda x, m: tm.unmask([m, m], [x]), RuntimeError, "2 masks and 1 value"),
        (lambda x, m: tm.unmask([m, m[:1]], [x, x]), RuntimeError, "one shape"),
        (lambda x, m: tm.unmask([m, m], [x, x.double()]), RuntimeError, "one dtype"),
        (lambda x, m: tm.unmask([m, m], [x, x[:, :2]]), RuntimeError, "only along dim 0"),
        (lambda x, m: tm.unmask([m, m], [x, x.to("meta")]), RuntimeError, "must be on"),
        (lambda x, m: tm.unmask([m], [[1, 2]]), TypeError, r"values\[0\] must be a tensor"),
        (lambda x, m: tm.unmask([m.int()], [x]), RuntimeError, "PackedMask"),
        (
            lambda x, m: tm.unmask([m], [x], default=x.expand(2, 2, 3)),
            RuntimeError,
            "must broadcast",
        ),
    ],
)
def test_bad_input(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, device=device), bits("TT", device))


@pytest.mark.parametrize("size", [0, 3, 7, 30, 31, 100])
def test_a_selection_of_rows_is_a_tensor_of_its_own(device, size):
    x = torch.randn(4, 6, 5, dtype=torch.float64, device=device, requires_grad=True)
    mask = torch.tensor([False, True, False, True], device=device).view(4, 1, 1)
    whole, cut = tm.masked_select(x, mask), tm.masked_select(x, mask, size=size)
    expected = torch.nn.functional.pad(x.masked_select(mask), (0, 40))[:size]
    assert_same(*(torch.autograd.grad(y.square().sum(), x)[0] + 0 for y in (cut, expected)))
    assert_same(whole.detach_(), x.masked_select(mask))
    assert_same(cut.detach_(), expected)
    assert cut.untyped_storage().nbytes() <= 8 * (size if size <= 5 else 2 * size)
