"""Moves an existing model to torchmask, in place."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from torchmask._integrations import tally
from torchmask._integrations.rewrites import ALL, HEADS, LORA, MODELS, Outcome, Request


def patch(
    model: Module,
    *,
    skip_ignored_labels: bool = False,
    skip_padding: bool = False,
    share_prefixes: bool = False,
    cuda_graphs: bool = False,
) -> list[str]:
    """Make dropout modules, peft's LoRA layers and torch-geometric's layers ours, in place.

    The options spare a transformers model work that it does not need. With `skip_ignored_labels`,
    a language model that is training and is given `labels` runs its output head only on the
    positions that have a label, and returns no `logits`. With `skip_padding`, a model runs only on
    the positions that its `attention_mask` keeps. With `share_prefixes`, a causal model also runs
    just once the leading tokens that rows have in common. With `cuda_graphs`, a batch that is too
    small to keep a GPU busy is replayed as a CUDA graph. Those two imply `skip_padding`.

    Returns the names of the modules that changed, and warns of those that it cannot serve.
    """
    _check_module("patch", model)
    options = {
        "skip_ignored_labels": skip_ignored_labels,
        "skip_padding": skip_padding or share_prefixes or cuda_graphs,
        "share_prefixes": share_prefixes,
        "cuda_graphs": cuda_graphs,
    }
    request = Request(model, frozenset(name for name, is_on in options.items() if is_on), set())
    changed = set()
    for rewrite in ALL:
        changed |= _changed_by("patch", rewrite.plural, rewrite.apply(request))
    found = {rewrite for rewrite in ALL if any(map(rewrite.matches, model.modules()))}
    if request.options and MODELS not in found:
        _warn("patch cannot skip padding or ignored labels: it found no transformers model")
    elif not (found - {HEADS, MODELS} or request.options or hasattr(model, "_torchmask_options")):
        _warn(
            "patch found no dropout module and no LoRA or graph layer to change. It will fuse "
            "adapters that are added later; to see their names, call it after get_peft_model."
        )
    _adopt_later_adapters()
    for module in model.modules():
        if module._modules:
            vars(module).setdefault("_torchmask_adopts", request.reported)
    return [name for name, module in model.named_modules() if module in changed]


def unpatch(model: Module) -> list[str]:
    """Undo `patch`, in place, and return the names of the modules that changed.

    A `Dropout` with `shared_dims` stays, since torch has no such module.
    """
    _check_module("unpatch", model)
    outcomes = []
    for name, module in model.named_modules():
        outcome = next(filter(None, (rewrite.undo(module) for rewrite in ALL)), [])
        outcomes.append((name, outcome))
        if not isinstance(outcome, str):
            for attribute in [a for a in vars(module) if a.startswith("_torchmask_")]:
                del vars(module)[attribute]
    changed = _changed_by("unpatch", "modules", outcomes)
    return [name for name, module in model.named_modules() if module in changed]


def _changed_by(function: str, plural: str, outcomes: Iterable[tuple[str, Outcome]]) -> set[Module]:
    """It warns of the modules that were left as they are, once for each reason."""
    changed, declined = set(), defaultdict(list)
    for name, outcome in outcomes:
        if isinstance(outcome, str):
            declined[outcome].append(repr(name) if name else "the model itself")
        else:
            changed.update(outcome)
    for reason, names in declined.items():
        tally.notes[f"left {plural} as they are: {reason}"] = None
        _warn(f"{function} left {len(names)} {plural} as they are, such as {names[0]}: {reason}", 1)
    return changed


@functools.cache
def _adopt_later_adapters() -> None:
    """A trainer that is given a `peft_config` adds its LoRA layers after `patch`."""

    def adopt(parent: Module, name: str, child: Module | None) -> None:
        reported = vars(parent).get("_torchmask_adopts")
        if reported is None or child is None:
            return
        for _, outcome in LORA.apply(Request(child, frozenset(), reported)):
            if isinstance(outcome, str) and outcome not in reported:
                reported.add(outcome)
                _warn(f"patch left the new LoRA layer {name!r} and its like as they are: {outcome}")

    register_module_module_registration_hook(adopt)


def _check_module(function: str, model: object) -> None:
    if not isinstance(model, Module):
        parts = getattr(model, "__dict__", {})
        held = [f"its .{name}" for name, part in parts.items() if isinstance(part, Module)]
        raise TypeError(
            f"torchmask.{function} takes a torch.nn.Module, not a {type(model).__name__}. "
            f"Pass {' or '.join(held) or 'the model itself'}."
        )


def _warn(message: str, depth: int = 0) -> None:
    warnings.warn(f"torchmask.{message}", stacklevel=3 + depth)
