"""torchmask.torch_scatter beside the package that it stands in for, which must be installed."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench import workloads as w
from bench.case import Case
from bench.cases import FP32, peer
from torchmask import torch_scatter as ours


def _workload(device: str, function: str, rows: int, width: int) -> w.Workload:
    """A group has 16 rows, on average."""
    import torch_scatter

    size, src = rows // 16, w.random_data((rows, width), FP32, device)
    index = w.make_ids("uniform", rows, size, device)
    offsets = torch.nn.functional.pad(index.bincount(minlength=size).cumsum(0), (1, 0))

    def call(package: Any) -> Tensor:
        if function == "segment_csr":
            return package.segment_csr(src, offsets)  # type: ignore[no-any-return]
        result = getattr(package, function)(src, index, 0, dim_size=size)
        return result[0] if function == "scatter_max" else result  # type: ignore[no-any-return]

    peers = {"torch_scatter": partial(call, torch_scatter)}
    return w.Workload(partial(call, ours), dict(peers), src.nbytes, peers["torch_scatter"], 1e-5)


def stand_in(device: str) -> Iterator[Case]:
    many = 8_000_000 if device == "cuda" else 8_000_000 // 64
    for (rows, width, speedup), function in itertools.product(
        [(many, 128, 1.5), (10_000, 64, 0.6)],
        ["scatter_sum", "scatter_max", "scatter_softmax", "segment_csr"],
    ):
        make = partial(_workload, device, function, rows, width)
        target = None if function == "scatter_sum" else peer(speedup)
        yield Case(f"{function}, {rows:,} x {width}", make, target, back_to_back=rows < many)
