"""Keeps a patched module on one path through both runs of a checkpoint.

torch refuses a second run that saves other tensors than the first did. The path of a patched module
depends on its hooks and its training mode, and a program may change those before the backward pass.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch
from torch.nn import Module

from torchmask._integrations.classes import scratch_of

_Path = TypeVar("_Path")


def as_in_first_run(module: Module, question: Hashable, choose: Callable[[], _Path]) -> _Path:
    """Calls `choose`, unless a checkpoint is running again. Then it repeats the latest answer.

    That may be the answer for another call, so all answers must lead to the same numbers.
    """
    run = None if torch.compiler.is_compiling() else _run_of_checkpoint()
    if run is None:
        return choose()
    answers = scratch_of(module)
    if run == "first" or question not in answers:
        answers[question] = choose()
    return cast(_Path, answers[question])


def saved_tensor_hooks() -> Any:
    """The pair that is in force, such as a checkpoint's, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _run_of_checkpoint() -> str | None:
    hooks = saved_tensor_hooks()
    if hooks is None or not torch.is_grad_enabled():
        return None
    owner = getattr(hooks[0], "__qualname__", "").partition(".")[0]
    return {"_checkpoint_hook": "first", "_recomputation_hook": "second"}.get(owner)
