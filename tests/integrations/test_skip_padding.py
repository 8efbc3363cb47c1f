"""`patch(model, skip_padding=True)` and `share_prefixes=True`."""

import concurrent.futures
import copy
import functools
import pickle
import tracemalloc
import types
import warnings

import peft
import pytest
import torch
import transformers
from packed_models import (
    BERT,
    DECODERS,
    DISTINCT,
    ENCODERS,
    LANGUAGE,
    LLAMA,
    assert_runs_as_stock,
    compare,
    inputs_of,
    model_named,
    real_tokens,
    with_a_label_after_padding,
    with_and_without,
)
from support import assert_same, run_python
from tiny_models import (
    LAYOUTS,
    assert_like_stock,
    loss_and_gradients,
    padded_batch,
    tiny_model,
    tokens_run,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils
from transformers.modeling_outputs import CausalLMOutput

import torchmask as tm
from bench.measure import peak_and_kept

pytestmark = [
    pytest.mark.filterwarnings("error:torchmask", "ignore:fan_in_fan_out"),
    pytest.mark.usefixtures("any_size"),
]


@pytest.mark.parametrize("family", ENCODERS + DECODERS)
@pytest.mark.parametrize("head", ["language", "classification", "bare"])
@pytest.mark.parametrize("lora", [False, True])
def test_each_token_runs_once(device, family, head, lora):
    names = {"classification": f"{family}ForSequenceClassification", "bare": f"{family}Model"}
    model = model_named(names.get(head, LANGUAGE[family]), device)
    if lora:
        targets = ["q_proj", "v_proj"] if "Moe" in family else "all-linear"
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config).train()
    (model, stock), batch = with_and_without(model), padded_batch("prefixes", device)
    expected = [DISTINCT["prefixes"] if family in DECODERS else real_tokens(batch)]
    if head == "classification":
        batch["labels"] = batch["labels"][:, 1] % 2
    if head != "bare":
        assert compare(model, stock, batch)[0] == expected
        return
    with tokens_run() as counts, torch.no_grad():
        output = model(**inputs_of(batch), output_hidden_states=True)
    stock_output, real = (
        stock(**inputs_of(batch), output_hidden_states=True),
        batch["attention_mask"] > 0,
    )
    assert (counts, list(output)) == (expected, list(stock_output))
    for own, theirs in zip(
        *([o[0], *o.hidden_states] for o in (output, stock_output)), strict=True
    ):
        assert_close(own[real], theirs[real], rtol=1e-4, atol=1e-4)
        assert own.isfinite().all()
    assert_close(
        output.get("pooler_output"), stock_output.get("pooler_output"), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "Llama", "Mistral", "Gemma3Text"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("autocast", [False, True])
def test_every_layout_under_each_attention(device, family, layout, attention, autocast):
    """Three of these have windows, which count a hole."""
    model = model_named(LANGUAGE[family], device, attn_implementation=attention)
    (model, stock), batch = with_and_without(model), padded_batch(layout, device)
    with torch.autocast(device, torch.float16, enabled=autocast):
        counts = compare(model, stock, batch, 0.05 if autocast else 2e-4)[0]
    shared = DISTINCT | {"holes": real_tokens(batch) - 2} if family in DECODERS else {}
    assert counts == [shared.get(layout, real_tokens(batch))]


@pytest.mark.cuda
@pytest.mark.parametrize(("family", "layout"), [("Bert", "right"), ("Mistral", "prompts")])
def test_16_bit_attention_is_not_padded_again(family, layout):
    model, _ = with_and_without(model_named(LANGUAGE[family], "cuda").bfloat16())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**padded_batch(layout, "cuda"))
    called = {event.key for event in profile.key_averages()}
    assert "aten::_flash_attention_forward" in called
    assert "aten::scaled_dot_product_attention" not in called


