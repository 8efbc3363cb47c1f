"""What `FlopCounterMode` counts for the primitives that multiply matrices."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchmask._runtime.loading import load_ops

_Shape = Sequence[int]


def register_if_counting() -> None:
    # That module imports Triton, which is too slow to do for programs that count nothing.
    if not is_dynamo_compiling() and "torch.utils.flop_counter" in sys.modules:
        _register()


@functools.cache
def _register() -> None:
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
    from torch.utils.flop_counter import flop_registry, register_flop_formula

    load_ops()
    ops = torch.ops.torchmask
    formulas: dict[Any, Callable[..., int]] = {
        ops._dropout_product: _dropout_product,
        ops._lora: _lora,
        ops._lora_backward: _lora_backward,
    }
    for operator, formula in formulas.items():
        register_flop_formula(operator)(formula)
    # A counter copies the registry when it is made, and this may be a call that it is counting.
    for mode in _get_current_dispatch_mode_stack():
        if counter := getattr(mode, "counter", None):
            getattr(counter, "flop_registry", {}).update({op: flop_registry[op] for op in formulas})


def _linear(rows: _Shape, *weights: _Shape | None) -> int:
    """Of a product of each row, the last dim of `rows`, with each of the weights."""
    return 2 * math.prod(rows[:-1]) * sum(math.prod(w) for w in weights if w is not None)


def _dropout_product(a: _Shape, b: _Shape, *_: Any, out_shape: _Shape, **__: Any) -> int:
    # Each of tokens, features and rank is a dim of two of the three factors.
    return 2 * math.isqrt(math.prod(a) * math.prod(b) * math.prod(out_shape))


def _lora(
    input: _Shape, weight: _Shape | None, addend: Any, a: _Shape, b: _Shape, *_: Any, **__: Any
) -> int:
    return _linear(input, weight, a, b)


def _lora_backward(
    grad: _Shape, input: Any, weight: _Shape | None, a: _Shape, b: _Shape, *rest: Any, **_: Any
) -> int:
    wants_input, wants_a, wants_b = rest[-1]
    return int(
        _linear(grad, weight, a) * wants_input
        + _linear(grad, a) * wants_a
        + _linear(grad, b) * (wants_b + (wants_input or wants_a))
    )
