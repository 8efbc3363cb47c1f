"""Reducing groups of rows."""

from typing import Literal

import torch
from torch import Tensor

from torchmask._ops.groups import Groups, check_groups, split_groups
from torchmask._ops.masks import masked_fill
from torchmask._ops.take import check_table, embedding
from torchmask._runtime.dispatch import call, call_indexed
from torchmask._runtime.tracing import traceable
from torchmask._runtime.type_checks import check_tensor

Reduce = Literal["sum", "mean", "amax", "amin"]


@traceable
def aggregate(
    values: Tensor,
    groups: Groups,
    reduce: Reduce = "sum",
    *,
    index: Tensor | Groups | None = None,
    weights: Tensor | None = None,
    check: bool = True,
) -> Tensor:
    """Row `g` reduces `weights[j] * values[index[j]]` over the members `j` of group `g`, or is 0.

    Without `index`, member `j` is `values[j]`. A row of `weights` lines up with the leading dims of
    a row of `values`. No tensor with a row of values for each member is made, and the result and
    its gradients are deterministic.
    """
    check_groups("aggregate", groups)
    source = split_groups(index) if isinstance(index, Groups) else (index,)
    return call("aggregate", values, *split_groups(groups), reduce, weights, check, *source)


@traceable
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: Literal["sum", "mean", "max"] = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    check: bool = True,
) -> Tensor:
    """`F.embedding_bag`, summed in float32, with a deterministic gradient."""
    check_tensor("embedding_bag", "input", input)
    padding = check_table("embedding_bag", weight, padding_idx, ValueError)
    _check_bag_options(input, mode, scale_grad_by_freq or sparse, per_sample_weights)
    bags = _bags(input, offsets, include_last_offset, check)

    # From here on, -1 marks what is in no bag.
    ids, length = input.flatten(), weight.shape[0]
    has_tail = include_last_offset and input.dim() == 1
    if has_tail:
        ids = masked_fill(ids, bags._ids.to(ids.device) < 0, 0)
    rows = call_indexed("rows_named", ids, weight, length, "raise", check, "embedding_bag")
    if has_tail:
        rows = masked_fill(rows, bags._ids.to(rows.device) < 0, -1)
    if max_norm is not None:
        call("limit_norms_", weight.detach(), rows, max_norm, norm_type)
    if padding is not None:
        rows = masked_fill(rows, rows == padding, -1)
        bags = Groups(masked_fill(bags._ids.to(rows.device), rows < 0, -1), bags.size, check=False)

    reduce: Reduce = "amax" if mode == "max" else mode
    weights = None if per_sample_weights is None else per_sample_weights.flatten()
    # The first two are kinds of embedding's gradient. A maximum saves the rows that it read, and so
    # needs a copy of those that the next call will renormalise.
    if scale_grad_by_freq or sparse or (mode == "max" and max_norm is not None):
        vectors = embedding(rows, weight, None, None, 2, scale_grad_by_freq, sparse, mode="fill")
        return aggregate(vectors, bags, reduce, weights=weights)
    return call(
        "aggregate", weight, *split_groups(bags), reduce, weights, False, rows, None, length
    )


def _check_bag_options(
    input: Tensor, mode: str, special_gradient: bool, weights: Tensor | None
) -> None:
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"embedding_bag: mode must be one of sum, mean, max, not {mode!r}")
    if mode == "max" and special_gradient:
        raise ValueError("embedding_bag: mode 'max' takes neither scale_grad_by_freq nor sparse")
    if weights is None:
        return
    check_tensor("embedding_bag", "per_sample_weights", weights)
    if weights.shape != input.shape:
        raise ValueError(
            f"embedding_bag: per_sample_weights must have the input's shape {tuple(input.shape)}, "
            f"but has {tuple(weights.shape)}"
        )
    if weights.is_complex():
        raise RuntimeError("embedding_bag: per_sample_weights must be real")
    if mode != "sum":
        raise NotImplementedError(
            f"embedding_bag: per_sample_weights needs mode 'sum', not {mode!r}"
        )


def _bags(input: Tensor, offsets: Tensor | None, has_last: bool, check: bool) -> Groups:
    if input.is_nested or input.layout != torch.strided:
        raise RuntimeError("embedding_bag: input must be a dense tensor, and not nested")
    if input.dim() == 2 and offsets is None:
        starts = torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
        return Groups.from_offsets(starts, input.numel(), check=False)
    if offsets is not None:
        check_tensor("embedding_bag", "offsets", offsets)
    if input.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise ValueError(
            "embedding_bag: input must be a vector with a vector of offsets, or a matrix with "
            f"none, but has shape {tuple(input.shape)}, and offsets "
            + ("is None" if offsets is None else f"has {tuple(offsets.shape)}")
        )
    if not has_last and offsets.layout == torch.strided:
        # With no bags, the only offset is the first.
        end = input.shape[0] if offsets.shape[0] > 0 else 0
        offsets = torch.cat([offsets, torch.full((1,), end, device=offsets.device)])
    return Groups._from_offsets("embedding_bag", offsets, input.shape[0], check)