@pytest.mark.parametrize("family", ["ModernBert", "Mistral"])
@pytest.mark.parametrize("autocast", [False, True])
def test_rows_of_very_different_lengths(device, family, autocast):
    letters = "abcdefghijklmnopqrstuvwxyz" * 12
    shapes = [(0, 300), (7, 3), (0, 140), (100, 150), (280, 20), (0, 0), (0, 33)]
    rows = [("." * start + letters[:length]).ljust(300, ".") for start, length in shapes]
    models = with_and_without(model_named(LANGUAGE[family], device, max_position_embeddings=300))
    with torch.autocast(device, torch.float16, enabled=autocast):
        assert compare(*models, padded_batch(rows, device), 0.05 if autocast else 2e-4)[0]


def test_skipping_padding_alone_shares_nothing(device):
    batch = padded_batch("prefixes", device)
    models = with_and_without(model_named(LLAMA, device), skip_padding=True)
    assert compare(*models, batch)[0] == [real_tokens(batch)]


def test_tokens_are_shared_only_if_all_their_inputs_are_equal(device):
    models = with_and_without(model_named("GPT2LMHeadModel", device))
    batch = padded_batch(["abcdef..", "..abcdeg"], device)
    counted = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    types = (counted >= 3) * torch.tensor([[0], [1]], device=device)
    assert compare(*models, batch)[0] == [12]
    assert compare(*models, batch, position_ids=counted)[0] == [7]
    assert compare(*models, batch, position_ids=counted, token_type_ids=types)[0] == [9]
    gapped = padded_batch(["abcdef..", "abc.def."], device)
    counted = (gapped["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert compare(*models, gapped, position_ids=counted)[0] == [9]


def test_rows_with_no_mask_share_too(device):
    batch = padded_batch(["abcdef", "abcxyz"], device)
    del batch["attention_mask"]
    assert compare(*with_and_without(model_named(LLAMA, device)), batch)[0] == [9]


@pytest.mark.parametrize("setting", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_decoder_that_looks_ahead_shares_nothing(device, setting):
    batch, name = (
        padded_batch("prefixes", device),
        LLAMA if "is_causal" in setting else "Gemma3ForCausalLM",
    )
    assert compare(*with_and_without(model_named(name, device, **setting)), batch)[0] == [
        real_tokens(batch)
    ]


@pytest.mark.parametrize("name", [LLAMA, "RobertaForMaskedLM"])
def test_embeddings_for_input(device, name):
    models, batch = with_and_without(model_named(name, device)), padded_batch("prefixes", device)
    batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, 32, device=device)
    assert compare(*models, batch)[0] == [real_tokens(batch)]


def test_prompt_tuning(device):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    models = with_and_without(peft.get_peft_model(model_named(LLAMA, device), config).train())
    batch = padded_batch("right", device)
    assert compare(*models, batch)[0] == [real_tokens(batch) + 3 * 4]


def test_rotary_embeddings_that_scale_by_the_longest_position(device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    models = with_and_without(
        model_named(LLAMA, device, rope_parameters=rope, max_position_embeddings=4)
    )
    assert compare(*models, padded_batch("prefixes", device))[0]


@pytest.mark.parametrize(
    "convert", [torch.Tensor.bool, torch.Tensor.float, lambda m: m.T.contiguous().T * 2]
)
def test_any_kind_of_mask(device, convert):
    batch = padded_batch("both", device)
    batch["attention_mask"] = convert(batch["attention_mask"])
    assert compare(*with_and_without(model_named(LLAMA, device)), batch)[0]


@pytest.mark.parametrize("name", [LLAMA, BERT])
@pytest.mark.parametrize("rows", [["abc.", "....", "abde"], ["....", "...."]])
def test_rows_that_are_all_padding(device, name, rows):
    model, stock = with_and_without(model_named(name, device))
    batch = padded_batch(rows, device)
    if real_tokens(batch):
        assert compare(model, stock, batch)[0]
    model.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        logits = model(**inputs_of(batch)).logits
        (logits * batch["attention_mask"][..., None]).square().sum().backward()
    assert logits.isfinite().all()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_the_experts_balancing_loss(device):
    models = with_and_without(model_named("Qwen3MoeForCausalLM", device, router_aux_loss_coef=1.0))
    counts, output, stock_output = compare(
        *models, padded_batch("prompts", device), output_router_logits=True
    )
    assert counts == [DISTINCT["prompts"]]
    assert_close(output.aux_loss, stock_output.aux_loss)
    assert output.router_logits[0].shape == stock_output.router_logits[0].shape


@pytest.mark.parametrize("name", [LLAMA, BERT])
def test_with_ignored_labels_skipped_too(device, name):
    models = with_and_without(
        model_named(name, device), share_prefixes=True, skip_ignored_labels=True
    )
    counts, output, _ = compare(*models, padded_batch("prompts", device))
    assert counts
    assert output.logits is None


@pytest.mark.cuda
@pytest.mark.parametrize("name", [LLAMA, BERT])
def test_one_host_sync_serves_all_three_options(name):
    model = model_named(name, "cuda").bfloat16()
    tm.patch(model, share_prefixes=True, skip_ignored_labels=True)
    batch = padded_batch("prompts", "cuda")
    loss_and_gradients(model, **batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(**batch).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(w.message) for w in caught) == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpoints_run_again_after_other_batches(device, reentrant, autocast):
    """With dropout, a checkpointed model must equal the same patched model without."""

    def gradients(checkpointed):
        torch.manual_seed(0)
        model = tiny_model("MistralForCausalLM", device, attention_dropout=0.3, sliding_window=4)
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        tm.patch(model, share_prefixes=True)
        with tokens_run() as counts, torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = sum(model(**padded_batch(layout, device)).loss for layout in ("prompts", "left"))
        assert len(counts) == 2
        loss.backward()
        return loss.detach(), {name: p.grad for name, p in model.named_parameters()}

    assert_like_stock(gradients(True), gradients(False), 0.03 if autocast else 1e-5)


def test_a_whole_model_in_a_checkpoint_that_ends_in_eval(device):
    def gradients(model):
        loss = checkpoint(
            lambda: model(**padded_batch("prompts", device)).loss, use_reentrant=False
        )
        model.eval()
        loss.backward()
        return loss.detach(), {name: p.grad for name, p in model.named_parameters()}

    assert_like_stock(*map(gradients, with_and_without(model_named(LLAMA, device, use_cache=True))))


@pytest.mark.parametrize("autocast", [False, True])
def test_attention_dropout_drops_and_is_shared_with_a_prefix(device, autocast):
    model, _ = with_and_without(model_named("LlamaModel", device, attention_dropout=0.5))
    batch = inputs_of(padded_batch(["abcdef", "abcdx."], device))
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        first, second = (model(**batch).last_hidden_state for _ in range(2))
    assert_same(first[0, :4], first[1, :4])
    assert not torch.allclose(first, second, atol=0.01)


def test_a_quantised_model(device, tmp_path):
    pytest.importorskip("bitsandbytes")
    model_named(LLAMA).save_pretrained(tmp_path)
    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, quantization_config=quantisation, device_map=device
    )
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)).train()
    batch = padded_batch("prompts", device)
    expected = copy.deepcopy(loss_and_gradients(model, **batch)[0])
    tm.patch(model, share_prefixes=True)
    with tokens_run() as counts:
        assert_like_stock(loss_and_gradients(model, **batch)[0], expected, 0.02)
    assert counts == [DISTINCT["prompts"]]


