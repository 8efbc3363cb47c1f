"""One call of a patched layer's `propagate` or `edge_updater`."""

import contextvars
import functools
import math
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch_geometric.nn import aggr

from torchmask._integrations import tally
from torchmask._integrations.checkpoints import as_in_first_run
from torchmask._integrations.classes import global_hooks, is_watched
from torchmask._integrations.geometric import edge_rows, messages
from torchmask._integrations.geometric.edge_rows import EdgeRows, Gathered, is_plain
from torchmask._integrations.geometric.messages import is_stock
from torchmask._integrations.geometric.sorts import End, Sorts
from torchmask._integrations.origins import is_traced
from torchmask._ops.edges import segment_softmax
from torchmask._ops.take import take
from torchmask._runtime.dispatch import bare_operator

_KINDS = (aggr.SumAggregation, aggr.MeanAggregation, aggr.MaxAggregation, aggr.MinAggregation)
_REDUCTIONS: dict[type, Any] = dict(zip(_KINDS, ("sum", "mean", "amax", "amin"), strict=True))
# A call with fewer edges times features than this is bound by the host, and stays with stock.
_LEAST_ON_CPU, _LEAST_ON_GPU = 1 << 19, 1 << 25
# Rows count as at least this wide, since even a call on scores alone gains if it has many edges.
_LEAST_WIDTH = 128
# Rows this short are scores, and not features. They are gathered at once.
_SHORT_ROW = 8

current: contextvars.ContextVar["FusedCall | None"] = contextvars.ContextVar("call", default=None)


