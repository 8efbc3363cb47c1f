"""peft's LoRA linear layer on `dropout_linear`. Importing this imports peft."""

from typing import Any, cast

import torch
from peft.tuners import lora
from torch import Tensor

from torchmask._ops.lora import dropout_linear
from torchmask._ops.modules import Dropout


def obstacle(layer: Any, adapter: str) -> str | None:
    """Why `dropout_linear` cannot stand in for this adapter's dropout and first linear."""
    if adapter in layer.lora_variant:
        return f"it uses {type(layer.lora_variant[adapter]).__name__}"
    first, dropout = layer.lora_A[adapter], layer.lora_dropout[adapter]
    if type(first) is not torch.nn.Linear:
        return f"its lora_A is a {type(first).__name__}"
    if type(dropout) not in (Dropout, torch.nn.Dropout, torch.nn.Identity):
        return f"its dropout is a {type(dropout).__name__}"
    return None


def _is_watched(module: torch.nn.Module) -> bool:
    """Whether something expects the module to be called: a hook, FSDP, or weight offloading."""
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return any(len(kind) > 0 for kind in hooks) or "forward" in module.__dict__


def _scaled(second: torch.nn.Module, hidden: Tensor, scaling: float) -> Any:
    """`second(hidden) * scaling`. Scaling the narrow side spares a pass over the wide one."""
    if type(second) is torch.nn.Linear and second.bias is None and not _is_watched(second):
        return second(hidden * scaling)
    return second(hidden) * scaling


class _LoraLinear(lora.Linear):
    __module__ = "torchmask.nn"

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        adapters = [name for name in self.active_adapters if name in self.lora_A]
        ordinary = self.training and not (args or kwargs or self.disable_adapters or self.merged)
        if not (ordinary and all(self._can_fuse(name) for name in adapters)):
            return cast(Tensor, super().forward(x, *args, **kwargs))

        result: Tensor = self.base_layer(x)
        dtype = result.dtype
        for name in adapters:
            first, dropout = self.lora_A[name], self.lora_dropout[name]
            p = getattr(dropout, "p", 0.0)
            hidden = dropout_linear(x, first.weight, first.bias, p, dropout.training)
            result = result + _scaled(self.lora_B[name], hidden, self.scaling[name])
        return result.to(dtype)

    def _can_fuse(self, adapter: str) -> bool:
        dropout = self.lora_dropout[adapter]
        return (
            obstacle(self, adapter) is None
            and not getattr(dropout, "shared_dims", ())
            and not _is_watched(dropout)
            and not _is_watched(self.lora_A[adapter])
        )
