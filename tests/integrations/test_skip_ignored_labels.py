"""`patch(model, skip_ignored_labels=True)`."""

import contextlib
import copy
import functools
import inspect
import pickle
import sys
import warnings

import peft
import pytest
import torch
import transformers
from accelerate import hooks
from accelerate.utils import convert_to_fp32
from support import assert_same, run_python
from tiny_models import VOCABULARY, labelled_batch, loss_and_gradients, tiny_model
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from transformers.loss import loss_utils

import torchmask as tm

pytestmark = pytest.mark.filterwarnings("error:torchmask", "ignore:fan_in_fan_out")

LLAMA, BERT = "LlamaForCausalLM", "BertForMaskedLM"
CAUSAL = [LLAMA, "Qwen2ForCausalLM", "Gemma2ForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel"]
MASKED = [BERT, "RobertaForMaskedLM", "DistilBertForMaskedLM"]


def with_and_without(model):
    """The model with the option and a copy without it. Both draw the same dropout masks."""
    stock = copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torchmask.patch found no dropout")
        tm.patch(stock)
    tm.patch(model, skip_ignored_labels=True)
    return model, stock


def with_lora(model, **options):
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).train()


def compare(model, stock, *args, **batch):
    """Asserts the same loss and gradients, and returns the output of each."""
    actual, output = loss_and_gradients(model, *args, **copy.deepcopy(batch))
    expected, stock_output = loss_and_gradients(stock, *args, **batch)
    assert_close(actual, expected, equal_nan=True)
    return output, stock_output


def assert_served(model, stock, *args, **batch):
    output, stock_output = compare(model, stock, *args, **batch)
    assert output.logits is None
    assert isinstance(output, type(stock_output))


def assert_declined(reason, model, stock, **batch):
    with pytest.warns(UserWarning, match=reason):
        output, stock_output = compare(model, stock, **batch)
    assert type(output.logits) is torch.Tensor
    assert_close(output.logits, stock_output.logits)


@contextlib.contextmanager
def rows_of_logits():
    """Yields a list that gets the number of rows of each cross-entropy."""
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.cross_entropy:
                seen.append(len(args[0]))
            return function(*args, **kwargs or {})

    with Watch():
        yield seen


@pytest.mark.parametrize("name", CAUSAL + MASKED)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_head_sees_only_labelled_positions(device, name, lora, checkpointing):
    model = tiny_model(name, device)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if lora:
        # peft's adapters on Mixtral's experts are not linear layers, and take no dropout.
        targets = ["q_proj", "v_proj"] if name.startswith("Mixtral") else "all-linear"
        task = "CAUSAL_LM" if name in CAUSAL else None
        model = with_lora(model, target_modules=targets, lora_dropout=0.1, task_type=task)
    model, stock = with_and_without(model)
    for density in (0.4, 1, 0):
        batch = labelled_batch(device, density)
        with rows_of_logits() as seen:
            assert_served(model, stock, **batch)
        labels = batch["labels"][:, 1:] if name in CAUSAL else batch["labels"]
        assert seen == [int((labels != -100).sum()) + 1, batch["labels"].numel()]


@pytest.mark.parametrize("density", [0.4, 0])
@pytest.mark.parametrize("count", [7, torch.tensor(7)])
def test_num_items_in_batch(device, density, count):
    models = with_and_without(tiny_model(LLAMA, device))
    assert_served(*models, **labelled_batch(device, density), num_items_in_batch=count)


def test_the_other_arguments_of_the_loss(device):
    models, batch = with_and_without(tiny_model(LLAMA, device)), labelled_batch(device)
    assert_served(*models, **batch, shift_labels=batch["labels"].flip(1))
    assert_served(*models, **batch | {"labels": batch["labels"].clamp(min=0)}, ignore_index=0)
    with torch.inference_mode():
        labels = batch["labels"].clone()
    assert_close(models[0](**batch | {"labels": labels}).loss, models[1](**batch).loss)


def test_a_router_loss_is_kept(device):
    models = with_and_without(tiny_model("MixtralForCausalLM", device))
    assert_served(*models, **labelled_batch(device), output_router_logits=True)


def test_labels_by_position_and_a_tuple_for_output():
    (model, stock), batch = with_and_without(tiny_model(BERT)), labelled_batch()
    position = list(inspect.signature(model.forward).parameters).index("labels")
    assert_served(model, stock, batch["input_ids"], *[None] * (position - 1), batch["labels"])
    output, stock_output = compare(model, stock, **batch, return_dict=False)
    assert (output[1], len(output)) == (None, len(stock_output))


