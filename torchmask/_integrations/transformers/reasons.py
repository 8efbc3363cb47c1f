"""Every reason for which a transformers model runs as stock, in the order in which they are met.

Each function yields reasons, of which only the first is taken. All of them are asked before the
first block runs, so ranks that decide differently still run the same collectives.
"""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel, masking_utils, modeling_utils
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from torchmask._integrations import classes
from torchmask._integrations.checkpoints import saved_tensor_hooks
from torchmask._integrations.origins import is_traced, module_of
from torchmask._integrations.transformers import (
    caches,
    known_code,
    labels,
    mixers,
    readers,
    verified,
)
from torchmask._integrations.transformers.known_code import Reach, is_ligers, library_of
from torchmask._integrations.transformers.packing import DIMS, IDS, INPUTS, Arguments, main_input
from torchmask._integrations.transformers.verified import options_of
from torchmask._runtime.loading import find_operator

Reasons = Iterator[str]
Host = dict[str, NDArray[Any]]

# Packing must spare this many tokens times the square of their width, or the host's extra work
# outweighs it. A GPU does 16-bit products in about an eighth of the time of the others.
_LEAST_WORK = {"cpu": 2e7, "cuda": 4e8, "cuda in 16 bits": 3e9}
# And it must spare this share of the batch, as must sharing of what padding leaves.
LEAST_SHARE = 1 / 16
# With more tokens times their width than this, in float32 and in 16 bits, the GPU is kept busy.
_MOST_FOR_A_GRAPH = (3e6, 1.4e7)
# Others mix positions, as VeLoRA does, or depend on their places, as aLoRA does.
_LORA_VARIANTS = ("DoraLinearVariant", "DoraEmbeddingVariant")
_HARMLESS: tuple[str, ...] = (
    *labels.NAMES,
    "return_dict",
    "output_hidden_states",
    "output_router_logits",
)
_HARMLESS += ("deepstack_visual_embeds", "return_token_accuracy")


class Quiet(str):
    """A reason that ordinary programs meet. The report counts it, but it gets no warning."""


def against_patching_head(model: Any) -> Reasons:
    is_served = "skip_ignored_labels" in options_of(model) or is_ligers(
        inspect.unwrap(model.forward)
    )
    if classes.hides_forward(model) and not is_served:
        yield classes.HIDDEN_FORWARD
    if not verified.is_among(model, verified.LANGUAGE_HEADS):
        yield f"the loss of {type(model).__name__} may need more of its output head"
    yield from _against_classes(model.get_output_embeddings().modules())


def against_patching_body(model: Any, root: nn.Module) -> Reasons:
    for each in (model, body := verified.body_of(model)):
        if classes.hides_forward(each) and not (options_of(each) or verified.replacement_of(each)):
            yield classes.HIDDEN_FORWARD
    if not verified.is_among(body, verified.BODIES):
        yield f"{type(body).__name__} is not known to run on packed tokens"
    if model is not body and not verified.has_known_task(model):
        yield f"{type(model).__name__} may read padded positions"
    if reader := readers.reader_of_whole_rows(root, PreTrainedModel):
        yield f"the {type(reader).__name__} that goes with it may read padded positions"


# The model. verdicts.py asks these again only when its state has changed.


def registered_functions(model: Any) -> list[Any]:
    """Those that it looks up in transformers' tables: its loss, or its mask and its attention."""
    if model is not verified.body_of(model):
        return [vars(model).get("_loss_function") or LOSS_MAPPING.get(model.loss_type)]
    name, masks = model.config._attn_implementation, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    return [masks._global_mapping.get(name), modeling_utils.ALL_ATTENTION_FUNCTIONS.get(name)]


def against_loss(model: Any, reach: Reach) -> Reasons:
    uses_table = verified.passes_options_to_loss(model)
    loss = (registered_functions(model)[0] or ForCausalLMLoss) if uses_table else None
    for unknown in (*reach.unknown_in(nn.CrossEntropyLoss.forward), *reach.unknown_in(loss)):
        yield f"its loss function was replaced, by {library_of(unknown)}"
    if uses_table and (loss is ForCausalLMLoss) != model.can_generate():
        yield "its loss function was replaced, by another of transformers'"


