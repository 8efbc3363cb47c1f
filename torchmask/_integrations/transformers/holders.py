"""The modules that a program builds around a model, and those that would read its padding.

Code that pools by the mask, or takes the first token, cannot be told from code that ignores the
mask. But some kinds of layer take in every position whoever calls them.
"""

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

_ALONG_A_ROW = (
    *(nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Conv1d, nn.Conv2d),
    *(nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d),
)
# ColBERT, in sentence-transformers and in PyLate, scores the masked tokens that extend a query.
_SCORING_MASKED_TOKENS = ("MultiVectorMask", "ColBERT")


def model_class() -> Any:
    """What `isinstance` needs to find transformers' models, even if that is not imported."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def outer_modules(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """These and their descendants, but for what lies inside a transformers model."""
    found: dict[int, nn.Module] = {}  # A module may be shared, or hold its own holder.
    pending = list(roots)
    for module in pending:
        if id(module) not in found:
            found[id(module)] = module
            pending += () if isinstance(module, model_class()) else module.children()
    return list(found.values())


def reads_every_position(module: nn.Module) -> bool:
    return isinstance(module, _ALONG_A_ROW) or type(module).__name__ in _SCORING_MASKED_TOKENS


def obstacle_around(model: nn.Module, roots: Iterable[nn.Module]) -> str | None:
    """Why a model must not be packed, in a tree of modules with these roots."""
    reader = next(filter(reads_every_position, outer_modules(roots)), None)
    if reader is None:
        return None
    return (
        f"the {type(reader).__name__} that goes with it may read padded positions. If it does "
        f"not, patch only the {type(model).__name__}"
    )
