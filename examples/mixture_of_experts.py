"""Dispatch tokens to experts of fixed capacity, and combine what they return.

No size depends on the routing, so nothing waits for the GPU, and forward and backward fit in one
CUDA graph. An expert passes over the tokens beyond its capacity.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torchmask as tm

TOKENS, WIDTH, EXPERTS, TOP, CAPACITY = 512, 64, 8, 2, 128


def route(x: Tensor, router: Tensor) -> Tensor:
    """Each expert's weight for each token: zero outside the token's top choices."""
    scores, chosen = (x @ router).softmax(1).topk(TOP)
    return x.new_zeros(TOKENS, EXPERTS).scatter(1, chosen, scores).T


def with_torchmask(x: Tensor, router: Tensor, experts: Tensor) -> Tensor:
    result = x
    for gate, expert in zip(route(x, router), experts, strict=True):
        sent = tm.PackedMask(gate)
        answers = (tm.compress(x, sent, size=CAPACITY) @ expert).relu()
        result = result + tm.decompress(answers, sent) * gate[:, None]
    return result


def with_torch(x: Tensor, router: Tensor, experts: Tensor) -> Tensor:
    result = x
    for gate, expert in zip(route(x, router), experts, strict=True):
        sent = gate.nonzero()[:CAPACITY, 0]  # Waits for the GPU.
        result = result.index_add(0, sent, (x[sent] @ expert).relu() * gate[sent, None])
    return result


def step(layer: Callable[..., Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
    output = layer(*inputs)
    return output.detach(), *torch.autograd.grad(output.square().mean(), inputs)


def captured(call: Callable[[], tuple[Tensor, ...]]) -> Callable[[], tuple[Tensor, ...]]:
    graph = torch.cuda.CUDAGraph()
    call()  # Loads the kernels, which cannot be done during capture.
    with torch.cuda.graph(graph):
        results = call()

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return results

    return replay


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [
        (torch.randn(shape, device=device) / 8).requires_grad_()
        for shape in [(TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, WIDTH)]
    ]
    ours: Callable[[], tuple[Tensor, ...]] = partial(step, with_torchmask, inputs)
    if device == "cuda":
        ours = captured(ours)

    for _ in range(3):
        inputs[0].detach().normal_()  # New tokens, and so a new routing.
        torch.testing.assert_close(ours(), step(with_torch, inputs), rtol=1e-4, atol=1e-5)
    print(f"3 batches through {EXPERTS} experts on {device}: agrees with torch")


if __name__ == "__main__":
    main()
