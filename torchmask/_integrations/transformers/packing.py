"""Runs a body on the tokens of a plan, as one long row, and pads its outputs again."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import masking_utils, modeling_utils

from torchmask._integrations.classes import own_class
from torchmask._integrations.transformers import attention, plan, token_wise, verified  # noqa: F401
from torchmask._integrations.transformers.tokens import PackedTokens
from torchmask._runtime.loading import find_operator

Arguments = dict[str, Any]

# The arguments that have a value for each position.
_IDS = ("input_ids", "position_ids", "token_type_ids")
_INPUTS = (*_IDS, "inputs_embeds")

# Packing must spare this many tokens times the square of their width, or the host's extra work
# outweighs it. A GPU does 16-bit products in about an eighth of the time of the others.
_LEAST_WORK = {"cpu": 2e7, "cuda": 4e8, "cuda in 16 bits": 3e9}
# And it must spare this share of the batch, as must sharing of what padding leaves.
_LEAST_SHARE = 1 / 16


def obstacle_in_class(model: Any) -> str | None:
    body = verified.body_of(model)
    if not verified.is_among(body, verified.BODIES):
        return f"{own_class(body).__name__} is not known to run on packed tokens"
    if model is not body and not verified.has_known_task(model):
        return (
            f"{own_class(model).__name__} may read padded positions. If it does not, patch only "
            f"its {own_class(body).__name__}"
        )
    return None


def is_large(body: Any, arguments: Arguments) -> bool:
    """Whether the batch could gain, going by its shape alone."""
    given = main_input(arguments)
    return (
        isinstance(given, Tensor)
        and given.dim() > 1
        and _pays(body, given, given.shape[:2].numel())
    )


def main_input(arguments: Arguments) -> Any:
    ids = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if ids is None else ids


def _pays(body: Any, given: Tensor, spared: int, whole: int = 0) -> bool:
    if find_operator("_ignores_thresholds")():
        return spared > 0
    kind = given.device.type
    if kind == "cuda" and (torch.is_autocast_enabled(kind) or body.dtype.itemsize == 2):
        kind = "cuda in 16 bits"
    work = spared * body.config.hidden_size**2
    return spared >= _LEAST_SHARE * whole and bool(work >= _LEAST_WORK.get(kind, np.inf))


def obstacle_in_call(body: Any, arguments: Arguments, training: bool) -> str | None:
    """What can be seen with no look at the data. An empty reason needs no warning."""
    config, given, mask = body.config, main_input(arguments), arguments.get("attention_mask")
    if mask is None and (
        "share_prefixes" not in body._torchmask_options or arguments.get("position_ids") is not None
    ):
        return ""  # Nothing is padded, and those positions may mark sequences in one row.
    if arguments.get("use_cache") or any(
        arguments.get(n) is not None for n in ("cache", "past_key_values")
    ):
        # Generation gets no warning. GRPO runs it in training mode, but with no gradients.
        return (
            "it is given a cache, or asked for one" if training and torch.is_grad_enabled() else ""
        )
    makes_cache = getattr(config, "use_cache", False) and getattr(config, "is_decoder", True)
    if (
        makes_cache
        and not training
        and arguments.get("use_cache") is None
        and _takes(body, "use_cache")
    ):
        return "it returns a cache outside training; pass use_cache=False"
    if arguments.get("output_attentions", config.output_attentions):
        return "it returns attention weights"
    implementation = config._attn_implementation
    if implementation not in masking_utils.ALL_MASK_ATTENTION_FUNCTIONS:
        return f"its attention is {implementation!r}, which makes no mask"
    attend = modeling_utils.ALL_ATTENTION_FUNCTIONS.get(implementation)  # None for "eager".
    if attend is not None and not token_wise.comes_from_transformers(attend):
        return f"its attention {implementation!r} is not one of transformers' own"
    if getattr(config, "chunk_size_feed_forward", 0):
        return "its feed-forward layers take chunks of a fixed length"
    rows, columns = given.shape[:2]
    for name, value in arguments.items():
        if value is None or name in ("labels", "shift_labels", "logits_to_keep"):
            continue
        if name in (*_INPUTS, "attention_mask"):
            shapes = [(rows, columns), (1, columns)] if name in _IDS[1:] else [(rows, columns)]
            dims = 3 if name == "inputs_embeds" else 2
            if type(value) is not Tensor or value.dim() != dims or value.shape[:2] not in shapes:
                return f"its {name} is not a plain tensor with an entry for each position"
        elif name == "is_causal" or any(torch.is_tensor(v) and v.dim() for v in tree_leaves(value)):
            return f"it is given {name}"
    return None


def obstacle_in_modules(model: Any) -> str | None:
    """A head counts too: one that mixes positions would carry padding into real ones."""
    pooler = getattr(verified.body_of(model), "pooler", None)
    if pooler is not None and own_class(pooler) is not type(pooler):
        return "its pooler is sharded on its own"  # A rank that packs calls it twice.
    return token_wise.obstacle(model.children())


def _takes(body: Any, name: str) -> bool:
    kind: type = type(body)
    return name in _parameters_of(kind)


@functools.cache
def _parameters_of(kind: Any) -> frozenset[str]:
    return frozenset(inspect.signature(kind.forward).parameters)


class Packed(NamedTuple):
    tokens: PackedTokens
    arguments: Arguments  # The body gets these in place of its own.
    sources: list[tuple[Tensor | None, int]]  # What they were made from.

    def stands_for(self, arguments: Arguments) -> bool:
        pairs = zip(self.sources, _sources(arguments), strict=True)
        return all(then[0] is now[0] and then[1] == now[1] for then, now in pairs)


def _sources(arguments: Arguments) -> list[tuple[Tensor | None, int]]:
    """The per-position arguments, each with the number of writes to it."""
    given = map(arguments.get, (*_INPUTS, "attention_mask"))
    return [(t, t._version if isinstance(t, Tensor) and not t.is_inference() else 0) for t in given]


class Batch:
    """The per-position arguments of one call."""

    def __init__(self, body: Any, arguments: Arguments) -> None:
        self._body, self._given = body, main_input(arguments)
        self._sources = _sources(arguments)
        shape, device = self._given.shape[:2], self._given.device
        mask = arguments.get("attention_mask")
        self._mask = (
            torch.ones(shape, dtype=torch.bool, device=device)
            if mask is None
            else mask.to(device, torch.bool)
        )
        self._inputs = {
            n: arguments[n] for n in _INPUTS if arguments.get(n) is not None and _takes(body, n)
        }
        if (
            "position_ids" not in self._inputs
            and (derived := self._derived_positions()) is not None
        ):
            self._inputs["position_ids"] = derived
        self._may_share = (
            "share_prefixes" in body._torchmask_options
            and "inputs_embeds" not in self._inputs
            and shape[0] > 1
        )

    def _derived_positions(self) -> Tensor | None:
        """Those of RoBERTa's family, which skip pads. The other bodies number the columns."""
        embeddings: Any = getattr(self._body, "embeddings", None)
        source = "inputs_embeds" if "inputs_embeds" in self._inputs else "input_ids"
        derive = getattr(embeddings, f"create_position_ids_from_{source}", None)
        return derive and derive(self._given, embeddings.padding_idx)

    def needed_on_host(self) -> dict[str, Tensor]:
        names = _IDS if self._may_share else ["position_ids"]
        return {n: self._inputs[n] for n in names if n in self._inputs} | {"mask": self._mask}

    def make_plan(self, host: dict[str, NDArray[Any]]) -> plan.Plan | None:
        """None if too little would be spared."""
        mask = host["mask"]
        positions = host.get("position_ids", np.arange(mask.shape[1]))
        chosen, count = None, int(np.count_nonzero(mask))
        if self._may_share:
            inputs = [positions, *(host[n] for n in ("input_ids", "token_type_ids") if n in host)]
            shared = plan.share_prefixes(mask, [np.broadcast_to(i, mask.shape) for i in inputs])
            spared = count - len(shared.position_of_token)
            lifted = find_operator("_ignores_thresholds")()
            if spared > (0 if lifted else _LEAST_SHARE * count) and _is_causal(self._body):
                chosen, count = shared, count - spared
        if not _pays(self._body, self._given, mask.size - count, mask.size):
            return None
        # Some rotary embeddings scale by the batch's greatest position, which may be a padded one.
        return plan.with_extra_token(chosen or plan.skip_padding(mask), int(positions.argmax()))

    def upload(self, chosen: plan.Plan, host: dict[str, NDArray[Any]]) -> Packed:
        tokens = PackedTokens(chosen, self._mask, host["mask"])
        packed = {
            name: tokens.pack(value.expand(len(self._mask), *value.shape[1:]))[None]
            for name, value in self._inputs.items()
        }
        if "position_ids" not in packed:
            packed["position_ids"] = (tokens.positions % tokens.shape[1]).long()[None]
        no_cache = {"use_cache": False} if _takes(self._body, "use_cache") else {}
        return Packed(tokens, {**packed, **no_cache, "attention_mask": tokens}, self._sources)


