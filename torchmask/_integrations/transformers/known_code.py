"""Which code treats each token on its own, so that tokens may be dropped or laid out anew.

This goes by where code comes from. Whatever a program has added or replaced may mix positions, or
expect a tensor of the padded shape.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from torchmask._integrations.classes import hides_forward, is_own_forward, stock_class
from torchmask._integrations.origins import function_in, module_of, name_of

# The starts of the qualified names of the `forward` methods that are known.
_TORCHS = ["linear", "sparse.Embedding", "activation", "dropout.Dropout", "container", "module"]
_TORCHS += ["normalization.LayerNorm", "normalization.RMSNorm", "loss.CrossEntropyLoss"]
_LIGERS = ["rms_norm", "layer_norm", "swiglu", "geglu", "relu_squared", "model"]
_FORWARDS = (
    *(f"torch.nn.modules.{name}." for name in _TORCHS),
    *("torch.distributed.fsdp.", "torch.distributed.algorithms._checkpoint.", "torch._dynamo."),
    *("transformers.", "bitsandbytes.nn.", "torchmask._integrations.peft.", "peft.utils.other."),
    *("peft.tuners.lora.", "peft.tuners.ia3.", "peft.tuners.trainable_tokens.", "kernels."),
    *(f"liger_kernel.transformers.{name}." for name in _LIGERS),
)
_ACROSS_A_DIM = (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d, nn.GLU, nn.MultiheadAttention)
# Under `cast_lm_head_to_fp32`, TRL installs a `forward` and a hook from here, which only cast.
_GRPO_IN_FLOAT32 = "trl.trainer.grpo_trainer.GRPOTrainer.__init__.<locals>._cast_lm_head_to_fp32."
_HOOKS = (
    "torchmask._integrations.transformers.calls.",
    *("torch.distributed.fsdp.", "torch.utils.module_tracker."),
    "transformers.utils.output_capturing.",
    "transformers.modeling_utils.PreTrainedModel.enable_input_require_grads.",
    *("peft.peft_model.PeftModel._prepare_model_for_gradient", "peft.utils.other.prepare_model"),
    _GRPO_IN_FLOAT32,
)
# Known modules may call into these. torch-geometric puts its own `index_select` into torch.
_PACKAGES = (sys.stdlib_module_names - {"unittest"}) | {
    *("torch", "transformers", "peft", "bitsandbytes", "accelerate", "kernels", "torchmask"),
    *("huggingface_hub", "numpy", "packaging", "torch_geometric", "typing_extensions"),
    *("liger_kernel", "fla", "causal_conv1d", "mamba_ssm"),
}
# The names that functions in these modules read are followed.
_FOLLOWED = (
    *("transformers.models.", "transformers.masking_utils", "transformers.modeling_rope_utils"),
    *("transformers.modeling_layers", "transformers.activations", "transformers.pytorch_utils"),
    *("transformers.loss.", "transformers.integrations.", "torch.nn.modules."),
)


def library_of(code: Any) -> str:
    """For a warning."""
    package = module_of(code).partition(".")[0]
    return "the main script" if package == "__main__" else package


def is_token_wise(module: nn.Module) -> bool:
    kind = stock_class(module)
    if kind.__module__ == "torchmask.nn" and isinstance(module, nn.Dropout):
        return not module.shared_dims
    # A decorator is named for its own file. What it wraps is met later, by `Reach`.
    name = f"{kind.forward.__module__}.{getattr(kind.forward, '__qualname__', '')}"
    return name.startswith(_FORWARDS) and not issubclass(kind, _ACROSS_A_DIM)


def is_ligers(code: Any) -> bool:
    """Liger's norms and MLPs are per token. Its `forward` of a head model fuses the loss."""
    is_decorated = module_of(code).startswith("transformers.")
    name = name_of(inspect.unwrap(function_in(code)) if is_decorated else code)
    return name.startswith("liger_kernel.") and name.startswith(_FORWARDS)


