"""All the plain state of a tree of modules, in a form that compares fast.

A list of the attributes that matter would miss the next one, so this takes every attribute of every
module and config, and the contents of their containers. It runs at each call, on thousands of
modules, so it goes level by level, and leaves each loop to C.
"""

import functools
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from torchmask._integrations.classes import Scratch

_VALUE, _TENSOR, _OWNER, _DICT, _HOOKS, _SEQUENCE, _PARTIAL, _OBJECT, _IGNORED = range(9)
_ROLES: dict[type, int] = {
    **dict.fromkeys([type(None), bool, int, float, str, torch.dtype, torch.device], _VALUE),
    dict: _DICT,
    OrderedDict: _HOOKS,
    **dict.fromkeys([list, tuple, set, frozenset], _SEQUENCE),
    functools.partial: _PARTIAL,
    **dict.fromkeys([Scratch, RemovableHandle], _IGNORED),
}
# For `bytes.translate`: each turns a string of roles into a mask for one of them.
_MASKS = [bytes(code == role for code in range(256)) for role in range(_IGNORED)]


@functools.cache
def _role_of(kind: type) -> int:
    if issubclass(kind, nn.Module | PreTrainedConfig) or kind.__name__ == "QuantState":
        return _OWNER
    return _TENSOR if issubclass(kind, Tensor) else _ROLES.get(kind, _OBJECT)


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
    snapshot.state.extend(map(id, snapshot.objects))
    return snapshot


def _add_level(snapshot: Snapshot, level: list[Any], seen: dict[int, int]) -> list[Any]:
    """Returns the next level. `seen` numbers the modules and configs, which may be shared."""
    kinds = list(map(type, level))
    roles = bytes(map(_role_of, kinds))

    def having(role: int) -> Iterator[Any]:
        return compress(level, roles.translate(_MASKS[role])) if role in roles else iter(())

    dicts, sequences, state = list(having(_DICT)), list(having(_SEQUENCE)), snapshot.state
    for owner in having(_OWNER):
        if id(owner) not in seen:
            seen[id(owner)] = len(seen)
            dicts.append(vars(owner))
            snapshot.owners.append(owner)
        state.append(seen[id(owner)])
    sequences += [(each.func, each.args, each.keywords) for each in having(_PARTIAL)]
    tables = list(having(_HOOKS))
    dicts += map(_without_repeats, filter(None, tables))
    state += map(bool, tables)
    state += chain(kinds, having(_VALUE), map(len, dicts), map(len, sequences))
    dicts = list(filter(None, dicts))
    state += chain.from_iterable(map(dict.keys, dicts))
    snapshot.tensors.extend(having(_TENSOR))
    snapshot.objects.extend(having(_OBJECT))
    return [*chain.from_iterable(map(dict.values, dicts)), *chain.from_iterable(sequences)]


def _without_repeats(table: dict[Any, Any]) -> dict[Any, Any]:
    """transformers adds a new copy of one hook whenever a trainer turns checkpointing back on."""
    copied = [
        h for h in table.values() if getattr(h, "__name__", "") == "make_inputs_require_grads"
    ]
    return {key: hook for key, hook in table.items() if not any(hook is h for h in copied[1:])}
