"""The class of a patched layer, which is a subclass of its own that is made at run time.

A layer's own `message` and `edge_update` still run. They are given deferred tensors for `x_i` and
`x_j`, which the layer's aggregation, or a sum over the last dim, then consumes in one kernel.
"""

import contextvars
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch_geometric import utils
from torch_geometric.nn import MessagePassing, aggr

from torchmask._integrations.checkpoints import as_in_first_run
from torchmask._integrations.classes import (
    Extension,
    change_class,
    global_hooks,
    is_watched,
    own_class,
)
from torchmask._integrations.geometric import deferred
from torchmask._integrations.geometric.expressions import Expression
from torchmask._integrations.geometric.sorts import groups_of
from torchmask._ops.aggregate import Reduce, aggregate
from torchmask._ops.edges import segment_softmax
from torchmask._ops.take import take
from torchmask._runtime.dispatch import bare_operator

_REDUCTIONS: dict[type, Reduce] = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "amax",
    aggr.MinAggregation: "amin",
}
# A call with fewer edges times features than this is bound by the host, and stays with stock.
_LEAST_ON_CPU, _LEAST_ON_GPU = 1 << 19, 1 << 25
# Rows count as at least this wide, since even a call on scores alone gains if it has many edges.
_LEAST_WIDTH = 128
# Rows this short are scores, and not features. They are gathered at once.
_SHORT_ROW = 8


# The layer whose `propagate` or `edge_updater` is running fused.
_fusing: contextvars.ContextVar[Any] = contextvars.ContextVar("torchmask", default=None)


def _is_fusing(layer: Any) -> bool:
    return not is_dynamo_compiling() and _fusing.get() is layer


def _new_graph_layer(stock: type) -> Any:
    return object.__new__(_patched_class(stock))


_new_graph_layer.__module__ = "torchmask.nn"


