"""A decoder whose last state is pooled. It runs in the usual engine, with its chunks, cache hits, tiers and ranks."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from spillgate.engine.checkpoints.hub import read_json
from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.families import FAMILIES
from spillgate.engine.models.pipeline import StageDecoder
from spillgate.engine.models.spec import ModelSpec, load_spec, spec_of
from spillgate.engine.models.weights import Weights
from spillgate.engine.pooling.head import Head
from spillgate.engine.pooling.recipe import Recipe, refuse_unless


@dataclass(frozen=True, kw_only=True)
class PooledSpec(ModelSpec):
    recipe: Recipe


def describe_causal(folder: Path, recipe: Recipe) -> PooledSpec:
    raw = read_json(folder / "config.json")
    if str((raw.get("architectures") or [""])[0]) in FAMILIES:
        spec = load_spec(folder)
    else:  # it was saved with another head, or with none
        kind = str(raw.get("model_type"))
        refuse_unless(f"{kind.capitalize()}ForCausalLM" in FAMILIES, f"the model type {kind}")
        spec = spec_of(kind, raw, folder)
    own: dict[str, Any] = {
        "tied_embeddings": True,  # so that no head for tokens is loaded
        "renames": [*spec.renames, Rename("^model.", "")],
    }
    return PooledSpec(recipe=recipe, **{each.name: getattr(spec, each.name) for each in fields(spec)} | own)


class PooledDecoder(Decoder):
    def __init__(self, spec: PooledSpec, weights: Weights) -> None:
        super().__init__(spec, weights)
        self.sites.remove(self.head_site)
        self.pooler = Head(spec.recipe, weights, spec.hidden_size, spec.vocab_size)


class PooledStageDecoder(PooledDecoder, StageDecoder):
    """In a pipeline."""
