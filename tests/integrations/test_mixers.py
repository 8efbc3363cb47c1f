"""Hybrids, and encoders with relative positions, whose mixers get rows."""

import copy
import pickle

import peft
import pytest
import torch
from packed_models import (
    DISTINCT,
    assert_runs_as_stock,
    assert_same_cache,
    compare,
    inputs_of,
    model_named,
    real_tokens,
    with_and_without,
)
from support import assert_same, assert_steady, calls_reported
from tiny_models import LAYOUTS, padded_batch, tokens_run
from torch.testing import assert_close

import torchmask as tm

pytestmark = [pytest.mark.filterwarnings("error:torchmask"), pytest.mark.usefixtures("any_size")]

HYBRIDS = [
    f"{name}ForCausalLM" for name in ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next", "Lfm2", "NemotronH")
]
ENCODERS = ["MPNetForMaskedLM", "DebertaV2ForMaskedLM"]
DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 4,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "conv_kernel_size": 3,
}


def mixing(name, device="cpu"):
    """Its biases are not zero, so that padding on the left moves a state."""
    model = model_named(
        name,
        device,
        **DEBERTA_V3 if "Deberta" in name else {"pad_token_id": 1} if "MPNet" in name else {},
    )
    for key, parameter in model.named_parameters():
        if key.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize("name", HYBRIDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_hybrid_runs_each_token_once(device, name, layout):
    batch = padded_batch(layout, device)
    counts = compare(*with_and_without(mixing(name, device)), batch, 1e-3)[0]
    assert counts == [
        (DISTINCT | {"holes": real_tokens(batch) - 2}).get(layout, real_tokens(batch))
    ]


def test_a_body_that_runs_in_buckets_shares_nothing():
    models = with_and_without(mixing("FalconForCausalLM", "cpu"))
    assert compare(*models, padded_batch(["abcdefgh", "abcdxy.."]))[0] == [14]


def test_a_hybrid_shares_only_tokens_in_the_same_column(device):
    batch = padded_batch(["abcdef..", "..abcdeg"], device)
    counted = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    models = with_and_without(mixing("Lfm2ForCausalLM", device))
    assert compare(*models, batch, position_ids=counted)[0] == [12]


@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM", "Lfm2ForCausalLM", "DebertaV2ForMaskedLM"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_lora_checkpoints_and_autocast(device, name, reentrant):
    model = mixing(name, device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    models = with_and_without(peft.get_peft_model(model, config).train())
    batch = padded_batch("prefixes", device)
    with torch.autocast(device, torch.float16):
        assert compare(*models, batch, 0.1)[0]
    assert_steady(lambda: models[0](**batch).loss.backward(), device)


@pytest.mark.parametrize("name", HYBRIDS)
@torch.no_grad()
def test_generation_goes_on_from_the_states_of_a_packed_prompt(device, name):
    models = with_and_without(mixing(name, device).eval())
    batch = inputs_of(padded_batch(["..abcdef", "..abcdef", "stuvwxyz"], device)) | {
        "use_cache": True
    }
    assert_same_cache(*(each(**batch) for each in models), batch["attention_mask"])
    with tokens_run() as counts:
        assert_same(*(each.generate(**batch, max_new_tokens=4) for each in models))
    assert counts == [14]


def test_a_hybrid_copies_pickles_and_unpatches():
    (model, stock), batch = with_and_without(mixing("Lfm2ForCausalLM")), padded_batch("prefixes")
    stored = pickle.dumps(model)
    assert b"torchmask._" not in stored
    for clone in (copy.deepcopy(model), pickle.loads(stored)):
        assert compare(clone, stock, batch)[0]
        tm.unpatch(clone)
        assert [type(m) for m in clone.modules()] == [type(m) for m in stock.modules()]
    model.model.layers[0].conv = copy.deepcopy(stock.model.layers[0].conv)
    assert_runs_as_stock("its Lfm2ShortConv was added after patch", model, stock, batch)


@pytest.mark.slow
def test_a_hybrids_compiled_blocks(device):
    model, stock = with_and_without(mixing("Lfm2ForCausalLM", device))
    torch.compiler.reset()
    for block in model.model.layers:
        block.compile(backend="eager", fullgraph=True)
    for layout in ("right", "prefixes"):
        assert compare(model, stock, padded_batch(layout, device))[0]


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_with_relative_positions(device, name):
    models, pad = with_and_without(mixing(name, device)), int("MPNet" in name)
    with calls_reported() as counts, torch.profiler.profile(record_shapes=True) as profile:
        assert compare(*models, padded_batch(["abcdefgh", "xy......", "pq......"], device, pad))[0]
    widths = {tuple(e.input_shapes[0]) for e in profile.events() if e.name == "aten::gelu"}
    assert {(1, 8, 64), (2, 2, 64)} <= widths
    assert not counts
    assert_runs_as_stock(
        "only the padding on the right", *models, padded_batch("left", device, pad)
    )


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM", "Lfm2ForCausalLM", *ENCODERS])
def test_cuda_graphs_replay_or_say_why_not(name, recwarn):
    models = with_and_without(mixing(name, "cuda"), cuda_graphs=True, share_prefixes=True)
    with calls_reported() as counts:
        for layout in ["right", "prefixes"] * 3:
            assert compare(*models, padded_batch(layout, "cuda", int("MPNet" in name)), 1e-3)[0]
    said = [
        each for each in recwarn if "without a CUDA graph: its capture failed" in str(each.message)
    ]
    assert any(line.startswith("replayed") for line in counts) != bool(said)
    assert name in ENCODERS or not said, counts


@pytest.mark.download
def test_pretrained_mpnet_in_sentence_transformers(device):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-mpnet-base-v2", device=device)
    texts = [
        "A cat.",
        "The quick brown fox jumps over the lazy dog, twice. " * 6,
        "Why not?",
        "So it goes, as they say.",
    ]
    expected = model.encode(texts)
    tm.patch(model, skip_padding=True)
    with tokens_run() as counts:
        assert_close(model.encode(texts), expected, rtol=1e-4, atol=1e-5)
    assert counts
