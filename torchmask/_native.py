"""Loads the compiled libraries on first use, and calls their operators."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling

from torchmask import _batching
from torchmask._build import architectures, cache, recipe

_lock = threading.Lock()
_loaded = False
_library = torch.library.Library("torchmask", "IMPL")

# Arguments of these types cannot be or hold a DTensor.
_ORDINARY = frozenset(
    {Tensor, torch.nn.Parameter, torch.Size, type(None), bool, int, float, tuple, str}
)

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
            _batching.register(_library)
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


def call(name: str, *args: Any) -> Tensor:
    if not is_dynamo_compiling() and _ORDINARY.issuperset(map(type, args)):
        operator = _bare_operator(name)
    elif any(type(arg) not in _ORDINARY and holds_dtensor(arg) for arg in args):
        load_ops()
        from torchmask import _distributed

        return _distributed.call(name, args)
    else:
        operator = _operator(name)
    try:
        result: Tensor = operator(*args)
    except RuntimeError:
        _check_types(_operator(name)._schema, args)
        raise
    return result


def _operator(name: str) -> Any:
    load_ops()
    return getattr(torch.ops.torchmask, name).default


@functools.cache
def _bare_operator(name: str) -> Any:
    """Without its Python wrapper, which takes a tenth of a small call. Dynamo cannot trace this."""
    return _operator(name).op


def holds_dtensor(arg: object) -> bool:
    if isinstance(arg, list):
        return any(holds_dtensor(item) for item in arg)
    # That module takes long to import, and nobody can have a DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(arg, module.DTensor)


def check_tensor(function: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}: {name} must be a tensor, not {type(value).__name__}")


def _check_types(schema: torch.FunctionSchema, args: tuple[Any, ...]) -> None:
    """The dispatcher reports a wrong type as a RuntimeError, and torch's functions a TypeError."""
    function = schema.name.removeprefix("torchmask::")
    for parameter, arg in zip(schema.arguments, args, strict=False):
        kind = str(parameter.type).replace("Optional[", "").rstrip("]")
        if arg is None and isinstance(parameter.type, torch.OptionalType):
            continue
        if kind == "Tensor":
            check_tensor(function, parameter.name, arg)
        elif kind == "int" and not hasattr(arg, "__index__"):
            raise TypeError(f"{function}: {parameter.name} must be an int, not {arg!r}") from None
        elif kind == "List[int" and not isinstance(arg, list | tuple):
            raise TypeError(f"{function}: {parameter.name} must be a tuple, not {arg!r}") from None
