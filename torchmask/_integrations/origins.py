"""Tells whose code a callable is, and whether a call is being recorded."""

import functools
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.autograd import forward_ad


def module_of(code: Any) -> str:
    """`functools.wraps` gives a wrapper the name of what it wraps, but not its globals."""
    code = function_in(code)
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__"))
    named = code if isinstance(code, type | BuiltinFunctionType) else type(code)
    return named.__module__ or "builtins"


def name_of(code: Any) -> str:
    code = function_in(code)
    return f"{module_of(code)}.{getattr(code, '__qualname__', type(code).__name__)}"


def name_of_forward(kind: Any) -> str:
    return name_of(kind.forward)


# Dynamo runs it, where tracing it would give the names of its own stand-ins.
name_of_forward._dynamo_marked_constant = True  # type: ignore[attr-defined]


def function_in(code: Any) -> Any:
    """The function behind a partial, a method or a property."""
    if isinstance(code, functools.partial):
        return function_in(code.func)
    return code.fget if isinstance(code, property) else getattr(code, "__func__", code)


def is_traced() -> bool:
    """A trace or a CUDA graph would replay, on other data, what the host decided from this data."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # Its import is slow.

    return bool(
        torch.jit.is_tracing()
        or get_proxy_mode()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
