"""Lets `torch.fx.symbolic_trace` record a public function as one call, as it does torch's."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import has_torch_function
from torch.utils import _pytree as pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])


def traceable(function: _Function) -> _Function:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        # The search is slow, so the usual call avoids it. A list of tensors is a first argument.
        may_hold_proxy = has_torch_function(given) or not (args and isinstance(args[0], Tensor))
        if may_hold_proxy and not is_dynamo_compiling():
            for leaf in pytree.tree_leaves(given):
                if isinstance(leaf, Proxy):
                    return leaf.tracer.create_proxy("call_function", wrapper, args, kwargs)
        return function(*args, **kwargs)

    wrapper.__module__ = "torchmask"  # The name under which a traced graph calls it.
    return cast(_Function, wrapper)
