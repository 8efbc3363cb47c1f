"""Drop a graph's self-loops and weak edges, with all of their attributes.

The mask is read and counted once, however many tensors it filters.
"""

import torch
from torch import Tensor

import torchmask as tm


def with_torchmask(keep: Tensor, edges: Tensor, *attributes: Tensor) -> list[Tensor]:
    kept = tm.PackedMask(keep)
    return [tm.compress(edges, kept, dim=1), *(tm.compress(x, kept) for x in attributes)]


def with_torch(keep: Tensor, edges: Tensor, *attributes: Tensor) -> list[Tensor]:
    return [edges[:, keep], *(x[keep] for x in attributes)]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    edges = torch.randint(1000, (2, 100_000), device=device)
    weights, features = torch.rand(100_000, device=device), torch.randn(100_000, 16, device=device)
    keep = (edges[0] != edges[1]) & (weights > 0.25)

    graph = with_torchmask(keep, edges, weights, features)
    torch.testing.assert_close(graph, with_torch(keep, edges, weights, features), rtol=0, atol=0)
    print(f"{graph[0].shape[1]} of {edges.shape[1]} edges kept: agrees with torch")


if __name__ == "__main__":
    main()