def test_a_label_that_the_last_pad_predicts(device):
    batch = padded_batch("left", device)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_runs_as_stock(
        "its loss reads a padded", *with_and_without(model_named(LLAMA, device)), batch
    )


@pytest.mark.parametrize("name", [LLAMA, BERT, "BertForTokenClassification"])
def test_labels_on_padding(device, name):
    batch = padded_batch("right", device)
    batch["labels"] = batch["input_ids"] % 2
    assert_runs_as_stock(
        "its loss reads a padded", *with_and_without(model_named(name, device)), batch
    )


@pytest.mark.parametrize(
    ("family", "layout", "pad", "reason"),
    [
        ("Bert", "left", 0, "first position"),
        ("Roberta", "left", 0, "first position"),
        ("Llama", "right", 1, "last token"),
    ],
)
def test_a_pooler_that_reads_padding(device, family, layout, pad, reason):
    models = with_and_without(model_named(f"{family}ForSequenceClassification", device))
    batch = padded_batch(layout, device, pad) | {"labels": torch.arange(4, device=device) % 2}
    assert_runs_as_stock(reason, *models, batch)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("BertForQuestionAnswering", "may read padded positions"),
        ("BartForConditionalGeneration", "BartModel is not known"),
        ("FNetModel", "FNetModel is not known"),
    ],
)
def test_a_model_that_cannot_be_served_is_named(name, reason):
    model = model_named(name)
    with pytest.warns(UserWarning, match=reason):
        tm.patch(model, skip_padding=True)
    assert type(model) is getattr(transformers, name)
    with pytest.warns(UserWarning, match="found no transformers model"):
        tm.patch(torch.nn.Linear(2, 2), skip_padding=True)


