"""An in-place op writes only the elements that it selects, so others may write the rest."""

import concurrent.futures
import contextlib
import threading

import pytest
import torch
from support import LAYOUTS

import torchmask as tm
from bench.measure import synchronize

ROUNDS = 30


def ones(x, count):
    return x.new_ones(count, *x.shape[1:])


def spread(x, ids):
    return ids.view(-1, *[1] * (x.dim() - 1)).expand(-1, *x.shape[1:])


def rows_of(x, mask):
    return mask.view(-1, *[1] * (x.dim() - 1))


def assign(x, mask, value):
    x[mask] = value


# Each takes the rows of `mask`, which are `ids`, from step - 1 to step.
DIRECT = {
    "masked_fill_": lambda x, mask, ids, step: tm.masked_fill_(x, rows_of(x, mask), step),
    "masked_scatter_": lambda x, mask, ids, step: tm.masked_scatter_(
        x, rows_of(x, mask), ones(x, len(ids)) * step
    ),
    "masked_put_": lambda x, mask, ids, step: tm.masked_put_(x, mask, ones(x, len(ids)) * step),
    "masked_put_ adding": lambda x, mask, ids, step: tm.masked_put_(x, mask, 1, accumulate=True),
    "index_copy_": lambda x, mask, ids, step: tm.index_copy_(x, 0, ids, ones(x, len(ids)) * step),
    "index_add_": lambda x, mask, ids, step: tm.index_add_(x, 0, ids, -ones(x, len(ids)), alpha=-1),
    "index_add_ of many terms": lambda x, mask, ids, step: tm.index_add_(
        x, 0, ids.repeat(16), torch.cat([ones(x, len(ids)), 0 * ones(x, 15 * len(ids))])
    ),
    "amax": lambda x, mask, ids, step: tm.scatter_reduce_(
        x, 0, spread(x, ids), ones(x, len(ids)) * step, "amax"
    ),
    "mean": lambda x, mask, ids, step: tm.scatter_reduce_(
        x, 0, spread(x, ids), ones(x, len(ids)) * step, "mean", include_self=False
    ),
}
ROUTED = {
    "x[mask] = 1": lambda x, mask, ids, step: assign(x, mask, x.new_tensor(step)),
    "x[mask] = v": lambda x, mask, ids, step: assign(x, mask, ones(x, len(ids)) * step),
    "index_put_": lambda x, mask, ids, step: x.index_put_(
        (ids,), ones(x, len(ids)), accumulate=True
    ),
    "index_add_": lambda x, mask, ids, step: x.index_add_(0, ids, ones(x, len(ids))),
}
TARGETS = {
    "bfloat16": ((2**16,), torch.bfloat16, "contiguous"),
    "float32": ((2**15,), torch.float32, "contiguous"),
    "a short axis": ((32, 2048), torch.bfloat16, "contiguous"),
    "int8 rows": ((2**11, 64), torch.int8, "contiguous"),
    "strided rows": ((2**10, 64), torch.float32, "every_other"),
}


def race(write, target, device, switch):
    shape, dtype, layout = TARGETS[target]
    x = LAYOUTS[layout](torch.zeros(shape, dtype=dtype, device=device))
    is_first, together = torch.rand(len(x), device=device) < 0.5, threading.Barrier(2, timeout=120)

    def work(mask):
        ids, lost, on_gpu = mask.nonzero()[:, 0], 0, device == "cuda"
        synchronize(device)
        with (
            torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext(),
            switch(),
        ):
            for step in range(1, ROUNDS + 1):
                together.wait()
                write(x, mask, ids, step)
                synchronize(device)
                together.wait()
                lost += int((x != step).sum())
        return lost

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [is_first, ~is_first])) == [0, 0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", DIRECT)
def test_disjoint_writes_are_all_kept(device, name, target):
    race(DIRECT[name], target, device, contextlib.nullcontext)


@pytest.mark.parametrize("target", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ROUTED)
def test_so_are_routed_ones(device, any_size, name, target):
    race(ROUTED[name], target, device, tm.override)
