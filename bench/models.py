"""Models for the benchmarks, built from their configurations."""

from functools import partial
from typing import Any

import torch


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


def compile_layers(model: torch.nn.Module, dynamic: bool | None = False) -> None:
    for module in model.modules():
        if type(module).__name__ in ("LlamaDecoderLayer", "Lfm2DecoderLayer", "BertLayer"):
            module.compile(dynamic=dynamic)
