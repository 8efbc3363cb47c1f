"""Replays a packed body as a CUDA graph, where the host would otherwise set its pace.

A graph is right only for the state in which it was captured. That state is the body's verdict,
which stands for all of its plain attributes and its code, with the place of each of its tensors,
torch's switches, and the call's other arguments.
"""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends import cuda

from torchmask._integrations import tally
from torchmask._integrations.classes import scratch_of
from torchmask._integrations.transfers import to_device
from torchmask._integrations.transformers import buckets, caches, packing, reasons, verified
from torchmask._integrations.transformers.packing import IDS, Arguments
from torchmask._integrations.transformers.reasons import Quiet
from torchmask._integrations.transformers.tokens import PackedTokens
from torchmask._runtime import cuda_graphs

_LANES, _GRAPHS_IN_A_LANE, _STATES = 4, 48, 16
# A capture costs what a few replays save. So captures and new states spend credit, which replays
# earn, and a model whose state never settles soon stops paying for graphs.
_CREDIT, _EARNED_BY_A_REPLAY, _EARNED_BY_A_CALL = 48, 1 / 4, 1 / 64
# The buckets' spacing is halved above this many tokens times their width, where filling is costly,
# and from this many rows, whose total varies so little that it takes few buckets.
_LARGE, _MANY_ROWS = 8e6, 32
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "ignore_index")
_LAYOUT = operator.attrgetter("requires_grad", "dtype", "shape")
_SWITCHES: tuple[Callable[[], Any], ...] = (
    *(torch.is_grad_enabled, torch.are_deterministic_algorithms_enabled, torch.get_default_dtype),
    *(cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled),
    lambda: torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    lambda: (cuda.matmul.fp32_precision, torch.backends.fp32_precision),  # type: ignore[attr-defined]
    lambda: cuda.matmul.allow_bf16_reduced_precision_reduction,
    lambda: cuda.matmul.allow_fp16_reduced_precision_reduction,
)
_lock = threading.RLock()


def places_of(tensors: list[Tensor]) -> int:
    """A hash of all that a graph assumes of them. Their values are read anew at each replay."""
    with torch._C.DisableTorchFunctionSubclass():
        layouts = (*map(_LAYOUT, tensors), *map(Tensor.stride, tensors))
    return hash((*cuda_graphs.addresses_of(tensors), *layouts))


class State:
    """What is known of one state of a model."""

    def __init__(self) -> None:
        self.reason: str | None = None  # Why it cannot be captured.
        self.bytes = self.tokens = 0  # Those of its last warm-up.


class Replays:
    """The graphs of one body."""

    def __init__(self) -> None:
        self.states: dict[Any, State] = {}  # The least recently used comes first, as in a lane.
        self.lanes: list[cuda_graphs.Lane] = []
        self.credit: float = _CREDIT

    def meet(self, key: Any) -> State | str:
        """The state, if it is a repeat. A graph that is used once costs more than it saves."""
        known = self.states.pop(key, None)
        self.states[key] = known or State()
        if len(self.states) > _STATES:
            del self.states[next(iter(self.states))]
        self.credit = min(self.credit + _EARNED_BY_A_CALL, _CREDIT)
        return known or self.spend() or Quiet("it is the first call in this state of the model")

    def spend(self) -> str | None:
        if self.credit < 1:
            return "its state or its sizes change too often for a capture to pay"
        self.credit -= 1
        return None

    def graph_for(
        self, call: Any, state: State, bucket: buckets.Bucket, how: tuple[Any, Any]
    ) -> tuple[cuda_graphs.Graph, cuda_graphs.Lane] | str:
        """A graph and its free lane, or a reason. `how` is the function and its inputs."""
        key, device = (state, bucket), packing.main_input(call.inputs).device
        self.lanes = [lane for lane in self.lanes if lane.graphs and lane.device == device]
        free = [lane for lane in self.lanes if lane.holder() is None]
        for lane in free:
            if graph := lane.graphs.pop(key, None):
                return lane.graphs.setdefault(key, graph), lane
        if not free and len(self.lanes) == _LANES:
            return Quiet(f"{_LANES} of its calls are already waiting for their backward passes")
        now = call.snapshot
        reason = state.reason or next(reasons.against_capture(now, device), None)
        if reason := reason or self.spend():
            return reason
        self.lanes += [] if free else [cuda_graphs.Lane(device)]
        lane = free[0] if free else self.lanes[-1]
        try:
            if bucket.tokens > 2 * state.tokens:
                state.bytes = cuda_graphs.warm_up(*how, now.owners, device)
                state.tokens = bucket.tokens
            size = state.bytes * bucket.tokens // state.tokens
            lane.graphs[key] = cuda_graphs.capture(*how, now.owners, now.tensors, lane, size)
        except Exception as error:  # If it is the model's own, the call will raise it again.
            while error.__context__ is not None:
                error = error.__context__  # type: ignore[assignment]
            state.reason = f"its capture failed: {str(error).partition(chr(10))[0]:.100}"
            lane.graphs.clear()  # That gives the pool's memory back to the call.
            return state.reason
        if len(lane.graphs) > _GRAPHS_IN_A_LANE:
            del lane.graphs[next(iter(lane.graphs))]
        return lane.graphs[key], lane


