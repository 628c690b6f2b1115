"""What the decoder needs to know about a model, read from its config.json."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from spillgate.engine.checkpoints.hub import read_json
from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.checkpoints.schemes import declared_quantization, read_scheme
from spillgate.engine.errors import StartupError
from spillgate.engine.models.families import ALIASES, FAMILIES
from spillgate.engine.models.families.common import head_size, rope
from spillgate.engine.models.parts import (
    AttentionGroup,
    CacheSpec,
    ExpertsSpec,
    LayerSpec,
    MtpSpec,
    RecurrenceSpec,
    Role,
    Sparsity,
    Window,
    require_one_of,
)
from spillgate.engine.models.parts import NotNativeError as NotNativeError
from spillgate.engine.models.plain_config import read_plain_config
from spillgate.engine.models.sharding import WHOLE, RankInfo
from spillgate.kernels.blocks import MXFP4
from spillgate.kernels.shapes import AttentionKind
from spillgate.kernels.types import Activation, MlaShape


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
    norm_offset: float = 0.0  # added to the norms' stored weights
    output_norms: bool = False  # each block's update is normed too
    sinks: bool = False
    attention_gates: int = 0  # so many sigmoids of the token scale what each head has attended to
    overflows_float16: bool = False
    mxfp4: bool = False  # the experts are published that way
    # These go by the layer's number, and list only what is not full attention or SiLU.
    windows: Mapping[int, Window] = field(default_factory=dict)
    activations: Mapping[int, Activation] = field(default_factory=dict)  # of dense MLPs and shared experts
    recurrence: RecurrenceSpec | None = None
    experts: ExpertsSpec | None = None
    latent: MlaShape | None = None  # `head_size` is then that of a key's rotated part
    query_rank: int | None = None
    sparsity: Sparsity | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each block's update
    logit_scale: float = 1.0
    stated_attention_scale: float | None = None
    first_layer: int = 0  # an MTP layer is numbered on from its model's
    mtp: MtpSpec | None = field(default_factory=MtpSpec)  # None if its MTP layers are of a kind that we cannot run
    renames: Sequence[Rename] = ()
    shard: RankInfo = WHOLE  # with several ranks, counts of heads and inner sizes are its shares

    @property
    def window(self) -> int | None:
        """The largest, if any layer has one."""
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
        return [
            AttentionGroup(cache.window, cache.heads, self.attention_scale, tuple(layer.number for layer in layers))
            for cache, layers in self.cache_groups.items()
            if cache.role is Role.ATTENTION
        ]

    @property
    def attention_kinds(self) -> list[AttentionKind]:
        """What each group asks of the kernels."""
        kind = partial(AttentionKind, kv_heads=self.kv_heads, head_size=self.head_size, sinks=self.sinks)
        return [
            kind(heads=group.heads, rotated=2 * len(self.frequencies(group)), window=group.window)
            for group in self.attention_groups
        ]

    def frequencies(self, group: AttentionGroup) -> Tensor:
        """Those of its RoPE."""
        window = self.windows.get(group.layers[0])
        return window.rotary.frequencies if window and window.rotary else self.rope_frequencies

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

    def _layer(self, number: int) -> LayerSpec:
        mlp: Literal["dense", "moe"] = "moe" if self.experts and number not in self.experts.dense_layers else "dense"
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
    mxfp4 = any(encoding.form == MXFP4 for _, encoding in read_scheme(declared_quantization(folder)).rules)
    with _blaming(folder, architecture):
        if aliased:
            config = _config_as(read_as, raw)
        else:
            config = read_plain_config(raw) or _auto_config().from_pretrained(folder, trust_remote_code=False)
        return replace(_describe(architecture, config), mxfp4=mxfp4)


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
    if getattr(config, "is_heterogeneous", False):  # the spec's own sizes are those of full attention
        for name in sorted(config.per_layer_attributes):
            require_one_of("per-layer setting", name, "num_attention_heads")
        kinds = config.layer_types
        config = config.per_layer_config[kinds.index("full_attention") if "full_attention" in kinds else 0]
    fields = FAMILIES[architecture](config)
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
        "norm_eps": config.rms_norm_eps,
        "tied_embeddings": bool((whole if hasattr(whole, "tie_word_embeddings") else config).tie_word_embeddings),
        "stored_dtype": whole.dtype or config.dtype,
    }
    spec = ModelSpec(**usual | fields)
    if not spec.attention_groups:
        raise NotNativeError("a model with no attention layer is not supported")
    if any(group.heads % spec.kv_heads for group in spec.attention_groups):
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    return spec
