"""The plan of which tokens run, against a trie of dicts."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from torchmask._integrations.transformers import plan as plans


@st.composite
def batches(draw):
    shape = draw(array_shapes(min_dims=2, max_dims=2, max_side=7))
    ids = draw(arrays(np.int64, shape, elements=st.sampled_from([0, 1, 256])))
    return draw(arrays(bool, shape, elements=st.sampled_from([True, True, True, False]))), ids


def histories(mask, ids):
    """For each real position, all that its result depends on."""
    found = {}
    for row, (real, own) in enumerate(zip(mask, ids, strict=True)):
        columns = np.flatnonzero(real)
        for k, column in enumerate(columns):
            found[row * len(real) + column] = tuple(
                (c - columns[0], own[c]) for c in columns[: k + 1]
            )
    return found


@given(batches())
def test_each_distinct_history_runs_once_and_sees_all_of_itself(batch):
    mask, ids = batch
    plan, history = plans.share_prefixes(mask, [ids]), histories(mask, ids)
    of_token = [history[position] for position in plan.position_of_token]
    assert sorted(of_token) == sorted(set(history.values()))
    assert [of_token[t] if t >= 0 else None for t in plan.token_of_position] == [
        history.get(position) for position in range(mask.size)
    ]
    for row in range(len(mask)):
        keys = plan.token_of_key[slice(*plan.key_offsets[row : row + 2])].tolist()
        queries = list(range(*plan.query_offsets[row : row + 2]))
        assert keys[len(keys) - len(queries) :] == queries
        assert [of_token[key] for key in keys] == [
            of_token[keys[-1]][: k + 1] for k in range(len(keys))
        ]


@given(batches())
def test_without_sharing_each_real_position_runs(batch):
    mask, _ = batch
    plan = plans.skip_padding(mask)
    assert plan.position_of_token.tolist() == np.flatnonzero(mask).tolist()
    assert plan.token_of_position.tolist() == np.where(mask.ravel(), mask.cumsum() - 1, -1).tolist()
    assert np.diff(plan.query_offsets).tolist() == mask.sum(1).tolist()
    texts = ["".join(map(str, row.astype(int))) for row in mask]
    assert plans.has_holes(mask) == any("0" in text.strip("0") for text in texts)
