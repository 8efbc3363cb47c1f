"""Reductions along `dim` by an index in any order. An `out` takes part in each."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchmask._ops import scatter as ops
from torchmask._ops.aggregate import Reduce
from torchmask._ops.masks import masked_fill
from torchmask.torch_scatter._targets import Targets, deliver, is_differentiated, line_up

REDUCTIONS: dict[str, Reduce] = {
    "sum": "sum",
    "add": "sum",
    "mean": "mean",
    "min": "amin",
    "max": "amax",
}
OF_SEGMENTS = tuple(REDUCTIONS)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The sum of each group, added to `out`."""
    targets = Targets(src, index, dim, out, dim_size)
    return targets.sum(src) if out is None else ops.scatter_add_(out, dim, targets.index, src)


scatter_add = scatter_sum


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The product of each group, times `out`. It runs on torch's own `scatter_reduce`."""
    targets = Targets(src, index, dim, out, dim_size)
    if any(
        forward_ad.unpack_dual(each).tangent is not None for each in (src, out) if each is not None
    ):
        raise NotImplementedError(
            "scatter_mul has no forward mode: torch's product gives zeros there"
        )
    if src.numel():
        targets.counts()  # torch would answer a bad index on a GPU with a device assertion.
    start = src.new_ones(targets.shape) if out is None else out.clone()
    return deliver(start.scatter_reduce(dim, targets.index.long(), src, "prod"), out)


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The mean of each group, whose sum includes `out`. That of integers is rounded down."""
    return mean(Targets(src, index, dim, out, dim_size), src, out, "floor")


def mean(targets: Targets, src: Tensor, out: Tensor | None, rounding: str) -> Tensor:
    is_exact = not (src.is_floating_point() or src.is_complex())
    if out is None and (rounding == "floor" or not is_exact):
        return targets.reduce(src, "mean")
    wide = torch.int64 if is_exact else torch.promote_types(src.dtype, torch.float32)
    total = targets.sum(src.to(wide)) + (0 if out is None else out)
    counts = targets.counts().clamp_min(1)
    return deliver(
        total.div(counts, rounding_mode=rounding if is_exact else None).to(src.dtype), out
    )


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As `scatter_max`, for the least."""
    return extreme(Targets(src, index, dim, out, dim_size), src, "amin", out)


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The greatest of each group, and its first position along `dim`, which alone gets a gradient.

    An empty group has 0, and the position `src.size(dim)`. So does one that `out` wins, but for
    keeping that value.
    """
    return extreme(Targets(src, index, dim, out, dim_size), src, "amax", out)


def extreme(
    targets: Targets, src: Tensor, how: Reduce, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    dim, length, plain = targets.dim, src.shape[targets.dim], src.detach()
    values = targets.reduce(plain, how)
    loses = plain != targets.spread(values)
    if src.is_floating_point():
        loses &= plain == plain  # A NaN wins.
    narrow = torch.int32 if length < 2**31 else torch.int64
    places = line_up(torch.arange(length, dtype=narrow, device=src.device), src.dim(), dim)
    candidates = masked_fill(places.expand(src.shape), loses, length)
    positions = targets.reduce(candidates, "amin", length).long()
    if is_differentiated(src):
        found = (
            ops.gather(src, dim, positions.clamp_max(length - 1), check=False)
            if length
            else targets.sum(src)
        )
        values = found.where(positions < length, values)
    if out is None:
        return values, positions
    beats = (values > out if how == "amax" else values < out) | (values.isnan() & ~out.isnan())
    beats = beats & (positions < length)
    return deliver(values.where(beats, out), out), positions.where(beats, length)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The reduction that `reduce` names: "sum" or "add", "mul", "mean", "min" or "max"."""
    check_name(reduce, (*OF_SEGMENTS, "mul"))
    if reduce not in ("min", "max"):
        function = {"mul": scatter_mul, "mean": scatter_mean}.get(reduce, scatter_sum)
        return function(src, index, dim, out, dim_size)
    targets, how = Targets(src, index, dim, out, dim_size), REDUCTIONS[reduce]
    needs_positions = out is not None or is_differentiated(src)
    return extreme(targets, src, how, out)[0] if needs_positions else targets.reduce(src, how)


def check_name(reduce: str, names: tuple[str, ...]) -> None:
    if reduce not in names:
        raise ValueError(f"reduce must be one of {', '.join(names)}, not {reduce!r}")
