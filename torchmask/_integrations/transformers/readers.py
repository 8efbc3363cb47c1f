"""The code that reads a packed model's outputs, which must not read their padding.

Under autograd that is checked: a gradient at a padded position makes the backward pass raise.
Outside it nothing can be checked. Whoever calls `patch` vouches for the readers, and for a model
that `run` finds, nobody does.
"""

import contextvars
import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from torchmask._integrations.classes import is_watched
from torchmask._integrations.origins import module_of
from torchmask._integrations.transfers import start_to_host

FOUND_BY_RUN = "found by run"  # A mark among the options of a body.
# It is true while sentence-transformers runs a model whose modules all apply the mask.
mask_is_applied = contextvars.ContextVar("mask_is_applied", default=False)

_APPLYING_THE_MASK = {"Transformer", "Pooling", "Dense", "Normalize", "Dropout", "LayerNorm"}
_ALONG_A_ROW = (
    *(nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Conv1d, nn.Conv2d),
    *(nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d),
)
# ColBERT, in sentence-transformers and in PyLate, scores the masked tokens that extend a query.
_SCORING_MASKED_TOKENS = ("MultiVectorMask", "ColBERT")


def check_gradient_of(output: Tensor, is_real: NDArray[np.bool_]) -> Tensor:
    """The first two dims of `output` are the rows and the columns."""
    if output.requires_grad and not is_real.all():
        output.register_hook(unserializable_hook(functools.partial(_look_at, is_real)))
    return output


@torch.compiler.disable
def _look_at(is_real: NDArray[np.bool_], gradient: Tensor | None) -> None:
    if gradient is None:
        return
    if torch._C._functorch.is_legacy_batchedtensor(gradient):
        raise RuntimeError(
            "torchmask cannot check batched gradients for a loss that reads padding. Take them one "
            "at a time, or call torchmask.unpatch(model)."
        )
    greatest = torch.linalg.vector_norm(gradient.detach().flatten(2), math.inf, 2)
    on_host = start_to_host(greatest.double())

    def at_the_end_of_backward() -> None:
        at_padding = on_host()[~is_real]
        # An overflow under GradScaler puts NaN everywhere, and that step is skipped anyway.
        if count := np.count_nonzero(at_padding[np.isfinite(at_padding)]):
            raise RuntimeError(
                f"torchmask: this loss reads {count} padded positions of a model's output, and "
                "skip_padding does not compute those, so these gradients are wrong. Apply the "
                "attention mask in your loss or pooling. With left padding, the last pad predicts "
                "a row's first token, so give that token the label -100, or pad on the right. To "
                "train on the padding, call torchmask.unpatch(model), or run without "
                "--skip-padding."
            )

    torch.autograd.Variable._execution_engine.queue_callback(at_the_end_of_backward)


def follow_sentence_transformers(library: Any) -> None:
    forward = library.SentenceTransformer.forward

    def applies_the_mask(module: nn.Module) -> bool:
        is_stock = module_of(type(module).forward).startswith("sentence_transformers.")
        return is_stock and type(module).__name__ in _APPLYING_THE_MASK and not is_watched(module)

    @functools.wraps(forward)
    def followed(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outer = mask_is_applied.set(all(map(applies_the_mask, model.children())))
        try:
            return forward(model, *args, **kwargs)
        finally:
            mask_is_applied.reset(outer)

    library.SentenceTransformer.forward = followed


def reader_of_whole_rows(root: nn.Module, model_class: type) -> nn.Module | None:
    """A layer outside transformers' models that takes in every position, whoever calls it."""
    for module in (pending := [root]):
        if isinstance(module, _ALONG_A_ROW) or type(module).__name__ in _SCORING_MASKED_TOKENS:
            return module
        if not isinstance(module, model_class):
            pending += [child for child in module.children() if child not in pending]
    return None
