"""`python -m torchmask run --patch`, on programs that know nothing of torchmask."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support import ROOT, needs_geometric, run_in_processes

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

    kind, _, family = sys.argv[1].partition(" on ")
    sizes |= dict(eos_token_id=1, num_key_value_heads=4)
    if family == "Qwen3.5":  # It is both a hybrid and multimodal.
        sizes |= dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
        sizes |= dict(head_dim=16, linear_key_head_dim=8, linear_value_head_dim=8)
        vision = dict(depth=1, hidden_size=16, num_heads=2, out_hidden_size=384)
        config = transformers.Qwen3_5Config(text_config=sizes, vision_config=vision)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    else:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.save_pretrained("model")
    columns = {"SFT": {"completion": good}, "DPO": {"chosen": good, "rejected": bad}}.get(kind, {})
    rewards = {}
    if kind == "GRPO":  # Each batch has prompts of several lengths, which it pads on the left.
        settings |= dict(num_generations=2, max_completion_length=6)
        rewards["reward_funcs"] = lambda completions, **_: [sum(map(ord, c)) for c in completions]
    trainer = getattr(trl, kind + "Trainer")(
        **rewards,
        model=type(model).from_pretrained("model"),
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
import gc, os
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
    del model  # It keeps gloo's threads alive, and one that outlives Python aborts the process.
    gc.collect()
    torch.distributed.destroy_process_group()
"""

HEADS = """
import transformers

config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
for kind in (transformers.BertForSequenceClassification, transformers.BertForQuestionAnswering):
    model = type(kind(config))(config)  # That class may be a patched one.
    print(type(model.bert) is transformers.BertModel)
"""

READERS = """
import gc, re, torch, transformers, torchmask

sizes = dict(hidden_size=384, intermediate_size=8, num_hidden_layers=1, num_attention_heads=4)
config = transformers.Qwen3Config(vocab_size=16, num_key_value_heads=4, **sizes)
ids = torch.arange(8 * 128).view(8, 128) % 15
mask = torch.arange(128) < torch.tensor([128, 9, 30, 2, 50, 17, 64, 5])[:, None]


def packs(model, **options):
    skipped = lambda: re.findall(r"([1-9][\\d,]*) tokens", torchmask.report())
    before = skipped()
    model(ids, attention_mask=mask, **options)
    return skipped() != before


body, head = transformers.Qwen3Model(config), transformers.Qwen3ForCausalLM(config)
dropping = transformers.BertModel(transformers.BertConfig(**sizes))
print(packs(body), packs(dropping))
with torch.no_grad():
    print(packs(head), packs(head.model), packs(head, output_hidden_states=True))
    print(packs(body), packs(dropping))
    head = head.model
    gc.collect()
    print(packs(head))
print(packs(body.requires_grad_(False)), packs(dropping))
torchmask.patch(body, skip_padding=True)
with torch.no_grad():
    print(packs(body))
"""

ENCODES = """
import string, sys
import sentence_transformers as st, tokenizers, torch, torchmask, transformers
from sentence_transformers.sentence_transformer import modules

letters = ["<pad>", *string.ascii_lowercase]
letter_model = tokenizers.models.BPE({letter: k for k, letter in enumerate(letters)}, [])
transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(letter_model), pad_token="<pad>"
).save_pretrained("model")
config = transformers.BertConfig(hidden_size=384, num_hidden_layers=1, vocab_size=27)
transformers.BertModel(config).save_pretrained("model")
model = st.SentenceTransformer("model", device="cpu")
for _ in range(2):
    model.encode(["a" * 200, "b", "c"])
    print(torchmask.report().partition("positions (")[2].split()[0])
    model = st.SentenceTransformer(modules=[model[0], modules.CNN(384, 128), model[1]])
"""

UNTOUCHED = """
import pickle, peft, torch, torchmask, transformers
from torch.nn.modules import module

config = transformers.LlamaConfig(
    vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
)
adapters = peft.LoraConfig(r=2, lora_dropout=0.1)
model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)
plain = torch.nn.Sequential(torch.nn.Dropout())
pickle.dumps(torch.load)
print(len(module._global_module_registration_hooks))
print(len(torchmask.unpatch(plain)), len(torchmask.unpatch(model)))
torch.compile(model, backend="eager", fullgraph=True)(torch.ones(1, 4).long(), use_cache=False)
print(len(torchmask.unpatch(model)))
"""

LABELS = """
import torch, transformers

config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
ids = torch.arange(64).view(2, 32)
print(transformers.BertForMaskedLM(config)(ids, labels=ids.where(ids < 9, -100)).logits)
"""

