"""Loads the compiled libraries on first use."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchmask._build import architectures, cache, recipe
from torchmask._runtime import batching

_loaded = False
_library = torch.library.Library("torchmask", "IMPL")

# A fork waits for a load in progress. Its child would otherwise inherit a lock that nobody
# releases, and half of the operators.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # Windows is refused later, with a message.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

_Result = TypeVar("_Result")


def load_ops() -> None:
    """Compile torchmask's operators if need be, and register them with torch.

    Every function does this on its first call. Call it yourself before `torch.export.load` of a
    program that uses torchmask.
    """
    if not _loaded:
        _run_untraced(_load_cpu_library)


# What torch.compiler.assume_constant_result does, without the second that it spends on imports.
load_ops._dynamo_marked_constant = True  # type: ignore[attr-defined]


def find_operator(name: str) -> Any:
    load_ops()
    return getattr(torch.ops.torchmask, name).default


def _run_untraced(loader: Callable[[], _Result]) -> _Result:
    """Dynamo traces whatever runs after a graph break, and fails on the cache and the build."""
    if "torch._dynamo" in sys.modules:  # Otherwise nothing is tracing, and its import is slow.
        loader = torch.compiler.disable(loader)
    return loader()


def _load_cpu_library() -> None:
    global _loaded
    with _lock:
        if _loaded:
            return
        cache.load(recipe.CPU)
        # The operators call this when they first meet a CUDA tensor.
        _library.impl(
            "_gpu_address", lambda: _run_untraced(_load_cuda_library), "CompositeExplicitAutograd"
        )
        batching.register(_library)
        _loaded = True


@functools.cache
def _load_cuda_library() -> int:
    """Returns the address of the library's Gpu object."""
    targets = cache.cuda_targets_for(architectures.of_visible_gpus())
    with _lock:
        find_gpu = cache.load(recipe.CUDA, targets).torchmask_gpu
    find_gpu.restype = ctypes.c_void_p
    return int(find_gpu())
