"""`patch` on peft's LoRA layers."""

import contextlib
import copy
import functools
import io
import pickle
import warnings

import accelerate
import peft
import pytest
import torch
from accelerate import hooks
from support import assert_same, run_python, saved_bytes
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import torchmask as tm
from torchmask._integrations.peft import lora as peft_lora

pytestmark = pytest.mark.filterwarnings("error:torchmask")


def with_adapters(base, **options):
    options = {"r": 4, "lora_alpha": 6, "lora_dropout": 0.25, "init_lora_weights": False} | options
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0", "2"], **options))


def lora_model(device="cpu", dtype=torch.float32, **options):
    base = nn.Sequential(nn.Linear(32, 24), nn.Tanh(), nn.Linear(24, 8))
    return with_adapters(base.to(device, dtype), **options)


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


@pytest.fixture
def fused_calls(monkeypatch):
    """The names of the LoRA ops, in the order in which the layers call them."""
    calls = []

    def record(name, function, *args):
        calls.append(name)
        return function(*args)

    for name in ("lora_linear", "lora_add"):
        recorded = functools.partial(record, name, getattr(peft_lora, name))
        monkeypatch.setattr(peft_lora, name, recorded)
    return calls


def assert_gives_what_peft_gives(model, reference, device="cpu"):
    x = torch.randn(5, 32, device=device, requires_grad=True)
    assert_close(output_and_gradients(model, x), output_and_gradients(reference, x))


BOTH_FUSED = ["lora_linear", "lora_linear"]
CALLS_IN = {
    "plain": BOTH_FUSED,
    "two adapters": [*BOTH_FUSED, "lora_add"],
    "merged": [],
    "disabled": [],
    "evaluating": [],
    "dropout off": BOTH_FUSED,
    "no dropout": BOTH_FUSED,
    "biased": BOTH_FUSED,
    "trained base": BOTH_FUSED,
}


@pytest.mark.parametrize("state", CALLS_IN)
def test_lora_gives_what_peft_gives(device, state, fused_calls):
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
    elif state == "evaluating":
        model.eval()
    elif state == "dropout off":
        model.base_model.model[0].lora_dropout.eval()
    elif state == "trained base":
        model.requires_grad_()
    reference = only_dropouts_patched(model)
    assert "base_model.model.0" in tm.patch(model)
    assert tm.patch(model) == []
    assert_gives_what_peft_gives(model, reference, device)
    assert fused_calls == CALLS_IN[state]


