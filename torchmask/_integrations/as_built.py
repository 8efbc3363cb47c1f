"""Applies `patch`'s rewrites to each module as the program builds it, so that no call pays for it.

A layer is complete when it becomes another's child. A transformers model may never become one, and
is complete when it has run `post_init`. A model that `torch.load` returns has been through neither.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from torchmask._integrations import tally
from torchmask._integrations.dropouts import Dropouts
from torchmask._integrations.geometric import GraphLayers
from torchmask._integrations.peft import LoraLayers
from torchmask._integrations.rewrite import Request, Rewrite
from torchmask._integrations.transformers import LanguageHeads, PackedModels
from torchmask._integrations.transformers.holders import (
    model_class,
    obstacle_around,
    outer_modules,
    reads_every_position,
)

_OF_LAYERS: list[Rewrite] = [LoraLayers(), GraphLayers(), Dropouts()]
_FUSING = (LoraLayers, GraphLayers)
_OF_MODELS: list[Rewrite] = [LanguageHeads(), PackedModels()]
# The latest parent of each module, by the module's id. torch itself keeps no link to a parent.
_holder_of: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def patch_as_built(options: frozenset[str]) -> None:
    reported: set[str] = set()

    @functools.cache
    def follow_models(base: Any) -> None:
        post_init = base.post_init

        @functools.wraps(post_init)
        def patching(model: Module) -> None:
            post_init(model)
            # The outermost model decides, since its head may read what its body would skip.
            _restore(model)
            _apply(_OF_MODELS, Request(model, options, reported))

        base.post_init = patching

    def on_registration(parent: Module, name: str, child: Module | None) -> None:
        if child is not None:
            _apply(_OF_LAYERS, Request(child, options, reported))
        if options and isinstance(parent, model_class()):
            follow_models(model_class())
        if "skip_padding" in options and child is not None:
            _protect_padding(parent, child)

    register_module_module_registration_hook(on_registration)
    _on_load(lambda model: _apply(_OF_MODELS + _OF_LAYERS, Request(model, options, reported)))


def watch_as_built() -> dict[str, str]:
    """Changes nothing. The dict gets each flag that would help a module that the program builds."""
    advice = {}

    def on_registration(parent: Module, name: str, child: Module | None) -> None:
        for kind in _FUSING:
            if child is not None and any(kind().find(Request(child, frozenset()))):
                advice["--patch"] = f"would fuse its {kind.plural}"
        if isinstance(parent, model_class()):
            advice["--skip-padding"] = "would help its transformers model on padded batches"

    register_module_module_registration_hook(on_registration)
    return advice


def _on_load(visit: Callable[[Module], None]) -> None:
    """Visits a module that `torch.load` returns, alone or as an entry of a checkpoint's dict."""
    load = torch.load

    @functools.wraps(load)
    def visiting(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        for entry in loaded.values() if isinstance(loaded, dict) else [loaded]:
            if isinstance(entry, Module):
                visit(entry)
        return loaded

    torch.load = visiting


def _protect_padding(parent: Module, child: Module) -> None:
    """A model is patched before anything holds it, so what joins it later may undo that."""
    if isinstance(parent, model_class()):
        # A parent that is still being built will patch it again, with its own head in mind.
        if _is_packed(child) and child not in parent.children():
            _restore(child)
        return
    _holder_of[id(child)] = parent
    joining = outer_modules([child]) if model_class() else []
    if any(_is_packed(module) or reads_every_position(module) for module in joining):
        roots = [child]
        while (holder := _holder_of.get(id(roots[-1]))) is not None and holder not in roots:
            roots.append(holder)
        for model in filter(_is_packed, outer_modules(roots)):
            if reason := obstacle_around(model, roots):
                _restore(model)
                _report(PackedModels(), reason)


def _is_packed(module: Module) -> bool:
    return "skip_padding" in vars(module).get("_torchmask_options", ())


def _restore(model: Module) -> None:
    for inner in model.modules():
        if PackedModels().undo(inner):
            vars(inner).pop("_torchmask_options", None)


def _apply(rewrites: list[Rewrite], request: Request) -> None:
    for rewrite in rewrites:
        outcome = rewrite.run(request, type(request.model).__name__)
        if isinstance(rewrite, _FUSING):
            tally.fused[rewrite.plural] += len(outcome.changed)
        for reason in outcome.declined:
            _report(rewrite, reason)


def _report(rewrite: Rewrite, reason: str) -> None:
    if (message := f"left {rewrite.plural} as they are: {reason}") not in tally.declined:
        tally.declined[message] = None
        warnings.warn(f"torchmask {message}", stacklevel=1)
