"""What a packed call leaves at padded positions, and what happens to code that reads it."""

import peft
import pytest
import torch
import transformers
from packed_models import (
    BERT,
    LLAMA,
    compare,
    inputs_of,
    model_named,
    real_tokens,
    with_a_label_after_padding,
    with_and_without,
)
from support import assert_same
from tiny_models import padded_batch, tokens_run
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchmask as tm

pytestmark = [pytest.mark.filterwarnings("error:torchmask"), pytest.mark.usefixtures("any_size")]


def raises_for_padding():
    return pytest.raises(RuntimeError, match=r"torchmask: .* padded positions.* mask.*unpatch")


@pytest.mark.parametrize("name", ["BertModel", "LlamaModel"])
@torch.no_grad()
def test_padding_holds_no_trace_of_another_row(device, name):
    model, _ = with_and_without(model_named(name, device).eval())
    first, second = (
        model(**inputs_of(padded_batch([row, "xy..", "z..."], device)), output_hidden_states=True)
        for row in ("abcd", "efgh")
    )
    for one, other in zip(first.hidden_states, second.hidden_states, strict=True):
        assert one.isfinite().all()
        assert_same(one[1:, 2:], other[1:, 2:])


def cached_keys(output):
    return output[1].layers[0].keys


LOSSES = {
    "a mean of the last state": ("BertModel", {}, lambda output: output[0].mean(1).square().sum()),
    "all logits": (LLAMA, {}, lambda output: output.logits.square().mean()),
    "all router logits": (
        "Qwen3MoeForCausalLM",
        {"output_router_logits": True},
        lambda output: output.router_logits[0].sum(),
    ),
    "all cached keys": (
        "LlamaModel",
        {"use_cache": True},
        lambda output: cached_keys(output).sum(),
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("how", ["backward", "grad"])
def test_a_loss_that_reads_padding_raises(device, loss, how):
    name, options, loss_of = LOSSES[loss]
    model, stock = with_and_without(model_named(name, device))
    batch = padded_batch("right", device)
    value = loss_of(model(**inputs_of(batch), **options))
    with raises_for_padding():
        if how == "backward":
            value.backward()
        else:
            torch.autograd.grad(value, model.get_input_embeddings().weight)
    if name.endswith("LM"):
        assert compare(model, stock, batch)[0]


def test_a_patched_body_under_a_stock_head(device):
    model = model_named(LLAMA, device)
    tm.patch(model.model, skip_padding=True)
    with raises_for_padding():
        model(**with_a_label_after_padding(device)).loss.backward()
    answers = model_named("BertForQuestionAnswering", device)
    answers.bert = with_and_without(model_named("BertModel", device))[0]
    ends = dict.fromkeys(["start_positions", "end_positions"], torch.ones(4, device=device).long())
    with raises_for_padding():
        answers(**inputs_of(padded_batch("right", device)), **ends).loss.backward()


@pytest.mark.parametrize("name", [LLAMA, "BertForTokenClassification"])
@pytest.mark.parametrize("kept", [0, 3])
@pytest.mark.parametrize("rows", ["right", ["abc....."]], ids=["several rows", "one row"])
def test_a_head_that_trains_on_a_frozen_body(device, name, kept, rows):
    model, _ = with_and_without(model_named(name, device))
    model.base_model.requires_grad_(False)
    batch = inputs_of(padded_batch(rows, device))
    logits = model(**batch, logits_to_keep=kept).logits
    real = batch["attention_mask"][:, -logits.shape[1] :, None]
    (logits * real).sum().backward(retain_graph=True)
    with raises_for_padding():
        logits.sum().backward()


@pytest.mark.parametrize("name", ["BertModel", BERT, "BertForTokenClassification"])
def test_a_frozen_model_under_a_layer_of_the_users(device, name):
    models = with_and_without(model_named(name, device).requires_grad_(False))
    if name == "BertModel":
        models[0].pooler.requires_grad_()
    batch = inputs_of(padded_batch("right", device))
    with pytest.warns(UserWarning, match=r"it is frozen.* torch\.no_grad"):
        assert_close(*(each(**batch)[0].mean(1) for each in models))
    with tokens_run() as counts, torch.no_grad():
        models[0](**batch)
    assert counts == [real_tokens(batch)]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("LlamaModel", {"attention_dropout": 0.5}, "it is frozen"),
        ("JambaModel", {"attention_dropout": 0.5}, "pass use_cache=False"),
        ("FalconModel", {"hidden_dropout": 0.5}, "pass use_cache=False"),
    ],
)
def test_both_runs_of_a_cached_loss_draw_the_same_masks(device, name, options, reason):
    model = model_named(name, device, use_cache=True, **options)
    if reason == "it is frozen":
        model.requires_grad_(False)
    else:
        model.gradient_checkpointing_enable()
    tm.patch(model, skip_padding=True)
    batch, states = inputs_of(padded_batch("right", device)), []
    with pytest.warns(UserWarning, match="torchmask") as caught:
        for has_gradients in (False, True):
            torch.manual_seed(0)
            with torch.set_grad_enabled(has_gradients):
                states.append(model(**batch)[0])
    assert reason in str(caught[-1].message)
    assert_close(*states)