def test_a_source_as_long_as_the_target(device):
    models = with_and_without(
        model_named("BertLMHeadModel", device, is_decoder=True, add_cross_attention=True)
    )
    source = torch.randn(4, 12, 32, device=device)
    assert_runs_as_stock(
        "encoder_hidden_states",
        *models,
        padded_batch("right", device),
        encoder_hidden_states=source,
    )


class AlongTheRow(torch.nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


CHANGES = {
    "a hook or a wrapped forward on its LlamaMLP": lambda model: model.model.layers[
        0
    ].mlp.register_forward_hook(lambda _, __, y: y - y.mean(1, keepdim=True)),
    "its AlongTheRow may mix positions": lambda model: setattr(
        model.model.layers[1], "mlp", AlongTheRow()
    ),
    "a hook or a wrapped forward on its Linear": lambda model: model.lm_head.register_forward_hook(
        lambda _, __, y: y - y.mean(1, keepdim=True)
    ),
    "a hook or a wrapped forward on its LlamaModel": lambda model: (
        model.model.register_forward_hook(lambda _, __, y: type(y)(y[0].flip(1)))
    ),
    "AlongTheRow may mix": lambda model: setattr(
        model, "lm_head", torch.nn.Sequential(AlongTheRow(), model.lm_head)
    ),
    "scales gradients by the frequency": lambda model: setattr(
        model.model.embed_tokens, "scale_grad_by_freq", True
    ),
    "its loss function was replaced": lambda model: setattr(
        model, "loss_function", lambda logits, **_: logits.square().mean()
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_users_code_inside_the_model_sees_every_position(device, reason):
    models = with_and_without(model_named(LLAMA, device))
    for model in models:
        CHANGES[reason](model)
    assert_runs_as_stock(reason, *models, padded_batch("right", device))


class Tagger(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body, self.head = model_named("BertModel"), head


def test_a_body_beside_a_layer_that_reads_every_position():
    model, batch = Tagger(torch.nn.LSTM(32, 2)), inputs_of(padded_batch("right"))
    with pytest.warns(UserWarning, match="the LSTM that goes with it may read padded positions"):
        tm.patch(model, skip_padding=True)
    assert type(model.body) is transformers.BertModel
    other = Tagger(torch.nn.Linear(32, 2))
    other.head.holder = other
    for patched, body in [(model.body, model.body), (other, other.body)]:
        tm.patch(patched, skip_padding=True)
        with tokens_run() as counts:
            body(**batch)
        assert counts == [real_tokens(batch)]


def test_an_attention_function_of_your_own(device, monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    sdpa = functions["sdpa"]

    def by_position(module, query, *args, position_ids, **options):
        return sdpa(module, query * position_ids[:, None, :, None], *args, **options)

    monkeypatch.setitem(functions, "sdpa", by_position)
    models = with_and_without(model_named(LLAMA, device, attn_implementation="sdpa"))
    assert_runs_as_stock("not one of transformers' own", *models, padded_batch("right", device))


def test_a_last_layer_that_looks_ahead_shares_nothing(device):
    models, batch = (
        with_and_without(model_named(LLAMA, device)),
        padded_batch(["abc", "abd"], device),
    )
    for model in models:
        model.model.layers[-1].self_attn.is_causal = False
    assert compare(*models, batch)[0] == []


def test_generation_with_no_cache_from_rows_that_end_in_padding(device):
    models = [m.eval() for m in with_and_without(model_named(LLAMA, device))]
    options = inputs_of(padded_batch("right", device)) | {"use_cache": False, "max_new_tokens": 2}
    with pytest.warns(UserWarning, match="only the last position's logits"):
        assert_same(*(model.generate(**options) for model in models))


def test_a_setting_that_computes_with_the_mask_itself(device):
    model = model_named(
        "GPT2LMHeadModel", device, reorder_and_upcast_attn=True, attn_implementation="eager"
    )
    models = with_and_without(model)
    assert_runs_as_stock("uses its mask outside", *models, padded_batch("right", device))


@pytest.mark.parametrize("change", ["replaces", "writes"])
@pytest.mark.parametrize("name", ["input_ids", "attention_mask"])
def test_inputs_that_change_between_the_head_model_and_its_body(device, name, change):
    def hook(body, args, kwargs):
        kwargs[name] = kwargs[name].clone() if change == "replaces" else kwargs[name]
        kwargs[name][0, 1] = 0
        return args, kwargs

    model, stock = with_and_without(model_named(LLAMA, device))
    for each in (model, stock):
        each.model.register_forward_pre_hook(hook, with_kwargs=True)
    with pytest.warns(UserWarning, match="a hook or a wrapped forward|loss reads a padded"):
        assert compare(model, stock, padded_batch("right", device))[0] == []


def as_a_trainer_does(self, labels, **inputs):
    logits = self.lm_head(self.model(**inputs).last_hidden_state)
    return CausalLMOutput(self.loss_function(logits, labels, self.config.vocab_size))


@pytest.mark.parametrize("replaced", ["before patch", "after patch"])
def test_a_forward_that_a_trainer_replaces(device, replaced):
    model = model_named(LLAMA, device)
    models = [model] if replaced == "before patch" else with_and_without(model)
    for each in models:
        each.forward = types.MethodType(as_a_trainer_does, each)
    model, stock = with_and_without(model) if replaced == "before patch" else models

    assert compare(model, stock, padded_batch("left", device))[0]
    assert compare(copy.deepcopy(model), stock, padded_batch("left", device))[0]
    assert_runs_as_stock(
        "reads a padded position", model, stock, with_a_label_after_padding(device)
    )
    tm.unpatch(model)
    assert model.forward == types.MethodType(as_a_trainer_does, model)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("style", ["other name", "positional", "signature of the method"])
def test_a_replaced_forward_whose_loss_reads_padding(device, style, training):
    model, batch = model_named(LLAMA, device).train(training), with_a_label_after_padding(device)
    stored = model.forward

    def replacement(self, *args, targets=None, **kwargs):
        return stored(*args, **{"labels": targets} | kwargs)

    if style == "signature of the method":
        replacement = functools.wraps(stored)(replacement)
    model.forward = types.MethodType(replacement, model)
    inputs = batch["input_ids"], batch["attention_mask"]
    options = {
        "targets" if style == "other name" else "labels": batch["labels"],
        "use_cache": False,
    }
    expected = model(*inputs, **options).loss
    tm.patch(model, skip_padding=True)
    with pytest.warns(UserWarning, match="the last pad before|reads a padded position"):
        torch.testing.assert_close(model(*inputs, **options).loss, expected)


def test_a_new_model_of_a_patched_class_is_stock():
    model, batch = model_named(LLAMA), padded_batch("right")
    tm.patch(model, skip_padding=True)
    with tokens_run() as counts:
        assert copy.deepcopy(type(model)(model.config))(**batch).logits is not None
    assert counts == []


@pytest.mark.parametrize("training", [False, True])
def test_a_body_that_runs_without_its_language_head(device, training):
    model, stock = with_and_without(model_named(LLAMA, device, use_cache=False).train(training))
    for each in (model, stock):
        each.forward = functools.partial(as_a_trainer_does, each)
    assert compare(model, stock, padded_batch("right", device))[0]
    assert compare(model, stock, padded_batch("left", device))[0]
    with pytest.raises(RuntimeError, match="reads 3 padded positions"):
        model(**with_a_label_after_padding(device)).loss.backward()


@pytest.mark.parametrize("part", ["", "model"])
def test_a_forward_that_was_hidden_before_patch(part):
    model = model_named(LLAMA)
    model.get_submodule(part).forward = functools.partial(model.get_submodule(part).forward)
    with pytest.warns(UserWarning, match="cannot see into"):
        assert tm.patch(model, skip_padding=True) == []


@pytest.mark.parametrize("prepared", ["before patch", "after patch"])
def test_accelerates_mixed_precision(accelerator, prepared):
    model, batch = model_named(LLAMA), padded_batch("left")
    expected = accelerator.prepare(copy.deepcopy(model))(**batch).loss
    steps = [accelerator.prepare, functools.partial(tm.patch, skip_padding=True)]
    for step in steps if prepared == "before patch" else reversed(steps):
        step(model)
    with tokens_run() as counts:
        torch.testing.assert_close(model(**batch).loss, expected, rtol=1e-2, atol=0)
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**batch)
    assert counts == [batch["attention_mask"].sum()] * 2


def test_causal_layers_under_a_mask_that_looks_ahead(device, monkeypatch):
    def bidirectional(config, inputs_embeds, attention_mask, **_):
        return masking_utils.create_bidirectional_mask(config, inputs_embeds, attention_mask)

    monkeypatch.setattr(
        transformers.models.llama.modeling_llama, "create_causal_mask", bidirectional
    )
    with pytest.warns(UserWarning, match="reaches bidirectional, which test_skip_padding put"):
        compare(*with_and_without(model_named(LLAMA, device)), padded_batch("prefixes", device))


@pytest.mark.skipif(not hasattr(peft, "VeloraConfig"), reason="this peft has no VeLoRA")
def test_a_variant_of_lora_that_mixes_positions():
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], init_lora_weights=False, velora_config=peft.VeloraConfig()
    )
    model = peft.get_peft_model(model_named(LLAMA), config).train()
    with pytest.warns(UserWarning, match="left 2 LoRA layers"):
        models = with_and_without(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torchmask runs peft's forward")
        assert_runs_as_stock("VeloraLinearVariant may mix", *models, padded_batch("right"))


def test_code_that_normalises_each_position_before_it_masks(device):
    batch, results = inputs_of(padded_batch("right", device)), []
    for each in with_and_without(model_named(BERT, device).bert):
        state = each(**batch).last_hidden_state
        results.append(
            state / state.norm(dim=-1, keepdim=True) * batch["attention_mask"][..., None]
        )
    assert_close(*results)


@pytest.mark.parametrize("family", ["ModernBertDecoder", "CTRL"])
def test_a_classifier_that_pools_the_last_token_under_another_name(family):
    models = with_and_without(model_named(f"{family}ForSequenceClassification"))
    batch = padded_batch("right", pad=1)
    batch["labels"] = torch.zeros(len(batch["labels"]), dtype=torch.long)
    assert_runs_as_stock("it pools the last token", *models, batch)


def test_attention_weights_and_masks_of_four_dims(device):
    models = with_and_without(model_named(LLAMA, device, attn_implementation="eager"))
    batch = padded_batch("right", device)
    assert_runs_as_stock("attention weights", *models, batch, output_attentions=True)
    batch["attention_mask"] = torch.zeros(4, 1, 12, 12, device=device)
    assert_runs_as_stock("its attention_mask", *models, batch)


@pytest.mark.parametrize("shape", [(3, 12), (4, 12, 1, 1, 1)])
def test_a_mask_of_the_wrong_shape_gets_stocks_error(shape):
    warnings.filterwarnings("ignore", "torchmask runs the blocks")
    batch, errors = padded_batch("right") | {"attention_mask": torch.zeros(shape)}, []
    for model in with_and_without(model_named(LLAMA)):
        with pytest.raises((IndexError, RuntimeError)) as raised:
            model(**batch)
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]


def test_small_and_full_batches_run_as_stock_in_silence(device):
    models = with_and_without(model_named(LLAMA, device))
    assert compare(*models, padded_batch(["abc", "def"], device))[0] == []
    torch.ops.torchmask._ignore_thresholds(False)
    assert compare(*models, padded_batch("prompts", device))[0] == []


def test_positional_arguments_and_tuples():
    (model, stock), batch = with_and_without(model_named("BertModel")), padded_batch("right")
    args = batch["input_ids"], batch["attention_mask"]
    with tokens_run() as counts:
        output = model(*args, return_dict=False)
    assert (type(output), len(counts)) == (tuple, 1)
    assert_close(output[1], stock(*args)[1])
    with pytest.raises(TypeError, match="multiple values"):
        model(*args, input_ids=args[0])


def test_threads_share_a_model(device):
    model, stock = (m.eval() for m in with_and_without(model_named(LLAMA, device)))
    batches = [padded_batch(layout, device) for layout in LAYOUTS] * 4
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda batch: model(**batch).loss, batches))
    assert_close(losses, [stock(**batch).loss for batch in batches])


