"""What the decoder needs to know about a model, read from its config.json. A family is one row of FAMILIES."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from spillgate.engine.errors import StartupError
from spillgate.engine.hub import read_json
from spillgate.engine.models.schemes import read_scheme
from spillgate.kernels.interface import Indexer, Latent


@dataclass(frozen=True)
class ExpertNames:
    """What a family's checkpoints call the modules of a mixture of experts."""

    block: str = "mlp"
    router: str = "gate"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    stacked: bool = False  # one tensor holds all the experts' matrices


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """The routing's fields are those of the kernels' `Router`."""

    count: int
    picks: int  # by each token
    size: int
    shared_size: int = 0  # of the experts that every token passes through, side by side
    dense_layers: frozenset[int] = frozenset()
    names: ExpertNames = ExpertNames()
    sigmoid: bool = False
    biased: bool = False
    groups: int = 1
    open_groups: int = 1
    normalize: bool = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.open_groups <= self.groups or self.count % self.groups or self.count < 2 * self.groups:
            raise ValueError(f"{self.count} experts do not make {self.groups} groups with {self.open_groups} open")
        if not 0 < self.picks <= (available := self.count // self.groups * self.open_groups):
            raise ValueError(f"a token cannot pick {self.picks} experts out of {available}")


@dataclass(frozen=True, kw_only=True)
class Sparsity:
    """Each token attends to only so many others. An indexer selects them, or else summaries of the keys do."""

    selected: int
    indexer: Indexer | None = None
    sharing_layers: frozenset[int] = frozenset()  # these use the selection of the layer before
    leading: int = 0  # tokens that are always selected, like
    recent: int = 0  # these


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope_frequencies: Tensor
    rope_scale: float
    context_length: int
    tied_embeddings: bool
    stored_dtype: torch.dtype | None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None  # some layers attend to only this many tokens
    experts: ExpertsSpec | None = None
    latent: Latent | None = None  # `head_size` is then that of a key's rotated part
    query_rank: int | None = None
    sparsity: Sparsity | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each block's update
    logit_scale: float = 1.0
    stated_attention_scale: float | None = None
    first_layer: int = 0  # an MTP layer is numbered on from its model's

    @property
    def selections(self) -> list[int]:
        """For each layer that selects, how many layers use its selection."""
        if not self.sparsity:
            return []
        starts = [at for at in range(self.layers) if self.first_layer + at not in self.sparsity.sharing_layers]
        return [end - start for start, end in pairwise([*starts, self.layers])]

    @property
    def attention_scale(self) -> float:
        return float(self.stated_attention_scale or self.head_size**-0.5)


def _attention_bias(config: Any) -> dict[str, bool]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _qwen_window(config: Any) -> int | None:
    return config.sliding_window if "sliding_attention" in config.layer_types else None


def _qwen3_moe(config: Any) -> dict[str, Any]:
    layers = range(config.num_hidden_layers)
    dense = {layer for layer in layers if (layer + 1) % config.decoder_sparse_step}.union(config.mlp_only_layers)
    experts = ExpertsSpec(
        count=config.num_experts,
        picks=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        dense_layers=frozenset(dense),
        normalize=bool(config.norm_topk_prob),
    )
    return {**_attention_bias(config), "qk_norm": True, "window": config.sliding_window, "experts": experts}


def _experts_everywhere(config: Any, names: ExpertNames) -> ExpertsSpec:
    return ExpertsSpec(
        count=config.num_local_experts, picks=config.num_experts_per_tok, size=config.intermediate_size, names=names
    )


def _mixtral(config: Any) -> dict[str, Any]:
    names = ExpertNames("block_sparse_moe", "gate", ("w1", "w3"), "w2")
    return {"window": config.sliding_window, "experts": _experts_everywhere(config, names)}


def _granite_moe(config: Any) -> dict[str, Any]:
    names = ExpertNames("block_sparse_moe", "router.layer", ("input_linear",), "output_linear", stacked=True)
    return _attention_bias(config) | {
        "experts": _experts_everywhere(config, names),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": 1 / config.logits_scaling,
        "stated_attention_scale": config.attention_multiplier,
    }


def deepseek_experts(config: Any) -> ExpertsSpec:
    """DeepSeek-V3's routing and shared experts. GLM has them too, and may list its dense layers."""
    kinds = getattr(config, "mlp_layer_types", None) or ["dense"] * config.first_k_dense_replace
    return ExpertsSpec(
        count=config.n_routed_experts,
        picks=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        shared_size=config.moe_intermediate_size * (config.n_shared_experts or 0),
        dense_layers=frozenset(layer for layer, kind in enumerate(kinds) if kind == "dense"),
        sigmoid=True,
        biased=True,
        groups=config.n_group or 1,
        open_groups=config.topk_group or 1,
        normalize=bool(config.norm_topk_prob),
        scale=float(config.routed_scaling_factor),
    )


def _deepseek(config: Any) -> dict[str, Any]:
    rope, sizes = config.rope_parameters, (config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim)
    # With YaRN, all of a logit is scaled up, and not only its rotated part.
    stretch = math.log(max(1, rope.get("factor") or 1)) if rope["rope_type"] != "default" else 0
    gain = 1 + 0.1 * stretch * (rope.get("mscale_all_dim") or 0)
    return _attention_bias(config) | {
        "experts": deepseek_experts(config),
        "latent": Latent(config.num_attention_heads, *sizes, interleaved=getattr(config, "rope_interleave", True)),
        "query_rank": config.q_lora_rank,
        "stated_attention_scale": gain**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim),
    }


