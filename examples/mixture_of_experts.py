"""A mixture of experts that drops no token.

Two sorts serve the whole layer, forward and backward: one lines the choices up by expert, and the
other finds each token's answers among them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import torchmask as tm

TOKENS, WIDTH, EXPERTS, TOP = 512, 64, 8, 2


def with_torchmask(x: Tensor, router: Tensor, experts: Tensor) -> Tensor:
    gates, chosen = (x @ router).softmax(1).topk(TOP)
    by_expert = tm.Groups(chosen.flatten(), EXPERTS, check=False)
    order = by_expert.order
    by_token = tm.Groups(order // TOP, TOKENS, check=False)

    batches = tm.take(x, by_token, 0).split(by_expert.counts.tolist())  # The only wait for the GPU.
    answers = torch.cat([(batch @ w).relu() for batch, w in zip(batches, experts, strict=True)])
    return tm.aggregate(answers, by_token, weights=gates.flatten()[order])


def with_torch(x: Tensor, router: Tensor, experts: Tensor) -> Tensor:
    gates, chosen = (x @ router).softmax(1).topk(TOP)
    result = torch.zeros_like(x)
    for k, w in enumerate(experts):
        tokens, places = torch.where(chosen == k)
        result = result.index_add(0, tokens, (x[tokens] @ w).relu() * gates[tokens, places, None])
    return result


def step(layer: Callable[..., Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
    output = layer(*inputs)
    return output.detach(), *torch.autograd.grad(output.square().sum(), inputs)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [
        (torch.randn(shape, device=device) / 8).requires_grad_()
        for shape in [(TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, WIDTH)]
    ]
    ours, theirs = step(with_torchmask, inputs), step(with_torch, inputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    print(f"{TOKENS} tokens through {TOP} of {EXPERTS} experts on {device}: agrees with torch")


if __name__ == "__main__":
    main()
