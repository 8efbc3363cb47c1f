"""The classes of transformers that are served, and what their heads read.

No inspection can prove that a model mixes tokens only in its attention, or reads its logits only in
its loss. So tests/integrations/test_every_model.py compares each class below with stock.
"""

import inspect
from typing import Any

from transformers import PreTrainedModel

from torchmask._integrations.classes import own_class
from torchmask._integrations.transformers.token_wise import comes_from_transformers

_BODIES = """
    AXK1Model AfmoeModel Apertus1p5TextModel ApertusModel ArceeModel AriaTextModel BeamModel
    BertModel BioGptModel BitNetModel CTRLModel CamembertModel Cohere2Model Cohere2MoeModel
    CohereModel CwmModel Data2VecTextModel DbrxModel DeepseekV2Model DeepseekV3Model DiffLlamaModel
    DistilBertModel DoryModel Dots1Model ElectraModel Emu3TextModel ErgoModel Ernie4_5Model
    Ernie4_5_MoeModel ErnieModel EsmcModel EuroBertModel Exaone4Model ExaoneMoeModel FlexOlmoModel
    FlintModel GPT2Model GPTBigCodeModel GPTNeoXModel Gemma2Model Gemma3TextModel Gemma4TextModel
    GemmaModel Glm4Model Glm4MoeLiteModel Glm4MoeModel GlmModel GptOssModel GraniteModel
    GraniteMoeModel GraniteMoeSWAModel GraniteMoeSharedModel GraniteSWAModel GteModel HYV3Model
    HeliumModel HunYuanDenseV1Model HunYuanMoEV1Model HyperCLOVAXModel Jais2Model JetMoeModel
    JinaEmbeddingsV3Model Kolibri1Model LagunaModel LlamaModel LongcatFlashModel MellumModel
    MiMoV2FlashModel MiniCPM3Model MiniCPM5MoeModel MiniMaxM2Model Ministral3Model MinistralModel
    Mistral4Model MistralModel MixtralModel MllamaTextModel ModernBertDecoderModel ModernBertModel
    NanoChatModel NemotronModel NeoMMEModel NomicBertModel Olmo2Model Olmo3Model OlmoModel
    OlmoeModel OpenAIPrivacyFilterModel PersimmonModel Phi3Model PhiModel PhimoeModel Qwen2Model
    Qwen2MoeModel Qwen3Model Qwen3MoeModel RoCBertModel RobertaModel RobertaPreLayerNormModel
    SeedOssModel SmolLM3Model SolarOpenModel StableLmModel Starcoder2Model UltrabertModel
    VaultGemmaModel XLMRobertaModel XLMRobertaXLModel XmodModel YoutuModel
"""
_LANGUAGE_HEADS = """
    AXK1ForCausalLM AXK2ForCausalLM AfmoeForCausalLM AlbertForMaskedLM Apertus1p5TextForCausalLM
    ApertusForCausalLM ArceeForCausalLM AriaTextForCausalLM BailingHybridForCausalLM BeamForCausalLM
    BertForMaskedLM BertGenerationDecoder BertLMHeadModel BigBirdForCausalLM BigBirdForMaskedLM
    BioGptForCausalLM BitNetForCausalLM BloomForCausalLM CTRLLMHeadModel CamembertForCausalLM
    CamembertForMaskedLM Cohere2ForCausalLM Cohere2MoeForCausalLM CohereForCausalLM
    ConvBertForMaskedLM CwmForCausalLM Data2VecTextForCausalLM Data2VecTextForMaskedLM
    DebertaForMaskedLM DebertaV2ForMaskedLM DeepseekV2ForCausalLM DeepseekV32ForCausalLM
    DeepseekV3ForCausalLM DeepseekV4ForCausalLM DiffLlamaForCausalLM DistilBertForMaskedLM
    DogeForCausalLM DoryForCausalLM Dots1ForCausalLM Dots3NoteForCausalLM ElectraForCausalLM
    ElectraForMaskedLM Emu3ForCausalLM ErgoForCausalLM Ernie4_5ForCausalLM Ernie4_5_MoeForCausalLM
    ErnieForCausalLM ErnieForMaskedLM EsmForMaskedLM EsmcForMaskedLM EuroBertForMaskedLM
    Exaone4ForCausalLM ExaoneMoeForCausalLM FNetForMaskedLM FalconForCausalLM FalconH1ForCausalLM
    FalconMambaForCausalLM FlexOlmoForCausalLM FlintForCausalLM FunnelForMaskedLM FuyuForCausalLM
    GPT2LMHeadModel GPTBigCodeForCausalLM GPTJForCausalLM GPTNeoForCausalLM GPTNeoXForCausalLM
    GPTNeoXJapaneseForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration
    Gemma3nForCausalLM Gemma4ForCausalLM Gemma4ForConditionalGeneration Gemma4UnifiedForCausalLM
    Gemma4UnifiedForConditionalGeneration GemmaForCausalLM Glm4ForCausalLM Glm4MoeForCausalLM
    Glm4MoeLiteForCausalLM GlmForCausalLM GlmMoeDsaForCausalLM GotOcr2ForConditionalGeneration
    GptOssForCausalLM GraniteForCausalLM GraniteMoeForCausalLM GraniteMoeHybridForCausalLM
    GraniteMoeSWAForCausalLM GraniteMoeSharedForCausalLM GraniteSWAForCausalLM GteForMaskedLM
    HYV3ForCausalLM HYV4ForCausalLM HeliumForCausalLM HrmTextForCausalLM HunYuanDenseV1ForCausalLM
    HunYuanMoEV1ForCausalLM HyperCLOVAXForCausalLM IBertForMaskedLM Inkling2ForCausalLM
    Inkling2LoopForCausalLM InklingForCausalLM Jais2ForCausalLM JambaForCausalLM JetMoeForCausalLM
    JinaEmbeddingsV3ForMaskedLM KimiLinearForCausalLM Kolibri1ForCausalLM LagunaForCausalLM
    LaraMiniForCausalLM LayoutLMForMaskedLM Lfm2ForCausalLM Lfm2MoeForCausalLM Lfm3ForCausalLM
    Llama4ForCausalLM LlamaForCausalLM LongcatFlashForCausalLM LongformerForMaskedLM
    MPNetForMaskedLM Mamba2ForCausalLM MambaForCausalLM MegatronBertForCausalLM
    MegatronBertForMaskedLM MellumForCausalLM MiMoV2FlashForCausalLM MiniCPM3ForCausalLM
    MiniCPM5MoeForCausalLM MiniMaxForCausalLM MiniMaxM2ForCausalLM MiniMaxM3VLForCausalLM
    Ministral3ForCausalLM MinistralForCausalLM MistralForCausalLM MixtralForCausalLM
    MllamaForCausalLM ModernBertDecoderForCausalLM ModernBertForMaskedLM ModernVBertForMaskedLM
    MoshiForCausalLM MossTranscribeDiarizeForConditionalGeneration MptForCausalLM MraForMaskedLM
    NanoChatForCausalLM NemotronForCausalLM NemotronHForCausalLM NeoMMEForMaskedLM
    NomicBertForMaskedLM NystromformerForMaskedLM OPTForCausalLM Olmo2ForCausalLM Olmo3ForCausalLM
    OlmoForCausalLM OlmoHybridForCausalLM OlmoeForCausalLM OpenAIGPTLMHeadModel PersimmonForCausalLM
    Phi3ForCausalLM Phi4MultimodalForCausalLM PhiForCausalLM PhimoeForCausalLM Qwen2ForCausalLM
    Qwen2MoeForCausalLM Qwen3ForCausalLM Qwen3MoeForCausalLM Qwen3NextForCausalLM Qwen3_5ForCausalLM
    Qwen3_5MoeForCausalLM Qwen4ExpForCausalLM Qwen4ForCausalLM Qwen4MoeForCausalLM
    ReformerForMaskedLM ReformerModelWithLMHead RemBertForCausalLM RemBertForMaskedLM
    RoCBertForCausalLM RoCBertForMaskedLM RoFormerForCausalLM RoFormerForMaskedLM RobertaForCausalLM
    RobertaForMaskedLM RobertaPreLayerNormForCausalLM RobertaPreLayerNormForMaskedLM RwkvForCausalLM
    SeedOssForCausalLM SmolLM3ForCausalLM SolarOpenForCausalLM SqueezeBertForMaskedLM
    StableLmForCausalLM Starcoder2ForCausalLM TapasForMaskedLM UltraVBertForMaskedLM
    UltrabertForMaskedLM VaultGemmaForCausalLM XGLMForCausalLM XLMRobertaForCausalLM
    XLMRobertaForMaskedLM XLMRobertaXLForCausalLM XLMRobertaXLForMaskedLM XmodForCausalLM
    XmodForMaskedLM YosoForMaskedLM YoutuForCausalLM Zamba2ForCausalLM ZayaForCausalLM
    xLSTMForCausalLM
"""
BODIES, LANGUAGE_HEADS = frozenset(_BODIES.split()), frozenset(_LANGUAGE_HEADS.split())

