import contextlib

import pytest
import torch
import torch.nn.functional as F
from programs import inputs, value_and_gradient
from support import assert_same, operators_called
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchmask as tm

LARGE = 1 << 18

ROUTED = {
    "select": lambda x, m, i: torch.masked_select(x, mask=m),
    "select method": lambda x, m, i: x.masked_select(m),
    "scatter": lambda x, m, i: torch.masked_scatter(x, m, source=x * 2),
    "scatter in place": lambda x, m, i: (x * 1).masked_scatter_(m, x * 2),
    "fill": lambda x, m, i: x.masked_fill(m, value=2),
    "fill in place": lambda x, m, i: (x * 1).masked_fill_(m, x[0, 0]),
    "nonzero": lambda x, m, i: x[m.nonzero(as_tuple=True)],
    "index": lambda x, m, i: x[m[:, 0]],
    "take": lambda x, m, i: x.take(i.repeat(LARGE))[:9],
    "index_select": lambda x, m, i: torch.index_select(x, dim=0, index=i.repeat(LARGE // 8))[:9],
    "embedding": lambda x, m, i: F.embedding(i.repeat(LARGE // 8), x, padding_idx=1)[:9],
}

LEFT_TO_TORCH = {
    "small take": lambda x, m, i: x.take(i),
    "small embedding": lambda x, m, i: F.embedding(i, x),
    "integer index": lambda x, m, i: x[i],
    "tuple index": lambda x, m, i: x[:, m[0]],
    "sparse": lambda x, m, i: x * x.detach().to_sparse().index_select(0, i[:1]).to_dense(),
    "out": lambda x, m, i: x * torch.masked_select(x.detach(), m, out=x.new_empty(0))[0],
}


@pytest.mark.parametrize("name", ROUTED | LEFT_TO_TORCH)
def test_same_results(device, name):
    function, args = (ROUTED | LEFT_TO_TORCH)[name], inputs(device)
    with operators_called() as called, tm.override():
        result = value_and_gradient(function, *args)
    assert bool(called) == (name in ROUTED)
    assert_close(result, value_and_gradient(function, *args))


@pytest.mark.parametrize(
    "name",
    ["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"],
)
def test_dropouts(device, name):
    x = torch.randn((9, 8, 7) if name == "dropout1d" else (9, 8, 7, 2), device=device)
    torch.manual_seed(1)
    with tm.override():
        result = getattr(F, name)(x, 0.3, training=True)
    torch.manual_seed(1)
    assert_same(result, getattr(tm, name)(x, 0.3, True))


def test_ends_with_its_block():
    with pytest.raises(IndexError), tm.override(), tm.override():
        torch.ones(2)[torch.ones(3, dtype=torch.bool)]
    with operators_called() as called:
        F.dropout(torch.ones(2))
    assert not called


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_backward_is_right_wherever_it_runs(device, reentrant, backward_inside, nested):
    def block(x):
        with tm.override() if nested else contextlib.nullcontext():
            return F.dropout(x).square()

    x = torch.ones(512, device=device, requires_grad=True)
    with tm.override():
        y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        if backward_inside:
            y.sum().backward()
    if not backward_inside:
        y.sum().backward()
    assert_same(x.grad, 2 * y)


def test_a_compiled_function_keeps_its_whole_graph(device):
    x, mask, _ = inputs(device)
    with tm.override():
        result = torch.compile(
            lambda x: x.masked_fill(mask, 1), fullgraph=True, backend="aot_eager"
        )(x)
    assert_same(result, x.masked_fill(mask, 1))


def test_selected_rows_keep_their_memory_format(device):
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    rows = torch.tensor([True, True], device=device)
    with tm.override():
        selected = x[rows]
    assert selected.stride() == x[rows].stride()


def test_more_dims_than_the_kernels_take_stay_with_torch(device):
    x = torch.randn([2] * 17, device=device).permute(*reversed(range(17)))
    with tm.override():
        selected = x.masked_select(x > 0)
    assert_same(selected, x.masked_select(x > 0))


def test_a_traced_function_stays_with_torch(device):
    x, mask, _ = inputs(device)
    with tm.override():
        graph = make_fx(lambda x: x[mask])(x)
    assert "torchmask" not in graph.code
    assert_same(graph(x), x[mask])
