"""Weights by head, scores on edges, and their softmax."""

import io
import math

import pytest
import torch
from loops import REDUCTIONS
from support import LAYOUTS, REALS, assert_same, check_derivatives
from torch.nn import functional as F
from torch.testing import assert_close

import torchmask as tm
from bench.measure import peak_and_kept
from torchmask._ops.edges import additive_scores, aggregate_relu

NODES = 23
SHAPES = [(1, 1), (4, 32), (3, 5), (4, 8), (2, 24), (4, 100), (1, 600), (2, 20_001)]


def graph(device, edges=300):
    """Node 0 has a third of the edges, and the last three have none."""
    to, fro = torch.randint(NODES - 3, (2, edges))
    return to.masked_fill(torch.rand(edges) < 1 / 3, 0).to(device), fro.to(device)


def integers(shape, device, dtype=torch.float64):
    """Their sums are exact, so a result can differ from the reference only by its one rounding."""
    return torch.randint(-2, 3, shape).to(device, dtype).requires_grad_()


def reals(shape, device):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def summed(rows, to):
    return rows.new_zeros(NODES, *rows.shape[1:]).index_add(0, to, rows)


def assert_like(ours, reference, *inputs):
    """In values and gradients. The reference runs in float64."""
    wide = [each.detach().double().requires_grad_() for each in inputs]
    actual, expected = ours(*inputs), reference(*wide)
    grad = torch.randint(-1, 2, expected.shape).to(actual)
    assert_close(
        [actual, *torch.autograd.grad(actual, inputs, grad)],
        [
            t.to(actual.dtype)
            for t in (expected, *torch.autograd.grad(expected, wide, grad.double()))
        ],
    )


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("sorted_ends", ["neither", "left", "right", "both"])
def test_edge_dot(device, dtype, shape, sorted_ends):
    to, fro = graph(device, 300 if shape[1] < 1000 else 20)
    left = tm.Groups(to, NODES) if sorted_ends in ("left", "both") else to
    right = tm.Groups(fro, NODES) if sorted_ends in ("right", "both") else fro
    assert_like(
        lambda q, k: tm.edge_dot(q, k, left, right),
        lambda q, k: (q[to] * k[fro]).sum(-1),
        *(integers((NODES, *shape), device, dtype) for _ in range(2)),
    )


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("shape", SHAPES[:-1], ids=str)
@pytest.mark.parametrize("form", ["", "H", "H1", "1D", "HD", "1"])
def test_every_shape_of_weights(device, dtype, shape, form):
    to, fro = graph(device)
    row = [{"H": shape[0], "D": shape[1], "1": 1}[letter] for letter in form]
    assert_like(
        lambda v, w: tm.aggregate(v, tm.Groups(to, NODES), index=fro, weights=w),
        lambda v, w: summed(v[fro] * w.view(len(to), *row, *[1] * (2 - len(row))), to),
        integers((NODES, *shape), device, dtype),
        integers((len(to), *row), device, dtype),
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("has_index", [False, True])
def test_weights_by_head_under_each_reduction_with_ties(device, reduce, has_index):
    to, fro = graph(device)
    groups, index = tm.Groups(to, NODES), fro if has_index else None

    def head_by_head(v, w):
        heads = [
            tm.aggregate(v[:, h], groups, reduce, index=index, weights=w[:, h]) for h in (0, 1)
        ]
        return torch.stack(heads, 1)

    assert_like(
        lambda v, w: tm.aggregate(v, groups, reduce, index=index, weights=w),
        head_by_head,
        integers((NODES if has_index else len(to), 2, 8), device, torch.float32),
        integers((len(to), 2), device, torch.float32),
    )


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("shape", SHAPES[:-1], ids=str)
def test_the_forms_of_gatv2_and_gine(device, dtype, shape):
    to, fro = graph(device, 40 if dtype.itemsize == 2 else 300)
    groups = tm.Groups(to, NODES)
    left, right = (integers((NODES, *shape), device, dtype) for _ in range(2))
    assert_like(
        lambda q, k, a: additive_scores(q, k, groups, fro, a, 0.5),
        lambda q, k, a: (a * F.leaky_relu(q[to] + k[fro], 0.5)).sum(-1),
        *(left, right, integers(shape, device, dtype)),
    )
    assert_like(
        lambda x, e: aggregate_relu(x, e, groups, fro),
        lambda x, e: summed(F.relu(x[fro] + e), to),
        *(left, integers((len(to), *shape), device, dtype)),
    )


@pytest.mark.parametrize("width", [5, 12, 1030])
def test_gines_form_with_numbers_that_are_not_finite(device, width):
    to, fro = graph(device, 40)
    x, addends = reals((NODES, width), device), reals((40, width), device).detach()
    addends[::3, 1], addends[::4, -1] = -torch.inf, torch.nan
    inputs = (x, addends.requires_grad_())
    results = (
        aggregate_relu(*inputs, tm.Groups(to, NODES), fro),
        summed(F.relu(x[fro] + addends), to),
    )
    ours, expected = ([r, *torch.autograd.grad(r, inputs, x.detach())] for r in results)
    assert_close(ours, expected, equal_nan=True)


def softmax_by_loop(scores, ids):
    result = torch.zeros_like(scores)
    for group in ids[ids >= 0].unique():
        result[ids == group] = scores[ids == group].softmax(0)
    return result


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("row", [(), (4,), (3,), (2, 70)], ids=str)
def test_segment_softmax(device, dtype, row):
    ids = graph(device)[0]
    ids[::11] = -1
    # Each group lies so far from the next that one maximum for all would not do.
    scores = torch.randn(300, *row, device=device) + 200 * ids.view(-1, *[1] * len(row))
    assert_like(
        lambda s: tm.segment_softmax(s, tm.Groups(ids, NODES)),
        lambda s: softmax_by_loop(s, ids),
        scores.to(dtype).requires_grad_(),
    )


def test_scores_that_are_not_finite_stay_in_their_group(device):
    inf, nan = math.inf, math.nan
    scores = torch.tensor([-inf, -inf, 0, -inf, inf, 1, nan, 1, 5, 5, nan], device=device)
    ids = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 5, 5, -1], device=device)
    assert_close(
        tm.segment_softmax(scores, tm.Groups(ids, 6)), softmax_by_loop(scores, ids), equal_nan=True
    )