_NEXT_TOKEN = ("ForCausalLM", "LMHeadModel")
_EACH_TOKEN = (*_NEXT_TOKEN, "ForMaskedLM", "ForTokenClassification")
_SEQUENCE = "ForSequenceClassification"


def body_of(model: Any) -> Any:
    """A body is its own. Some classes have a `base_model` that is the head model itself."""
    children = map(uncompiled, model.children())
    return next((child for child in children if isinstance(child, PreTrainedModel)), model)


def uncompiled(module: Any) -> Any:
    return module._modules.get("_orig_mod", module)


def is_among(model: Any, names: frozenset[str]) -> bool:
    return own_class(model).__name__ in names and _is_stock(model)


def has_known_task(model: Any) -> bool:
    return own_class(model).__name__.endswith((*_EACH_TOKEN, _SEQUENCE)) and _is_stock(model)


def labels_each_token(model: Any) -> bool:
    return own_class(model).__name__.endswith(_EACH_TOKEN)


def predicts_next_token(model: Any) -> bool:
    return bool(model.can_generate())


def passes_options_to_loss(model: Any) -> bool:
    """Whether `shift_labels` and `ignore_index` count. Older code builds its own cross-entropy."""
    return _forward_reads(model, "loss_function")


def pools_last_token(model: Any) -> bool:
    return own_class(model).__name__.endswith(_SEQUENCE) and _forward_reads(model, "pad_token_id")


def pools_first_token(model: Any) -> bool:
    classifies = own_class(model).__name__.endswith(_SEQUENCE) and not pools_last_token(model)
    return classifies or getattr(body_of(model), "pooler", None) is not None


def _forward_reads(model: Any, attribute: str) -> bool:
    return attribute in inspect.unwrap(_stock_class(model).forward).__code__.co_names


def _stock_class(model: Any) -> Any:
    """Without the subclasses that FSDP2 and torchmask make, which keep the name."""
    name = own_class(model).__name__
    return [kind for kind in type(model).__mro__ if kind.__name__ == name][-1]


def _is_stock(model: Any) -> bool:
    is_own = own_class(model).__module__.startswith("transformers.models.")
    return is_own and comes_from_transformers(_stock_class(model).forward)
