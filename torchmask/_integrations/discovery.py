"""Finds the models of a program under `run`, by following only the classes that `patch` serves.

When the program imports one of those classes, the methods that complete an instance are wrapped:
one that ends its construction, and `__setstate__`, which ends a copy or an unpickling.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from torchmask._integrations import tally
from torchmask._integrations.rewrites import GRAPHS, HEADS, LORA, MODELS, Request, Rewrite
from torchmask._integrations.transformers import readers

# The classes in each module, the method that ends their construction, and their rewrite.
_SERVED = {
    "peft.tuners.lora.layer": (["Linear"], "update_layer", [LORA]),
    "peft.tuners.lora.bnb": (["Linear4bit", "Linear8bitLt"], "update_layer", [LORA]),
    "torch_geometric.nn.conv.message_passing": (["MessagePassing"], "__init__", [GRAPHS]),
    "transformers.modeling_utils": (["PreTrainedModel"], "post_init", [MODELS, HEADS]),
}


def start(options: frozenset[str] | None) -> None:
    """Patches each module with these options. With None, it only notes which flags may help."""
    reported: set[str] = set()
    said: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def visit(rewrites: list[Rewrite], module: Any) -> None:
        plural = rewrites[0].plural
        if options is None:
            flag = "--skip-padding" if MODELS in rewrites else "--patch"
            tally.notes[f"{flag} may serve its {plural}"] = None
            return
        request = Request(module, options | {readers.FOUND_BY_RUN}, reported)
        # A model is met before the one that holds it, so what is said of it may be taken back.
        for inner in module.modules():
            tally.notes.pop(said.pop(inner, ""), None)
        for _, outcome in (each for rewrite in rewrites for each in rewrite.apply(request)):
            if isinstance(outcome, str):
                said[module] = f"left {plural} as they are: {outcome}"
                tally.notes[said[module]] = None

    def follow(library: ModuleType) -> None:
        names, last_step, rewrites = _SERVED.get(library.__name__, ([], "", []))
        for kind in filter(None, map(vars(library).get, names)):
            for method in (last_step, "__setstate__"):
                _call_after(kind, method, functools.partial(visit, rewrites))
        if library.__name__ == "sentence_transformers" and options:
            readers.follow_sentence_transformers(library)

    def find_spec(name: str, *args: Any) -> Any:
        later = sys.meta_path[sys.meta_path.index(finder) + 1 :] if name in followed else []
        spec = next(filter(None, (each.find_spec(name, *args) for each in later)), None)
        if spec is not None:
            _call_after(spec.loader, "exec_module", follow)
        return spec

    followed, finder = {*_SERVED, "sentence_transformers"}, SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, finder)
    for name in followed & sys.modules.keys():
        follow(sys.modules[name])


def _call_after(owner: Any, name: str, then: Callable[[Any], None]) -> None:
    """Has a method go on to call `then` with its first argument."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(subject, *args, **kwargs)
        then(subject)
        return result

    setattr(owner, name, followed)