@pytest.mark.parametrize("name", [LLAMA, BERT])
def test_autocast(device, name):
    batch = labelled_batch(device)
    with torch.autocast(device, torch.bfloat16):
        ours, stock = (
            loss_and_gradients(m, **batch) for m in with_and_without(tiny_model(name, device))
        )
    assert ours[1].logits is None
    assert_close(ours[0], stock[0], rtol=0.02, atol=2e-3)


def test_any_other_call_is_as_before(device):
    (model, stock), batch = with_and_without(tiny_model(LLAMA, device)), labelled_batch(device)
    assert_same(model(batch["input_ids"]).logits, stock(batch["input_ids"]).logits)
    assert_same(model.eval()(**batch).logits, stock.eval()(**batch).logits)
    assert_same(*(m.generate(batch["input_ids"], max_new_tokens=3) for m in (model, stock)))


@pytest.mark.parametrize(
    "options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=str
)
def test_peft_may_come_later_and_replace_the_head(options):
    model, stock = with_and_without(tiny_model(LLAMA))
    model, stock = with_lora(model, **options), with_lora(stock, **options)
    stock.load_state_dict(model.state_dict())
    assert_served(model, stock, **labelled_batch())


def test_prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    models = with_and_without(peft.get_peft_model(tiny_model(LLAMA), config).train())
    assert_served(*models, **labelled_batch())


