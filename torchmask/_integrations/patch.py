"""Moves an existing model's modules to torchmask by changing their classes, so that all else about
them stays as it is."""

import sys
import warnings

import torch

from torchmask import nn

_DROPOUTS = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__}


def patch(model: torch.nn.Module) -> list[str]:
    """Make torch's six dropout modules and peft's LoRA linear layers use torchmask, in place.

    Returns the names of the modules that changed.
    """
    replacements = _replacements()
    changed = []
    declined: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if reason := _why_not_lora(module):
            declined.setdefault(reason, []).append(name)
        elif type(module) in replacements:
            module.__class__ = replacements[type(module)]
            changed.append(name)
    for reason, names in declined.items():
        warnings.warn(
            f"torchmask.patch left {len(names)} LoRA layers as they are, such as {names[0]!r}: "
            f"{reason}",
            stacklevel=2,
        )
    return changed


def unpatch(model: torch.nn.Module) -> list[str]:
    """Undo `patch`, in place, and return the names of the modules that changed.

    A `Dropout` with `shared_dims` stays, since torch has no such module.
    """
    originals = {ours: theirs for theirs, ours in _replacements().items()}
    changed = []
    for name, module in model.named_modules():
        if type(module) in originals and not getattr(module, "shared_dims", ()):
            module.__class__ = originals[type(module)]
            changed.append(name)
    return changed


def _replacements() -> dict[type, type]:
    if "peft" not in sys.modules:  # Then no model has a LoRA layer.
        return _DROPOUTS
    from torchmask._integrations import peft_lora

    return {**_DROPOUTS, peft_lora.lora.Linear: peft_lora._LoraLinear}


def _why_not_lora(module: torch.nn.Module) -> str | None:
    """For a LoRA layer that cannot be served, the reason."""
    if "peft" not in sys.modules:
        return None
    from torchmask._integrations import peft_lora

    if not isinstance(module, peft_lora.lora.LoraLayer) or isinstance(
        module, peft_lora._LoraLinear
    ):
        return None
    if type(module) is not peft_lora.lora.Linear:
        return f"it is a {type(module).__module__}.{type(module).__name__}"
    return next(filter(None, (peft_lora.obstacle(module, name) for name in module.lora_A)), None)
