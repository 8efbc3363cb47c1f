"""Calls an operator by name, by the cheapest path that its arguments allow."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchmask._runtime.loading import find_operator
from torchmask._runtime.tracing import pin_traced_sizes
from torchmask._runtime.type_checks import check_against_schema

# Arguments of these types cannot be or hold a DTensor.
_ORDINARY = frozenset(
    {Tensor, torch.nn.Parameter, torch.Size, type(None), bool, int, float, tuple, str}
)


def call(name: str, *args: Any) -> Tensor:
    if not is_dynamo_compiling() and _ORDINARY.issuperset(map(type, args)):
        operator = bare_operator(name)
        if torch._C._get_tracing_state():
            pin_traced_sizes(find_operator(name)._schema, args)
    elif any(type(arg) not in _ORDINARY and _holds_dtensor(arg) for arg in args):
        from torchmask._runtime import distributed

        operator = functools.partial(distributed.call, name)
    else:
        operator = find_operator(name)
    try:
        result: Tensor = operator(*args)
    except RuntimeError:
        check_against_schema(find_operator(name)._schema, args)
        raise
    return result


def call_for_pair(name: str, *args: Any) -> tuple[Tensor, Tensor]:
    first, second = call(name, *args)
    return first, second


class BadIndexError(IndexError, RuntimeError):
    """torch's scatters raise one type or the other, depending on the op and its input's shape."""


def call_indexed(name: str, *args: Any) -> Tensor:
    try:
        return call(name, *args)
    except IndexError as error:
        raise BadIndexError(*error.args) from None


@functools.cache
def bare_operator(name: str) -> Callable[..., Tensor]:
    """Without its Python wrapper, which takes a tenth of a small call. Dynamo cannot trace this."""
    operator: Callable[..., Tensor] = find_operator(name).op
    return operator


def _holds_dtensor(arg: object) -> bool:
    if isinstance(arg, list):
        return any(_holds_dtensor(item) for item in arg)
    # That module takes long to import, and nobody can have a DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(arg, module.DTensor)
