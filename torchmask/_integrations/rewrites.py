"""The kinds of module that `patch` changes.

The libraries that they come from are optional. A model can hold their modules only if the program
has imported them, so our code for each is imported only then.
"""

import importlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.nn import Module
from torch.torch_version import TorchVersion

# The modules that changed, or the reason for which a module must stay as it is.
Outcome = list[Module] | str


class Request(NamedTuple):
    """One call of `patch`."""

    model: Module
    options: frozenset[str]  # The names of the keywords that are on.
    reported: set[str]  # The reasons for which its LoRA layers have had their one warning.


class Rewrite(NamedTuple):
    plural: str  # What a warning calls the modules.
    base: str  # The qualified name of their base class.
    ours: str  # Our module. Its `undo` returns an Outcome, as does the function that applies it.
    releases: tuple[str, str] = ("0", "")  # The library's oldest that works, and its next major.
    option: str = ""  # The keyword of `patch` that asks for it, if one must.
    function: str = "apply"

    def matches(self, module: Module) -> bool:
        home, _, name = self.base.rpartition(".")
        return isinstance(module, getattr(sys.modules.get(home), name, ()))

    def apply(self, request: Request) -> Iterator[tuple[str, Outcome]]:
        is_wanted = not self.option or self.option in request.options
        for name, module in request.model.named_modules() if is_wanted else ():
            if self.matches(module):
                reason = self._against_release()
                yield name, reason or getattr(self._code(), self.function)(module, name, request)

    def undo(self, module: Module) -> Outcome:
        may_be_patched = self.matches(module) and not self._against_release()
        return self._code().undo(module) if may_be_patched else []

    def _against_release(self) -> str | None:
        library, (oldest, unknown) = self.base.partition(".")[0], self.releases
        version = TorchVersion(sys.modules[library].__version__)
        if version >= oldest and not (unknown and version >= unknown):
            return None
        later = f"a later {oldest[0]}.x" if unknown else "later"
        return f"it needs {library} {oldest} or {later}, not {version}"

    def _code(self) -> Any:
        return importlib.import_module(f"torchmask._integrations.{self.ours}")


_MODEL = "transformers.modeling_utils.PreTrainedModel"
_KNOWN = ("5.17", "6")
_GRAPH_LAYER = "torch_geometric.nn.conv.message_passing.MessagePassing"
MODELS = Rewrite("transformers models", _MODEL, "transformers.models", _KNOWN, "skip_padding")
HEADS = MODELS._replace(option="skip_ignored_labels", function="skip_labels")
LORA = Rewrite("LoRA layers", "peft.tuners.lora.layer.LoraLayer", "peft.lora", ("0.16", ""))
GRAPHS = Rewrite("graph layers", _GRAPH_LAYER, "geometric.layers", ("2.5", ""))
DROPOUTS = Rewrite("dropout modules", "torch.nn.modules.dropout._DropoutNd", "dropouts")
ALL = (HEADS, MODELS, LORA, GRAPHS, DROPOUTS)
