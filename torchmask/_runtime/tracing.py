"""What FX, `torch.export` and `torch.jit.trace` need in order to record a call."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import has_torch_function
from torch.utils import _pytree as pytree

from torchmask._runtime.type_checks import kind_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """In torch 2.11 the public function is also true under `torch.compile`, and the flag is not."""
    return bool(torch.compiler._is_exporting_flag if _HAS_FLAG else torch.compiler.is_exporting())


def traceable(function: _Function) -> _Function:
    """Lets FX record a public function as one call, as it does torch's."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        proxy = record_call(wrapper, args, kwargs)
        return function(*args, **kwargs) if proxy is None else proxy

    return public(cast(_Function, wrapper))


def public(function: _Function) -> _Function:
    """Gives a function the name under which a traced graph calls it."""
    function.__module__ = "torchmask"
    return function


def record_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """If an argument is a proxy, adds the call to FX's graph and returns its result's proxy."""
    given = (*args, *kwargs.values()) if kwargs else args
    # The search is slow, so the usual call avoids it. A list of tensors is a first argument.
    may_hold_proxy = has_torch_function(given) or not (args and isinstance(args[0], Tensor))
    if may_hold_proxy and not is_dynamo_compiling():
        for leaf in pytree.tree_leaves(given):
            if isinstance(leaf, Proxy):
                return cast(
                    Tensor, leaf.tracer.create_proxy("call_function", function, args, kwargs)
                )
    return None


def pin_traced_sizes(schema: torch.FunctionSchema, args: tuple[Any, ...]) -> None:
    """`jit.trace` follows a size as a tensor, but gives an operator its value as a constant. So the
    trace also gets a check that the size still has that value."""
    for parameter, arg in zip(schema.arguments, args, strict=False):
        if kind_of(parameter) in ("int", "List[int"):
            for size in arg if isinstance(arg, list | tuple) else [arg]:
                if isinstance(size, Tensor):
                    torch.ops.torchmask._check_traced_size(size, size.__index__(), schema.name)
