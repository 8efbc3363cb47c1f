"""Runs a body on the tokens of a plan, as one long row, and pads its outputs again."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torchmask._integrations.transfers import to_device
from torchmask._integrations.transformers import attention, caches, readers, verified
from torchmask._integrations.transformers.plan import Plan
from torchmask._integrations.transformers.rows import Rows
from torchmask._integrations.transformers.tokens import PackedTokens

Arguments = dict[str, Any]

# The arguments that have a value for each position.
IDS = ("input_ids", "position_ids", "token_type_ids")
DIMS = {"inputs_embeds": 3, "per_layer_inputs": 4, "visual_pos_masks": 2}
INPUTS = (*IDS, *DIMS)


def main_input(arguments: Arguments) -> Any:
    ids = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if ids is None else ids


def needs_positions(body: Any, inputs: Arguments) -> bool:
    """A body that runs in buckets gets rows, so it still numbers their positions itself."""
    return "position_ids" not in inputs and not verified.is_among(body, verified.IN_BUCKETS)


def inputs_of(body: Any, arguments: Arguments) -> Arguments:
    names = [name for name in INPUTS if verified.takes(body, name)]
    inputs = {name: arguments[name] for name in names if arguments.get(name) is not None}
    # The positions of RoBERTa's family skip pads. The other bodies number the columns.
    embeddings = body._modules.get("embeddings")
    source = "inputs_embeds" if "inputs_embeds" in inputs else "input_ids"
    derive = getattr(type(embeddings), f"create_position_ids_from_{source}", None)
    if derive and needs_positions(body, inputs):
        inputs["position_ids"] = derive(inputs[source], embeddings.padding_idx)
    return inputs


@torch.compiler.disable(recursive=False)  # The body's own code is still compiled.
def run(body: Any, forward: Any, arguments: Arguments, inputs: Arguments, plan: Plan) -> Any:
    tokens, packed, cache = _pack(body, arguments, inputs, plan)
    return pad(body, run_packed(body, forward, packed, tokens, cache), tokens, cache, arguments)


@torch.compiler.disable
def _pack(body: Any, arguments: Arguments, inputs: Arguments, plan: Plan) -> Any:
    tokens = PackedTokens(plan, to_device(plan.arrays(), main_input(inputs).device))
    packed = without_inputs(arguments) | pack_inputs(tokens, inputs)
    if needs_positions(body, inputs):
        packed["position_ids"] = (tokens.positions % tokens.shape[1]).long()[None]
    if isinstance(masks := arguments.get("attention_mask"), dict):  # Gemma's images see both ways.
        made = {kind: lambda mask=mask: mask for kind, mask in masks.items()}
        packed["attention_mask"] = {
            k: attention.PackedAttention(tokens, v, {}) for k, v in made.items()
        }
    if "visual_pos_masks" in inputs:  # Qwen3-VL adds one row of these to each token of an image.
        ranks = inputs["visual_pos_masks"].flatten().cumsum(0)[tokens.positions] - 1
        order, features = ranks[packed["visual_pos_masks"][0]], "deepstack_visual_embeds"
        packed[features] = [each[order.to(each.device)] for each in arguments[features]]
    return tokens, packed, caches.to_fill(body, arguments)


def pack_inputs(tokens: PackedTokens, inputs: Arguments) -> Arguments:
    def pack(tensor: Tensor) -> Tensor:
        return tokens.pack(tensor.expand(tokens.shape[0], *tensor.shape[1:]))[None]

    # The positions of a multimodal model have their axes first: time, height and width.
    has_axes = {name for name, each in inputs.items() if name == "position_ids" and each.dim() == 3}
    return {
        n: torch.stack(list(map(pack, t))) if n in has_axes else pack(t) for n, t in inputs.items()
    }


def without_inputs(arguments: Arguments) -> Arguments:
    return {
        n: v for n, v in arguments.items() if n not in (*INPUTS, *caches.NAMES, "attention_mask")
    }


@torch.compiler.disable(recursive=False)
def run_packed(body: Any, forward: Any, packed: Arguments, tokens: PackedTokens, cache: Any) -> Any:
    """Returns the class of the output, its fields, and each layer's keys and values."""
    if verified.is_among(body, verified.IN_BUCKETS):
        return _run_in_buckets(body, forward, packed, tokens)
    arguments, states = _complete(body, packed, tokens, cache)
    with _any_number_of_tokens(body, tokens):
        output = forward(body, **arguments)
    fields = {n: None if n in (*caches.NAMES, "pooler_output") else v for n, v in output.items()}
    return type(output), fields, states


