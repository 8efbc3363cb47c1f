"""`python -m torchmask run --patch`, on programs that know nothing of torchmask."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support import ROOT, needs_geometric

pytestmark = pytest.mark.slow

TRAINER = """
import string, sys
import datasets, peft, tokenizers, torch, transformers

letters = ["<pad>", "<eos>", " ", *string.ascii_lowercase]
letter_model = tokenizers.models.BPE({letter: k for k, letter in enumerate(letters)}, [])
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(letter_model), pad_token="<pad>", eos_token="<eos>"
)
prompts = ["the cat sat on the mat " * 6, "why", "a dog ran " * 3, "so"] * 2
good, bad = [" it", " far away", " slept", " not ask"] * 2, [" no", " in", " it flew", " so"] * 2
settings = dict(
    output_dir="out", max_steps=2, per_device_train_batch_size=8, optim="sgd", learning_rate=0.1,
    bf16=False, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
)
sizes = dict(
    vocab_size=len(letters), hidden_size=384, intermediate_size=64, num_hidden_layers=1,
    num_attention_heads=4, pad_token_id=0,
)
torch.manual_seed(0)
if sys.argv[1] == "sentences":
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    transformers.BertModel(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    model = st.SentenceTransformer("model", device="cpu")
    data = datasets.Dataset.from_dict({"anchor": prompts, "positive": good})
    arguments = st.SentenceTransformerTrainingArguments(**settings)
    loss = MultipleNegativesRankingLoss(model)
    trainer = st.SentenceTransformerTrainer(model, arguments, data, loss=loss)
else:
    import trl

    config = transformers.LlamaConfig(**sizes, eos_token_id=1)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    kind = sys.argv[1]
    columns = {"SFT": {"completion": good}, "DPO": {"chosen": good, "rejected": bad}}.get(kind, {})
    rewards = {}
    if kind == "GRPO":  # Each batch has prompts of several lengths, which it pads on the left.
        settings |= dict(num_generations=2, max_completion_length=6)
        rewards["reward_funcs"] = lambda completions, **_: [sum(map(ord, c)) for c in completions]
    trainer = getattr(trl, kind + "Trainer")(
        **rewards,
        model=transformers.AutoModelForCausalLM.from_pretrained("model"),
        args=getattr(trl, kind + "Config")(**settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts, **columns}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
weights = lambda: torch.cat([p.detach().flatten() for p in trainer.model.parameters()])
before = weights()
trainer.train()
torch.save(weights() - before, "result")
"""

GRAPH_NET = """
import os
import torch, torch_geometric

torch.manual_seed(0)
model = net = torch_geometric.nn.GAT(16, 32, 2, heads=2)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
model(torch.randn(500, 16), torch.randint(500, (2, 9000))).square().mean().backward()
if os.environ.get("RANK", "0") == "0":
    torch.save(torch.cat([p.grad.flatten() for p in net.parameters()]), "result")
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
"""

HEADS = """
import transformers

config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
for kind in (transformers.BertForSequenceClassification, transformers.BertForQuestionAnswering):
    model = type(kind(config))(config)  # That class may be a patched one.
    print(type(model.bert) is transformers.BertModel)
"""

ASSEMBLED = """
import torch, transformers
from torch import nn

config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
bodies = [transformers.BertModel(config) for _ in range(6)]
nn.ModuleList([bodies[0], nn.Linear(8, 2)])
nn.ModuleList([nn.Sequential(bodies[1]), nn.Sequential(nn.LSTM(8, 2))])
nn.ModuleList([nn.Conv1d(8, 2, 3), bodies[2]])
transformers.BertForQuestionAnswering(config).bert = bodies[3]
transformers.BertForMaskedLM(config).bert = bodies[4]
net = nn.ModuleList([bodies[5], nn.ModuleList()])
net[1].append(nn.GRUCell(8, 2))
print(*(type(body) is transformers.BertModel for body in bodies))
"""

SCRIPTS = """
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(1.0))
print(torch.jit.script(model)(torch.ones(4)).count_nonzero().item())
"""

LABELS = """
import torch, transformers

config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
ids = torch.arange(64).view(2, 32)
print(transformers.BertForMaskedLM(config)(ids, labels=ids.where(ids < 9, -100)).logits)
"""

SAVES = """
import peft, torch, transformers

config = transformers.LlamaConfig(
    vocab_size=16, hidden_size=384, intermediate_size=8, num_hidden_layers=1, num_attention_heads=4
)
adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)
torch.save(model, "model")
torch.save({"model": model, "epoch": 3}, "checkpoint")
"""

LOADS = """
import sys, torch