def test_prompt_tuning_and_a_disabled_adapter_are_packed_despite_dropout(device):
    tuning = peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=3)
    tuned = peft.get_peft_model(model_named("BertModel", device, hidden_dropout_prob=0.1), tuning)
    adapted = peft.get_peft_model(model_named(LLAMA, device), peft.LoraConfig(lora_dropout=0.1))
    for model in (tuned, adapted):
        tm.patch(model.train(), skip_padding=True)
    batch = inputs_of(padded_batch("right", device))
    with tokens_run() as counts:
        tuned(**batch)
        with adapted.disable_adapter(), torch.no_grad():
            adapted(**batch)
    assert counts == [real_tokens(batch) + 3 * 4, real_tokens(batch)]


def test_logits_that_a_tensor_picks(device):
    batch, columns = inputs_of(padded_batch("right", device)), torch.tensor([3, 7], device=device)
    models = with_and_without(model_named(LLAMA, device))
    with pytest.warns(UserWarning, match="logits_to_keep is a tensor"):
        assert_close(*(each(**batch, logits_to_keep=columns).logits for each in models))


def test_prompt_lookup_that_starts_from_a_pad(device):
    batch = inputs_of(padded_batch(["abcabcab..."], device))
    models = with_and_without(model_named(LLAMA, device, use_cache=True).eval())
    options = {"max_new_tokens": 5, "prompt_lookup_num_tokens": 3, "eos_token_id": None}
    with pytest.warns(UserWarning, match="the last pad before a token"):
        assert_same(*(each.generate(**batch, **options) for each in models))


def test_batched_gradients_are_refused_by_name(device):
    model, _ = with_and_without(model_named("LlamaModel", device))
    firsts = model(**inputs_of(padded_batch("right", device)))[0][:, 0, 0]
    with pytest.raises(RuntimeError, match="torchmask cannot check batched gradients"):
        torch.autograd.grad(
            firsts, model.norm.weight, torch.eye(4, device=device), is_grads_batched=True
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loss_inside_a_checkpoint(device, reentrant):
    model, _ = with_and_without(model_named("LlamaModel", device))
    mask = padded_batch("right", device)["attention_mask"]
    x = torch.randn(*mask.shape, 32, device=device, requires_grad=True)
    loss = checkpoint(
        lambda x: model(inputs_embeds=x, attention_mask=mask)[0].sum(), x, use_reentrant=reentrant
    )
    with raises_for_padding():
        loss.backward()


def test_an_output_that_is_masked_in_place_and_an_overflow_pass(device):
    model, _ = with_and_without(model_named("BertModel", device))
    batch = inputs_of(padded_batch("right", device))
    real, weight = batch["attention_mask"][..., None], model.get_input_embeddings().weight
    model(**batch)[0].mul_(real).square().sum().backward()
    assert weight.grad.isfinite().all()
    (model(**batch)[0] * real).sum().mul(float("inf")).backward()
    assert weight.grad.isnan().any()


@pytest.mark.slow
def test_the_trainers_label_smoothing_with_left_padding(device, tmp_path):
    model, _ = with_and_without(model_named(LLAMA, device))
    before = [p.clone() for p in model.parameters()]
    batch = with_a_label_after_padding("cpu")
    rows = [{name: tensor[k] for name, tensor in batch.items()} for k in range(4)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, label_smoothing_factor=0.1, use_cpu=device == "cpu", report_to=[]
    )
    with raises_for_padding():
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert_close(list(model.parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", [LLAMA, BERT])
def test_the_gradient_by_a_hidden_state(device, name):
    batch = padded_batch("prefixes", device)

    def gradient(model):
        output = model(**batch, output_hidden_states=True)
        state, real = output.hidden_states[1], batch["attention_mask"].bool()
        return torch.autograd.grad(output.loss + state[real].square().mean(), state)[0][real]

    with pytest.warns(UserWarning, match="returns hidden_states in training"):
        assert_close(*map(gradient, with_and_without(model_named(name, device))))


@pytest.mark.parametrize("setting", ["attention_dropout", "resid_pdrop"])
def test_equal_rows_get_masks_of_their_own(device, setting):
    model, _ = with_and_without(model_named("Phi3ForCausalLM", device, **{setting: 0.1}))
    batch = inputs_of(padded_batch(["abcdef", "abcxy."] * 2, device))
    with tokens_run() as counts:
        logits = model(**batch).logits
        model.eval()(**batch)
    assert counts == [16, 8]
    assert not torch.allclose(logits[:2], logits[2:], atol=1e-3)
    assert_close(logits[0, :3], logits[1, :3])


@pytest.mark.parametrize("change", ["made in inference mode", "refilled"])
def test_a_bool_mask_is_not_kept_for_the_backward_pass(device, change):
    gradients = []
    for model in with_and_without(model_named(BERT, device)):
        batch = padded_batch("right", device)
        with torch.inference_mode(change != "refilled"):
            mask = batch["attention_mask"].bool()
        with tokens_run() as counts:
            loss = model(**batch | {"attention_mask": mask}).loss
        assert counts in ([], [real_tokens(batch)])
        if change == "refilled":
            mask.logical_not_()
        gradients.append(torch.autograd.grad(loss, model.get_input_embeddings().weight))
    assert_close(*gradients, rtol=1e-4, atol=1e-5)
