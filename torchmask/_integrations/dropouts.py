"""The rewrite of torch's six dropout modules. They keep their classes, which programs test for."""

from types import MethodType

import torch
from torch.nn import Module

from torchmask import nn
from torchmask._integrations import classes
from torchmask._integrations.rewrites import Outcome

_OURS = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__ if name != "DropPath"}
_TORCHS = {ours: theirs for theirs, ours in _OURS.items()}


def apply(module: Module, *_: object) -> Outcome:
    attributes, ours = vars(module), _OURS.get(classes.own_class(module))
    if ours is None or "_torchmask_drops" in attributes:
        return []
    if classes.hides_forward(module):
        return classes.HIDDEN_FORWARD
    for holder, name in classes.places_of_forward(module) or [(attributes, "forward")]:
        holder[name] = classes._InstanceForward(classes._forward_as, module, ours)
    attributes["_torchmask_drops"] = True
    return [module]


def undo(module: Module) -> Outcome:
    attributes, kind = vars(module), classes.own_class(module)
    if not (kind in _TORCHS or "_torchmask_drops" in attributes) or attributes.get("shared_dims"):
        return []
    if classes.hides_forward(module):
        return classes.HIDDEN_FORWARD
    classes.change_class(module, _TORCHS.get(kind, kind))
    if isinstance(attributes.get("forward"), MethodType):
        del attributes["forward"]
    return [module]
