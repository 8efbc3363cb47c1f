"""The helper that code imports from `torch_scatter.utils`."""

from torch import Tensor

from torchmask.torch_scatter._targets import line_up


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands the index `src` to the shape of `other`, as the scatters do."""
    return line_up(src, other.dim(), dim % other.dim()).expand(other.shape)
