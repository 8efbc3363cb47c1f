"""The switches that send torch's own ops to torchmask. The routes are in csrc/torch/routes."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchmask._runtime.loading import find_operator

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def enable(*, dropout: bool = False) -> None:
    """Make torch's large mask and index ops run torchmask's kernels, in the whole process.

    Only the rounding of sums differs from torch's, and errors in values held by a GPU are as under
    `check=False`. With `dropout`, torch's dropout also gets torchmask's masks, for the rest of the
    process: a checkpoint or a cached loss must draw the same mask whenever it runs again.
    """
    find_operator("_set_enabled")(True)
    if dropout:
        _guard_against_compiled_replays()
        find_operator("_enable_dropout")()


def disable() -> None:
    """Undo `enable`, except for dropout. A graph that was built before still runs backward."""
    find_operator("_set_enabled")(False)


@contextmanager
def override() -> Iterator[None]:
    """`enable()`, for this block and the thread that enters it. Backward may come after it."""
    if torch.compiler.is_dynamo_compiling():  # A compiled graph keeps torch's ops.
        yield
        return
    block = find_operator("_begin_override")()
    try:
        yield
    finally:
        find_operator("_end_override")(block)


def route_counts() -> dict[str, tuple[int, int]]:
    """For each of torch's ops with a route: the calls that ran torchmask, and those left to torch.

    A call is counted if it ran torchmask, or was made under `enable` or `override`.
    """
    counts = find_operator("_route_counts")()
    return {name: (routed, left) for name, (routed, left) in counts.items()}


@functools.cache
def _guard_against_compiled_replays() -> None:
    """Compiled autograd compiles a checkpoint's second run, and so gives it torch's dropout.

    Only tracers consult these kernels, and they meet this key before they take an op apart.
    """
    key = torch.DispatchKey.PythonTLSSnapshot

    def trace(op: Any, input: torch.Tensor, p: float, train: bool) -> Any:
        autograd = sys.modules.get("torch._dynamo.compiled_autograd")
        if train and p > 0 and autograd and autograd.in_compiled_autograd_region:
            raise RuntimeError(
                "torchmask: compiled autograd is running a dropout again in the backward pass, "
                "and cannot give it the mask that it had under enable(dropout=True). Compile the "
                "forward pass too, or call enable() without dropout."
            )
        return op._op_dk(key, input, p, train)

    for name in (*_DROPOUTS, *(f"{name}_" for name in _DROPOUTS)):
        op = getattr(torch.ops.aten, name).default
        op.py_impl(key)(functools.partial(trace, op))
