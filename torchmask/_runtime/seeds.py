"""Draws a seed in Python, where an operator cannot be left to draw its own."""

import torch
from torch import Generator, Tensor


def draw_seed(device: torch.device | str, generator: Generator | None) -> Tensor:
    """The number that the operator would draw."""
    return torch.randint(-(2**63), 2**63 - 1, (), generator=generator, device=device)
