"""The random stream. A seed keeps its mask in every release: never change these numbers."""

import math

import pytest
import torch
from support import assert_same, bits, reference_draws, reference_mask

import torchmask as tm

VECTORS = [
    (0, 0, [0xE8D515E1, 0x66278445, 0xC58D6EAA, 0xE169F08D]),
    (42, 0, [0xF0533769, 0x9CEA0293, 0x493BE913, 0x77F52051]),
    (-1, 2**35 + 8, [0xC081A041, 0x8B1C2AF5, 0xA8520FCB, 0xBB70047C]),
]


@pytest.mark.parametrize(("seed", "first", "draws"), VECTORS)
def test_known_draws_to_the_last_bit(device, seed, first, draws):
    assert reference_draws(seed, first, 4).tolist() == draws
    tm.load_ops()
    ones, seed = torch.ones(4, device=device), torch.tensor(seed)
    for i, draw in enumerate(draws):
        for threshold, kept in [(draw, True), (draw + 1, False)]:
            # As a shard that starts at `first`, since no tensor reaches so far.
            shard = torch.ops.torchmask.dropout(
                ones, threshold / 2**32, (), False, seed, None, [2**36], [first]
            )
            assert bool(shard[i] != 0) == kept


def test_thresholds_beside_each_draw(device):
    """One half's carry must not change its neighbour's decision."""
    draws = reference_draws(3, 0, 64)
    for draw in draws:
        for step in (-2, -1, 0, 1, 2):
            threshold = int(draw) + step * 2**16
            mask = tm.dropout_mask((64,), threshold / 2**32, seed=3, device=device)
            assert mask.tolist() == (draws >= threshold).tolist()


def test_known_masks(device):
    assert_same(tm.dropout_mask((16,), 0.5, seed=42, device=device), bits("1100001001000100"))
    assert tm.dropout_mask((10**6,), 0.1, seed=42, device=device).sum() == 899_858
    assert (~tm.dropout_mask((10**7,), 1e-6, seed=7, device=device)).sum() == 9


@pytest.mark.parametrize("p", [0, 2**-32, 2**-16, 0.1, 0.5, 1 - 2**-17, 1])
def test_mask_follows_the_definition(device, p):
    mask = tm.dropout_mask((3, 100_003), p, seed=-(2**63), device=device)
    assert mask.device.type == device
    assert_same(mask, reference_mask((3, 100_003), p, -(2**63)))


@pytest.mark.parametrize("shared", [(0,), (1,), (2, 3), (1, 2, 3), (-1,), (0, 1, 2, 3, 4), (1, 1)])
def test_shared_dims(device, shared):
    shape = (3, 4, 5, 6, 7)
    mask = tm.dropout_mask(shape, 0.4, seed=5, shared_dims=shared, device=device)
    assert_same(mask, reference_mask(shape, 0.4, 5, shared))


def test_every_spelling_of_a_seed(device):
    import numpy as np

    x = torch.ones(100, device=device)
    expected = tm.dropout(x, seed=-3)
    for seed in [
        2**64 - 3,
        -(2**65) - 3,
        np.int64(-3),
        torch.tensor([[-3]]),
        x.new_tensor(-3).long(),
    ]:
        assert_same(tm.dropout(x, seed=seed), expected)


N = 1 << 20


def assert_independent(a, b):
    """Masks at p = 0.5 agree half of the time, to within five standard deviations."""
    assert abs((a == b).sum().item() - a.numel() / 2) < 2.5 * math.sqrt(a.numel())


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_keep_rate_in_every_lane(device, p):
    kept = (tm.dropout(torch.ones(N, 8, device=device), p) != 0).sum(0)
    assert (kept - N * (1 - p)).abs().max() < 5 * math.sqrt(N * p * (1 - p))


@pytest.mark.parametrize("lag", [1, 2, 4, 7, 8, 9, 64, 1024, 65536])
def test_positions_are_independent(device, lag):
    mask = tm.dropout_mask((N,), 0.5, seed=1, device=device)
    assert_independent(mask[lag:], mask[:-lag])


def test_calls_are_independent(device):
    masks = [tm.dropout(torch.ones(N, device=device)) != 0 for _ in range(4)]
    for k in range(1, 4):
        assert_independent(masks[0], masks[k])
        assert_independent(masks[k - 1][8:], masks[k][:-8])


@pytest.mark.parametrize("step", [1, 2, 2**31, 2**32, 2**63])
def test_neighbouring_seeds_are_independent(device, step):
    assert_independent(*(tm.dropout_mask((N,), 0.5, seed=s, device=device) for s in (0, step)))


def test_channels_are_independent(device):
    mask = tm.dropout2d(torch.ones(512, 512, 2, 2, device=device))[:, :, 0, 0] != 0
    assert_independent(mask[1:], mask[:-1])
    assert_independent(mask[:, 1:], mask[:, :-1])