def test_an_adapter_added_to_a_patched_layer_is_fused(fused_calls):
    model = lora_model()
    tm.patch(model)
    model.add_adapter("other", peft.LoraConfig(target_modules=["2"], lora_dropout=0.5))
    model.set_adapter("other")
    model(torch.ones(5, 32))
    assert fused_calls == ["lora_linear"]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_conv1d_base(device, fused_calls):
    base = nn.Sequential(Conv1D(24, 32), nn.Tanh(), Conv1D(8, 24)).to(device)
    model = with_adapters(base)
    reference = only_dropouts_patched(model)
    tm.patch(model)
    assert_gives_what_peft_gives(model, reference, device)
    assert fused_calls == BOTH_FUSED


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class DoublingWeight(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return result * 2 if function is nn.functional.linear else result


def double_by_weight(linear):
    linear._parameters["weight"] = linear.weight.detach().as_subclass(DoublingWeight)


DOUBLINGS = {
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "hook": lambda m: m.register_forward_hook(lambda _, __, y: y * 2),
    "backward hook": lambda m: m.register_full_backward_hook(lambda _, dx, __: (dx[0] * 2,)),
    "wrapper": lambda m: setattr(m, "forward", lambda x: type(m).forward(m, x) * 2),
    "subclass": lambda m: setattr(m, "__class__", DoubledLinear),
}


@pytest.mark.parametrize("change", [*DOUBLINGS, "weight"])
def test_a_base_that_does_more_than_a_product_is_called(device, change, fused_calls):
    model = lora_model(device)
    reference = only_dropouts_patched(model)
    tm.patch(model)
    for each in (model, reference):
        DOUBLINGS.get(change, double_by_weight)(each.base_model.model[0].base_layer)
    assert_gives_what_peft_gives(model, reference, device)
    assert fused_calls == ["lora_add", "lora_linear"]


@pytest.mark.parametrize("change", DOUBLINGS)
@pytest.mark.parametrize("part", ["lora_A", "lora_B"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_an_adapter_that_must_be_called_is_named_once(change, part, patch_first, fused_calls):
    model = lora_model()
    reference = only_dropouts_patched(model)
    if patch_first:
        tm.patch(model)
    for each in (model, reference):
        for layer in each.base_model.model[::2]:
            DOUBLINGS[change](getattr(layer, part)["default"])
    with pytest.warns(UserWarning, match=r"'base_model.model.0'.*its lora_A") as caught:
        if not patch_first:
            assert "base_model.model.0" not in tm.patch(model)
        assert_gives_what_peft_gives(model, reference)
        assert_gives_what_peft_gives(model, reference)
    assert len(caught) == 1
    assert fused_calls == []


@pytest.mark.parametrize("kind", [peft.tuners.lora.Linear, nn.Linear, nn.Dropout])
def test_a_class_whose_forward_is_replaced(kind, monkeypatch):
    model = lora_model()
    reference, stock = only_dropouts_patched(model), kind.forward
    tm.patch(model)
    monkeypatch.setattr(kind, "forward", functools.wraps(stock)(lambda *args: 3 * stock(*args)))
    with pytest.warns(UserWarning, match="was replaced"):
        assert_gives_what_peft_gives(model, reference)


def test_hooks_on_every_module_all_run_and_unpatch_sees_past_them():
    """DeepSpeed ZeRO-3 gathers each module's parameters in such hooks."""
    model = lora_model()
    reference = only_dropouts_patched(model)
    changed = tm.patch(model)
    ours, theirs = [], []
    for each, seen in ((model, ours), (reference, theirs)):
        for name, module in each.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name, seen=seen: seen.append(name))
    with pytest.warns(UserWarning, match="has a hook"):
        assert_gives_what_peft_gives(model, reference)
    assert ours == theirs
    assert tm.unpatch(model) == changed


def test_a_layer_that_falls_back_still_compiles_whole_and_warns():
    model = lora_model()
    reference = only_dropouts_patched(model)
    tm.patch(model)
    for each in (model, reference):
        DOUBLINGS["hook"](each.base_model.model[0].lora_A["default"])
    torch.compiler.reset()
    compiled = torch.compile(model.base_model.model, fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match=r"'base_model.model.0'.*has a hook"):
        assert_gives_what_peft_gives(compiled, reference)


def test_weights_that_are_plain_attributes(fused_calls):
    """DataParallel's replicas and FSDP1's modules hold theirs so."""
    model = lora_model()
    reference = only_dropouts_patched(model)
    tm.patch(model)
    for module in model.modules():
        if type(module) is nn.Linear:
            vars(module).update(module._parameters)
            module._parameters.clear()
    x = torch.randn(5, 32, requires_grad=True)
    assert_close(output_and_gradients(model, x)[0], output_and_gradients(reference, x)[0])
    assert fused_calls == BOTH_FUSED


def test_a_large_scaling_does_not_overflow(device):
    model = lora_model(device, lora_alpha=64, lora_dropout=0, init_lora_weights=True)
    layer, x = model.base_model.model[0], torch.full((5, 32), 1000.0, device=device)
    nn.init.ones_(layer.lora_A["default"].weight)
    tm.patch(model)
    with torch.autocast(device, torch.float16):
        assert_close(layer(x), layer.base_layer(x))


def test_features_made_in_inference_mode_train(device, fused_calls):
    model = lora_model(device)
    reference = only_dropouts_patched(model)
    tm.patch(model)
    with torch.inference_mode():
        x = torch.randn(5, 32, device=device)
    for each in (model, reference):
        torch.manual_seed(1)
        each(x).square().sum().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))
    assert fused_calls == BOTH_FUSED


def modules_seen(model):
    names, seen = {module: name for name, module in model.named_modules()}, []
    with register_module_forward_hook(lambda module, *_: seen.append(names[module])):
        model(torch.ones(5, 32))
    return seen


