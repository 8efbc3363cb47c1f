"""Code that a program replaces or adds, and state that it changes, between calls of a model."""

import copy
import functools
import gc
import weakref
from unittest import mock

import peft
import pytest
import torch
from packed_models import (
    BERT,
    DECODERS,
    ENCODERS,
    LANGUAGE,
    LLAMA,
    assert_runs_as_stock,
    compare,
    inputs_of,
    model_named,
    with_and_without,
)
from support import assert_steady, calls_reported
from tiny_models import labelled_batch, padded_batch, tiny_model
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import masking_utils
from transformers.models.llama import modeling_llama

import torchmask as tm
from torchmask._integrations import tally
from torchmask._integrations.transformers import plan, snapshot, verdicts

pytestmark = [
    pytest.mark.filterwarnings("error:torchmask", "ignore:fan_in_fan_out"),
    pytest.mark.usefixtures("any_size"),
]


def rolled(stock):
    """Under stock's name, it moves each result one position along."""

    @functools.wraps(stock)
    def replacement(*args, **kwargs):
        result = stock(*args, **kwargs)
        if isinstance(result, tuple):
            return result[0].roll(1, -2), *result[1:]
        return result if result is None else result.roll(1, -2)

    return replacement


REPLACED = {
    "eager_attention_forward": modeling_llama,
    "apply_rotary_pos_emb": modeling_llama,
    "rotate_half": modeling_llama,
    "create_causal_mask": modeling_llama,
    "forward": modeling_llama.LlamaMLP,
    "silu": F,
}


@pytest.mark.parametrize("name", REPLACED)
def test_a_function_that_is_replaced_after_a_packed_call(device, name, monkeypatch):
    models = with_and_without(model_named(LLAMA, device, attn_implementation="eager"))
    batch = padded_batch("right", device)
    assert compare(*models, batch)[0]
    with monkeypatch.context() as patches:
        patches.setattr(REPLACED[name], name, rolled(getattr(REPLACED[name], name)))
        assert_runs_as_stock("which test_changed_models put", *models, batch)
    assert compare(*models, batch)[0]


def test_a_method_that_is_replaced_on_an_instance(device):
    models, batch = with_and_without(model_named(BERT, device)), padded_batch("right", device)
    assert compare(*models, batch)[0]
    for model in models:
        block = model.bert.encoder.layer[0]
        block.feed_forward_chunk = rolled(block.feed_forward_chunk)
    assert_runs_as_stock("reaches feed_forward_chunk", *models, batch)


def test_one_of_transformers_masks_in_place_of_another(device, monkeypatch):
    monkeypatch.setattr(
        modeling_llama, "create_causal_mask", masking_utils.create_bidirectional_mask
    )
    models = with_and_without(model_named(LLAMA, device))
    assert_runs_as_stock(
        "reaches create_bidirectional_mask", *models, padded_batch("prefixes", device)
    )


def test_a_decoder_that_becomes_an_encoder_shares_nothing(device):
    models = with_and_without(model_named("BertLMHeadModel", device, is_decoder=True))
    batch = padded_batch(["abcd", "abce"], device)
    assert compare(*models, batch)[0] == [5]
    for model in models:
        model.config.is_decoder = False
    assert compare(*models, batch)[0] == []


