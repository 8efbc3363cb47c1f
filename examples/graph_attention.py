"""Trains torch-geometric's GAT twice from one seed: as it is, and with one line added."""

import copy
import time

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.nn import GAT

import torchmask as tm

CLASSES, WIDTH, DEGREE, STEPS = 8, 64, 16, 10


def communities(nodes: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """A node's features say little of its class, but most of its neighbours share that class."""
    labels = torch.arange(nodes, device=device) % CLASSES
    x = torch.randn(nodes, WIDTH, device=device) + F.one_hot(labels, WIDTH)
    sources, targets = torch.randint(nodes, (2, DEGREE * nodes), device=device)
    alike = sources - labels[sources] + labels[targets]
    sources = alike.where(torch.rand(len(alike), device=device) < 0.8, sources)
    return x, torch.stack([sources, targets]), labels


def train(model: GAT, x: Tensor, edge_index: Tensor, labels: Tensor) -> tuple[list[float], float]:
    """The losses, and the seconds that the last step took."""
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=1), []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = F.cross_entropy(model(x, edge_index), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses, time.perf_counter() - start


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    graph = communities(100_000 if device == "cuda" else 4_000, device)
    stock = GAT(WIDTH, WIDTH, 2, CLASSES, heads=4).to(device)
    patched = copy.deepcopy(stock)

    tm.patch(patched)  # The one line.

    results = {"stock": train(stock, *graph), "patched": train(patched, *graph)}
    for name, (losses, seconds) in results.items():
        print(f"{name:8} loss {losses[0]:.3f} -> {losses[-1]:.3f}, {seconds * 1e3:.0f} ms a step")
    torch.testing.assert_close(results["patched"][0], results["stock"][0], rtol=1e-3, atol=0)
    print(f"{STEPS} steps on {device}: agrees with torch")


if __name__ == "__main__":
    main()
