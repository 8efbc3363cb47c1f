"""The random cases of the benchmark's sweep, at sizes that are quick to check."""

import pytest

from bench import cliffs
from bench.random_inputs import Draw

OPS = [op for ops in cliffs.FAMILIES.values() for op in ops]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)
def test_agrees_with_torch(device, op):
    for seed in range(40):
        draw = Draw(seed, device, (6, 19))
        cliffs.verify(draw, op(draw))
