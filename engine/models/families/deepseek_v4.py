"""DeepSeek-V4 and V4.1."""

import math
from typing import Any

from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.models.compression import CandidateBlocks, CompressionSpec, StreamsSpec
from spillgate.engine.models.families.common import SLIDING, Fields, require_assumed, rope
from spillgate.engine.models.ngrams import engram_spec
from spillgate.engine.models.parts import ExpertsSpec, NotNativeError, require_one_of
from spillgate.kernels.streams import MOST_STREAMS
from spillgate.kernels.types import Activation

# To the published names. The first two are not needed for what transformers saves.
_RENAMES = [
    Rename("attn.norm", "attn.kv_norm"),
    *(Rename(f"hc_head.hc_{part}", f"hc_head_{part}") for part in ("fn", "base", "scale")),
    Rename("mlp", "ffn"),
    Rename("gate_proj", "w1"),
    Rename("up_proj", "w3"),
    Rename("down_proj", "w2"),
    Rename("e_score_correction_bias", "bias"),
    Rename("embed_tokens", "embed"),
    Rename("^lm_head", "head"),
    Rename("^model.", ""),
]


def deepseek_v4(config: Any) -> Fields:
    ratios = {layer: config.compress_rates[kind] for layer, kind in enumerate(config.layer_types) if kind != SLIDING}
    indexers = tuple(layer for layer in ratios if config.layer_types[layer] == "compressed_sparse_attention")
    if 1 in ratios.values():
        raise NotNativeError("a compression rate of 1 is not supported")
    own = {"ratios": ratios, "sources": tuple(ratios), "indexers": indexers, "overlaps": True, "norms_queries": True}
    return _describe(config, own, lagged=False)


def deepseek_v41(config: Any) -> Fields:
    ratios = {layer: ratio for layer, ratio in enumerate(config.ratios[: config.num_hidden_layers]) if ratio}
    sources, indexers = (tuple(sorted({*each})) for each in (config.kv_source_layer_ids, config.index_source_layer_ids))
    if not {*sources} <= {*indexers} <= {*ratios}:
        raise ValueError("each of kv_source_layer_ids must be in index_source_layer_ids, and those have a ratio")
    for layer, ratio in ratios.items():
        if ratios.get(max((source for source in sources if source <= layer), default=-1)) != ratio:
            raise ValueError(f"layer {layer} must follow one of kv_source_layer_ids that has its ratio of {ratio}")
    candidates = None
    first = getattr(config, "candidate_source_layer_id", None)
    if first is not None and first >= 0 and getattr(config, "candidate_topk_blocks", 0):
        candidates = CandidateBlocks(first, config.candidate_topk_blocks, config.candidate_block_size)
        if first not in indexers or first < sources[-1]:
            raise ValueError("candidate_source_layer_id must be an indexer over the last of kv_source_layer_ids")
        if candidates.size.bit_count() != 1 or (candidates.count - 1) * candidates.size + 1 < config.index_topk:
            raise NotNativeError("candidate blocks must have a power of two of entries, and hold index_topk of them")
    # Engram's rows are fetched for a whole step, so it must come before the layers that skip some.
    skips = sources and max(getattr(config, "engram_layer_ids", None) or [0]) <= sources[-1]
    own: Fields = {"ratios": ratios, "sources": sources, "indexers": indexers, "candidates": candidates}
    own |= {"norms_queries": False, "trained_rounded": True, "tail_from": sources[-1] if skips else None}
    return _describe(config, own, lagged=True) | {"engram": engram_spec(config)}


def v41_as_v4(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers lacks V4.1. V4's config reads all of it but the ratios, which it takes for kinds of layers."""
    fields = raw | (raw.get("text_config") or {})
    kept = {name: value for name, value in fields.items() if name not in ("text_config", "vision_config")}
    unlayered = {"layer_types": [SLIDING] * fields["num_hidden_layers"], "compress_ratios": None}
    return {"num_hash_layers": 0} | kept | unlayered | {"ratios": fields["compress_ratios"]}


def _check_sizes(config: Any, rotated: int) -> None:
    """Kernels take these on trust."""
    for name in "sliding_window", "o_groups", "index_topk", "index_n_heads", "hc_mult", "hc_sinkhorn_iters":
        if getattr(config, name) < 1:
            raise ValueError(f"{name} must be positive")
    if config.num_attention_heads % config.o_groups or rotated > min(config.head_dim, config.index_head_dim):
        raise ValueError("o_groups must divide num_attention_heads, and qk_rope_head_dim fit in every head")
    if config.hc_mult > MOST_STREAMS:
        raise NotNativeError(f"an hc_mult above {MOST_STREAMS} is not supported")


def _describe(config: Any, own: Fields, lagged: bool) -> Fields:
    assumed = {"scoring_func": "sqrtsoftplus", "num_key_value_heads": 1, "attention_bias": False, "mlp_bias": False}
    require_assumed(config, assumed | {"gate_temp": 1.0, "n_shared_experts": 1})
    require_one_of("activation", config.hidden_act, "silu", "swish")
    if any(ratio.bit_count() != 1 for ratio in own["ratios"].values()):
        raise NotNativeError("compression ratios that are no powers of two are not supported")
    main, compress = rope(config, "main"), rope(config, "compress")
    _check_sizes(config, 2 * len(main["rope_frequencies"]))
    require_one_of("RoPE's attention factor", max(main["rope_scale"], compress["rope_scale"]), 1.0)
    compression = CompressionSpec(
        window=config.sliding_window,
        groups=config.o_groups,
        output_rank=config.o_lora_rank,
        frequencies=compress["rope_frequencies"],
        selected=config.index_topk,
        index_heads=config.index_n_heads,
        index_size=config.index_head_dim,
        **own,
    )
    # The gate is clamped before the SiLU, which only rises from there on, so a ceiling does the same.
    limit, layers = config.swiglu_limit, range(config.num_hidden_layers + config.num_nextn_predict_layers)
    activations = (
        dict.fromkeys(layers, Activation(ceiling=limit / (1 + math.exp(-limit)), up_limit=limit)) if limit else {}
    )
    experts = ExpertsSpec(
        count=config.n_routed_experts,
        picks=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        shared_size=config.moe_intermediate_size,
        activations=activations,
        root_softplus=True,
        biased=True,
        hashed_layers=frozenset(layer for layer, kind in enumerate(config.mlp_layer_types) if kind == "hash_moe"),
        normalize=bool(config.norm_topk_prob),
        scale=float(config.routed_scaling_factor),
    )
    return main | {
        "context_length": compress["context_length"],
        "compression": compression,
        "streams": StreamsSpec(count=config.hc_mult, eps=config.hc_eps, rounds=config.hc_sinkhorn_iters, lagged=lagged),
        "query_rank": config.q_lora_rank,
        "sinks": True,
        "experts": experts,
        "activations": activations,
        "renames": _RENAMES,
        "mtp": None,
    }
