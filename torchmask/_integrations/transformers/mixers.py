"""The modules of a hybrid model that mix tokens outside attention: convolutions and scans.

Such a module gets a subclass of its own. A packed call sends it a `Rows` as its `seq_idx`, an
argument that transformers passes down to these modules, and so into a checkpoint's second run.
"""

import functools
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchmask._integrations.classes import Extension, change_class, stock_class
from torchmask._integrations.transformers.rows import Rows

_NAMES = ("ShortConv", "GatedDeltaNet", "DeltaAttention", "Mixer", "MambaLayer")


def _new_mixer(stock: type) -> Any:
    return object.__new__(_patched_class(stock))


_new_mixer.__module__ = "torchmask.nn"


class Mixer(Extension):
    _torchmask_new = staticmethod(_new_mixer)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        forward = functools.partial(self._torchmask_stock.forward, self)
        if not isinstance(kwargs.get("seq_idx"), Rows):
            return forward(hidden_states, *args, **kwargs)
        rows = kwargs.pop("seq_idx")

        def mix(mask: Tensor, states: Tensor) -> Any:
            return forward(states, *args, **kwargs | {"attention_mask": mask})

        return rows(mix, hidden_states[0])[None]


@functools.cache
def _patched_class(stock: type) -> type:
    return Mixer._torchmask_extend(stock, {})


def is_mixer(module: Module) -> bool:
    return type(module).__name__.endswith(_NAMES)


def set_patched(body: Any, is_patched: bool) -> None:
    for module in filter(is_mixer, body.modules()):
        kind = stock_class(module)
        change_class(module, _patched_class(kind) if is_patched else kind)
