"""What the decoder needs to know about a model, read from its config.json."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from spillgate.engine.checkpoints.hub import read_json
from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.checkpoints.schemes import declared_quantization, read_scheme
from spillgate.engine.errors import StartupError
from spillgate.engine.models.compression import CompressionSpec, StreamsSpec
from spillgate.engine.models.families import ALIASES, FAMILIES, ONCE_ON_FALLBACK, RESTATED
from spillgate.engine.models.families.common import FULL, SLIDING, head_size, rope
from spillgate.engine.models.ngrams import EngramSpec
from spillgate.engine.models.parts import (
    AttentionGroup,
    CacheSpec,
    ExpertsSpec,
    LayerSpec,
    LongRope,
    MtpSpec,
    RecurrenceSpec,
    Role,
    Sparsity,
    Window,
    require_one_of,
)
from spillgate.engine.models.parts import NotNativeError as NotNativeError
from spillgate.engine.models.plain_config import read_plain_config
from spillgate.engine.models.sharding import WHOLE, Mesh, RankInfo
from spillgate.kernels.shapes import AttentionKind
from spillgate.kernels.types import Activation, MlaShape, Rotary

_MORE_PER_LAYER = dict.fromkeys(["gemma4_text", "gemma4_unified_text"], ("num_key_value_heads", "head_dim"))


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    native: ClassVar[bool] = True  # whether our decoder runs it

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
    qk_norm_spans_heads: bool = False  # one norm over all of a token's queries, and one over all its keys
    value_norm: bool = False  # it has no weights
    value_size: int = 0  # of a head, if the family states it
    value_scale: float = 1.0
    query_ramp: tuple[float, int] = 0.0, 1  # as in `Rotary`, for layers without a window
    long_rope: LongRope | None = None
    rope_axes: tuple[int, ...] = ()  # as in `Rotary`
    squared_relu: bool = False  # is the activation of MLPs and experts, which then have no gate
    layer_scales: bool = False  # each layer ends by multiplying the residual stream by a stored number
    layer_input_size: int = 0  # of a further embedding for each layer
    norm_offset: float = 0.0  # added to the norms' stored weights
    output_norms: bool = False  # each block's update is normed too
    sinks: bool = False
    attention_gates: int = 0  # so many sigmoids of the token scale what each head has attended to
    overflows_float16: bool = False
    # These go by the layer's number, and list only what is not full attention or SiLU.
    windows: Mapping[int, Window] = field(default_factory=dict)
    activations: Mapping[int, Activation] = field(default_factory=dict)  # of dense MLPs and shared experts
    mlp_sizes: Mapping[int, int] = field(default_factory=dict)  # where it is not `intermediate_size`
    kv_sources: Mapping[int, int] = field(default_factory=dict)  # an earlier layer, whose keys and values it reads
    without_mixer: frozenset[int] = frozenset()  # layers that are only an MLP,
    without_mlp: frozenset[int] = frozenset()  # or only a mixer
    recurrence: RecurrenceSpec | None = None
    experts: ExpertsSpec | None = None
    latent: MlaShape | None = None  # `head_size` is then that of a key's rotated part
    query_rank: int | None = None
    sparsity: Sparsity | None = None
    compression: CompressionSpec | None = None  # of every layer's attention
    streams: StreamsSpec | None = None
    engram: EngramSpec | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each block's update
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    stated_attention_scale: float | None = None
    first_layer: int = 0  # an MTP layer is numbered on from its model's
    mtp: MtpSpec | None = field(default_factory=MtpSpec)  # None if its MTP layers are of a kind that we cannot run
    renames: Sequence[Rename] = ()
    keyed_as_fallback: bool = False  # its stored pages keep the names that they had on transformers' modules
    lends_embedding: bool = False  # to a drafter, so a pipeline's last stage holds it too
    shard: RankInfo = WHOLE  # with several ranks, counts of heads and inner sizes are its shares

    @property
    def mesh(self) -> Mesh:
        return self.shard.mesh

    @property
    def window(self) -> int | None:
        """The largest, if any layer has one."""
        if self.compression:
            return self.compression.window
        return max((group.window for group in self.attention_groups), default=0) or None

    @cached_property
    def layer_table(self) -> list[LayerSpec]:
        return [self._layer(number) for number in range(self.first_layer, self.first_layer + self.layers)]

    @cached_property
    def cache_groups(self) -> dict[CacheSpec, list[LayerSpec]]:
        """The layers of each, in the groups' order."""
        specs = sorted({cache for layer in self.layer_table for cache in layer.caches})
        return {cache: [layer for layer in self.layer_table if cache in layer.caches] for cache in specs}

    @cached_property
    def attention_groups(self) -> list[AttentionGroup]:
        """Those of keys and values, which compressed attention has none of."""
        return [
            AttentionGroup(cache.window, cache.heads, self.attention_scale, tuple(layer.number for layer in layers))
            for cache, layers in self.cache_groups.items()
            if cache.role is Role.ATTENTION and not self.compression
        ]

    @property
    def attention_kinds(self) -> list[AttentionKind]:
        """What each group asks of the kernels."""
        return [self._kind(group) for group in self.attention_groups]

    def rotary(self, group: AttentionGroup) -> Rotary:
        window = self.windows.get(group.layers[0])
        return window.rotary if window and window.rotary else Rotary(self.rope_frequencies, self.rope_scale)

    @property
    def selected(self) -> int | None:
        """How many tokens or entries a row attends to, if they are selected."""
        chooser = self.sparsity or (self.compression if self.selections else None)
        return chooser.selected if chooser else None

    @property
    def selections(self) -> list[int]:
        """For each hot buffer, how many layers keep rows in it: those of one selection, or one source of entries."""
        if self.compression:
            return [1] * len(self.cache_groups.get(CacheSpec(Role.ATTENTION, 0, self.heads), ()))
        if not self.sparsity:
            return []
        starts = [at for at in range(self.layers) if self.first_layer + at not in self.sparsity.sharing_layers]
        return [end - start for start, end in pairwise([*starts, self.layers])]

    @property
    def attention_scale(self) -> float:
        return float(self.stated_attention_scale or self.head_size**-0.5)

    def _kind(self, group: AttentionGroup) -> AttentionKind:
        window, rotary = self.windows.get(group.layers[0]), self.rotary(group)
        return AttentionKind(
            heads=group.heads,
            kv_heads=(window and window.kv_heads) or self.kv_heads,
            head_size=(window and window.head_size) or self.head_size,
            value_size=self.value_size,
            rotated=2 * len(rotary.frequencies),
            interleaved=rotary.interleaved,
            window=group.window,
            chunked=bool(window and window.chunked),
            sinks=self.sinks or bool(window and window.sinks),
            ramp=bool(self.query_ramp[0] and not window),
            long=self.long_rope is not None,
            axes=bool(self.rope_axes),
            shared=any(source in group.layers for source in self.kv_sources.values()),
        )

    def _layer(self, number: int) -> LayerSpec:
        is_routed = self.experts and number not in self.experts.dense_layers
        mlp: Literal["dense", "moe"] | None = None if number in self.without_mlp else "moe" if is_routed else "dense"
        if self.compression:
            return LayerSpec(number, "compressed", mlp, self.compression.caches(number, self.heads))
        if number in self.without_mixer or number in self.kv_sources:
            return LayerSpec(number, "attention" if number in self.kv_sources else None, mlp, ())
        if self.recurrence and number in self.recurrence.layers:
            return LayerSpec(number, "recurrent", mlp, (CacheSpec(Role.STATE),))
        window = self.windows.get(number)
        rows = CacheSpec(Role.ATTENTION, window.size if window else 0, (window and window.heads) or self.heads)
        selects = self.sparsity and number not in self.sparsity.sharing_layers
        caches = (rows, CacheSpec(Role.INDEX)) if selects else (rows,)
        return LayerSpec(number, "mla" if self.latent else "sparse" if self.sparsity else "attention", mlp, caches)