def test_it_copies_pickles_saves_and_unpatches(tmp_path):
    model = model_named(LLAMA)
    stock, batch = copy.deepcopy(model), padded_batch("prompts")
    assert (
        tm.patch(model, skip_padding=True) == tm.patch(model, share_prefixes=True) == ["", "model"]
    )
    assert tm.patch(model, skip_padding=True) == []
    checkpoint(lambda: model(**batch).loss, use_reentrant=False)
    stored = pickle.dumps(model)
    assert b"torchmask._" not in stored
    model.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == [LLAMA]
    model.config.architectures = model.config.dtype = None
    assert vars(model.config) == vars(stock.config)
    assert_close(model.state_dict(), stock.state_dict())
    for clone in (copy.deepcopy(model), pickle.loads(stored), model):
        assert compare(clone, stock, batch)[0] == [DISTINCT["prompts"]]
        assert tm.unpatch(clone) == ["", "model"]
        assert compare(clone, stock, batch)[0] == []
        assert [type(m) for m in clone.modules()] == [type(m) for m in stock.modules()]
        assert not [name for m in clone.modules() for name in vars(m) if "torchmask" in name]


@pytest.mark.slow
def test_a_pickle_packs_in_a_new_process(tmp_path):
    model, _ = with_and_without(model_named("LlamaModel"))
    torch.save((model, inputs_of(padded_batch("right"))), tmp_path / "model.pt")
    code = """
import sys, torch, torchmask
model, batch = torch.load(sys.argv[1], weights_only=False)
torchmask.load_ops()
torch.ops.torchmask._ignore_thresholds(True)
state = model(**batch).last_hidden_state
print(state[1, -1].eq(1).all().item())  # Packing gives padding ones.
"""
    process = run_python(code, tmp_path / "model.pt")
    assert process.stdout == "True\n", process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("how", ["in place", "wrapped"])
