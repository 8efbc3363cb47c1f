"""Moves an existing model's modules to torchmask by changing their classes, so that all else about
them stays as it is.

peft, bitsandbytes and transformers are optional. A model can hold their modules only if the program
has imported them, so the code for each is imported only then.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.torch_version import TorchVersion

from torchmask import nn
from torchmask._integrations.classes import change_class, hides_forward, own_class

_DROPOUTS = {
    getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__ if name != "DropPath"
}
_OLDEST_PEFT = "0.16"
_HIDDEN_FORWARD = "its forward was replaced by a wrapper that torchmask cannot see into"

# A module's name, the module, and either its class when patched or the reason why it has none.
_Plan = Iterator[tuple[str, torch.nn.Module, type | str]]


def patch(model: torch.nn.Module, *, skip_ignored_labels: bool = False) -> list[str]:
    """Make torch's six dropout modules and peft's LoRA linear layers use torchmask, in place.

    With `skip_ignored_labels`, a transformers language model that is training and is given `labels`
    runs its output head only on the positions that have a label, and returns no `logits`.

    Returns the names of the modules that changed, and warns of those that it cannot serve.
    """
    plans = {
        "language models": list(_plan_language_models(model)) if skip_ignored_labels else [],
        "LoRA layers": list(_plan_lora_layers(model)),
        "dropout modules": list(_plan_dropouts(model)),
    }
    if skip_ignored_labels and not plans["language models"]:
        warnings.warn(
            "torchmask.patch cannot skip ignored labels: it found no transformers model that takes "
            "labels and has an output head",
            stacklevel=2,
        )
    elif not (any(plans.values()) or any(map(_is_patched_language_model, model.modules()))):
        warnings.warn(
            "torchmask.patch found no dropout module and no LoRA layer to change. "
            "To fuse adapters, call it after get_peft_model.",
            stacklevel=2,
        )

    changed = set()
    reported: set[str] = set()
    for kind, plan in plans.items():
        declined = defaultdict(list)
        for name, module, new in plan:
            if new is own_class(module):
                continue
            if isinstance(new, str) or hides_forward(module):
                declined[new if isinstance(new, str) else _HIDDEN_FORWARD].append(name)
                continue
            change_class(module, new)
            changed.add(name)
            if kind == "LoRA layers":
                vars(module).update(_torchmask_name=name, _torchmask_reported=reported)
        for reason, names in declined.items():
            _warn_of("patch", kind, names, reason)
    return [name for name, _ in model.named_modules() if name in changed]


def unpatch(model: torch.nn.Module) -> list[str]:
    """Undo `patch`, in place, and return the names of the modules that changed.

    A `Dropout` with `shared_dims` stays, since torch has no such module.
    """
    originals = {ours: theirs for theirs, ours in (_DROPOUTS | _lora_classes()).items()}
    changed, declined = [], []
    for name, module in model.named_modules():
        if _is_patched_language_model(module):
            from torchmask._integrations.language_models import restore

            restore(module)
            changed.append(name)
        elif own_class(module) not in originals or getattr(module, "shared_dims", None):
            continue
        elif hides_forward(module):
            declined.append(name)
        else:
            change_class(module, originals[own_class(module)])
            vars(module).pop("_torchmask_name", None)
            vars(module).pop("_torchmask_reported", None)
            changed.append(name)
    if declined:
        _warn_of("unpatch", "modules", declined, _HIDDEN_FORWARD)
    return changed


def _warn_of(function: str, kind: str, names: list[str], reason: str) -> None:
    example = repr(names[0]) if names[0] else "the model itself"
    warnings.warn(
        f"torchmask.{function} left {len(names)} {kind} as they are, such as {example}: {reason}",
        stacklevel=3,
    )


def _with_their_own(replacements: dict[type, type]) -> dict[type, type]:
    """Also maps each patched class to itself, so that a second `patch` has nothing to warn of."""
    return replacements | {ours: ours for ours in replacements.values()}


def _plan_dropouts(model: torch.nn.Module) -> _Plan:
    classes = _with_their_own(_DROPOUTS)
    for name, module in model.named_modules():
        if own_class(module) in classes:
            yield name, module, classes[own_class(module)]


def _plan_lora_layers(model: torch.nn.Module) -> _Plan:
    peft = sys.modules.get("peft")
    if peft is None:
        return
    classes = _with_their_own(_lora_classes())
    for name, module in model.named_modules():
        if not isinstance(module, peft.tuners.lora.LoraLayer):
            continue
        kind = own_class(module)
        if not classes:
            yield name, module, f"it needs peft {_OLDEST_PEFT} or later, not {peft.__version__}"
        elif kind not in classes:
            yield name, module, f"it is a {kind.__module__}.{kind.__name__}"
        else:
            from torchmask._integrations.peft_lora import obstacle

            yield name, module, obstacle(module) or classes[kind]


def _lora_classes() -> dict[type, type]:
    peft = sys.modules.get("peft")
    if peft is None or TorchVersion(peft.__version__) < _OLDEST_PEFT:
        return {}
    from torchmask._integrations import peft_lora

    if not hasattr(sys.modules.get("peft.tuners.lora.bnb"), "Linear4bit"):
        return peft_lora.REPLACEMENTS
    from torchmask._integrations import bnb_lora

    return peft_lora.REPLACEMENTS | bnb_lora.REPLACEMENTS


def _plan_language_models(model: torch.nn.Module) -> _Plan:
    if "transformers.modeling_utils" not in sys.modules:
        return
    from torchmask._integrations.language_models import find, obstacle, patched_class

    for name, module in find(model).items():
        yield name, module, obstacle(module) or patched_class(own_class(module))


def _is_patched_language_model(module: torch.nn.Module) -> bool:
    # Until this is imported, by `patch` or by a pickle, no language model is patched.
    language_models = sys.modules.get("torchmask._integrations.language_models")
    return language_models is not None and language_models.is_patched(module)
