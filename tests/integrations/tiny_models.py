"""Tiny random language models from transformers, and batches for them."""

import contextlib
import inspect
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from torchmask._integrations.transformers import calls

VOCABULARY = 128
RECURRENT = {"linear_attention", "conv"}

# Whichever of these a config has, under the many names that the models give them.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size entity_vocab_size",
    64: """max_position_embeddings n_positions intermediate_size ffn_dim ffn_hidden_size d_ff dff
        n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dim_ff
        dense_intermediate_size mamba_d_ssm""",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size lru_width
        expert_ffn_hidden_size attention_hidden_size input_embedding_size output_embedding_size
        moe_shared_expert_intermediate_size entity_emb_size d_latents""",
    16: """head_dim d_head kv_channels kv_lora_rank q_lora_rank v_head_dim qk_head_dim mamba_d_state
        state_size ssm_state_size linear_key_head_dim linear_value_head_dim chunk_size
        mamba_chunk_size hidden_size_per_layer_input global_head_dim swa_head_dim
        linear_head_dim shape_embed_dim pronunciation_embed_dim num_latents""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers n_head n_heads
        num_attention_heads num_key_value_heads num_heads encoder_attention_heads attention_heads
        decoder_attention_heads num_experts_per_tok moe_topk moe_k depth linear_num_key_heads
        linear_num_value_heads linear_num_heads num_encoder_layers num_decoder_layers
        num_self_attends_per_block""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}

# What some models need besides, by the start of their names.
_REFORMER = {
    "axial_pos_embds": False,
    "attn_layers": ["local"],
    "local_attn_chunk_length": 4,
    # Reformer seeds its own dropout at random, so no two runs would agree.
    "hidden_dropout_prob": 0.0,
    "local_attention_probs_dropout_prob": 0.0,
}
# The same, for configs that may lie inside another.
_OF_CONFIGS = {
    "BambaConfig": {"attn_layer_indices": [1]},
    "JambaConfig": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Lfm2Config": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "Qwen4ExpTextConfig": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
}
_OPTIONS = {
    "BigBirdFor": {"attention_type": "original_full"},
    "Dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "Dory": {"num_hidden_layers": 3}
    | {f"n_{n}_layers": 1 for n in ("input", "recurrent", "output")},
    "Dots1": {"n_shared_experts": 1},
    "Esm": {"pad_token_id": 1},
    "GPTNeoFor": {"attention_types": [[["global", "local"], 1]]},
    "Kolibri1_1": {"index_num_heads": 2},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"]},
    "Mamba2": {"num_heads": 4},
    "MiMoV2": {"num_attention_heads": 4},
    "Perceiver": {"max_position_embeddings": 12},
    "ReformerFor": _REFORMER,
    "ReformerModel": _REFORMER | {"is_decoder": True},
    "Xmod": {"default_language": "en_XX"},
    "Zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "Zaya": {"num_experts_per_tok": 1},
}


def language_models():
    """The class name of each causal and masked language model."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    masked = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return sorted({*causal.values(), *masked.values()})


def multimodal_models():
    names = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()
    return sorted(set(names) - set(language_models()))


def classifiers():
    sequence = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    token = modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
    return sorted({*sequence.values(), *token.values()})


def tiny_config(config_class, is_exact=False, **options):
    defaults = config_class()
    accepted = inspect.signature(config_class).parameters
    small = {}
    for name, value in vars(defaults).items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = tiny_config(type(value), is_exact).to_dict()
        elif name == "use_cache":
            small[name] = False
        elif name not in accepted or isinstance(value, bool):
            continue
        elif name in _SIZE_OF and (value is None or isinstance(value, int)):
            small[name] = _SIZE_OF[name]
        elif name.endswith("_token_id") and isinstance(value, int) and value >= VOCABULARY:
            small[name] = 1
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    for kind in RECURRENT & set(getattr(defaults, "layer_types", None) or ()):
        if "layer_types" in accepted and "num_hidden_layers" in small:
            small["layer_types"] = [kind, "full_attention"]
    if "mrope_section" in (getattr(config_class, "ignore_keys_at_rope_validation", None) or ()):
        rope = {"partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}
        small["rope_parameters"] = defaults.rope_parameters | rope
        small |= (
            {"partial_rotary_factor": 1.0} if hasattr(defaults, "partial_rotary_factor") else {}
        )
    name = config_class.__name__
    needed = next((given for start, given in _OF_CONFIGS.items() if name.startswith(start)), {})
    return config_class(
        **small | (_exact_settings(config_class) if is_exact else {}) | needed | options
    )


def _needed_by(name):
    return next((given for start, given in _OPTIONS.items() if name.startswith(start)), {})


def tiny_model(name, device="cpu", **options):
    model_class = getattr(transformers, name)
    config = tiny_config(model_class.config_class, **_needed_by(name) | options)
    with torch.device("meta"):
        size = sum(p.numel() for p in model_class(config).parameters())
    if size > 20_000_000:
        raise ValueError(f"{name} still has {size} parameters")
    return model_class(config).to(device).train()


def labelled_batch(device="cpu", density=0.4):
    ids = torch.randint(5, VOCABULARY - 5, (3, 12))
    labels = ids.masked_fill(torch.rand(ids.shape) >= density, -100)
    if density > 0:
        # A shift loses the first label of a row, and must not carry it to the row before.
        labels[1, 0], labels[0, -1] = ids[1, 0], ids[0, -1]
    return {"input_ids": ids.to(device), "labels": labels.to(device)}


def loss_and_gradients(model, *args, **batch):
    """Also returns the model's output. The seed is fixed, for the sake of dropout."""
    torch.manual_seed(1)
    model.zero_grad()
    output = model(*args, **batch)
    output[0].backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return (output[0].detach(), gradients), output


