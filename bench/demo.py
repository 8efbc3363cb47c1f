"""Runs every op beside torch's, then trains a small transformer stock and routed."""

import copy
import statistics
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchmask as tm
from bench import measure, writing
from bench import workloads as w

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"


def compare_ops() -> None:
    n, dtype = (2**26, torch.bfloat16) if ON_GPU else (2**22, torch.float32)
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
    print(f"\nEach op on {n:,} elements. Every result is checked before it is timed.\n")
    print(f"{'':30} {'time, ms':^26} {'peak memory, MiB':^19}")
    print(f"{'':30} {'torch':>8} {'ours':>8} {'speedup':>8} {'torch':>9} {'ours':>9}")
    for name, make in ops.items():
        workload = make()
        workload.verify()
        calls = {"torch": workload.peers["stock"], "ours": workload.ours}
        theirs, ours = measure.median_times(calls, DEVICE, rounds=7).values()
        peaks = (measure.peak_and_kept(call, DEVICE)[0] / 2**20 for call in calls.values())
        print(
            f"{name:30} {theirs / 1e3:8.2f} {ours / 1e3:8.2f} {theirs / ours:7.1f}x",
            *(f"{peak:9.0f}" for peak in peaks),
            flush=True,
        )


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(4 * width, width),
            nn.Dropout(0.1),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_heads(x).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class ByteTransformer(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.places = nn.Parameter(torch.zeros(context, width))
        blocks = (Block(width) for _ in range(layers))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        logits = self.layers(self.bytes(text[:, :-1]) + self.places)
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def train() -> None:
    width, layers, context, batch, steps = (
        (384, 4, 256, 64, 200) if ON_GPU else (128, 2, 64, 16, 150)
    )
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, sources))), dtype=torch.uint8)
    windows = text.to(DEVICE).unfold(0, context + 1, 1)
    initial = ByteTransformer(width, layers, context).to(DEVICE)
    picks = torch.randint(len(windows), (steps, batch), device=DEVICE)

    def run() -> dict[str, float]:
        model, losses = copy.deepcopy(initial), []
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3)

        def step(sample: Tensor) -> None:
            loss = model(sample)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

        times = [measure.wall_clock(partial(step, windows[pick].long()), DEVICE) for pick in picks]
        saved = measure.saved_bytes(
            partial(model, windows[picks[0]].long()), list(model.parameters())
        )
        return {
            **{
                f"loss to step {n} of {steps}": statistics.mean(losses[n - 25 : n])
                for n in range(25, steps + 1, 25)
            },
            "step time, ms": statistics.median(times) / 1e3,
            "saved activations, MiB": saved / 2**20,
        }

    print(f"\nTraining a {layers}-layer transformer on {len(text):,} bytes of Python's library.")
    print(
        "Both columns run the same code, ours after torchmask.enable(dropout=True).\n", flush=True
    )
    stock = run()
    tm.enable(dropout=True)
    print(f"{'':30} {'torch':>9} {'ours':>9}")
    for label, ours in run().items():
        print(f"{label:30} {stock[label]:9.3f} {ours:9.3f}")
    print("\nRouted:", ", ".join(name for name, (routed, _) in tm.route_counts().items() if routed))


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"torchmask {tm.__version__} on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}")
    compare_ops()
    train()
