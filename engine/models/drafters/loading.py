"""Reads a drafter's config.json, in each of the layouts that are published, and checks that it fits the target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from spillgate.engine.checkpoints.hub import read_json
from spillgate.engine.errors import StartupError
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.drafters.base import Drafter, DraftModel
from spillgate.engine.models.drafters.dflash import BlockDrafter
from spillgate.engine.models.drafters.eagle import Eagle3, Mtp
from spillgate.engine.models.drafters.multi_layer import MultiLayerMtp
from spillgate.engine.models.drafters.streams import StreamsDSpark
from spillgate.engine.models.parts import MtpSpec
from spillgate.engine.models.sharded_spec import sharded
from spillgate.engine.models.spec import ModelSpec, load_spec, spec_of
from spillgate.engine.models.weights import Weights

# Options that would need another forward pass. Ignored, they would raise nothing and only ruin acceptance.
_UNSUPPORTED = {
    "is_neox_style": True,
    "logit_scale": 1.0,
    "use_swa": False,
    "attention_value_scale": 1.0,
    "attention_sink_bias": False,
    "use_aux_hidden_state": True,
}


@dataclass(frozen=True)
class DrafterRecipe:
    method: str
    spec: ModelSpec
    build: Callable[[Weights, Decoder], Drafter]
    usual_length: int
    longest: int | None = None  # that it was trained for, if it cannot go further


def read_drafter(folder: Path, method: str | None, target: ModelSpec, most: int | None = None) -> DrafterRecipe:
    """`most` bounds the MTP layers that are used."""
    raw = read_json(folder / "config.json")
    # The speculators format nests the layers' config; the others nest their own options.
    layers = raw.get("transformer_layer_config") or raw
    options = {**raw, **(raw.get("eagle_config") or {}), **(raw.get("dflash_config") or {})}
    found = _recognize(options)
    if not target.native and (method == "mtp" or found != "draft_model"):
        raise StartupError(
            f"a drafter for {method or found} reads our own layers' states, "
            f"and {target.architecture} would run on transformers' modules"
        )
    if target.streams and str(raw.get("model_type")).startswith("deepseek_v4"):
        return _within_deepseek_v4(folder, raw | (raw.get("text_config") or {}), method, target)
    if method == "mtp":
        spec = _fitting(load_spec(folder), target, "vocab_size", "hidden_size", "layers")
        if not spec.mtp:
            raise StartupError(f"the method mtp does not support {spec.architecture}'s MTP layers")
        if spec.mtp.counted_by and not (raw.get("text_config") or raw).get(spec.mtp.counted_by):
            raise StartupError(f"the method mtp needs a checkpoint with MTP layers ({spec.mtp.counted_by})")
        layers = min(spec.mtp.layers, most or spec.mtp.layers)
        spec = replace(spec, layers=layers, first_layer=target.layers, recurrence=None)
        if len(spec.attention_groups) > 1:
            raise StartupError("MTP layers of which only some have windows need mtp_layers 1")
        return DrafterRecipe("mtp", spec, partial(MultiLayerMtp if layers > 1 else Mtp, spec), max(3, layers))
    if method not in (None, found) and {method, found} != {"dflash", "dspark"}:
        raise StartupError(f"the method is {method}, but {folder} holds a drafter for {found}")
    if found == "draft_model":
        spec = _fitting(load_spec(folder), target, "vocab_size")
        if spec.compression:
            raise StartupError("a draft model with compressed attention is not supported")
        if spec.recurrence or len(spec.attention_groups) > 1:
            kind = "recurrent layers" if spec.recurrence else "sliding windows in only some layers"
            raise StartupError(f"a draft model with {kind} is not supported")
        return DrafterRecipe(found, spec, lambda weights, _: DraftModel(spec, weights), usual_length=7)

    for name, supported in _UNSUPPORTED.items():
        if options.get(name) not in (None, supported):
            raise StartupError(f"drafters with {name} = {options[name]} are not supported")
    if "sliding_attention" in (layers.get("layer_types") or ()) or (folder / "mask_embedding.pt").exists():
        raise StartupError("drafters with sliding-window layers, or with a pickled mask embedding, are not supported")
    family = "qwen3" if found != "eagle3" or layers.get("model_type") == "qwen3" else "llama"
    theta = {} if found == "eagle3" or "rope_parameters" in layers else {"rope_theta": 1e6}
    spec = _fitting(spec_of(family, theta | layers, folder), target, "vocab_size")
    if (width := options.get("target_hidden_size") or spec.hidden_size) != target.hidden_size:
        raise StartupError(f"the drafter reads states of width {width}, but the model's are {target.hidden_size} wide")
    aux_layers = _aux_layers(found, options, target)
    if found == "eagle3":
        if spec.layers != 1:
            raise StartupError(f"an EAGLE-3 head of {spec.layers} layers is not supported")
        return DrafterRecipe(found, spec, partial(Eagle3, spec, aux_layers=aux_layers, options=options), usual_length=5)

    _require_mask_token(options, target)
    options.setdefault("sample_from_anchor", found == "dspark")
    longest = options.get("block_size", 16) - (not options["sample_from_anchor"])
    return DrafterRecipe(
        found, spec, partial(BlockDrafter, spec, aux_layers=aux_layers, options=options), longest, longest
    )


def _within_deepseek_v4(folder: Path, raw: dict[str, Any], method: str | None, target: ModelSpec) -> DrafterRecipe:
    spec = _fitting(load_spec(folder), target, "vocab_size", "hidden_size", "layers", "streams")
    assert spec.streams and spec.compression and spec.experts
    lagged, block, count = spec.streams.lagged, raw.get("dspark_block_size"), raw.get("num_nextn_predict_layers")
    found = "dspark" if block else "mtp" if count and not lagged else None
    if not found or method not in (None, found):
        holds = f"a drafter for {found}" if found else "no drafter (num_nextn_predict_layers, dspark_block_size)"
        raise StartupError(f"the method is {method or 'left open'}, but {folder} holds {holds}")
    own = partial(replace, spec, first_layer=target.layers, engram=None)
    if not block:
        layer = own(layers=1, mtp=MtpSpec())
        return DrafterRecipe(found, layer, partial(MultiLayerMtp, layer), usual_length=3)

    # V4.1 names the layers whose input is read, and V4 those whose output is.
    taps = [layer + (not lagged) for layer in raw.get("dspark_target_layer_ids") or ()]
    aux_layers = _aux_layers(found, {"aux_hidden_state_layer_ids": taps}, target)
    options = {"mask_token_id": raw.get("dspark_noise_token_id"), "markov_rank": raw.get("dspark_markov_rank")}
    _require_mask_token(options, target)
    layers, clamp = raw.get("n_mtp_layers") or (lagged and count) or 3, spec.activations.get(0)
    routed = raw.get("dspark_n_routed_experts") or spec.experts.count
    picks = raw.get("dspark_num_experts_per_tok") or spec.experts.picks
    sizes = block, layers, options["markov_rank"], routed, picks
    if not all(type(size) is int and size > 0 for size in sizes) or picks > routed:
        raise StartupError("config.json's dspark_ sizes must be positive integers, with no more picks than experts")
    activations = dict.fromkeys(range(target.layers + layers), clamp) if clamp else {}
    experts = replace(spec.experts, count=routed, picks=picks, activations=activations)
    compression = replace(spec.compression, window=spec.compression.window + block)
    spec = own(layers=layers, compression=compression, experts=experts, activations=activations)
    build = partial(StreamsDSpark, spec, aux_layers=aux_layers, options=options | {"sample_from_anchor": True})
    return DrafterRecipe(found, spec, build, block, block)


def _require_mask_token(options: dict[str, Any], target: ModelSpec) -> None:
    if options.get("mask_token_id") not in range(target.vocab_size):
        raise StartupError(f"the drafter's mask_token_id, {options.get('mask_token_id')}, is not in the vocabulary")


def _recognize(options: dict[str, Any]) -> str:
    names = f"{options.get('speculators_model_type')} {options.get('architectures')}".lower()
    if "dspark" in names or options.get("markov_rank"):
        return "dspark"
    if "dflash" in names or "dflash_config" in options:
        return "dflash"
    return "eagle3" if "eagle3" in names or "draft_vocab_size" in options else "draft_model"


def _aux_layers(method: str, options: dict[str, Any], target: ModelSpec) -> tuple[int, ...]:
    """As the layers whose input is read. `target_layer_ids` names the layers whose output is."""
    aux_layers = options.get("eagle_aux_hidden_state_layer_ids") or options.get("aux_hidden_state_layer_ids")
    aux_layers = aux_layers or [layer + 1 for layer in options.get("target_layer_ids") or ()]
    if not aux_layers and method == "eagle3":
        aux_layers = [2, target.layers // 2, target.layers - 3]
    if not aux_layers or not all(0 <= layer <= target.layers for layer in aux_layers):
        raise StartupError(
            f"the drafter reads the inputs of layers {aux_layers}, but the model has {target.layers} layers"
        )
    return tuple(aux_layers)


def _fitting(spec: ModelSpec, target: ModelSpec, *names: str) -> ModelSpec:
    for name in names:
        if (ours := getattr(spec, name)) != (theirs := getattr(target, name)):
            raise StartupError(f"the drafter's {name} is {ours}, but the model's is {theirs}")
    return sharded(spec, target.shard)
