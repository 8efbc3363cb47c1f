"""Which modules treat each token on its own, so that tokens may be dropped or laid out anew.

This goes by where the code comes from. Whatever a user has added may mix positions, or expect a
tensor of the padded shape.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from torchmask._integrations.classes import (
    global_hooks,
    hides_forward,
    is_own_forward,
    is_watched,
    own_class,
)
from torchmask._ops.modules import Dropout

# Prefixes of the qualified names of functions.
_FORWARDS = (
    "torch.nn.modules.linear.",
    "torch.nn.modules.sparse.Embedding.",
    "torch.nn.modules.activation.",
    "torch.nn.modules.normalization.LayerNorm.",
    "torch.nn.modules.normalization.RMSNorm.",
    "torch.nn.modules.dropout.Dropout.",
    "torch.nn.modules.loss.CrossEntropyLoss.",
    "torch.nn.modules.container.",
    "torch.nn.modules.module.",
    "torch.distributed.fsdp.",
    "torch.distributed.algorithms._checkpoint.",
    "torch._dynamo.",
    "transformers.",
    "bitsandbytes.nn.",
    "torchmask._integrations.peft.",
    "peft.tuners.lora.",
    "peft.tuners.ia3.",
    "peft.tuners.trainable_tokens.",
    "peft.utils.other.",
)
# Others mix positions, as VeLoRA does, or depend on their places, as aLoRA does.
_LORA_VARIANTS = ("DoraLinearVariant", "DoraEmbeddingVariant")
_DECORATORS = ("torch", "transformers", "kernels", "peft", "torchmask", "typing_extensions")
_ACROSS_A_DIM = (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d, nn.GLU, nn.MultiheadAttention)
# Under `cast_lm_head_to_fp32`, TRL installs a `forward` and a hook from here, which only cast.
_GRPO_IN_FLOAT32 = "trl.trainer.grpo_trainer.GRPOTrainer.__init__.<locals>._cast_lm_head_to_fp32."
_HOOKS = (
    *("torch.distributed.fsdp.", "torch.utils.module_tracker.", "torchmask."),
    "transformers.utils.output_capturing.",
    "transformers.modeling_utils.PreTrainedModel.enable_input_require_grads.",
    *("peft.peft_model.PeftModel._prepare_model_for_gradient", "peft.utils.other.prepare_model"),
    _GRPO_IN_FLOAT32,
)


def obstacle(modules: Iterable[nn.Module]) -> str | None:
    """Why one of these modules, or one inside it, must be given every position in its place."""
    if not all(map(_is_known_hook, global_hooks())):
        return "a global module hook expects every position"
    everything = with_descendants(modules)
    for module in filter(is_watched, everything):
        if not _is_watched_harmlessly(module):
            name = own_class(module).__name__
            return f"a hook or a wrapped forward on its {name} expects every position"
    return _unknown_class_among(everything)


def obstacle_in_classes(modules: Iterable[nn.Module]) -> str | None:
    """The same, but for hooks, which come and go."""
    return _unknown_class_among(with_descendants(modules))


def with_descendants(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """This runs at every call, on thousands of modules, and `Module.modules` takes far longer."""
    found: list[nn.Module | None] = list(modules)
    for module in found:
        if module is not None:
            found += module._modules.values()
    return [module for module in found if module is not None]


def _unknown_class_among(modules: list[nn.Module]) -> str | None:
    for kind, module in dict(zip(map(type, modules), modules, strict=True)).items():
        is_known = _comes_from(type(module).forward, _FORWARDS)
        is_known = is_known and not issubclass(kind, _ACROSS_A_DIM)
        if kind is Dropout:
            is_known = not any(m.shared_dims for m in modules if type(m) is Dropout)
        if not is_known:
            return f"its {own_class(module).__name__} may mix positions"
    for module in modules:
        if module.__dict__.get("scale_grad_by_freq"):
            return "its embedding scales gradients by the frequency of each id"
        for variant in module.__dict__.get("lora_variant", {}).values():
            if type(variant).__name__ not in _LORA_VARIANTS:
                return f"its {type(variant).__name__} may mix positions"
    return None


def comes_from_transformers(function: Any) -> bool:
    """Libraries such as Liger and Unsloth replace functions inside transformers' classes."""
    return _comes_from(function, ("transformers.",))


def _comes_from(function: Any, prefixes: tuple[str, ...]) -> bool:
    """`functools.wraps` gives a user's wrapper the name of what it wraps, but not its globals."""
    if not _name_of(function).startswith(prefixes):
        return False
    while hasattr(function, "__wrapped__"):
        package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
        if package not in _DECORATORS:
            return False
        function = function.__wrapped__
    return True


def _name_of(function: Any) -> str:
    return f"{getattr(function, '__module__', None)}.{getattr(function, '__qualname__', None)}"


def _is_known_hook(hook: Any) -> bool:
    return _name_of(hook).startswith(_HOOKS)


def _is_watched_harmlessly(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    # accelerate's wrapper moves tensors between devices, and torch.compile's changes nothing.
    wrapper = type(vars(module).get("_hf_hook")).__name__
    forward = vars(module).get("forward")
    compiled = getattr(forward, "_torchdynamo_orig_callable", None)
    is_known = hasattr(module, "_orig_mod") or is_own_forward(module, compiled)
    is_known = is_known or _name_of(forward).startswith(_GRPO_IN_FLOAT32)
    return (
        all(map(_is_known_hook, hooks))
        and not (module._backward_pre_hooks or module._backward_hooks)
        and (is_known or not hides_forward(module))
        and wrapper in ("NoneType", "AlignDevicesHook")
        and "_diffusers_hook" not in vars(module)
    )
