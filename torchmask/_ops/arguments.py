"""Arguments that several families share."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torchmask._runtime.type_checks import check_tensor

Value = bool | int | float | complex | Tensor

_NUMBERS = (int, float, torch.SymInt, complex, torch.SymFloat)


def split_value(function: str, name: str, value: Value) -> tuple[object, Tensor | None]:
    """Operators take a fill value as a number and an optional tensor."""
    if isinstance(value, Tensor):
        return 0, value
    return as_number(function, name, value, "a number or a tensor"), None


def as_number(function: str, name: str, value: Any, wanted: str = "a number") -> object:
    if isinstance(value, _NUMBERS):
        return value
    if getattr(value, "shape", None) == () and isinstance(number := value.item(), _NUMBERS):
        return number  # Of NumPy.
    raise TypeError(f"{function}: {name} must be {wanted}, not {value!r}")


def deliver(function: str, result: Tensor, out: Tensor | None) -> Tensor:
    """Gives `result` to the caller, through `out` if there is one."""
    if out is None:
        return result
    check_tensor(function, "out", out)
    if out.layout != torch.strided:
        raise RuntimeError(f"{function}: out must be a dense tensor, but has layout {out.layout}")
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(
            f"{function}: out must be {result.dtype} on {result.device}, "
            f"but is {out.dtype} on {out.device}"
        )
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{function}: out= is not differentiable, but an argument requires grad")
    if out.shape == result.shape:
        return out.copy_(result)
    if out.numel() > 0:
        warnings.warn(
            f"{function}: out has shape {tuple(out.shape)} and now has {tuple(result.shape)}",
            stacklevel=4,
        )
    # Resizing in place would spread a view over its neighbours, so `out` gets new memory.
    if out.is_conj() or out.is_neg():  # That memory must hold the values with their signs flipped.
        return out.set_(torch.empty_like(result)).copy_(result)  # type: ignore[call-overload, no-any-return]
    return out.set_(result)  # type: ignore[call-overload, no-any-return]
