"""The rewrite of torch-geometric's layers. Only the other modules here import that library.

layers.py       the class of a patched layer, and which of its calls are fused
deferred.py     the tensor that stands for `x_j` until something needs its values
expressions.py  what such a tensor may stand for, and the kernel that consumes each kind
sorts.py        the sorts of an edge_index, which layers share
"""

import sys
from collections.abc import Iterator

from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from torchmask._integrations.rewrite import Request, Rewrite


class GraphLayers(Rewrite):
    plural = "graph layers"

    def find(self, request: Request) -> Iterator[tuple[str, Module]]:
        library = sys.modules.get("torch_geometric.nn.conv.message_passing")
        base = getattr(library, "MessagePassing", ())
        return ((name, m) for name, m in request.model.named_modules() if isinstance(m, base))

    def obstacle(self, module: Module, request: Request) -> str | None:
        if not hasattr(module, "_index_select"):
            return "it needs torch-geometric 2.5 or later"
        return "a parametrisation has changed its class" if is_parametrized(module) else None

    def apply(self, name: str, module: Module, request: Request) -> list[Module]:
        from torchmask._integrations.geometric import layers

        return [module] if layers.fuse(module) else []

    def undo(self, module: Module) -> bool:
        # Until this is imported, by `patch` or by a pickle, no layer is patched.
        layers = sys.modules.get(f"{__name__}.layers")
        return layers is not None and bool(layers.restore(module))