def load_spec(folder: Path) -> ModelSpec:
    raw = read_json(folder / "config.json")
    architecture = str((raw.get("architectures") or [f"{raw.get('model_type', '').capitalize()}ForCausalLM"])[0])
    require_one_of("architecture", architecture, *FAMILIES)
    model_type = str(raw.get("model_type", ""))  # transformers goes by it alone
    stem = model_type.removesuffix("_text").replace("_", "")
    aliased, read_as = ALIASES.get(model_type, (None, ""))
    if architecture != aliased and not architecture.replace("_", "").lower().startswith(f"{stem}for"):
        raise NotNativeError(f"{architecture} with the model type {model_type or None} is not supported")
    read_scheme(declared_quantization(folder))  # it refuses what could not be decoded
    with _blaming(folder, architecture):
        if aliased:
            config = _config_as(read_as, RESTATED[model_type](raw) if model_type in RESTATED else raw)
        else:
            config = read_plain_config(raw) or _auto_config().from_pretrained(folder, trust_remote_code=False)
        return _describe(architecture, config)


def spec_of(model_type: str, fields: dict[str, Any], folder: Path) -> ModelSpec:
    """For a drafter's layers, which are a known family's under another name."""
    architecture = f"{model_type.capitalize()}ForCausalLM"
    with _blaming(folder, architecture):
        return _describe(architecture, _config_as(model_type, fields))


