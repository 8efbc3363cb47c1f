"""An MLP on a mesh's edges, with no concatenation of their two ends.

The first Linear is a sum of three parts: W [e, x_i, x_j] = W_e e + W_i x_i + W_j x_j. Applied
before the gather, the last two cost a product for each node, and not for each edge.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import torchmask as tm
from torchmask import torch_scatter

NODES, EDGES, WIDTH = 1000, 20_000, 32


def with_torchmask(mlp: nn.Sequential, x: Tensor, e: Tensor, to: Tensor, fro: Tensor) -> Tensor:
    first = mlp[0]
    assert isinstance(first, nn.Linear)
    w_e, w_i, w_j = first.weight.split(WIDTH, dim=1)
    hidden = F.linear(e, w_e, first.bias)
    hidden += tm.take(F.linear(x, w_i), to, 0)
    hidden += tm.take(F.linear(x, w_j), fro, 0)
    return torch_scatter.scatter_sum(mlp[1:](hidden), to, 0, dim_size=NODES)


def with_torch(mlp: nn.Sequential, x: Tensor, e: Tensor, to: Tensor, fro: Tensor) -> Tensor:
    messages = mlp(torch.cat([e, x[to], x[fro]], dim=1))
    return torch.zeros_like(x).index_add(0, to, messages)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mlp = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)).to(device)
    x, e = (torch.randn(n, WIDTH, device=device, requires_grad=True) for n in (NODES, EDGES))
    to, fro = torch.randint(NODES, (2, EDGES), device=device)

    results = []
    for layer in (with_torchmask, with_torch):
        y = layer(mlp, x, e, to, fro)
        results.append([y, *torch.autograd.grad(y.square().mean(), [x, e, *mlp.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print(f"messages on {EDGES} edges, and their gradients: agrees with torch")


if __name__ == "__main__":
    main()
