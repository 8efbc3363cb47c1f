"""Runs a language model's output head only on the positions that have a label.

The head is given those positions as one row, and the model is given their labels in the same form.
The model's own code then computes the loss, which is the same since it has the same terms.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from torchmask._integrations.classes import is_watched
from torchmask._integrations.transfers import parts_of, to_device
from torchmask._integrations.transformers import verified
from torchmask._integrations.transformers.known_code import is_ligers
from torchmask._integrations.transformers.packing import Arguments
from torchmask._ops.take import take

NAMES = ("labels", "shift_labels")
IGNORED = -100


def targets_of(
    model: Any, arguments: Arguments, host: dict[str, NDArray[Any]]
) -> tuple[NDArray[Any], int]:
    """What each position is to predict, and the value that stands for nothing."""
    takes_options = verified.passes_options_to_loss(model)
    ignored = arguments.get("ignore_index", IGNORED) if takes_options else IGNORED
    if not model.can_generate():
        return host["labels"], ignored
    if takes_options and "shift_labels" in host:
        return host["shift_labels"], ignored
    return np.pad(host["labels"][:, 1:], [(0, 0), (0, 1)], constant_values=ignored), ignored


class _OnLabelledRows:
    """Stands in for the output head, or else for the body, in one call."""

    def __init__(self, part: Module, positions: Tensor, is_body: bool = False) -> None:
        self._part, self._positions, self._is_body = part, positions, is_body

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_body:
            return self._part(self._select(args[0]), *args[1:], **kwargs)
        output = self._part(*args, **kwargs | {"return_dict": True})
        output.last_hidden_state = self._select(output.last_hidden_state)
        return output

    @torch.compiler.disable
    def _select(self, states: Tensor) -> Tensor:
        return take(states.flatten(0, 1), self._positions.to(states.device), 0, mode="fill")[None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)


@torch.compiler.disable
def select(
    model: Any, forward: Any, arguments: Arguments, host: dict[str, NDArray[Any]]
) -> tuple[Any, Arguments]:
    """A shallow copy of the model for this one call, and the arguments for it.

    The model itself does not change, so hooks and other threads find its head as it always is.
    """
    targets, ignored = targets_of(model, arguments, host)
    counted = np.flatnonzero(targets != ignored)
    kept = targets.ravel()[counted]
    # A last row of zeros, with no label, makes room for the model's shift.
    positions, aligned = np.append(counted, -1), np.append(kept, ignored)
    shifted = np.append(ignored, kept) if model.can_generate() else aligned
    given, arrays = arguments["labels"], [positions, shifted, aligned]
    on_device = parts_of(to_device(arrays, given.device), arrays)
    arguments = arguments | {"labels": on_device[1].to(given.dtype)[None]}
    if "shift_labels" in host:
        arguments["shift_labels"] = on_device[2].to(given.dtype)[None]

    if not is_ligers(forward):
        return _with_head_on(on_device[0], model, model.get_output_embeddings()), arguments
    # Liger's fused loss takes the head's weight, and never calls it.
    return _view(
        model, "model", _OnLabelledRows(model.model, on_device[0], is_body=True)
    ), arguments


def _with_head_on(positions: Tensor, module: Module, head: Module) -> Any:
    children = reversed(list(module.named_children()))  # The body comes first, and is large.
    name, part = next((name, child) for name, child in children if head in child.modules())
    # A copy of a wrapped module would call the original, so such a part gets the rows as a whole.
    is_last = part is head or is_watched(part) or part._compiled_call_impl
    stand_in = _OnLabelledRows(part, positions) if is_last else _with_head_on(positions, part, head)
    return _view(module, name, stand_in)


def _view(module: Module, name: str, stand_in: Any) -> Any:
    view = object.__new__(type(module))
    vars(view).update(vars(module), **{name: stand_in})
    return view


@torch.compiler.disable
def without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if k == _place_of_logits(output) else v for k, v in enumerate(output))
    if list(output)[-1] != "logits":
        stock: type = type(output)
        output = _keeping_place_of_logits(stock)(**output)
    output["logits"] = None
    return output


def _place_of_logits(output: tuple[Any, ...]) -> int:
    """Only losses come before them."""
    return next(k for k, value in enumerate(output) if getattr(value, "ndim", 0) == 3)


@functools.cache
def _keeping_place_of_logits(stock: Any) -> Any:
    """An output drops a field that is None whenever it is rebuilt, as accelerate and DDP do. The
    next field would then answer to `output[1]`."""

    class WithoutLogits(stock):
        def __post_init__(self) -> None:
            super().__post_init__()
            self["logits"] = self.logits
            for name in self.__dataclass_fields__:
                if name in self:
                    self.move_to_end(name)

        def __reduce__(self) -> tuple[Any, ...]:
            return stock, (dict(self),)

    WithoutLogits.__qualname__ = f"{stock.__qualname__}WithoutLogits"
    return WithoutLogits
