"""Times a training step of four programs, stock and patched, and then single ops beside torch's."""

import copy
import importlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import torchmask as tm
from bench import graphs, measure, models, tokens, writing
from bench import workloads as w
from bench.measure import Call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"


class Program(NamedTuple):
    name: str
    model: Any
    loss: Callable[[Any], Tensor]  # Of that model, or of a copy.
    options: dict[str, bool]


def programs() -> Iterator[Program]:
    scale = 8 if ON_GPU else 1

    def loss_on(batch: tokens.Batch) -> Callable[[Any], Tensor]:
        batch = {name: tensor.to(DEVICE) for name, tensor in batch.items()}
        return lambda model: model(**batch).loss

    batch, _ = tokens.Rows(8 * scale, median=40, cap=128, needed=0.4).draw()
    batch["labels"] = batch["input_ids"][:, 0] % 2
    yield Program("MiniLM, 60% padding", tokens.minilm(), loss_on(batch), {"skip_padding": True})

    batch, _ = tokens.Rows(8 * scale, median=30, cap=80, needed=0.25, prompt=90, group=8).draw()
    llama = transformers.LlamaForCausalLM(models.small_llama_config())
    batch["input_ids"] %= llama.config.vocab_size
    batch["labels"] = batch["input_ids"].masked_fill(batch["labels"] < 0, -100)
    yield Program(
        "Llama with LoRA, 8 rows a prompt",
        models.with_lora(llama, torch.float32),
        loss_on(batch),
        {"share_prefixes": True, "skip_ignored_labels": True},
    )

    try:
        importlib.import_module("torch_geometric")
    except AttributeError as error:  # Its release 2.8 needs TorchScript, which torch 2.16 lacks.
        print(f"No graph nets: torch-geometric does not import on this torch ({error}).")
        return
    graph = graphs.make_graph(4_000 * scale, 64_000 * scale, DEVICE)
    for name in ("GraphSAGE", "GAT"):
        net = graphs.make_net(name, DEVICE)
        yield Program(f"{name}, 16 edges a node", net, lambda net: net(*graph).square().mean(), {})


def gradient(model: Any, loss: Callable[[Any], Tensor]) -> Tensor:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss(model), trained)])


def print_header(title: str) -> None:
    print(f"\n{title}\n")
    print(f"{'':34} {'time, ms':^26} {'peak memory, MiB':^19}")
    print(f"{'':34} {'stock':>8} {'ours':>8} {'speedup':>8} {'stock':>9} {'ours':>9}")


def print_race(name: str, stock: Call, ours: Call, rounds: int, remark: str = "") -> None:
    times = measure.median_times({"stock": stock, "ours": ours}, DEVICE, rounds=rounds)
    before, after = times["stock"] / 1e3, times["ours"] / 1e3
    peaks = (measure.peak_and_kept(call, DEVICE)[0] / 2**20 for call in (stock, ours))
    print(
        f"{name:34} {before:8.2f} {after:8.2f} {before / after:7.1f}x",
        *(f"{peak:9.0f}" for peak in peaks),
        remark,
        flush=True,
    )


def compare_programs() -> None:
    print_header(
        "A forward and a backward pass, eager and in float32, before and after one line.\n"
        "Each patched model must first give stock's gradients, with dropout off."
    )
    for name, stock, loss, options in programs():
        ours = copy.deepcopy(stock.to(DEVICE))
        tm.patch(ours, **options)
        expected, found = (gradient(model.eval(), loss) for model in (stock, ours))
        assert (found - expected).norm() < 1e-3 * expected.norm(), f"{name} differs from stock"
        line = ", ".join(["model", *(f"{option}=True" for option in options)])
        before, after = (partial(gradient, model.train(), loss) for model in (stock, ours))
        print_race(name, before, after, rounds=2, remark=f"  tm.patch({line})")


def compare_ops() -> None:
    n, dtype = (2**26, torch.bfloat16) if ON_GPU else (2**21, torch.float32)
    mask, rows = w.make_mask((n,), 0.5, DEVICE), w.make_mask((n // 1024,), 0.5, DEVICE)
    matrix = (n // 1024, 1024)
    ops: dict[str, Callable[[], w.Workload]] = {
        "dropout, with backward": partial(w.dropout, DEVICE, (n,), dtype, backward=True),
        "dropout2d": partial(w.dropout, DEVICE, (n >> 16, 64, 32, 32), dtype, channels=True),
        "alpha_dropout": partial(w.alpha_dropout, DEVICE, (n,), dtype),
        "dropout_add, with backward": partial(w.dropout_add, DEVICE, (n,), dtype),
        "dropout_linear, with backward": partial(w.dropout_linear, DEVICE, matrix, torch.float32),
        "masked_select": partial(w.masked_select, mask, dtype),
        "masked_scatter": partial(w.masked_scatter, mask, dtype),
        "masked_fill": partial(w.masked_fill, mask, dtype),
        "compress and decompress": partial(w.compress_rows, rows, 1024),
        "unmask": partial(w.unmask, DEVICE, n, 4),
        "nonzero": partial(w.nonzero, mask),
        "take": partial(w.take, DEVICE, (n // 64, 64), dtype, n // 128, mode="clip"),
        "embedding, with backward": partial(w.embedding, DEVICE, (n // 256, 256), dtype, n // 512),
        "index_add_": partial(writing.index_add, DEVICE, "Zipf", n // 128, n // 1024, 128, dtype),
        "aggregate, amax": partial(
            writing.aggregate, DEVICE, "Zipf", n // 128, n // 1024, dtype, "amax"
        ),
        "message passing, with backward": partial(
            writing.message_passing, DEVICE, "uniform", n // 128, n // 2048
        ),
        "embedding_bag, with backward": partial(
            writing.embedding_bag, DEVICE, "Zipf", n // 4096, n // 256
        ),
        "gather, with backward": partial(writing.gather_patches, DEVICE, n >> 18, True),
        "masked_put_, adding": partial(writing.masked_put, DEVICE, (n,), dtype, True),
    }
    print_header(f"Single ops on {n:,} elements. Each result is checked before it is timed.")
    for name, make in ops.items():
        workload = make()
        workload.verify()
        print_race(name, workload.peers["stock"], workload.ours, rounds=3)


if __name__ == "__main__":
    # peft imports it if it is installed, and it then reports kernels that the demo does not use.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    print(f"torchmask {tm.__version__} on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}")
    compare_programs()
    compare_ops()
    print("\ndocs/performance.md has larger programs, and torch.compile beside them.")
