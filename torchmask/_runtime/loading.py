"""Loads the compiled libraries on first use."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from torchmask._build import architectures, cache, recipe
from torchmask._runtime import batching

_lock = threading.Lock()
_loaded = False
_library = torch.library.Library("torchmask", "IMPL")

_Loader = TypeVar("_Loader", bound=Callable[[], object])


def _untraced(loader: _Loader) -> _Loader:
    """Dynamo traces whatever runs after a graph break, and fails on the cache and the build.

    This stands in for torch.compiler.disable, which spends a second on imports.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(loader.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return loader


@_untraced
def load_ops() -> None:
    """Compile torchmask's operators if need be, and register them with torch.

    Every function does this on its first call. Call it yourself before `torch.export.load` of a
    program that uses torchmask.
    """
    global _loaded
    if _loaded:
        return
    with _lock:
        if not _loaded:
            with cache.provide(recipe.CPU) as path:
                torch.ops.load_library(str(path))
            _library.impl("_gpu_address", _gpu_address, "CompositeExplicitAutograd")
            batching.register(_library)
            _loaded = True


# What torch.compiler.assume_constant_result does, without the second that it spends on imports.
load_ops._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
@_untraced
def _gpu_address() -> int:
    """Called by the operators when they first meet a CUDA tensor."""
    targets = cache.cuda_targets_for(architectures.of_visible_gpus())
    with _lock, cache.provide(recipe.CUDA, targets) as path:
        find_gpu = ctypes.CDLL(str(path)).torchmask_gpu
    find_gpu.restype = ctypes.c_void_p
    return int(find_gpu())


def find_operator(name: str) -> Any:
    load_ops()
    return getattr(torch.ops.torchmask, name).default
