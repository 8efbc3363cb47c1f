"""Attention over packed tokens. Importing this puts two wrappers into transformers' registries.

A body is given a `PackedTokens` as its `attention_mask`. The first wrapper turns that into a
`PackedAttention` for each kind of mask that the body makes. The body hands those to its blocks as
it would masks, so they also reach a checkpoint's second run. The second wrapper lets such a mask do
the attention. Any other mask passes through both untouched.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils, modeling_utils

from torchmask._integrations.transformers import plan
from torchmask._integrations.transformers.rows import Rows
from torchmask._integrations.transformers.tokens import PackedTokens

# How many keys before a query, and how many after it, the query sees. None is all of them.
_Window = tuple[int | None, int | None]
# A row is a line of flash attention's grid, which has at most 65,535. A plan adds a few.
_MOST_ROWS = 1 << 15
# Its backward pass takes scratch for 128 more tokens in each row, which outweighs many short rows.
_SHORT_ROW, _MOST_SHORT_ROWS = 64, 256


class PackedAttention:
    def __init__(self, tokens: PackedTokens, make_mask: Any, options: dict[str, Any]) -> None:
        """With no `options`, `make_mask` gives a mask that is already made."""
        self._tokens, self._make_mask = tokens, make_mask
        self._window = _window_for_flash(tokens, options) if options else None
        if options:
            rows, columns = tokens.shape
            options = options | {"batch_size": rows, "q_length": columns, "kv_length": columns}
            # To leave a mask out, stock would wait for the GPU, which a CUDA graph cannot.
            options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            options["attention_mask"] = tokens.mask.to(options["device"])
            self._make_mask = functools.partial(make_mask, **options)
        # What the blocks will need is made now, since they may be compiled or checkpointed.
        self._padded = (
            Rows.for_attention(tokens, self._make_mask()) if self._window is None else None
        )

    def attend(self, stock: Any, module: Any, *inputs: Tensor, **options: Any) -> Any:
        """From `[1, heads, tokens, width]` to `[1, tokens, heads, width]`, as transformers does."""
        q, k, v = (each.squeeze(0).transpose(0, 1) for each in inputs)
        if self._window is not None and _suit_flash(q, v, options):
            result = self._flash(q, k, v, options.get("dropout", 0.0), options.get("scaling"))
        else:
            if self._padded is None:
                self._padded = Rows.for_attention(self._tokens, self._make_mask())
            options.pop("position_ids", None)  # They are the packed ones.
            options.pop("seq_idx", None)

            def mix(mask: Any, *rows: Tensor) -> Any:
                return stock(module, *(each.transpose(1, 2) for each in rows), mask, **options)[0]

            result = self._padded(mix, q, k, v)
        return result[None], None

    def _flash(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
    ) -> Tensor:
        """A row's queries are its last tokens, and flash attention aligns its mask to those."""
        assert self._window is not None
        tokens, (before, after) = self._tokens, self._window
        dtype = _computed_in(value.dtype)
        # A bound serves, and this one does not vary with the data. A bound of 1 would take a path
        # that is made for decoding, and expects a query in every row.
        longest = max(tokens.mask.shape[1], 2)
        result: Tensor = torch.ops.aten._flash_attention_forward(
            query.to(dtype),
            tokens.keys_by_row(key.to(dtype)),
            tokens.keys_by_row(value.to(dtype)),
            tokens.query_offsets.to(query.device),
            tokens.key_offsets.to(query.device),
            longest,
            longest,
            dropout,
            after == 0,
            False,
            scale=scale,
            window_size_left=before,
            window_size_right=None if before is None else after,
        )[0]
        return result


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    casts = torch.is_autocast_enabled("cuda") and dtype != torch.float64
    return torch.get_autocast_dtype("cuda") if casts else dtype


def _window_for_flash(tokens: PackedTokens, options: dict[str, Any]) -> _Window | None:
    """The mask as a window, if flash attention can stand in for stock's here.

    Only sdpa is sure to obey the mask. The flash-attn package obeys the layer's own settings.
    """
    config, device, mask_function = (options[n] for n in ("config", "device", "mask_function"))
    (rows, columns), local_size = tokens.shape, options.get("local_size")
    if not (
        config._attn_implementation == "sdpa"
        and device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.nn.attention.current_flash_attention_impl() is None
        and _computed_in(options["dtype"]) in (torch.bfloat16, torch.float16)
        and rows <= (_MOST_SHORT_ROWS if columns < _SHORT_ROW else _MOST_ROWS)
    ):
        return None
    if mask_function is masking_utils.causal_mask_function:
        return None, 0
    if mask_function is masking_utils.bidirectional_mask_function:
        return None, None
    # A window counts the holes that packing closes.
    if (
        options.get("use_vmap")
        or local_size is None
        or local_size != getattr(config, "sliding_window", None)
        or plan.has_holes(tokens.plan.mask)
    ):
        return None

    before = local_size if _sees(mask_function, local_size, 0) else local_size - 1
    after = before if _sees(mask_function, 0, 1) else 0
    return (before, after) if before < tokens.shape[1] else (None, None if after else 0)


def _sees(mask_function: Callable[..., Any], query: int, key: int) -> bool:
    return bool(mask_function(*torch.tensor([0, 0, query, key], device="cpu")))


def _suit_flash(query: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    width = query.shape[-1]
    # Consumer GPUs lack the shared memory for the backward pass of the other wide heads.
    fits = width <= 192 or (width == 256 and not options.get("dropout"))
    extras = [options.get(name) for name in ("softcap", "s_aux", "position_bias")]
    return fits and width % 8 == 0 and width == value.shape[-1] and all(e is None for e in extras)


def _make_mask(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not isinstance(tokens := options.get("attention_mask"), PackedTokens):
        return stock(*args, **options)
    return _new_attention(tokens, stock, options)


@torch.compiler.disable
def _new_attention(tokens: PackedTokens, stock: Any, options: dict[str, Any]) -> PackedAttention:
    if tokens.shares_prefixes and _sees(options["mask_function"], 0, 1):
        raise RuntimeError("torchmask cannot share prefixes: causal layers have a two-way mask")
    return PackedAttention(tokens, stock, options)


def _attend(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    mask = args[4] if len(args) > 4 else options.get("attention_mask")
    if not isinstance(mask, PackedAttention):
        return stock(*args, **options)
    options.pop("attention_mask", None)
    return mask.attend(stock, *args[:4], **options)


class _Masks(masking_utils.AttentionMaskInterface):
    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_make_mask, super().__getitem__(name))


class _Attentions(modeling_utils.AttentionInterface):
    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_attend, super().get_interface(name, default))


# An implementation under a new name would need a change of the config, which other threads read,
# and which must be back as it was before a checkpoint runs again.
masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.__class__ = _Masks
modeling_utils.ALL_ATTENTION_FUNCTIONS.__class__ = _Attentions
