"""Changes the class of a live module, which FSDP2, accelerate or diffusers may have wrapped."""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torch_modules


class Extension:
    """The first base of a patched class that is made at run time. The stock class is the second."""

    _torchmask_stock: Any
    # A pickle cannot name such a class, so it names this function, which takes the stock class.
    _torchmask_new: Callable[[type], Any]

    @classmethod
    def _torchmask_extend(cls, stock: type, methods: dict[str, Any]) -> type:
        # Checkpoints record the name of the class.
        names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
        return type(stock.__name__, (cls, stock), names | methods | {"_torchmask_stock": stock})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = super().__reduce_ex__(max(protocol, 2))[2:]
        return self._torchmask_new, (self._torchmask_stock,), *state


def own_class(module: Module) -> type:
    """The module's class, less the subclass that FSDP2's `fully_shard` makes of it."""
    bases = type(module).__bases__
    fsdp = sys.modules.get("torch.distributed.fsdp")
    is_sharded = len(bases) == 2 and bases[0] is getattr(fsdp, "FSDPModule", None)
    return bases[1] if is_sharded else type(module)


def change_class(module: Module, new: type) -> None:
    """Make `new` the module's own class, and keep whatever was wrapped around the old one."""
    # A wrapper stores the bound `forward`, which would outlive the class.
    stored = [
        (attributes, name)
        for attributes in (vars(module), *_diffusers_wrappers(module))
        for name, value in attributes.items()
        if is_own_forward(module, value)
    ]
    current = type(module)
    if own_class(module) is not current:
        new = type(current.__name__, (current.__bases__[0], new), dict(vars(current)))
    module.__class__ = new
    for attributes, name in stored:
        attributes[name] = MethodType(type(module).forward, module)


def hides_forward(module: Module) -> bool:
    """Whether a wrapper holds the module's `forward` where `change_class` cannot replace it."""
    attributes = vars(module)
    held = [attributes.get("_old_forward", attributes.get("forward"))]  # The first is accelerate's.
    if held == [None]:
        return False
    held += [value for wrapper in _diffusers_wrappers(module) for value in wrapper.values()]
    return not any(is_own_forward(module, value) for value in held)


def _diffusers_wrappers(module: Module) -> list[dict[str, Any]]:
    return list(map(vars, getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())))


def global_hooks() -> list[Any]:
    return [
        *torch_modules._global_forward_pre_hooks.values(),
        *torch_modules._global_forward_hooks.values(),
        *torch_modules._global_backward_pre_hooks.values(),
        *torch_modules._global_backward_hooks.values(),
    ]


def is_watched(module: Module) -> bool:
    """Whether a hook or a wrapped `forward` expects the module to be called."""
    if (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    ):
        return True
    # Removing accelerate's hook leaves the module's own `forward` behind as an attribute.
    return "forward" in module.__dict__ and not is_own_forward(module, module.forward)


def is_own_forward(module: Module, value: Any) -> bool:
    return (
        isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    )
