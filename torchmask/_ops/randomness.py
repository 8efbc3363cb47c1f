"""The arguments that every op with dropout shares: p, seed and generator."""

import operator
import warnings

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from torchmask._runtime.seeds import draw_seed
from torchmask._runtime.type_checks import check_tensor

Seed = int | Tensor


def check_p(function: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{function}: p must lie between 0 and 1, but is {p}")


def check_options(
    function: str, input: Tensor, p: float, seed: Seed | None, generator: Generator | None
) -> None:
    check_tensor(function, "input", input)
    check_p(function, p)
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


def is_idle(input: Tensor, p: float, training: bool) -> bool:
    if not training or p == 0:
        return True
    # A tracer cannot ask whether a size that depends on data is 0.
    return not is_dynamo_compiling() and type(numel := input.numel()) is int and numel == 0


def explicit_seed(
    function: str, input: Tensor, seed: Seed | None, generator: Generator | None
) -> Tensor | None:
    """The caller's seed as a tensor, or None to have the operator draw one."""
    compiling = is_compiling()
    if seed is not None:
        # A CPU tensor reaches a kernel by value, but would keep a compiled graph from capture.
        return seed_tensor(function, seed, input.device if compiling else "cpu")
    if compiling and _memory_budget() < 1:
        source = input if generator is None else generator
        seed = draw_seed(source.device, generator)
        torch._dynamo.graph_break(
            msg="Under an activation_memory_budget below 1, backward may draw a seed again, so "
            "dropout's must come from outside its graph. For one graph, pass seed= as an input."
        )
        return seed
    return None


def _memory_budget() -> float:
    import torch._functorch.config

    return float(torch._functorch.config.activation_memory_budget)


def seed_tensor(function: str, seed: Seed, device: torch.device | str | int | None) -> Tensor:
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