@pytest.mark.parametrize("shape", [(300,), (300, 2)])
def test_a_write_to_a_saved_softmax_is_noticed(device, shape):
    result = tm.segment_softmax(reals(shape, device), tm.Groups(graph(device)[0], NODES))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.mul_(2).sum().backward()


def test_more_half_scores_in_a_group_than_half_can_count(device):
    scores = torch.zeros(70_000, dtype=torch.float16, device=device)
    result = tm.segment_softmax(scores, tm.Groups(scores.long(), 1))
    assert_same(result, torch.full_like(scores, 1 / 70_000))


def attention(q, k, v, to, fro):
    weights = tm.segment_softmax(tm.edge_dot(q, k, to, fro), to)
    return tm.aggregate(v, to, index=fro, weights=weights)


@pytest.mark.parametrize("form", ["attention", "amax", "gatv2", "gine"])
def test_derivatives(device, form):
    to = tm.Groups(torch.tensor([2, 0, 2, -1, 2, 1], device=device), 4)
    fro = tm.Groups(torch.tensor([0, 1, 1, 2, -1, 0], device=device), 4)
    nodes, edges = (4, 2, 2), (6, 2, 2)
    function, *shapes = {
        "attention": (lambda q, k, v: attention(q, k, v, to, fro), nodes, nodes, nodes),
        "amax": (lambda v, w: tm.aggregate(v, to, "amax", index=fro, weights=w), nodes, (6, 2)),
        "gatv2": (lambda q, k, a: additive_scores(q, k, to, fro, a, 0.2), nodes, nodes, (2, 2)),
        "gine": (lambda x, e: aggregate_relu(x, e, to, fro), nodes, edges),
    }[form]
    check_derivatives(function, *(reals(shape, device) for shape in shapes))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_a_graph_on_the_cpu(device, layout):
    to, fro = graph("cpu")
    x, groups = integers((NODES, 4, 8), device, torch.float32).detach(), tm.Groups(to, NODES)
    odd = LAYOUTS[layout](x)
    clean = odd.contiguous().clone()
    expected = attention(clean, clean, clean, groups.to(device), fro.to(device))
    assert_close(attention(odd, odd, odd, groups, fro), expected)


