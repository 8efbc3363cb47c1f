"""Functions that take several reductions. They compute in float32 or better."""

import math

import torch
from torch import Tensor

from torchmask._ops.edges import segment_softmax
from torchmask._ops.groups import Groups
from torchmask._runtime.dispatch import call_indexed
from torchmask.torch_scatter._targets import Targets, deliver


def _widened(function: str, src: Tensor) -> Tensor:
    if not src.is_floating_point():
        raise ValueError(f"{function}: src must have a floating dtype, but has {src.dtype}")
    return src.to(torch.promote_types(src.dtype, torch.float32))


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax of each element within its group."""
    targets, wide = Targets(src, index, dim, None, dim_size), _widened("scatter_softmax", src)
    dim = targets.dim
    if index.dim() == 1 and src.numel():  # Whole slices are the members.
        size, members = targets.shape[dim], index.expand(src.shape[dim])
        ids = call_indexed("rows_named", members, src, size, "raise", True, "scatter_softmax")
        groups = Groups(ids, size, check=False)
        result = segment_softmax(wide.movedim(dim, 0), groups).movedim(0, dim)
    else:
        size = math.prod(targets.shape)
        ids = targets.spread(torch.arange(size, device=src.device).view(targets.shape))
        result = segment_softmax(wide.flatten(), Groups(ids.flatten(), size, check=False))
    # The softmax saves its result for backward, and callers may change theirs in place.
    return result.reshape(src.shape).to(src.dtype, copy=result.requires_grad).contiguous()


def _centred(targets: Targets, src: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns x - max, log(sum(exp(x - max)) + eps) and max, where max and sum are the group's."""
    greatest = targets.reduce(src.detach(), "amax")
    centred = src - targets.spread(greatest.nan_to_num(0, 0, 0))
    return centred, (targets.sum(centred.exp()) + eps).log(), greatest


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The log of `scatter_softmax`, with `eps` added to each sum."""
    targets = Targets(src, index, dim, None, dim_size)
    centred, logs, _ = _centred(targets, _widened("scatter_log_softmax", src), eps)
    return (centred - targets.spread(logs)).to(src.dtype)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """The log of each group's sum of exps, with that of `out`. An empty group has 0, or `out`'s."""
    targets = Targets(src, index, dim, out, dim_size)
    _, logs, greatest = _centred(targets, _widened("scatter_logsumexp", src), eps)
    has_members = targets.counts() > 0
    result = (logs + greatest).where(has_members, 0)
    if out is not None:
        old = out.to(result.dtype, copy=True)
        result = result.logaddexp(old).where(has_members, old)
    return deliver(result.to(src.dtype), out)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each group. An `out` adds to its sum of squares."""
    targets = Targets(src, index, dim, out, dim_size)
    dtype = src.dtype if src.is_floating_point() or src.is_complex() else torch.get_default_dtype()
    wide = _widened("scatter_std", src.to(dtype))
    squares = targets.sum((wide - targets.spread(targets.reduce(wide, "mean"))).square())
    variance = (squares if out is None else squares + out) / (
        targets.counts() - int(unbiased)
    ).clamp_min(1)
    # As in torch.std, a group with no spread gives no gradient, where the root's would be infinite.
    is_flat = variance == 0
    return deliver(variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0).to(dtype), out)