def test_a_mask_that_numbers_documents(device):
    batch = padded_batch(["abc..", "defgh"], device)
    batch["attention_mask"][0, 2] = 2
    assert_runs_as_stock("number documents", *with_and_without(model_named(LLAMA, device)), batch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_positions_that_are_not_integers(device, dtype):
    positions = torch.arange(12, device=device, dtype=dtype)[None].requires_grad_()
    models, batch = with_and_without(model_named(LLAMA, device)), padded_batch("right", device)
    assert_runs_as_stock("are not integers", *models, batch, position_ids=positions)


def test_a_mask_that_needs_a_gradient(device):
    batch = padded_batch("right", device)
    mask = batch["attention_mask"] = batch["attention_mask"].float().requires_grad_()
    models = with_and_without(model_named("DebertaV2ForMaskedLM", device))
    with pytest.warns(UserWarning, match="attention_mask needs a gradient"):
        assert_close(*(torch.autograd.grad(each(**batch).loss, mask) for each in models))


def test_a_block_that_is_used_twice_cannot_fill_a_cache(device):
    model, stock = with_and_without(model_named(LLAMA, device))
    for each in (model, stock):
        each.model.layers[1] = each.model.layers[0]
    batch = padded_batch("right", device)
    assert compare(model, stock, batch)[0]
    with pytest.raises(RuntimeError, match="two blocks write to layer 0"):
        model(**batch, use_cache=True)


def test_none_for_logits_to_keep(device):
    model = model_named(LLAMA, device)
    models = with_and_without(model, skip_padding=True, skip_ignored_labels=True)
    batch = padded_batch("right", device)
    with pytest.warns(UserWarning, match="it is given logits_to_keep"):
        assert_close(*(each(**batch, logits_to_keep=None).logits for each in models))


def test_a_window_of_no_tokens(device):
    models = with_and_without(
        model_named("ModernBertDecoderForCausalLM", device, local_attention=1)
    )
    assert_runs_as_stock("its window is empty", *models, padded_batch("right", device))


@torch.no_grad()
def test_a_trace_is_right_for_another_mask(device):
    model, stock = with_and_without(model_named("LlamaModel", device, attn_implementation="eager"))
    first, second = (
        inputs_of(padded_batch(rows, device)) for rows in (["ab..", "cde."], ["abcd", "e..."])
    )
    with pytest.warns(UserWarning, match="it is traced"):
        trace = make_fx(lambda ids, mask: model(ids, mask)[0])(*first.values())
    assert_close(trace(*second.values()), stock(**second)[0])


def test_the_output_head_is_as_ever_to_other_code_during_a_step(device):
    model, batch = tiny_model(LLAMA, device), labelled_batch(device)
    tm.patch(model, skip_ignored_labels=True)
    seen = []

    def hook(block, inputs, output):
        if not seen:
            seen.extend([model.lm_head(inputs[0]).shape, copy.deepcopy(model)])

    model.model.layers[1].register_forward_hook(hook)
    assert model(**batch).logits is None
    assert seen[0] == seen[1].eval()(**batch).logits.shape == (3, 12, 128)


def test_a_model_is_judged_once_for_each_of_its_states(device):
    model = peft.get_peft_model(model_named(LLAMA, device), peft.LoraConfig(r=2))
    (model, _), batch = with_and_without(model), padded_batch("right", device)

    def go_through_the_states():
        model.train()(**batch)
        with model.disable_adapter():
            model(**batch)
        model.eval()(**batch)

    go_through_the_states(), go_through_the_states()
    with mock.patch.object(verdicts, "Verdict", wraps=verdicts.Verdict) as judging:
        go_through_the_states()
        assert judging.call_count == 0
        model.get_input_embeddings().scale_grad_by_freq = True
        with pytest.warns(UserWarning, match="frequency"):
            model(**batch)


CHANGES = {
    "an attribute": lambda model: setattr(model.layers[1].self_attn, "scaling", 0.3),
    "a new attribute": lambda model: setattr(model.norm, "anything", None),
    "a mode": lambda model: model.layers[0].mlp.eval(),
    "the config": lambda model: model.config.rope_parameters.update(factor=2),
    "a hook": lambda model: model.norm.register_forward_hook(print),
    "a module": lambda model: setattr(model.layers[0].mlp, "act_fn", torch.nn.GELU()),
    "a shared module": lambda model: model.layers.__setitem__(1, model.layers[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_snapshot_sees(change):
    model = model_named("LlamaModel")
    before = snapshot.take(model)
    assert snapshot.take(model).state == before.state
    CHANGES[change](model)
    assert snapshot.take(model).state != before.state


def test_a_verdict_keeps_no_weights_alive(device):
    model, _ = with_and_without(model_named(LLAMA, device))
    model(**padded_batch("right", device))
    weights = [weakref.ref(model.model.layers[k].mlp.up_proj.weight) for k in (1, 0)]
    gc.collect()
    gc.disable()
    try:
        del model.model.layers[1]
        assert weights[0]() is None
        del model
        assert weights[1]() is None
    finally:
        gc.enable()


def test_the_report_counts_what_calls_did(device):
    model = peft.get_peft_model(model_named(LLAMA, device), peft.LoraConfig(r=2)).train()
    model, _ = with_and_without(model)

    def skipped():
        return int(tm.report().partition(" tokens)")[0].rpartition("(")[2].replace(",", ""))

    model(**padded_batch("right", device))
    before = skipped()
    with calls_reported() as counts, pytest.warns(UserWarning, match="from test_changed_models"):
        model(**padded_batch(["abcd", "e..."], device))
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
        model(**padded_batch("right", device))
    assert skipped() - before == 2  # A packed call runs one token besides the batch's.
    assert counts.pop("fused calls of LoRA layers") == 8
    assert [(n, "as stock: a hook" in line) for line, n in counts.items()] == [(1, True)]


def test_the_report_counts_the_padding_inside_a_bucket_as_run(monkeypatch):
    cut = plan.buckets
    monkeypatch.setattr(plan, "buckets", lambda mask, _: cut(mask, least=10))
    model = model_named("MPNetForMaskedLM")
    tm.patch(model, skip_padding=True, skip_ignored_labels=True)
    before = tally.positions["skipped"]
    with calls_reported() as counts:
        model(**padded_batch([("a" * length).ljust(40, ".") for length in (40, 38, 1, 2)]))
    assert tally.positions["skipped"] - before == 2 * 38
    assert counts == {"ran calls of an output head on the labelled positions alone": 1}


@pytest.mark.parametrize("family", ENCODERS + DECODERS)
@pytest.mark.parametrize("lora", [False, True])
def test_training_reaches_a_steady_state(device, family, lora):
    model = tiny_model(LANGUAGE[family], device, pad_token_id=0, use_cache=not lora)
    if lora:
        targets = ["q_proj", "v_proj"] if "Moe" in family else "all-linear"
        model.gradient_checkpointing_enable()
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=targets)
        )
    tm.patch(model.train(), share_prefixes=True, skip_ignored_labels=True)
    batch = padded_batch("prefixes", device)
    assert_steady(lambda: model(**batch).loss.backward(), device)
