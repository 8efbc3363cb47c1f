"""The class of a patched layer, which is a subclass of its own that is made at run time.

torch-geometric's `propagate` still runs. During a fused call, the steps that it takes are ours.
"""

import functools
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torchmask._integrations.classes import Extension, change_class, stock_class
from torchmask._integrations.geometric import calls
from torchmask._integrations.origins import function_in
from torchmask._integrations.rewrites import Outcome


class _Method:
    """Looks up the stock class's method at each use, so a later change to that class is seen.

    TorchScript reads methods from the class, and there it finds the stock ones.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, owner: Any) -> Any:
        # torch 2.11 can trace this lookup only on an instance.
        method = getattr((owner if layer is None else layer)._torchmask_stock, self.name)
        if layer is None:
            return method
        if is_dynamo_compiling():
            return functools.partial(method, layer)  # torch 2.11 cannot trace `__get__`.
        if self.name in ("propagate", "edge_updater"):
            return functools.partial(calls.run, layer, self.name)
        call = calls.current.get()
        if call is not None and call.layer is layer:
            return functools.partial(getattr(call, self.name), method.__get__(layer))
        return method.__get__(layer)


def _new_graph_layer(stock: type) -> Any:
    return object.__new__(_patched_class(stock))


_new_graph_layer.__module__ = "torchmask.nn"


class Fused(Extension):
    _torchmask_new = staticmethod(_new_graph_layer)

    propagate, edge_updater = _Method(), _Method()
    _index_select, message, edge_update, aggregate = _Method(), _Method(), _Method(), _Method()

    def __init_subclass__(cls) -> None:
        """A user's registry of layers must not hear of the patched class."""

    def _jinja_propagate(self, *args: Any, **kwargs: Any) -> Any:
        """A layer binds this to itself as `propagate` when an explainer is done with it."""
        return calls.run(self, "propagate", *args, **kwargs)

    _jinja_propagate.__name__ = "propagate"  # The name under which the bound method pickles.

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Unpickling calls this to generate `propagate`, which must go to the stock class."""
        stock = object.__new__(self._torchmask_stock)
        vars(stock).update(vars(self))
        stock._set_jittable_templates(raise_on_error)


@functools.cache
def _patched_class(stock: Any) -> type:
    return Fused._torchmask_extend(stock, {})


def apply(layer: Module, *_: object) -> Outcome:
    return [] if isinstance(layer, Fused) else _change(layer, _patched_class(stock_class(layer)))


def undo(layer: Module) -> Outcome:
    return _change(layer, stock_class(layer)) if isinstance(layer, Fused) else []


def _change(layer: Module, kind: type) -> Outcome:
    """What an explainer has left on the layer would hide the new class's `propagate`."""
    left = function_in(vars(layer).get("propagate"))
    if left in (stock_class(layer).propagate, Fused._jinja_propagate, calls.run):
        del vars(layer)["propagate"]
    change_class(layer, kind)
    return [layer]
