"""The rewrite of torch's six dropout modules. They keep their classes, which programs test for."""

import functools
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from torchmask import nn
from torchmask._integrations import classes
from torchmask._integrations.rewrites import Outcome

_OURS = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__ if name != "DropPath"}
_TORCHS = {ours: theirs for theirs, ours in _OURS.items()}


def apply(module: Module, *_: object) -> Outcome:
    attributes, ours = vars(module), _OURS.get(classes.own_class(module))
    if ours is None or "__reduce_ex__" in attributes:
        return []
    if classes.hides_forward(module):
        return classes.HIDDEN_FORWARD
    for holder, name in classes.places_of_forward(module) or [(attributes, "forward")]:
        holder[name] = classes._InstanceForward(classes._forward_as, module, ours)
    attributes["__reduce_ex__"] = functools.partial(_reduce_dropout, module)
    return [module]


def _reduce_dropout(module: Module, protocol: int) -> tuple[Any, ...]:
    """A copy is patched anew. A shallow one would otherwise follow the original's mode."""
    state = module.__getstate__()
    del state["__reduce_ex__"]
    if classes.is_own_forward(module, state.get("forward")):
        del state["forward"]
    return _new_dropout, (classes.own_class(module),), state


def _new_dropout(stock: type[Module]) -> Module:
    module = object.__new__(stock)
    apply(module)
    return module


_new_dropout.__module__ = "torchmask.nn"


def undo(module: Module) -> Outcome:
    attributes, kind = vars(module), classes.own_class(module)
    if not (kind in _TORCHS or "__reduce_ex__" in attributes) or attributes.get("shared_dims"):
        return []
    if classes.hides_forward(module):
        return classes.HIDDEN_FORWARD
    classes.change_class(module, _TORCHS.get(kind, kind))
    attributes.pop("__reduce_ex__", None)
    if isinstance(attributes.get("forward"), MethodType):
        del attributes["forward"]
    return [module]
