"""What several families are described with."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from spillgate.engine.checkpoints.naming import Rename, split
from spillgate.engine.models.parts import ExpertsSpec, NotNativeError, Window, require_one_of
from spillgate.kernels.types import Recurrent, Rotary

Fields = dict[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def require_assumed(config: Any, assumed: dict[str, object]) -> None:
    """Settings that the makers' own code reads, and that transformers takes for granted."""
    for name, value in assumed.items():
        require_one_of(name, getattr(config, name, value), value)


def rope(config: Any, layer_type: str | None = None, also: tuple[str, ...] = ()) -> Fields:
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    # The other kinds change their frequencies as a sequence grows, which cached keys cannot follow.
    require_one_of("RoPE type", settings["rope_type"], "default", "linear", "llama3", "yarn", *also)
    if settings["rope_type"] == "default":
        size = int(head_size(config) * settings.get("partial_rotary_factor", 1.0))
        frequencies, scale = 1 / settings["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # a plain config does without transformers

        frequencies, scale = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, layer_type=layer_type)
    if 2 * len(frequencies) > head_size(config):
        raise ValueError("partial_rotary_factor is more than 1")
    length = config.max_position_embeddings
    if settings["rope_type"] == "yarn" and settings.get("factor"):  # users add YaRN to a config and keep its length
        length = max(length, int(settings["original_max_position_embeddings"] * settings["factor"]))
    return {"rope_frequencies": frequencies, "rope_scale": float(scale), "context_length": length}


def rotary_of(fields: Fields) -> Rotary:
    return Rotary(fields["rope_frequencies"], fields["rope_scale"])


def unrotated(config: Any) -> Fields:
    return {"rope_frequencies": torch.empty(0), "rope_scale": 1.0, "context_length": config.max_position_embeddings}


def layers_of(kind: str, kinds: list[str]) -> tuple[int, ...]:
    """Any other layer has to be one of full attention."""
    for each in kinds:
        require_one_of("layer type", each, FULL, kind)
    return tuple(layer for layer, each in enumerate(kinds) if each == kind)


def windows_in(config: Any, layers: Iterable[int], **differences: Any) -> Fields:
    return {"windows": {layer: Window(config.sliding_window, **differences) for layer in layers}}


def windows_everywhere(config: Any) -> Fields:
    return windows_in(config, range(config.num_hidden_layers if config.sliding_window else 0))


def windows_by_type(config: Any) -> Fields:
    return windows_in(config, layers_of(SLIDING, config.layer_types))


def windows_with_own_rope(config: Any, kinds: list[str], **differences: Any) -> Fields:
    if not (layers := layers_of(SLIDING, kinds)):
        return rope(config, FULL)
    local = rope(config, SLIDING)
    windows = windows_in(config, layers, rotary=rotary_of(local), **differences)
    return (rope(config, FULL) if FULL in kinds else local) | windows


def attention_bias(config: Any) -> Fields:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def with_vision(family: Callable[[Any], Fields], *prefixes: str) -> Callable[[Any], Fields]:
    """The text model within a multimodal checkpoint."""

    def describe(config: Any) -> Fields:
        fields, moved = family(config), [Rename("^model", prefix) for prefix in prefixes]
        if "language_model.model" in prefixes:
            moved.append(Rename("^lm_head", "language_model.lm_head"))
        return fields | {"renames": [*fields.get("renames", ()), *moved]}

    return describe


def experts_everywhere(config: Any, **fields: Any) -> ExpertsSpec:
    return ExpertsSpec(
        count=config.num_local_experts, picks=config.num_experts_per_tok, size=config.intermediate_size, **fields
    )


def stacked(gate_up: str, down: str, run: int, transposed: bool = False) -> list[Rename]:
    """Two tensors hold all the experts. In the first, runs of the gate's rows take turns with the up projection's."""
    halves = split(gate_up, {"mlp.experts.*.gate_proj": run, "mlp.experts.*.up_proj": run}, transposed)
    return [*halves, Rename("mlp.experts.*.down_proj", down, transposed=transposed)]


def mamba_parts(config: Any, sizes: Recurrent) -> list[Rename]:
    """Where they lie in a Mamba-2 layer's fused modules."""
    least, most = config.time_step_limit or (0, math.inf)
    if least or most < 1e30:  # JSON has no infinity, so some write a huge number
        raise NotNativeError(f"the time_step_limit {least} to {most} is not supported")
    keys, values = sizes.key_heads * sizes.key_size, sizes.heads * sizes.value_size
    projected = {"in_proj_z": values, "in_proj_v": values, "in_proj_k": keys, "in_proj_q": keys}
    convolved = {"conv_v": values, "conv_k": keys, "conv_q": keys}
    return [*split("in_proj", projected | {"in_proj_a": sizes.heads}), *split("conv1d", convolved)]
