"""Which tokens of a padded batch must run, and where each position then finds its result.

It is all worked out on the host, in time that is linear in the positions but for one sort of rows.
A position is a flat index into `[rows, columns]`, and a token is an index into the packed sequence.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int32]
RowBucket = tuple[NDArray[np.intp], slice]  # Some rows, and some columns.


class Plan(NamedTuple):
    mask: NDArray[np.bool_]
    position_of_token: Integers
    token_of_position: Integers  # -1 at padding.
    # The tokens that a row runs are its queries. They follow those that it shares, if any.
    query_offsets: Integers
    # Its keys are all of its tokens. Without sharing they are its queries, and are not listed.
    key_offsets: Integers
    token_of_key: Integers | None

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.position_of_token)

    def arrays(self) -> list[Integers]:
        """Those that the device needs."""
        return [array for array in self[1:] if array is not None]


def skip_padding(mask: NDArray[np.bool_]) -> Plan:
    positions = np.flatnonzero(mask).astype(np.int32)
    tokens = np.full(mask.size, -1, np.int32)
    tokens[mask.ravel()] = np.arange(len(positions), dtype=np.int32)
    offsets = np.searchsorted(positions, np.arange(len(mask) + 1, dtype=np.int32) * mask.shape[1])
    offsets = offsets.astype(np.int32)
    return Plan(mask, positions, tokens, offsets, offsets, None)


def share_prefixes(
    mask: NDArray[np.bool_], inputs: list[NDArray[Any]], separates_equal_rows: bool = False
) -> Plan:
    """Rows share their leading tokens for as long as they agree in all `inputs` and in their holes.

    Once the rows are sorted, each has most in common with the one just before it, of all that
    come before. With `separates_equal_rows`, the nth copy of a row shares only with the nth copies
    of other rows.
    """
    # Each row's real tokens, moved to the left. A distance of 0 marks the end of a row.
    lengths = mask.sum(1)
    is_real = np.arange(lengths.max(initial=1)) < lengths[:, None]
    positions = np.zeros(is_real.shape, np.int32)
    positions[is_real] = np.flatnonzero(mask)
    distances = np.diff(positions, prepend=positions[:, :1] - 1)
    features = np.stack([distances, *(each.ravel()[positions] for each in inputs)], -1)
    features[~is_real] = 0

    as_bytes = features.reshape(len(mask), -1).view(f"V{features[0].nbytes}")[:, 0]
    order = np.argsort(as_bytes, kind="stable")
    if separates_equal_rows:
        copy = np.arange(len(mask)) - np.searchsorted(as_bytes[order], as_bytes[order])
        features[order, 0, 0] += (
            copy  # A row's first distance says nothing, so it has room for this.
        )
        order = order[np.argsort(copy, kind="stable")]
    features, positions, is_real = features[order], positions[order], is_real[order]
    is_shared = np.zeros_like(is_real)
    is_shared[1:] = np.logical_and.accumulate((features[1:] == features[:-1]).all(-1), axis=1)
    runs = is_real & ~is_shared

    # Tokens are numbered row by row, so a shared one is the greatest so far in its column.
    tokens = np.full(runs.shape, -1, np.int32)
    tokens[runs] = np.arange(runs.sum())
    tokens = np.maximum.accumulate(tokens)
    token_of_position = np.full(mask.size, -1, np.int32)
    token_of_position[positions[is_real]] = tokens[is_real]
    is_key = is_real & runs.any(1, keepdims=True)  # A row with no queries needs no keys.
    return Plan(
        mask, positions[runs], token_of_position, _offsets(runs), _offsets(is_key), tokens[is_key]
    )


def with_extra_token(plan: Plan, position: int) -> Plan:
    """Also runs that position as a row of its own, whose result nothing reads."""

    def extended(array: Integers, last: Any) -> Integers:
        return np.append(array, np.int32(last))

    keys = plan.token_of_key
    return Plan(
        plan.mask,
        extended(plan.position_of_token, position),
        plan.token_of_position,
        extended(plan.query_offsets, plan.query_offsets[-1] + 1),
        extended(plan.key_offsets, plan.key_offsets[-1] + 1),
        keys if keys is None else extended(keys, len(plan.position_of_token)),
    )


def has_holes(mask: NDArray[np.bool_]) -> bool:
    """Whether padding lies between two real tokens of a row."""
    stretches = np.count_nonzero(mask[:, 1:] > mask[:, :-1]) + np.count_nonzero(mask[:, 0])
    return bool(stretches > np.count_nonzero(mask.any(1)))


def buckets(mask: NDArray[np.bool_], least: float) -> list[RowBucket]:
    """Sets of rows of about one length, each with the columns that hold its real positions.

    A set is cut in two where that spares the most cells, for as long as it spares `least`.
    """
    starts, ends = mask.argmax(1), mask.shape[1] - mask[:, ::-1].argmax(1)
    rows, lengths, found = np.flatnonzero(mask.any(1)), ends - starts, []
    for members in (pending := [rows[np.argsort(lengths[rows])]] if len(rows) else []):
        spared = (lengths[members[-1]] - lengths[members]) * np.arange(1, len(members) + 1)
        if spared.max() >= least:
            pending += np.split(members, [spared.argmax() + 1])
        else:
            found.append((members, slice(int(starts[members].min()), int(ends[members].max()))))
    return found


def _offsets(selected: NDArray[np.bool_]) -> Integers:
    return np.concatenate([[0], selected.sum(1).cumsum()]).astype(np.int32)
