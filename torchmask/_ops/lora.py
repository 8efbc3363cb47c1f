"""Dropout that feeds a narrow linear layer, and the LoRA layers that are built on it."""

from typing import Any

import torch
from torch import Generator, Tensor

from torchmask._ops.randomness import Seed, check_options, explicit_seed, is_idle
from torchmask._runtime import flops
from torchmask._runtime.dispatch import call
from torchmask._runtime.tracing import traceable
from torchmask._runtime.type_checks import check_tensor


@traceable
def dropout_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    *,
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """`F.linear(dropout(input.to(weight.dtype)), weight, bias)`, saving no copy of the input.

    At the shapes of LoRA, with up to 64 output features, the dropped tensor never reaches memory.
    """
    options = _options("dropout_linear", input, p, training, seed, generator)
    check_tensor("dropout_linear", "weight", weight)
    if is_idle(input, p, training) and input.dtype == weight.dtype:  # Nothing to drop or to cast.
        return torch.nn.functional.linear(input, weight, bias)
    return call("dropout_linear", input, weight, bias, *options)


@traceable
def lora_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    scaling: float = 1.0,
    p: float = 0.0,
    training: bool = True,
    *,
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """`lora_add(F.linear(input, weight, bias), input, ...)` as one op, in which adding is free."""
    options = _options("lora_linear", input, p, training, seed, generator)
    return call("lora_linear", input, weight, bias, lora_a, lora_b, scaling, *options)


@traceable
def lora_add(
    base: Tensor,
    input: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    scaling: float = 1.0,
    p: float = 0.0,
    training: bool = True,
    *,
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """`base + scaling * F.linear(dropout_linear(input, lora_a, None, p), lora_b)`, in base's dtype.

    It serves a base layer that torchmask cannot compute, such as a quantised one. Beyond its
    arguments, autograd saves only the `[..., rank]` product and the seed.
    """
    options = _options("lora_add", input, p, training, seed, generator)
    return call("lora_add", base, input, lora_a, lora_b, scaling, *options)


def _options(
    function: str,
    input: Tensor,
    p: float,
    training: bool,
    seed: Seed | None,
    generator: Generator | None,
) -> tuple[Any, ...]:
    """The last arguments of each operator: p, autocast's dtype, the seed and the generator."""
    check_options(function, input, p, seed, generator)
    flops.register_if_counting()
    device = "cuda" if input.is_cuda else "cpu"
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if is_idle(input, p, training):
        return 0.0, autocast, None, None
    return p, autocast, explicit_seed(function, input, seed, generator), generator
