"""Changes the class or the `forward` of a live module, which other libraries may have wrapped."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torch_modules

from torchmask._integrations.origins import name_of_forward

HIDDEN_FORWARD = "its forward was replaced by a wrapper that torchmask cannot see into"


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


class _InstanceForward(functools.partial[Any]):
    """A `forward` for one module, whose class stays as it is. It copies and pickles with it."""

    __module__ = "torchmask.nn"
    # TorchScript skips an instance's `forward` that is Module's own, and compiles the class's.
    __func__ = staticmethod(Module.forward)


def _forward_as(module: Module, ours: Any, input: Any) -> Any:
    """Runs one of torch's dropout modules as the class of that name in `torchmask.nn` would."""
    kind = type(module)  # The program may have replaced it, or its `forward`.
    if name_of_forward(kind) != f"torch.nn.modules.dropout.{ours.__name__}.forward":
        return kind.forward(module, input)
    return ours._drop(module, input)


_forward_as.__module__ = "torchmask.nn"


class Scratch(dict[Any, Any]):
    """What torchmask remembers about a module between calls. Copies and pickles get none of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def scratch_of(module: Module) -> Scratch:
    scratch = vars(module).get("_torchmask_scratch")
    if type(scratch) is not Scratch:
        scratch = vars(module)["_torchmask_scratch"] = Scratch()
    return scratch


def own_class(module: Module) -> type:
    """The module's class, less the subclasses that FSDP2 and parametrisations make of it."""
    kind = type(module)
    while kind.__bases__[0].__name__ == "FSDPModule" or (
        kind.__name__.startswith("Parametrized") and "__getstate__" in vars(kind)
    ):
        kind = kind.__bases__[-1]
    return kind


def stock_class(module: Module) -> Any:
    """That, less an `Extension`."""
    return vars(own_class(module)).get("_torchmask_stock") or own_class(module)


def change_class(module: Module, new: type) -> None:
    """Make `new` the module's own class, and keep whatever was wrapped around the old one."""
    places, old = places_of_forward(module), own_class(module)

    def rebuilt(kind: type) -> type:
        *mixins, base = kind.__bases__
        return new if kind is old else type(kind.__name__, (*mixins, rebuilt(base)), {**vars(kind)})

    module.__class__ = rebuilt(type(module))
    for attributes, name in places:  # A bound method would outlive its class.
        attributes[name] = MethodType(type(module).forward, module)


def places_of_forward(module: Module) -> list[tuple[dict[str, Any], str]]:
    """Where the module, or a wrapper of accelerate's or diffusers', has stored its `forward`."""
    wrappers = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    return [
        (attributes, name)
        for attributes in map(vars, (module, *wrappers))
        for name, value in attributes.items()
        if is_own_forward(module, value)
    ]


def hides_forward(module: Module) -> bool:
    """Whether a wrapper holds the module's `forward` where torchmask cannot replace it."""
    return "forward" in vars(module) and not any(
        attributes is not vars(module) or name in ("forward", "_old_forward")
        for attributes, name in places_of_forward(module)
    )


def is_own_forward(module: Module, value: Any) -> bool:
    if isinstance(value, functools.partial):
        return value.func is _forward_as and value.args[0] is module
    is_bound = isinstance(value, MethodType) and value.__self__ is module
    return is_bound and value.__func__ is type(module).forward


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
