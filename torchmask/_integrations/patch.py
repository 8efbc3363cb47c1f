"""Moves an existing model to torchmask, in place, by a list of rewrites.

The libraries that the rewrites serve are optional. A model can hold their modules only if the
program has imported them, so the code for each is imported only then.
"""

import functools
import warnings
from collections import defaultdict

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from torchmask._integrations.dropouts import Dropouts
from torchmask._integrations.geometric import GraphLayers
from torchmask._integrations.peft import LoraLayers
from torchmask._integrations.rewrite import Request, Rewrite
from torchmask._integrations.transformers import LanguageHeads, PackedModels

_REWRITES: list[Rewrite] = [
    LanguageHeads(),
    PackedModels(),
    LoraLayers(),
    GraphLayers(),
    Dropouts(),
]


def patch(
    model: Module,
    *,
    skip_ignored_labels: bool = False,
    skip_padding: bool = False,
    share_prefixes: bool = False,
) -> list[str]:
    """Make dropout modules, peft's LoRA layers and torch-geometric's layers ours, in place.

    The options spare a transformers model work that it does not need. With `skip_ignored_labels`,
    a language model that is training and is given `labels` runs its output head only on the
    positions that have a label, and returns no `logits`. With `skip_padding`, a model runs only on
    the positions that its `attention_mask` keeps. With `share_prefixes`, a causal model also runs
    just once the leading tokens that rows have in common.

    Returns the names of the modules that changed, and warns of those that it cannot serve.
    """
    options = {
        "skip_ignored_labels": skip_ignored_labels,
        "skip_padding": skip_padding or share_prefixes,
        "share_prefixes": share_prefixes,
    }
    request = Request(model, frozenset(name for name, is_on in options.items() if is_on))
    found, changed = set(), set()
    for rewrite in _REWRITES:
        outcome = rewrite.run(request)
        found |= {type(rewrite)} if outcome.found else set()
        changed.update(outcome.changed)
        for reason, names in outcome.declined.items():
            _warn(f"patch {_left(rewrite.plural, names)}: {reason}")
    if skip_ignored_labels and LanguageHeads not in found:
        _warn(
            "patch cannot skip ignored labels: it found no transformers model that takes "
            "labels and has an output head"
        )
    if options["skip_padding"] and PackedModels not in found:
        _warn("patch cannot skip padding: it found no transformers model")
    if not (
        found or request.options or any("_torchmask_options" in vars(m) for m in model.modules())
    ):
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
    changed, declined = [], defaultdict(list)
    for name, module in model.named_modules():
        outcome = next(filter(None, (rewrite.undo(module) for rewrite in _REWRITES)), False)
        if isinstance(outcome, str):
            declined[outcome].append(name)
            continue
        changed += [name] * outcome
        for attribute in [a for a in vars(module) if a.startswith("_torchmask_")]:
            del vars(module)[attribute]
    for reason, names in declined.items():
        _warn(f"unpatch {_left('modules', names)}: {reason}")
    return changed


@functools.cache
def _adopt_later_adapters() -> None:
    """A trainer that is given a `peft_config` adds its LoRA layers after `patch`."""

    def adopt(parent: Module, name: str, child: Module | None) -> None:
        reported = vars(parent).get("_torchmask_adopts")
        if reported is None or child is None:
            return
        outcome = LoraLayers().run(Request(child, frozenset(), reported), name)
        for layer in outcome.changed:
            Dropouts().run(Request(layer, frozenset()))
        for reason in outcome.declined.keys() - reported:
            reported.add(reason)
            _warn(f"patch left the new LoRA layer {name!r} and any like it as they are: {reason}")

    register_module_module_registration_hook(adopt)


def _left(plural: str, names: list[str]) -> str:
    example = repr(names[0]) if names[0] else "the model itself"
    return f"left {len(names)} {plural} as they are, such as {example}"


def _warn(message: str) -> None:
    warnings.warn(f"torchmask.{message}", stacklevel=3)
