"""All the plain state of a tree of modules, in a form that compares fast.

A list of the attributes that matter would miss the next one, so this takes every attribute of every
module and config, and the contents of their containers. It runs at each call, on tens of thousands
of values, so it goes through the tree level by level, and leaves each loop to C.
"""

import functools
import operator
from collections import OrderedDict
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from torchmask._integrations.classes import Scratch

_ROLES: dict[type, str] = {
    **dict.fromkeys([type(None), bool, int, float, str, torch.dtype, torch.device], "value"),
    **dict.fromkeys([list, tuple, set, frozenset], "sequence"),
    **dict.fromkeys([Scratch, RemovableHandle], "ignored"),
    dict: "dict",
    OrderedDict: "hooks",
    functools.partial: "partial",
}


class Snapshot(NamedTuple):
    """Tensors and modules count by their types alone, so a stored `state` keeps none alive."""

    state: list[Any]
    objects: list[Any]  # These count by their ids, which stay unique while this holds them.
    tensors: list[Tensor]
    owners: list[Any]  # The modules and the configs, with the root first.


def take(root: nn.Module, extras: Any = (), without: Any = None) -> Snapshot:
    """`extras` count as state too. All that lies inside `without` does not."""
    snapshot, seen = Snapshot([], [], [], []), {id(without): 0}
    level: list[Any] = [root, extras]
    while level:
        level = _add_level(snapshot, level, seen)
    snapshot.state.append(list(map(id, snapshot.objects)))
    return snapshot


def _add_level(snapshot: Snapshot, level: list[Any], seen: dict[int, int]) -> list[Any]:
    """Returns the next level. `seen` numbers the modules and configs, which may be shared."""
    kinds, getters = _sort_by_role(tuple(map(type, level)))

    def having(role: str) -> Any:
        return getters[role](level)[:-1] if role in getters else ()

    owners = {id(each): each for each in having("owner") if id(each) not in seen}
    seen.update(zip(owners, range(len(seen), len(seen) + len(owners)), strict=True))
    snapshot.owners.extend(owners.values())
    snapshot.tensors.extend(having("tensor"))
    snapshot.objects.extend(having("object"))
    hooks, dicts, sequences = having("hooks"), having("dict"), having("sequence")
    sizes = bytes(map(bool, chain(hooks, dicts))), list(map(len, sequences))
    hooks = map(_without_repeats, filter(None, hooks))
    dicts = [*map(vars, owners.values()), *filter(None, dicts), *hooks]
    numbers = list(map(seen.get, map(id, having("owner"))))
    keys = list(map(len, dicts)), list(chain.from_iterable(dicts))
    snapshot.state.append((kinds, having("value"), numbers, sizes, keys))
    partials = [(each.func, each.args, each.keywords) for each in having("partial")]
    return [*chain.from_iterable(chain(map(dict.values, dicts), sequences)), *partials]


@functools.lru_cache(maxsize=256)
def _sort_by_role(kinds: tuple[type, ...]) -> tuple[tuple[type, ...], dict[str, Any]]:
    """For each role, a getter of the values that have it, and of one more, to get a tuple."""
    places: dict[str, list[int]] = {}
    roles = {kind: _role_of(kind) for kind in set(kinds)}
    for place, kind in enumerate(kinds):
        places.setdefault(roles[kind], []).append(place)
    return kinds, {role: operator.itemgetter(*each, 0) for role, each in places.items()}


def _role_of(kind: type) -> str:
    if issubclass(kind, nn.Module | PreTrainedConfig) or kind.__name__ == "QuantState":
        return "owner"
    return "tensor" if issubclass(kind, Tensor) else _ROLES.get(kind, "object")


def _without_repeats(hooks: dict[Any, Any]) -> dict[Any, Any]:
    """transformers adds a new copy of one hook whenever a trainer turns checkpointing back on."""
    names = {key: getattr(hook, "__name__", None) for key, hook in hooks.items()}
    copies = [key for key, name in names.items() if name == "make_inputs_require_grads"][1:]
    return {key: hook for key, hook in hooks.items() if key not in copies}
