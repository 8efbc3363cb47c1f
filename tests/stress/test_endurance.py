"""Many threads, forked workers and many calls."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import programs
import psutil
import pytest
import torch
from programs import value_and_gradient
from support import assert_same, random, random_mask
from torch.testing import assert_close

import torchmask as tm


def test_threads_each_on_its_own_stream(device):
    samples = [programs.inputs(device, 1100 + k, torch.float64) for k in range(6)]

    def everything(args):
        return [value_and_gradient(program, *args) for program in programs.ALL.values()]

    def on_own_stream(args):
        with (
            torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()
        ):
            return [[part.cpu() for part in result] for result in everything(args)]

    expected = [everything(args) for args in samples]
    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(samples)) as pool:
        assert_close(list(pool.map(on_own_stream, samples * 2)), expected * 2, check_device=False)


def test_threads_draw_distinct_seeds(device):
    with ThreadPoolExecutor(4) as pool:
        masks = list(pool.map(tm.dropout, torch.ones(400, 128, device=device)))
    assert len(torch.stack(masks).unique(dim=0)) == 400


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_dataloader_workers():
    x, mask = random((1 << 20,)), random_mask((1 << 20,))
    expected = tm.masked_select(x, mask)  # The parent's thread pool is running when it forks.
    loader = torch.utils.data.DataLoader(
        range(2),
        collate_fn=lambda _: (tm.masked_select(x, mask), tm.dropout(x), tm.PackedMask(mask)),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    first, second = loader
    assert_same(first[0], expected)
    assert not torch.equal(first[1], second[1])
    assert_same(second[2].unpack(), mask)


@pytest.mark.slow
def test_memory_stays_flat_over_100_000_calls(device):
    x, mask, index = programs.inputs(device)
    x.requires_grad_()

    def rounds(n):  # Five calls each.
        for _ in range(n):
            y = tm.masked_scatter(x, mask, tm.masked_select(tm.dropout(x), mask))
            torch.autograd.grad(tm.take(tm.masked_fill(y, mask, 0), index).sum(), x)
        gc.collect()
        return psutil.Process().memory_info().rss, torch.cuda.memory_allocated() if x.is_cuda else 0

    host, on_device = rounds(1000)
    host_after, on_device_after = rounds(20_000)
    assert host_after - host < 1 << 20
    assert on_device_after == on_device