def _is_causal(body: Any) -> bool:
    modules = token_wise.with_descendants(_blocks(body))
    flags = [m.__dict__["is_causal"] for m in modules if "is_causal" in m.__dict__]
    return bool(flags) and all(flags) and getattr(body.config, "is_causal", True) is not False


def _blocks(body: Any) -> Any:
    """The search is breadth first, since the list of blocks lies near the root."""
    pending = [body]
    for module in pending:
        if isinstance(module, torch.nn.ModuleList):
            return module
        pending += module.children()
    return []


@torch.compiler.disable(recursive=False)  # The body's own code is still compiled.
def run(body: Any, forward: Callable[..., Any], arguments: Arguments, tokens: PackedTokens) -> Any:
    with _any_number_of_tokens(body, tokens):
        output = forward(**arguments | {"return_dict": True})
    _unpack_outputs(body, output, tokens)
    returns_dict = arguments.get("return_dict")
    return (
        output
        if (body.config.return_dict if returns_dict is None else returns_dict)
        else output.to_tuple()
    )


@torch.compiler.disable
def _unpack_outputs(body: Any, output: Any, tokens: PackedTokens) -> None:
    last = output.last_hidden_state
    output.last_hidden_state = _unpack_state(last, tokens)

    def unpacked(state: Tensor | None) -> Tensor | None:
        if state is None or state is last:
            return state if state is None else output.last_hidden_state
        return _unpack_state(state, tokens)

    if output.get("hidden_states") is not None:
        output.hidden_states = tuple(map(unpacked, output.hidden_states))
    if output.get("router_logits") is not None:  # The balancing loss applies the mask itself.
        output.router_logits = tuple(
            tokens.unpack(each).flatten(0, 1) if each.dim() == 2 else unpacked(each)
            for each in output.router_logits
        )
    if output.get("pooler_output") is not None:
        output.pooler_output = body.pooler(output.last_hidden_state)


def _unpack_state(state: Tensor, tokens: PackedTokens) -> Tensor:
    """Padding gets a copy of a real token. Zeros would give NaN to code that divides each position
    by its norm, and only then applies the mask."""
    state = state.squeeze(0)
    is_real = tokens.mask.to(state.device).view(*tokens.shape, *[1] * (state.dim() - 1))
    return torch.where(is_real, tokens.unpack(state), state[0].detach().nan_to_num())


@contextlib.contextmanager
def _any_number_of_tokens(body: Any, tokens: PackedTokens) -> Iterator[None]:
    """Spares compiled blocks a graph for each number of tokens, even under `dynamic=False`."""

    def marking(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and leaf.shape[:2] == (1, tokens.count):
                torch._dynamo.maybe_mark_dynamic(leaf, 1)
        for index in tokens.indices():
            torch._dynamo.maybe_mark_dynamic(index, 0)
        return compiled(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for block in _blocks(body):
            attributes = vars(block)
            name = "forward" if "_orig_mod" in block._modules else "_compiled_call_impl"
            compiled = attributes.get(name)
            if compiled is not None and getattr(compiled, "func", None) is None:
                attributes[name] = functools.partial(marking, compiled)
                stack.callback(attributes.__setitem__, name, compiled)
        yield