def usual_loss(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def with_loss(function, device="cpu"):
    models = with_and_without(tiny_model(LLAMA, device))
    for model in models:
        model.loss_function = lambda logits, labels, **_: function(logits, labels)
    return models


class Total(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(context, gradient):
        return gradient.expand(context.shape)


def with_gradient_penalty(logits, labels):
    loss = usual_loss(logits, labels)
    return loss + torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum()


OWN_LOSSES = {
    "z-loss": lambda x, y: usual_loss(x, y) + 1e-2 * x.logsumexp(-1).square().mean(),
    "no shift": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten()),
    "a gradient penalty": with_gradient_penalty,
    "an autograd function": lambda x, y: usual_loss(x, y) + Total.apply(x),
    "checkpointed": lambda x, y: checkpoint(usual_loss, x, y, use_reentrant=False),
}


@pytest.mark.parametrize("loss", OWN_LOSSES)
def test_a_users_loss_gets_all_logits_with_one_warning(device, loss):
    models = with_loss(OWN_LOSSES[loss], device)
    assert_declined("its loss function was replaced", *models, **labelled_batch(device))
    compare(*models, **labelled_batch(device))


@pytest.mark.parametrize("how", ["no shift", "under its name", "its helper"])
def test_so_does_a_loss_that_passes_for_transformers_own(device, how, monkeypatch):
    def with_z_loss(stock):
        return functools.wraps(stock)(lambda logits, *a, **k: stock(logits, *a, **k) + logits.var())

    models = with_and_without(tiny_model(LLAMA, device))
    for model in models:
        if how == "no shift":
            model.loss_type = "ForMaskedLM"
        elif how == "under its name":
            model.loss_function = with_z_loss(model.loss_function)
    if how == "its helper":
        helper = with_z_loss(loss_utils.fixed_cross_entropy)
        monkeypatch.setattr(loss_utils, "fixed_cross_entropy", helper)
    assert_declined("its loss function was replaced", *models, **labelled_batch(device))


def test_a_body_that_is_compiled_after_the_patch():
    model, stock = with_and_without(tiny_model(LLAMA))
    for each in (model, stock):
        each.model = torch.compile(each.model, backend="eager")
    assert_served(model, stock, **labelled_batch())


@pytest.mark.parametrize("name", [LLAMA, BERT])
def test_so_does_a_replaced_cross_entropy(device, name, monkeypatch):
    stock = F.cross_entropy
    monkeypatch.setattr(
        F, "cross_entropy", lambda x, y, **options: stock(x, y, **options) + Total.apply(x)
    )
    models = with_and_without(tiny_model(name, device))
    assert_declined("its loss function was replaced", *models, **labelled_batch(device))


@pytest.mark.parametrize("how", ["hook", "pre-hook", "wrapped forward"])
def test_a_z_loss_that_code_on_the_head_takes(device, how):
    def z_loss(model):
        head, taken = model.lm_head, []
        if how == "hook":
            head.register_forward_hook(lambda _, __, y: taken.append(y))
        elif how == "pre-hook":
            head.register_forward_pre_hook(lambda _, args: taken.append(args[0] @ head.weight.T))
        else:
            head.forward = lambda x, own=head.forward: taken.append(own(x)) or taken[-1]
        return model(**batch).loss + taken[0].logsumexp(-1).square().mean()

    batch, (model, stock) = labelled_batch(device), with_and_without(tiny_model(LLAMA, device))
    with pytest.warns(UserWarning, match="a hook or a wrapped forward on its Linear"):
        assert_close(z_loss(model), z_loss(stock))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("evaluates_between", [False, True])
def test_the_head_and_the_loss_inside_a_checkpoint(device, reentrant, evaluates_between):
    def gradients(model):
        def loss(embeddings):
            return model(inputs_embeds=embeddings, labels=batch["labels"]).loss

        result = checkpoint(
            loss, model.model.embed_tokens(batch["input_ids"]), use_reentrant=reentrant
        )
        model.train(not evaluates_between)
        result.backward()
        return [p.grad for p in model.parameters()]

    batch = labelled_batch(device)
    assert_close(*map(gradients, with_and_without(tiny_model(LLAMA, device))))


@pytest.mark.parametrize(
    "rebuilt", [lambda output: output, convert_to_fp32, lambda o: tree_map(lambda x: x, o)]
)
def test_no_other_field_takes_the_place_of_the_logits(device, rebuilt):
    model, _ = with_and_without(tiny_model(LLAMA, device))
    output = rebuilt(model(**labelled_batch(device), output_hidden_states=True))
    loss, logits, hidden_states = output[:3]
    assert (loss is output.loss, logits, output.logits) == (True, None, None)
    assert hidden_states[-1].shape == (3, 12, 32)
    assert model(**labelled_batch(device))[1] is None


def test_labels_of_the_wrong_shape_get_stocks_error_and_leave_the_option_on(device):
    (model, stock), batch = with_and_without(tiny_model(LLAMA, device)), labelled_batch(device)
    with (
        pytest.warns(UserWarning, match="its labels"),
        pytest.raises(ValueError, match="batch_size"),
    ):
        model(**batch | {"labels": batch["labels"][:, 1:]})
    assert_served(model, stock, **batch)


def test_labels_that_cannot_hold_the_ignored_value():
    batch = labelled_batch()
    batch["labels"] = batch["input_ids"].byte()
    with pytest.warns(UserWarning, match="one signed integer"):
        compare(*with_and_without(tiny_model(BERT)), **batch)


def test_a_head_that_is_given_other_rows_is_declined():
    batch = labelled_batch()
    batch["shift_labels"] = batch["labels"][:, -4:].contiguous().view(-1)
    models = with_and_without(tiny_model(LLAMA))
    assert_declined("its labels are not", *models, **batch, logits_to_keep=4)


@pytest.mark.parametrize(
    ("name", "register"),
    [
        ("cls", nn.Module.register_forward_hook),
        ("cls.predictions", nn.Module.register_full_backward_hook),
        ("cls.predictions.decoder", nn.Module.register_full_backward_pre_hook),
    ],
)
def test_a_hook_that_would_get_the_logits_gets_all_of_them(name, register):
    (model, stock), batch = with_and_without(tiny_model(BERT)), labelled_batch()
    seen = []
    with register(model.get_submodule(name), lambda *args: seen.append(args[-1][0].shape[-2])):
        assert_declined("a hook or a wrapped forward", model, stock, **batch)
    assert seen == [batch["labels"].shape[1]]
    assert_served(model, stock, **batch)


def test_a_head_that_may_mix_positions_is_declined():
    model = tiny_model(LLAMA)
    model.lm_head = nn.Sequential(nn.Softmax(1), model.lm_head)
    with pytest.warns(UserWarning, match="the model itself: its Softmax may mix positions"):
        assert tm.patch(model, skip_ignored_labels=True) == []
    assert type(model) is transformers.LlamaForCausalLM


def test_a_model_with_no_head_is_named():
    with pytest.warns(UserWarning, match="cannot skip ignored labels"):
        assert tm.patch(tiny_model("BertForSequenceClassification"), skip_ignored_labels=True)


def test_an_old_transformers_is_declined_with_the_minimum(monkeypatch):
    model = tiny_model(LLAMA)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    for option in ("skip_ignored_labels", "skip_padding"):
        with pytest.warns(
            UserWarning, match=r"needs transformers 5\.17 or a later 5\.x, not 4\.57"
        ):
            assert tm.patch(model, **{option: True}) == []


def test_an_error_leaves_no_hook_behind():
    (model, stock), batch = with_and_without(tiny_model(LLAMA)), labelled_batch()
    with pytest.raises(IndexError):
        model(**batch | {"input_ids": batch["input_ids"] + VOCABULARY})
    assert not model.lm_head._forward_hooks
    assert not model.lm_head._forward_pre_hooks
    assert_served(model, stock, **batch)


@pytest.mark.parametrize("lora", [False, True])
def test_it_copies_pickles_and_unpatches(lora):
    model = with_lora(tiny_model(LLAMA)) if lora else tiny_model(LLAMA)
    stock, batch = copy.deepcopy(model), labelled_batch()
    changed = tm.patch(model, skip_ignored_labels=True)
    assert changed[0] == ("base_model.model" if lora else "")
    assert tm.patch(model, skip_ignored_labels=True) == tm.patch(model) == []
    stored = pickle.dumps(model)
    assert b"torchmask._" not in stored
    for clone in (copy.deepcopy(model), pickle.loads(stored), model):
        assert_served(clone, stock, **batch)
        assert tm.unpatch(clone) == changed
        assert [type(m) for m in clone.modules()] == [type(m) for m in stock.modules()]
        assert_same(clone(**batch).logits, stock(**batch).logits)


@pytest.mark.slow
def test_a_pickle_opens_in_a_new_process(tmp_path):
    model, _ = with_and_without(tiny_model(LLAMA))
    torch.save((model, labelled_batch()), tmp_path / "model.pt")
    code = """
import sys, torch, torchmask
model, batch = torch.load(sys.argv[1], weights_only=False)
print(model(**batch).logits, torchmask.unpatch(model))
"""
    process = run_python(code, tmp_path / "model.pt")
    assert process.stdout == "None ['']\n", process.stderr


def test_a_checkpoint_names_the_stock_class(tmp_path):
    model, stock = with_and_without(tiny_model(LLAMA))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == [LLAMA]
    assert_close(loaded.state_dict(), stock.state_dict())


def test_a_model_that_accelerate_wrapped_before():
    model, stock = tiny_model(LLAMA), tiny_model(LLAMA)
    stock.load_state_dict(model.state_dict())
    for module in (model, model.lm_head):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu", io_same_device=True))
    assert tm.patch(model, skip_ignored_labels=True) == [""]
    assert_served(model, stock, **labelled_batch())


@pytest.mark.parametrize("unwraps", [False, True])
def test_accelerates_autocast_keeps_the_option_until_unpatch(accelerator, unwraps):
    (model, _), batch = with_and_without(tiny_model(LLAMA)), labelled_batch()
    model = accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper=not unwraps)
    assert model(**batch).logits is None
    assert tm.unpatch(model) == [""]
    assert model(**batch).logits.shape == (*batch["labels"].shape, VOCABULARY)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", BERT])
def test_a_compiled_model(device, name):
    model, stock = with_and_without(tiny_model(name, device))
    graphs = []
    torch.compiler.reset()
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    stock.compile(backend="eager")  # When traced, transformers calls attention in another way.
    for density in (0.4, 0.7, 0):
        assert_served(model, stock, **labelled_batch(device, density))
    assert max(len(graph.graph.nodes) for graph in graphs) > 50  # The body is still compiled.


@pytest.mark.cuda
@pytest.mark.parametrize("name", [LLAMA, BERT])
def test_one_more_host_sync_comes_before_the_body(name):
    def syncs_before_and_after_the_body_starts(model):
        loss_and_gradients(model, **batch)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = []

            def count():
                return sum("called a synchronizing" in str(w.message) for w in caught)

            model.base_model.register_forward_pre_hook(lambda *_: before.append(count()))
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model(**batch).loss.backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return before[0], count() - before[0]

    batch, models = labelled_batch("cuda"), with_and_without(tiny_model(name, "cuda"))
    ours, stock = map(syncs_before_and_after_the_body_starts, models)
    assert ours == (stock[0] + 1, stock[1])
