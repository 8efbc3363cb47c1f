"""A training step of whole models, built from their configurations, stock and patched."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchmask as tm
from bench import measure
from bench.case import Row


@dataclasses.dataclass
class Setup:
    model: Any
    batch: tuple[int, int]
    autocast: bool
    least_faster: float = -0.02
    least_less_saved: float = 0


def llama_config(
    layers: int = 22,
    width: int = 2048,
    mlp: int = 5632,
    heads: int = 32,
    vocabulary: int = 32000,
    kv_heads: int = 4,
) -> Any:
    import transformers

    return transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        use_cache=False,
    )


small_llama_config = partial(llama_config, layers=4, width=256, mlp=704, heads=4, vocabulary=8000)


def llama(**sizes: int) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_config(
        llama_config(**sizes), dtype=torch.bfloat16
    )


def quantised(base: Any) -> Any:
    """With the linear layers of its blocks in NF4, as QLoRA loads them."""
    import bitsandbytes

    for name, linear in list(base.model.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            sizes = linear.in_features, linear.out_features
            layer = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, device="meta")
            layer.weight = bitsandbytes.nn.Params4bit(
                linear.weight.data, quant_type="nf4", module=layer
            )
            base.model.set_submodule(name, layer.cuda())
    base.is_loaded_in_4bit = True
    return base


def with_lora(base: Any, adapters: torch.dtype, p: float = 0.05) -> Any:
    import peft

    lora = peft.LoraConfig(r=16, lora_dropout=p, target_modules="all-linear")
    return peft.get_peft_model(base, lora, autocast_adapter_dtype=adapters == torch.float32)


def bert() -> Any:
    import transformers

    return transformers.BertForMaskedLM(transformers.BertConfig())


def _llama(adapters: torch.dtype) -> Setup:
    gains = (0.12, 0.40) if adapters == torch.float32 else (0.04, 0.25)
    return Setup(with_lora(llama(), adapters), (4, 2048), False, *gains)


def _gpt2() -> Setup:
    import transformers

    return Setup(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), (16, 1024), True
    )


_SETUPS: dict[str, Callable[[], Setup]] = {
    "Llama 1.1B + LoRA, fp32 adapters": partial(_llama, torch.float32),
    "Llama 1.1B + LoRA, bf16 adapters": partial(_llama, torch.bfloat16),
    "GPT-2": _gpt2,
    "BERT-base": lambda: Setup(bert(), (32, 512), True),
}


def compile_layers(model: torch.nn.Module, dynamic: bool | None = False) -> None:
    for module in model.modules():
        if type(module).__name__ in ("LlamaDecoderLayer", "GPT2Block", "BertLayer"):
            module.compile(dynamic=dynamic)


def _compile_whole(model: torch.nn.Module) -> None:
    model.compile(dynamic=False)


_MODES = {"eager": None, "compiled by layer": compile_layers, "compiled whole": _compile_whole}


def _compare(make: Callable[[], Setup], compiled: Callable[[torch.nn.Module], None] | None) -> Row:
    torch.compiler.reset()
    with torch.device("cuda"):
        setup = make()
        ids = torch.randint(30000, setup.batch)
    models = {"stock": setup.model.train(), "ours": copy.deepcopy(setup.model)}
    tm.patch(models["ours"])

    def loss(model: Any) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=setup.autocast):
            result: Tensor = model(input_ids=ids, labels=ids).loss
        return result

    def step(model: Any) -> None:
        loss(model).backward()
        model.zero_grad()

    if compiled:
        for model in models.values():
            compiled(model)
    times = measure.median_times({k: partial(step, m) for k, m in models.items()}, "cuda", rounds=5)
    row: Row = {}
    for name, model in models.items():
        row[f"{name}_ms"] = round(times[name] / 1e3, 1)
        row[f"{name}_saved_bytes"] = measure.peak_and_kept(partial(loss, model), "cuda")[1]
        row[f"{name}_peak_bytes"] = measure.peak_and_kept(partial(step, model), "cuda")[0]

    faster, less_saved = (-0.02, 0.0) if compiled else (setup.least_faster, setup.least_less_saved)
    row["target"] = (
        f"{faster:.0%} faster, {less_saved:.0%} less saved" if less_saved else "no worse"
    )
    row["met"] = (
        row["ours_ms"] <= row["stock_ms"] * (1 - faster)
        and row["ours_saved_bytes"] <= row["stock_saved_bytes"] * (1 - less_saved)
        and row["ours_peak_bytes"] <= row["stock_peak_bytes"]
    )
    return row


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    if device == "cuda":
        for mode, compiled in _MODES.items():
            for name, make in _SETUPS.items():
                if compiled is None or "Llama" not in name:  # The suite "lora" compiles it.
                    yield f"{name}, {mode}", partial(_compare, make, compiled)


def describe(row: Row) -> str:
    text = f"{row['ours_ms']:7.1f} ms  stock {row['stock_ms']:7.1f}"
    for kind in ("saved", "peak"):
        if f"ours_{kind}_bytes" in row:
            ours, stock = (row[f"{who}_{kind}_bytes"] / 2**30 for who in ("ours", "stock"))
            text += f"  {kind} {ours:5.2f} GiB, stock {stock:5.2f}"
    return text
