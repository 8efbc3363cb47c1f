"""Where torch's flash attention must not stand in for the model's own, or needs care."""

import copy
from unittest import mock

import pytest
import torch
from accelerate import hooks
from packed_models import LLAMA, compare, inputs_of, model_named, with_and_without
from tiny_models import padded_batch, tokens_run
from torch.testing import assert_close
from transformers import masking_utils
from transformers.integrations import flash_attention

import torchmask as tm
from bench.measure import peak_and_kept
from torchmask._integrations.transformers.attention import PackedAttention

pytestmark = [pytest.mark.filterwarnings("error:torchmask"), pytest.mark.usefixtures("any_size")]


def compare_in_16_bits(models, batch):
    with torch.autocast(batch["input_ids"].device.type, torch.float16):
        return compare(*models, batch, 0.05)[0]


def like_the_flash_attn_package(query, key, value, mask, is_causal, sliding_window, **options):
    """It obeys the layer's settings, and takes only the padding from the mask."""
    places = mask.cumsum(1)
    distances = places[:, :, None] - places[:, None]
    seen = mask[:, None].bool() & (distances.abs() < (sliding_window or 999))
    seen = seen & (distances >= 0) if is_causal else seen
    return torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(1, 2) for each in (query, key, value)),
        attn_mask=seen[:, None] | ~mask[:, None, :, None],
        scale=options["softmax_scale"],
    ).transpose(1, 2)


@pytest.mark.parametrize("change", [{"is_causal": False}, {"sliding_window": 2}], ids=str)
def test_the_flash_attn_package_obeys_the_layer(device, change, monkeypatch):
    imitation = mock.Mock(side_effect=like_the_flash_attn_package)
    type(imitation).__module__ = "transformers"
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", imitation)
    model = model_named("Gemma3ForCausalLM", device)
    model.config._attn_implementation_internal = "flash_attention_2"
    assert "flash_attention_2" in masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    for block in model.model.layers:
        vars(block.self_attn).update(change)
    assert compare_in_16_bits(with_and_without(model), padded_batch("prompts", device))
    assert imitation.call_count == 4


@pytest.mark.parametrize("rows", [["a", ".", "b"], ["a", "a", "b"]])
def test_grouped_queries_in_one_column(device, rows):
    models = with_and_without(model_named("LlamaModel", device, num_key_value_heads=1))
    batch = inputs_of(padded_batch(rows, device))
    with tokens_run() as counts, torch.autocast(device, torch.float16):
        states = [each(**batch)[0][batch["attention_mask"].bool()] for each in models]
    assert counts == [2]
    assert_close(*states, rtol=0.02, atol=0.02)


def short_rows(rows, columns, shortest):
    ids = torch.randint(1, 100, (rows, columns), device="cuda")
    mask = torch.arange(columns).cuda() < torch.randint(shortest, columns + 1, (rows, 1)).cuda()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}


@pytest.mark.cuda
@pytest.mark.parametrize("columns", [4, 64])
@torch.no_grad()
def test_more_rows_than_a_grid_has_lines(columns):
    models = with_and_without(model_named("LlamaModel", "cuda").half(), skip_padding=True)
    batch = inputs_of(short_rows(65_535, columns, 1))
    with tokens_run() as counts:
        states = [each(**batch)[0][batch["attention_mask"]] for each in models]
    assert counts
    assert_close(*states, rtol=0.05, atol=0.05)


@pytest.mark.cuda
def test_many_short_rows_take_no_more_memory_than_stock():
    model = model_named(
        LLAMA, "cuda", hidden_size=512, num_attention_heads=8, head_dim=64
    ).bfloat16()
    model.gradient_checkpointing_enable()
    batch = short_rows(2048, 10, 3)

    def peak(model):
        model(**batch).loss.backward()
        return peak_and_kept(lambda: model(**batch).loss.backward(), "cuda")[0]

    with tokens_run() as counts:
        ours, stock = map(peak, with_and_without(model, skip_padding=True))
    assert counts
    assert ours <= stock


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("owner", "name", "answer"),
    [
        (torch.nn.attention, "current_flash_attention_impl", "FA3"),
        (torch.backends.cuda, "is_flash_attention_available", False),
    ],
)
def test_a_torch_whose_flash_attention_is_replaced_or_missing(owner, name, answer, monkeypatch):
    models, batch = with_and_without(model_named(LLAMA, "cuda")), padded_batch("right", "cuda")
    with mock.patch.object(
        PackedAttention, "_flash", autospec=True, side_effect=PackedAttention._flash
    ) as flash:
        assert compare_in_16_bits(models, batch)
        monkeypatch.setattr(owner, name, lambda: answer)
        assert compare_in_16_bits(models, batch)
    assert flash.call_count == 2


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_ids_on_another_device_than_the_embeddings(dtype):
    stock = model_named("LlamaModel", "cuda").to(dtype)
    hooks.add_hook_to_module(stock.embed_tokens, hooks.AlignDevicesHook("cuda"))
    hooks.add_hook_to_module(stock.rotary_emb, hooks.AlignDevicesHook("cuda"))
    model, batch = copy.deepcopy(stock), inputs_of(padded_batch("prefixes"))
    tm.patch(model, share_prefixes=True)
    with tokens_run() as counts:
        states = [each(**batch)[0][batch["attention_mask"].bool()] for each in (model, stock)]
    assert counts
    assert_close(*states, rtol=0.02, atol=0.02)
