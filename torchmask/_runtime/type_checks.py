"""TypeErrors that name the argument."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def check_tensor(function: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}: {name} must be a tensor, not {type(value).__name__}")


def kind_of(parameter: torch.Argument) -> str:
    """Such as "Tensor", "int" or "List[int", optional or not. `type` would call a dtype an int."""
    kind = str(parameter.real_type).replace("Optional[", "").replace("SymInt", "int")
    return kind.rstrip("]")


def check_against_schema(schema: torch.FunctionSchema, args: tuple[Any, ...]) -> None:
    """The dispatcher reports a wrong type as a RuntimeError, and torch's functions a TypeError."""
    function = schema.name.removeprefix("torchmask::")
    for parameter, arg in zip(schema.arguments, args, strict=False):
        kind = kind_of(parameter)
        if arg is None and isinstance(parameter.type, torch.OptionalType):
            continue
        if kind == "Tensor":
            check_tensor(function, parameter.name, arg)
        elif kind == "int" and not hasattr(arg, "__index__"):
            raise TypeError(f"{function}: {parameter.name} must be an int, not {arg!r}") from None
        elif kind == "float" and not hasattr(arg, "__float__"):
            raise TypeError(f"{function}: {parameter.name} must be a number, not {arg!r}") from None
        elif kind == "str" and not isinstance(arg, str):
            raise ValueError(
                f"{function}: {parameter.name} must be a string, not {arg!r}"
            ) from None
        elif kind == "List[int" and not isinstance(arg, Sequence):
            raise TypeError(f"{function}: {parameter.name} must be a tuple, not {arg!r}") from None