@pytest.mark.parametrize(("edges", "shape"), [(0, (2, 4)), (5, (0, 4)), (5, (2, 0))])
def test_nothing_to_attend_to(device, edges, shape):
    to, fro = graph(device, edges)
    x = reals((NODES, *shape), device)
    result = attention(x, x, x, tm.Groups(to, NODES), fro)
    assert_close([result, *torch.autograd.grad(result.sum(), x)], [torch.zeros_like(x)] * 2)


def test_attention_is_deterministic_and_makes_no_tensor_of_edges_by_features(device):
    to, fro = graph(device, 50_000)
    x = torch.randn(NODES, 2, 128, device=device, requires_grad=True)

    def gradient():
        return torch.autograd.grad(attention(x, x, x, tm.Groups(to, NODES), fro).sum(), x)

    assert_same(*gradient(), *gradient())
    assert peak_and_kept(gradient, device)[0] < len(to) * x[0].nbytes / 5


@pytest.mark.parametrize("bad", [-1, NODES])
def test_a_bad_index_is_named(device, bad):
    (to, fro), x = graph(device), reals((NODES, 4), device)
    fro[7] = bad
    for ends in [(to, fro), (fro, to)]:
        with pytest.raises(IndexError, match=f"edge_dot: index {bad}"):
            tm.edge_dot(x, x, *ends)


def test_bad_shapes_are_named(device):
    (to, fro), x = graph(device), reals((NODES, 2, 4), device)
    groups = tm.Groups(to, NODES)
    for shape in [(), (299,), (300, 4), (300, 2, 3), (300, 2, 4, 1)]:
        with pytest.raises(RuntimeError, match="weights must have a row for each of the 300"):
            tm.aggregate(x, groups, index=fro, weights=x.new_ones(shape))
    with pytest.raises(RuntimeError, match="right_index must name a row for each of the 300"):
        tm.edge_dot(x, x, to, fro[1:])
    with pytest.raises(RuntimeError, match="a row of left"):
        tm.edge_dot(x, x[..., :3], to, fro)
    with pytest.raises(RuntimeError, match="scores must have a row for each of the 300"):
        tm.segment_softmax(x, groups)
    with pytest.raises(TypeError, match="groups must be a Groups"):
        tm.segment_softmax(x, to)


def graph_and_mask(device):
    offsets = torch.tensor([0, 2, 2, 5], device=device)
    made = [tm.Groups(graph(device)[0], NODES), tm.Groups.from_offsets(offsets, 6)]
    return [*made, tm.PackedMask(torch.rand(70, 91, device=device) < 0.3)]


def contents(held):
    if isinstance(held, tm.Groups):
        return [part.cpu() for part in (held.ids, held.order, held.offsets)]
    return [held.unpack().cpu(), held.indices().cpu(), held.count_before([0, 5000]).cpu()]


def test_groups_and_masks_move_both_ways_and_load_by_default(device):
    for source, target in [("cpu", device), (device, "cpu"), (device, device)]:
        for held in graph_and_mask(source):
            torch.save(held, file := io.BytesIO())
            loaded = torch.load(io.BytesIO(file.getvalue()), map_location=target)
            for moved in (held.to(target), loaded):
                assert moved.device.type == target
                assert_close(contents(moved), contents(held))


@pytest.mark.cuda
def test_a_data_loader_pins_groups_and_masks():
    made = graph_and_mask("cpu")
    loader = torch.utils.data.DataLoader(made, batch_size=None, pin_memory=True)
    for held, pinned in zip(made, loader, strict=True):
        assert all(t.is_pinned() for t in vars(pinned).values() if torch.is_tensor(t))
        assert_close(contents(pinned.to("cuda", non_blocking=True)), contents(held))


@pytest.mark.cuda
@pytest.mark.parametrize("heads", [1, 4])
def test_so_many_edges_that_their_lists_are_sorted_first(heads):
    to, fro = torch.randint(-1, 50_000, (2, 5_000_000))
    x, weights = torch.randn(50_000, heads, 4), torch.randn(len(to), 2)

    def results(device):
        ends = [tm.Groups(ids.to(device), len(x)) for ids in (to, fro)]
        y = x.to(device).requires_grad_()
        result = attention(y, y, y, *ends)
        strided = tm.aggregate(y, ends[0], index=ends[1], weights=weights.to(device)[:, 0])
        return [result.cpu(), strided.cpu(), torch.autograd.grad(result, y, y)[0].cpu()]

    assert_close(results("cuda"), results("cpu"), rtol=1e-3, atol=1e-3)
