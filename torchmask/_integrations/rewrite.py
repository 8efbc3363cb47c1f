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


@dataclasses.dataclass
class Outcome:
    found: bool = False
    changed: list[Module] = dataclasses.field(default_factory=list)
    # The names of the modules that stay as they are, for each reason.
    declined: dict[str, list[str]] = dataclasses.field(default_factory=dict)


class Rewrite(ABC):
    plural: str  # What a warning calls the modules.

    def run(self, request: Request, own_name: str = "") -> Outcome:
        """`own_name` stands for the request's model itself, which has no name within it."""
        outcome = Outcome()
        for name, module in self.find(request):
            outcome.found = True
            if reason := self.obstacle(module, request):
                outcome.declined.setdefault(reason, []).append(name or own_name)
            else:
                outcome.changed += self.apply(name or own_name, module, request)
        return outcome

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
