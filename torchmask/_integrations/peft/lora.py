"""peft's LoRA linear layer on `lora_linear` and `lora_add`. Importing this imports peft.

At small batches a training step is bound by the host. So the code that runs at every forward reads
`_modules` and `_parameters` itself, where `Module.__getattr__` and peft's properties would take
several times as long.
"""

import importlib
import sys
import warnings
from collections.abc import Iterable
from typing import Any, Literal, cast

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn import Identity, Linear, Module, Parameter
from transformers.pytorch_utils import Conv1D

from torchmask._integrations import classes, dropouts, tally
from torchmask._integrations.checkpoints import as_in_first_run
from torchmask._integrations.classes import global_hooks, is_watched
from torchmask._integrations.origins import name_of_forward
from torchmask._integrations.rewrites import Outcome, Request
from torchmask._ops.lora import lora_add, lora_linear
from torchmask._ops.modules import Dropout

_DROPOUTS = (Dropout, Identity, torch.nn.Dropout)
_LIBRARIES = ("torch.nn.", "torchmask.", "peft.", "transformers.")
_PLAIN_TENSORS = (Parameter, Tensor)
_REALS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


_Path = Literal["peft", "fused", "fused with base"]


class FusedLora:
    """The forward pass of the patched layers. It comes before peft's class among their bases."""

    _peft_class: type
    # `patch` sets these two. The layers of a model share the set, so that a reason is given once.
    _torchmask_name = "a LoRA layer"
    _torchmask_reported: set[str] | None = None
    # Whether peft's layer, under CUDA's autocast, leaves its sum in the promoted dtype.
    _promotes_under_autocast = False

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        adapters, path = _active_adapters(self), "peft"
        if adapters:
            has_more = bool(args or kwargs)
            path = as_in_first_run(
                self, (adapters, has_more), lambda: _choose_path(self, adapters, x, has_more)
            )
        if path == "peft":
            return cast(Tensor, super().forward(x, *args, **kwargs))  # type: ignore[misc]
        tally.count("fused", "of LoRA layers")
        return _fused_forward(self, adapters, path == "fused with base", x)


class _LoraLinear(FusedLora, lora.Linear):
    __module__ = "torchmask.nn"
    _peft_class = lora.Linear


CLASSES: dict[type, type] = {lora.Linear: _LoraLinear}


def _classes() -> dict[type, type]:
    """The patched class for each stock one."""
    if not hasattr(sys.modules.get("peft.tuners.lora.bnb"), "Linear4bit"):
        return CLASSES
    return CLASSES | dict(importlib.import_module("torchmask._integrations.peft.bnb").CLASSES)


def apply(layer: Any, name: str, request: Request) -> Outcome:
    kind, is_patched = classes.own_class(layer), isinstance(layer, FusedLora)
    if kind not in _classes() and not is_patched:
        return f"it is a {kind.__module__}.{kind.__name__}"
    if reason := _obstacle(layer, layer.lora_A):
        return reason
    if not is_patched:
        if classes.hides_forward(layer):
            return classes.HIDDEN_FORWARD
        classes.change_class(layer, _classes()[kind])
        vars(layer).update(
            _torchmask_name=name or "a LoRA layer", _torchmask_reported=request.reported
        )
    # A call that falls back to peft's forward must draw the mask that a fused one would.
    changed = [dropout for dropout in layer.lora_dropout.values() if dropouts.apply(dropout)]
    return changed if is_patched else [layer, *changed]


def undo(layer: Module) -> Outcome:
    if not isinstance(layer, FusedLora):
        return []
    if classes.hides_forward(layer):
        return classes.HIDDEN_FORWARD
    classes.change_class(layer, classes.own_class(layer).__bases__[-1])
    return [layer]


def _obstacle(layer: Any, adapters: Iterable[str]) -> str | None:
    """Why one of these adapters of the layer cannot be fused."""
    for name in adapters:
        if name in layer.lora_variant:
            return f"it uses {type(layer.lora_variant[name]).__name__}"
        a, b, dropout = _parts(layer, name)
        if is_watched(a) or is_watched(b) or is_watched(dropout):
            return "its lora_A, lora_B or dropout has a hook or a wrapped forward"
        if type(a) is not Linear or type(b) is not Linear:
            return f"its lora_A and lora_B are a {type(a).__name__} and a {type(b).__name__}"
        kind = type(dropout)
        if kind not in _DROPOUTS or (kind is Dropout and dropout.shared_dims):
            return f"its dropout is a {kind.__name__} that may not drop each element on its own"
        if _has_other_forward(Linear) or _has_other_forward(kind):
            return "the forward of Linear, or of its dropout's class, was replaced"
        weight, bias = _weight_and_bias(a)
        if bias is not None or weight.dtype not in _REALS:
            return "its lora_A has a bias, or a dtype of 8 bits"
        scaling = layer.scaling[name]
        if isinstance(scaling, Tensor) and scaling.numel() != 1:
            return "its scaling is not one number"
    return None


