"""vmap for the primitives.

When only the data is batched, the batch becomes one more leading dim of one call. A batch of masks
or seeds is run sample by sample.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_Arguments = dict[str, Any]


def _shift_dim(arguments: _Arguments, batch_size: int) -> None:
    arguments["dim"] += 1
    if "shape" in arguments:
        arguments["shape"] = [batch_size, *arguments["shape"]]


def _share_stream(arguments: _Arguments, batch_size: int) -> None:
    arguments["stream_strides"] = [0, *arguments["stream_strides"]]


def _repeat_byte_mask(arguments: _Arguments, batch_size: int) -> None:
    if arguments["mask"].dtype != torch.int64:
        arguments["mask"] = arguments["mask"].reshape(arguments["input"].shape[1:])
        arguments["mask"] = arguments["mask"].expand_as(arguments["input"])


def _no_change(arguments: _Arguments, batch_size: int) -> None:
    pass


# For each primitive: the arguments that can take a leading dim, and how the rest then change.
_RULES: dict[str, tuple[set[str], Callable[[_Arguments, int], None]]] = {
    "_dropout": ({"input", "bias", "residual"}, _share_stream),
    "_compress": ({"input"}, _shift_dim),
    "_merge": ({"values", "base"}, _shift_dim),
    "_fill": ({"input"}, _repeat_byte_mask),
    "_gather": ({"input"}, _shift_dim),
    "_scatter": ({"input", "base"}, _shift_dim),
    "_put_rows": ({"base", "values"}, _shift_dim),
    "_embed": ({"index"}, _no_change),
    "_count_before": ({"positions"}, _no_change),
    "_dropout_product": (set(), _no_change),
    "_lora": (set(), _no_change),
    "_lora_backward": (set(), _no_change),
    "_spmm": (set(), _no_change),
    "_sddmm": (set(), _no_change),
    "_relu_mask": (set(), _no_change),
    "_segment_softmax": (set(), _no_change),
    "_to_ids": (set(), _no_change),
    "_last_ids": (set(), _no_change),
    "_group_by_ids": (set(), _no_change),
    "_group_by_offsets": (set(), _no_change),
    "_pack": (set(), _no_change),
    "_pack_exclusive": (set(), _no_change),
    "_positions": (set(), _no_change),
}


def _make_rule(name: str) -> Callable[..., tuple[Any, int]]:
    operator = getattr(torch.ops.torchmask, name).default
    names = [parameter.name for parameter in operator._schema.arguments]
    data, adjust = _RULES[name]

    def rule(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, int]:
        def batch_first(arg: Any, dim: int | None) -> Any:
            if dim is not None:
                return arg.movedim(dim, 0)
            return arg.expand(info.batch_size, *arg.shape) if isinstance(arg, Tensor) else arg

        def sample(i: int) -> Any:
            def pick(arg: Any, dim: int | None) -> Any:
                if dim is None:
                    return arg
                # An empty batch takes its shape from a sample of zeros.
                return arg.select(dim, i) if info.batch_size else arg.sum(dim, dtype=arg.dtype)

            return pytree.tree_map(pick, args, in_dims)

        dims = dict(zip(names, in_dims, strict=True))
        batched = {n for n in names if any(d is not None for d in pytree.tree_leaves(dims[n]))}
        if not batched <= data:
            results = [operator(*sample(i)) for i in range(max(1, info.batch_size))]
            return pytree.tree_map(lambda *each: torch.stack(each)[: info.batch_size], *results), 0
        arguments = dict(zip(names, args, strict=True))
        for n in data:
            arguments[n] = pytree.tree_map(batch_first, arguments[n], dims[n])
        adjust(arguments, info.batch_size)
        return operator(*arguments.values()), 0

    return rule


def register(library: torch.library.Library) -> None:
    for name in _RULES:
        torch.library.register_vmap(f"torchmask::{name}", _make_rule(name), lib=library)
