"""The classes of transformers that are served, and what their heads read.

No inspection can prove that a model mixes tokens only in its attention, or reads its logits only in
its loss. So tests/integrations/test_every_model.py compares each class below with stock.
"""

import functools
import inspect
import re
from types import MethodType
from typing import Any

from transformers import PreTrainedModel

from torchmask._integrations.classes import stock_class


def _classes(suffix: str, families: str) -> frozenset[str]:
    return frozenset(family + suffix for family in families.split())


_BODIES = """
    AXK1 Afmoe Apertus Apertus1p5Text Arcee AriaText Beam Bert BioGpt BitNet CTRL Camembert Cohere
    Cohere2 Cohere2Moe Cwm Data2VecText Dbrx DeepseekV2 DeepseekV3 DiffLlama DistilBert Dory Dots1
    Electra Emu3Text Ergo Ernie Ernie4_5 Ernie4_5_Moe Esmc EuroBert Exaone4 ExaoneMoe FlexOlmo Flint
    GPT2 GPTBigCode GPTNeoX Gemma Gemma2 Gemma3Text Gemma4Text Gemma4UnifiedText Glm Glm4 Glm4Moe
    Glm4MoeLite Glm4vMoeText Glm4vText GptOss Granite GraniteMoe GraniteMoeSWA GraniteMoeShared
    GraniteSWA Gte HYV3 Helium HunYuanDenseV1 HunYuanMoEV1 HyperCLOVAX Jais2 JetMoe JinaEmbeddingsV3
    Kolibri1 Laguna Llama LongcatFlash Mellum MiMoV2Flash MiniCPM3 MiniCPM5Moe MiniMaxM2 Ministral
    Ministral3 Mistral Mistral4 Mixtral MllamaText ModernBert ModernBertDecoder NanoChat Nemotron
    NeoMME NomicBert Olmo Olmo2 Olmo3 Olmoe OpenAIPrivacyFilter Persimmon Phi Phi3 Phimoe Qwen2
    Qwen2Moe Qwen2VLText Qwen2_5_VLText Qwen3 Qwen3Moe Qwen3VLMoeText Qwen3VLText RoCBert Roberta
    RobertaPreLayerNorm SeedOss SmolLM3 SolarOpen StableLm Starcoder2 Ultrabert VaultGemma
    XLMRoberta XLMRobertaXL Xmod Youtu
"""
_CAUSAL = """
    AXK1 AXK2 Afmoe Apertus Apertus1p5Text Arcee AriaText BailingHybrid Beam BigBird BioGpt BitNet
    Bloom Camembert Cohere Cohere2 Cohere2Moe Cwm Data2VecText DeepseekV2 DeepseekV3 DeepseekV32
    DeepseekV4 DiffLlama Doge Dory Dots1 Dots3Note Electra Emu3 Ergo Ernie Ernie4_5 Ernie4_5_Moe
    Exaone4 ExaoneMoe Falcon FalconH1 FalconMamba FlexOlmo Flint Fuyu GPTBigCode GPTJ GPTNeo GPTNeoX
    GPTNeoXJapanese Gemma Gemma2 Gemma3 Gemma3n Gemma4 Gemma4Unified Glm Glm4 Glm4Moe Glm4MoeLite
    GlmMoeDsa GptOss Granite GraniteMoe GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared GraniteSWA
    HYV3 HYV4 Helium HrmText HunYuanDenseV1 HunYuanMoEV1 HyperCLOVAX Inkling Inkling2 Inkling2Loop
    Jais2 Jamba JetMoe KimiLinear Kolibri1 Laguna LaraMini Lfm2 Lfm2Moe Lfm3 Llama Llama4
    LongcatFlash Mamba Mamba2 MegatronBert Mellum MiMoV2Flash MiniCPM3 MiniCPM5Moe MiniMax MiniMaxM2
    MiniMaxM3VL Ministral Ministral3 Mistral Mixtral Mllama ModernBertDecoder Moshi Mpt NanoChat
    Nemotron NemotronH OPT Olmo Olmo2 Olmo3 OlmoHybrid Olmoe Persimmon Phi Phi3 Phi4Multimodal
    Phimoe Qwen2 Qwen2Moe Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe Qwen4 Qwen4Exp Qwen4Moe
    RemBert RoCBert RoFormer Roberta RobertaPreLayerNorm Rwkv SeedOss SmolLM3 SolarOpen StableLm
    Starcoder2 VaultGemma XGLM XLMRoberta XLMRobertaXL Xmod Youtu Zamba2 Zaya xLSTM
"""
_MASKED = """
    Albert Bert BigBird Camembert ConvBert Data2VecText Deberta DebertaV2 DistilBert Electra Ernie
    Esm Esmc EuroBert FNet Funnel Gte IBert JinaEmbeddingsV3 LayoutLM Longformer MPNet MegatronBert
    ModernBert ModernVBert Mra NeoMME NomicBert Nystromformer Reformer RemBert RoCBert RoFormer
    Roberta RobertaPreLayerNorm SqueezeBert Tapas UltraVBert Ultrabert XLMRoberta XLMRobertaXL Xmod
    Yoso
"""
_OTHER_HEADS = """
    BertGenerationDecoder BertLMHeadModel CTRLLMHeadModel GPT2LMHeadModel
    MossTranscribeDiarizeForConditionalGeneration OpenAIGPTLMHeadModel ReformerModelWithLMHead
"""
# These have convolutions or scans beside their attention.
_HYBRIDS = """
    BailingHybrid Bamba FalconH1 GraniteMoeHybrid KimiLinear LaraMini Lfm2 Lfm2Moe Lfm3 NemotronH
    OlmoHybrid Qwen3Next Qwen3_5MoeText Qwen3_5Text Zamba2
"""
# These mix tokens in ways of their own, so the whole body is a mixer, and runs on buckets of rows.
_IN_BUCKETS = """
    AXK2 Bloom CodeGen Deberta DebertaV2 DeepseekV32 DeepseekV4 Esm Falcon FalconMamba GPTJ GPTNeo
    GPTNeoXJapanese GlmMoeDsa HYV4 Jamba Llama4Text MPNet Mamba Mamba2 MegatronBert MiniMax Mpt
    OpenAIGPT Qwen4MoeText Qwen4Text RemBert RoFormer XGLM Zaya
"""
_MULTIMODAL = """
    Aria AyaVision Cohere2Vision Cosmos3Omni DeepseekVL DeepseekVLHybrid Exaone4_5_ Gemma3 Gemma4
    Gemma4Unified Glm46V Glm4v Glm4vMoe GotOcr2 HyperCLOVAXVisionV2 InternVL Kimi_K25 Lfm2Vl Lfm3Vl
    LightOnOcr Llava LlavaNext LlavaNextVideo LlavaOnevision MiniCPMOcr MiniCPMV4_6 MiniCPMV4_7
    Mistral3 Mllama Ovis2 Ovis2_5 QianfanOCR Qwen2VL Qwen2_5_VL Qwen3VL Qwen3VLMoe Qwen3_5
    Qwen3_5Moe VideoLlama3 VideoLlava VipLlava
"""
HYBRIDS, IN_BUCKETS = _classes("Model", _HYBRIDS), _classes("Model", _IN_BUCKETS)
BODIES = _classes("Model", _BODIES) | HYBRIDS | IN_BUCKETS
MULTIMODAL = _classes("ForConditionalGeneration", _MULTIMODAL)
LANGUAGE_HEADS = _classes("ForCausalLM", _CAUSAL) | _classes("ForMaskedLM", _MASKED)
LANGUAGE_HEADS |= _classes("", _OTHER_HEADS) | MULTIMODAL

