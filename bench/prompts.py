"""What a filled cache gains `generate`, and what it and the gradient's check cost in training."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import torchmask as tm
from bench import measure, models, tokens
from bench.case import Row
from torchmask._integrations.transformers import readers


def _race(
    steps: dict[str, measure.Call], device: str, most: float, baseline: str, rounds: int
) -> Row:
    times = measure.median_times(steps, device, back_to_back=True, rounds=rounds)
    return {
        "ms": {name: round(time / 1e3, 1) for name, time in times.items()},
        "peak_bytes": {
            name: measure.peak_and_kept(step, device)[0] for name, step in steps.items()
        },
        "target": f"<= {most:g}x {baseline}",
        "met": times["ours"] <= most * times[baseline],
    }


def _first_token() -> Row:
    with torch.device("cuda"):
        stock, ids = models.llama().eval(), torch.randint(1000, 30000, (4, 1000))
    ours = copy.deepcopy(stock)
    tm.patch(ours, share_prefixes=True)
    options = {"do_sample": True, "num_return_sequences": 8, "max_new_tokens": 1, "use_cache": True}
    steps: dict[str, measure.Call] = {
        name: partial(model.generate, ids, attention_mask=torch.ones_like(ids), **options)
        for name, model in {"stock": stock, "ours": ours}.items()
    }
    return _race(steps, "cuda", 0.3, "stock", rounds=7)


def _training_step() -> Row:
    batch, _ = tokens.Rows(8, 500, 2048, 0.45, 200).draw()
    batch = {name: tensor.cuda() for name, tensor in batch.items()}
    with torch.device("cuda"):
        model = tokens.llama().train()
    tm.patch(model, skip_padding=True, skip_ignored_labels=True)

    def unchecked() -> None:
        with mock.patch.object(readers, "check_gradient_of", lambda output, _: output):
            tokens.step(model, batch, "cuda")

    with_cache: dict[str, Any] = batch | {"use_cache": True}
    steps: dict[str, Any] = {
        "unchecked": unchecked,
        "ours": partial(tokens.step, model, with_cache, "cuda"),
    }
    return _race(steps, "cuda", 1.02, "unchecked", rounds=15)


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    if device == "cuda":
        yield "Llama, the first of 8 samples of 4 prompts", _first_token
        yield "Llama, a training step that returns its cache", _training_step


def describe(row: Row) -> str:
    return "; ".join(
        f"{name} {ms} ms, {row['peak_bytes'][name] / 2**30:.1f} GiB"
        for name, ms in row["ms"].items()
    )
