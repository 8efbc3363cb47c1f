import copy
import pickle

import pytest
import torch
from support import BOUNDARY_SIZES, assert_same, bits, random_mask

import torchmask as tm


@pytest.mark.parametrize("n", [0, *BOUNDARY_SIZES])
def test_everything_it_knows(device, n):
    mask = random_mask((n,), 0.4, device)
    packed, indices = tm.PackedMask(mask), mask.nonzero().flatten()
    assert (packed.shape, packed.device) == (mask.shape, mask.device)
    assert_same(packed.count, mask.sum())
    assert packed.count.device == mask.device
    assert_same(packed.unpack(), mask)
    assert_same(packed.indices(), indices)
    assert_same(packed.indices(5), torch.cat([indices, indices.new_full((5,), -1)])[:5])
    running = torch.nn.functional.pad(mask.cumsum(0), (1, 0))
    assert_same(packed.count_before(torch.arange(n + 1, device=device)), running)


def test_count_before_takes_lists_and_any_integers(device):
    packed = tm.PackedMask(bits("FTTFTT", device))
    assert packed.count_before([0, 1, 4, 6]).tolist() == [0, 0, 2, 4]
    with torch.device("meta"):
        assert packed.count_before([4]).tolist() == [2]
    assert packed.count_before([]).shape == (0,)
    assert packed.count_before(torch.tensor([[3], [5]], dtype=torch.uint8)).tolist() == [[2], [3]]
    with pytest.raises(RuntimeError, match="integer dtype"):
        packed.count_before([0.5])


@pytest.mark.parametrize("position", [-1, 3])
def test_count_before_out_of_range(position):
    with pytest.raises(IndexError, match=rf"\[0, 2\], but one is {position}"):
        tm.PackedMask(bits("TF")).count_before([position])


def test_reshape_lets_only_counts_agree(device):
    x = torch.arange(1, 13, device=device).view(3, 4)
    rows = torch.tensor([[1.0, 0, 1, 0, 0, 0], [1, 1, 0, 0, 0, 1]], device=device)
    packed = tm.PackedMask(rows)
    assert tm.masked_select(x, packed.reshape(x.shape)).tolist() == [1, 3, 7, 8, 12]
    assert packed.reshape((-1, 2)).shape == (6, 2)
    assert packed.reshape(-1).indices().tolist() == [0, 2, 6, 7, 11]
    assert packed.shape == (2, 6)
    with pytest.raises(RuntimeError, match="invalid for input of size 12"):
        packed.reshape((5,))


def test_is_a_snapshot(device):
    mask = bits("TFT", device)
    packed = tm.PackedMask(mask)
    mask.fill_(False)
    packed.count.add_(1)
    assert packed.indices().tolist() == [0, 2]


def test_is_small(device):
    packed = tm.PackedMask(torch.ones(1 << 16, device=device))
    assert packed._buffer.untyped_storage().nbytes() < 0.15 * (1 << 16)


def test_copies_pickles_and_prints(device):
    packed = tm.PackedMask(torch.eye(3, device=device))
    for clone in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert_same(clone.unpack(), packed.unpack())
    packed.indices()
    assert repr(packed) == f"PackedMask(shape=(3, 3), count=3, device='{packed.device}')"
