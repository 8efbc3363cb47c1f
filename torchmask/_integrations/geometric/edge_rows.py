"""Stand-ins for tensors that have a row for each edge, which one kernel can then consume unmade.

A stand-in is a formula, and not a tensor, so only the code that messages.py names gets one. A sum
over the last dim, or the layer's aggregation, looks for a formula that a kernel computes. Anything
else evaluates it, as stock would have. Below, `i` and `j` are the two ends of the edges.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from torchmask._integrations.geometric.sorts import End, Sorts
from torchmask._ops.aggregate import Reduce, aggregate
from torchmask._ops.edges import additive_scores, aggregate_relu, edge_dot

REALS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not tensor.is_nested


def widened_by_autocast(tensor: Tensor) -> Tensor:
    """CUDA's autocast runs `sum` and `exp` in float32."""
    widens = tensor.is_cuda and torch.is_autocast_enabled("cuda") and tensor.itemsize == 2
    return tensor.float() if widens else tensor


def evaluated(tree: Any) -> Any:
    return tree_map_only(EdgeRows, lambda rows: rows.evaluate(), tree)


def _to_save(nodes: Tensor) -> Tensor:
    """Stock saves the gathered rows, so a program may write to the nodes before its backward."""
    return nodes.clone(memory_format=torch.contiguous_format) if torch.is_grad_enabled() else nodes


class EdgeRows:
    """`function(*operands)`. The first operand is a stand-in, and the others broadcast to it."""

    __match_args__ = ("function", "operands")

    def __init__(self, function: Any, *operands: Any) -> None:
        self.function, self.operands = function, operands
        self.sorts, self.nodes = operands[0].sorts, operands[0].nodes
        self.shape = operands[1] if function is torch.reshape else operands[0].shape

    def evaluate(self) -> Any:
        return self.function(*evaluated(self.operands))

    def sum(self, dim: int) -> Any:
        kernel: Callable[..., Tensor]
        match self if dim in (-1, len(self.shape) - 1) else None:
            case EdgeRows(torch.mul, (Gathered() as x, Gathered() as y)):  # x[i] * y[j]
                kernel = edge_dot
            case EdgeRows(  # leaky_relu(x[i] + y[j], slope) * vector
                torch.mul,
                (
                    EdgeRows(F.leaky_relu, (EdgeRows(torch.add, (x, Gathered() as y)), slope)),
                    Tensor(shape=(1, *_)) as vector,
                ),
            ) if isinstance(x, Gathered):
                kernel = functools.partial(additive_scores, vector=vector, slope=slope)
            case _:
                return self.evaluate().sum(dim)
        on_nodes = functools.partial(kernel, _to_save(x.nodes), _to_save(y.nodes))
        return widened_by_autocast(self.sorts.use(on_nodes, x.end, y.end))

    def aggregate(self, targets: End, reduce: Reduce, weights: Tensor | None = None) -> Any:
        match self:
            case EdgeRows(torch.mul, (rows, Tensor() as more)) if len(more) == self.shape[0] and (
                # In float16, two weights can overflow where each product with the rows does not.
                weights is None or torch.result_type(weights, more) != torch.float16
            ):
                return rows.aggregate(targets, reduce, more if weights is None else weights * more)
            case EdgeRows(torch.reshape, (rows, shape)) if weights is None:
                return rows.aggregate(targets, reduce).view(targets.nodes, *shape[1:])
            case EdgeRows(torch.relu, (EdgeRows(torch.add, (Gathered() as x, Tensor() as e)),)) if (
                reduce == "sum" and weights is None and e.shape == self.shape
            ):
                return self.sorts.use(functools.partial(aggregate_relu, x.nodes, e), targets, x.end)
        values = self.evaluate() if weights is None else self.evaluate() * weights
        return self.sorts.reduce_unsorted(values, targets, reduce)

    def size(self, dim: int) -> Any:
        return self.shape[dim]

    def view(self, *sizes: int) -> Any:
        shape = torch.empty(self.shape, device="meta").view(*sizes).shape
        if shape[:1] != self.shape[:1]:
            return self.evaluate().view(shape)
        return self if shape == self.shape else EdgeRows(torch.reshape, self, shape)

    def _with(self, function: Callable[..., Tensor], other: Any) -> Any:
        if isinstance(other, EdgeRows):
            fits = other.shape == self.shape
        else:
            fits = is_plain(other) and other.dtype in REALS and other.dim() == len(self.shape)
            fits = fits and all(n in (1, m) for n, m in zip(other.shape, self.shape, strict=True))
        return EdgeRows(function, self, other) if fits else function(*evaluated((self, other)))

    __mul__ = __rmul__ = functools.partialmethod(_with, torch.mul)
    __add__ = functools.partialmethod(_with, torch.add)

    def relu(self) -> "EdgeRows":
        return EdgeRows(torch.relu, self)

    def __getitem__(self, index: Any) -> Any:
        return self.evaluate()[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.evaluate(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.mul, Tensor.__mul__) and isinstance(args[1], EdgeRows):
            return args[1] * args[0]
        if func is F.leaky_relu and not kwargs["inplace"]:
            return EdgeRows(func, args[0], kwargs["negative_slope"])
        return func(*evaluated(args), **evaluated(kwargs or {}))


class Gathered(EdgeRows):
    """x[j]"""

    def __init__(self, sorts: Sorts, nodes: Tensor, end: End) -> None:
        self.function, self.sorts, self.nodes, self.end = None, sorts, nodes, end
        self.shape = torch.Size([len(end.ids), *nodes.shape[1:]])
        self.evaluate = functools.cache(lambda: sorts.gather_unsorted(nodes, end))  # type: ignore[method-assign]

    def aggregate(self, targets: End, reduce: Reduce, weights: Tensor | None = None) -> Any:
        x = self.nodes if weights is None else self.nodes.to(torch.result_type(self.nodes, weights))
        if reduce in ("amax", "amin") or (weights is not None and weights.requires_grad):
            x = _to_save(x)
        return self.sorts.use(
            lambda i, j: aggregate(x, i, reduce, index=j, weights=weights), targets, self.end
        )
