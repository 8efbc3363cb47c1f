"""Multimodal models are packed at their text model, after the images are merged."""

from types import MethodType

import pytest
import torch
import transformers
from packed_models import (
    assert_like_stock,
    assert_same_cache,
    compare,
    inputs_of,
    loss_and_gradients,
    real_tokens,
    with_and_without,
)
from support import assert_same, calls_reported
from tiny_models import exact_model, padded_batch, tiny_config, tokens_run

import torchmask as tm

pytestmark = [pytest.mark.filterwarnings("error:torchmask"), pytest.mark.usefixtures("any_size")]

IMAGE = ord("z") - 90  # An image has four tokens, each written as a z.
QWEN = {"patch_size": 2, "out_hidden_size": 32, "temporal_patch_size": 1}
VISION = {
    "Qwen2_5_VL": QWEN | {"fullatt_block_indexes": [1], "window_size": 8},
    "Qwen3VL": QWEN | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    "Qwen3_5": QWEN | {"num_position_embeddings": 16},
    "Gemma3": {"image_size": 8, "patch_size": 2},
    "Gemma4": {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 8},
    "Llava": {"image_size": 8, "patch_size": 4},
    "Mistral3": {"image_size": 8, "patch_size": 2},
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_bidirectional_attention": "vision",
}
LAYOUTS = {
    "right": ["abzzzzcdefgh", "abzzzzcdxy..", "abcd........", "zzzzq......."],
    "left": ["abzzzzcdefgh", "..abzzzzcdxy", "........abcd", ".......zzzzq"],
}


def multimodal(family, device):
    name = f"{family}ForConditionalGeneration"
    defaults = getattr(transformers, name).config_class()
    vision = type(defaults.vision_config or transformers.Gemma4VisionConfig())
    options = {"vision_config": tiny_config(vision, True, **VISION[family]).to_dict()}
    options["image_token_index" if "image_token_index" in vars(defaults) else "image_token_id"] = (
        IMAGE
    )
    if family == "Gemma3":
        options["mm_tokens_per_image"] = 4
    if family == "Gemma4":
        options["text_config"] = tiny_config(type(defaults.text_config), True, **GEMMA_4).to_dict()
    model = exact_model(name, device, **options)
    if family == "Gemma3":  # It starts as zeros, which would make all images equal.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def with_images(family, layout, device):
    batch = padded_batch(LAYOUTS[layout], device)
    types = (batch["input_ids"] == IMAGE).long()
    count = int(types.sum()) // 4
    images = {"pixel_values": torch.rand(count, 3, 8, 8)}
    if family.startswith("Qwen"):
        grids = torch.tensor([[1, 4, 4]] * count)
        images = {"pixel_values": torch.rand(count * 16, 12), "image_grid_thw": grids}
    elif family == "Gemma4":
        places = torch.cartesian_prod(*[torch.arange(4)] * 2).flip(1).expand(count, -1, -1)
        images = {"pixel_values": torch.rand(count, 16, 12), "image_position_ids": places}
    elif family == "Mistral3":
        images["image_sizes"] = torch.tensor([[8, 8]] * count)
    if family.startswith(("Qwen", "Gemma")):
        images["token_type_ids" if family == "Gemma3" else "mm_token_type_ids"] = types
    return batch | {name: tensor.to(device) for name, tensor in images.items()}


@pytest.mark.parametrize("family", VISION)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("autocast", [False, True])
def test_rows_share_nothing_from_their_first_image_on(device, family, layout, autocast):
    model = multimodal(family, device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    models = with_and_without(model, share_prefixes=True, skip_ignored_labels=True)
    batch = with_images(family, layout, device)
    with torch.autocast(device, torch.float16, enabled=autocast):
        counts, output, _ = compare(*models, batch, 0.1 if autocast else 5e-4)
    # Three rows start with the same two tokens. Gemma's masks let an image look ahead, and only
    # Qwen-VL numbers a row's positions from its first real token.
    shares = family.endswith("VL") or (layout == "right" and not family.startswith("Gemma"))
    assert output.logits is None
    assert counts == [real_tokens(batch) - 4 * shares]


@pytest.mark.parametrize("family", VISION)
def test_text_alone_is_shared(device, family):
    batch = padded_batch(["abcdefgh", "abcdxy.."], device)
    if family == "Gemma3":
        batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    assert compare(*with_and_without(multimodal(family, device)), batch, 5e-4)[0] == [10]


@pytest.mark.parametrize("family", VISION)
@torch.no_grad()
def test_generation_goes_on_from_a_packed_prompt(device, family):
    models = with_and_without(multimodal(family, device).eval())
    batch = inputs_of(with_images(family, "left", device)) | {"use_cache": True}
    assert_same_cache(*(each(**batch) for each in models), batch["attention_mask"])
    options = {"max_new_tokens": 3, "suppress_tokens": [IMAGE], "do_sample": False}
    with tokens_run() as counts:
        assert_same(*(each.generate(**batch, **options) for each in models))
    assert len(counts) == 1


@pytest.mark.parametrize("family", ["Llava", "Qwen3_5", "Gemma3"])
@pytest.mark.parametrize(
    ("name", "value", "tokens"), [("input_ids", 9, 13), ("attention_mask", 0, 12)]
)
def test_a_replaced_forward_may_change_the_inputs(device, family, name, value, tokens):
    def changing(model, **batch):
        batch[name] = batch[name].clone()
        batch[name][1, 1] = value
        return stock_forward(model, **batch)

    model, batch = multimodal(family, device), padded_batch(["abcdefgh", "abcdxy.."], device)
    stock_forward, model.forward = type(model).forward, MethodType(changing, model)
    batch["labels"][1, 2] = -100
    if family == "Gemma3":
        batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    results = []
    with tokens_run() as counts:
        for each in with_and_without(model):
            results.append(loss_and_gradients(each, **batch)[0])
    assert_like_stock(*results, 5e-4)
    assert counts == [tokens]


def test_a_hook_on_the_trunk_sees_every_position():
    models = with_and_without(multimodal("Llava", "cpu"))
    for each in models:
        each.model.register_forward_hook(
            lambda _, __, output: output.__setitem__("last_hidden_state", output[0].flip(1))
        )
    with pytest.warns(UserWarning, match="a hook or a wrapped forward on its LlavaModel"):
        assert compare(*models, padded_batch("right"))[0] == []


@pytest.mark.cuda
@pytest.mark.parametrize("family", VISION)
@pytest.mark.parametrize("has_images", [False, True])
def test_cuda_graphs_replay_or_say_why_not(family, has_images, recwarn):
    models = with_and_without(multimodal(family, "cuda"), cuda_graphs=True)
    batch = (
        with_images(family, "right", "cuda")
        if has_images
        else padded_batch(["abcdefgh", "xy......"], "cuda")
    )
    with calls_reported() as counts:
        for _ in range(3):
            assert compare(*models, batch, 5e-4)[0]
    is_fixed = not (has_images and family in ("Qwen3VL", "Gemma3", "Gemma4"))
    assert any(line.startswith("replayed") for line in counts) == is_fixed, counts
    assert any("its images bring" in str(each.message) for each in recwarn) != is_fixed


def test_it_unpatches():
    model = multimodal("Qwen3_5", "cpu")
    kinds = [type(module) for module in model.modules()]
    assert tm.patch(model, skip_padding=True)[:2] == ["", "model.language_model"]
    tm.unpatch(model)
    assert [type(module) for module in model.modules()] == kinds
