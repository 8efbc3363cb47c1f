"""The one way that a call of a patched model goes: judge the model, judge the call, plan, run.

The body decides, on the inputs that it is really given. A head model that is running leaves it a
`Call`, since the head's labels and pooling say whether padding is read. The compiler skips the
frames here, and still compiles the model's own code that they run.
"""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from torchmask._integrations import tally
from torchmask._integrations.checkpoints import as_in_first_run
from torchmask._integrations.classes import scratch_of, stock_class
from torchmask._integrations.transfers import to_host
from torchmask._integrations.transformers import (
    caches,
    labels,
    packing,
    plan,
    readers,
    reasons,
    replays,
    rows,
    verified,
)
from torchmask._integrations.transformers.known_code import is_ligers
from torchmask._integrations.transformers.packing import IDS, Arguments, main_input
from torchmask._integrations.transformers.plan import Plan
from torchmask._integrations.transformers.reasons import Host, Reasons
from torchmask._integrations.transformers.verdicts import Verdict, judge, snapshot_of
from torchmask._runtime.loading import find_operator

_running: contextvars.ContextVar["Call | None"] = contextvars.ContextVar("call", default=None)


@torch.compiler.disable(recursive=False)
def run(model: Any, forward: Any, arguments: Arguments) -> Any:
    """`forward` is the stock class's, or Liger's."""
    call = _call_of(model, arguments)
    if model is call.body:
        if not call.packs(arguments):
            return forward(model, **arguments)
        if call.uses_graphs:
            output = replays.run(call, forward, call.body_arguments)
        else:
            output = packing.run(model, forward, call.body_arguments, call.inputs, call.plan)
        call.is_unchecked = torch.is_grad_enabled() and not output[0].requires_grad
        return output
    if not call.skips_labels(forward):
        return call.run_head(functools.partial(forward, model, **arguments))
    view, selected = labels.select(model, forward, arguments, call.host)
    return labels.without_logits(call.run_head(functools.partial(forward, view, **selected)))


@torch.compiler.disable(recursive=False)
def run_replacement(model: Any, arguments: Arguments, forward: Callable[[], Any]) -> Any:
    return _call_of(model, arguments, is_replaced=True).run_head(forward)


@torch.compiler.disable
def _call_of(model: Any, arguments: Arguments, is_replaced: bool = False) -> "Call":
    running = _running.get()
    return running if running and running.body is model else Call(model, arguments, is_replaced)


