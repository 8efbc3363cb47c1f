"""The class of a patched model, which is a subclass of its own that is made at run time.

Hooks would not do, since peft calls `forward` itself. TRL's trainers and accelerate *replace* a
head model's `forward` by a method of the instance, before `patch` or after it. A replacement may
call the body itself, so it is wrapped to tell the body which positions have labels.
"""

import functools
import inspect
import weakref
from collections.abc import Set
from types import MethodType
from typing import Any

import torch
from transformers import PreTrainedModel

from torchmask._integrations.classes import Extension, change_class, scratch_of, stock_class
from torchmask._integrations.rewrites import Outcome, Request
from torchmask._integrations.transformers import caches, calls, mixers, reasons, verified
from torchmask._integrations.transformers.known_code import is_ligers
from torchmask._integrations.transformers.readers import FOUND_BY_RUN
from torchmask._integrations.transformers.verified import options_of
from torchmask._runtime.tracing import is_exporting

# The functions that `_wrap_replacement` made. `functools.wraps` would copy a mark on them.
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


def skip_labels(model: Any, name: str, request: Request) -> Outcome:
    heads = list(filter(verified.has_language_head, request.model.modules()))
    if not heads and FOUND_BY_RUN not in request.options:
        return "it cannot skip ignored labels, as it takes none or has no output head"
    if model not in heads or _is_inside(model, heads):
        return []
    reason = next(reasons.against_patching_head(model), None)
    return reason or _add_options(model, {"skip_ignored_labels"})


def apply(model: Any, name: str, request: Request) -> Outcome:
    """The outermost model decides, since its head may read what its body would skip."""
    models = [each for each in request.model.modules() if isinstance(each, PreTrainedModel)]
    if _is_inside(model, models):
        return []
    is_found, body = FOUND_BY_RUN in request.options, verified.body_of(model)
    for inner in models:  # `run` has met those before it met this model.
        if is_found and FOUND_BY_RUN in options_of(inner):
            undo(inner)
    if reason := next(reasons.against_patching_body(model, request.model), None):
        return reason
    options, is_new = request.options - {FOUND_BY_RUN, "skip_ignored_labels"}, not options_of(body)
    # A head model is patched too, since it alone knows which positions its loss reads.
    changed = _add_options(model, options) + _add_options(body, options)
    if verified.is_among(body, verified.HYBRIDS):
        mixers.set_patched(body, True)
    if not is_found:
        body._torchmask_options -= {FOUND_BY_RUN}
    elif is_new:
        body._torchmask_options |= {FOUND_BY_RUN}
    if model is not body:  # The program may keep the body, and let its head go.
        scratch_of(body)["head"] = weakref.ref(model)
    return changed


def undo(model: Any) -> Outcome:
    if not isinstance(model, Patched):
        return []
    if (replacement := verified.replacement_of(model)) in _wrappers:
        vars(model)["forward"] = MethodType(replacement.__wrapped__, model)
    change_class(model, model._torchmask_stock)  # type: ignore[arg-type]
    vars(model).pop("_torchmask_options", None)
    if verified.is_among(model, verified.HYBRIDS):
        mixers.set_patched(model, False)
    return [model]  # type: ignore[list-item]


def _is_inside(model: Any, others: list[Any]) -> bool:
    return any(model in other.modules() for other in others if other is not model)


def _add_options(model: Any, options: Set[str]) -> list[Any]:
    """Returns the model, if any of them is new to it."""
    if options <= options_of(model):
        return []
    change_class(model, _patched_class(stock_class(model)))
    model._torchmask_options |= options
    _wrap_replacement(model)
    return [model]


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


def _wrap_replacement(model: Any) -> None:
    replacement = verified.replacement_of(model)
    if not replacement or replacement in _wrappers or not options_of(model):
        return
    stock = stock_class(model)

    @functools.wraps(replacement)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(replacement, self, *args, **kwargs)
        arguments = verified.by_name(stock, args, kwargs)
        if not _serves(self, arguments):
            return call()
        if is_ligers(replacement) and len(args) < 3:  # Its later parameters are in another order.
            return calls.run(self, replacement, arguments)
        return calls.run_replacement(self, arguments, call)

    _wrappers.add(forward)
    vars(model)["forward"] = MethodType(forward, model)


@functools.cache
def _patched_class(stock: Any) -> type:
    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = verified.by_name(stock, args, kwargs)
        is_malformed = len(arguments) != len(args) + len(kwargs)  # Stock will raise a TypeError.
        if is_malformed or not _serves(self, arguments):
            return stock.forward(self, *args, **kwargs)
        return calls.run(self, stock.forward, arguments)

    # Trainer reads the signature. accelerate's unwrap_model would follow `__wrapped__` past this.
    del forward.__wrapped__
    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return Patched._torchmask_extend(stock, {"forward": forward})


def _serves(model: Any, arguments: calls.Arguments) -> bool:
    """A first look, which the compiler can trace. So a step of generation keeps its graph whole."""
    # A wrapper, such as accelerate's for autocast, may still call our forward after `undo`.
    if not options_of(model) or is_exporting():
        return False
    if "skip_padding" not in options_of(model):
        return arguments.get("labels") is not None and (model.training or torch.is_grad_enabled())
    return not torch.compiler.is_compiling() or caches.can_be_filled(caches.given_in(arguments))
