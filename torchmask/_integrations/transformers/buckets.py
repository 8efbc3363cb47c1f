"""Rounds the sizes of a plan up, so that a few CUDA graphs serve every batch.

A bucket depends on the batch alone. So a call draws the same dropout masks whether it is replayed
or not, as the two runs of a cached loss or of a checkpoint must.
"""

import math
from typing import NamedTuple

import numpy as np

from torchmask._integrations.transformers.plan import Integers, Plan, has_holes

_BLOCK = 128  # Flash attention takes rows in blocks of this many tokens.


class Bucket(NamedTuple):
    tokens: int
    keys: int  # It is 0 unless prefixes are shared.
    rows: int
    columns: int
    has_holes: bool  # They decide how attention with a window runs.


def round_up(size: int, steps: int, least: int = 1) -> int:
    """To one of `steps` evenly spaced sizes in its octave, and to a multiple of `least`."""
    step = max(least, (1 << (max(size, 2) - 1).bit_length() - 1) // steps)
    return -(-size // step) * step


def bucket_of(plan: Plan, steps: int, pads_attention: bool) -> Bucket:
    """Columns cost flash attention almost nothing, and padded attention their square."""
    (rows, columns), tokens = plan.mask.shape, round_up(plan.count, steps, least=64)
    keys = 0 if plan.token_of_key is None else len(plan.token_of_key) + tokens - plan.count
    columns = round_up(columns, 2, 16) if pads_attention else round_up(columns, 1, _BLOCK)
    return Bucket(tokens, round_up(keys, 1), round_up(rows, 1), columns, has_holes(plan.mask))


def fill(plan: Plan, bucket: Bucket) -> Plan:
    """The same plan, for a batch of the bucket's shape, and with as many tokens as the bucket has.

    The tokens that fill it form short rows of their own. Attention would leave a token of no row
    unwritten, and zero times the NaN that it may hold would spoil the gradients of the weights.
    """
    (rows, columns), filling = plan.mask.shape, bucket.tokens - plan.count
    tokens = np.full((bucket.rows, bucket.columns), -1, np.int32)
    tokens[:rows, :columns] = plan.token_of_position.reshape(rows, columns)
    positions = padded(plan.position_of_token, bucket.tokens)
    positions += positions // columns * (bucket.columns - columns)

    length = min(_BLOCK, bucket.columns)
    most = 2 + bucket.rows + math.ceil(max(bucket.tokens // 4, 64) / length)
    ends = np.minimum(length * np.arange(1, most - len(plan.query_offsets) + 1), filling)
    query_offsets, key_offsets = (
        np.append(offsets, offsets[-1] + ends.astype(np.int32))
        for offsets in (plan.query_offsets, plan.key_offsets)
    )
    if (keys := plan.token_of_key) is not None:
        own = np.arange(plan.count, bucket.tokens, dtype=np.int32)
        keys = np.concatenate([keys, own, np.full(bucket.keys - len(keys) - filling, -1, np.int32)])
    return Plan(tokens >= 0, positions, tokens.ravel(), query_offsets, key_offsets, keys)


def padded(array: Integers, length: int) -> Integers:
    """With copies of its last entry."""
    return np.concatenate([array, array[-1:].repeat(length - len(array))])
