"""Where an index sends the elements of `src`."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchmask._ops.aggregate import Reduce
from torchmask._ops.scatter import gather, scatter_add, scatter_reduce
from torchmask._runtime.type_checks import check_tensor


def line_up(index: Tensor, dims: int, dim: int) -> Tensor:
    """A vector runs along `dim`. Any other index lines up with the leading dims."""
    leading = dim if index.dim() == 1 else 0
    return index.view((1,) * leading + (*index.shape,) + (1,) * (dims - leading - index.dim()))


def with_size(shape: torch.Size, dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def size_from(last: Tensor, more: int) -> int:
    size: int = last.max().item() + more  # type: ignore[assignment]
    return torch.sym_max(size, 0)  # type: ignore[no-any-return]


def is_differentiated(src: Tensor) -> bool:
    """Whether `src` may need a derivative. Under a transform, `requires_grad` does not tell."""
    is_hidden = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return is_hidden or (src.requires_grad and torch.is_grad_enabled())


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is not None and (out.shape, out.dtype) != (result.shape, result.dtype):
        raise RuntimeError(
            f"out must be {result.dtype} of shape {tuple(result.shape)}, "
            f"but is {out.dtype} of shape {tuple(out.shape)}"
        )
    return result if out is None else out.copy_(result)


class Targets:
    """An index with the shape of `src`, and the shape of the result. Its first use checks it."""

    def __init__(
        self, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
    ) -> None:
        check_tensor("torch_scatter", "src", src)
        check_tensor("torch_scatter", "index", index)
        if not -src.dim() <= dim < src.dim():
            raise IndexError(f"src of shape {tuple(src.shape)} has no dim {dim}")
        if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
            if index.numel():
                raise RuntimeError(f"index must have an integer dtype, but has {index.dtype}")
            index = index.long()  # As torch.tensor([]) is.
        self.dim, self.is_checked = dim % src.dim(), False
        self.given = line_up(index, src.dim(), self.dim)
        self.index = self.given.expand(src.shape)
        if out is not None:
            dim_size = out.shape[dim]
        elif dim_size is None:
            dim_size = size_from(index, 1) if index.numel() and src.shape[dim] else 0
        elif not isinstance(dim_size, int | torch.SymInt):
            dim_size = int(dim_size)
        self.shape = with_size(src.shape, self.dim, dim_size)

    def _check(self) -> bool:
        is_first, self.is_checked = not self.is_checked, True
        return is_first

    def sum(self, values: Tensor) -> Tensor:
        zeros = values.new_zeros(()).expand(self.shape)
        return scatter_add(zeros, self.dim, self.index, values, check=self._check())

    def reduce(self, values: Tensor, how: Reduce, if_empty: int = 0) -> Tensor:
        empty, check = values.new_full((), if_empty).expand(self.shape), self._check()
        return scatter_reduce(
            empty, self.dim, self.index, values, how, include_self=False, check=check
        )

    def spread(self, results: Tensor) -> Tensor:
        """Gives each element of `src` the result of its group."""
        return gather(results, self.dim, self.index, check=self._check())

    def counts(self) -> Tensor:
        """The members of each group, with size 1 along the dims that the index does not have."""
        index = self.given.expand(with_size(self.given.shape, self.dim, self.index.shape[self.dim]))
        zeros = index.new_zeros(
            with_size(index.shape, self.dim, self.shape[self.dim]), dtype=torch.long
        )
        ones = zeros.new_ones(()).expand(index.shape)
        return scatter_add(zeros, self.dim, index, ones, check=self._check())
