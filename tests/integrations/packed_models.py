"""Compares a model that is patched to skip padding with a stock copy."""

import copy

import pytest
from tiny_models import assert_like_stock, exact_model, loss_and_gradients, padded_batch, tokens_run
from torch.testing import assert_close

import torchmask as tm

LLAMA, BERT = "LlamaForCausalLM", "BertForMaskedLM"
ENCODERS = ["Bert", "Roberta", "XLMRoberta", "DistilBert", "Electra", "ModernBert"]
DECODERS = ["GPT2", "Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma3Text", "Phi3"]
LANGUAGE = {f: f"{f}ForMaskedLM" for f in ENCODERS} | {f: f"{f}ForCausalLM" for f in DECODERS}
LANGUAGE |= {"GPT2": "GPT2LMHeadModel", "Gemma3Text": "Gemma3ForCausalLM"}
# The distinct prefixes of the rows of a layout.
DISTINCT = {"prefixes": 17, "prompts": 21}


def with_and_without(model, **options):
    stock = copy.deepcopy(model)
    tm.patch(model, **options or {"share_prefixes": True})
    return model, stock


def model_named(name, device="cpu", **options):
    return exact_model(name, device, **{"pad_token_id": 0} | options)


def compare(model, stock, batch, tolerance=2e-4, **options):
    """Asserts stock's loss and gradients. Returns the tokens that ran, and both outputs."""
    with tokens_run() as counts:
        actual, output = loss_and_gradients(model, **batch, **options)
    expected, stock_output = loss_and_gradients(stock, **batch, **options)
    assert_like_stock(actual, expected, tolerance)
    return counts, output, stock_output


def assert_runs_as_stock(reason, model, stock, batch, **options):
    """With one warning."""
    with pytest.warns(UserWarning, match=reason):
        assert compare(model, stock, batch, **options)[0] == []
    assert compare(model, stock, batch, **options)[0] == []


def real_tokens(batch):
    return int(batch["attention_mask"].sum())


def inputs_of(batch):
    return {name: tensor for name, tensor in batch.items() if name != "labels"}


def with_a_label_after_padding(device):
    batch = padded_batch("left", device)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def cache_in(output):
    return output.get("cache", output.get("past_key_values"))


def assert_same_cache(output, stock_output, mask):
    """At the real positions. A layer with a window has only the last ones."""
    ours, stock = cache_in(output), cache_in(stock_output)
    assert type(ours) is type(stock)
    for own, theirs in zip(*(getattr(c, "layers", ()) for c in (ours, stock)), strict=True):
        assert type(own) is type(theirs)
        for name in ("conv_states", "recurrent_states"):
            assert_close(
                getattr(own, name, None), getattr(theirs, name, None), rtol=1e-3, atol=1e-4
            )
        if getattr(theirs, "keys", None) is None:
            assert getattr(own, "keys", None) is None
            continue
        assert own.get_seq_length() == theirs.get_seq_length()
        for a, b in [(own.keys, theirs.keys), (own.values, theirs.values)]:
            real = mask.bool()[:, -b.shape[2] :]
            assert a.isfinite().all()
            assert_close(a.transpose(1, 2)[real], b.transpose(1, 2)[real], rtol=1e-3, atol=1e-4)
