"""Models from transformers, unmodified. distilgpt2 is downloaded from Hugging Face."""

import argparse
import copy
import inspect

import peft
import pytest
import torch
import transformers
from support import assert_same
from torch.testing import assert_close

import torchmask as tm

pytestmark = pytest.mark.slow

PRETRAINED = "distilbert/distilgpt2"


def train(model, batches):
    torch.manual_seed(0)
    trained = [p for p in model.parameters() if p.requires_grad]
    rate = 7e-4 if isinstance(model, peft.PeftModel) else 1e-4
    optimizer = torch.optim.AdamW(trained, rate, fused=True)
    model.train()
    for batch in batches:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def evaluate(model, batch):
    return model.eval()(input_ids=batch, labels=batch)


@pytest.mark.download
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_distilgpt2_learns_as_stock_does(lora):
    tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(
        inspect.getsource(argparse)[4000:20000]
    )
    held_out, *batches = torch.tensor(tokens.input_ids[: 9 * 128]).view(4, 9, 32).unbind(1)
    stock = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    if lora:
        stock = peft.get_peft_model(
            stock, peft.LoraConfig(lora_dropout=0.1, target_modules="all-linear")
        )
    patched = copy.deepcopy(stock)
    assert len(tm.patch(patched)) == (19 + 2 * 24 if lora else 19)
    before = evaluate(stock, held_out)
    assert_same(evaluate(patched, held_out).logits, before.logits)

    train(stock, batches)
    train(patched, batches)
    stock_gain, gain = (float(before.loss - evaluate(m, held_out).loss) for m in (stock, patched))
    assert stock_gain > 0.3
    assert gain == pytest.approx(stock_gain, rel=0.15)

    stock.load_state_dict(patched.state_dict())
    assert_same(evaluate(stock, held_out).logits, evaluate(patched, held_out).logits)


def prompts_and_answers():
    """Windows of text of which only the last tokens, a different number in each, have labels."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = tokenizer(inspect.getsource(argparse)[4000:7000]).input_ids
    windows = torch.tensor(tokens[: 16 * 32]).view(16, 32)
    return [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(32) < 8 + k, -100)}
        for k, ids in enumerate(windows)
    ]


def run_trainer(folder, *, patched, dropout, resume=None):
    """Returns the trained model and the loss of each step."""
    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, **rates),
        peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=dropout, target_modules="all-linear"),
    )
    if patched:
        assert "base_model.model" in tm.patch(model, skip_ignored_labels=True)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=8,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=2e-3,
        logging_steps=1,
        save_steps=3,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=prompts_and_answers())
    trainer.train(resume_from_checkpoint=resume)
    return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.download
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "error:torchmask")
def test_trainer_follows_the_stock_loss_curve(tmp_path):
    _, expected = run_trainer(tmp_path / "stock", patched=False, dropout=0.0)
    _, losses = run_trainer(tmp_path / "patched", patched=True, dropout=0.0)
    assert sum(expected[4:]) < sum(expected[:4]) - 1  # The second epoch is the better one.
    assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.download
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "error:torchmask")
def test_trainer_resumes_exactly_and_stock_peft_loads_the_adapter(tmp_path):
    options = {"patched": True, "dropout": 0.1}
    model, losses = run_trainer(tmp_path / "whole", **options)
    checkpoint = str(tmp_path / "whole" / "checkpoint-3")
    resumed, resumed_losses = run_trainer(tmp_path / "resumed", **options, resume=checkpoint)
    assert resumed_losses == losses
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    stock = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    batch = prompts_and_answers()[0]["input_ids"][None]
    untrained = evaluate(stock, batch)
    loaded = peft.PeftModel.from_pretrained(stock, tmp_path / "whole" / "checkpoint-8")
    assert_same(evaluate(loaded, batch).logits, evaluate(model, batch).logits)
    assert evaluate(loaded, batch).loss < untrained.loss


def loss_and_gradients(model, **batch):
    loss = model(**batch).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
