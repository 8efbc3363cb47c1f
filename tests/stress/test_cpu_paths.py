"""Every instruction set and every thread count gives the same bits."""

import itertools

import pytest
import torch
from support import (
    BOUNDARY_SIZES,
    ONE_OF_EACH_SIZE,
    REALS,
    assert_same,
    random,
    random_mask,
    run_python,
)

import torchmask as tm


def mask_ops(x, mask):
    selected = tm.masked_select(x, mask)
    return [
        selected,
        tm.masked_scatter(x, mask, selected.flip(0)),
        tm.masked_fill(x, mask, 1),
        tm.nonzero(x * mask),
        tm.unmask([~mask, mask], [x[~mask], selected]),
    ]


def dropout_ops(x):
    return [
        tm.dropout(x, 0.3, seed=1),
        tm.dropout_add(x, x, bias=x, seed=1),
        tm.alpha_dropout(x, 0.3, True, seed=1),
    ]


def assert_all_paths_agree(simd, compute):
    torch.ops.torchmask._use_simd("portable")
    expected = compute()
    for name in simd:
        torch.ops.torchmask._use_simd(name)
        for result, portable in zip(compute(), expected, strict=True):
            assert_same(result, portable)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("density", [0.03, 0.1, 0.5, 1])
def test_masks_at_every_misalignment(simd, dtype, density):
    for offset in range(64):
        n = BOUNDARY_SIZES[offset % len(BOUNDARY_SIZES)]
        x, mask = (
            random((offset + n,), dtype)[offset:],
            random_mask((offset + n,), density)[offset:],
        )
        assert_all_paths_agree(simd, lambda x=x, mask=mask: mask_ops(x, mask))
    assert_same(mask_ops(x, mask)[0], x[mask])


@pytest.mark.parametrize("dtype", REALS)
def test_dropout(simd, dtype):
    for offset, n in enumerate([*BOUNDARY_SIZES, 1 << 20]):
        x = random((offset + n,), dtype)[offset:]
        assert_all_paths_agree(simd, lambda x=x: dropout_ops(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value(simd, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_all_paths_agree(
        simd, lambda: [y.nan_to_num(1, torch.inf, -torch.inf) for y in dropout_ops(x)]
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 13, 95])
def test_every_16_bit_value_is_reduced_as_itself(simd, dtype, width):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = values.repeat(width).view(-1, width)
    ids, zeros = torch.arange(len(x)), torch.zeros_like(x)
    for name in simd:
        torch.ops.torchmask._use_simd(name)
        for sums in tm.aggregate(x, tm.Groups(ids, len(x))), tm.index_add(zeros, 0, ids, x):
            torch.testing.assert_close(sums, x, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channels", [2, 3, 63, 64, 100, 1023, 1025])
@pytest.mark.parametrize("pixels", [2, 17, 700])
def test_a_shared_decision_repeats_in_any_memory_order(channels, pixels):
    keep = tm.dropout(torch.ones(5, channels), 0.5, seed=3)
    for order in (0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0):
        x = torch.empty_permuted((5, channels, pixels), order).fill_(1)
        assert_same(tm.dropout(x, 0.5, shared_dims=(2,), seed=3), keep[..., None].expand_as(x))


@pytest.mark.parametrize("count, inner", [(1, 1), (64, 1), (65, 1), (21, 3), (22, 3), (16, 8)])
def test_outer_rows_that_share_a_short_index(count, inner):
    x, index = random((9001, 7, inner), torch.float32), torch.randint(-7, 7, (count,))
    expected = x[:, index]
    assert_same(tm.take(x, index, 1), expected)
    index %= 7
    index[-1], expected[:, -1] = 7, 0
    assert_same(tm.take(x, index, 1, mode="fill"), expected)
    with pytest.raises(IndexError, match="7"):
        tm.take(x, index, 1)


@pytest.mark.parametrize("length, inner", [(2, 1), (17, 1), (64, 1), (5, 3)])
@pytest.mark.parametrize("trues", [0, 1, 2])
def test_a_short_mask_leaves_gaps_in_every_outer_row(length, inner, trues):
    x = random((9001, inner, length), torch.float32).transpose(1, 2).requires_grad_()
    mask = torch.randperm(length) < trues
    values = random((9001, trues, inner), torch.float32)
    (ours,) = torch.autograd.grad(tm.compress(x, mask, 1), x, values)
    assert_same(ours, torch.autograd.grad(x[:, mask], x, values)[0])

    expected = x.detach().clone()
    expected[:, mask] = values
    assert_same(tm.masked_put(x.detach(), mask, values, 1), expected)
    assert_same(tm.masked_put_(x.detach().contiguous(), mask, values, 1), expected)


def test_rows_of_every_short_length():
    for length in range(2, 140):
        table, index = random((50, length), torch.uint8), torch.randint(-50, 50, (200,))
        assert_same(tm.take(table, index, 0), table[index])


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_copies_by_index_with_short_inner_dims(order):
    x = torch.empty_permuted((9, 1031, 2, 5), order).normal_()
    index = torch.tensor([4, 0, 2])
    rows = tm.index_select(x, 3, index)
    assert_same(rows, x.index_select(3, index))
    expected = x.index_copy(3, index, -rows)
    assert_same(tm.index_copy_(x, 3, index, -rows), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_thread_count_changes_nothing(dtype):
    x, mask = random((700_001,), dtype), random_mask((700_001,))
    table, index = random((3000, 70), dtype).requires_grad_(), torch.randint(3000, (20_000,))

    def compute():
        rows = tm.take(table, index, 0)
        return [*mask_ops(x, mask), *dropout_ops(x), rows, *torch.autograd.grad(rows, table, rows)]

    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = compute()
        for count in (2, 3, 7):
            torch.set_num_threads(count)
            for result, serial in zip(compute(), expected, strict=True):
                assert_same(result, serial)
    finally:
        torch.set_num_threads(threads)


def test_the_kernels_run_on_torchs_threads_and_no_others():
    """A compiler with an OpenMP of its own could start a second pool, which ignores the setting."""
    code = """
import os, torch, torchmask
torch.set_num_threads(1)
x = torch.ones(2**22)
before = len(os.listdir("/proc/self/task"))
torchmask.dropout(x)
alone = len(os.listdir("/proc/self/task"))
torch.set_num_threads(5)
x.add_(1)
pooled = len(os.listdir("/proc/self/task"))
torchmask.dropout(x)
print(alone - before, len(os.listdir("/proc/self/task")) - pooled)
"""
    process = run_python(code, OMP_NUM_THREADS=3)
    assert process.stdout == "0 0\n", process.stderr
