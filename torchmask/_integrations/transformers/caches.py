"""Fills the cache that stock would return, from the keys and values of packed tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from torchmask._integrations.transformers import readers, verified
from torchmask._integrations.transformers.tokens import PackedTokens

States = dict[int, tuple[Tensor, Tensor]]  # The keys and the values of each layer.

NAMES = ("cache", "past_key_values", "cache_params")  # The argument has had several.
_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"}
_LAYERS |= {"LinearAttentionAndFullAttentionLayer"}


class Recorder(DynamicCache):
    """Stands in for an empty cache while the body runs. It shares that cache's layers, so a
    hybrid's mixers, which are then given the whole batch, store their states there themselves."""

    def __init__(self, cache: DynamicCache, states: States) -> None:
        self.__dict__ = vars(cache) | {"states": states}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        if layer_idx in self.states:
            raise RuntimeError(
                f"torchmask: two blocks write to layer {layer_idx} of the cache. Give each block "
                "a layer_idx of its own, or pass use_cache=False."
            )
        # In inference, a view would keep a fused projection's queries alive too.
        is_saved = torch.is_grad_enabled()
        self.states[layer_idx] = (keys, values) if is_saved else (keys.clone(), values.clone())
        return keys, values


def fill(cache: Any, states: States, tokens: PackedTokens) -> None:
    for layer in list(states):
        rows = (tokens.unpack(each[0].transpose(0, 1)) for each in states.pop(layer))
        keys, values = (readers.check_gradient_of(each, tokens.plan.mask) for each in rows)
        cache.update(keys.transpose(1, 2), values.transpose(1, 2), layer)


def given_in(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in NAMES if arguments.get(name) is not None), None)


def can_be_filled(cache: Any) -> bool:
    if type(cache) is not DynamicCache or cache.offloading:
        return cache is None
    return is_empty(cache) and all(type(layer).__name__ in _LAYERS for layer in cache.layers)


def is_empty(cache: Any) -> bool:
    """A recurrent layer of a hybrid has states, and no length."""
    return not any(
        getattr(layer, "get_seq_length", int)()
        or any(vars(layer).get("has_previous_state", {}).values())
        for layer in cache.layers
    )


def is_wanted(body: Any, arguments: dict[str, Any]) -> bool:
    if not verified.takes(body, "use_cache") or verified.is_encoder(body):
        return False
    asked = arguments.get("use_cache")
    return bool(getattr(body.config, "use_cache", False) if asked is None else asked)


def to_fill(body: Any, arguments: dict[str, Any]) -> Any:
    """The cache that the body is given, or else the one that it would make, or None."""
    if (given := given_in(arguments)) is not None or not is_wanted(body, arguments):
        return given
    is_training = body.training and torch.is_grad_enabled()
    is_checkpointed = is_training and vars(body).get("gradient_checkpointing")
    return None if is_checkpointed else DynamicCache(config=body.config)
