"""Selecting, scattering and filling by a mask.

A mask is a bool or uint8 tensor, on the CPU or with the data, or a `PackedMask`. Elements are taken
in row-major order, whatever their strides.
"""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from torchmask._ops.arguments import Value, deliver, split_value
from torchmask._ops.packed_mask import (
    Mask,
    PackedMask,
    count_for_check,
    count_for_put,
    count_for_size,
    split_mask,
)
from torchmask._runtime.dispatch import call
from torchmask._runtime.tracing import traceable
from torchmask._runtime.type_checks import check_tensor


@traceable
def masked_select(
    input: Tensor,
    mask: Mask,
    *,
    size: int | None = None,
    fill_value: Value = 0,
    out: Tensor | None = None,
) -> Tensor:
    """The elements of `input` where `mask` is true, as a vector. The two broadcast.

    With a `size`, the result is cut or padded with `fill_value` to that length, with no wait.
    """
    fill = split_value("masked_select", "fill_value", fill_value)
    result = call(
        "masked_select", input, *split_mask(mask), count_for_size(mask, size), size, *fill
    )
    return deliver("masked_select", result, out)


@traceable
def masked_scatter(input: Tensor, mask: Mask, source: Tensor, *, check: bool = True) -> Tensor:
    """`input`, with the elements of `source` in turn at the places where `mask` is true.

    On a GPU, `check=False` spares the wait that finds a short source, which then ends in a device
    assertion.
    """
    count = count_for_check(input, mask, source, check)
    return call("masked_scatter", input, *split_mask(mask), count, source, check)


@traceable
def masked_scatter_(input: Tensor, mask: Mask, source: Tensor, *, check: bool = True) -> Tensor:
    """`masked_scatter` in place."""
    call(
        "masked_scatter_",
        input,
        *split_mask(mask),
        count_for_check(input, mask, source, check),
        source,
        check,
    )
    return input


# Torch7's names.
masked_copy = masked_scatter
masked_copy_ = masked_scatter_


@traceable
def masked_fill(input: Tensor, mask: Mask, value: Value) -> Tensor:
    """`input`, with `value`, a number or a 0-dim tensor, where `mask` is true."""
    return call(
        "masked_fill", input, *split_mask(mask), *split_value("masked_fill", "value", value)
    )


@traceable
def masked_fill_(input: Tensor, mask: Mask, value: Value) -> Tensor:
    """`masked_fill` in place."""
    call("masked_fill_", input, *split_mask(mask), *split_value("masked_fill_", "value", value))
    return input


@traceable
def masked_put(
    input: Tensor,
    mask: Mask,
    values: Value,
    dim: int = 0,
    *,
    accumulate: bool = False,
    check: bool = True,
) -> Tensor:
    """`input` after `input[mask] = values`, or `+=`, with the mask placed as in `compress`.

    `values` is a number, or broadcasts to the selection: one slice, or one for each true.
    """
    return _put("masked_put", input, mask, values, dim, accumulate, check)


@traceable
def masked_put_(
    input: Tensor,
    mask: Mask,
    values: Value,
    dim: int = 0,
    *,
    accumulate: bool = False,
    check: bool = True,
) -> Tensor:
    """`masked_put` in place."""
    _put("masked_put_", input, mask, values, dim, accumulate, check)
    return input


def _put(
    function: str, input: Tensor, mask: Mask, values: Value, dim: int, accumulate: bool, check: bool
) -> Tensor:
    count, given = (
        count_for_put(input, mask, values, dim, check),
        split_value(function, "values", values),
    )
    return call(function, input, *split_mask(mask), count, *given, dim, accumulate, check)


@traceable
def compress(
    input: Tensor, mask: Mask, dim: int = 0, *, size: int | None = None, fill_value: Value = 0
) -> Tensor:
    """The slices of `input` where `mask` is true. With `dim=0` this is `input[mask]`.

    The mask covers as many dims as it has, from `dim`, and those become one. With a `size`, that
    dim is cut or padded with `fill_value`, with no wait.
    """
    fill = split_value("compress", "fill_value", fill_value)
    return call("compress", input, *split_mask(mask), count_for_size(mask, size), dim, size, *fill)


@traceable
def decompress(values: Tensor, mask: Mask, dim: int = 0, *, fill_value: Value = 0) -> Tensor:
    """The adjoint of `compress`: the mask's shape takes the place of `dim`.

    The j-th true gets slice j of `values`, if there is one. All else gets `fill_value`.
    """
    fill = split_value("decompress", "fill_value", fill_value)
    return call("decompress", values, *split_mask(mask), dim, *fill)


@traceable
def unmask(
    masks: Sequence[Mask],
    values: Sequence[Tensor],
    dim: int = 0,
    *,
    default: Value | None = None,
    check: bool = True,
) -> Tensor:
    """Merge several `decompress`es. The first true mask wins a position.

    `values[k]` has one slice along `dim` for each position that `masks[k]` wins. A position that
    no mask covers takes `default`, or without one is an error.
    """
    if len(masks) != len(values) or len(masks) == 0:
        raise RuntimeError(
            "unmask: needs one value tensor for each mask, and at least one pair, but got "
            f"{len(masks)} masks and {len(values)} value tensors"
        )
    masks, values = list(masks), list(values)
    for k, (mask, tensor) in enumerate(zip(masks, values, strict=True)):
        check_tensor("unmask", f"masks[{k}]", split_mask(mask)[0])
        check_tensor("unmask", f"values[{k}]", tensor)
        if mask.shape != masks[0].shape:
            raise RuntimeError(
                f"unmask: masks must share one shape, but masks[0] has {tuple(masks[0].shape)} "
                f"and masks[{k}] has {tuple(mask.shape)}"
            )
    tensors = [split_mask(mask)[0] for mask in masks]
    are_packed = tuple(isinstance(mask, PackedMask) for mask in masks)
    fill = (None, None) if default is None else split_value("unmask", "default", default)
    return call("unmask", tensors, are_packed, masks[0].shape, values, dim, *fill, check)


@overload
def nonzero(input: Mask, *, out: Tensor | None = ..., as_tuple: Literal[False] = ...) -> Tensor: ...
@overload
def nonzero(input: Mask, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@traceable
def nonzero(
    input: Mask, *, out: Tensor | None = None, as_tuple: bool = False
) -> Tensor | tuple[Tensor, ...]:
    """The coordinates of the nonzero elements: `[count, ndim]`, or a tuple of its columns."""
    if as_tuple:
        if out is not None:
            raise TypeError("nonzero: out= cannot be combined with as_tuple=True")
        if isinstance(input, (Tensor, PackedMask)) and len(input.shape) == 0:
            input = input.reshape(1)
        return torch.unbind(argwhere(input), 1)
    return deliver("nonzero", argwhere(input), out)


@traceable
def argwhere(input: Mask) -> Tensor:
    """`nonzero`, under NumPy's name."""
    return call("nonzero", *split_mask(input), count_for_size(input, None))


@traceable
def nonzero_static(
    input: Mask, *, size: int, fill_value: int = -1, out: Tensor | None = None
) -> Tensor:
    """`nonzero`, cut or padded with `fill_value` to `size` rows, with no wait."""
    if size is None:
        raise TypeError("nonzero_static: size must be an int, not None")
    result = call("nonzero", *split_mask(input), None, size, fill_value)
    return deliver("nonzero_static", result, out)
