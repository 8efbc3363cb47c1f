"""In-place functions refuse a target whose elements may share memory."""

import itertools

import pytest
import torch
from support import assert_same

import torchmask as tm

WRITES = {
    "fill": lambda x: tm.masked_fill_(x, x > 3, -1),
    "scatter": lambda x: tm.masked_scatter_(x, x > 3, -x, check=False),
    "dropout": lambda x: tm.dropout(x, inplace=True, seed=1),
}

MODES = {
    "eager": lambda write: write,
    "vmap": torch.vmap,
    "compiled": lambda write: torch.compile(write, backend="aot_eager", dynamic=True),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("mode", MODES)
def test_windows_are_written_only_if_they_are_apart(device, name, mode):
    torch.compiler.reset()
    write, x = MODES[mode](WRITES[name]), torch.arange(11.0, device=device)
    with pytest.raises(RuntimeError, match="share one memory location"):
        write(x.unfold(0, 3, 2))
    assert x.tolist() == list(range(11))

    expected = x.unfold(0, 2, 3).contiguous()
    write(expected)
    write(x.unfold(0, 2, 3))
    assert_same(x.unfold(0, 2, 3), expected)
    assert x[2::3].tolist() == [2, 5, 8]


def test_no_overlap_goes_unnoticed():
    memory, everywhere = torch.arange(64), torch.tensor(True)
    for shape in itertools.product([1, 2, 3], repeat=3):
        for strides in itertools.product(range(5), repeat=3):
            view = memory.as_strided(shape, strides)
            if view.unique().numel() < view.numel():
                with pytest.raises(RuntimeError, match="share one memory location"):
                    tm.masked_fill_(view, everywhere, 0)


@pytest.mark.parametrize(
    "write", [lambda x, m: x.masked_fill_(m, -1), lambda x, m: x.masked_scatter_(m, -x)]
)
def test_override_leaves_overlapping_windows_to_torch(write):
    x, expected = torch.arange(11.0), torch.arange(11.0)
    mask = torch.tensor([False, False, True]).expand(5, 3)
    with tm.override():
        write(x.unfold(0, 3, 2), mask)
    write(expected.unfold(0, 3, 2), mask)
    assert_same(x, expected)
