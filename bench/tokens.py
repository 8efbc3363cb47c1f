"""A transformer's step: stock, compiled, and patched, on one batch that keeps a GPU busy."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchmask as tm
from bench import measure, models, tables
from bench.case import Row

Batch = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Rows:
    """A row has a prompt, which its group shares and which has no labels, and then its own text."""

    count: int
    median: int  # Of the text's length, which is log-normal.
    cap: int
    needed: float = 0  # The share of the positions that must run, for `draw`.
    prompt: int = 0  # Its length is 0.5 to 1.5 times this.
    group: int = 1
    sigma: float = 0.7

    def draw(self) -> tuple[Batch, int]:
        """The first batch that has that share, and its number of positions that must run."""
        torch.manual_seed(0)
        while True:
            batch, needed = self.draw_any()
            if abs(needed / batch["input_ids"].numel() - self.needed) < 0.01:
                return batch, needed

    def draw_any(self) -> tuple[Batch, int]:
        prompts = (self.prompt * (0.5 + torch.rand(self.count // self.group))).long()
        texts = (
            (self.median * (self.sigma * torch.randn(self.count)).exp()).clamp(1, self.cap).long()
        )
        starts = prompts.repeat_interleave(self.group)[:, None]
        columns = torch.arange(int((starts[:, 0] + texts).max()))
        ids = torch.randint(1000, 30000, (self.count, len(columns)))
        ids = ids[:: self.group].repeat_interleave(self.group, 0).where(columns < starts, ids)
        mask = columns < starts + texts[:, None]
        labels = ids.masked_fill(~mask | (columns < starts), -100)
        batch = {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}
        return batch, int(prompts.sum() + texts.sum())


@dataclasses.dataclass(frozen=True)
class Setup:
    make: Callable[[], Any]
    rows: Rows
    most: float  # The target, as a multiple of the time of `baseline`.
    baseline: str = "needed"  # Stock's time times the share that must run, or a contestant.
    trains: bool = True
    checkpointed: bool = False
    compiles: bool = True


def classifier(**sizes: int) -> Any:
    import transformers

    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))


minilm = partial(classifier, hidden_size=384, num_hidden_layers=6, intermediate_size=1536)


def llama(p: float = 0, quantised: bool = False, **sizes: int) -> Any:
    base = models.llama(**sizes)
    return models.with_lora(models.quantised(base) if quantised else base, torch.float32, p)


def _in_full_rows(batch: Batch, needed: int) -> Batch:
    """So many tokens, and as many labels, unpadded. A token's row is as long as on average."""
    lengths = batch["attention_mask"].sum(1)
    rows = max(1, round(needed / float(lengths.square().sum() / lengths.sum())))
    ids = torch.randint(1000, 30000, (rows, needed // rows))
    share = (batch["labels"] != -100).sum() / needed
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape) >= share, -100)}


def step(model: Any, batch: Batch, device: str) -> None:
    with (
        torch.autocast(device, torch.bfloat16, enabled=device == "cuda"),
        torch.set_grad_enabled(model.training),
    ):
        loss = model(**batch).loss
    if model.training:
        loss.backward()
        model.zero_grad()


def compare(setup: Setup, device: str, compiles: bool) -> Row:
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 64  # The contestants share their blocks' code.
    batch, needed = setup.rows.draw()
    with torch.device(device):
        stock = setup.make().train(setup.trains)
    if setup.checkpointed:
        stock.gradient_checkpointing_enable({"use_reentrant": False})
    is_causal = stock.can_generate()

    def on_device(batch: Batch) -> Batch:
        labels = batch["labels"] if is_causal else batch["input_ids"][:, 0] % 2
        return {name: tensor.to(device) for name, tensor in (batch | {"labels": labels}).items()}

    def patched(**options: bool) -> Any:
        model = copy.deepcopy(stock)
        tm.patch(model, skip_ignored_labels=is_causal, **options)
        return model

    def compiled(model: Any) -> Any:
        model = copy.deepcopy(model)
        models.compile_layers(model)
        return model

    ours, compiles = (
        patched(skip_padding=True, share_prefixes=is_causal),
        compiles and setup.compiles,
    )
    is_uneven = needed < batch["input_ids"].numel()
    contestants = {"stock": (stock, batch), "ours": (ours, batch)}
    if compiles:
        contestants |= {
            "compiled": (compiled(stock), batch),
            "ours compiled": (compiled(ours), batch),
        }
    if compiles and is_uneven:
        real = _in_full_rows(batch, int(batch["attention_mask"].sum()))
        contestants["sorted and compiled"] = (contestants["compiled"][0], real)
    if setup.baseline == "unpacked":
        contestants["unpacked"] = (patched(), batch)
    steps = {name: partial(step, m, on_device(b), device) for name, (m, b) in contestants.items()}
    rounds = 3 if device == "cpu" else 5 if setup.compiles else 25
    times = measure.median_times(steps, device, back_to_back=True, rounds=rounds)
    peaks = {name: measure.peak_and_kept(each, device)[0] for name, each in steps.items()}

    share = needed / batch["input_ids"].numel()
    met = times["ours"] <= setup.most * times.get(setup.baseline, share * times["stock"])
    target = f"<= {setup.most:g}x {setup.baseline}"
    if setup.baseline == "needed" and not setup.checkpointed:
        met, target = met and peaks["ours"] <= 1.1 * share * peaks["stock"], f"{target}, peak 1.1x"
    return {
        "needed": round(share, 3),
        "ms": {name: round(time / 1e3, 1) for name, time in times.items()},
        "peak_bytes": peaks,
        "target": target,
        "met": met,
    }


_PACKED = Rows(4, 2048, 2048, 1, sigma=0)
_ON_GPU = {
    "MiniLM-L6, inference, 512 rows": Setup(minilm, Rows(512, 80, 256, 0.38), 1.2, trains=False),
    "Llama, pairs": Setup(llama, Rows(8, 250, 1024, 0.53, 600, group=2), 0.75),
    "Llama, groups of 8": Setup(llama, Rows(16, 200, 512, 0.26, 600, group=8), 1.0),
    "Llama, checkpointed, full rows": Setup(llama, _PACKED, 0.9, "stock", checkpointed=True),
    "Llama in 4 bits, checkpointed, full rows": Setup(
        partial(llama, quantised=True), _PACKED, 0.9, "stock", checkpointed=True
    ),
    "Llama, LoRA dropout, full rows": Setup(partial(llama, 0.05), _PACKED, 0.9, "stock"),
    "BERT-base, no padding": Setup(
        classifier, Rows(32, 256, 256, 1, sigma=0), 1.02, "unpacked", compiles=False
    ),
    "Llama, no padding": Setup(
        llama, Rows(4, 512, 512, 1, sigma=0), 1.02, "unpacked", compiles=False
    ),
}
_ON_CPU = {"MiniLM-L6, fine-tuned": Setup(minilm, Rows(16, 80, 256, 0.4), 1.25, compiles=False)}


def runs(device: str, compiles: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    for name, setup in (_ON_GPU if device == "cuda" else _ON_CPU).items():
        yield name, partial(compare, setup, device, compiles)


def describe(row: Row) -> str:
    figures = (f"{name} {tables.step(row, name)}" for name in row["ms"])
    return f"needed {row['needed']}; {'; '.join(figures)}"
