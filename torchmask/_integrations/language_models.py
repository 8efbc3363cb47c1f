"""`skip_ignored_labels` for transformers' models. Importing this imports transformers.

The model gets a subclass of its own class. Hooks would not do, since peft calls `forward` itself.
"""

import functools
import inspect
import sys
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks
from transformers import PreTrainedModel

from torchmask._integrations.classes import change_class, own_class
from torchmask._integrations.labelled_logits import HeadCall
from torchmask._ops.modules import Dropout

_IGNORE_INDEX = -100
_ROW_WISE_MODULES = (nn.Linear, nn.Dropout, Dropout, nn.Identity, nn.ModuleDict, nn.ParameterDict)


class SkipsIgnoredLabels:
    """The first base of each patched class. The model's stock class is the second."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The patched class is made at run time, so a pickle says how to make it again.
        state = super().__reduce_ex__(max(protocol, 2))[2:]
        return _new_language_model, (_stock_class(self),), *state


def _new_language_model(stock: type) -> Any:
    return object.__new__(patched_class(stock))


_new_language_model.__module__ = "torchmask.nn"


def find(root: nn.Module) -> dict[str, nn.Module]:
    """The outermost models under `root` that take labels and have an output head, by name."""
    found: dict[str, nn.Module] = {}
    inside: set[nn.Module] = set()
    for name, module in root.named_modules():
        if (
            isinstance(module, PreTrainedModel)
            and module not in inside
            and "labels" in inspect.signature(type(module).forward).parameters
            and module.get_output_embeddings() is not None
        ):
            found[name] = module
            inside.update(module.modules())
    return found


def obstacle(model: Any) -> str | None:
    """Why the model's output head must be given every position."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        return "its output head is not a module"
    for module in head.modules():
        if own_class(module) not in _ROW_WISE_MODULES and not _is_row_wise_peft_layer(module):
            return f"its output head has a {type(module).__name__}"
    # These hooks would get the stand-in for the logits. Backward hooks, and DeepSpeed's forward
    # hooks, pass what they get through an autograd function, where it cannot be followed.
    parents = _modules_between(model, head)
    if (
        global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
        or any(module._backward_hooks or module._backward_pre_hooks for module in (head, *parents))
        or any(module._forward_hooks for module in parents)
    ):
        return "a hook expects all that its output head returns"
    return None


def _modules_between(model: nn.Module, head: nn.Module) -> list[nn.Module]:
    """The search is breadth first, since it runs at each step and a head lies near the root."""
    paths = deque([[model]])
    while paths:
        path = paths.popleft()
        for child in path[-1].children():
            if child is head:
                return path[1:]
            paths.append([*path, child])
    return []


def _is_row_wise_peft_layer(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    if peft is None:
        return False
    if isinstance(module, peft.tuners.lora.Linear):
        return not getattr(module, "lora_variant", None)
    return isinstance(module, peft.utils.ModulesToSaveWrapper)


@functools.cache
def patched_class(stock: Any) -> type:
    if issubclass(stock, SkipsIgnoredLabels):
        return cast(type, stock)

    # Trainer reads the signature of `forward`, and checkpoints record the name of the class.
    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        has_labels = len(args) > position or kwargs.get("labels") is not None
        # A wrapper, such as accelerate's for autocast, may still call this after `restore`.
        if self.training and has_labels and isinstance(self, SkipsIgnoredLabels):
            return _forward_on_labelled_positions(self, stock.forward, position, args, kwargs)
        return stock.forward(self, *args, **kwargs)

    position = list(inspect.signature(stock.forward).parameters).index("labels") - 1
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (SkipsIgnoredLabels, stock), {"forward": forward, **names})


def is_patched(module: nn.Module) -> bool:
    return SkipsIgnoredLabels in own_class(module).__bases__


def restore(model: nn.Module) -> None:
    if is_patched(model):
        change_class(model, _stock_class(model))


def _stock_class(model: Any) -> type:
    return own_class(model).__bases__[1]


@torch.compiler.disable(recursive=False)  # The model's own code is still compiled.
def _forward_on_labelled_positions(
    model: Any,
    stock_forward: Callable[..., Any],
    position: int,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    is_shifted = kwargs.get("shift_labels") is not None
    key = "shift_labels" if is_shifted else "labels"
    is_positional = not is_shifted and len(args) > position
    call = _begin(model, args[position] if is_positional else kwargs[key], is_shifted, kwargs)
    if call is None:
        return stock_forward(model, *args, **kwargs)
    if is_positional:
        args = (*args[:position], call.labels, *args[position + 1 :])
    else:
        kwargs = {**kwargs, key: call.labels}
    with call.intercepted():
        output = stock_forward(model, *args, **kwargs)
    return _resolve(call, output)


@torch.compiler.disable
def _begin(model: Any, labels: Any, is_shifted: bool, kwargs: dict[str, Any]) -> HeadCall | None:
    def warn(reason: str) -> None:
        warnings.warn(
            f"torchmask runs the output head of {type(model).__name__} on every position, "
            f"despite skip_ignored_labels: {reason}",
            stacklevel=1,
        )

    def give_up(reason: str) -> None:
        restore(model)  # Or each later step would run the head twice.
        warn(reason)

    if labels is None:
        return None
    if reason := obstacle(model) or _obstacle_in_call(labels):
        warn(reason)
        return None
    is_causal = model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
    ignore_index = kwargs.get("ignore_index", _IGNORE_INDEX)
    head = model.get_output_embeddings()
    return HeadCall(head, labels, is_causal and not is_shifted, ignore_index, give_up)


def _obstacle_in_call(labels: Any) -> str | None:
    if type(labels) is not Tensor or labels.is_meta or labels.is_nested or labels.dim() == 0:
        return "its labels are not a plain tensor of positions"
    if torch._C._are_functorch_transforms_active() or torch.is_inference_mode_enabled():
        return "it runs under a torch.func transform or in inference mode"
    if labels.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph cannot wait for the number of labels"
    return None


@torch.compiler.disable
def _resolve(call: HeadCall, output: Any) -> Any:
    if isinstance(output, dict):
        return type(output)(**{key: call.resolve(value) for key, value in output.items()})
    return tuple(map(call.resolve, output)) if type(output) is tuple else call.resolve(output)
