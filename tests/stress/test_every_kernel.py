"""Small inputs that between them reach every CUDA kernel. `make sanitize-gpu` runs these."""

import re

import pytest
import torch
from programs import value_and_gradient
from support import LAYOUTS, ONE_OF_EACH_SIZE, ROOT, assert_same, random, random_mask
from torch.testing import assert_close

import torchmask as tm
from torchmask._ops.edges import additive_scores, aggregate_relu

pytestmark = pytest.mark.cuda


def masks(device):
    for dtype in ONE_OF_EACH_SIZE:
        for shape, density, layout in [
            ((3, 11111), 0.5, "contiguous"),
            ((3, 11111), 0.01, "misaligned"),
            ((1, 4096), 1, "misaligned"),
            ((37, 41), 0.5, "permuted"),
        ]:
            x = LAYOUTS[layout](random(shape, dtype, device))
            mask = LAYOUTS[layout](random_mask(shape, density, device))
            packed, selected = tm.PackedMask(mask), tm.masked_select(x, mask)
            yield from (selected, tm.nonzero(x), tm.nonzero_static(mask.flatten(), size=2000))
            yield from (tm.masked_fill(x, mask, 1), tm.masked_fill(x, tm.PackedMask(mask[0]), 1))
            yield tm.masked_scatter(x, mask, selected, check=False)
            yield from (
                tm.masked_scatter_(x.clone(), packed, x),
                tm.masked_fill_(x.clone(), mask, 1),
            )
            yield tm.unmask([packed, ~mask], [selected, tm.compress(x, ~mask)])
            yield tm.decompress(tm.compress(x, mask[:, 0], size=5), mask[:, 0])
            yield tm.decompress(tm.compress(x, mask[0], 1), mask[0], 1)
            yield packed.count_before([0, 100, x.numel()])
    burst = torch.arange(70001, device=device) // 3000 == 1  # Sparse, but more than a warp lists.
    yield from (tm.nonzero(burst), tm.masked_select(random(burst.shape, device=device), burst))


def gathers(device):
    for dtype in ONE_OF_EACH_SIZE:
        for shape, dim in [
            ((50, 3), 0),
            ((50, 131), 0),
            ((50, 1031), 0),
            ((9, 50, 16), 1),
            ((5003, 51), 1),
        ]:
            x, index = random(shape, dtype, device), torch.randint(-60, 60, (259,)).to(device)
            yield tm.take(x, index, dim, mode="fill")
            yield tm.take(LAYOUTS["permuted"](x), index.float(), dim, mode="wrap")


def sums(device):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        for count, width in [(5, 8), (3001, 37), (70001, 8), (300, 1024)]:
            ids = (50 ** torch.rand(count)).long().to(device)
            weight = random((50, width), dtype, device).requires_grad_()
            grad = torch.randint(-2, 3, (count, width)).to(device, dtype)  # Sums are exact.
            for rows in (tm.embedding(ids, weight), tm.take(weight, ids, 0)):
                yield torch.autograd.grad(rows, weight, grad)[0]


REDUCTIONS = [(5, 50, 8), (9001, 7, 1), (4001, 9, 12), (3001, 50, 37), (300, 50, 1024)]


def small_integers(count, size, width, dtype, device):
    """Their sums are exact in any order, so one lost term shows."""
    ids = (size ** torch.rand(count)).long().to(device) - 1
    x, rows = (torch.randint(-2, 3, (n, width)).to(device, dtype) for n in (size, count))
    return x, rows, ids


def reductions(device):
    for dtype in (torch.bfloat16, torch.float32, torch.float64, torch.int32):
        for count, size, width in REDUCTIONS:
            x, rows, ids = small_integers(count, size, width, dtype, device)
            yield from (tm.index_add(x, 0, ids, rows), tm.index_copy(x, 0, ids, rows))
            yield tm.scatter_reduce(x, 0, ids[:, None].expand_as(rows), rows, "amin")
            yield tm.aggregate(
                rows, tm.Groups.from_offsets(ids.new_tensor([0, 3, 3, count - 1]), count)
            )
            yield tm.masked_put(rows, rows > 0, rows[rows > 0], accumulate=True)
            yield tm.masked_put(rows, ids > 2, x[0], accumulate=True)
            yield tm.gather(rows, 1, torch.randint(width, (count, 2)).to(device))
            yield tm.index_add_(x.clone(), 0, ids, rows)
            yield tm.index_add_(LAYOUTS["permuted"](x), 0, ids[:3], rows[:3])
            yield tm.scatter_reduce_(x.clone(), 0, ids[:, None].expand_as(rows), rows, "amax")
            yield tm.masked_put_(rows.clone(), rows > 0, 1, accumulate=True)
            if dtype.is_floating_point:
                yield from weighted(x, rows, ids, "sum")