@pytest.mark.parametrize("autocast", [False, True])
def test_compiled_blocks_take_any_number_of_tokens(device, dynamic, how, autocast):
    model, stock = with_and_without(model_named(LLAMA, device))
    graphs, blocks = [], model.model.layers
    torch.compiler.reset()
    options = {
        "backend": lambda graph, _: graphs.append(graph) or graph,
        "dynamic": dynamic,
        "fullgraph": True,
    }
    for k, block in enumerate(blocks):
        if how == "wrapped":
            blocks[k] = torch.compile(block, **options)
        else:
            block.compile(**options)
    for spare in range(4):
        batch = padded_batch(["abcdefghijkl", "abcdxyzuv"[: 9 - spare].ljust(12, ".")], device)
        with tokens_run() as counts, torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
            assert_close(loss, stock(**batch).loss, rtol=0.02 if autocast else 1e-5, atol=0)
        loss.backward()
        assert (counts, len(graphs)) == ([17 - spare], 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [LLAMA, BERT])
def test_a_model_that_is_compiled_whole(device, name):
    model, stock = with_and_without(
        model_named(name, device), share_prefixes=True, skip_ignored_labels=True
    )
    graphs = []
    torch.compiler.reset()
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    for layout in ("prompts", "right"):
        assert compare(model, stock, padded_batch(layout, device))[0]
    assert max(len(graph.graph.nodes) for graph in graphs) > 50


