"""One call of a patched model: what may be skipped in it, and running it so.

A call is served only where its numbers are certainly stock's. Any other runs as stock, with one
warning for each reason.
"""

import contextvars
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchmask._integrations import tally
from torchmask._integrations.checkpoints import as_in_first_run
from torchmask._integrations.transformers import labels, packing, verified
from torchmask._integrations.transformers.tokens import CannotPack
from torchmask._integrations.transformers.transfers import to_host

Arguments = dict[str, Any]
Host = dict[str, NDArray[Any]]

# Among the options of a body whose head model predicts the next token.
UNDER_LANGUAGE_HEAD = "under a language head"


class _Decision(NamedTuple):
    body: Any
    packed: packing.Packed | None = None
    labels_on_host: Host | None = None  # They are there if the head skips the ignored ones.


# What a head model has decided for its body, while it runs.
_decided: contextvars.ContextVar[_Decision | None] = contextvars.ContextVar(
    "torchmask", default=None
)
# A head model whose replaced `forward` is running, and the arguments for its loss.
_replaced: contextvars.ContextVar[tuple[Any, Arguments] | None] = contextvars.ContextVar(
    "torchmask", default=None
)
_FOR_THE_LOSS = ("labels", "shift_labels", "ignore_index", "logits_to_keep")


def may_gain(model: Any, arguments: Arguments) -> bool:
    """A first look, which the compiler can trace. So generation keeps its graph whole."""
    if "skip_padding" not in model._torchmask_options:
        return arguments.get("labels") is not None and (model.training or torch.is_grad_enabled())
    has_cache = arguments.get("cache") is not None or arguments.get("past_key_values") is not None
    # A training step with a cache cannot gain either, but goes on so that it gets its warning.
    return not has_cache or (model.training and torch.is_grad_enabled())


@torch.compiler.disable(recursive=False)  # The model's own code is still compiled.
def run(model: Any, forward: Callable[..., Any], arguments: Arguments) -> Any:
    decision = _decided.get()
    if decision is None or decision.body is not model:
        decision = _decide_with_head(model, arguments)
    if decision.body is model:
        return _run_body(model, forward, arguments, decision)
    previous = _decided.set(decision)
    try:
        if decision.labels_on_host is None:
            return forward(**arguments)
        return labels.run(model, forward, arguments, decision.labels_on_host)
    finally:
        _decided.reset(previous)


@torch.compiler.disable(recursive=False)
def run_replacement(model: Any, call: Callable[[], Any], arguments: Arguments) -> Any:
    """Runs a replaced `forward`, and leaves its labels where the body will find them.

    The plan waits for the body, since the replacement may change the inputs, or call `run` itself.
    """
    previous = _replaced.set((model, {n: arguments[n] for n in _FOR_THE_LOSS if n in arguments}))
    try:
        return call()
    finally:
        _replaced.reset(previous)


@torch.compiler.disable(recursive=False)
def _run_body(
    body: Any, forward: Callable[..., Any], arguments: Arguments, decision: _Decision
) -> Any:
    packed = decision.packed
    if packed is not None and _passes(
        body, "the blocks", _obstacle_at_body(body, arguments, packed)
    ):
        try:
            return packing.run(body, forward, arguments | packed.arguments, packed.tokens)
        except CannotPack as error:
            reason = str(error)
        except (AttributeError, TypeError) as error:
            # A setting such as GPT-2's reorder_and_upcast_attn computes with the mask itself. Our
            # stand-ins for masks are no tensors, so that cannot pass unnoticed.
            if "'PackedTokens'" not in str(error) and "'PackedAttention'" not in str(error):
                raise
            reason = "it uses its mask outside transformers' attention functions"
        _passes(body, "the blocks", reason)
    return forward(**arguments)


@torch.compiler.disable
def _decide_with_head(model: Any, arguments: Arguments) -> _Decision:
    """Decides for the model that was called, or for its head model if a replaced `forward` of that
    one is running, since the head's labels and pooling say whether padding is read."""
    head, for_the_loss = _replaced.get() or (None, {})
    if head is None or verified.body_of(head) is not model:
        return _decide(model, arguments, model, hides_labels=True)
    kept = for_the_loss.get("logits_to_keep")  # Generation passes this, and has no loss.
    hides_labels = for_the_loss.get("labels") is None and not (isinstance(kept, int) and kept)
    return _decide(head, arguments | for_the_loss, model, hides_labels)


