"""Dropout modules that store no mask. Each but `DropPath` is a subclass of torch's."""

import importlib
from typing import Any

from torchmask._ops.modules import (
    AlphaDropout,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    DropPath,
    FeatureAlphaDropout,
)

__all__ = [
    "AlphaDropout",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "FeatureAlphaDropout",
]

# Pickles of patched models name these. They load on demand, as they need optional libraries.
_PICKLED = {
    "_InstanceForward": "classes",
    "_forward_as": "classes",
    "_LoraLinear": "peft.lora",
    "_LoraLinear4bit": "peft.bnb",
    "_LoraLinear8bit": "peft.bnb",
    "_new_dropout": "dropouts",
    "_new_graph_layer": "geometric.layers",
    "_new_language_model": "transformers.models",
    "_new_mixer": "transformers.mixers",
}


def __getattr__(name: str) -> Any:
    if name in _PICKLED:
        return getattr(importlib.import_module(f"torchmask._integrations.{_PICKLED[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
