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
from torch.nn import Module
from torch_geometric import utils
from torch_geometric.nn import MessagePassing, aggr

from torchmask._integrations.checkpoints import as_in_first_run
from torchmask._integrations.classes import change_class, global_hooks, is_watched, own_class
from torchmask._integrations.geometric import deferred
from torchmask._integrations.geometric.expressions import Expression
from torchmask._ops.aggregate import Reduce, aggregate
from torchmask._ops.edges import segment_softmax
from torchmask._ops.groups import Groups
from torchmask._ops.take import take
from torchmask._runtime.loading import find_operator

_REDUCTIONS: dict[type, Reduce] = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "amax",
    aggr.MinAggregation: "amin",
}
# A call with fewer edges times features than this is bound by the host, and stays with stock.
_LEAST_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 25}
# Rows this short are scores, and not features. They are gathered at once.
_SHORT_ROW = 8


class _Call:
    """One call of `propagate` or `edge_updater`. No sort outlives it, since an index can change
    without its version changing."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self._sorts: dict[tuple[Any, ...], tuple[Tensor, Groups]] = {}

    def groups(self, index: Tensor, size: int) -> Groups:
        version = 0 if index.is_inference() else index._version
        key = (index.data_ptr(), index.shape, index.stride(), index.dtype, version, size)
        if key not in self._sorts:
            for node in torch.stack(index.aminmax()).tolist() if len(index) else ():
                if not 0 <= node < size:
                    raise IndexError(
                        f"{type(self.layer).__name__}: 'edge_index' names node {node}, but valid "
                        f"indices lie in the interval [0, {size})"
                    )
            # Holding the index keeps another from taking its address.
            self._sorts[key] = index, Groups(index, size, check=False)
        return self._sorts[key][1]


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("torchmask", default=None)


def _call_of(layer: Any) -> _Call | None:
    call = None if torch.compiler.is_compiling() else _call.get()
    return call if call is not None and call.layer is layer else None


class Fused:
    """The first base of each patched class. The layer's stock class is the second."""

    _torchmask_stock: Any

    def propagate(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self, self._torchmask_stock.propagate, args, kwargs)

    def edge_updater(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self, self._torchmask_stock.edge_updater, args, kwargs)

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Unpickling calls this, which would replace this class's `propagate`."""

    def __prepare_scriptable__(self) -> Any:
        stock = object.__new__(self._torchmask_stock)
        stock.__setstate__(dict(vars(self)))
        return stock

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A pickle cannot name a class that is made at run time, so it says how to make it again.
        state = super().__reduce_ex__(max(protocol, 2))[2:]
        return _new_graph_layer, (self._torchmask_stock,), *state


def _run(layer: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    edge_index = args[0] if args else kwargs.get("edge_index")
    if (
        torch.compiler.is_compiling()
        or not _pays(edge_index, kwargs)
        or not as_in_first_run(layer, "unobserved", lambda: _is_unobserved(layer))
    ):
        return method(layer, *args, **kwargs)
    outer = _call.set(_Call(layer))
    try:
        return deferred.resolve(method(layer, *args, **kwargs))
    finally:
        _call.reset(outer)


def _pays(edge_index: Any, kwargs: dict[str, Any]) -> bool:
    if not (deferred.is_plain(edge_index) and edge_index.dim() == 2):
        return False
    widest = _SHORT_ROW * 16  # Even a call on scores alone gains, if it has very many edges.
    for value in kwargs.values():
        for tensor in value if type(value) is tuple else (value,):
            if type(tensor) is Tensor and not tensor.is_nested:
                widest = max(widest, math.prod(tensor.shape[1:]))
    least = _LEAST_ELEMENTS.get(edge_index.device.type)
    return least is not None and (
        edge_index.shape[1] * widest >= least or bool(find_operator("_ignores_thresholds")())
    )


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
    call = _call_of(layer)
    if call is None or not _has_rows_for(src, index, layer.node_dim):
        return MessagePassing._index_select(layer, src, index)
    src = deferred.resolve(src)
    end = call.groups(index, len(src))
    # An expression copies the nodes, so it saves nothing if they outnumber the edges.
    if math.prod(src.shape[1:]) <= _SHORT_ROW or len(src) > len(index):
        return take(src, end, 0)
    is_stock = _is_torch_geometrics(layer.message) and _is_torch_geometrics(layer.edge_update)
    return deferred.defer(Expression.gather(src, end), allows_views=is_stock)


def _aggregate(
    layer: Any, inputs: Tensor, index: Tensor, ptr: Any = None, dim_size: int | None = None
) -> Any:
    call, module = _call_of(layer), layer._modules.get("aggr_module")
    reduce = _REDUCTIONS.get(type(module))
    # Stock's 16-bit count stops at 256 or 2048, so such a mean is ours at any size.
    if call is None and reduce == "mean" and getattr(inputs, "itemsize", 0) == 2 and _is_eager():
        call = _Call(layer)
    if not (
        call
        and reduce
        and dim_size is not None
        and ptr is None
        and _has_rows_for(inputs, index, layer.node_dim)
        and len(inputs) == len(index)
        and not (is_watched(module) or global_hooks())
    ):
        return MessagePassing.aggregate(layer, inputs, index, ptr, dim_size)
    groups = call.groups(index, dim_size)
    if isinstance(inputs, deferred.Deferred):
        expression = inputs.pending()
        if expression and (result := expression.aggregate(groups, reduce)) is not None:
            inputs._was_fused = True
            return result
    return aggregate(deferred.resolve(inputs), groups, reduce)


def _softmax(
    src: Tensor, index: Any = None, ptr: Any = None, num_nodes: int | None = None, dim: int = 0
) -> Any:
    call, src = _call.get(), deferred.resolve(src)
    if not (call and num_nodes and ptr is None and _has_rows_for(src, index, dim)):
        return utils.softmax(src, index, ptr, num_nodes, dim)
    return segment_softmax(deferred.widened_by_autocast(src), call.groups(index, num_nodes))


def _is_torch_geometrics(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("torch_geometric.")


def _with_our_softmax(method: Any) -> Callable[..., Any]:
    """A method of torch-geometric's, in which the name `softmax` means ours during a fused call."""
    names = method.__globals__ | {"softmax": _softmax}
    ours = types.FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)

    @functools.wraps(method)
    def either(layer: Any, *args: Any, **kwargs: Any) -> Any:
        current = getattr(layer._torchmask_stock, method.__name__)
        return (ours if _call_of(layer) and current is method else current)(layer, *args, **kwargs)

    return either


@functools.cache
def _patched_class(stock: Any) -> type:
    namespace = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    for name, ours in [("_index_select", _index_select), ("aggregate", _aggregate)]:
        if getattr(stock, name) is getattr(MessagePassing, name):
            namespace[name] = ours
    for name in ("message", "edge_update"):
        method = getattr(stock, name)
        if _is_torch_geometrics(method) and method.__globals__.get("softmax") is utils.softmax:
            namespace[name] = _with_our_softmax(method)
    return type(stock.__name__, (Fused, stock), namespace | {"_torchmask_stock": stock})


def _new_graph_layer(stock: type) -> Any:
    return object.__new__(_patched_class(stock))


_new_graph_layer.__module__ = "torchmask.nn"


def fuse(layer: Module) -> bool:
    """Returns whether the layer changed."""
    if isinstance(layer, Fused):
        return False
    change_class(layer, _patched_class(own_class(layer)))
    return True


def restore(layer: Module) -> bool:
    """Returns whether the layer was patched."""
    if not isinstance(layer, Fused):
        return False
    change_class(layer, layer._torchmask_stock)
    return True