def _decide(model: Any, arguments: Arguments, called: Any, hides_labels: bool) -> _Decision:
    """The options are those of `called`, which is the model or its body. `hides_labels` says that
    the caller may compute a loss from labels that are not among the arguments."""
    body, options = verified.body_of(model), called._torchmask_options
    training = as_in_first_run(model, "training", lambda: model.training)
    has_labels = model is not body and arguments.get("labels") is not None

    skips_labels = "skip_ignored_labels" in options and training and has_labels
    skips_labels = skips_labels and _passes(
        model,
        "the output head",
        _obstacle_in_context(arguments["labels"])
        or as_in_first_run(model, "head", lambda: labels.obstacle_in_model(model))
        or labels.obstacle_in_call(arguments),
    )
    given = packing.main_input(arguments)
    if "skip_padding" in options and isinstance(given, torch.Tensor):
        tally.positions["given"] += given.shape[:2].numel()
    packs = "skip_padding" in options and packing.is_large(body, arguments)
    packs = packs and _passes(model, "the blocks", _obstacle_to_packing(model, arguments, training))
    if not (packs or skips_labels):
        return _Decision(body)

    batch = packing.Batch(body, arguments) if packs else None
    needed = (
        labels.needed_on_host(arguments)
        if has_labels and (skips_labels or verified.labels_each_token(model))
        else {}
    )
    if batch and verified.pools_last_token(model) and arguments.get("input_ids") is not None:
        needed["input_ids"] = arguments["input_ids"]

    @functools.cache
    def obstacle_in_modules() -> str | None:
        return as_in_first_run(model, "body", lambda: packing.obstacle_in_modules(model))

    # The search of the modules takes a millisecond or two, which before the sync leave no GPU idle.
    if batch and vars(model).get("_torchmask_packed_last"):
        obstacle_in_modules()
    host = to_host(needed | (batch.needed_on_host() if batch else {}))

    plan = batch and batch.make_plan(host)
    packed = None
    if batch and plan:
        has_unseen_labels = hides_labels and UNDER_LANGUAGE_HEAD in options
        reason = _reads_padding(model, arguments, host, has_unseen_labels) or obstacle_in_modules()
        packed = batch.upload(plan, host) if _passes(model, "the blocks", reason) else None
    vars(model)["_torchmask_packed_last"] = packed is not None
    if packed is not None:
        tally.positions["skipped"] += packed.tokens.mask.numel() - packed.tokens.count
    return _Decision(body, packed, host if skips_labels else None)


@torch.compiler.disable
def _obstacle_at_body(body: Any, arguments: Arguments, packed: packing.Packed) -> str | None:
    """A hook or a wrapper may have run since the head model made its plan."""
    if not packed.stands_for(arguments):
        return "its inputs are not those that its head model was given"
    return packing.obstacle_in_call(body, arguments | {"use_cache": False}, training=True)


def _obstacle_in_context(tensor: Any) -> str | None:
    if (
        torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or getattr(tensor, "is_meta", False)
    ):
        return "it is being traced, or runs under a torch.func transform"
    if getattr(tensor, "is_cuda", False) and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph cannot wait for the number of tokens"
    return None


def _obstacle_to_packing(model: Any, arguments: Arguments, training: bool) -> str | None:
    body = verified.body_of(model)
    if "skip_padding" not in getattr(body, "_torchmask_options", ()):
        return f"its {type(body).__name__} was replaced after patch"
    if reason := packing.obstacle_in_class(model):
        return reason
    if (reason := packing.obstacle_in_call(body, arguments, training)) is not None:
        return reason
    if model is not body and arguments.get("labels") is not None:
        if not labels.has_stock_loss(model):
            return "its loss function was replaced, and may read padded positions"
        if verified.labels_each_token(model) and (reason := labels.obstacle_in_call(arguments)):
            return reason
    return _obstacle_in_context(packing.main_input(arguments))


def _reads_padding(
    model: Any, arguments: Arguments, host: Host, has_unseen_labels: bool
) -> str | None:
    mask = host["mask"]
    if "labels" in host:
        targets, ignored = labels.targets_of(model, arguments, host)
        if ((targets != ignored) & ~mask).any():
            return "its loss reads a padded position, such as the last before a row's first label"
    if has_unseen_labels and (~mask[:, :-1] & mask[:, 1:]).any():
        return "it is not shown the labels, and a loss may read the last pad before a token"
    kept = arguments.get("logits_to_keep")
    if isinstance(kept, int) and kept == 1 and not mask[:, -1].all():
        return "it keeps only the last position's logits, which is padding in some row"
    if verified.pools_last_token(model):
        pad = model.config.get_text_config().pad_token_id
        columns = np.full(len(mask), -1)
        if pad is not None and "input_ids" in host:
            columns = (np.arange(mask.shape[1]) * (host["input_ids"] != pad)).argmax(1)
        if not mask[np.arange(len(mask)), columns].all():
            return "it pools the last token that is not pad_token_id, which the mask leaves out"
    if verified.pools_first_token(model) and not mask[:, 0].all():
        return "it pools the first position, which is padding in some row"
    return None


def _passes(model: Any, part: str, reason: str | None) -> bool:
    """Whether there is no reason to run as stock. It warns of one that is new, and not empty."""
    if reason:
        message = f"runs {part} of {type(model).__name__} on every position: {reason}"
        reported = vars(model).setdefault("_torchmask_reported", set())
        if message not in reported:
            reported.add(message)
            tally.declined[message] = None
            warnings.warn(f"torchmask {message}", stacklevel=1)
    return reason is None