def exact_model(name, device="cpu", **options):
    """With no dropout, with windows shorter than a row, and with weights that make errors show."""
    return tiny_model(name, device, is_exact=True, **options)


def _exact_settings(config_class):
    accepted, settings = inspect.signature(config_class).parameters, {}
    for key, value in vars(config_class()).items():
        if key not in accepted or isinstance(value, bool):
            continue
        if isinstance(value, int | float) and ("drop" in key or "jitter" in key):
            settings[key] = type(value)(0)
        elif key in ("sliding_window", "local_attention", "attention_chunk_size"):
            settings[key] = 4
        elif key in ("initializer_range", "init_std"):
            settings[key] = 0.2
    return settings


# Each row's tokens, as a letter for each id and a dot for padding.
LAYOUTS = {
    "right": ["abcdefghijkl", "mnopq.......", "rs..........", "tuvwxyzab..."],
    "left": ["abcdefghijkl", ".......mnopq", "..........rs", "...tuvwxyzab"],
    "both": ["..abcdefgh..", "....ijk.....", "lmnopqrstu..", ".abcdefghij."],
    "holes": ["abc..defghij", "k.lmnop.qr..", "stuvwx....yz", "ab.........."],
    "prefixes": ["abcdefghij..", "zyx.........", "abcdefuvw...", "abcq........", "abcdefgh...."],
    "prompts": ["..abcdefgh..", "...zyxwv....", "..abcdefuvw.", "...zyxwutsrq", "..abcdefgh.."],
}


def padded_batch(layout, device="cpu", pad=0):
    """Each real token that follows another has a label."""
    rows = LAYOUTS[layout] if isinstance(layout, str) else layout
    ids = torch.tensor([[pad if c == "." else ord(c) - 90 for c in row] for row in rows])
    mask = torch.tensor([[c != "." for c in row] for row in rows])
    labels = ids.masked_fill(~(mask & torch.nn.functional.pad(mask[:, :-1], (1, 0))), -100)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return {name: tensor.to(device) for name, tensor in batch.items()}


@contextlib.contextmanager
def tokens_run():
    """Yields a list that gets, for each packed call, the number of the batch's tokens that ran."""
    counts, packs = [], calls.Call.packs

    def counting(call, arguments):
        if is_packed := packs(call, arguments):
            counts.append(call.plan.count - 1)  # One more is not the batch's.
        return is_packed

    with mock.patch.object(calls.Call, "packs", torch.compiler.disable(counting)):
        yield counts


def assert_like_stock(actual, expected, tolerance=2e-4, equal_nan=False):
    """For a loss and its gradients. A gradient that is only rounding error may be any such."""
    (loss, gradients), (stock_loss, stock_gradients) = actual, expected
    torch.testing.assert_close(loss, stock_loss, rtol=tolerance, atol=0, equal_nan=equal_nan)
    assert gradients.keys() == stock_gradients.keys()
    greatest = max(float(g.nan_to_num().abs().max()) for g in stock_gradients.values() if g.numel())
    for name, stock in stock_gradients.items():
        scale = max(float(stock.nan_to_num().abs().max()) if stock.numel() else 0, greatest / 100)
        torch.testing.assert_close(
            gradients[name], stock, rtol=0, atol=tolerance * scale, equal_nan=equal_nan, msg=name
        )
