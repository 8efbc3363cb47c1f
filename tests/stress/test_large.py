"""More elements than 32 bits can count."""

import pytest
import torch
from support import assert_same, reference_draws

import torchmask as tm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("large")]

N = 2**31 + 8


@pytest.fixture(autouse=True)
def release_gpu_memory():
    yield
    torch.cuda.empty_cache()


def needs_gpu(gib):
    enough = (
        torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > gib * 2**30
    )
    return pytest.mark.skipif(not enough, reason=f"needs a GPU with {gib} GiB")


def test_the_last_of_many(device):
    mask = torch.zeros(N, dtype=torch.bool, device=device)
    mask[-1] = True
    assert tm.nonzero(mask).tolist() == [[N - 1]]
    assert tm.nonzero(mask.view(-1, 8)).tolist() == [[N // 8 - 1, 7]]
    assert tm.take(mask, torch.tensor([N - 1, N - 2])).tolist() == [True, False]


def test_the_same_size_by_broadcasting(device):
    column = torch.zeros(N // 8, 1, dtype=torch.bool, device=device)
    column[-1] = True
    packed = tm.PackedMask(column.expand(-1, 8))
    assert packed.indices().tolist() == list(range(N - 8, N))
    assert tm.masked_select(torch.arange(8, device=device), column).tolist() == list(range(8))


def pattern(n):
    return torch.arange(251, dtype=torch.uint8, device="cuda").repeat(n // 251 + 1)[:n]


@pytest.mark.cuda
@needs_gpu(40)
def test_masks_with_ranks_past_31_bits():
    x = pattern(N + 2**24)
    mask = x != 250
    selected = tm.masked_select(x, mask)
    assert len(selected) == len(x) - len(x) // 251 > 2**31
    assert (selected[: len(selected) // 250 * 250].view(-1, 250) == x[:250]).all()
    assert tm.PackedMask(mask).count_before([len(x) - 1]).item() == len(selected) - int(mask[-1])
    assert torch.equal(tm.decompress(selected, mask, fill_value=250), x)
    assert torch.equal(tm.masked_scatter(torch.full_like(x, 250), mask, selected), x)
    assert torch.equal(tm.unmask([mask, ~mask], [selected, tm.compress(x, ~mask)]), x)
    assert torch.equal(tm.masked_fill(x, mask, 0), x * ~mask)
    assert tm.nonzero(mask)[-300:, 0].equal(mask[-400:].nonzero()[-300:, 0] + len(x) - 400)


@pytest.mark.cuda
@needs_gpu(40)
def test_rows_past_31_bits():
    x = pattern(2**31 + 2**21).view(-1, 2**10)
    order, keep = torch.randperm(len(x), device="cuda"), torch.arange(len(x), device="cuda") > 0
    assert torch.equal(tm.take(x, order, 0), x[order])
    assert torch.equal(tm.compress(x, keep), x[1:])
    assert torch.equal(tm.decompress(x[1:], keep, fill_value=x[0]), x)
    weight = x.bfloat16().requires_grad_()
    rows = tm.embedding(order, weight)
    assert torch.equal(torch.autograd.grad(rows, weight, rows)[0], weight)


@pytest.mark.cuda
@needs_gpu(40)
def test_narrow_rows_past_31_bits():
    table = pattern(251 * 63).view(251, 63)
    rows = tm.take(table, pattern(251 * (N // (251 * 63) + 1)).int(), 0)
    assert rows.numel() > N
    assert (rows.view(-1, 251, 63) == table).all()


@pytest.mark.cuda
@needs_gpu(40)
def test_gradient_of_more_rows_than_32_bits_count():
    weight = torch.ones(1, dtype=torch.bfloat16, device="cuda").expand(2**32 + 8, 1)
    ids = torch.tensor([2**32 + 5, 5, 2**31 + 5, 2**32 + 5], device="cuda").repeat(50)
    rows = tm.embedding(ids, weight.requires_grad_())
    grad = torch.autograd.grad(rows, weight, rows)[0].flatten()
    assert tm.nonzero(grad).flatten().tolist() == [5, 2**31 + 5, 2**32 + 5]
    assert grad[ids[:3]].tolist() == [100, 50, 50]


@pytest.mark.cuda
@needs_gpu(40)
def test_dropout_and_nonzero_past_32_bits():
    features = 2**12
    x = torch.ones(2**20 + 1, features, dtype=torch.bfloat16, device="cuda")
    keep = torch.from_numpy(reference_draws(9, 2**32, features) >= 2**31).cuda()
    assert_same(tm.dropout_mask(x.shape, 0.5, seed=9, device="cuda")[-1], keep)
    assert_same(tm.dropout_add(x, x, seed=9)[-1], keep * 2 + x[0])

    weight = torch.eye(8, features, dtype=x.dtype, device="cuda", requires_grad=True)
    y = tm.dropout_linear(x.requires_grad_(), weight, seed=9)
    x_grad, weight_grad = torch.autograd.grad(y[-1].sum(), (x, weight))
    for result in (y[-1], x_grad[-1, :8], weight_grad[0, :8]):
        assert_same(result, keep[:8] * 2 * x[0, :8])
    del x_grad

    y = tm.lora_add(x.detach(), x, weight, weight.T, p=0.5, seed=9)
    assert_same(y[-1, :8], (keep[:8] * 2 + 1) * x[0, :8])
    assert_same(torch.autograd.grad(y, x, x.detach())[0][-1, :8], keep[:8] * 2 * x[0, :8])
    del y

    x = tm.dropout(x.detach(), inplace=True, seed=9)
    x[:-1] = 0
    assert_same(tm.nonzero(x.flatten()), keep.nonzero() + 2**32)


@pytest.mark.cuda
@needs_gpu(40)
def test_members_times_width_past_31_bits():
    x = (pattern(2**31 + 2**21) % 3).view(-1, 2**10).bfloat16()
    ids = torch.randperm(len(x), device="cuda")
    back = ids.argsort()
    assert torch.equal(tm.index_copy(x, 0, ids, x), x[back])
    assert torch.equal(tm.index_add_(x.clone(), 0, ids, x), x + x[back])
    assert torch.equal(tm.gather(x[None], 1, ids[None, :, None].expand(1, -1, 2**10))[0], x[ids])
    assert torch.equal(tm.masked_put(x, ids >= 0, x, accumulate=True), x * 2)
    assert torch.equal(tm.masked_put(x, x > 0, 1, accumulate=True), x + (x > 0))

    weights = torch.full((len(x),), 2.0, device="cuda", requires_grad=True)
    y = tm.aggregate(x.requires_grad_(), tm.Groups(ids, len(x)), "amax", weights=weights)
    by_values, by_weights = torch.autograd.grad(y, (x, weights), y)
    assert torch.equal(by_values, x * 4)
    assert torch.equal(by_weights[-9:], x[-9:].float().square().sum(1) * 2)


@pytest.mark.cuda
@needs_gpu(40)
def test_more_members_than_31_bits_count():
    ones = torch.ones(1, dtype=torch.int64, device="cuda")
    groups = tm.Groups.from_offsets(ones.new_tensor([0, 5, N - 1]), N)
    assert tm.aggregate(ones.expand(N), groups).tolist() == [5, N - 6]
    del groups
    ids = pattern(N).int()
    assert torch.equal(tm.gather(ids[:251].byte(), 0, ids), pattern(N))
