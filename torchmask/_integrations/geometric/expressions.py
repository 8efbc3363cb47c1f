"""Expressions in gathered rows, which have a row for each edge, and which one kernel can consume.

An expression holds copies of its operands, so no later write can change it. A method returns None
if no kernel would take its result.
"""

import dataclasses
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from torchmask._ops.aggregate import Reduce, aggregate
from torchmask._ops.edges import additive_scores, aggregate_relu, edge_dot
from torchmask._ops.groups import Groups
from torchmask._ops.take import take

_Kind = Literal[
    "rows",  # x[j]
    "weighted",  # x[j] * weights, which do not vary along the last dim
    "shifted",  # x[j] + e, which has a row for each edge
    "clipped",  # relu(x[j] + e)
    "product",  # x[i] * y[j]
    "sum",  # x[i] + y[j]
    "rectified",  # leaky_relu(x[i] + y[j])
    "scaled",  # leaky_relu(x[i] + y[j]) * vector
]


@dataclasses.dataclass(frozen=True)
class Expression:
    kind: _Kind
    operands: tuple[Tensor, ...]  # First comes one for each of `ends`, with a row for each node.
    ends: tuple[Groups, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    slope: float = 0.0
    borrows: bool = False  # Then its rows are no copy, and autograd must not save them.

    @staticmethod
    def gather(nodes: Tensor, end: Groups, may_borrow: bool) -> "Expression":
        """Only code that is known not to write to the nodes may let it borrow them."""
        shape = (len(end._ids), *nodes.shape[1:])
        expression = Expression("rows", (nodes,), (end,), shape, nodes.dtype, borrows=True)
        return expression if may_borrow else expression._owning()

    def evaluate(self, *operands: Tensor) -> Tensor:
        """As stock would, with these in place of its own operands."""
        x, *others = (take(t, end, 0) for t, end in zip(operands, self.ends, strict=False))
        if others:
            x = x * others[0] if self.kind == "product" else x + others[0]
        if self.kind in ("shifted", "clipped"):
            x = x + operands[-1]
        if self.kind == "clipped":
            x = x.relu()
        if self.kind in ("rectified", "scaled"):
            x = F.leaky_relu(x, self.slope)
        if self.kind in ("weighted", "scaled"):
            x = x * operands[-1]
        return x.contiguous().view(self.shape)

    def join(self, kind: Literal["product", "sum"], other: "Expression") -> "Expression | None":
        is_pair = self.kind == other.kind == "rows" and self._has_own_shape()
        if not (is_pair and other._has_own_shape() and self.shape == other.shape):
            return None
        dtype = torch.promote_types(self.dtype, other.dtype)
        operands, ends = self._owning().operands + other._owning().operands, self.ends + other.ends
        return Expression(kind, operands, ends, self.shape, dtype)

    def times(self, factor: Tensor) -> "Expression | None":
        sizes = (1,) * (len(self.shape) - factor.dim()) + factor.shape
        if not (
            factor.dim() > 0
            and len(sizes) == len(self.shape)
            and all(size in (1, own) for size, own in zip(sizes, self.shape, strict=True))
            and self._has_own_shape()
        ):
            return None
        kind: _Kind
        if self.kind == "rows" and sizes[0] == self.shape[0] and sizes[-1] == 1:
            kind = "weighted"
        elif self.kind == "rectified" and sizes[0] == 1:
            kind = "scaled"
        else:
            return None
        operands = (*self._owning().operands, factor.clone().view(sizes))
        dtype = torch.promote_types(self.dtype, factor.dtype)
        return dataclasses.replace(self, kind=kind, operands=operands, dtype=dtype, borrows=False)

    def plus(self, addends: Tensor) -> "Expression | None":
        if not (self.kind == "rows" and self._has_own_shape() and addends.shape == self.shape):
            return None
        operands = (self.operands[0], addends if self.borrows else addends.clone())
        dtype = torch.promote_types(self.dtype, addends.dtype)
        return dataclasses.replace(self, kind="shifted", operands=operands, dtype=dtype)

    def relu(self) -> "Expression | None":
        return dataclasses.replace(self, kind="clipped") if self.kind == "shifted" else None

    def leaky_relu(self, slope: float) -> "Expression | None":
        is_sum = self.kind == "sum"
        return dataclasses.replace(self, kind="rectified", slope=slope) if is_sum else None

    def view(self, shape: tuple[int, ...]) -> "Expression | None":
        return dataclasses.replace(self, shape=shape) if shape[:1] == self.shape[:1] else None

    def sum_last_dim(self) -> Tensor | None:
        if self.kind not in ("product", "scaled") or not self._has_own_shape():
            return None
        (left, right, *vector), (i, j) = self.operands, self.ends
        if vector:
            return additive_scores(left, right, i, j, vector[0], self.slope)
        return edge_dot(left, right, i, j)

    def aggregate(self, groups: Groups, reduce: Reduce) -> Tensor | None:
        if self.kind == "clipped" and reduce == "sum":
            nodes, addends = self.operands
            result = aggregate_relu(nodes, addends, groups, self.ends[0])
        elif self.kind in ("rows", "weighted"):
            nodes, *factors = (self if reduce in ("sum", "mean") else self._owning()).operands
            weights = factors[0] if factors else None
            result = aggregate(
                nodes.to(self.dtype), groups, reduce, index=self.ends[0], weights=weights
            )
        else:
            return None
        return result if self._has_own_shape() else result.view(groups.size, *self.shape[1:])

    def _owning(self) -> "Expression":
        if not self.borrows:
            return self
        copy = self.operands[0].clone(memory_format=torch.contiguous_format)
        return dataclasses.replace(self, operands=(copy,), borrows=False)

    def _has_own_shape(self) -> bool:
        return self.shape[1:] == self.operands[0].shape[1:]
