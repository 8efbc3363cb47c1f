"""LoRA beside peft's, with the frozen model as the yardstick, and skipping ignored labels."""

import copy
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchmask as tm
from bench import measure, models
from bench.case import Row
from bench.measure import Call

# Of a measure: the contestant that it is compared with, and the greatest ratio allowed.
Limits = dict[str, tuple[str, float]]


def _compare(steps: dict[str, Call], limits: Limits) -> Row:
    """`ms` is the time in kernels, and `peak_bytes` the memory beyond the weights."""
    wall = measure.median_times(steps, "cuda", back_to_back=True, rounds=7)
    row: Row = {}
    for name, step in steps.items():
        profiles = [measure.kernel_time_and_launches(step) for _ in range(3)]
        row[name] = {
            "ms": round(statistics.median(time for time, _ in profiles) / 1e3, 3),
            "wall_ms": round(wall[name] / 1e3, 3),
            "launches": profiles[-1][1],
            "peak_bytes": measure.peak_and_kept(step, "cuda")[0],
        }
    names = {"ms": "kernels", "wall_ms": "wall", "launches": "launches", "peak_bytes": "peak"}
    row["target"] = ", ".join(
        f"{names[key]} <= {most:g}x {other}" for key, (other, most) in limits.items()
    )
    row["met"] = all(
        row["ours"][key] <= most * row[other][key] for key, (other, most) in limits.items()
    )
    return row


def _step(model: Any, ids: Tensor, labels: Tensor) -> None:
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=ids, labels=labels).loss
    loss.backward()
    model.zero_grad()


def _patched(model: Any, skip_ignored_labels: bool = False) -> Any:
    ours = copy.deepcopy(model)
    tm.patch(ours, skip_ignored_labels=skip_ignored_labels)
    return ours


def _llama(
    limits: Limits,
    p: float = 0.05,
    batch: tuple[int, int] = (4, 2048),
    adapters: torch.dtype = torch.float32,
    compiled: bool = False,
) -> Row:
    torch.compiler.reset()
    with torch.device("cuda"):
        frozen, ids = models.llama().requires_grad_(False), torch.randint(30000, batch)
        contestants = {
            "frozen": frozen,
            "stock": models.with_lora(copy.deepcopy(frozen), adapters, p),
        }
    contestants["ours"] = _patched(contestants["stock"])
    if compiled:
        del contestants["frozen"]
    for model in contestants.values():
        model.train().enable_input_require_grads()
        if compiled:
            models.compile_layers(model)
    return _compare({name: partial(_step, m, ids, ids) for name, m in contestants.items()}, limits)


def _skipping(make: Callable[[], Any], batch: tuple[int, int], share: float, limits: Limits) -> Row:
    with torch.device("cuda"):
        stock, ids = make().train(), torch.randint(30000, batch)
        labels = ids.where(torch.rand(batch) < share, -100)
    contestants = {"stock": stock, "ours": _patched(stock, skip_ignored_labels=True)}
    return _compare(
        {name: partial(_step, m, ids, labels) for name, m in contestants.items()}, limits
    )


def _checkpointed_llama() -> Any:
    model = models.with_lora(models.llama(), torch.float32)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def _layer(rank: int, limits: Limits, quantised: bool = False) -> Row:
    import peft

    frozen: Any = torch.nn.Sequential(torch.nn.Linear(4096, 4096, False, dtype=torch.bfloat16))
    if quantised:
        import bitsandbytes

        weights = frozen.state_dict()
        frozen[0] = bitsandbytes.nn.Linear4bit(4096, 4096, False, torch.bfloat16, quant_type="nf4")
        frozen.load_state_dict(weights)
        frozen.is_loaded_in_4bit = True
    frozen.cuda().requires_grad_(False)
    config = peft.LoraConfig(r=rank, lora_dropout=0.05, target_modules=["0"])
    stock = peft.get_peft_model(copy.deepcopy(frozen), config, autocast_adapter_dtype=quantised)
    x = torch.randn(8192, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    grad = torch.randn_like(x)

    def step(model: Any) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=quantised):
            y = model(x)
        torch.autograd.grad(y, [x, *(p for p in model.parameters() if p.requires_grad)], grad)

    contestants = {"frozen": frozen, "stock": stock, "ours": _patched(stock)}
    return _compare({name: partial(step, model) for name, model in contestants.items()}, limits)


def runs(device: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    if device != "cuda":
        return
    main = {"ms": ("frozen", 1.16), "launches": ("frozen", 1.55), "peak_bytes": ("frozen", 1.27)}
    yield "Llama, p = 0.05", partial(_llama, main)
    yield "Llama, p = 0", partial(_llama, {"ms": ("frozen", 1.14)}, p=0)
    yield "Llama, batch 1 x 512", partial(_llama, {"wall_ms": ("frozen", 1.6)}, batch=(1, 512))
    for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        run = partial(_llama, {"ms": ("stock", 1)}, adapters=dtype, compiled=True)
        yield f"Llama compiled by layer, {name} adapters", run
    for rank, most in [(16, 1.28), (64, 1.4), (256, 1.6)]:
        yield f"one layer, rank {rank}", partial(_layer, rank, {"ms": ("frozen", most)})
    yield "one 4-bit layer, rank 16", partial(_layer, 16, {"ms": ("stock", 1)}, quantised=True)
    limits = {"ms": ("stock", 0.67), "peak_bytes": ("stock", 0.45)}
    yield (
        "Llama checkpointed, 25% of labels",
        partial(_skipping, _checkpointed_llama, (4, 2048), 0.25, limits),
    )
    limits = {"ms": ("stock", 0.77), "peak_bytes": ("stock", 0.62)}
    yield "BERT-base, 15% of labels", partial(_skipping, models.bert, (64, 512), 0.15, limits)


def describe(row: Row) -> str:
    def figures(name: str) -> str:
        own = row[name]
        return (
            f"{name} {own['ms']:.3f} ms, wall {own['wall_ms']:.2f}, {own['launches']} launches, "
            f"{own['peak_bytes'] / 2**30:.2f} GiB"
        )

    return "; ".join(figures(name) for name in ("ours", "stock", "frozen") if name in row)