class Call:
    """A call of the outermost model, which is a head model or a body."""

    body_arguments: Arguments
    inputs: Arguments  # Those of them that are packed.
    plan: Plan
    host: Host
    _skipped: int  # The positions that do not run.
    uses_graphs = False
    snapshot: Any = None  # That of the body, with `places` for its key among the graphs.
    places: Any = None
    is_unchecked = False  # Then the body was packed, but is frozen, so no gradient will reach it.
    _skips_labels = False

    def __init__(self, model: Any, arguments: Arguments, is_replaced: bool) -> None:
        self.model, self.body, self.arguments = model, verified.body_of(model), arguments
        self._is_replaced = is_replaced  # Then a trainer's `forward` is running, not the class's.
        self._has_labels = model is not self.body and arguments.get("labels") is not None
        # What a multimodal model's trunk was given. The class's own `forward` passes its inputs on.
        self._trunk_arguments: Any = None if is_replaced else arguments
        self._verdicts: dict[Any, Verdict] = {}
        self._on_host: dict[torch.Tensor, Any] = {}

    @torch.compiler.disable(recursive=False)
    def run_head(self, forward: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            stack.callback(_running.reset, _running.set(self))
            if self._is_replaced and (trunk := verified.trunk_of(self.model)) is not self.body:
                stack.enter_context(
                    trunk.register_forward_pre_hook(self._record_trunk_arguments, with_kwargs=True)
                )
            output = forward()
        if self.is_unchecked and not self._skips_labels:
            for logits in tree_leaves(output):  # They may be those of the last few columns.
                if getattr(logits, "ndim", 0) == 3 and len(logits) == len(self.plan.mask):
                    readers.check_gradient_of(logits, self.plan.mask[:, -logits.shape[1] :])
        return output

    def _record_trunk_arguments(self, trunk: Any, args: Any, kwargs: Arguments) -> None:
        """A replaced `forward` may change the ids or the mask before the trunk gets them."""
        if _running.get() is self:
            self._trunk_arguments = verified.by_name(stock_class(trunk), args, kwargs)

    @torch.compiler.disable
    def skips_labels(self, forward: Any) -> bool:
        model, arguments = self.model, self.arguments
        training = as_in_first_run(model, "training", lambda: model.training)
        is_asked = "skip_ignored_labels" in model._torchmask_options and self._has_labels
        if not (is_asked and training):
            return False
        if self.declines("output head", self._against_skipping(forward)):
            return False
        may_pack = next(reasons.against_call(self.body, arguments), None) is None
        self._fetch(arguments if may_pack else {}, with_labels=True)
        tally.count("ran", "of an output head on the labelled positions alone")
        self._skips_labels = True
        return True

    @torch.compiler.disable
    def packs(self, arguments: Arguments) -> bool:
        """These are the body's arguments."""
        if type(given := main_input(arguments)) is torch.Tensor:
            tally.positions["given"] += int(given.shape[:2].numel())
        is_packed = not self.declines("blocks", self._plan_unless(arguments))
        self._trunk_arguments = None  # It held for this call of the body alone.
        if is_packed:
            tally.positions["skipped"] += self._skipped
        scratch_of(self.body)["was packed"] = is_packed
        return is_packed

    def _against_skipping(self, forward: Any) -> Reasons:
        verdict = self._verdict_on(self.model)
        yield from filter(None, (verdict.reason_in_loss, verdict.reason))
        if getattr(self.model.config, "sparse_prediction", False):
            yield "it selects the labelled positions itself"
        yield from (
            reasons.against_fused_loss(self.model, self.arguments) if is_ligers(forward) else ()
        )
        yield from reasons.against_context(self.arguments["labels"])
        yield from reasons.against_labels(self.arguments, main_input(self.arguments))

    def _plan_unless(self, arguments: Arguments) -> Reasons:
        """Makes the plan, unless it first yields a reason to run as stock."""
        model, body, given = self.model, self.body, main_input(arguments)
        self.body_arguments, has_masks = (
            arguments,
            isinstance(arguments.get("attention_mask"), dict),
        )
        is_multimodal = verified.is_among(model, verified.MULTIMODAL)
        if has_masks and not (is_multimodal and self._trunk_arguments):
            yield "it is given a mask for each kind of layer, and not through its language head"
        if has_masks:  # The trunk has made them from the mask that it was given.
            arguments = arguments | {"attention_mask": self._trunk_arguments.get("attention_mask")}
        yield from reasons.against_call(body, arguments)
        with_labels = self._has_labels and verified.labels_each_token(model)
        yield from reasons.against_labels(self.arguments, given) if with_labels else ()
        self.inputs = packing.inputs_of(body, arguments)
        host = self._fetch(arguments | self.inputs | self._ids_of_the_trunk(given), with_labels)
        yield from reasons.against_mask(body, host)
        mask = host.get("attention_mask", np.ones(given.shape[:2], bool)) != 0
        positions = host.get("position_ids", np.arange(mask.shape[1]))
        if has_masks and not self._has_media():  # Then they are those that the body would make.
            self.body_arguments, has_masks = arguments, False
        shared = None if has_masks else self._shared(mask, host | {"position_ids": positions})
        chosen = shared or plan.skip_padding(mask)
        self.uses_graphs = reasons.suits_a_graph(body, given, chosen.count) and not self.declines(
            "blocks", reasons.against_fixed_sizes(body, self.body_arguments), "without a CUDA graph"
        )
        spared = mask.size - chosen.count
        self._skipped = max(spared - 1, 0)  # One more token runs, which is added below.
        if verified.is_among(body, verified.IN_BUCKETS):  # It runs the padding inside a bucket.
            buckets = (
                [] if self.uses_graphs else rows.buckets_for_modules(body, mask, given.is_cuda)
            )
            cells = sum(mask[bucket].size for bucket in buckets) or mask.size
            self._skipped = spared = mask.size - cells
        if not self.uses_graphs:
            yield from reasons.against_gain(body, given, spared, mask.size)
        yield from reasons.against_own_reading(model, self.arguments, host, mask, self._is_replaced)
        if model is not body:  # A head that mixes positions would carry padding into real ones.
            head = self._verdict_on(model)
            yield from filter(None, [head.reason_in_loss] * self._has_labels + [head.reason])
            yield from as_in_first_run(model, "hooks", lambda: list(self._against_hooks()))
        yield from filter(None, [self._verdict_on(body).reason])
        has_dropout = self._verdict_on(body).has_dropout
        yield from reasons.against_readers(model, body, arguments, has_dropout, self._has_labels)
        # Some rotary embeddings scale by the batch's greatest position, which may be a padded one.
        self.plan = plan.with_extra_token(
            chosen, int(positions.max(0).argmax() if positions.ndim == 3 else positions.argmax())
        )

    def _against_hooks(self) -> Reasons:
        for part in dict.fromkeys([verified.trunk_of(self.model), self.body]):
            yield from reasons.against_hooks(part)

    def _ids_of_the_trunk(self, embeddings: Any) -> Arguments:
        """A multimodal model's body gets only embeddings, which the trunk has made from ids."""
        if not (verified.is_among(self.model, verified.MULTIMODAL) and self._trunk_arguments):
            return {}
        ids = self._trunk_arguments.get("input_ids")
        is_source = type(ids) is torch.Tensor and self._trunk_arguments.get("inputs_embeds") is None
        return {"input_ids": ids} if is_source and ids.shape == embeddings.shape[:2] else {}

    def _has_media(self) -> bool:
        """Whether the trunk may have been given anything but text. Token types of 0 are text."""
        if self._trunk_arguments is None:
            return True
        known = (*IDS[:2], "attention_mask", *labels.NAMES, "num_items_in_batch", *caches.NAMES)
        given = {n: v for n, v in self._trunk_arguments.items() if n not in known and v is not None}
        types = [given.pop(name) for name in list(given) if name.endswith("token_type_ids")]
        has_more = any(not isinstance(value, int | str | bool) for value in given.values())
        return has_more or any(each.any() for each in types)

    def _shared(self, mask: Any, host: Host) -> Plan | None:
        is_asked = "share_prefixes" in self.body._torchmask_options and "input_ids" in host
        if not is_asked or verified.is_among(self.body, verified.IN_BUCKETS):
            return None
        axes = (host[n] if host[n].ndim == 3 else [host[n]] for n in IDS if n in host)
        features = [np.broadcast_to(each, mask.shape) for axis in axes for each in axis]
        if verified.is_among(self.body, verified.HYBRIDS):  # A scan runs over the padding too.
            features.append(np.broadcast_to(np.arange(mask.shape[1]), mask.shape))
        if verified.is_among(self.model, verified.MULTIMODAL) and self._has_media():
            # The ids of different images are equal, so a row shares nothing from its first one on.
            is_media = np.isin(host["input_ids"], verified.placeholders_of(self.model.config))
            features.append((is_media | ~is_media.any()) * np.arange(len(mask))[:, None])
        share = 1 if find_operator("_ignores_thresholds")() else 1 - reasons.LEAST_SHARE
        shared, most = plan.share_prefixes(mask, features), share * np.count_nonzero(mask)
        if shared.count >= most or not self._verdict_on(self.body).is_causal:
            return None
        # R-Drop and SimCSE learn from the difference that dropout makes between equal rows.
        if self._verdict_on(self.body).has_dropout:
            shared = plan.share_prefixes(mask, features, separates_equal_rows=True)
        return shared if shared.count < most else None

    def _verdict_on(self, part: Any) -> Verdict:
        if part not in self._verdicts:
            self._verdicts[part] = as_in_first_run(part, "verdict", lambda: self._judge(part))
        return self._verdicts[part]

    def _judge(self, part: Any) -> Verdict:
        verdict = judge(part, now := snapshot_of(part))
        if part is self.body and "cuda_graphs" in verified.options_of(part):
            self.snapshot, self.places = now, (verdict, replays.places_of(now.tensors))
        return verdict

    def _fetch(self, inputs: Arguments, with_labels: bool) -> Host:
        """Brings to the host all that is needed there. One sync serves the head and its body."""
        needs_ids = verified.options_of(self.body) & {"share_prefixes", "cuda_graphs"}
        needs_ids = needs_ids or verified.pooled_token(self.model) == "last"
        wanted = {n: inputs.get(n) for n in ("attention_mask", *(IDS if needs_ids else IDS[1:2]))}
        wanted |= {name: self.arguments.get(name) for name in labels.NAMES if with_labels}
        # Judging a model takes a few milliseconds, which before the sync leave no GPU idle.
        if inputs and scratch_of(self.body).get("was packed"):
            self._verdict_on(self.body), self._verdict_on(self.model)
        if new := [t for t in wanted.values() if t is not None and t not in self._on_host]:
            self._on_host.update(zip(new, to_host(new), strict=True))
        self.host = {name: self._on_host[t] for name, t in wanted.items() if t is not None}
        return self.host

    def declines(self, part: str, found: Reasons, how: str = "") -> bool:
        """Whether there is a reason to run as stock. It counts the call, and warns of a new one."""
        if reason := next(found, None):
            subject = f"the {part} of {stock_class(self.model).__name__}"
            tally.count("ran", f"of {subject} {how or 'as stock'}: {reason}")
            warned = scratch_of(self.model).setdefault("warned", set())
            if not isinstance(reason, reasons.Quiet) and (part, reason) not in warned:
                warned.add((part, reason))
                how = how or "on every position"
                warnings.warn(f"torchmask runs {subject} {how}: {reason}", stacklevel=1)
        return reason is not None
