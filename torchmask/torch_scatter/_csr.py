"""Reductions between the offsets along `indptr`'s last dim. They overwrite an `out`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmask._ops.aggregate import aggregate
from torchmask._ops.groups import Groups
from torchmask._ops.take import take
from torchmask._runtime.dispatch import call_indexed
from torchmask._runtime.type_checks import check_tensor
from torchmask.torch_scatter import _scatter
from torchmask.torch_scatter._targets import (
    Targets,
    deliver,
    is_differentiated,
    line_up,
    size_from,
    with_size,
)


def _dim_of(src: Tensor, indptr: Tensor) -> int:
    check_tensor("torch_scatter", "src", src)
    check_tensor("torch_scatter", "indptr", indptr)
    if not (1 <= indptr.dim() <= src.dim() and indptr.shape[-1] > 0):
        raise RuntimeError(
            f"indptr of shape {tuple(indptr.shape)} must hold at least one offset, in no more dims "
            f"than src, of shape {tuple(src.shape)}"
        )
    return indptr.dim() - 1


class _Segments:
    """The segments of all the batches, laid end to end as one Groups.

    Offsets need not start at 0 or reach the end. So each batch has one more group, before its own,
    for the members that lie between two batches.
    """

    def __init__(self, indptr: Tensor, batch: torch.Size, length: int) -> None:
        self.dim, self.size, self.shape = len(batch), indptr.shape[-1], (*batch, length)
        batches = math.prod(batch)
        if batch:  # An offset that is out of range would pass for another batch's.
            indptr = call_indexed("rows_named", indptr, indptr, length + 1, "raise", True, "indptr")
            starts = torch.arange(batches, device=indptr.device).view(*batch, 1) * length
            indptr = (indptr.expand(*batch, -1) + starts).flatten()
        self.groups = Groups._from_offsets(
            "[0, *indptr]", pad(indptr, (1, 0)), batches * length, True
        )

    def index(self) -> Tensor:
        """The group of each member within its batch, which is 0 for one of no segment."""
        return self.groups.ids.clamp_min(0).remainder(self.size).view(self.shape)

    def without_gaps(self, results: Tensor) -> Tensor:
        return results.narrow(self.dim, 1, self.size - 1).contiguous()


def _segments_of(src: Tensor, indptr: Tensor) -> _Segments:
    dim = _dim_of(src, indptr)
    return _Segments(indptr, src.shape[:dim], src.shape[dim])


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """The reduction that `reduce` names: "sum" or "add", "mean", "min" or "max"."""
    _scatter.check_name(reduce, _scatter.OF_SEGMENTS)
    segments, how = _segments_of(src, indptr), _scatter.REDUCTIONS[reduce]
    dim, size = segments.dim, segments.size
    if reduce in ("min", "max") and is_differentiated(src):
        return _extreme(segments, src, reduce, out)[0]
    if reduce == "mean" and not (src.is_floating_point() or src.is_complex()):
        results = _scatter.mean(Targets(src, segments.index(), dim, None, size), src, None, "trunc")
    else:
        results = aggregate(src.flatten(0, dim), segments.groups, how)
    return deliver(segments.without_gaps(results.view(with_size(src.shape, dim, size))), out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of each segment."""
    return segment_csr(src, indptr, out, "sum")


segment_add_csr = segment_sum_csr


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each segment. That of integers is rounded towards zero."""
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The least of each segment, and its position, as `scatter_min` gives them."""
    return _extreme(_segments_of(src, indptr), src, "min", out)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The greatest of each segment, and its position, as `scatter_max` gives them."""
    return _extreme(_segments_of(src, indptr), src, "max", out)


def _extreme(
    segments: _Segments, src: Tensor, reduce: str, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    targets = Targets(src, segments.index(), segments.dim, None, segments.size)
    values, positions = _scatter.extreme(targets, src, _scatter.REDUCTIONS[reduce], None)
    return deliver(segments.without_gaps(values), out), segments.without_gaps(positions)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Gives each member the row of its segment. One of no segment gets 0, or keeps `out`'s."""
    dim = _dim_of(src, indptr)
    if src.shape[dim] != indptr.shape[-1] - 1:
        raise RuntimeError(
            f"src must have a row along dim {dim} for each of {indptr.shape[-1] - 1} segments, "
            f"but has shape {tuple(src.shape)}"
        )
    length = out.shape[dim] if out is not None else size_from(indptr, 0) if indptr.numel() else 0
    segments = _Segments(indptr, src.shape[:dim], length)
    is_member, ids = segments.index() > 0, segments.groups.ids.view(segments.shape)
    rows = (ids - ids // segments.size - 1).where(is_member, -1)  # Less the extra groups so far.
    result = take(src.flatten(0, dim), rows, 0, mode="fill")
    return (
        result
        if out is None
        else deliver(result.where(line_up(is_member, src.dim(), dim), out), out)
    )