def run(layer: Any, entry: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(layer._torchmask_stock, entry)
    if torch.compiler.is_compiling():
        return method(layer, *args, **kwargs)
    reason = _against_graph(layer, args[0] if args else kwargs.get("edge_index"), kwargs.get("x"))
    reason = reason or as_in_first_run(layer, "observed", lambda: _against_observers(layer))
    call = None if reason else FusedCall(layer, entry, (*args, *kwargs.values()))
    outer = current.set(call)
    try:
        result = method(layer, *args, **kwargs)
    finally:
        current.reset(outer)
    if isinstance(result, EdgeRows | tuple):
        result = edge_rows.evaluated(result)
    if call is None or not (call.sorts.checked or call.sorts.has_unsorted):
        tally.count_stock("graph layers", reason or "no kernel takes their shapes or dtypes")
    elif call.sorts.has_unsorted:
        tally.count("ran", "of graph layers with a faster gather and sum, but not fused")
    else:
        tally.count("fused", "of graph layers")
    return result


def _against_graph(layer: Any, edge_index: Any, x: Any) -> str | None:
    """Small batches are bound by the host, so this does as little as it can."""
    if not (is_plain(edge_index) and edge_index.dim() == 2):
        return "their edges are a sparse adjacency or an EdgeIndex"
    x = x[0] if type(x) is tuple else x
    width = x.numel() // (x.shape[0] or 1) if is_plain(x) and x.dim() else 0
    elements = edge_index.shape[-1] * max(width, _LEAST_WIDTH)
    if type(elements) is not int or not (edge_index.is_cuda or edge_index.is_cpu):
        return "they are traced, or on a device that torchmask does not serve"
    pays = elements >= (_LEAST_ON_GPU if edge_index.is_cuda else _LEAST_ON_CPU)
    # Stock's 16-bit count stops at 256 or 2048, so such a mean is ours at any size.
    if type(layer._modules.get("aggr_module")) is aggr.MeanAggregation:
        pays |= bool(width and x.itemsize == 2) or torch.is_autocast_enabled(edge_index.device.type)
    return None if pays or bare_operator("_ignores_thresholds")() else "their graph is too small"


def _against_observers(layer: Any) -> str | None:
    if is_traced() or torch._C._len_torch_dispatch_stack():
        return "they are traced, captured or under a torch.func transform"
    hooks = [*layer._message_forward_pre_hooks, *layer._message_forward_hooks]
    hooks += [*layer._aggregate_forward_pre_hooks, *layer._aggregate_forward_hooks]
    is_read = hooks or layer._edge_update_forward_hooks or layer.explain
    return "a hook or an explainer reads their messages" if is_read else None


class FusedCall:
    """Each step takes the stock method that it stands for, and then that method's arguments."""

    def __init__(self, layer: Any, entry: str, arguments: tuple[Any, ...]) -> None:
        self.layer, self.sorts = layer, Sorts()
        self._defers = messages.takes_stand_ins(layer, entry, arguments)
        # Scores are gathered by the sorts only where fused features will need those anyway.
        self._sorts_scores = (
            self._defers and any(map(_has_features, tree_leaves(arguments)))
            if entry == "propagate"
            else messages.takes_stand_ins(layer, "propagate", arguments)
        )

    def _index_select(self, stock: Any, src: Tensor, index: Tensor) -> Any:
        if not (is_stock(stock) and _has_rows_for(src, index, self.layer.node_dim)):
            return stock(src, index)
        end = End(index, len(src))
        if self._sorts_scores and not _has_features(src):
            return self.sorts.use(lambda groups: take(src, groups, 0), end)
        # A fused call may copy the nodes, so it saves nothing if they outnumber the edges.
        if self._defers and _has_features(src) and len(src) <= len(index):
            return Gathered(self.sorts, src, end)
        return self.sorts.gather_unsorted(src, end)

    def message(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """In torch-geometric's own code, the name `softmax` means ours during this call."""
        self._defers = False  # Whatever gathers from now on may be a user's code.
        names = stock.__globals__ if is_stock(stock) else {}
        if not is_stock(names.get("softmax")):
            return stock(*args, **kwargs)
        names = names | {"softmax": functools.partial(self._softmax, names["softmax"])}
        ours = FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
        return ours(self.layer, *args, **kwargs)

    edge_update = message

    def _softmax(
        self, stock: Any, src: Any, index: Any, ptr: Any = None, num_nodes: Any = None, dim: int = 0
    ) -> Any:
        is_served = num_nodes and ptr is None and _has_rows_for(src, index, dim)
        if not (is_served and self.sorts.checked):
            return stock(src, index, ptr, num_nodes, dim)
        kernel = functools.partial(segment_softmax, edge_rows.widened_by_autocast(src))
        result, kind = self.sorts.use(kernel, End(index, num_nodes)), self.layer._torchmask_stock
        # Ours is saved for the backward pass, and a user's code may write to stock's.
        return result if is_stock(kind.forward) and is_stock(kind.message) else result.clone()

    def aggregate(self, stock: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.layer._modules.get("aggr_module")
        end = End(*map(kwargs.get, ("index", "dim_size")))  # type: ignore[arg-type]
        reduce, is_deferred = _REDUCTIONS.get(type(module)), isinstance(inputs, EdgeRows)
        if not (
            reduce
            and messages.is_default_aggregate(stock)
            and is_stock(module.forward)
            and is_stock(module.reduce)
            and not (is_watched(module) or global_hooks() or end.nodes is None)
            and kwargs.get("ptr") is None
            and _has_rows_for(inputs.nodes if is_deferred else inputs, end.ids, self.layer.node_dim)
            and inputs.shape[0] == len(end.ids)
        ):
            return stock(inputs.evaluate() if is_deferred else inputs, *args, **kwargs)
        if is_deferred:
            return inputs.aggregate(end, reduce)
        return self.sorts.reduce_unsorted(inputs, end, reduce)


def _has_features(rows: Any) -> bool:
    return is_plain(rows) and rows.is_floating_point() and math.prod(rows.shape[1:]) > _SHORT_ROW


def _has_rows_for(rows: Any, index: Any, dim: int) -> bool:
    """Whether the kernels take these, with the nodes or the edges along `dim`."""
    if not (is_plain(rows) and is_plain(index) and rows.dtype in edge_rows.REALS and rows.dim()):
        return False
    is_index = (index.dim(), index.dtype, index.device) == (1, torch.int64, rows.device)
    return is_index and dim in (0, -rows.dim())
