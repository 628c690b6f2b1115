"""What sets each family apart: a function from its transformers config to the fields of its `ModelSpec`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from spillgate.engine.models.families.common import Fields, windows_by_type, with_vision
from spillgate.engine.models.families.deepseek import deepseek, glm4_moe, indexed, mimo_v2, resaved_kimi
from spillgate.engine.models.families.deepseek_v4 import deepseek_v4, deepseek_v41, v41_as_v4
from spillgate.engine.models.families.gemma import gemma3, gemma4
from spillgate.engine.models.families.granite import granite, granite_hybrid, granite_moe
from spillgate.engine.models.families.llama import gpt_oss, llama, llama4, minimax_m2, mistral, mixtral, phi3
from spillgate.engine.models.families.nemotron import nemotron_h
from spillgate.engine.models.families.qwen import mimo, qwen2, qwen3, qwen3_moe, qwen3_vl_moe, qwen_hybrid, with_axes
from spillgate.engine.models.families.step import step

# Where a multimodal checkpoint has its text model.
_NEW, _OLD = "model.language_model", "language_model.model"

FAMILIES: dict[str, Callable[[Any], Fields]] = {
    "LlamaForCausalLM": llama,
    "Llama4ForCausalLM": llama4,
    "Llama4ForConditionalGeneration": with_vision(llama4, _OLD),
    "Idefics3ForConditionalGeneration": with_vision(llama, "model.text_model"),
    "SmolVLMForConditionalGeneration": with_vision(llama, "model.text_model"),
    "MistralForCausalLM": mistral,
    "MixtralForCausalLM": mixtral,
    "MiniMaxM2ForCausalLM": minimax_m2,
    "Phi3ForCausalLM": phi3,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": lambda config: qwen3(config) | windows_by_type(config),
    "Qwen3MoeForCausalLM": qwen3_moe,
    "Qwen3VLForConditionalGeneration": with_vision(with_axes(qwen3, 24, 20, 20), _NEW),
    "Qwen3VLMoeForConditionalGeneration": with_vision(with_axes(qwen3_vl_moe, 24, 20, 20), _NEW),
    "Qwen3NextForCausalLM": partial(qwen_hybrid, by_key_head=True),
    "Qwen3_5ForCausalLM": with_vision(qwen_hybrid, _NEW),
    "Qwen3_5ForConditionalGeneration": with_vision(with_axes(qwen_hybrid, 11, 11, 10), _NEW),
    "Qwen3_5MoeForCausalLM": with_vision(qwen_hybrid, _NEW),
    "Qwen3_5MoeForConditionalGeneration": with_vision(with_axes(qwen_hybrid, 11, 11, 10), _NEW),
    "MiMoForCausalLM": mimo,
    "MiMoV2FlashForCausalLM": mimo_v2,
    "Gemma3ForCausalLM": gemma3,
    "Gemma3ForConditionalGeneration": with_vision(gemma3, _OLD, _NEW),
    "Gemma4ForCausalLM": gemma4,
    "Gemma4ForConditionalGeneration": with_vision(gemma4, _NEW),
    "Gemma4UnifiedForCausalLM": gemma4,
    "Gemma4UnifiedForConditionalGeneration": with_vision(gemma4, _NEW),
    "GptOssForCausalLM": gpt_oss,
    "GraniteForCausalLM": granite,
    "GraniteMoeForCausalLM": granite_moe,
    "GraniteMoeHybridForCausalLM": granite_hybrid,
    "NemotronHForCausalLM": nemotron_h,
    "Step3p5ForCausalLM": step,
    "Step3p7ForConditionalGeneration": with_vision(step, _NEW),
    "DeepseekV3ForCausalLM": deepseek,
    "DeepseekV32ForCausalLM": partial(indexed, interleaved=False),
    "DeepseekV4ForCausalLM": deepseek_v4,
    "DeepseekV41ForCausalLM": deepseek_v41,
    "KimiK25ForConditionalGeneration": with_vision(deepseek, _OLD, _NEW),
    "Kimi_K25ForConditionalGeneration": with_vision(resaved_kimi, _OLD, _NEW),
    "Glm4MoeForCausalLM": glm4_moe,
    "Glm4MoeLiteForCausalLM": deepseek,
    "GlmMoeDsaForCausalLM": partial(indexed, interleaved=True),
}
# Model types that transformers lacks, with the architecture that they are published under and the type that reads them.
ALIASES = {"kimi_k2": ("DeepseekV3ForCausalLM", "deepseek_v3"), "mimo": ("MiMoForCausalLM", "qwen2")}
ALIASES["deepseek_v41"] = "DeepseekV41ForCausalLM", "deepseek_v4"
RESTATED = {"deepseek_v41": v41_as_v4}  # those whose fields that type needs put otherwise
# The beginnings of the architectures that ran on transformers' modules before, whose pages mean the same on ours.
ONCE_ON_FALLBACK = "Gemma4", "Glm4MoeFor", "GraniteFor", "Idefics3", "SmolVLM", "MiniMaxM2For", "Qwen3VL"
# Those whose pages were laid out otherwise there. With a disk tier they stay there, so that its pages stay hits.
STORED_BY_FALLBACK = "Glm4MoeLite", "KimiK25", "MiMoV2Flash"
STORED_BY_ONE_MTP_LAYER = "Step3p"  # likewise: a hit needs the pages of the layers that draft