def _active_adapters(layer: Any) -> tuple[str, ...]:
    if layer._disable_adapters or layer.merged_adapters:
        return ()
    active, present = layer._active_adapter, layer._modules["lora_A"]._modules
    return tuple(n for n in ([active] if isinstance(active, str) else active) if n in present)


def _choose_path(layer: Any, adapters: Iterable[str], x: Tensor, has_more_arguments: bool) -> _Path:
    if not layer.training:
        tally.count_stock("LoRA layers", "they are in evaluation mode")
        return "peft"
    if reason := _obstacle_in_call(layer, x, has_more_arguments) or _obstacle(layer, adapters):
        _report(layer, reason)
        return "peft"
    is_plain = _is_plain_linear(layer._modules["base_layer"])
    return "fused with base" if is_plain else "fused"


def _obstacle_in_call(layer: Any, x: Tensor, has_more_arguments: bool) -> str | None:
    if _has_other_forward(layer._peft_class):
        return "the forward of peft's class was replaced"
    if has_more_arguments:
        return "it is called with more than its input"
    if x.is_nested or x.layout is not torch.strided or x.dtype not in _REALS:
        return "its input is not a dense tensor of 16 bits or more"
    if global_hooks():
        return "a global module hook expects lora_A and lora_B to be called"
    return None


def _parts(layer: Any, adapter: str) -> tuple[Any, Any, Any]:
    children = layer._modules
    return (
        children["lora_A"]._modules[adapter],
        children["lora_B"]._modules[adapter],
        children["lora_dropout"]._modules[adapter],
    )


def _weight_and_bias(linear: Any) -> tuple[Tensor, Tensor | None]:
    parameters = linear._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return linear.weight, linear.bias  # DataParallel and FSDP1 make them plain attributes.


def _is_plain_linear(base: Module) -> bool:
    """Whether calling the base layer would do no more than `F.linear` does."""
    if (type(base) is not Linear and type(base) is not Conv1D) or is_watched(base):
        return False
    weight = _weight_and_bias(base)[0]
    is_plain = type(weight) in _PLAIN_TENSORS and weight.dtype in _REALS
    return is_plain and not _has_other_forward(type(base))


def _has_other_forward(kind: type) -> bool:
    return not name_of_forward(kind).startswith(_LIBRARIES)


def _fused_forward(layer: Any, adapters: Iterable[str], fuses_base: bool, x: Tensor) -> Tensor:
    if not (x.requires_grad or torch.compiler.is_compiling()) and x.is_inference():
        x = x.clone()  # Autograd cannot save an inference tensor. peft saves its dropped copy.
    base = layer._modules["base_layer"]
    result = None if fuses_base else base(x)
    if result is not None and layer._promotes_under_autocast and torch.is_autocast_enabled():
        result = result.to(torch.promote_types(result.dtype, torch.get_autocast_dtype("cuda")))
    for name in adapters:
        lora_a, lora_b, dropout = _parts(layer, name)
        a, (b, bias_b) = _weight_and_bias(lora_a)[0], _weight_and_bias(lora_b)
        p = dropout.p if type(dropout) is not Identity and dropout.training else 0.0
        scaling = layer.scaling[name]
        if isinstance(scaling, Tensor):  # It may change in a compiled graph, or need a gradient.
            b = b * scaling.reshape(())
            bias_b = None if bias_b is None else bias_b * scaling.reshape(())
            scaling = 1.0
        if result is None:
            weight, bias = _weight_and_bias(base)
            weight = weight if type(base) is Linear else weight.t()
            result = lora_linear(x, weight, bias, a, b, scaling, p)
        else:
            result = lora_add(result, x, a, b, scaling, p)
        if bias_b is not None:
            result = torch.add(result, bias_b, alpha=scaling).to(result.dtype)
    return cast(Tensor, result)


def _report(layer: FusedLora, reason: str) -> None:
    tally.count_stock("LoRA layers", reason)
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