def is_known_hook(hook: Any) -> bool:
    return name_of(hook).startswith(_HOOKS)


def unknown_watchers(module: nn.Module) -> Iterator[Any]:
    """The hooks, and the wrappers of its `forward`, that may expect every position."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    yield from (hook for hook in hooks if not is_known_hook(hook))
    yield from (*module._backward_pre_hooks.values(), *module._backward_hooks.values())
    # accelerate's usual wrapper moves tensors between devices, and torch.compile's changes nothing.
    wrappers = filter(None, map(vars(module).get, ("_hf_hook", "_diffusers_hook")))
    yield from (each for each in wrappers if type(each).__name__ != "AlignDevicesHook")
    if hides_forward(module) and "_orig_mod" not in module._modules:
        compiled = getattr(module.forward, "_torchdynamo_orig_callable", None)
        forward = vars(module).get("_old_forward", module.forward)
        if not (is_own_forward(module, compiled) or is_known_hook(forward) or is_ligers(forward)):
            yield forward


class Reach:
    """Follows the names that code reads, through classes and modules, to all that it may call.

    It remembers where it looked, and so can tell whether any of that has been replaced since.
    """

    def __init__(self) -> None:
        self._found: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._classes: dict[type, tuple[Mapping[str, Any], int]] = {}  # Each with its size.
        self._names: dict[Any, set[str]] = defaultdict(set)  # Those that each class's methods read.
        self._seen: set[tuple[int, Any]] = set()

    def is_unchanged(self) -> bool:
        is_same = all(space.get(name) is was for space, name, was in self._found.values())
        return is_same and all(len(space) == size for space, size in self._classes.values())

    def unknown_in_module(self, module: nn.Module) -> Iterator[Any]:
        """The callables from elsewhere that a call of this module may reach."""
        kind = stock_class(module)
        if kind not in self._names:
            yield from self._unknown_under({"forward"}, [], kind)
        for name in self._names[kind] & vars(module).keys():
            yield from self.unknown_in(vars(module)[name], kind)

    def unknown_in(self, code: Any, kind: Any = None) -> Iterator[Any]:
        """`kind` is the class of its `self`, if it is a method."""
        code = function_in(code)
        if not callable(code) or (id(code), kind) in self._seen:
            return
        self._seen.add((id(code), kind))
        if module_of(code).partition(".")[0] not in _PACKAGES:
            yield code
        yield from self.unknown_in(getattr(code, "__wrapped__", None), kind)
        if isinstance(code, nn.Module):  # The kernels package makes modules of functions.
            for cell in type(code).forward.__closure__ or ():
                yield from self.unknown_in(cell.cell_contents)
        elif isinstance(code, FunctionType) and module_of(code).startswith(_FOLLOWED):
            names = set(_names_in(code.__code__))
            self._names[kind] |= names - {"forward"}
            yield from self._unknown_under(names, [code.__globals__], kind)

    def _unknown_under(self, names: set[str], modules: list[Any], kind: Any) -> Iterator[Any]:
        for owner in kind.__mro__[:-1] if kind else ():
            space, _ = self._classes.setdefault(owner, (vars(owner), len(vars(owner))))
            for name in names & space.keys():
                self._found[id(owner), name] = space, name, space[name]
                yield from self.unknown_in(space[name], kind)
        for space in modules:  # It grows: `F.gelu` is two names, of which the first is a module.
            for name, value in [(name, space[name]) for name in names & space.keys()]:
                if isinstance(value, ModuleType) and all(vars(value) is not m for m in modules):
                    modules.append(vars(value))
                if callable(value) or isinstance(value, ModuleType):
                    self._found[id(space), name] = space, name, value
                if name.startswith("create_") and getattr(value, "__name__", name) != name:
                    yield value  # Another kind of mask is known code, but not the known model.
                yield from self.unknown_in(value)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else ()
