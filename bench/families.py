"""A training step of hybrid and multimodal models, of encoders that run in buckets, and of Liger.

The weights are random. Kernel time is the figure, since a host's speed varies more than a GPU's.
"""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import torchmask as tm
from bench import measure, models, tokens
from bench.case import Row
from bench.tokens import Batch, Rows

_IMAGE_TOKENS = 64  # Of 256 by 256 pixels.


@dataclasses.dataclass(frozen=True)
class Setup:
    make: Callable[[], Any]
    rows: Rows
    most: float  # The target, as a multiple of stock's time times the share that must run.
    has_images: bool = False


def _config(family: str, **sizes: Any) -> Any:
    import transformers

    return transformers.AutoConfig.for_model(family, **sizes)


def _decoder(family: str, layers: int, width: int, mlp: int, **sizes: Any) -> Any:
    import transformers

    sizes |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
    config = _config(family, use_cache=False, **sizes)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return models.with_lora(base, torch.float32, p=0)


def _encoder(family: str, **sizes: Any) -> Any:
    import transformers

    sizes |= {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
    config = _config(family, intermediate_size=3072, **sizes)
    return transformers.AutoModelForSequenceClassification.from_config(config)


def _qwen3_vl() -> Any:
    import peft
    import transformers

    text = {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "use_cache": False}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
    config = _config(
        "qwen3_vl", text_config=text, vision_config=vision | {"deepstack_visual_indexes": [5, 11]}
    )
    base = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    return peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=".*language.*_proj"))


def _under_liger() -> Any:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    base = models.llama()
    apply_liger_kernel_to_llama(model=base)
    return models.with_lora(base, torch.float32, p=0)


def _with_images(batch: Batch, config: Any) -> Batch:
    """Each row starts with an image."""
    ids, labels = batch["input_ids"], batch["labels"]
    ids[:, 1 : 1 + _IMAGE_TOKENS], labels[:, : 1 + _IMAGE_TOKENS] = config.image_token_id, -100
    return batch | {
        "mm_token_type_ids": (ids == config.image_token_id).long(),
        "pixel_values": torch.rand(len(ids) * 4 * _IMAGE_TOKENS, 3 * 2 * 16 * 16),
        "image_grid_thw": torch.tensor([[1, 16, 16]] * len(ids)),
    }


def compare(setup: Setup) -> Row:
    batch, needed = setup.rows.draw()
    share = needed / batch["input_ids"].numel()
    with torch.device("cuda"):
        model = setup.make().train()
    is_causal = model.can_generate()
    if not is_causal:
        batch["labels"] = batch["input_ids"][:, 0] % 2
    if setup.has_images:
        batch = _with_images(batch, model.config)
    batch = {name: tensor.cuda() for name, tensor in batch.items()}
    step = partial(tokens.step, model, batch, "cuda")

    tower = 0.0  # The vision tower is frozen and has no padding, so its time is left out.
    if setup.has_images:
        see = partial(model.get_image_features, batch["pixel_values"], batch["image_grid_thw"])
        tower = measure.kernel_time_and_launches(see)[0]

    row: Row = {"needed": round(share, 3), "ms": {}, "kernel_ms": {}, "peak_bytes": {}}
    for name in ("stock", "ours"):
        if name == "ours":
            options = {"share_prefixes": is_causal, "skip_ignored_labels": is_causal}
            tm.patch(model, skip_padding=True, **options)
        wall = measure.median_times({name: step}, "cuda", back_to_back=True, rounds=3)[name]
        row["ms"][name] = round(wall / 1e3, 1)
        row["kernel_ms"][name] = round((measure.kernel_time_and_launches(step)[0] - tower) / 1e3, 1)
        row["peak_bytes"][name] = measure.peak_and_kept(step, "cuda")[0]

    most = min(setup.most * share, 1)
    time, peak = (row[key]["ours"] / row[key]["stock"] for key in ("kernel_ms", "peak_bytes"))
    target = f"kernels <= {most:.2f}x stock, peak {most + 0.1:.2f}x"
    return row | {"target": target, "met": time <= most and peak <= most + 0.1}


lfm2 = partial(_decoder, "lfm2", 16, 2048, 12288, full_attn_idxs=[2, 5, 8, 10, 12, 14])
_qwen3_5 = partial(_decoder, "qwen3_5_text", 8, 4096, 12288, vocab_size=32000)
_gemma_3 = partial(
    _decoder, "gemma3_text", 26, 1152, 6912, num_attention_heads=4, num_key_value_heads=1
)
_deberta = partial(
    _encoder,
    "deberta-v2",
    relative_attention=True,
    position_buckets=256,
    pos_att_type=["p2c", "c2p"],
    share_att_key=True,
    position_biased_input=False,
)
_LONG, _SHORT = Rows(8, 500, 2048, 0.4), Rows(64, 180, 512, 0.4)


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    """transformers uses flash-linear-attention wherever that is installed."""
    scan, most = ("fla", 1.25) if importlib.util.find_spec("fla") else ("torch's scan", 1.45)
    setups = {
        "LFM2 1.2B": Setup(lfm2, _LONG, 1.2),
        f"Qwen3.5, {scan}": Setup(_qwen3_5, Rows(8, 500, 1024, 0.66), most),
        f"Qwen3.5, {scan}, groups of 8": Setup(
            _qwen3_5, Rows(8, 200, 512, 0.3, prompt=600, group=8), 0.5 / 0.3
        ),
        "DeBERTa-v3 base": Setup(_deberta, _SHORT, 1.35),
        "MPNet base": Setup(partial(_encoder, "mpnet", max_position_embeddings=514), _SHORT, 1.35),
        "Qwen3-VL 2B": Setup(_qwen3_vl, Rows(8, 300, 1024, 0.45, prompt=150), 1.25, True),
        "Gemma 3 1B": Setup(_gemma_3, Rows(8, 300, 1024, 0.4), 1.25),
        "Llama 1.1B, Liger": Setup(_under_liger, _LONG, 1.25),  # Last: Liger changes the module.
    }
    for name, setup in setups.items() if device == "cuda" else ():
        yield name, partial(compare, setup)


def describe(row: Row) -> str:
    gib = {name: round(size / 2**30, 1) for name, size in row["peak_bytes"].items()}
    return f"needed {row['needed']}; kernels {row['kernel_ms']}; ms {row['ms']}; GiB {gib}"
