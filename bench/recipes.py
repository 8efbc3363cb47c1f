"""LoRA as most recipes run it: checkpointed, with no dropout, and often quantised."""

from collections.abc import Callable, Iterator
from functools import partial

from bench import tokens
from bench.case import Row
from bench.tokens import Rows, Setup, llama

describe = tokens.describe

_PACKED, _PADDED = Rows(4, 2048, 2048, 1, sigma=0), Rows(8, 500, 2048, 0.42, 200)
_qlora = partial(llama, quantised=True)
_SETUPS = {
    "LoRA, packed rows": Setup(llama, _PACKED, 0.9, "stock", checkpointed=True),
    "LoRA, padded rows": Setup(llama, _PADDED, 0.65, checkpointed=True),
    "QLoRA, packed rows": Setup(_qlora, _PACKED, 0.9, "stock", checkpointed=True),
    "QLoRA, padded rows": Setup(_qlora, _PADDED, 0.9, "stock", checkpointed=True),
    "LoRA with dropout, not checkpointed": Setup(partial(llama, 0.05), _PACKED, 0.9, "stock"),
}


def runs(device: str, compiles: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    for name, setup in _SETUPS.items() if device == "cuda" else ():
        yield name, partial(tokens.compare, setup, device, compiles)
