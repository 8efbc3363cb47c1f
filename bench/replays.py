"""Steps of ordinary size, each on a new batch: stock, patched, and replayed as CUDA graphs."""

import contextlib
import dataclasses
import gc
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F

import torchmask as tm
from bench import families, measure, models, tokens
from bench.case import Row
from bench.tokens import Batch, Rows
from torchmask._runtime import cuda_graphs

_TIMED, _BEFORE = 8, 24  # The batches that are timed, and others that come before them.
_SORTED, _GRAPHED = "sorted and compiled", "reduce-overhead"


@dataclasses.dataclass(frozen=True)
class Setup:
    make: Callable[[], Any]
    rows: Rows
    most: float = 1.25  # The target, as a multiple of `baseline`.
    baseline: str = "kernels"  # The GPU's busy time with no graphs, or a contestant.
    trains: bool = True
    compiles_blocks: bool = False
    peers: tuple[str, ...] = ()  # Of those that `compare` knows, besides stock.
    columns: int = 1  # An embedder's step has a batch for each column of its data.


def _llama(**options: Any) -> Any:
    model = tokens.llama(**options)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def _step(model: Any, batches: list[Batch]) -> None:
    with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(model.training):
        loss = model(**batches[0]).loss if len(batches) == 1 else model(batches, None)
    if model.training:
        loss.backward()
        model.zero_grad()


def _embedder() -> Any:
    """sentence-transformers' usual loss, on MiniLM with a mean over its tokens."""
    import tempfile

    import tokenizers
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    pieces = tokenizers.Tokenizer(tokenizers.models.BPE({"<pad>": 0}, []))
    with tempfile.TemporaryDirectory() as folder:
        tokens.minilm().bert.save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=pieces, pad_token="<pad>"
        ).save_pretrained(folder)
        return MultipleNegativesRankingLoss(SentenceTransformer(folder, device="cuda"))


def _draw(setup: Setup, is_causal: bool) -> list[Batch]:
    batches = [setup.rows.draw_any()[0] for _ in range(setup.columns)]
    for batch in batches:
        if setup.columns > 1:
            del batch["labels"]
        elif not is_causal:
            batch["labels"] = batch["input_ids"][:, 0] % 2
    return [{name: tensor.cuda() for name, tensor in batch.items()} for batch in batches]


def _padded_to(cap: int, batch: Batch) -> Batch:
    def padded(name: str, rows: torch.Tensor) -> torch.Tensor:
        return F.pad(rows, (0, cap - rows.shape[1]), value=-100 if name == "labels" else 0)

    return {name: padded(name, t) if t.dim() == 2 else t for name, t in batch.items()}


