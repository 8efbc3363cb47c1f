"""peft's LoRA linear layer on `lora_linear` and `lora_add`. Importing this imports peft.

At small batches a training step is bound by the host. So the code that runs at every forward reads
`_modules` and `_parameters` itself, where `Module.__getattr__` and peft's properties would take
several times as long.
"""

import warnings
from typing import Any, cast

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn import Identity, Linear, Module, Parameter
from torch.nn.modules import module as global_hooks
from transformers.pytorch_utils import Conv1D

from torchmask._integrations.classes import is_watched
from torchmask._ops.lora import lora_add, lora_linear
from torchmask._ops.modules import Dropout

_DROPOUTS = (Dropout, Identity, torch.nn.Dropout)
_PLAIN_TENSORS = (Parameter, Tensor)

# The weights of lora_A and lora_B, the bias of lora_B, the scaling and the dropout probability.
_Adapter = tuple[Tensor, Tensor, Tensor | None, float, float]


class FusedLora:
    """The forward pass of the patched layers. It comes before peft's class among their bases."""

    # `patch` sets these two. The layers of a model share the set, so that a reason is given once.
    _torchmask_name = "a LoRA layer"
    _torchmask_reported: set[str] | None = None

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.training and not (self._disable_adapters or self.merged_adapters):
            adapters = _obstacle_in_call(args, kwargs) or _active_adapters(self)
            if isinstance(adapters, str):
                _report(self, adapters)
            elif adapters:
                return _fused_forward(self._modules["base_layer"], adapters, x)
        return cast(Tensor, super().forward(x, *args, **kwargs))  # type: ignore[misc]


class _LoraLinear(FusedLora, lora.Linear):
    __module__ = "torchmask.nn"


REPLACEMENTS: dict[type, type] = {lora.Linear: _LoraLinear}


def obstacle(layer: Any) -> str | None:
    """Why one of the layer's adapters cannot be fused, whether it is active or not."""
    adapters = (_read_adapter(layer, name) for name in layer.lora_A)
    return next((adapter for adapter in adapters if isinstance(adapter, str)), None)


def _obstacle_in_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if args or kwargs:
        return "it is called with more than its input"
    if (
        global_hooks._global_forward_pre_hooks
        or global_hooks._global_forward_hooks
        or global_hooks._global_backward_pre_hooks
        or global_hooks._global_backward_hooks
    ):
        return "a global module hook expects lora_A and lora_B to be called"
    return None


def _active_adapters(layer: Any) -> list[_Adapter] | str:
    """The adapters to apply, or the reason why one of them cannot be fused."""
    active, present = layer._active_adapter, layer._modules["lora_A"]._modules
    adapters = []
    for name in (active,) if isinstance(active, str) else active:
        if name in present:
            adapter = _read_adapter(layer, name)
            if isinstance(adapter, str):
                return adapter
            adapters.append(adapter)
    return adapters


def _read_adapter(layer: Any, name: str) -> _Adapter | str:
    """The adapter, or the reason why it cannot be fused."""
    if name in layer.lora_variant:
        return f"it uses {type(layer.lora_variant[name]).__name__}"
    children = layer._modules
    a, b = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
    dropout = children["lora_dropout"]._modules[name]
    if is_watched(a) or is_watched(b) or is_watched(dropout):
        return "its lora_A, lora_B or dropout has a hook or a wrapped forward"
    if type(a) is not Linear or type(b) is not Linear:
        return f"its lora_A and lora_B are a {type(a).__name__} and a {type(b).__name__}"
    kind = type(dropout)
    if kind not in _DROPOUTS or (kind is Dropout and dropout.shared_dims):
        return f"its dropout is a {kind.__name__} that may not drop each element on its own"
    weight_a, bias_a = _weight_and_bias(a)
    weight_b, bias_b = _weight_and_bias(b)
    if bias_a is not None:
        return "its lora_A has a bias"
    p = dropout.p if kind is not Identity and dropout.training else 0.0
    return weight_a, weight_b, bias_b, layer.scaling[name], p


def _weight_and_bias(linear: Any) -> tuple[Tensor, Tensor | None]:
    parameters = linear._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return linear.weight, linear.bias  # DataParallel and FSDP1 make them plain attributes.


def _fused_forward(base: Module, adapters: list[_Adapter], x: Tensor) -> Tensor:
    if not (x.requires_grad or torch.compiler.is_compiling()) and x.is_inference():
        x = x.clone()  # Autograd cannot save an inference tensor. peft saves its dropped copy.
    result = None
    for a, b, bias_b, scaling, p in adapters:
        if result is None and (plain := _as_plain_linear(base)):
            result = lora_linear(x, *plain, a, b, scaling, p)
        else:
            result = lora_add(base(x) if result is None else result, x, a, b, scaling, p)
        if bias_b is not None:
            result = torch.add(result, bias_b, alpha=scaling).to(result.dtype)
    return cast(Tensor, result)


def _as_plain_linear(base: Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias for `F.linear`, if calling the base layer would do no more than that."""
    kind = type(base)
    if (kind is not Linear and kind is not Conv1D) or is_watched(base):
        return None
    weight, bias = _weight_and_bias(base)
    if type(weight) not in _PLAIN_TENSORS:
        return None
    return (weight if kind is Linear else weight.t()), bias


def _report(layer: FusedLora, reason: str) -> None:
    # Compiled code must not change the set, and warns once anyway, while it is traced.
    if not torch.compiler.is_compiling() and layer._torchmask_reported is not None:
        if reason in layer._torchmask_reported:
            return
        layer._torchmask_reported.add(reason)
    _warn(layer._torchmask_name, reason)


@torch.compiler.assume_constant_result  # Dynamo runs this, where tracing it would break the graph.
def _warn(name: str, reason: str) -> None:
    warnings.warn(
        f"torchmask runs peft's forward for {name!r} and any layer like it: {reason}", stacklevel=1
    )
