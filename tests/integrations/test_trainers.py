"""In the programs that people train with, packing engages, and trains to stock's weights."""

import copy
import functools
import string

import peft
import pytest
import tokenizers
import torch
import transformers
from support import calls_reported
from tiny_models import exact_model, tokens_run
from torch.testing import assert_close

import torchmask as tm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:torchmask"),
    pytest.mark.usefixtures("any_size"),
]

PROMPTS = ["the cat sat on", "a dog ran", "the cat sat on the mat and", "why"] * 2
GOOD = [" it", " far away from home", " slept", " not ask again"] * 2
BAD = [" nothing at all", " in", " then it flew to the moon", " so"] * 2


@pytest.fixture
def tokenizer():
    """One token for each letter."""
    tokens = ["<pad>", "<eos>", " ", *string.ascii_lowercase]
    tokens += [f"<{k}>" for k in range(128 - len(tokens))]
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({t: k for k, t in enumerate(tokens)}, []))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", eos_token="<eos>"
    )


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.cuda),
        pytest.param("graphs", marks=pytest.mark.cuda),
    ]
)
def device(request, monkeypatch):
    """On the GPU each test runs again with `cuda_graphs=True`, and must then replay some calls."""
    if request.param != "graphs":
        yield request.param
        return
    monkeypatch.setattr(tm, "patch", functools.partial(tm.patch, cuda_graphs=True))
    with calls_reported() as counts:
        yield "cuda"
    assert any(line.startswith("replayed") for line in counts), counts


