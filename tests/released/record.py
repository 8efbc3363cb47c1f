"""Records what a release stores and promises. Run it with that release of torchmask importable."""

import argparse
import inspect
import json
from pathlib import Path

import peft
import torch
import transformers

import torchmask as tm
from torchmask import torch_scatter


def public_callables():
    found = {name: getattr(tm, name) for name in tm.__all__ if name != "nn"}
    found |= {f"nn.{name}": getattr(tm.nn, name) for name in tm.nn.__all__}
    found |= {
        f"torch_scatter.{name}": getattr(torch_scatter, name) for name in torch_scatter.__all__
    }
    for owner in (tm.PackedMask, tm.Groups):
        for name, member in inspect.getmembers(owner, inspect.isroutine):
            if not name.startswith("_"):
                found[f"{owner.__name__}.{name}"] = member
    return found


def parameters_of(function):
    """Name, kind and default of each parameter. A required one has the default None."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def behaviour_of(model, x):
    """The output and the input's gradient in training, under a fixed seed."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = model(x)
    return y.detach(), torch.autograd.grad(y.square().sum(), x)[0]


def models():
    import bitsandbytes

    nn = torch.nn
    yield (
        "modules",
        nn.Sequential(
            *(getattr(tm.nn, name)(0.2) for name in tm.nn.__all__), tm.nn.Dropout(shared_dims=(0,))
        ),
    )
    patched = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Dropout1d(0.2))
    tm.patch(patched)
    yield "patched", patched
    yield "patched_lora", with_patched_lora(nn.Linear(8, 6))
    four_bit = bitsandbytes.nn.Linear4bit(8, 16, compute_dtype=torch.float32, quant_type="nf4")
    four_bit.support_avx512bf16_for_cpu = False  # A pickle would carry this to other processors.
    yield "patched_4bit_lora", with_patched_lora(four_bit, "is_loaded_in_4bit")
    eight_bit = bitsandbytes.nn.Linear8bitLt(8, 16, has_fp16_weights=False)
    yield "patched_8bit_lora", with_patched_lora(eight_bit, "is_loaded_in_8bit")


def with_patched_lora(layer, quantisation=None):
    model = torch.nn.Sequential(layer).to("cpu")  # The move quantises.
    if quantisation:
        setattr(model, quantisation, True)
    config = peft.LoraConfig(r=2, lora_dropout=0.25, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(model, config).base_model.model
    tm.patch(model)
    return model


def language_model(**options):
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    tm.patch(model, **options)
    ids, mask = torch.randint(16, (2, 6)), torch.arange(6) < torch.tensor([[6], [4]])
    ids[1, :2] = ids[0, :2]
    labels = ids.where(mask & (ids % 2 == 1), -100)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {"model": model, "batch": batch, "loss": model(**batch).loss.detach()}


def graph_layer():
    from torch_geometric.nn import GATv2Conv

    layer, graph = GATv2Conv(4, 8, heads=2), (torch.randn(5, 4), torch.randint(5, (2, 20)))
    tm.patch(layer)
    return {"layer": layer, "graph": graph, "output": layer(*graph).detach()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write to")
    out = parser.parse_args().out
    torch.manual_seed(0)
    x = torch.randn(3, 4, 8)
    for name, model in models():
        stored = {"model": model, "input": x, "behaviour": behaviour_of(model, x)}
        torch.save(stored, out / f"{name}.pt")
    mask = torch.rand(3, 700) < 0.3
    torch.save({"packed": tm.PackedMask(mask), "mask": mask}, out / "packed_mask.pt")
    ids = torch.randint(-1, 5, (40,))
    groups = [tm.Groups(ids, 7), tm.Groups.from_offsets(torch.tensor([0, 3, 3, 8]), 9)]
    described = [{"groups": each, "ids": each.ids, "size": each.size} for each in groups]
    torch.save(described, out / "groups.pt")
    torch.save(language_model(skip_ignored_labels=True), out / "language_model.pt")
    torch.save(language_model(share_prefixes=True), out / "packed_model.pt")
    torch.save(language_model(share_prefixes=True, cuda_graphs=True), out / "replayed_model.pt")
    torch.save(graph_layer(), out / "graph_layer.pt")
    lines = (
        f" {json.dumps(name)}: {json.dumps(parameters_of(function))}"
        for name, function in public_callables().items()
    )
    (out / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