def against_modules(modules: list[Any], reach: Reach) -> Reasons:
    """The first is the model. Its own hooks lie outside the call, and see padded tensors."""
    model, config = modules[0], modules[0].config
    in_buckets = verified.is_among(model, verified.IN_BUCKETS)
    on_rows = {inner for mixer in filter(mixers.is_mixer, modules) for inner in mixer.modules()}
    on_rows = set(modules[1:]) if in_buckets else on_rows
    yield from _against_classes(m for m in modules if not (m in on_rows and type(m) is nn.Conv1d))
    for module in modules:
        name, settings = type(module).__name__, vars(module)
        yield from against_hooks(module) if module is not model else ()
        for unknown in reach.unknown_in_module(module):
            function = getattr(unknown, "__name__", "a function")
            yield f"its {name} reaches {function}, which {library_of(unknown)} put there"
        if mixers.is_mixer(module) and not (in_buckets or isinstance(module, mixers.Mixer)):
            yield f"its {name} was added after patch"
        if module in on_rows and (name.startswith("FSDP") or name == "FullyShardedDataParallel"):
            yield "FSDP gathers a part that ranks would run on different numbers of buckets"
        if settings.get("scale_grad_by_freq"):
            yield "its embedding scales gradients by the frequency of each id"
        if settings.get("reorder_and_upcast_attn") and config._attn_implementation == "eager":
            yield "it uses its mask outside transformers' attention functions"
        if settings.get("chunk_size_feed_forward") or settings.get("chunk_size_lm_head"):
            yield f"its {name} takes chunks of a fixed length"
        for variant in map(type, settings.get("lora_variant", {}).values()):
            if variant.__name__ not in _LORA_VARIANTS:
                yield f"its {variant.__name__} may mix positions"
    if (trunk := verified.trunk_of(model)) is not model:
        for unknown in (
            reach.unknown_in_module(trunk) if trunk is not verified.body_of(model) else ()
        ):
            yield f"its {type(trunk).__name__} reaches code from {library_of(unknown)}"
        return
    if in_buckets and re.search("dynamic|longrope", str(vars(config).get("rope_parameters"))):
        yield "its rotary embedding scales by the length of the whole batch"
    name, functions = config._attn_implementation, registered_functions(model)
    if functions[0] is None:
        yield f"its attention is {name!r}, which makes no mask"
    for each in filter(None, functions):
        for unknown in reach.unknown_in(each) if "transformers." in module_of(each) else [each]:
            yield f"its attention is not one of transformers' own, but from {library_of(unknown)}"
    if vars(config).get("sliding_window") == 0 and "sliding_attention" in config.layer_types:
        yield "its window is empty, so stock's attention spreads over the padding"
    pooler = getattr(model, "pooler", None) or nn.Identity()
    if any(type(each).__name__.startswith("FSDP") for each in pooler.modules()):
        yield "its pooler is sharded on its own"  # A rank that packs would call it twice.


def _against_classes(modules: Any) -> Reasons:
    for kind in (classes.stock_class(m) for m in modules if not known_code.is_token_wise(m)):
        yield f"its {kind.__name__} may mix positions, in code from {library_of(kind.forward)}"


def against_hooks(module: nn.Module) -> Reasons:
    for watcher in known_code.unknown_watchers(module):
        name, library = type(module).__name__, library_of(watcher)
        yield f"a hook or a wrapped forward on its {name}, from {library}, expects every position"


# The call, before any look at its data.


def against_call(body: Any, arguments: Arguments) -> Reasons:
    given, options = main_input(arguments), options_of(body)
    if not caches.can_be_filled(caches.given_in(arguments)):
        is_training = body.training and torch.is_grad_enabled()
        yield (str if is_training else Quiet)("its cache is not an empty DynamicCache")
    if not ("skip_padding" in options and isinstance(given, Tensor) and given.dim() > 1):
        yield Quiet("it is given no batch of rows")
    rows, columns = given.shape[:2]
    if not suits_a_graph(body, given, 1):
        if arguments.get("attention_mask") is None and "share_prefixes" not in options:
            yield Quiet("it is given no attention_mask")
        yield from against_gain(body, given, rows * columns)
    yield from against_context(given)
    if arguments.get("output_attentions", body.config.output_attentions):
        yield "it returns attention weights"
    if verified.is_among(body, verified.IN_BUCKETS):
        for name in ("output_hidden_states", "output_router_logits"):
            if arguments.get(name, vars(body.config).get(name)):
                yield f"it is given {name}"
    for name, value in arguments.items():
        if value is not None and name in (*INPUTS, "attention_mask"):
            shapes = [(rows, columns), (1, columns)] if name in IDS[1:] else [(rows, columns)]
            has_axes = name == "position_ids" and getattr(value, "ndim", 0) == 3
            shape = getattr(value, "shape", ())[has_axes:]
            if (
                type(value) is not Tensor
                or len(shape) != DIMS.get(name, 2)
                or shape[:2] not in shapes
            ):
                yield f"its {name} is not a plain tensor with an entry for each position"
            if name in IDS and value.is_floating_point():
                yield f"its {name} are not integers"
            if name == "attention_mask" and value.requires_grad:
                yield "its attention_mask needs a gradient"
        elif value is not None and name not in _HARMLESS:
            has_tensor = any(torch.is_tensor(each) and each.dim() for each in tree_leaves(value))
            is_output = name.startswith(("return_", "output_")) and value is True
            if has_tensor or is_output or name == "is_causal":
                yield f"it is given {name}"


