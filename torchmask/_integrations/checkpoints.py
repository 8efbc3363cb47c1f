"""Keeps a patched module on one path through both runs of a checkpoint.

torch refuses a second run that saves other tensors than the first did. The path of a patched module
depends on its hooks and its training mode, and a program may change those before the backward pass.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch.nn import Module

_Path = TypeVar("_Path")


def as_in_first_run(module: Module, question: str, choose: Callable[[], _Path]) -> _Path:
    """What `choose` gives, or in a checkpoint's second run, what it gave in the module's first."""
    if torch.compiler.is_compiling() or not _is_checkpointed():
        return choose()
    answers = vars(module).setdefault("_torchmask_first_run", {})
    if torch._C._current_graph_task_id() == -1 or question not in answers:
        answers[question] = choose()
    return cast(_Path, answers[question])


def _is_checkpointed() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and torch.is_grad_enabled()
