"""The switches that send torch's own ops to torchmask. The routes are in csrc/ops/routes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchmask._runtime.loading import find_operator


def enable() -> None:
    """Make torch's dropout, mask and index ops run torchmask's kernels, in the whole process.

    Dropout is always routed, and the others from the sizes at which torchmask is usually faster.
    Only dropout's mask and the rounding of sums differ from torch's, and errors in values held by a
    GPU are as under `check=False`.
    """
    find_operator("_set_enabled")(True)


def disable() -> None:
    """Undo `enable`. A graph that was built before still runs backward."""
    find_operator("_set_enabled")(False)


@contextmanager
def override() -> Iterator[None]:
    """`enable`, for this block and this thread. Backward may come after the block.

    Dropout under checkpointing stays with torch, since its second run may be outside the block.
    """
    if torch.compiler.is_dynamo_compiling():  # A compiled graph keeps torch's ops.
        yield
        return
    find_operator("_count_override")(1)
    try:
        yield
    finally:
        find_operator("_count_override")(-1)


def route_counts() -> dict[str, tuple[int, int]]:
    """For each of torch's ops with a route: the calls that ran torchmask, and those left to torch.

    Only calls under `enable` or `override` are counted.
    """
    counts = find_operator("_route_counts")()
    return {name: (routed, left) for name, (routed, left) in counts.items()}
