"""A packed call returns the cache that stock returns."""

import warnings

import pytest
import torch
import transformers
from packed_models import (
    DISTINCT,
    LLAMA,
    assert_runs_as_stock,
    assert_same_cache,
    cache_in,
    compare,
    inputs_of,
    model_named,
    with_and_without,
)
from support import assert_same, calls_reported
from tiny_models import padded_batch, tokens_run
from torch.testing import assert_close

pytestmark = [pytest.mark.filterwarnings("error:torchmask"), pytest.mark.usefixtures("any_size")]

MODELS = [
    LLAMA,
    "GPTNeoXForCausalLM",
    "GPT2LMHeadModel",
    "Gemma2ForCausalLM",
    "DeepseekV3ForCausalLM",
]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("training", [False, True])
def test_a_call_goes_on_from_the_cache(device, name, training):
    models = with_and_without(model_named(name, device, use_cache=True).train(training))
    warnings.filterwarnings("ignore", "torchmask.*its cache is not an empty")
    batch, results = inputs_of(padded_batch("prompts", device)), []
    longer = torch.nn.functional.pad(batch["attention_mask"], (0, 2), value=1)
    with tokens_run() as counts:
        for model in models:
            cache = cache_in(model(**batch))
            logits = model(
                batch["input_ids"][:, 3:5], attention_mask=longer, past_key_values=cache
            ).logits
            weight = model.get_input_embeddings().weight
            results.append((logits, torch.autograd.grad(logits.square().mean(), weight)))
    assert counts == [DISTINCT["prompts"]]
    assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("use_cache", [None, False, True])
@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_cache_is_made_and_filled_just_when_stocks_is(
    device, use_cache, is_given, checkpointed, has_gradients
):
    model, batch = model_named(LLAMA, device, use_cache=True), padded_batch("holes", device)
    if checkpointed:
        model.gradient_checkpointing_enable()
    given, outputs = [transformers.DynamicCache() if is_given else None for _ in range(2)], []
    with tokens_run() as counts, torch.set_grad_enabled(has_gradients):
        for each, cache in zip(with_and_without(model), given, strict=True):
            outputs.append(each(**batch, use_cache=use_cache, past_key_values=cache))
    assert len(counts) == 1
    assert list(outputs[0]) == list(outputs[1])
    assert not is_given or cache_in(outputs[0]) is given[0]
    assert_same_cache(*outputs, batch["attention_mask"])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 3}], ids=str
)
@pytest.mark.parametrize(
    "rows", [["abcdef", "..wxyz"], ["abcdef", "abcxyz"]], ids=["padded", "full"]
)
def test_generation_skips_padding_and_runs_a_prompt_once(device, name, options, rows):
    batch, outputs = inputs_of(padded_batch(rows, device)), []
    with tokens_run() as counts:
        for model in with_and_without(model_named(name, device, use_cache=True).eval()):
            torch.manual_seed(0)
            outputs.append(
                model.generate(
                    **batch,
                    **options,
                    max_new_tokens=4,
                    return_dict_in_generate=True,
                    output_logits=True,
                )
            )
    assert counts == [10 if "." in rows[1] else 9]
    assert_same(outputs[0].sequences, outputs[1].sequences)
    assert_close(outputs[0].logits, outputs[1].logits, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_evaluation_by_log_likelihood_shares_the_question(device):
    models = with_and_without(model_named(LLAMA, device, use_cache=True).eval())
    ids = padded_batch(["abcdex", "abcdey", "abcdez"], device)["input_ids"]
    with tokens_run() as counts:
        assert_close(*(model(ids).logits for model in models), rtol=1e-4, atol=1e-4)
    assert counts == [8]


@torch.no_grad()
def test_another_kind_of_cache_runs_as_stock(device):
    models = with_and_without(model_named(LLAMA, device).eval())
    batch = inputs_of(padded_batch("left", device))
    with calls_reported() as counts:
        results = [
            model(**batch, past_key_values=transformers.StaticCache(model.config, 12)).logits
            for model in models
        ]
    assert_same(*results)
    assert [line.split(" as stock: ")[1] for line in counts] == [
        "its cache is not an empty DynamicCache"
    ]


@pytest.mark.parametrize("has_gradients", [False, True])
def test_layers_that_share_their_keys(device, has_gradients):
    layers = ["sliding_attention", "full_attention"] * 2
    model = model_named(
        "Gemma4ForCausalLM",
        device,
        num_hidden_layers=4,
        layer_types=layers,
        num_kv_shared_layers=2,
        use_cache=True,
    )
    models, batch = with_and_without(model), padded_batch("left", device)
    if has_gradients:
        counts, *outputs = compare(*models, batch)
        assert_runs_as_stock(
            "return_shared_kv_states", *models, batch, return_shared_kv_states=True
        )
    else:
        with tokens_run() as counts, torch.no_grad():
            outputs = [each(**inputs_of(batch), logits_to_keep=1) for each in models]
        assert_close(outputs[0].logits, outputs[1].logits, rtol=1e-3, atol=1e-4)
    assert len(counts) == 1
    assert_same_cache(*outputs, batch["attention_mask"])
