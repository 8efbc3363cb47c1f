"""Dropout modules that store no mask. Each is a subclass of torch's."""

from torchmask._ops.modules import (
    AlphaDropout,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    FeatureAlphaDropout,
)

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


def __getattr__(name: str) -> type:
    # Pickles of patched LoRA models name this class. It is made on demand, as peft is optional.
    if name == "_LoraLinear":
        from torchmask._integrations.peft_lora import _LoraLinear

        return _LoraLinear
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
