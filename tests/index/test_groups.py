import copy
import pickle

import pytest
import torch
from loops import ids_of
from support import LAYOUTS, assert_same, check_derivatives, leaf, operators_called, random

import torchmask as tm


def check_groups(groups, ids, size):
    ids = ids.long()
    keys = ids.where(ids >= 0, size)
    counts = keys.bincount(minlength=size + 1)[:size]
    assert groups.size == size
    assert_same(groups.ids, ids)
    assert_same(groups.order, keys.argsort(stable=True))
    assert_same(groups.counts, counts)
    assert_same(groups.offsets, torch.cat([counts.new_zeros(1), counts.cumsum(0)]))
    assert groups.order.device == ids.device


@pytest.mark.parametrize("kind", ["uniform", "zipf", "sorted", "one"])
@pytest.mark.parametrize(
    ("count", "size"),
    [(0, 3), (1, 1), (9, 4), (300, 255), (300, 256), (50, 70001), (200_003, 5000)],
)
def test_is_a_stable_sort(device, kind, count, size):
    ids = ids_of(kind, count, size, device)
    ids[3::7] = -1
    check_groups(tm.Groups(ids, size), ids, size)


def test_no_groups(device):
    ids = torch.full((3,), -1, device=device)
    check_groups(tm.Groups(ids, 0), ids, 0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.uint64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_of_any_dtype_and_layout(device, dtype, layout):
    ids = ids_of("uniform", 50, 9, device)
    check_groups(tm.Groups(LAYOUTS[layout](ids.to(dtype)), 9), ids, 9)


@pytest.mark.parametrize(
    ("offsets", "ids"),
    [
        ([0, 2, 2, 5], [0, 0, 2, 2, 2]),
        ([0, 0, 1, 1], [1, -1, -1]),
        ([0], [-1, -1]),
        ([0, 0], []),
        ([0, 40_000, 90_000], [0] * 40_000 + [1] * 50_000 + [-1]),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_from_offsets(device, offsets, ids, dtype):
    groups = tm.Groups.from_offsets(torch.tensor(offsets, dtype=dtype, device=device), len(ids))
    check_groups(groups, torch.tensor(ids, device=device), len(offsets) - 1)


def test_is_a_snapshot(device):
    ids, offsets = torch.tensor([1, 0, 1], device=device), torch.tensor([0, 1, 3], device=device)
    for groups, given in [(tm.Groups(ids, 2), ids), (tm.Groups.from_offsets(offsets, 3), offsets)]:
        before = groups.ids
        for tensor in (given, groups.ids, groups.order, groups.offsets, groups.counts):
            tensor.fill_(99)
        check_groups(groups, before, 2)


def test_pickles_and_copies(device):
    ids = torch.tensor([2, -1, 0, 2], device=device)
    for groups in (tm.Groups(ids, 4), tm.Groups.from_offsets(ids.new_tensor([0, 1, 3]), 4)):
        for other in (pickle.loads(pickle.dumps(groups)), copy.deepcopy(groups)):
            check_groups(other, groups.ids, groups.size)
    assert repr(tm.Groups(ids, 5)) == f"Groups(members=4, size=5, device='{ids.device}')"


def test_made_in_inference_mode_it_serves_training(device):
    with torch.inference_mode():
        ids = torch.tensor([0, 1, 1], device=device)
        made = [tm.Groups(ids, 2), tm.Groups.from_offsets(ids, 3)]
    for groups, expected in zip(made, [[1, 1, 1], [1, 0, 0]], strict=True):
        x = leaf(3, device=device)
        assert torch.autograd.grad(tm.aggregate(x, groups).sum(), x)[0].tolist() == expected


def test_crosses_into_and_out_of_a_compiled_graph(device):
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    make = torch.compile(lambda ids: tm.Groups(ids, 4), **options)
    use = torch.compile(lambda x, groups: tm.aggregate(x, groups, "amax"), **options)
    for count in (5, 9):
        ids, x = ids_of("uniform", count, 4, device), random((count, 2), device=device)
        check_groups(make(ids), ids, 4)
        assert_same(use(x, make(ids)), tm.aggregate(x, tm.Groups(ids, 4), "amax"))


@pytest.mark.parametrize("shape", [(5,), (5, 3), (2, 5, 300)])
def test_take_reads_zeros_for_no_group_and_reuses_the_sort(device, shape):
    x, dim = leaf(*shape, device=device), shape.index(5)
    ids = torch.tensor([4, -1, 0, 4, 2], device=device)
    groups = tm.Groups(ids, 5)
    result, expected = tm.take(x, groups, dim), tm.take(x, ids, dim, mode="fill")
    assert_same(result, expected)
    with operators_called() as calls:
        (grad,) = torch.autograd.grad(result, x, expected)
    assert calls[torch.ops.torchmask._scatter.default][2] is not None
    assert_same(grad, torch.autograd.grad(expected, x, expected)[0])


def test_take_by_groups_has_derivatives_and_a_fill_value(device):
    groups = tm.Groups(torch.tensor([2, -1, 0, 2], device=device), 3)
    check_derivatives(lambda x: tm.take(x, groups, 1), leaf(2, 3, device=device))
    x = torch.tensor([5, 6, 7], device=device)
    assert tm.take(x, groups, mode="fill", fill_value=9).tolist() == [7, 9, 5, 7]
    with pytest.raises(RuntimeError, match=r"each of the 2 rows.*size is 3"):
        tm.take(x[:2], groups, 0)


@pytest.mark.parametrize("bad", [-2, 3, 2**32, -(2**63)])
def test_a_bad_id(device, bad):
    with pytest.raises(IndexError, match=f"id {bad} is neither -1 nor one of 3 groups"):
        tm.Groups(torch.tensor([0, bad, -1], device=device), 3)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2], r"offsets\[0\] must be 0, but is 1"),
        ([0, 3, 2, 4], r"must not fall, but offsets\[2\] is 2, after 3"),
        ([0, -1], r"must not fall, but offsets\[1\]"),
        ([0, 2, 5], r"offsets\[2\] is 5, past the end of the 4 members"),
        ([0, 2**32 + 1], r"offsets\[1\] is 4294967297"),
        ([], "at least the first"),
        ([[0, 1]], "must be a vector"),
    ],
)
def test_bad_offsets(device, offsets, message):
    with pytest.raises(RuntimeError, match=message):
        tm.Groups.from_offsets(torch.tensor(offsets, dtype=torch.int64, device=device), 4)


def test_bad_arguments(device):
    ids = torch.zeros(2, dtype=torch.int64, device=device)
    for arguments, error, message in [
        ((ids.float(), 2), RuntimeError, "ids must have an integer dtype"),
        ((ids[None], 2), RuntimeError, "ids must be a vector"),
        ((ids, -1), RuntimeError, "size must not be negative"),
        ((ids, 2**62), RuntimeError, "size is too large"),
        (([0, 1], 2), TypeError, "ids must be a tensor"),
        ((ids, 2.5), TypeError, "size must be an int"),
    ]:
        with pytest.raises(error, match=message):
            tm.Groups(*arguments)
