"""A GraphSAGE layer with edge dropout, which makes no row for each edge.

A dropped edge gets the id -1, so no size depends on the mask and nothing waits for the GPU.
"""

import torch
from torch import Tensor, nn

import torchmask as tm

NODES, EDGES, WIDTH = 1000, 20_000, 32


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.own, self.neighbours = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, mean_of_neighbours: Tensor) -> Tensor:
        return torch.relu(self.own(x) + self.neighbours(mean_of_neighbours))


def mean_with_torchmask(x: Tensor, sources: tm.Groups, targets: Tensor, keep: Tensor) -> Tensor:
    kept = tm.Groups(targets.where(keep, -1), NODES, check=False)
    return tm.aggregate(x, kept, "mean", index=sources)


def mean_with_torch(x: Tensor, sources: Tensor, targets: Tensor, keep: Tensor) -> Tensor:
    sources, targets = sources[keep], targets[keep]
    sums = torch.zeros_like(x).index_add(0, targets, x[sources])
    return sums / targets.bincount(minlength=NODES).clamp_min(1)[:, None]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = Layer().to(device, torch.float64)
    x = torch.randn(NODES, WIDTH, dtype=torch.float64, device=device, requires_grad=True)
    sources, targets = torch.randint(NODES, (2, EDGES), device=device)
    sorted_sources = tm.Groups(sources, NODES)  # Once for the graph, and reused by every backward.

    def with_gradients(mean: Tensor) -> tuple[Tensor, ...]:
        output = layer(x, mean)
        return output, *torch.autograd.grad(output.square().sum(), (x, *layer.parameters()))

    for step in range(3):
        keep = tm.dropout_mask((EDGES,), 0.2, seed=step, device=device)
        torch.testing.assert_close(
            with_gradients(mean_with_torchmask(x, sorted_sources, targets, keep)),
            with_gradients(mean_with_torch(x, sources, targets, keep)),
        )
    print(f"3 steps over {EDGES} edges on {device}: agrees with torch")


if __name__ == "__main__":
    main()