SAVES = """
import pickle, peft, torch, transformers

config = transformers.LlamaConfig(
    vocab_size=16, hidden_size=384, intermediate_size=8, num_hidden_layers=1, num_attention_heads=4
)
adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)
pickle.dump(model, open("pickle", "wb"))
torch.save({"model": model, "epoch": 3}, "checkpoint")
"""

LOADS = """
import pickle, sys, torch

file = open(sys.argv[1], "rb")
model = pickle.load(file) if sys.argv[1] == "pickle" else torch.load(file, weights_only=False)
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


def as_stock(_, folder, program, *arguments):
    os.chdir(folder)
    sys.argv[1:] = arguments
    exec(program, {"__name__": "__main__"})


def report_if_like_stock(folder, program, before, *after):
    run_in_processes(as_stock, 1, folder, program, *after)
    stock = torch.load(folder / "result")
    (folder / "result").unlink()
    report = python(folder, program, before, *after).stderr
    assert (torch.load(folder / "result") - stock).norm() < 1e-3 * stock.norm()
    return report


@pytest.mark.parametrize("kind", ["SFT on Qwen3.5", "DPO", "GRPO", "GRPO on Qwen3.5", "sentences"])
def test_a_trainer(tmp_path, kind):
    pytest.importorskip("trl")
    report = report_if_like_stock(tmp_path, TRAINER, [*RUN, "--share-prefixes"], kind)
    assert re.search(r"torchmask: skipped [3-9]\d% of", report), report
    assert "on every position" not in report
    assert "as they are" not in report
    assert bool(re.search(r"fused \d+ calls of LoRA layers", report)) == (kind != "sentences")


@needs_geometric
def test_a_graph_net_in_two_processes(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    before = [*torchrun, "--nproc-per-node=2", *RUN, "--patch"]
    assert report_if_like_stock(tmp_path, GRAPH_NET, before).count("fused 4 calls of graph") == 2


def test_every_option_under_accelerate_launch(tmp_path):
    pytest.importorskip("trl")
    launch = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    before = [*launch, *RUN, "--share-prefixes", "--skip-ignored-labels"]
    report = report_if_like_stock(tmp_path, TRAINER, before, "SFT")
    assert re.search(r"skipped [3-9]\d% of.*\ntorchmask: fused \d+ calls of LoRA layers", report)


def test_a_model_that_is_loaded_whole(tmp_path):
    run_in_processes(as_stock, 1, tmp_path, SAVES)
    for file in ("checkpoint", "pickle"):
        report = report_if_like_stock(tmp_path, LOADS, [*RUN, "--skip-padding"], file)
        assert re.search("skipped 70% of.*\ntorchmask: fused 7 calls of LoRA layers", report)


def test_skipping_ignored_labels(tmp_path):
    logits = python(tmp_path, LABELS, [*RUN, "--skip-ignored-labels"]).stdout
    assert logits.split() == ["None"]


def test_the_outermost_model_decides(tmp_path):
    process = python(tmp_path, HEADS, [*RUN, "--skip-padding"])
    assert process.stdout.split() == ["False", "True"]
    assert "BertForQuestionAnswering may read padded" in process.stderr.splitlines()[-1]


def test_what_nobody_has_vouched_for_is_packed_only_under_autograd(tmp_path):
    """A model that has dropped units outside autograd must draw the same masks under it."""
    lines = python(tmp_path, READERS, [*RUN, "--skip-padding"]).stdout.splitlines()
    assert lines == ["True True", "True True False", "False False", "False", "False False", "True"]


def test_sentence_transformers_vouches_while_its_modules_apply_the_mask(tmp_path):
    process = python(tmp_path, ENCODES, [*RUN, "--skip-padding"])
    assert process.stdout.split() == ["397", "397"]
    assert "ran 1 call of the blocks of BertModel as stock: it runs with no head" in process.stderr


def test_other_modules_are_left_alone_and_unpatch_lasts(tmp_path):
    assert python(tmp_path, UNTOUCHED, [*RUN, "--patch"]).stdout == "0\n0 8\n0\n"


@pytest.mark.parametrize(
    ("program", "flag"),
    [pytest.param(GRAPH_NET, "--patch", marks=needs_geometric), (HEADS, "--skip-padding")],
    ids=["graph", "text"],
)
def test_it_says_which_flag_may_help(tmp_path, program, flag):
    assert f"torchmask: {flag} may" in python(tmp_path, program, RUN).stderr