@pytest.mark.slow
def test_a_body_whose_forward_is_compiled(device):
    model, stock = with_and_without(model_named(LLAMA, device))
    model.model.forward = torch.compile(model.model.forward, backend="eager")
    assert compare(model, stock, padded_batch("right", device))[0]


@pytest.mark.slow
def test_other_models_still_compile_whole_and_a_patched_one_exports(device):
    model, stock = (m.eval() for m in with_and_without(model_named("BertModel", device)))
    batch = inputs_of(padded_batch("right", device))
    torch.compiler.reset()
    expected = stock(**batch).pooler_output
    assert_close(
        torch.compile(stock, fullgraph=True, backend="eager")(**batch).pooler_output, expected
    )
    assert_close(torch.export.export(model, (), batch).module()(**batch).pooler_output, expected)


@pytest.mark.slow
def test_memory_is_linear_in_the_rows(device):
    model, _ = with_and_without(model_named("LlamaModel", device))

    def peaks(rows):
        ids = torch.randint(1, 4, (rows, 16), device=device)
        mask = torch.arange(16, device=device) < torch.randint(12, 17, (rows, 1), device=device)
        tracemalloc.start()
        model(ids, mask)
        on_host = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return on_host, peak_and_kept(lambda: model(ids, mask), device)[0]

    with tokens_run() as counts:
        few, many = peaks(1024), peaks(4096)
    assert len(counts) == 4
    assert all(more <= 4.2 * less for less, more in zip(few, many, strict=True))


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
def test_a_bfloat16_loss_curve_follows_stocks(graphs):
    def curve(model):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
        columns = torch.arange(48, device="cuda")
        for _ in range(300):
            # Pairs of rows count upwards together, and then part.
            ids = (torch.randint(100, (8, 1), device="cuda").repeat(2, 1) + columns) % 100
            ids[8:, 20:] = (ids[8:, 20:] + 7) % 100
            mask = columns < torch.randint(10, 49, (16, 1), device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(
                    input_ids=ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)
                ).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses).view(-1, 10).mean(1)

    models = with_and_without(
        tiny_model(LLAMA, "cuda"), cuda_graphs=graphs, share_prefixes=True, skip_ignored_labels=True
    )
    with tokens_run() as counts:
        ours, stock = map(curve, models)
    assert len(counts) == 300
    assert stock[-1] < stock[0] / 4
    assert_close(ours, stock, rtol=0.02, atol=0.005)
