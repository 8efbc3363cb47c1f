"""Lays packed tokens out as rows again, for a *mixer*: code that mixes the tokens of a row.

A mixer may be an attention function, a convolution, a recurrent scan, or a whole body. Each token
is back in its own column, so the mixer runs as stock does, on any device and in any dtype.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchmask._integrations.transfers import parts_of, to_device
from torchmask._integrations.transformers import plan, verified
from torchmask._integrations.transformers.tokens import PackedTokens, reused, take_rows
from torchmask._runtime.loading import find_operator

# A bucket must spare this many cells on the CPU. On a GPU it costs a launch for each op of the
# mixer, so it must spare this many cells times their width, and more for the many ops of a scan.
_LEAST_ON_CPU, _LEAST_ON_GPU, _LEAST_FOR_A_SCAN = 48, 3e6, 2e7


def buckets_for_modules(body: Any, mask: NDArray[np.bool_], on_gpu: bool) -> list[plan.RowBucket]:
    """Their rows start at column 0, since padding on the left can move a recurrent state."""
    from_the_start = np.logical_or.accumulate(mask[:, ::-1], 1)[:, ::-1]
    convolves = "conv" in (getattr(body.config, "layer_types", None) or ())
    scans = verified.is_among(body, verified.HYBRIDS) and not convolves
    least = (_LEAST_FOR_A_SCAN if scans else _LEAST_ON_GPU) / body.config.hidden_size
    least = least if on_gpu else _LEAST_ON_CPU
    return plan.buckets(from_the_start, 1 if find_operator("_ignores_thresholds")() else least)


class Rows:
    """Pads each row only to the length of others like it. A cell is a position in some bucket."""

    def __init__(self, tokens: PackedTokens, mask: Any, buckets: list[plan.RowBucket]) -> None:
        """`mask` is the mixer's own, for the whole batch. With no buckets, it gets that batch."""
        self._tokens, self._mask, self._masks = tokens, mask, []
        tokens.prepare_to_pad()
        if not buckets:
            return
        positions = np.arange(tokens.plan.mask.size).reshape(tokens.shape)
        position_of_cell = np.concatenate([positions[bucket].ravel() for bucket in buckets])
        cell_of_position = np.full(positions.size, -1, np.int32)
        cell_of_position[position_of_cell] = np.arange(len(position_of_cell))
        arrays = [tokens.plan.token_of_position[position_of_cell]]
        arrays += [cell_of_position[tokens.plan.position_of_token]]
        arrays += [rows.astype(np.int32) for rows, _ in buckets]
        to_cells, to_tokens, *rows = parts_of(to_device(arrays, mask.device), arrays)
        self._to_cells = reused(to_cells, len(to_tokens))
        self._to_tokens = reused(to_tokens, len(to_cells))
        mask = mask.expand(tokens.shape[0], *mask.shape[1:])
        for own, (_, columns) in zip(rows, buckets, strict=True):
            part = mask[:, columns] if mask.dim() == 2 else mask[:, :, columns, columns]
            self._masks.append(part[own])

    @classmethod
    def for_attention(cls, tokens: PackedTokens, mask: Any) -> "Rows":
        """On a GPU, a launch for each bucket would cost attention more than the padding does."""
        can_slice = (
            isinstance(mask, Tensor) and mask.is_cpu and mask.shape[2:] == tokens.shape[1:] * 2
        )
        return cls(tokens, mask, plan.buckets(tokens.plan.mask, _LEAST_ON_CPU) if can_slice else [])

    @classmethod
    def for_modules(cls, tokens: PackedTokens, body: Any, is_whole: bool) -> "Rows":
        mask = tokens.mask
        buckets = [] if is_whole else buckets_for_modules(body, tokens.plan.mask, mask.is_cuda)
        return cls(tokens, mask, buckets)

    def __call__(self, mix: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """The inputs and the result are `[tokens, ...]`. `mix` takes a mask and then the inputs as
        `[rows, columns, ...]`, with zeros for padding, and its result has that form too."""
        # Compiled code would need a graph for each set of buckets.
        if not self._masks or torch.compiler.is_compiling():
            mask = self._mask.to(inputs[0].device) if isinstance(self._mask, Tensor) else self._mask
            return self._tokens.pack(mix(mask, *map(self._tokens.unpack, inputs)))
        shapes = [(len(mask), mask.shape[-1]) for mask in self._masks]
        split = [
            take_rows(each, self._to_cells).split([r * c for r, c in shapes]) for each in inputs
        ]
        results = [
            mix(mask.to(parts[0].device), *(part.unflatten(0, shape) for part in parts)).flatten(
                0, 1
            )
            for mask, shape, *parts in zip(self._masks, shapes, *split, strict=True)
        ]
        return take_rows(torch.cat(results), self._to_tokens)