@torch.compiler.disable
def run(call: Any, forward: Any, arguments: Arguments) -> Any:
    body, plan, (rows, columns) = call.body, call.plan, call.plan.mask.shape
    bucket, device = _bucket_for(call), packing.main_input(call.inputs).device
    filled, cache = buckets.fill(plan, bucket), caches.to_fill(body, arguments)
    # The ids are on the host already, so one upload brings a replay all that it needs.
    positions = buckets.padded(plan.position_of_token, bucket.tokens)
    ids = {name: call.host[name] for name in IDS if getattr(call.inputs.get(name), "ndim", 0) == 2}
    if packing.needs_positions(body, call.inputs):
        ids["position_ids"] = np.arange(columns)
    on_device = {name: each for name, each in call.inputs.items() if name not in ids}
    packed = [np.broadcast_to(each, (rows, columns)).ravel()[positions] for each in ids.values()]
    inputs = [torch.from_numpy(np.concatenate([*filled.arrays(), *packed]))]
    others = {n: v for n, v in packing.without_inputs(arguments).items() if n not in _FOR_THE_LOSS}

    @functools.cache
    def tokens() -> PackedTokens:
        """For the batch's own shape. It is made after the replay is launched, if it can be."""
        own = plan._replace(position_of_token=positions)
        return PackedTokens(own, to_device(own.arrays(), device))

    def function(indices: Tensor, *tensors: Tensor) -> Any:
        layout, *parts = indices.split([sum(map(len, filled.arrays())), *map(len, packed)])
        given = dict(zip((*ids, *on_device), (*(p[None] for p in parts), *tensors), strict=True))
        inner = PackedTokens(filled, layout.int(), is_for_a_graph=True)
        return packing.run_packed(body, forward, others | given, inner, cache)

    inputs += packing.pack_inputs(tokens(), on_device).values() if on_device else []
    layouts = [(each.requires_grad, each.dtype, len(each)) for each in inputs[1:]]
    details = (*ids, *on_device, *layouts, cache is None, repr(others))
    with _lock:
        result = _replay(call, details, others, bucket, function, inputs)
    if isinstance(result, str):
        call.declines("blocks", iter([result]), "without a CUDA graph")
        result = function(inputs[0].to(device, non_blocking=True), *inputs[1:])
    return packing.pad(body, result, tokens(), cache, arguments)


def _bucket_for(call: Any) -> buckets.Bucket:
    is_flash = reasons.is_in_16_bits(call.body) and call.body.config._attn_implementation == "sdpa"
    is_flash = is_flash and not verified.is_among(call.body, verified.HYBRIDS | verified.IN_BUCKETS)
    is_large = call.plan.count * call.body.config.hidden_size > _LARGE
    steps = 8 if is_large or len(call.plan.mask) >= _MANY_ROWS else 4
    return buckets.bucket_of(call.plan, steps, pads_attention=not is_flash)


def _replay(
    call: Any, details: Any, others: Arguments, bucket: Any, function: Any, inputs: Any
) -> Any:
    """The function's result, or the reason for which it must be called."""
    if reason := next(reasons.against_replay(others), None):
        return reason
    replays = scratch_of(call.body).setdefault("replays", Replays())
    state = replays.meet((call.places, details, *(switch() for switch in _SWITCHES)))
    if isinstance(state, str):
        return state
    if isinstance(found := replays.graph_for(call, state, bucket, (function, inputs)), str):
        return found
    replays.credit += _EARNED_BY_A_REPLAY
    tally.count("replayed", f"of {type(call.body).__name__} as a CUDA graph")
    graph, lane = found
    return cuda_graphs.replay(graph, lane, inputs, call.snapshot.tensors)