def shared_gradients(device):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        for count, size, width in REDUCTIONS:
            yield from weighted(*small_integers(count, size, width, dtype, device), "amax")


def weighted(x, rows, ids, reduce):
    weights = torch.randint(-1, 2, ids.shape).to(x).requires_grad_()
    for values, index in [(rows, None), (x, ids.flip(0))]:
        inputs = values.requires_grad_(), weights
        y = tm.aggregate(values, tm.Groups(ids, len(x)), reduce, index=index, weights=weights)
        yield from (y.detach(), *torch.autograd.grad(y, inputs, x))


def edges(device):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        for count, heads, width in [(3001, 4, 32), (700, 3, 5), (70, 2, 100), (9, 1, 20_001)]:
            to, fro = (tm.Groups(torch.randint(-1, 7, (count,)).to(device), 9) for _ in range(2))
            x = torch.randint(-2, 3, (9, heads, width)).to(device, dtype).requires_grad_()
            scores = torch.randint(-1, 2, (count, heads)).to(x).requires_grad_()
            for y in (
                tm.edge_dot(x, x.flip(0), to, fro),
                tm.aggregate(x, to, index=fro, weights=scores),
                tm.aggregate(x, to, "amax", index=fro),
                additive_scores(x, x.flip(0), to, fro, x[0].detach(), 0.25),
                aggregate_relu(x, scores[..., None].expand(-1, -1, width), to, fro),
            ):
                grad = torch.randint(-1, 2, y.shape).to(y)
                yield from (y.detach(), torch.autograd.grad(y, x, grad)[0])
            yield tm.segment_softmax(scores.detach(), to)


def sorted_ids(device):
    ids = torch.arange(2**21, device=device) // 700
    yield tm.index_add(torch.zeros(3000, 16).to(device), 0, ids, torch.ones(2**21, 16).to(device))


def dropouts(device):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        for shape in [(2, 16, 9, 11), (2, 5, 9, 11), (2, 3, 50, 51), (1, 515, 3, 7)]:
            x = random(shape, dtype, device)
            last = x.contiguous(memory_format=torch.channels_last)
            for each in (x, last, LAYOUTS["misaligned"](x), LAYOUTS["every_other"](x)):
                yield from (tm.dropout(each, seed=1), tm.dropout2d(each, seed=1))
                yield tm.dropout_add(each, x.float(), bias=x[0, 0, 0], seed=1)
    yield tm.dropout_mask((3, 333), 0.5, seed=1, device=device)


def products(device):
    for dtype in (torch.bfloat16, torch.float32):
        for tokens, features, rank in [(70, 256, 16), (133, 77, 5), (9, 2051, 3), (65, 520, 64)]:
            x, weight = random((tokens, features), dtype, device), random((rank, features), dtype)
            weight = (weight / features).to(device)
            yield from value_and_gradient(lambda x, w: tm.dropout_linear(x, w, seed=1), x, weight)
            yield tm.dropout_linear(x, LAYOUTS["permuted"](weight), seed=1)
            yield value_and_gradient(lambda w, x: tm.dropout_linear(x, w, seed=1), weight, x)[1]
            # A higher rank would call cuBLAS, not all of whose stores initcheck can see.
            inputs = x.requires_grad_(), weight[:32].float().requires_grad_()
            with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
                y = tm.lora_add(x[0], *inputs, inputs[1].T * features, 2, 0.5, seed=1)
            yield from (y.detach(), *torch.autograd.grad(y, inputs, x))


FAMILIES = [
    masks,
    gathers,
    sums,
    reductions,
    shared_gradients,
    edges,
    sorted_ids,
    dropouts,
    products,
]


def results(family, device):
    torch.manual_seed(0)
    return [result.cpu() for result in family(device)]


@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_agrees_with_the_cpu(family):
    for actual, expected in zip(results(family, "cuda"), results(family, "cpu"), strict=True):
        if family is products:
            assert_close(actual, expected, rtol=0, atol=float(expected.abs().max()) / 64)
        elif family in (shared_gradients, edges):  # Their terms are fractions, so their sums round.
            assert_close(actual, expected, rtol=2 * torch.finfo(actual.dtype).eps, atol=1e-4)
        elif family is reductions:  # A zero may have either sign.
            assert_close(actual, expected, rtol=0, atol=0)
        else:
            assert_same(actual, expected)


def test_no_kernel_is_left_out():
    sources = "".join(path.read_text() for path in ROOT.glob("csrc/kernels/cuda/**/*.cu*"))
    kernels = set(re.findall(r"__global__[^;{]*?(\w+_kernel)\(", sources))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for family in FAMILIES:
            results(family, "cuda")
    ours = (event.key for event in profile.key_averages() if "torchmask::cuda" in event.key)
    assert set(re.findall(r"\w+_kernel\b", " ".join(ours))) == kernels