def is_in_16_bits(body: Any) -> bool:
    return torch.is_autocast_enabled("cuda") or bool(body.dtype.itemsize == 2)


def suits_a_graph(body: Any, given: Tensor, tokens: int) -> bool:
    """Whether graphs are asked for, and the host would set the pace of so many tokens."""
    if not ("cuda_graphs" in options_of(body) and given.is_cuda and given.numel()):
        return False
    return bool(tokens * body.config.hidden_size <= _MOST_FOR_A_GRAPH[is_in_16_bits(body)])


def against_gain(body: Any, given: Tensor, spared: int, whole: int = 0) -> Reasons:
    kind = "cuda in 16 bits" if given.is_cuda and is_in_16_bits(body) else given.device.type
    least = max(LEAST_SHARE * whole, _LEAST_WORK.get(kind, np.inf) / body.config.hidden_size**2)
    if spared < (1 if find_operator("_ignores_thresholds")() else least):
        yield Quiet("it has too few tokens to spare")


def against_context(tensor: Any) -> Reasons:
    if is_traced() or getattr(tensor, "is_meta", False):
        yield "it is traced, captured, or under a torch.func transform"
    for hook in classes.global_hooks():
        if not known_code.is_known_hook(hook):
            yield f"a global module hook, from {library_of(hook)}, expects every position"


def against_fused_loss(model: Any, arguments: Arguments) -> Reasons:
    """For a `forward` of Liger's."""
    if arguments.get("return_predicted_tokens") or verified.is_among(model, verified.MULTIMODAL):
        yield "Liger's loss is to see every position"


def against_labels(arguments: Arguments, given: Any) -> Reasons:
    for each in (arguments[n] for n in labels.NAMES if arguments.get(n) is not None):
        fits = type(each) is Tensor and isinstance(given, Tensor) and each.shape == given.shape[:2]
        if not (fits and each.dim() == 2 and each.dtype.is_signed and not each.is_floating_point()):
            yield "its labels are not a plain tensor with one signed integer for each position"
    if not isinstance(kept := arguments.get("logits_to_keep", 0), int) or kept:
        yield "it is given logits_to_keep"


# The data, and the code that will read the outputs.


def against_mask(body: Any, host: Host) -> Reasons:
    mask, positions = host.get("attention_mask"), host.get("position_ids")
    if mask is None and positions is not None and (np.diff(positions) != 1).any():
        yield Quiet("its position_ids mark several texts in a row")
    if mask is not None and mask.dtype != bool and ((mask != 0) & (mask != mask.max())).any():
        yield "its attention_mask has several values besides 0, which may number documents"
    in_buckets = mask is not None and verified.is_among(body, verified.IN_BUCKETS)
    if in_buckets and (np.diff(mask.astype(bool), prepend=True).sum(1) > 1).any():  # type: ignore[union-attr]
        yield "it can skip only the padding on the right of its rows"


def against_own_reading(
    model: Any, arguments: Arguments, host: Host, mask: NDArray[np.bool_], is_replaced: bool
) -> Reasons:
    """A replaced `forward` may compute a loss from labels that it takes under another name."""
    kept, pooled = arguments.get("logits_to_keep"), verified.pooled_token(model)
    if isinstance(kept, Tensor):
        yield "its logits_to_keep is a tensor"
    kept = kept if isinstance(kept, int) else 0  # Generation passes this, and has no loss.
    predicts_a_token = mask[:, :-1] < mask[:, 1:]  # The last pad before a token does.
    if "labels" in host:
        targets, ignored = labels.targets_of(model, arguments, host)
        if ((targets != ignored) & ~mask).any():
            yield "its loss reads a padded position, such as the last before a row's first label"
    elif is_replaced and not kept and model.can_generate() and predicts_a_token.any():
        yield "it is not shown the labels, and a loss may read the last pad before a token"
    if kept and model is verified.body_of(model) and verified.takes(model, "logits_to_keep"):
        yield "it is given logits_to_keep"
    if kept == 1 and not mask[:, -1].all():
        yield "it keeps only the last position's logits, which is padding in some row"
    if kept > 1 and predicts_a_token[:, 1 - kept :].any():
        yield "it keeps the logits of the last pad before a token, as assisted generation may"
    if pooled == "first" and not mask[:, 0].all():
        yield "it pools the first position, which is padding in some row"
    if pooled == "last":
        pad, columns = model.config.get_text_config().pad_token_id, np.full(len(mask), -1)
        if pad is not None and "input_ids" in host:
            columns = (np.arange(mask.shape[1]) * (host["input_ids"] != pad)).argmax(1)
        if not mask[np.arange(len(mask)), columns].all():
            yield "it pools the last token that is not pad_token_id, which the mask leaves out"


