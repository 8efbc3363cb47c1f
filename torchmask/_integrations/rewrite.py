"""What `patch` asks of each kind of change that it can make to a model."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch.nn import Module

from torchmask._integrations.classes import change_class, hides_forward, own_class

HIDDEN_FORWARD = "its forward was replaced by a wrapper that torchmask cannot see into"


@dataclasses.dataclass(frozen=True)
class Request:
    """One call of `patch`."""

    model: Module
    options: frozenset[str]  # The names of the keywords that are on.
    # The reasons for which the model's modules have run as stock. Each gets one warning.
    reported: set[str] = dataclasses.field(default_factory=set)


class Rewrite(ABC):
    plural: str  # What a warning calls the modules.

    @abstractmethod
    def find(self, request: Request) -> Iterator[tuple[str, Module]]:
        """The modules of this kind, by name, whether or not they can be served."""

    @abstractmethod
    def obstacle(self, module: Module, request: Request) -> str | None:
        """Why one of those must stay as it is."""

    @abstractmethod
    def apply(self, name: str, module: Module, request: Request) -> list[Module]:
        """Returns the modules that changed."""

    @abstractmethod
    def undo(self, module: Module) -> bool | str:
        """For any module: whether that changed it, or why it must stay patched."""


class ClassSwap(Rewrite):
    """Gives a module one of torchmask's classes, so that all else about it stays as it is."""

    @abstractmethod
    def classes(self) -> dict[type, type]:
        """The patched class for each stock one."""

    def is_patched(self, module: Module) -> bool:
        return own_class(module) in self.classes().values()

    def obstacle(self, module: Module, request: Request) -> str | None:
        return HIDDEN_FORWARD if hides_forward(module) and not self.is_patched(module) else None

    def apply(self, name: str, module: Module, request: Request) -> list[Module]:
        if self.is_patched(module):
            return []
        change_class(module, self.classes()[own_class(module)])
        return [module]

    def undo(self, module: Module) -> bool | str:
        stock = {ours: theirs for theirs, ours in self.classes().items()}.get(own_class(module))
        if stock is None:
            return False
        if hides_forward(module):
            return HIDDEN_FORWARD
        change_class(module, stock)
        return True
