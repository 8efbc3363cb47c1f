"""Runs a language model's output head only on the positions that have a label.

The head is given those positions as one row, and the model is given their labels in the same form.
The model's own code then computes the loss, which is the same since it has the same terms.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers.loss import loss_utils

from torchmask._integrations.classes import own_class
from torchmask._integrations.transformers import token_wise, verified
from torchmask._integrations.transformers.transfers import to_device
from torchmask._ops.take import take

Arguments = dict[str, Any]

IGNORED = -100


def obstacle_in_class(model: Any) -> str | None:
    if not verified.is_among(model, verified.LANGUAGE_HEADS):
        return f"the loss of {own_class(model).__name__} may need more of its output head"
    return token_wise.obstacle_in_classes([model.get_output_embeddings()])


def obstacle_in_model(model: Any) -> str | None:
    """A program may change any of this between two calls."""
    if reason := obstacle_in_class(model):
        return reason
    if getattr(model.config, "sparse_prediction", False):
        return "it selects the labelled positions itself"
    if not has_stock_loss(model) or F.cross_entropy.__module__ != F.__name__:
        return "its loss function was replaced"
    body = verified.body_of(model)
    return token_wise.obstacle(c for c in model.children() if verified.uncompiled(c) is not body)


def has_stock_loss(model: Any) -> bool:
    if not verified.passes_options_to_loss(model):
        return True  # The loss is part of its forward.
    own = vars(model).get("_loss_function") or loss_utils.LOSS_MAPPING.get(
        model.loss_type, loss_utils.LOSS_MAPPING["ForCausalLM"]
    )
    shifts = own is loss_utils.ForCausalLMLoss
    is_stock = all(map(token_wise.comes_from_transformers, (own, loss_utils.fixed_cross_entropy)))
    return is_stock and shifts == verified.predicts_next_token(model)


def obstacle_in_call(arguments: Arguments) -> str | None:
    ids = arguments.get("input_ids")
    given = arguments.get("inputs_embeds") if ids is None else ids
    for labels in (arguments["labels"], arguments.get("shift_labels", arguments["labels"])):
        if labels is not None and not (
            type(labels) is Tensor
            and isinstance(given, Tensor)
            and labels.dim() == 2
            and labels.shape == given.shape[:2]
            and labels.dtype.is_signed
            and not labels.is_floating_point()
        ):
            return "its labels are not a plain tensor with one signed integer for each position"
    kept = arguments.get("logits_to_keep", 0)
    if isinstance(kept, Tensor) or kept:
        return "it is given logits_to_keep"
    return None


def needed_on_host(arguments: Arguments) -> dict[str, Tensor]:
    return {n: arguments[n] for n in ("labels", "shift_labels") if arguments.get(n) is not None}


def targets_of(
    model: Any, arguments: Arguments, host: dict[str, NDArray[Any]]
) -> tuple[NDArray[Any], int]:
    """What each position is to predict, and the value that stands for nothing."""
    takes_options = verified.passes_options_to_loss(model)
    ignored = arguments.get("ignore_index", IGNORED) if takes_options else IGNORED
    if not verified.predicts_next_token(model):
        return host["labels"], ignored
    if takes_options and "shift_labels" in host:
        return host["shift_labels"], ignored
    return np.pad(host["labels"][:, 1:], [(0, 0), (0, 1)], constant_values=ignored), ignored


@torch.compiler.disable(recursive=False)  # The model's own code is still compiled.
def run(
    model: Any, forward: Callable[..., Any], arguments: Arguments, host: dict[str, NDArray[Any]]
) -> Any:
    positions, replaced = _compress(model, arguments, host)
    thread = threading.get_ident()  # DataParallel's replicas share their hooks.

    @torch.compiler.disable
    def select(_: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if threading.get_ident() != thread:
            return None
        return (take(args[0].flatten(0, 1), positions.to(args[0].device), 0, mode="fill")[None],)

    with model.get_output_embeddings().register_forward_pre_hook(select, prepend=True):
        output = forward(**arguments | replaced)
    return _without_logits(output)


@torch.compiler.disable
def _compress(
    model: Any, arguments: Arguments, host: dict[str, NDArray[Any]]
) -> tuple[Tensor, Arguments]:
    """The positions for the head, and the labels for them."""
    targets, ignored = targets_of(model, arguments, host)
    counted = np.flatnonzero(targets != ignored)
    kept = targets.ravel()[counted]
    # A last row of zeros, with no label, makes room for the model's shift.
    positions, aligned = np.append(counted, -1), np.append(kept, ignored)
    shifted = np.append(ignored, kept) if verified.predicts_next_token(model) else aligned
    given = arguments["labels"]
    on_device = to_device([positions, shifted, aligned], given.device)
    replaced = {"labels": on_device[1].to(given.dtype)[None]}
    if "shift_labels" in host:
        replaced["shift_labels"] = on_device[2].to(given.dtype)[None]
    return on_device[0], replaced


@torch.compiler.disable
def _without_logits(output: Any) -> Any:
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
