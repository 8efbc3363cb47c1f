"""Dropout that stores no mask: backward makes it again from the seed."""

from collections.abc import Sequence
from types import EllipsisType

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from torchmask._ops.randomness import (
    Seed,
    check_options,
    check_p,
    explicit_seed,
    is_idle,
    seed_tensor,
)
from torchmask._runtime.dispatch import bare_operator, call
from torchmask._runtime.tracing import public, record_call, traceable


@public
def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    shared_dims: Sequence[int] = (),
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`.

    One decision is shared along each dim in `shared_dims`. The mask is a function of `seed`, `p`
    and each element's row-major index. Without a seed, a fresh one is drawn from `generator` or
    the device's default generator.
    """
    # The commonest call goes straight to the operator, and leaves its other arguments to their
    # defaults. Each takes a twentieth of a small call to pass, and `traceable` would take a tenth.
    is_ordinary = type(input) is Tensor and type(p) is float and type(shared_dims) is tuple
    if (
        is_ordinary
        and training is True
        and inplace is False
        and not (shared_dims or is_compiling())
        and seed is None
        and generator is None
        and 0 < p <= 1
        and input.numel()
    ):
        return bare_operator("dropout")(input, p)
    options = {"shared_dims": shared_dims, "seed": seed, "generator": generator}
    if (proxy := record_call(dropout, (input, p, training, inplace), options)) is not None:
        return proxy
    return _drop("dropout", input, p, training, inplace, shared_dims, seed, generator)


@traceable
def dropout1d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Drop whole channels of an `[N, C, L]` or `[C, L]` tensor."""
    check_options("dropout1d", input, p, seed, generator)
    if input.dim() not in (2, 3):
        raise RuntimeError(f"dropout1d: input must have 2 or 3 dims, but has {input.dim()}")
    return _drop("dropout1d", input, p, training, inplace, (-1,), seed, generator)


@traceable
def dropout2d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Drop whole channels of an `[N, C, H, W]` tensor. As in torch, 3 dims are `[N, C, L]`."""
    return _drop("dropout2d", input, p, training, inplace, _CHANNELS, seed, generator)


@traceable
def dropout3d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Drop whole channels of an `[N, C, D, H, W]` or `[C, D, H, W]` tensor."""
    return _drop("dropout3d", input, p, training, inplace, _CHANNELS, seed, generator)


@traceable
def alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Dropout that keeps a zero mean and a unit variance, for networks with SELU."""
    return _drop("alpha_dropout", input, p, training, inplace, (), seed, generator)


@traceable
def feature_alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """`alpha_dropout` of whole channels of an `[N, C, ...]` tensor."""
    return _drop("feature_alpha_dropout", input, p, training, inplace, _CHANNELS, seed, generator)


@traceable
def dropout_mask(
    shape: Sequence[int],
    p: float,
    *,
    seed: Seed,
    shared_dims: Sequence[int] = (),
    device: torch.device | str | int | None = None,
) -> Tensor:
    """The mask that `dropout` applies with these arguments, as bools: True is kept.

    It is made on `device`; by default, that of a seed that is a tensor, or else torch's default.
    """
    check_p("dropout_mask", p)
    seed = seed_tensor("dropout_mask", seed, device)
    place = None if device is None else torch.device(device)
    return call("dropout_mask", seed, p, shape, shared_dims, place)


@traceable
def dropout_add(
    input: Tensor,
    residual: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    bias: Tensor | None = None,
    shared_dims: Sequence[int] = (),
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """`residual + dropout(input + bias)` in one pass, rounded once.

    One decision is shared along each dim of `input + bias` that is in `shared_dims`.
    """
    check_options("dropout_add", input, p, seed, generator)
    if is_idle(input, p, training):
        p, seed, generator = 0.0, 0, None
    seed = explicit_seed("dropout_add", input, seed, generator)
    return call("dropout_add", input, residual, bias, p, seed, generator, shared_dims)


# Stands for the dims after the channels, which are worked out only if there is dropping to do.
_CHANNELS = ...


def _drop(
    function: str,
    input: Tensor,
    p: float,
    training: bool,
    inplace: bool,
    shared_dims: Sequence[int] | EllipsisType,
    seed: Seed | None,
    generator: Generator | None,
) -> Tensor:
    check_options(function, input, p, seed, generator)
    if is_idle(input, p, training):
        return input
    if shared_dims is _CHANNELS:
        leading = 1 if function == "dropout3d" and input.dim() != 5 else 2
        if input.dim() < leading:
            raise RuntimeError(
                f"{function}: input of shape {tuple(input.shape)} has no channel dim"
            )
        shared_dims = tuple(range(leading, input.dim()))
    seed = explicit_seed(function, input, seed, generator)
    arguments = (input, p, shared_dims, "alpha" in function, seed, generator)
    if not inplace:
        return call("dropout", *arguments)
    call("dropout_", *arguments)
    return input
