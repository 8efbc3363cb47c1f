"""Dropout that stores no mask: backward makes it again from the seed."""

import operator
import warnings
from collections.abc import Sequence
from types import EllipsisType

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from torchmask._runtime.dispatch import call
from torchmask._runtime.tracing import traceable
from torchmask._runtime.type_checks import check_tensor

Seed = int | Tensor


@traceable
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
    # defaults. Each takes a twentieth of a small call to pass, and _drop a tenth to run.
    unshared = isinstance(shared_dims, tuple) and not shared_dims
    if unshared and not inplace and seed is None and generator is None and not is_compiling():
        _check_options("dropout", input, p, seed, generator)
        return input if _is_idle(input, p, training) else call("dropout", input, p)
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
    _check_options("dropout1d", input, p, seed, generator)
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
    _check_p("dropout_mask", p)
    seed_tensor = _seed_tensor("dropout_mask", seed, device)
    place = None if device is None else torch.device(device)
    return call("dropout_mask", seed_tensor, p, shape, shared_dims, place)


@traceable
def dropout_add(
    input: Tensor,
    residual: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    bias: Tensor | None = None,
    seed: Seed | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """`residual + dropout(input + bias)` in one pass, rounded once."""
    _check_options("dropout_add", input, p, seed, generator)
    if _is_idle(input, p, training):
        p, seed, generator = 0.0, 0, None
    seed = _explicit_seed("dropout_add", input, seed, generator)
    return call("dropout_add", input, residual, bias, p, seed, generator)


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

    With up to 64 output features, as in LoRA, the dropped tensor never reaches memory.
    """
    _check_options("dropout_linear", input, p, seed, generator)
    if _is_idle(input, p, training):
        check_tensor("dropout_linear", "weight", weight)
        if input.dtype == weight.dtype:  # Nothing is dropped and nothing is cast.
            return torch.nn.functional.linear(input, weight, bias)
        p, seed, generator = 0.0, 0, None
    device = "cuda" if input.is_cuda else "cpu"
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    seed = _explicit_seed("dropout_linear", input, seed, generator)
    return call("dropout_linear", input, weight, bias, p, autocast, seed, generator)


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
    _check_options(function, input, p, seed, generator)
    if _is_idle(input, p, training):
        return input
    if shared_dims is _CHANNELS:
        leading = 1 if function == "dropout3d" and input.dim() != 5 else 2
        if input.dim() < leading:
            raise RuntimeError(
                f"{function}: input of shape {tuple(input.shape)} has no channel dim"
            )
        shared_dims = tuple(range(leading, input.dim()))
    seed = _explicit_seed(function, input, seed, generator)
    arguments = (input, p, shared_dims, "alpha" in function, seed, generator)
    if not inplace:
        return call("dropout", *arguments)
    call("dropout_", *arguments)
    return input


def _check_p(function: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{function}: p must lie between 0 and 1, but is {p}")


def _check_options(
    function: str, input: Tensor, p: float, seed: Seed | None, generator: Generator | None
) -> None:
    check_tensor(function, "input", input)
    _check_p(function, p)
    if generator is not None:
        _check_generator(function, seed, generator)


def _check_generator(function: str, seed: Seed | None, generator: Generator) -> None:
    if seed is not None:
        raise ValueError(f"{function}: pass a seed or a generator, not both")
    if not isinstance(generator, Generator):
        raise TypeError(f"{function}: generator must be a torch.Generator, not {generator!r}")
    if not is_dynamo_compiling() and torch._C._current_graph_task_id() != -1:
        warnings.warn(
            f"{function}: generator= is used during backward. Checkpointing restores only the "
            "default generators, so unless you restore this one, the gradient has another mask. "
            "Pass seed= instead.",
            stacklevel=2,
        )


def _is_idle(input: Tensor, p: float, training: bool) -> bool:
    if not training or p == 0:
        return True
    # A tracer cannot ask whether a size that depends on data is 0.
    return not is_dynamo_compiling() and type(numel := input.numel()) is int and numel == 0


def _explicit_seed(
    function: str, input: Tensor, seed: Seed | None, generator: Generator | None
) -> Tensor | None:
    """The caller's seed as a tensor, or None to have the operator draw one."""
    compiling = is_compiling()
    if seed is not None:
        # A CPU tensor reaches a kernel by value, but would keep a compiled graph from capture.
        return _seed_tensor(function, seed, input.device if compiling else "cpu")
    if compiling and _memory_budget() < 1:
        source = input if generator is None else generator
        seed = torch.randint(-(2**63), 2**63 - 1, (), generator=generator, device=source.device)
        torch._dynamo.graph_break(
            msg="Under an activation_memory_budget below 1, backward may draw a seed again, so "
            "dropout's must come from outside its graph. For one graph, pass seed= as an input."
        )
        return seed
    return None


def _memory_budget() -> float:
    import torch._functorch.config

    return float(torch._functorch.config.activation_memory_budget)


def _seed_tensor(function: str, seed: Seed, device: torch.device | str | int | None) -> Tensor:
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64 or seed.numel() != 1:
            raise ValueError(
                f"{function}: a seed tensor must hold one int64, but has dtype {seed.dtype} and "
                f"shape {tuple(seed.shape)}"
            )
        return seed
    if not isinstance(seed, (int, torch.SymInt)):
        if not hasattr(seed, "__index__"):
            raise TypeError(f"{function}: seed must be an int or a tensor, not {seed!r}")
        seed = operator.index(seed)
    if not -(2**63) <= seed < 2**63:
        seed = (seed + 2**63) % 2**64 - 2**63
        if is_compiling():
            tensor: Tensor = _opaque_full(torch.empty((), dtype=torch.int64, device=device), seed)
            return tensor
    return torch.full((), seed, dtype=torch.int64, device=device)


@torch.library.custom_op("torchmask::_opaque_full", mutates_args=())
def _opaque_full(like: Tensor, value: int) -> Tensor:
    """Keeps the arithmetic behind `value` in Python. In Inductor's kernels it overflows."""
    return torch.full_like(like, value)


_opaque_full.register_fake(lambda like, value: torch.empty_like(like))
