"""The class of a patched model, which is a subclass of its own that is made at run time.

Hooks would not do, since peft calls `forward` itself. TRL's trainers and accelerate *replace* a
head model's `forward` by a method of the instance, before `patch` or after it. A replacement may
call the body itself, so it is wrapped to tell the body which positions have labels.
"""

import functools
import inspect
import weakref
from types import MethodType
from typing import Any

from torch.nn import Module

from torchmask._integrations.classes import Extension, change_class, own_class
from torchmask._integrations.transformers import calls, verified
from torchmask._runtime.tracing import is_exporting


def _new_language_model(stock: type) -> Any:
    model: Any = object.__new__(_patched_class(stock))
    # The stored state replaces this, unless 0.2.0 stored it.
    vars(model)["_torchmask_options"] = frozenset({"skip_ignored_labels"})
    return model


_new_language_model.__module__ = "torchmask.nn"


class Patched(Extension):
    _torchmask_new = staticmethod(_new_language_model)
    # A model that is built by `type(patched)(config)` has this class, but no options.
    _torchmask_options: frozenset[str] = frozenset()

    def __getstate__(self) -> Any:
        """Always stores the options, since a state without them stands for a model of 0.2.0."""
        state: Any = super().__getstate__()
        return state | {"_torchmask_options": self._torchmask_options}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "forward":
            _wrap_replacement(self)


def is_patched(module: Module) -> bool:
    return Patched in own_class(module).__bases__


def replacement_of(model: Any) -> Any:
    """The function that replaces a head model's `forward`, or None."""
    forward = vars(model).get("forward")
    is_method = isinstance(forward, MethodType) and forward.__self__ is model
    if not is_method or verified.body_of(model) is model:
        return None
    return None if forward.__func__ is type(model).forward else forward.__func__


def add_options(model: Any, options: frozenset[str]) -> bool:
    """Returns whether any of them is new to the model."""
    if is_patched(model):
        if options <= model._torchmask_options:
            return False
        options |= model._torchmask_options
    else:
        change_class(model, _patched_class(own_class(model)))
    vars(model)["_torchmask_options"] = options
    _wrap_replacement(model)
    return True


def restore(model: Any) -> bool:
    """Returns whether the model was patched."""
    if not is_patched(model):
        return False
    if (replacement := replacement_of(model)) in _wrappers:
        vars(model)["forward"] = MethodType(replacement.__wrapped__, model)
    change_class(model, model._torchmask_stock)
    return True


# The functions that `_wrap_replacement` made. `functools.wraps` would copy a mark on them.
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


def _wrap_replacement(model: Any) -> None:
    replacement = replacement_of(model)
    if (
        not replacement
        or replacement in _wrappers
        or "skip_padding" not in model._torchmask_options
    ):
        return
    names = _positional_names(model._torchmask_stock)

    @functools.wraps(replacement)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(replacement, self, *args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        return calls.run_replacement(self, call, arguments) if _serves(self, arguments) else call()

    _wrappers.add(forward)
    vars(model)["forward"] = MethodType(forward, model)


@functools.cache
def _patched_class(stock: Any) -> type:
    names = _positional_names(stock)

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        is_malformed = len(arguments) != len(args) + len(kwargs)  # Stock will raise a TypeError.
        if is_malformed or not _serves(self, arguments):
            return stock.forward(self, *args, **kwargs)
        return calls.run(self, functools.partial(stock.forward, self), arguments)

    # Trainer reads the signature. accelerate's unwrap_model would follow `__wrapped__` past this.
    del forward.__wrapped__
    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return Patched._torchmask_extend(stock, {"forward": forward})


def _positional_names(stock: Any) -> list[str]:
    parameters = inspect.signature(stock.forward).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]


def _serves(model: Any, arguments: calls.Arguments) -> bool:
    # A wrapper, such as accelerate's for autocast, may still call our forward after `restore`.
    return isinstance(model, Patched) and not is_exporting() and calls.may_gain(model, arguments)
