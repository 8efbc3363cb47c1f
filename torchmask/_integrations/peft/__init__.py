"""The rewrite of peft's LoRA layers. Only the other modules of this package import peft."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.torch_version import TorchVersion

from torchmask._integrations.classes import own_class
from torchmask._integrations.rewrite import ClassSwap, Request

_OLDEST = "0.16"


class LoraLayers(ClassSwap):
    plural = "LoRA layers"

    def classes(self) -> dict[type, type]:
        peft = sys.modules.get("peft")
        if peft is None or TorchVersion(peft.__version__) < _OLDEST:
            return {}
        from torchmask._integrations.peft import lora

        if not hasattr(sys.modules.get("peft.tuners.lora.bnb"), "Linear4bit"):
            return lora.CLASSES
        from torchmask._integrations.peft import bnb

        return lora.CLASSES | bnb.CLASSES

    def find(self, request: Request) -> Iterator[tuple[str, Module]]:
        layer = getattr(sys.modules.get("peft.tuners.lora"), "LoraLayer", ())
        return ((name, m) for name, m in request.model.named_modules() if isinstance(m, layer))

    def obstacle(self, module: Any, request: Request) -> str | None:
        kind, classes = own_class(module), self.classes()
        if not classes:
            return f"it needs peft {_OLDEST} or later, not {sys.modules['peft'].__version__}"
        if kind not in classes and not self.is_patched(module):
            return f"it is a {kind.__module__}.{kind.__name__}"
        from torchmask._integrations.peft.lora import obstacle

        return obstacle(module, module.lora_A) or super().obstacle(module, request)

    def apply(self, name: str, module: Module, request: Request) -> list[Module]:
        if changed := super().apply(name, module, request):
            vars(module).update(_torchmask_name=name, _torchmask_reported=request.reported)
        return changed