def flops_by_module(model):
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(5, 32)).sum().backward()
    return counter.get_flop_counts()


@pytest.mark.parametrize("watch", [modules_seen, flops_by_module])
def test_tools_that_watch_every_module_see_what_they_see_in_peft(watch, fused_calls):
    model = lora_model()
    expected = watch(model)
    assert any("lora_A" in name for name in expected)
    tm.patch(model)
    with pytest.warns(UserWarning, match="a global module hook"):
        assert watch(model) == expected
    model(torch.ones(5, 32))
    assert fused_calls == BOTH_FUSED


def test_an_old_peft_is_declined_with_the_minimum(monkeypatch):
    model = lora_model(lora_dropout=0)
    monkeypatch.setattr(peft, "__version__", "0.15.2")
    with pytest.warns(UserWarning, match=r"needs peft 0\.16 or later, not 0\.15\.2"):
        assert tm.patch(model) == []
    assert tm.unpatch(model) == []


def test_a_layer_that_accelerate_wrapped_is_fused(fused_calls):
    model = lora_model()
    reference = only_dropouts_patched(model)
    layer = model.base_model.model[0]
    for module in (layer, layer.base_layer):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    assert "base_model.model.0" in tm.patch(model)
    assert_gives_what_peft_gives(model, reference)
    assert fused_calls == ["lora_add", "lora_linear"]


DISPATCHES = {
    "hooks": lambda model: accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True),
    "offload": lambda model: accelerate.cpu_offload(model, torch.device("cpu")),
}


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_a_dispatched_model_is_declined_aloud(dispatch):
    model, x = lora_model(), torch.randn(5, 32, requires_grad=True)
    expected = output_and_gradients(only_dropouts_patched(model), x)[0]
    DISPATCHES[dispatch](model)
    with pytest.warns(UserWarning, match="left 2 LoRA layers .* a wrapped forward"):
        assert "base_model.model.0" not in tm.patch(model)
    torch.manual_seed(1)
    assert_close(model(x), expected)


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_a_model_dispatched_after_patch_is_unpatched(dispatch):
    model, x = lora_model(), torch.randn(5, 32, requires_grad=True)
    expected = output_and_gradients(model, x)[0]
    changed = tm.patch(model)
    DISPATCHES[dispatch](model)
    assert tm.unpatch(model) == changed
    torch.manual_seed(1)
    assert_same(model(x), expected)


def quantised_model(bits, device):
    bnb = pytest.importorskip("bitsandbytes")
    if bits == 4:
        linear = functools.partial(
            bnb.nn.Linear4bit, compute_dtype=torch.bfloat16, quant_type="nf4"
        )
    else:
        linear = functools.partial(bnb.nn.Linear8bitLt, has_fp16_weights=False)
    base = nn.Sequential(linear(256, 128), nn.Tanh(), linear(128, 64)).to(device)
    setattr(base, f"is_loaded_in_{bits}bit", True)  # transformers tells peft in this way.
    return with_adapters(base)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_quantised_base(device, bits, autocast, fused_calls):
    model = quantised_model(bits, device)
    dtype = torch.bfloat16 if bits == 4 else torch.float16
    x = torch.randn(2, 16, 256, device=device, dtype=dtype, requires_grad=True)
    for layer in model.base_model.model[::2]:
        tm.patch(layer.lora_dropout)
    with torch.autocast(device, dtype, enabled=autocast):
        y, gradients = output_and_gradients(model, x)
        assert tm.patch(model) == ["base_model.model.0", "base_model.model.2"]
        fused_y, fused_gradients = output_and_gradients(model, x)
    assert fused_calls == ["lora_add", "lora_add"]
    for actual, expected in zip((fused_y, *fused_gradients), (y, *gradients), strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).float().norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_float16_quantised_layer_under_bfloat16_autocast(device, bits):
    layer = quantised_model(bits, device).base_model.model[0]
    layer.base_layer.register_forward_hook(lambda _, __, y: y.half())  # As it is on a GPU.
    x, dtypes = torch.randn(16, 256, device=device, dtype=torch.float16), []
    for prepare in (tm.unpatch, tm.patch):
        prepare(layer)
        with torch.autocast("cuda", torch.bfloat16), torch.autocast(device, torch.bfloat16):
            torch.set_autocast_enabled("cuda", True)  # peft asks only of that, on any device.
            dtypes.append(layer(x).dtype)
    assert dtypes == [torch.float32] * 2


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_layer_saves_little_pickles_and_unpatches(device, bits):
    model = quantised_model(bits, device)
    layer, stock = model.base_model.model[0], type(model.base_model.model[0])
    changed = tm.patch(model)
    x = torch.randn(100, 256, device=device, dtype=torch.float16, requires_grad=True)
    by_the_base = saved_bytes(lambda: layer.base_layer(x), x, *layer.parameters())
    assert saved_bytes(lambda: layer(x), x, *layer.parameters()) <= by_the_base + 100 * 4 * 4 + 16

    stored = pickle.dumps(model)
    assert b"torchmask._" not in stored
    assert type(pickle.loads(stored).base_model.model[0]) is type(layer)
    assert tm.unpatch(model) == changed
    assert type(layer) is stock


