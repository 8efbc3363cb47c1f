import copy
import io
import pickle

import peft
import pytest
import torch
from support import assert_same, run_python, saved_bytes
from torch import nn
from torch.testing import assert_close

import torchmask as tm


class OwnDropout(nn.Dropout):
    pass


def test_patch_and_unpatch(device):
    modules = [getattr(nn, name)(0.3) for name in tm.nn.__all__]
    model = nn.Sequential(*modules, OwnDropout(), nn.Linear(4, 4)).to(device)
    calls, state = [], model.state_dict()
    model[1].register_forward_hook(lambda *_: calls.append(1))
    model[2].eval()
    names = [str(k) for k in range(6)]

    assert tm.patch(model) == names
    assert tm.patch(model) == []
    assert [type(module) for module in model[:6]] == [getattr(tm.nn, n) for n in tm.nn.__all__]
    assert [module.training for module in model[:3]] == [True, True, False]
    assert_close(model.state_dict(), state)
    assert (
        saved_bytes(lambda: model[:6](torch.ones(9, 9, 4, device=device, requires_grad=True))) <= 40
    )
    assert calls == [1]

    assert tm.unpatch(model) == names
    assert tm.unpatch(model) == []
    assert [type(module) for module in model[:6]] == [getattr(nn, n) for n in tm.nn.__all__]


def test_the_root_is_patched_and_shared_dims_are_not_unpatched():
    assert tm.patch(nn.Dropout()) == [""]
    assert tm.unpatch(tm.nn.Dropout(shared_dims=(0,))) == []


def lora_model(device="cpu", dtype=torch.float32, **options):
    base = nn.Sequential(nn.Linear(32, 24), nn.Tanh(), nn.Linear(24, 8)).to(device, dtype)
    options = {"r": 4, "lora_alpha": 6, "lora_dropout": 0.25, "init_lora_weights": False} | options
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0", "2"], **options))


def only_dropouts_patched(model):
    """peft's own forward pass, on the masks that the fused one draws."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            tm.patch(module)
    return model


def output_and_gradients(model, x):
    torch.manual_seed(1)
    y = model(x)
    trained = [x, *(p for p in model.parameters() if p.requires_grad)]
    return y, torch.autograd.grad(y.square().sum(), trained, allow_unused=True)


@pytest.mark.parametrize(
    "state", ["plain", "two adapters", "merged", "disabled", "no dropout", "hooked", "biased"]
)
def test_lora_gives_what_peft_gives(device, state):
    options = {"no dropout": {"lora_dropout": 0}, "biased": {"lora_bias": True}}
    model = lora_model(device, **options.get(state, {}))
    if state == "two adapters":
        model.add_adapter(
            "other",
            peft.LoraConfig(target_modules=["2"], lora_dropout=0.5, init_lora_weights=False),
        )
        model.base_model.set_adapter(["default", "other"])
    elif state == "merged":
        model.merge_adapter()
    elif state == "disabled":
        model.disable_adapter_layers()
    elif state == "hooked":
        model.base_model.model[0].lora_A["default"].register_forward_hook(lambda _, __, y: y * 2)
    reference = only_dropouts_patched(model)
    assert "base_model.model.0" in tm.patch(model)
    x = torch.randn(5, 32, device=device, requires_grad=True)
    assert_close(output_and_gradients(model, x), output_and_gradients(reference, x))


def test_lora_saves_no_copy_of_its_input(device):
    layer = lora_model(device, torch.bfloat16).base_model.model[0]
    x = torch.randn(100, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert saved_bytes(lambda: layer(x), x, *layer.parameters()) > x.numel() * 5
    tm.patch(layer)
    hidden = 100 * 4 * 4
    assert saved_bytes(lambda: layer(x), x, *layer.parameters()) <= hidden + 16


def test_patched_lora_compiles_whole(device):
    model, x = lora_model(device), torch.randn(5, 32, device=device, requires_grad=True)
    tm.patch(model)
    compiled = torch.compile(model.base_model.model, fullgraph=True, backend="aot_eager")
    assert_close(output_and_gradients(compiled, x), output_and_gradients(model, x))


def test_a_variant_is_left_alone_with_a_warning():
    model = lora_model(use_dora=True)
    with pytest.warns(UserWarning, match=r"left 2 LoRA layers .* it uses Dora"):
        tm.patch(model)
    assert type(model.base_model.model[0]) is peft.tuners.lora.Linear


def test_patched_lora_copies_pickles_and_unpatches():
    model, x = lora_model(), torch.randn(5, 32, requires_grad=True)
    changed = tm.patch(model)
    buffer = io.BytesIO(pickle.dumps(model))
    assert b"torchmask._" not in buffer.getvalue()
    for clone in (copy.deepcopy(model), pickle.load(buffer)):
        assert_same(output_and_gradients(clone, x)[0], output_and_gradients(model, x)[0])
        assert tm.unpatch(clone) == changed
        assert not any("torchmask" in type(module).__module__ for module in clone.modules())


@pytest.mark.slow
def test_peft_is_imported_only_for_a_model_that_needs_it(tmp_path):
    model = lora_model()
    tm.patch(model)
    torch.save(model, tmp_path / "model.pt")
    code = """
import sys, torch, torchmask
torchmask.patch(torch.nn.Dropout())
print("peft" in sys.modules, torch.load(sys.argv[1], weights_only=False)(torch.ones(32)).shape)
"""
    process = run_python(code, tmp_path / "model.pt")
    assert process.stdout == "False torch.Size([8])\n", process.stderr


def test_a_traced_model_still_follows_train_and_eval():
    model, x = nn.Sequential(nn.Dropout()), torch.ones(64)
    tm.patch(model)
    traced = torch.fx.symbolic_trace(model)
    assert traced(x).unique().tolist() == [0, 2]
    assert_same(traced.eval()(x), x)
    assert torch.fx.symbolic_trace(tm.nn.Dropout())(x).unique().tolist() == [0, 2]