@pytest.fixture
def settings(tmp_path, device):
    """Plain SGD, since Adam would magnify the rounding of a gradient that is nearly zero."""
    return {
        "output_dir": tmp_path / "out",
        "max_steps": 3 if device == "cpu" else 6,
        "per_device_train_batch_size": 4,
        "optim": "sgd",
        "learning_rate": 0.1,
        "bf16": False,
        "use_cpu": device == "cpu",
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def llama(name="LlamaForCausalLM"):
    torch.manual_seed(0)
    return exact_model(name, pad_token_id=0, eos_token_id=1, bos_token_id=None)


def assert_trains_as_stock(make_trainer, **options):
    """Returns the tokens that each packed call ran."""
    changes = []
    for patched in (False, True):
        trainer = make_trainer()
        before = copy.deepcopy(trainer.model.state_dict())
        if patched:
            tm.patch(trainer.model, **options)
        with tokens_run() as counts:
            trainer.train()
        after = trainer.model.state_dict()
        changes.append(torch.cat([(after[name] - before[name]).flatten() for name in before]))
    stock, ours = changes
    assert stock.norm() > 1e-3
    assert (ours - stock).norm() < 1e-3 * stock.norm()
    assert len(counts) >= 3
    return counts


def test_transformers_trainer(tokenizer, settings):
    rows = [tokenizer(prompt + good) for prompt, good in zip(PROMPTS, GOOD, strict=True)]
    loop = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    assert_trains_as_stock(
        lambda: transformers.Trainer(
            llama(),
            transformers.TrainingArguments(**settings | loop, gradient_accumulation_steps=2),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            rows[:7],
            rows,
        ),
        share_prefixes=True,
        skip_ignored_labels=True,
    )


def rewarding_variety(completions, **_):
    return [float(len(set(text))) for text in completions]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("SFT", {}), ("DPO", {}), ("GRPO", {}), ("GRPO", {"cast_lm_head_to_fp32": True})],
)
@pytest.mark.parametrize("lora", [False, True])
def test_trl(tokenizer, settings, kind, options, lora, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    llama().save_pretrained(tmp_path / "model")  # DPO loads its reference model from there.
    columns = {"SFT": {"completion": GOOD}, "DPO": {"chosen": GOOD, "rejected": BAD}, "GRPO": {}}
    generation = {"num_generations": 4, "max_completion_length": 6} if kind == "GRPO" else {}

    def make_trainer():
        torch.manual_seed(0)
        return getattr(trl, f"{kind}Trainer")(
            model=transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
            args=getattr(trl, f"{kind}Config")(**settings, **generation, **options),
            train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS, **columns[kind]}),
            processing_class=copy.deepcopy(tokenizer),
            peft_config=peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
            if lora
            else None,
            **{"reward_funcs": rewarding_variety} if kind == "GRPO" else {},
        )

    counts = assert_trains_as_stock(make_trainer, share_prefixes=True)
    if kind == "GRPO":  # One prompt, and four completions.
        assert max(counts) <= max(map(len, PROMPTS)) + 4 * 6


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
@pytest.mark.parametrize("name", ["Lfm2ForCausalLM", "Qwen3VLForConditionalGeneration"])
def test_trl_on_a_hybrid_and_a_multimodal_model(tokenizer, settings, kind, name):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    grpo = {"num_generations": 4, "max_completion_length": 6} if kind == "GRPO" else {}

    def make_trainer():
        torch.manual_seed(0)
        return getattr(trl, f"{kind}Trainer")(
            model=exact_model(name),
            args=getattr(trl, f"{kind}Config")(**settings, **grpo),
            train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS, "completion": GOOD}),
            processing_class=copy.deepcopy(tokenizer),
            **{"reward_funcs": rewarding_variety} if kind == "GRPO" else {},
        )

    assert_trains_as_stock(make_trainer, share_prefixes=True)


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_trl_in_mixed_precision_with_a_reference_model(tokenizer, settings, kind, tmp_path):
    """The trainer has by then given that model to accelerate."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    llama().save_pretrained(tmp_path / "model")
    grpo = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1} if kind == "GRPO" else {}
    trainer = getattr(trl, f"{kind}Trainer")(
        model=str(tmp_path / "model"),
        args=getattr(trl, f"{kind}Config")(**settings | {"bf16": True}, **grpo),
        train_dataset=datasets.Dataset.from_dict(
            {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}
        ),
        processing_class=tokenizer,
        **{"reward_funcs": rewarding_variety} if kind == "GRPO" else {},
    )
    tm.patch(trainer.ref_model, share_prefixes=True)
    with tokens_run() as counts:
        trainer.train()
    assert len(counts) == settings["max_steps"]


def test_sentence_transformers(tokenizer, settings, tmp_path, device):
    library, datasets = (
        pytest.importorskip("sentence_transformers"),
        pytest.importorskip("datasets"),
    )
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    llama("BertModel").save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")

    def make_trainer():
        model = library.SentenceTransformer(str(tmp_path / "model"), device=device)
        return library.SentenceTransformerTrainer(
            model,
            library.SentenceTransformerTrainingArguments(**settings),
            datasets.Dataset.from_dict({"anchor": PROMPTS, "positive": GOOD}),
            loss=MultipleNegativesRankingLoss(model),
        )

    assert_trains_as_stock(make_trainer, skip_padding=True)


def test_sentence_transformers_encode(tokenizer, tmp_path, device):
    library = pytest.importorskip("sentence_transformers")
    llama("BertModel").save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device=device)
    expected = model.encode(PROMPTS)
    tm.patch(model, skip_padding=True)
    with tokens_run() as counts:
        for _ in range(3):
            assert_close(model.encode(PROMPTS), expected, rtol=1e-4, atol=1e-5)
    assert counts == [sum(map(len, PROMPTS))] * 3


def test_colbert_keeps_the_masked_tokens_that_it_scores(tokenizer, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    if not hasattr(library, "MultiVectorEncoder"):
        pytest.skip("this sentence-transformers has no ColBERT")
    llama("BertModel").save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = library.MultiVectorEncoder(str(tmp_path), device="cpu")
    model[0].query_expansion = {"strategy": "fixed", "length": 32, "token": tokenizer.eos_token}
    expected = model.encode_query(PROMPTS)
    with pytest.warns(UserWarning, match="MultiVectorMask"):
        tm.patch(model, skip_padding=True)
    assert_close(model.encode_query(PROMPTS), expected)
