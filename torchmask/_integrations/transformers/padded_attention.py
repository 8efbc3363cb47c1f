"""Stock's attention function over packed tokens, which are padded again for its sake.

It serves any device, dtype and mask, since each token is back in its own column.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmask._integrations.transfers import parts_of, to_device
from torchmask._integrations.transformers import plan
from torchmask._integrations.transformers.tokens import PackedTokens, reused, take_rows

# From queries, keys and values of `[rows, heads, columns, width]`, and a mask, to the result.
Attend = Callable[[Tensor, Tensor, Tensor, Any], Tensor]


class PaddedAttention:
    def __init__(self, tokens: PackedTokens, mask: Any) -> None:
        self._tokens, self._mask = tokens, mask
        tokens.prepare_to_pad()
        # On a GPU, a launch for each bucket would cost more than the padding does.
        can_slice = isinstance(mask, Tensor) and mask.dim() == 4 and mask.is_cpu
        self._buckets = _Buckets(tokens, mask) if can_slice and tokens.plan.mask.any() else None

    def __call__(self, attend: Attend, *inputs: Tensor) -> Tensor:
        """The queries, keys and values, and the result, are `[tokens, heads, width]`."""
        # Compiled code would need a graph for each set of buckets.
        if not torch.compiler.is_compiling() and self._buckets is not None:
            return self._buckets(attend, *inputs)
        query, key, value = (self._tokens.unpack(each).transpose(1, 2) for each in inputs)
        mask = self._mask.to(query.device) if isinstance(self._mask, Tensor) else self._mask
        return self._tokens.pack(attend(query, key, value, mask))


class _Buckets:
    """Pads each row only to the length of others like it. A cell is a position in some bucket."""

    def __init__(self, tokens: PackedTokens, mask: Tensor) -> None:
        buckets = plan.buckets(tokens.plan.mask)
        mask = mask.expand(tokens.shape[0], -1, tokens.shape[1], -1)
        self._masks = [mask[:, :, columns, columns][rows] for rows, columns in buckets]
        positions = np.arange(tokens.plan.mask.size).reshape(tokens.shape)
        position_of_cell = np.concatenate([positions[bucket].ravel() for bucket in buckets])
        cell_of_position = np.full(positions.size, -1, np.int32)
        cell_of_position[position_of_cell] = np.arange(len(position_of_cell))
        arrays = [
            tokens.plan.token_of_position[position_of_cell],
            cell_of_position[tokens.plan.position_of_token],
        ]
        to_cells, to_tokens = parts_of(to_device(arrays, mask.device), arrays)
        self._to_cells = reused(to_cells, len(to_tokens))
        self._to_tokens = reused(to_tokens, len(to_cells))

    def __call__(self, attend: Attend, *inputs: Tensor) -> Tensor:
        sizes = [len(mask) * mask.shape[-1] for mask in self._masks]
        split = [take_rows(each, self._to_cells).split(sizes) for each in inputs]
        results = []
        for mask, *parts in zip(self._masks, *split, strict=True):
            query, key, value = (
                part.unflatten(0, (len(mask), -1)).transpose(1, 2) for part in parts
            )
            results.append(attend(query, key, value, mask).flatten(0, 1))
        return take_rows(torch.cat(results), self._to_tokens)