model = torch.load(sys.argv[1], weights_only=False)
model = model["model"] if sys.argv[1] == "checkpoint" else model
ids = torch.arange(8 * 128).view(8, 128) % 15
mask = torch.arange(128) < torch.tensor([128, 9, 30, 2, 50, 17, 64, 5])[:, None]
model(ids, attention_mask=mask, labels=ids.where(mask, -100)).loss.backward()
torch.save(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]), "result")
"""

RUN = ["-m", "torchmask", "run"]


def python(folder, program, before, *after):
    (folder / "train.py").write_text(program)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    command = [sys.executable, *before, "train.py", *after]
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def report_if_like_stock(folder, program, before, *after):
    python(folder, program, [], *after)
    stock = torch.load(folder / "result")
    (folder / "result").unlink()
    report = python(folder, program, before, *after).stderr
    assert (torch.load(folder / "result") - stock).norm() < 1e-3 * stock.norm()
    return report


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO", "sentences"])
def test_a_trainer(tmp_path, kind):
    pytest.importorskip("trl")
    report = report_if_like_stock(tmp_path, TRAINER, [*RUN, "--share-prefixes"], kind)
    assert re.search(r"torchmask: skipped [3-9]\d% of", report), report
    assert "on every position" not in report
    assert ("torchmask: fused 7 LoRA layers" in report) == (kind != "sentences")


@needs_geometric
def test_a_graph_net_in_two_processes(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    before = [*torchrun, "--nproc-per-node=2", *RUN, "--patch"]
    assert report_if_like_stock(tmp_path, GRAPH_NET, before).count("fused 2 graph layers") == 2


def test_every_option_under_accelerate_launch(tmp_path):
    pytest.importorskip("trl")
    launch = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    before = [*launch, *RUN, "--share-prefixes", "--skip-ignored-labels"]
    report = report_if_like_stock(tmp_path, TRAINER, before, "SFT")
    assert "torchmask: fused 7 LoRA layers\ntorchmask: skipped" in report


def test_a_model_that_is_loaded_whole(tmp_path):
    python(tmp_path, SAVES, [])
    for file in ("model", "checkpoint"):
        report = report_if_like_stock(tmp_path, LOADS, [*RUN, "--skip-padding"], file)
        assert "torchmask: fused 7 LoRA layers\ntorchmask: skipped 70% of" in report


def test_skipping_ignored_labels(tmp_path):
    logits = python(tmp_path, LABELS, [*RUN, "--skip-ignored-labels"]).stdout
    assert logits.split() == ["None"]


def test_the_outermost_model_decides(tmp_path):
    process = python(tmp_path, HEADS, [*RUN, "--skip-padding"])
    assert process.stdout.split() == ["False", "True"]
    assert "BertForQuestionAnswering may read padded" in process.stderr.splitlines()[-1]


def test_what_joins_a_body_later_may_need_its_padding(tmp_path):
    process = python(tmp_path, ASSEMBLED, [*RUN, "--skip-padding"])
    assert process.stdout.split() == ["False"] + ["True"] * 5
    assert "the LSTM that goes with it may read padded" in process.stderr


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_program_that_ends_in_torchscript(tmp_path):
    assert python(tmp_path, SCRIPTS, [*RUN, "--patch"]).stdout == "0\n"


@pytest.mark.parametrize(
    ("program", "flag"),
    [pytest.param(GRAPH_NET, "--patch", marks=needs_geometric), (HEADS, "--skip-padding")],
    ids=["graph", "text"],
)
def test_it_says_which_flag_would_have_helped(tmp_path, program, flag):
    assert f"torchmask: {flag} would" in python(tmp_path, program, RUN).stderr
