"""Records what a release stores and promises. Run it with that release of torchmask importable."""

import argparse
import inspect
import json
from pathlib import Path

import peft
import torch

import torchmask as tm


def public_callables():
    found = {name: getattr(tm, name) for name in tm.__all__ if name != "nn"}
    found |= {f"nn.{name}": getattr(tm.nn, name) for name in tm.nn.__all__}
    for name, member in vars(tm.PackedMask).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            found[f"PackedMask.{name}"] = member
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
    config = peft.LoraConfig(r=2, lora_dropout=0.25, target_modules=["0"], init_lora_weights=False)
    lora = peft.get_peft_model(nn.Sequential(nn.Linear(8, 6)), config).base_model.model
    tm.patch(lora)
    yield "patched_lora", lora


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
    lines = (
        f" {json.dumps(name)}: {json.dumps(parameters_of(function))}"
        for name, function in public_callables().items()
    )
    (out / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
