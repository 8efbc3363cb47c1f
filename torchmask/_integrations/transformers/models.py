"""The class of a patched model, which is a subclass of its own that is made at run time.

Hooks would not do, since peft calls `forward` itself.
"""

import functools
import inspect
from typing import Any

from torch.nn import Module

from torchmask._integrations.classes import Extension, change_class, hides_forward, own_class
from torchmask._integrations.transformers import calls
from torchmask._runtime.tracing import is_exporting


def _new_language_model(stock: type) -> Any:
    return object.__new__(_patched_class(stock))


_new_language_model.__module__ = "torchmask.nn"


class Patched(Extension):
    _torchmask_new = staticmethod(_new_language_model)
    # `add_options` sets this, but a model that 0.2.0 stored lacks it.
    _torchmask_options = frozenset({"skip_ignored_labels"})


def is_patched(module: Module) -> bool:
    return Patched in own_class(module).__bases__


def has_inner_wrapper(model: Module) -> bool:
    return "_torchmask_wrapper" in vars(model)


def add_options(model: Any, options: frozenset[str]) -> bool:
    """Returns whether any of them is new to the model."""
    attributes = vars(model)
    if is_patched(model):
        if options <= model._torchmask_options:
            return False
        options |= model._torchmask_options
    else:
        # A trainer such as TRL's has replaced `forward`. Its replacement now runs inside ours.
        if hides_forward(model):
            attributes["_torchmask_wrapper"] = attributes.pop("forward")
        change_class(model, _patched_class(own_class(model)))
    attributes["_torchmask_options"] = options
    return True


def restore(model: Any) -> bool:
    """Returns whether the model was patched."""
    if not is_patched(model):
        return False
    change_class(model, model._torchmask_stock)
    if has_inner_wrapper(model):
        vars(model).setdefault("forward", vars(model)["_torchmask_wrapper"])
    return True


@functools.cache
def _patched_class(stock: Any) -> type:
    signature = inspect.signature(stock.forward)
    _, *names = (p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD)

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = self.__dict__.get("_torchmask_wrapper") or functools.partial(stock.forward, self)
        named = dict(zip(names, args, strict=False))
        # A wrapper, such as accelerate's for autocast, may still call this after `restore`.
        if (
            not isinstance(self, Patched)
            or len(named | kwargs) != len(args) + len(kwargs)  # Stock will raise a TypeError.
            or is_exporting()
            or not calls.may_gain(self, named | kwargs)
        ):
            return inner(*args, **kwargs)
        return calls.run(self, inner, named | kwargs)

    # Trainer reads the signature. accelerate's unwrap_model would follow `__wrapped__` past this.
    del forward.__wrapped__
    forward.__signature__ = signature  # type: ignore[attr-defined]
    return Patched._torchmask_extend(stock, {"forward": forward})
