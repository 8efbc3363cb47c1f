"""The rewrite of torch's six dropout modules."""

from collections.abc import Iterator

import torch
from torch.nn import Module

from torchmask import nn
from torchmask._integrations.classes import own_class
from torchmask._integrations.rewrite import ClassSwap, Request

_CLASSES = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__ if name != "DropPath"}


class Dropouts(ClassSwap):
    plural = "dropout modules"

    def classes(self) -> dict[type, type]:
        return _CLASSES

    def find(self, request: Request) -> Iterator[tuple[str, Module]]:
        for name, module in request.model.named_modules():
            if own_class(module) in _CLASSES or self.is_patched(module):
                yield name, module

    def apply(self, name: str, module: Module, request: Request) -> list[Module]:
        if not self.is_patched(module):
            vars(module)["_torchmask_was_stock"] = True  # For `__prepare_scriptable__`.
        return super().apply(name, module, request)

    def undo(self, module: Module) -> bool | str:
        # torch has no module that shares dims.
        return not getattr(module, "shared_dims", None) and super().undo(module)
