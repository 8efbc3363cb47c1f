"""The rewrites that spare transformers' models work: padding, repeated prefixes, ignored labels.

A *body* is a stack of blocks with no task, such as `LlamaModel`. A *head model* holds a body and
computes a loss, as `LlamaForCausalLM` does. Importing this package does not import transformers.

    models.py      the class of a patched model, whose forward takes over the calls below
    calls.py       which calls can be served, and what a served call does
    plan.py        which tokens run, worked out on the host
    tokens.py      that plan on the device, which transfers.py brings there
    packing.py     a body on those tokens, laid end to end
    attention.py   attention over such tokens, by flash attention or by padded_attention.py
    labels.py      an output head on the labelled positions
    token_wise.py  which modules and hooks cannot tell the difference
    holders.py     which modules around a model read its padding
    verified.py    the classes that the tests have shown to work
"""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.torch_version import TorchVersion

from torchmask._integrations.classes import hides_forward
from torchmask._integrations.rewrite import HIDDEN_FORWARD, Request, Rewrite
from torchmask._integrations.transformers.holders import model_class, obstacle_around

_OLDEST, _FIRST_UNKNOWN = "5.17", "6"


class _ModelRewrite(Rewrite):
    options: frozenset[str]  # Those that it serves.

    def find(self, request: Request) -> Iterator[tuple[str, Module]]:
        """The outermost models of its kind."""
        base = model_class()
        inside: set[Module] = set()
        for name, module in request.model.named_modules() if self.options & request.options else ():
            if isinstance(module, base) and module not in inside and self._is_of_kind(module):
                inside.update(module.modules())
                yield name, module

    def obstacle(self, module: Module, request: Request) -> str | None:
        version = sys.modules["transformers"].__version__
        if not TorchVersion(_OLDEST) <= TorchVersion(version) < _FIRST_UNKNOWN:
            return f"it needs transformers {_OLDEST} or a later 5.x, not {version}"
        return None

    def undo(self, module: Module) -> bool:
        # Until this is imported, by `patch` or by a pickle, no model is patched.
        models = sys.modules.get(f"{__name__}.models")
        return models is not None and bool(models.restore(module))

    def _is_of_kind(self, model: Any) -> bool:
        return True


class LanguageHeads(_ModelRewrite):
    plural = "language models"
    options = frozenset({"skip_ignored_labels"})

    def _is_of_kind(self, model: Any) -> bool:
        takes_labels = "labels" in inspect.signature(type(model).forward).parameters
        return takes_labels and model.get_output_embeddings() is not None

    def obstacle(self, module: Any, request: Request) -> str | None:
        if reason := super().obstacle(module, request):
            return reason
        from torchmask._integrations.transformers import labels, models

        already_skips = models.is_patched(module) and self.options <= module._torchmask_options
        if hides_forward(module) and not already_skips:
            return HIDDEN_FORWARD
        return labels.obstacle_in_class(module)

    def apply(self, name: str, module: Module, request: Request) -> list[Module]:
        from torchmask._integrations.transformers import models

        return [module] if models.add_options(module, self.options) else []


class PackedModels(_ModelRewrite):
    plural = "transformers models"
    options = frozenset({"skip_padding", "share_prefixes"})

    def obstacle(self, module: Any, request: Request) -> str | None:
        if reason := super().obstacle(module, request):
            return reason
        from torchmask._integrations.transformers import models, packing, verified

        for model in (module, verified.body_of(module)):
            if hides_forward(model) and not (
                models.is_patched(model) or models.replacement_of(model)
            ):
                return HIDDEN_FORWARD
        return packing.obstacle_in_class(module) or obstacle_around(module, [request.model])

    def apply(self, name: str, module: Any, request: Request) -> list[Module]:
        from torchmask._integrations.transformers import calls, models, verified

        # A head model is patched too, since it alone knows which positions its loss reads.
        options, body = self.options & request.options, verified.body_of(module)
        wanted = {module: options, body: options}
        if body is not module and verified.predicts_next_token(module):
            wanted[body] |= {calls.UNDER_LANGUAGE_HEAD}
        return [model for model, its in wanted.items() if models.add_options(model, its)]
