"""Reductions along the index's last dim. torch_scatter needs it sorted, and these do not."""

from torch import Tensor

from torchmask._ops.scatter import gather
from torchmask.torch_scatter import _scatter
from torchmask.torch_scatter._targets import Targets, deliver, line_up, with_size


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """As `scatter_sum`."""
    return _scatter.scatter_sum(src, index, index.dim() - 1, out, dim_size)


segment_add_coo = segment_sum_coo


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """As `scatter_mean`, but a mean of integers is rounded towards zero."""
    return _scatter.mean(Targets(src, index, index.dim() - 1, out, dim_size), src, out, "trunc")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """As `scatter_min`."""
    return _scatter.scatter_min(src, index, index.dim() - 1, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """As `scatter_max`."""
    return _scatter.scatter_max(src, index, index.dim() - 1, out, dim_size)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The reduction that `reduce` names: "sum" or "add", "mean", "min" or "max"."""
    _scatter.check_name(reduce, _scatter.OF_SEGMENTS)
    if reduce == "mean":
        return segment_mean_coo(src, index, out, dim_size)
    return _scatter.scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Gives each member the row of its group."""
    dim = index.dim() - 1
    expanded = line_up(index, src.dim(), dim).expand(with_size(src.shape, dim, index.shape[dim]))
    return deliver(gather(src, dim, expanded), out)
