"""Loads the compiled libraries on first use."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import config as compiler_config

from torchmask._build import architectures, cache, recipe
from torchmask._runtime import batching
from torchmask._version import __version__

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
    # torch.compile keeps code on disk that calls our private operators, which change between
    # releases. Each thread has a tag of its own, and runs this function whenever it traces an op.
    if (tag := f" torchmask-{__version__}") not in compiler_config.cache_key_tag:
        compiler_config.cache_key_tag += tag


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
            "_cuda_addresses",
            lambda: _run_untraced(_load_cuda_library),
            "CompositeExplicitAutograd",
        )
        batching.register(_library)
        _loaded = True


@functools.cache
def _load_cuda_library() -> tuple[int | None, int | None]:
    """Returns the addresses of its entry point, and of torch's function that reports a sync."""
    targets = cache.cuda_targets_for(architectures.of_visible_gpus())
    with _lock:
        entry = cache.load(recipe.CUDA, targets).torchmask_cuda
    report_sync = ctypes.CDLL("libc10_cuda.so")["_ZN3c104cuda21warn_or_error_on_syncEv"]
    return ctypes.cast(entry, ctypes.c_void_p).value, ctypes.cast(
        report_sync, ctypes.c_void_p
    ).value