def test_lora_saves_no_copy_of_its_input(device):
    layer = lora_model(device, torch.bfloat16).base_model.model[0]
    x = torch.randn(100, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert saved_bytes(lambda: layer(x), x, *layer.parameters()) > x.numel() * 5
    tm.patch(layer)
    hidden = 100 * 4 * 4
    assert saved_bytes(lambda: layer(x), x, *layer.parameters()) <= hidden + 16


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_patched_lora_compiles_whole(device):
    model = with_adapters(nn.Sequential(nn.Linear(32, 24), nn.Tanh(), Conv1D(8, 24)).to(device))
    x = torch.randn(5, 32, device=device, requires_grad=True)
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
torchmask.patch(torch.nn.Dropout(), skip_ignored_labels=True)
imported = {"bitsandbytes", "peft", "transformers"} & set(sys.modules)
print(bool(imported), torch.load(sys.argv[1], weights_only=False)(torch.ones(32)).shape)
"""
    process = run_python(code, tmp_path / "model.pt")
    assert process.stdout == "False torch.Size([8])\n", process.stderr


def test_a_failure_under_autocast_keeps_its_cause(device):
    model = lora_model(device)
    tm.patch(model)
    endless = torch.ones((), device=device).expand(2**44, 32)
    with torch.autocast(device, torch.bfloat16), pytest.raises(RuntimeError, match="memory"):
        model(endless)


CHANGES = {
    "eval": lambda model: model.eval(),
    "a counter ends": lambda model: FlopCounterMode(display=False),
    "a hook on lora_A ends": lambda model: model.base_model.model[
        0
    ].lora_A.default.register_forward_hook(lambda *_: None),
    "a hook on the base ends": lambda model: model.base_model.model[
        0
    ].base_layer.register_forward_hook(lambda *_: None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("around", ["forward", "backward"])
def test_a_checkpoint_runs_again_by_the_path_that_it_took(device, change, around):
    @contextlib.contextmanager
    def changed(model, part):
        effect = CHANGES[change](model) if part == around else None
        with effect if hasattr(effect, "__exit__") else contextlib.nullcontext():
            yield
        model.train()

    warnings.filterwarnings("ignore", "torchmask runs peft's forward")
    model, results = lora_model(device, lora_dropout=0), []
    x = torch.randn(5, 32, device=device, requires_grad=True)
    for prepare in (tm.unpatch, tm.patch):
        prepare(model)
        model.zero_grad()
        with changed(model, "forward"):
            y = checkpoint(model, x * 1, use_reentrant=False)
        with changed(model, "backward"):
            y.square().sum().backward()
        results.append([p.grad for p in model.parameters() if p.requires_grad])
    assert_close(*results)


def test_a_float8_base_under_autocast(device, fused_calls):
    model = lora_model(device, lora_dropout=0)
    for layer in model.base_model.model[::2]:
        layer.base_layer.to(torch.float8_e4m3fn)
    x = torch.randn(5, 32, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        expected = output_and_gradients(model, x)
        tm.patch(model)
        assert_close(output_and_gradients(model, x), expected, rtol=0.05, atol=0.05)
    assert fused_calls == ["lora_add", "lora_add"]


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_batch(device, layout):
    model = lora_model(device, lora_dropout=1e-9)
    rows = [torch.randn(length, 32, device=device) for length in (3, 5)]
    x = torch.nested.nested_tensor(rows, layout=layout)
    expected = model(x).unbind()
    tm.patch(model)
    with pytest.warns(UserWarning, match="its input is not a dense tensor"):
        assert_close(model(x).unbind(), expected)
    dropped = torch.cat(tm.nn.Dropout()(x).unbind()) / torch.cat(rows)
    assert dropped.unique().tolist() == [0, 2]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_for_scaling(device, compiled):
    model = lora_model(device, lora_dropout=0, lora_bias=True)
    scaling = torch.tensor(1.5, device=device, requires_grad=True)
    for layer in model.base_model.model[::2]:
        layer.scaling["default"] = scaling
    x = torch.randn(5, 32, device=device)
    expected = model(x), torch.autograd.grad(model(x).square().sum(), scaling)
    tm.patch(model)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    assert_close((run(x), torch.autograd.grad(run(x).square().sum(), scaling)), expected)


@pytest.mark.parametrize("copied", [False, True])
def test_adapters_that_come_after_patch_are_fused(fused_calls, copied):
    base = nn.Sequential(nn.Linear(32, 24), nn.Dropout(), nn.Linear(24, 8))
    assert tm.patch(base) == ["1"]
    model = with_adapters(copy.deepcopy(base) if copied else base)
    model(torch.ones(5, 32))
    assert fused_calls == BOTH_FUSED
    assert tm.patch(model) == []


def test_later_adapters_are_named_if_declined_and_left_after_unpatch(fused_calls):
    bases = [nn.Sequential(nn.Linear(32, 24), nn.Dropout(), nn.Linear(24, 8)) for _ in range(2)]
    for base in bases:
        tm.patch(base)
    with pytest.warns(UserWarning, match="the new LoRA layer '0' .* it uses Dora") as caught:
        with_adapters(bases[0], use_dora=True)
    assert len(caught) == 1
    tm.unpatch(bases[1])
    with_adapters(bases[1])(torch.ones(5, 32))
    assert fused_calls == []


@pytest.mark.parametrize("patch_first", [False, True])
def test_diffusers_layerwise_casting(patch_first, fused_calls):
    casting = pytest.importorskip("diffusers.hooks.layerwise_casting")
    model = lora_model(lora_dropout=0)
    reference = copy.deepcopy(model)

    def cast(model):
        casting.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32, ("lora_",))

    cast(reference)
    for step in (tm.patch, cast) if patch_first else (cast, tm.patch):
        step(model)
    x = torch.randn(5, 32)
    assert_close(model(x), reference(x))
    assert fused_calls == ["lora_add", "lora_add"]
    assert len(tm.unpatch(model)) == 2


@pytest.mark.parametrize("between", ["another adapter", "no adapter"])
def test_a_checkpoint_runs_again_after_a_call_with_other_adapters(between):
    def gradients(model):
        loss = checkpoint(model, x, use_reentrant=False).square().sum()
        if between == "another adapter":
            model.set_adapter("other")
        with model.disable_adapter() if between == "no adapter" else contextlib.nullcontext():
            checkpoint(model, x, use_reentrant=False)
        model.set_adapter("default")
        return torch.autograd.grad(loss, [x, *(p for p in model.parameters() if p.requires_grad)])

    stock, x = lora_model(lora_dropout=0), torch.randn(5, 32, requires_grad=True)
    stock.add_adapter("other", stock.peft_config["default"])
    model = copy.deepcopy(stock)
    tm.patch(model)
    assert_close(gradients(model), gradients(stock))


def test_a_reentrant_checkpoint_under_offloading_trains_the_active_adapter():
    model, x = lora_model(), torch.randn(5, 32, requires_grad=True)
    model.add_adapter("other", model.peft_config["default"])
    tm.patch(model)
    for name in ("default", "other"):
        model.set_adapter(name)
        model.zero_grad()
        with torch.autograd.graph.save_on_cpu():
            checkpoint(model, x, use_reentrant=True).sum().backward()
        assert all((p.grad is not None) == (name in n) for n, p in model.named_parameters())
