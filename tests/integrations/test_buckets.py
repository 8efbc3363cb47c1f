"""All of `cuda_graphs=True` that needs no GPU: buckets, their filling, and when to capture."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from packed_models import BERT, LLAMA, assert_same_cache, compare, model_named, with_and_without
from support import calls_reported
from test_plan import batches
from tiny_models import LAYOUTS, padded_batch

from torchmask._integrations.transformers import buckets, reasons, replays, snapshot
from torchmask._integrations.transformers import plan as plans

pytestmark = pytest.mark.filterwarnings("error:torchmask")


@given(st.integers(1, 1 << 24), st.sampled_from([1, 2, 4, 8]))
def test_rounding_wastes_less_than_a_step(size, steps):
    rounded = buckets.round_up(size, steps)
    assert size <= rounded < size * (1 + 1 / steps) + 1
    assert buckets.round_up(rounded, steps) == rounded


def test_an_octave_has_as_many_sizes_as_steps():
    assert {buckets.round_up(n, 4) for n in range(1025, 2049)} == {1280, 1536, 1792, 2048}


@given(batches(), st.booleans(), st.booleans())
def test_a_filled_plan_has_its_buckets_sizes_and_a_row_for_every_token(batch, shares, pads):
    mask, ids = batch
    plan = plans.share_prefixes(mask, [ids]) if shares else plans.skip_padding(mask)
    plan = plans.with_extra_token(plan, 0)
    bucket = buckets.bucket_of(plan, 4, pads)
    filled = buckets.fill(plan, bucket)
    other = buckets.fill(
        plans.with_extra_token(plans.skip_padding(mask[:1]), 0), bucket._replace(keys=0)
    )
    assert [len(a) for a in filled.arrays()[:4]] == [len(a) for a in other.arrays()]
    assert {a.dtype for a in filled.arrays()} == {np.dtype(np.int32)}
    assert (filled.count, filled.mask.shape) == (bucket.tokens, (bucket.rows, bucket.columns))
    assert filled.query_offsets[-1] == bucket.tokens
    assert np.diff(filled.key_offsets).max() <= bucket.columns
    assert filled.query_offsets[: len(plan.query_offsets)].tolist() == plan.query_offsets.tolist()
    real = slice(plan.count - 1)
    assert filled.token_of_position[filled.position_of_token[real]].tolist() == list(
        range(plan.count - 1)
    )
    if shares:
        keys = filled.token_of_key[plan.key_offsets[-1] :]
        assert keys[keys >= 0].tolist() == list(range(plan.count, bucket.tokens))
        assert (len(filled.token_of_key), filled.key_offsets[-1]) == (
            bucket.keys,
            np.sum(filled.token_of_key >= 0),
        )


@pytest.mark.parametrize("name", [LLAMA, BERT, "MistralForCausalLM", "RobertaForMaskedLM"])
@pytest.mark.parametrize("layout", [*LAYOUTS, ["abcd", "efgh"]], ids=str)
def test_the_filling_changes_no_result(name, layout, monkeypatch):
    monkeypatch.setattr(reasons, "suits_a_graph", lambda *_: True)
    monkeypatch.setattr(replays, "_replay", lambda *_: reasons.Quiet("it has no GPU"))
    model = model_named(name, use_cache=True)
    models, batch = (
        with_and_without(model, cuda_graphs=True, share_prefixes=True),
        padded_batch(layout),
    )
    with calls_reported() as counts:
        assert_same_cache(*compare(*models, batch)[1:], batch["attention_mask"])
    assert [line.endswith("without a CUDA graph: it has no GPU") for line in counts] == [True]


def test_on_the_cpu_it_skips_padding_in_silence(any_size):
    assert compare(*with_and_without(model_named(LLAMA), cuda_graphs=True), padded_batch("right"))[
        0
    ]


def test_a_state_is_captured_on_a_repeat_while_that_pays():
    known = replays.Replays()
    assert isinstance(known.meet("a"), reasons.Quiet)
    assert known.meet("a") is known.meet("a")
    answers = [known.meet(k) for k in range(200)]
    assert "too often" in answers[-1] or "too often" in answers[-2]
    assert len(known.states) == 16


@pytest.mark.parametrize("change", ["storage", "requires_grad", "strides", "dtype"])
def test_the_places_of_tensors_count(change):
    model = torch.nn.Linear(4, 4)
    before, weight = replays.places_of(snapshot.take(model).tensors), model.weight
    weight.detach().mul_(2)
    assert replays.places_of(snapshot.take(model).tensors) == before
    others = {"storage": weight.clone(), "strides": weight.T, "dtype": weight.view(torch.int32)}
    weight.requires_grad = change not in ("requires_grad", "dtype")
    if change == "dtype":
        model.weight = torch.nn.Parameter(others[change], requires_grad=False)
    else:
        weight.data = others.get(change, weight).data
    assert replays.places_of(snapshot.take(model).tensors) != before


def test_turning_checkpointing_off_and_on_restores_the_state():
    """transformers makes a new partial each time, and adds one more copy of a hook."""
    model, snapshots = model_named(LLAMA), []
    for _ in range(3):
        model.gradient_checkpointing_disable()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        snapshots.append(snapshot.take(model.model))
    assert snapshots[1].state == snapshots[2].state