def _config_as(model_type: str, fields: dict[str, Any]) -> Any:
    fields = {name: value for name, value in fields.items() if name != "model_type"}
    return _auto_config().for_model(model_type, **fields)


def _auto_config() -> Any:
    from transformers import AutoConfig  # it takes seconds, which a plain config need not wait for

    return AutoConfig


@contextmanager
def _blaming(folder: Path, architecture: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise many types
        cause = " ".join(str(error).split())
        raise StartupError(f"{folder / 'config.json'} does not describe a {architecture}: {cause}") from error


def _describe(architecture: str, whole: Any) -> ModelSpec:
    config = whole.get_text_config()
    require_one_of("is_causal", getattr(config, "is_causal", True), True)
    config, sliding = _by_kind_of_layer(config)
    fields = FAMILIES[architecture](config)
    if sliding is not config:
        sizes = sliding.num_attention_heads, sliding.num_key_value_heads, head_size(sliding)
        own = dict(zip(("heads", "kv_heads", "head_size"), sizes, strict=True))
        windows = FAMILIES[architecture](sliding).get("windows", {})
        fields["windows"] = {layer: replace(window, **own) for layer, window in windows.items()}
    if "activations" not in fields:
        require_one_of("activation", config.hidden_act, "silu", "swish")
    if "rope_frequencies" not in fields:  # such families rotate whole heads, whatever their config says
        require_one_of("partial_rotary_factor", config.rope_parameters.get("partial_rotary_factor", 1.0), 1.0)
        fields |= rope(config)
    if fields.get("recurrence") and not fields["recurrence"].layers:
        del fields["recurrence"]
    usual = {
        "architecture": architecture,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": getattr(config, "intermediate_size", None) or fields["experts"].size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": head_size(config),
        "norm_eps": fields.get("norm_eps") or config.rms_norm_eps,
        "keyed_as_fallback": architecture.startswith(ONCE_ON_FALLBACK) or "long_rope" in fields,
        "tied_embeddings": bool((whole if hasattr(whole, "tie_word_embeddings") else config).tie_word_embeddings),
        "stored_dtype": whole.dtype or config.dtype,
    }
    spec = ModelSpec(**usual | fields)
    if not (spec.attention_groups or spec.compression):
        raise NotNativeError("a model with no attention layer is not supported")
    if any(kind.heads % kind.kv_heads for kind in spec.attention_kinds):
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    return spec


def _by_kind_of_layer(config: Any) -> tuple[Any, Any]:
    """The configs of a layer of full attention, whose sizes are the spec's own, and of one with a window."""
    if not getattr(config, "is_heterogeneous", False):
        return config, config
    names = sorted(config.per_layer_attributes)
    for name in names:
        require_one_of("per-layer setting", name, "num_attention_heads", *_MORE_PER_LAYER.get(config.model_type, ()))
    layers = [(kind, config.per_layer_config[at]) for at, kind in enumerate(config.layer_types)]
    first = dict(reversed(layers))
    if any(getattr(layer, name) != getattr(first[kind], name) for kind, layer in layers for name in names):
        raise NotNativeError("layers of one type that differ in their heads are not supported")
    full = first.get(FULL, layers[0][1])
    return full, first.get(SLIDING, full)