def _sorted_by_length(steps: list[list[Batch]]) -> list[list[Batch]]:
    """The same rows in batches of like lengths, of which _TIMED are taken at even intervals."""
    width = max(batch["input_ids"].shape[1] for (batch,) in steps)
    padded = [_padded_to(width, batch) for (batch,) in steps]
    rows = {name: torch.cat([batch[name] for batch in padded]) for name in padded[0]}
    lengths, stride = rows["attention_mask"].sum(1), len(steps) // _TIMED
    return [
        [_padded_to(int(lengths[picks].max()), {name: t[picks] for name, t in rows.items()})]
        for picks in lengths.argsort().chunk(len(steps))[(stride - 1) // 2 :: stride]
    ]


@contextlib.contextmanager
def _seconds_in_captures() -> Iterator[list[float]]:
    seconds: list[float] = []

    def timed(function: Callable[..., Any], *args: Any) -> Any:
        torch.cuda.synchronize()
        start, result = time.perf_counter(), function(*args)
        seconds.append(time.perf_counter() - start)
        return result

    wrapped: Any = {n: partial(timed, getattr(cuda_graphs, n)) for n in ("warm_up", "capture")}
    with mock.patch.multiple(cuda_graphs, **wrapped):
        yield seconds


def compare(setup: Setup, compiles: bool) -> Row:
    """One model takes each role in turn, so that its reserved memory is its own."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = setup.make().train(setup.trains)
    is_causal = hasattr(model, "peft_config")
    steps = [_draw(setup, is_causal) for _ in range(_BEFORE + _TIMED)]
    timed = steps[-_TIMED:]
    row: Row = {"ms": {}, "reserved_bytes": {}, "start_seconds": {}}

    def run(name: str, model: Any, first: list[list[Batch]], timed: list[list[Batch]]) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = time.process_time()  # It leaves out the compiler's workers, in the peers' favour.
        for batches in (*first, *timed):  # cuBLAS and cuDNN make a plan for each new shape.
            _step(model, [dict(each) for each in batches])
        if name in setup.peers:
            row["start_seconds"][name] = round(time.process_time() - start)
        cycle = itertools.cycle(timed)
        step = lambda: _step(model, [dict(each) for each in next(cycle)])  # noqa: E731
        rounds = [measure.wall_clock(step, "cuda", _TIMED)]
        rounds += [measure.wall_clock(step, "cuda", _TIMED) for _ in range(2 * (rounds[0] < 1e5))]
        row["ms"][name] = round(sorted(rounds)[len(rounds) // 2] / 1e3, 2)
        row["reserved_bytes"][name] = torch.cuda.max_memory_reserved()
        if name in ("patched", "graphs"):
            busy = measure.kernel_time_and_launches(lambda: [step() for _ in timed])[0]
            row.setdefault("kernel_ms", {})[name] = round(busy / _TIMED / 1e3, 2)

    run("stock", model, [], timed)
    if compiles and _GRAPHED in setup.peers:
        full = [[_padded_to(setup.rows.cap, batch)] for (batch,) in timed]
        run(_GRAPHED, torch.compile(model, mode="reduce-overhead"), [], full)
        torch.compiler.reset()
    if compiles and _SORTED in setup.peers:
        models.compile_layers(model, dynamic=None)
        run(_SORTED, model, [], _sorted_by_length(steps))
        for module in model.modules():
            module._compiled_call_impl = None
        torch.compiler.reset()
    options = {"skip_ignored_labels": is_causal, "share_prefixes": setup.rows.group > 1}
    tm.patch(model, skip_padding=True, **options)
    if setup.compiles_blocks:
        models.compile_layers(model, dynamic=None)
    run("patched", model, steps[:_BEFORE], timed)
    tm.patch(model, cuda_graphs=True, **options)
    with _seconds_in_captures() as seconds:
        run("graphs", model, steps[:_BEFORE], timed)
    tm.unpatch(model)

    reference = (
        row["kernel_ms"]["patched"]
        if setup.baseline == "kernels"
        else row["ms"].get(setup.baseline, 0)
    )
    reserved, row["start_seconds"]["graphs"] = row["reserved_bytes"], round(sum(seconds), 1)
    return row | {
        "captures": len(seconds),
        "target": f"<= {setup.most:g}x {setup.baseline}, 5 s, 1.25x reserved",
        "met": row["ms"]["graphs"] <= setup.most * reference
        and sum(seconds) <= 5
        and reserved["graphs"] <= 1.25 * reserved["patched"],
    }


_LLAMA_8B = {"layers": 32, "width": 4096, "mlp": 14336, "vocabulary": 128256, "kv_heads": 8}
_EIGHT_ROWS = Rows(8, 250, 1024)
_SETUPS = {
    "Llama 1.1B, 8 rows": Setup(_llama, _EIGHT_ROWS, peers=(_SORTED,)),
    "Llama 1.1B, compiled blocks": Setup(_llama, _EIGHT_ROWS, compiles_blocks=True),
    "Llama 1.1B in 4 bits": Setup(partial(_llama, quantised=True), _EIGHT_ROWS, peers=(_SORTED,)),
    "Llama 1.1B, groups of 4": Setup(_llama, Rows(8, 200, 512, prompt=400, group=4)),
    "Llama 8B, 4 rows": Setup(partial(_llama, **_LLAMA_8B), Rows(4, 250, 1024)),
    "BERT-base, 32 rows": Setup(tokens.classifier, Rows(32, 180, 512), peers=(_SORTED, _GRAPHED)),
    "BERT-base, 32 short rows": Setup(
        tokens.classifier, Rows(32, 24, 128), 1, _GRAPHED, peers=(_GRAPHED,)
    ),
    "MiniLM-L6, inference": Setup(
        tokens.minilm, Rows(32, 60, 256), 1.5, _GRAPHED, trains=False, peers=(_GRAPHED,)
    ),
    "MiniLM-L6, three columns": Setup(_embedder, Rows(32, 60, 256), 0.5, "stock", columns=3),
    "BERT-base, 128 rows": Setup(tokens.classifier, Rows(128, 180, 512), 1.03, "patched"),
    "LFM2 1.2B, 8 rows": Setup(
        families.lfm2, Rows(8, 500, 2048), 1.03, "patched", peers=(_SORTED,)
    ),
}


def runs(device: str, compiles: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    for name, setup in _SETUPS.items() if device == "cuda" else ():
        if compiles or not setup.compiles_blocks:
            yield name, partial(compare, setup, compiles)


def describe(row: Row) -> str:
    gib = {name: round(size / 2**30, 1) for name, size in row["reserved_bytes"].items()}
    captures = f"{row['captures']} captures; start {row['start_seconds']}"
    return f"ms {row['ms']}; kernels {row['kernel_ms']}; GiB {gib}; {captures}"