_NEXT_TOKEN = ("ForCausalLM", "LMHeadModel")
_EACH_TOKEN = (*_NEXT_TOKEN, "ForMaskedLM", "ForTokenClassification", "ForConditionalGeneration")
_SEQUENCE = "ForSequenceClassification"


def options_of(model: Any) -> Any:
    return getattr(model, "_torchmask_options", frozenset())


def body_of(model: Any) -> Any:
    trunk = trunk_of(model)
    return trunk._modules.get("language_model", trunk) if is_among(model, MULTIMODAL) else trunk


def trunk_of(model: Any) -> Any:
    """A head model without its head. That is its body, but for a multimodal model, whose trunk
    holds the vision tower and the body. Some classes have a `base_model` that is the model."""
    children = (child._modules.get("_orig_mod", child) for child in model.children())
    return next((child for child in children if isinstance(child, PreTrainedModel)), model)


def is_among(model: Any, names: frozenset[str]) -> bool:
    kind = stock_class(model)
    return kind.__name__ in names and kind.__module__.startswith("transformers.models.")


def has_known_task(model: Any) -> bool:
    name = stock_class(model).__name__
    is_plain = name.endswith((*_EACH_TOKEN, _SEQUENCE)) and "Conditional" not in name
    return is_among(model, frozenset([name]) if is_plain else MULTIMODAL)


def has_language_head(module: Any) -> bool:
    takes_labels = isinstance(module, PreTrainedModel) and takes(module, "labels")
    return takes_labels and module.get_output_embeddings() is not None


def labels_each_token(model: Any) -> bool:
    return bool(stock_class(model).__name__.endswith(_EACH_TOKEN))


def passes_options_to_loss(model: Any) -> bool:
    """Whether `shift_labels` and `ignore_index` count. Older code builds its own cross-entropy."""
    return _reads(stock_class(model), "loss_function")


def pooled_token(model: Any) -> str | None:
    """The "first" or the "last" of each row, for a classifier or a body with a pooler."""
    if stock_class(model).__name__.endswith(_SEQUENCE):
        return "last" if _reads(stock_class(model), "pad_token_id") else "first"
    return None if getattr(body_of(model), "pooler", None) is None else "first"


def placeholders_of(config: Any) -> list[int]:
    """The ids that stand for a part of an image, a video or a sound."""
    is_placeholder = re.compile(r"(image|video|audio)_token_(id|index)").fullmatch
    return [v for name, v in vars(config).items() if is_placeholder(name) and v is not None]


def is_encoder(body: Any) -> bool:
    """For BERT and its like, which are either. Some other configs have the flag, and ignore it."""
    return not getattr(body.config, "is_decoder", True) and _reads(stock_class(body), "is_decoder")


def takes(model: Any, argument: str) -> bool:
    return argument in positional_names(stock_class(model))


def replacement_of(model: Any) -> Any:
    """The function that replaces a head model's `forward`, or None."""
    forward: Any = vars(model).get("forward")
    is_method = isinstance(forward, MethodType) and forward.__self__ is model
    is_replaced = is_method and forward.__func__ is not type(model).forward
    return forward.__func__ if is_replaced and body_of(model) is not model else None


def by_name(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of that class's `forward`."""
    return dict(zip(positional_names(kind), args, strict=False)) | kwargs


@functools.cache
def positional_names(kind: Any) -> list[str]:
    parameters = inspect.signature(kind.forward).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]


@functools.cache
def _reads(kind: Any, attribute: str) -> bool:
    return attribute in inspect.unwrap(kind.forward).__code__.co_names