def against_readers(
    model: Any, body: Any, arguments: Arguments, has_dropout: bool, has_labels: bool
) -> Reasons:
    """A checkpoint or a cached loss runs a call twice, outside autograd and then under it. With
    dropout both runs must draw the same masks, so neither may be packed unless both are."""
    scratch, has_gradients = classes.scratch_of(body), torch.is_grad_enabled()
    if has_dropout and not has_gradients:
        scratch["has dropped outside autograd"] = True
    may_run_twice = has_dropout and "has dropped outside autograd" in scratch
    yield from _against_cache(body, arguments, may_run_twice)

    is_found = readers.FOUND_BY_RUN in options_of(body)
    states = arguments.get("output_hidden_states", body.config.output_hidden_states)
    if states is not None and states is not False:
        if has_gradients or has_dropout:
            yield "it returns hidden_states in training, and gradients must pass through them"
        if is_found:
            yield "it returns hidden_states, and run cannot tell whether their padding is read"
    has_head = "head" in scratch and scratch["head"]() is not None
    is_unvouched = is_found and not (has_head or readers.mask_is_applied.get())
    if is_unvouched and (may_run_twice or not has_gradients):
        yield "it runs with no head outside autograd, where run cannot tell what is read"
    has_no_check = may_run_twice or (has_gradients and not main_input(arguments).requires_grad)
    may_feed_a_layer = model is body or (verified.labels_each_token(model) and not has_labels)
    if has_no_check and may_feed_a_layer and _is_frozen(model):
        yield (
            "it is frozen, so no gradient can show whether a loss reads its padding; if your code "
            "applies the mask, call it in evaluation mode, under torch.no_grad()"
        )


def _against_cache(body: Any, arguments: Arguments, may_run_twice: bool) -> Reasons:
    has_cross_attention = vars(body.config).get("add_cross_attention")
    cannot_fill = has_cross_attention or verified.is_among(body, verified.IN_BUCKETS)
    if cannot_fill and caches.to_fill(body, arguments) is not None:
        yield "it returns a cache that cannot be filled; pass use_cache=False if none is needed"
    # A checkpointed body returns a cache only outside autograd, and a hybrid's rows depend on that.
    varies = may_run_twice and vars(body).get("gradient_checkpointing")
    matters = cannot_fill or verified.is_among(body, verified.HYBRIDS)
    if varies and matters and caches.is_wanted(body, arguments):
        yield "its dropout would depend on whether it returns a cache; pass use_cache=False"


def _is_frozen(model: Any) -> bool:
    """A pooler does not count, since no gradient passes from it to the other positions."""
    return not any(p.requires_grad for name, p in model.named_parameters() if "pooler." not in name)


# These keep a packed call from being replayed as a CUDA graph.


def against_fixed_sizes(body: Any, arguments: Arguments) -> Reasons:
    if (
        isinstance(arguments.get("attention_mask"), dict)
        or arguments.get("visual_pos_masks") is not None
    ):
        yield "its images bring tensors whose sizes a graph cannot fix"
    if verified.is_among(body, verified.HYBRIDS) and caches.to_fill(body, arguments) is not None:
        yield Quiet("it fills a cache of recurrent states")


def against_replay(arguments: Arguments) -> Reasons:
    if saved_tensor_hooks() or torch._C._len_torch_dispatch_stack() or classes.global_hooks():
        yield "a checkpoint around it, a hook or a dispatch mode must see each op"
    if torch.is_anomaly_enabled():
        yield "anomaly detection must see each op"
    for name in (name for name, value in arguments.items() if torch.is_tensor(value)):
        yield f"it is given {name}"


def against_capture(now: Any, device: torch.device) -> Reasons:
    """`now` is a snapshot of the body."""
    modules = [each for each in now.owners if isinstance(each, nn.Module)]
    parameters = [p for each in modules for p in each._parameters.values() if p is not None]
    if any("FSDP" in type(m).__name__ or "_is_fsdp_managed_module" in vars(m) for m in modules):
        yield "its weights are sharded, by FSDP"
    if any(each.device != device or type(each).__name__ == "DTensor" for each in now.tensors):
        yield "its weights are offloaded, or spread over several devices"
    if sum(t.requires_grad for t in now.tensors) != sum(p.requires_grad for p in parameters):
        yield "it holds a tensor that needs a gradient and is not a parameter"
    if torch._C._current_graph_task_id() != -1:
        yield Quiet("it is called during a backward pass, where nothing can be captured")
