"""Sends calls of torch's own functions to torchmask, for code that cannot be edited."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchmask._ops import dropout, masks, take
from torchmask._runtime.dispatch import call

# Below this many elements a gather is all overhead, and torch's is less.
_SMALL_GATHER = 1 << 18

_REALS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# A route has the signature of torch's function. It gives None for a call that stays with torch.
_Route = Callable[..., Any]


@contextmanager
def override() -> Iterator[None]:
    """Inside this block, on this thread, torch's dropout, mask and gather functions run torchmask.

    Errors in values held by a GPU are not waited for, as with `check=False`. Calls that torchmask
    does not cover or runs slower stay with torch, and so do calls under checkpointing.
    """
    with _Override():
        yield


class _Override(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        route = _ROUTES.get(func)
        if route is not None and _may_route(args, kwargs):
            try:
                result = route(*args, **kwargs)
            except TypeError:  # Arguments that torch should be the one to take or refuse.
                result = None
            if result is not None:
                return result
        return func(*args, **kwargs)


def _may_route(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if _is_tracing() or kwargs.get("out") is not None:
        return False
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    return all(map(_is_ordinary, tensors)) and not _may_be_recomputed()


def _is_tracing() -> bool:
    if torch.compiler.is_compiling():
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None  # make_fx


@functools.cache
def _max_dims() -> int:
    """The kernels take any strides up to this many dims."""
    return int(call("_max_dims"))


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.dim() <= _max_dims()
        and tensor.layout == torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not (tensor.is_quantized or tensor.is_nested)
    )


def _may_be_recomputed() -> bool:
    """Whether this code may run twice, as under checkpointing.

    The second run comes in backward, where the block no longer holds, and would get torch's mask in
    place of ours. So both runs use torch.
    """
    in_function_forward = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    under_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    in_backward = torch._C._current_graph_task_id() != -1
    return in_function_forward or under_hooks or in_backward


def _route_dropout(function: _Route) -> _Route:
    def route(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(input, *args, **kwargs) if input.dtype in _REALS else None

    return route


def _masked_fill_(input: Tensor, mask: Tensor, value: Any) -> Tensor | None:
    return None if call("may_overlap", input) else masks.masked_fill_(input, mask, value)


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return masks.masked_scatter(input, mask, source, check=False)


def _masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor | None:
    if call("may_overlap", input):
        return None
    return masks.masked_scatter_(input, mask, source, check=False)


def _index(input: Tensor, index: object) -> Tensor | None:
    if not (isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() > 0):
        return None
    if index.dim() < input.dim() and not input.is_contiguous():  # torch keeps the rows' strides.
        return None
    return masks.compress(input, index)


def _take_flat(input: Tensor, index: Tensor) -> Tensor | None:
    return take.take(input, index, check=False) if index.numel() >= _SMALL_GATHER else None


def _index_select(input: Tensor, dim: int, index: Tensor) -> Tensor | None:
    if input.dim() == 0 or input.numel() * index.numel() < _SMALL_GATHER * max(1, input.size(dim)):
        return None
    return take.index_select(input, dim, index, check=False)


def _embedding(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if weight.dim() != 2 or input.numel() * weight.shape[1] < _SMALL_GATHER:
        return None
    return take.embedding(input, weight, *args, **kwargs, check=False)


def _function_and_method(name: str, route: _Route) -> dict[Any, _Route]:
    return {getattr(torch, name): route, getattr(Tensor, name): route}


_ROUTES: dict[Any, _Route] = {
    F.dropout: _route_dropout(dropout.dropout),
    F.dropout1d: _route_dropout(dropout.dropout1d),
    F.dropout2d: _route_dropout(dropout.dropout2d),
    F.dropout3d: _route_dropout(dropout.dropout3d),
    F.alpha_dropout: _route_dropout(dropout.alpha_dropout),
    F.feature_alpha_dropout: _route_dropout(dropout.feature_alpha_dropout),
    F.embedding: _embedding,
    Tensor.masked_fill_: _masked_fill_,
    Tensor.masked_scatter_: _masked_scatter_,
    Tensor.__getitem__: _index,
    **_function_and_method("masked_select", masks.masked_select),
    **_function_and_method("masked_scatter", _masked_scatter),
    **_function_and_method("masked_fill", masks.masked_fill),
    **_function_and_method("nonzero", masks.nonzero),
    **_function_and_method("take", _take_flat),
    **_function_and_method("index_select", _index_select),
}
