"""Which layers may be given stand-ins for `x_i` and `x_j`. All other code gets plain tensors."""

import dis
import functools
import re
from types import CodeType, FunctionType
from typing import Any

from torch.utils._pytree import tree_leaves

from torchmask._integrations.geometric.edge_rows import is_plain
from torchmask._integrations.origins import function_in, module_of, name_of

# torch-geometric's own functions that do more than multiply `x_j`, and still fuse. None of them
# writes to a stand-in, keeps one, or gives one to a submodule.
_FUSING = {
    *("AGNNConv.message", "FAConv.message", "GATv2Conv.edge_update", "GINEConv.message"),
    *("HANConv.message", "HGTConv.message", "HypergraphConv.message", "RGCNConv.message"),
    *("SuperGATConv.message", "TransformerConv.message"),
}
# The methods that carry a stand-in from the gather to the message.
_CARRIERS = ("_index_select", "_lift", "_collect")
# The instructions that load, test for None, call, index, multiply and return.
_HARMLESS = re.compile(
    r"LOAD_(FAST|CONST|SMALL_INT|ATTR|METHOD)|STORE_FAST|IS_OP|POP_JUMP|JUMP_FORWARD|NOT_TAKEN|NOP"
    r"|(PRE)?CALL|KW_NAMES|BUILD_(TUPLE|SLICE)|BINARY_(SUBSCR|MULTIPLY|OP (\*|\[\])$)|RESUME|RETURN"
)


def is_stock(code: Any) -> bool:
    return module_of(code).startswith("torch_geometric.")


def is_default_aggregate(method: Any) -> bool:
    return is_stock(method) and name_of(method).endswith(".MessagePassing.aggregate")


def takes_stand_ins(layer: Any, entry: str, arguments: tuple[Any, ...]) -> bool:
    """For a call of `entry`, which is `propagate` or `edge_updater`."""

    def method(name: str) -> Any:
        own = function_in(vars(layer).get(name))
        if own and not module_of(own).startswith("torchmask."):  # An explainer leaves ours there.
            return own
        return function_in(getattr(layer._torchmask_stock, name, None))

    function = method("message" if entry == "propagate" else "edge_update")
    if not isinstance(function, FunctionType):
        return False
    helpers = filter(callable, map(method, function.__code__.co_names))
    is_listed = is_stock(function) and function.__qualname__ in _FUSING
    is_generated = "CollectArgs" in getattr(method(entry), "__globals__", ())
    return (
        (all(map(is_stock, helpers)) if is_listed else _only_multiplies(function.__code__))
        and all(is_stock(method(name)) for name in _CARRIERS + (() if is_generated else (entry,)))
        and is_default_aggregate(method("aggregate"))
        and getattr(layer, "attention_type", None) != "MX"  # SuperGAT's then needs the tensor.
        and not any(n.endswith(("_i", "_j")) for n in layer.inspector.get_param_names("update"))
        and not (layer._propagate_forward_pre_hooks or layer._edge_update_forward_pre_hooks)
        and all(is_plain(a) or isinstance(a, int | float | None) for a in tree_leaves(arguments))
    )


@functools.cache
def _only_multiplies(code: CodeType) -> bool:
    """Whether a method does nothing but reshape and multiply its arguments, other than `self`."""
    return set(code.co_names) <= {"view", "reshape", "unsqueeze"} and all(
        _HARMLESS.match(f"{each.opname} {each.argrepr}")
        and code.co_varnames[0] not in each.argrepr.split(", ")
        for each in dis.get_instructions(code)
    )