class Fused(Extension):
    _torchmask_new = staticmethod(_new_graph_layer)

    def __init_subclass__(cls) -> None:
        """A user's registry of layers must not hear of the patched class."""

    def propagate(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self, self._torchmask_stock.propagate, args, kwargs)

    def edge_updater(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self, self._torchmask_stock.edge_updater, args, kwargs)

    # A layer binds this to itself as `propagate` when an explainer is done with it.
    _jinja_propagate = propagate

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Unpickling calls this to generate `propagate`, which must go to the stock class."""
        stock = object.__new__(self._torchmask_stock)
        vars(stock).update(vars(self))
        stock._set_jittable_templates(raise_on_error)

    def __prepare_scriptable__(self) -> Any:
        restore(self)  # type: ignore[arg-type]
        return self


def _run(layer: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    edge_index = args[0] if args else kwargs.get("edge_index")
    if (
        is_dynamo_compiling()
        or not _pays(edge_index, kwargs)
        or not as_in_first_run(layer, "unobserved", lambda: _is_unobserved(layer))
    ):
        return method(layer, *args, **kwargs)
    outer = _fusing.set(layer)
    try:
        return deferred.resolve(method(layer, *args, **kwargs))
    except RuntimeError as error:
        if "Cannot access data pointer" not in str(error):
            raise
        raise RuntimeError(
            f"torchmask: C++ code in {type(layer).__name__} reads the memory of a tensor of edges "
            "that has no values yet. Pass it x_j.contiguous(), or unpatch this layer."
        ) from error
    finally:
        _fusing.reset(outer)


def _pays(edge_index: Any, kwargs: dict[str, Any]) -> bool:
    """Small batches are bound by the host, so this does as little as it can."""
    if not (deferred.is_plain(edge_index) and edge_index.dim() == 2):
        return False
    x: Any = kwargs.get("x")
    x = x[0] if type(x) is tuple else x
    width = x.numel() // (x.shape[0] or 1) if deferred.is_plain(x) and x.dim() else 0
    elements = edge_index.shape[-1] * max(width, _LEAST_WIDTH)
    if type(elements) is not int or not (edge_index.is_cuda or edge_index.is_cpu):
        return False
    least = _LEAST_ON_GPU if edge_index.is_cuda else _LEAST_ON_CPU
    return elements >= least or bool(bare_operator("_ignores_thresholds")())


def _is_unobserved(layer: Any) -> bool:
    """Hooks and explainers want the messages themselves, and tracers cannot wait for a check."""
    return _is_eager() and not (
        layer.explain
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._edge_update_forward_hooks
    )


def _is_eager() -> bool:
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _has_rows_for(rows: Any, index: Any, dim: int) -> bool:
    """Whether the kernels take these, with the nodes or the edges along `dim`."""
    return (
        (isinstance(rows, deferred.Deferred) or deferred.is_plain(rows))
        and deferred.is_plain(index)
        and (index.dim(), index.dtype, index.device) == (1, torch.int64, rows.device)
        and rows.dtype in deferred.REALS
        and rows.dim() > 0
        and dim in (0, -rows.dim())
    )


def _index_select(layer: Any, src: Tensor, index: Tensor) -> Any:
    if not (_is_fusing(layer) and _has_rows_for(src, index, layer.node_dim)):
        return MessagePassing._index_select(layer, src, index)
    src = deferred.resolve(src)
    end = groups_of(index, len(src))
    # An expression copies the nodes, so it saves nothing if they outnumber the edges.
    if math.prod(src.shape[1:]) <= _SHORT_ROW or len(src) > len(index):
        return take(src, end, 0)
    is_stock = _is_stock(layer)
    return deferred.defer(Expression.gather(src, end, may_borrow=is_stock), is_read_only=is_stock)


@functools.wraps(MessagePassing.aggregate)  # A new layer inspects it by name.
def _aggregate(
    layer: Any, inputs: Tensor, index: Tensor, ptr: Any = None, dim_size: Any = None
) -> Any:
    module = layer._modules.get("aggr_module")
    reduce = _REDUCTIONS.get(type(module))
    # Stock's 16-bit count stops at 256 or 2048, so such a mean is ours at any size.
    is_inexact = reduce == "mean" and getattr(inputs, "dtype", None) in (torch.half, torch.bfloat16)
    if not (
        (_is_fusing(layer) or (is_inexact and _is_eager()))
        and reduce
        and dim_size is not None
        and ptr is None
        and _has_rows_for(inputs, index, layer.node_dim)
        and len(inputs) == len(index)
        and not (is_watched(module) or global_hooks())
    ):
        return MessagePassing.aggregate(layer, inputs, index, ptr, dim_size)
    groups = groups_of(index, dim_size)
    if isinstance(inputs, deferred.Deferred):
        expression = inputs.pending()
        if expression and (result := expression.aggregate(groups, reduce)) is not None:
            inputs._was_fused = True
            return result
    return aggregate(deferred.resolve(inputs), groups, reduce)


def _softmax(
    src: Tensor, index: Any = None, ptr: Any = None, num_nodes: int | None = None, dim: int = 0
) -> Any:
    src = deferred.resolve(src)
    if not (num_nodes and ptr is None and _has_rows_for(src, index, dim)):
        return utils.softmax(src, index, ptr, num_nodes, dim)
    result = segment_softmax(deferred.widened_by_autocast(src), groups_of(index, num_nodes))
    # Stock's result may be written to. Ours is saved for the backward pass.
    return result if _is_stock(_fusing.get()) else result.clone()


def _is_stock(layer: Any) -> bool:
    """Whether all code that gets a call's tensors is torch-geometric's, which writes to none."""
    parts = (type(layer), layer.message, layer.edge_update, layer.update)
    return (
        all(map(_is_torch_geometrics, parts))
        and type(layer._modules.get("aggr_module")) in _REDUCTIONS
        and not ("aggregate" in vars(layer) or layer._propagate_forward_pre_hooks)
    )


def _is_torch_geometrics(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("torch_geometric.")


def _with_our_softmax(method: Any) -> Callable[..., Any]:
    """A method of torch-geometric's, in which the name `softmax` means ours during a fused call."""
    names = method.__globals__ | {"softmax": _softmax}
    ours = types.FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)

    @functools.wraps(method)
    def either(layer: Any, *args: Any, **kwargs: Any) -> Any:
        current = getattr(layer._torchmask_stock, method.__name__)
        return (ours if _is_fusing(layer) and current is method else current)(
            layer, *args, **kwargs
        )

    return either


@functools.cache
def _patched_class(stock: Any) -> type:
    methods = {}
    for name, ours in [("_index_select", _index_select), ("aggregate", _aggregate)]:
        if getattr(stock, name) is getattr(MessagePassing, name):
            methods[name] = ours
    for name in ("message", "edge_update"):
        method = getattr(stock, name)
        if _is_torch_geometrics(method) and method.__globals__.get("softmax") is utils.softmax:
            methods[name] = _with_our_softmax(method)
    return Fused._torchmask_extend(stock, methods)


def fuse(layer: Module) -> bool:
    """Returns whether the layer changed."""
    if isinstance(layer, Fused):
        return False
    _unbind_propagate(layer)
    change_class(layer, _patched_class(own_class(layer)))
    return True


def restore(layer: Module) -> bool:
    """Returns whether the layer was patched."""
    if not isinstance(layer, Fused):
        return False
    _unbind_propagate(layer)
    change_class(layer, layer._torchmask_stock)
    return True


def _unbind_propagate(layer: Any) -> None:
    """An explainer leaves the class's `propagate` on the layer, where it would hide a new one."""
    if getattr(vars(layer).get("propagate"), "__func__", None) is type(layer).propagate:
        del vars(layer)["propagate"]