@torch.compiler.disable
def _complete(body: Any, packed: Arguments, tokens: PackedTokens, cache: Any) -> Any:
    packed, states = {"attention_mask": tokens} | packed | {"return_dict": True}, {}  # type: ignore[var-annotated]
    if verified.takes(body, "logits_to_keep"):
        packed["logits_to_keep"] = None  # Gemma 4 would run its last blocks on those columns alone.
    if verified.is_among(body, verified.HYBRIDS):
        is_whole = cache is not None or tokens.is_for_a_graph
        packed["seq_idx"] = Rows.for_modules(tokens, body, is_whole)
    if cache is not None:
        packed[caches.NAMES[not verified.takes(body, "cache")]] = caches.Recorder(cache, states)
    elif verified.takes(body, "use_cache"):
        packed["use_cache"] = False
    return packed, states


@torch.compiler.disable
def _run_in_buckets(body: Any, forward: Any, packed: Arguments, tokens: PackedTokens) -> Any:
    names, outputs = [name for name in INPUTS if name in packed], []
    packed = packed | {"return_dict": True}
    packed |= {"use_cache": False} if verified.takes(body, "use_cache") else {}

    def mix(mask: Tensor, *rows: Tensor) -> Any:
        inputs = dict(zip(names, rows, strict=True), attention_mask=mask.long())
        outputs.append(forward(body, **packed | inputs))
        return outputs[-1].last_hidden_state

    rows = Rows.for_modules(tokens, body, tokens.is_for_a_graph)
    state = rows(mix, *(packed[name][0] for name in names))[None]
    return type(outputs[0]), dict.fromkeys(outputs[0]) | {"last_hidden_state": state}, {}


@torch.compiler.disable
def pad(body: Any, result: Any, tokens: PackedTokens, cache: Any, arguments: Arguments) -> Any:
    """From what `run_packed` returns to what stock would."""

    def padded(state: Tensor) -> Tensor:
        """Padding gets ones. Zeros would give NaN to code that divides each position by its norm,
        and only then applies the mask. A router's logits have rows and columns in one dim."""
        rows = tokens.unpack(state if state.dim() == 2 else state[0])
        is_real = tokens.mask.to(rows.device).view(*tokens.shape, *[1] * (rows.dim() - 2))
        rows = readers.check_gradient_of(torch.where(is_real, rows, 1), tokens.plan.mask)
        return rows.flatten(0, 1) if state.dim() == 2 else rows

    kind, fields, states = result
    output, once = kind(), functools.cache(padded)  # The last hidden state comes twice.
    caches.fill(cache, states, tokens)
    for name, value in fields.items():
        if name == "pooler_output":
            output[name] = body.pooler(output.last_hidden_state)
        elif name not in caches.NAMES:
            output[name] = tree_map_only(Tensor, once, value)
        elif not caches.is_empty(cache) or caches.given_in(arguments) is not None:
            output[name] = cache
    as_dict = arguments.get("return_dict")
    as_dict = body.config.return_dict if as_dict is None else as_dict
    return output if as_dict else output.to_tuple()


def _blocks(body: Any) -> Any:
    """The search is breadth first, since the list of blocks lies near the root."""
    pending = [body]
    for module in pending:
        if isinstance(module, torch.nn.ModuleList):
            return module
        pending += module.children()
    return []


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