def _indexed(config: Any, interleaved: bool) -> dict[str, Any]:
    kinds = getattr(config, "indexer_types", None) or ["full"]
    if kinds[0] != "full" or not config.q_lora_rank:
        raise ValueError("the first layer needs an indexer of its own, and an indexer needs q_lora_rank")
    sparsity = Sparsity(
        selected=config.index_topk,
        indexer=Indexer(config.index_n_heads, config.index_head_dim, interleaved),
        sharing_layers=frozenset(layer for layer, kind in enumerate(kinds) if kind == "shared"),
    )
    return _deepseek(config) | {"sparsity": sparsity}


# What sets each family apart, given its transformers config.
FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "LlamaForCausalLM": lambda config: {**_attention_bias(config), "mlp_bias": config.mlp_bias},
    "MistralForCausalLM": lambda config: {"window": config.sliding_window},
    "Qwen2ForCausalLM": lambda config: {"qkv_bias": True, "window": _qwen_window(config)},
    "Qwen3ForCausalLM": lambda config: {**_attention_bias(config), "qk_norm": True, "window": _qwen_window(config)},
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "MixtralForCausalLM": _mixtral,
    "GraniteMoeForCausalLM": _granite_moe,
    "DeepseekV3ForCausalLM": _deepseek,
    "DeepseekV32ForCausalLM": lambda config: _indexed(config, interleaved=False),
    "GlmMoeDsaForCausalLM": lambda config: _indexed(config, interleaved=True),
}

# The other kinds change their frequencies as a sequence grows, which cached keys cannot follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def load_spec(folder: Path) -> ModelSpec:
    raw = read_json(folder / "config.json")
    architecture = str((raw.get("architectures") or [f"{raw.get('model_type', '').capitalize()}ForCausalLM"])[0])
    _require_one_of("architecture", architecture, tuple(FAMILIES))
    read_scheme(raw)
    with _blaming(folder, architecture):
        return _describe(architecture, AutoConfig.from_pretrained(folder, trust_remote_code=False))


def spec_of(model_type: str, fields: dict[str, Any], folder: Path) -> ModelSpec:
    """For a drafter's layers, which are a known family's under another name."""
    architecture = f"{model_type.capitalize()}ForCausalLM"
    with _blaming(folder, architecture):
        fields = {name: value for name, value in fields.items() if name != "model_type"}
        return _describe(architecture, AutoConfig.for_model(model_type, **fields))


@contextmanager
def _blaming(folder: Path, architecture: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise many types
        cause = " ".join(str(error).split())
        raise StartupError(f"{folder / 'config.json'} does not describe a {architecture}: {cause}") from error


def _describe(architecture: str, config: Any) -> ModelSpec:
    rope = config.rope_parameters
    _require_one_of("activation", config.hidden_act, ("silu", "swish"))
    _require_one_of("RoPE type", rope["rope_type"], ROPE_TYPES)
    _require_one_of("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), (1.0,))
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")

    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    context_length = config.max_position_embeddings
    if rope["rope_type"] == "yarn" and rope.get("factor"):  # users add YaRN to a config and leave the old length
        context_length = max(context_length, int(rope["original_max_position_embeddings"] * rope["factor"]))

    return ModelSpec(
        architecture=architecture,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        norm_eps=config.rms_norm_eps,
        rope_frequencies=frequencies,
        rope_scale=float(scale),
        context_length=context_length,
        tied_embeddings=config.tie_word_embeddings,
        stored_dtype=config.dtype,
        **FAMILIES[architecture](config),
    )


def _require_one_of(what: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise StartupError(f"the {what} {value} is not supported; these are: {', '.join(map(str, supported))}")
