"""How a model's states become a vector or a score, as its folder says it in sentence-transformers' files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from spillgate.engine.api import Source
from spillgate.engine.checkpoints import hub
from spillgate.engine.errors import StartupError
from spillgate.engine.json_flags import Range, read_json_flag

Json = dict[str, Any]

ENCODERS = "bert", "camembert", "modernbert", "roberta", "xlm-roberta"
_CLASSIFIER = "ForSequenceClassification"
_INPUT_SETTINGS, _MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
# Each mode, by its switch in the older files. Several are joined in this order.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# Settings that would change the result, and that are not followed.
_UNFOLLOWED_INPUT = "model_args", "model_kwargs", "config_args", "config_kwargs", "query_expansion"


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # its older name
    dimensions: Annotated[int, Range(1, 2**16)] | None = None


@dataclass(frozen=True)
class Dense:
    module: str  # after its folder and a slash, if it has a file of its own
    outputs: int
    bias: bool = True
    activation: str = "identity"

    def __post_init__(self) -> None:
        known = self.activation in ("identity", "gelu", "relu", "sigmoid", "silu", "tanh")
        refuse_unless(known, f"the activation {self.activation}")


@dataclass(frozen=True)
class LayerNorm:
    module: str
    bias: bool = True
    eps: float = 1e-5


@dataclass(frozen=True)
class LogitScore:
    """The logit of the first token, less that of the second if there is one."""

    module: str
    tokens: tuple[int, ...]
    outputs: int = 1


@dataclass(frozen=True, kw_only=True)
class Recipe:
    task: Literal["embed", "score"]
    is_causal: bool
    modes: tuple[str, ...]  # of pooling
    layers: tuple[Dense | LayerNorm | LogitScore, ...] = ()  # that the pooled states go through
    size: int = 0  # of the result
    # The rest is the frontend's to follow.
    use_activation: bool = False  # normalize a vector, or take a score's sigmoid
    dimensions: int | None = None
    cuts: tuple[int, ...] | None = ()  # the other lengths that a vector may be cut to; None is any
    max_length: int | None = None
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    template_variables: Json | None = None  # if inputs go through the chat template

    @property
    def folders(self) -> list[str]:
        """Those that hold weights of their own."""
        return [layer.module.rpartition("/")[0] for layer in self.layers if "/" in layer.module]

    def describe(self) -> str:
        last = ["normalized" if self.task == "embed" else "sigmoid"] * self.use_activation
        steps = ", ".join([" + ".join(self.modes), *(type(layer).__name__ for layer in self.layers), *last])
        return f"vectors of {self.dimensions or self.size}: {steps}" if self.task == "embed" else f"scores: {steps}"


def read_recipe(source: Source, runner: str, pooler_config: Json | None) -> Recipe | None:
    """None for a model that generates."""
    folder = hub.fetch(source, hub.DESCRIPTION_FILES)
    if runner == "generate" or not (folder / "config.json").exists():
        return None
    config = hub.read_json(folder / "config.json")
    with blaming(source.name):
        architecture = str((config.get("architectures") or [""])[0])
        is_encoder, has_modules = config.get("model_type") in ENCODERS, (folder / "modules.json").exists()
        is_evident = has_modules or architecture.endswith(_CLASSIFIER) or (is_encoder and not config.get("is_decoder"))
        if not (is_evident or runner == "pooling"):
            return None
        if any(name.startswith("AutoModel") for name in config.get("auto_map") or ()):
            raise StartupError(f"{source.name} pools by code of its own (auto_map), which is never run")
        recipe = Recipe(task="embed", is_causal=not is_encoder, modes=("mean" if is_encoder else "lasttoken",))
        if architecture.endswith(_CLASSIFIER) and not has_modules:
            recipe = _with_classifier(recipe, config, source)
        settings: Json = {}
        if has_modules:
            recipe, settings = _with_modules(recipe, folder, config, source)
        elif recipe.is_causal:
            recipe = replace(recipe, use_activation=True)
        if recipe.task == "score":
            recipe = replace(recipe, use_activation=_score_activation(config, settings) == "sigmoid")
        elif config.get("matryoshka_dimensions") or config.get("is_matryoshka"):
            recipe = replace(recipe, cuts=tuple(map(int, config.get("matryoshka_dimensions") or ())) or None)
        recipe = _overridden(recipe, read_json_flag("--pooler-config", PoolerConfig, pooler_config or {}))
        if recipe.is_causal:
            _require_causal(recipe, config)
        sizes = [layer.outputs for layer in recipe.layers if not isinstance(layer, LayerNorm)]
        size = sizes[-1] if sizes else int(config.get("text_config", config)["hidden_size"]) * len(recipe.modes)
        refuse_unless(recipe.task == "embed" or size == 1, f"a reranker of {size} scores")
        refuse_unless((recipe.dimensions or 0) <= size, f"asking {recipe.dimensions} dimensions of a model of {size}")
        return replace(recipe, size=size, max_length=recipe.max_length or _tokenizer_limit(source))


@contextmanager
def blaming(model: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        fault = f"lack {error}" if isinstance(error, KeyError) else f"hold a value of the wrong kind ({error})"
        raise StartupError(f"the JSON files that describe {model} {fault}") from error


def refuse_unless(holds: object, what: str) -> None:
    if not holds:
        raise StartupError(f"{what} is not supported for embeddings or reranking")


def _with_modules(recipe: Recipe, folder: Path, config: Json, source: Source) -> tuple[Recipe, Json]:
    """Also returns the settings of the model as a whole."""
    modules = [(_kind(each["type"]), each["path"]) for each in json.loads((folder / "modules.json").read_bytes())]
    for _, path in modules:
        refuse_unless(not path.startswith("/") and ".." not in PurePosixPath(path).parts, f"the module path {path!r}")
    refuse_unless(modules[:1] == [("Transformer", "")], "a first module other than a Transformer in the model's folder")
    names = [_INPUT_SETTINGS, _MODEL_SETTINGS, *(f"{path}/config.json" for _, path in modules[1:])]
    files = hub.fetch(source, names)
    inputs, settings = (hub.read_json(files / name) if (files / name).exists() else {} for name in names[:2])
    kind = settings.get("model_type", "SentenceTransformer")
    refuse_unless(kind in ("SentenceTransformer", "CrossEncoder"), f"a {kind}")
    refuse_unless(not settings.get("truncate_dim"), f"truncate_dim in {_MODEL_SETTINGS}")
    prompts = {name: str(prompt or "") for name, prompt in (settings.get("prompts") or {}).items()}
    default = prompts[name] if (name := settings.get("default_prompt_name")) else ""
    recipe = replace(recipe, task="score" if kind == "CrossEncoder" else "embed", modes=())
    if inputs.get("transformer_task") == "sequence-classification":
        recipe = _with_classifier(recipe, config, source)
    recipe = replace(_with_inputs(recipe, inputs), prompts=prompts, default_prompt=default)
    for kind, path in modules[1:]:
        refuse_unless(not recipe.use_activation, f"the module {kind} after Normalize")
        recipe = _with_module(recipe, kind, path, files, config)
    refuse_unless(recipe.modes, "a model with no Pooling module")
    return recipe, settings


def _with_module(recipe: Recipe, kind: str, path: str, files: Path, config: Json) -> Recipe:
    def own() -> Json:
        return hub.read_json(files / path / "config.json")

    layer: Dense | LayerNorm
    match kind, bool(recipe.modes):
        case "Pooling", False:
            pooling = own()
            older = [mode for key, mode in _MODES.items() if pooling.get(f"pooling_mode_{key}")]
            modes = pooling.get("pooling_mode") or older or "mean"
            for mode in (modes := (modes,) if isinstance(modes, str) else tuple(modes)):
                refuse_unless(mode in _MODES.values(), f"the pooling mode {mode}")
            refuse_unless(
                pooling.get("include_prompt", True) or not any(recipe.prompts.values()), "include_prompt: false"
            )
            return replace(recipe, modes=modes)
        case "LogitScore", False if recipe.is_causal:
            tokens = own()["true_token_id"], own().get("false_token_id")
            return _with_logits(recipe, config, [int(token) for token in tokens if token is not None])
        case "Normalize", True if recipe.task == "embed":
            return replace(recipe, use_activation=True)
        case "Dropout", _:
            return recipe
        case "LayerNorm", True:
            layer = LayerNorm(f"{path}/norm")
        case "Dense", True:
            dense = own()
            refuse_unless(not dense.get("use_residual"), "a Dense module with use_residual")
            activation = _activation(dense.get("activation_function", "torch.Tanh"))
            layer = Dense(f"{path}/linear", int(dense["out_features"]), dense.get("bias", True), activation)
        case _:
            raise StartupError(f"the module {kind} at {path!r} is not supported for embeddings or reranking")
    return replace(recipe, layers=(*recipe.layers, layer))


def _with_inputs(recipe: Recipe, inputs: Json) -> Recipe:
    for name in _UNFOLLOWED_INPUT:
        refuse_unless(not inputs.get(name), f"{name} in {_INPUT_SETTINGS}")
    task = inputs.get("transformer_task", "feature-extraction")
    refuse_unless(task in ("feature-extraction", "sequence-classification", "text-generation"), f"the task {task}")
    processing = inputs.get("processing_kwargs") or {}
    for name in processing.keys() - {"chat_template"}:
        refuse_unless(not processing[name], f"processing_kwargs.{name} in {_INPUT_SETTINGS}")
    is_chat = "message" in inputs.get("modality_config", ())
    return replace(
        recipe,
        max_length=int(inputs.get("max_seq_length") or 0) or None,
        lowercase=bool(inputs.get("do_lower_case")),
        template_variables=dict(processing.get("chat_template") or {}) if is_chat else None,
    )


def _with_classifier(recipe: Recipe, config: Json, source: Source) -> Recipe:
    if words := config.get("classifier_from_token"):  # vLLM's way to name a causal reranker's "no" and "yes"
        vocabulary = hub.read_json(hub.fetch(source, ["tokenizer.json"]) / "tokenizer.json")["model"]["vocab"]
        return _with_logits(recipe, config, [vocabulary[word] for word in reversed(words)])
    labels = config.get("num_labels") or len(config.get("id2label") or range(2))
    refuse_unless(labels == 1, f"a classifier of {labels} labels")
    size, modes = config["hidden_size"], ("cls",)
    layers: tuple[Dense | LayerNorm, ...]
    if recipe.is_causal:
        modes, layers = ("lasttoken",), (Dense("score", 1, bias=False),)
    elif config["model_type"] == "bert":
        layers = Dense("pooler.dense", size, activation="tanh"), Dense("classifier", 1)
    elif config["model_type"] == "modernbert":
        modes = ("mean",) if config.get("classifier_pooling") == "mean" else modes
        layers = (
            Dense(
                "head.dense", size, config.get("classifier_bias", False), config.get("classifier_activation", "gelu")
            ),
            LayerNorm("head.norm", config.get("norm_bias", False), config.get("norm_eps", 1e-5)),
            Dense("classifier", 1),
        )
    else:
        layers = Dense("classifier.dense", size, activation="tanh"), Dense("classifier.out_proj", 1)
    return replace(recipe, task="score", modes=modes, layers=layers)


def _with_logits(recipe: Recipe, config: Json, tokens: list[int]) -> Recipe:
    refuse_unless(
        len(tokens) < 3 and all(0 <= token < config["vocab_size"] for token in tokens), f"a score of {tokens}"
    )
    module = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    return replace(recipe, task="score", modes=("lasttoken",), layers=(LogitScore(module, tuple(tokens)),))


def _score_activation(config: Json, settings: Json) -> str:
    named = settings.get("activation_fn") or (config.get("sentence_transformers") or {}).get("activation_fn")
    activation = _activation(named or config.get("sbert_ce_default_activation_function") or "torch.Sigmoid")
    refuse_unless(activation in ("sigmoid", "identity"), f"a score's activation {activation}")
    return activation


def _overridden(recipe: Recipe, given: PoolerConfig) -> Recipe:
    if given.pooling_type:
        recipe = replace(recipe, modes=({"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}[given.pooling_type],))
    if (wanted := given.normalize if given.use_activation is None else given.use_activation) is not None:
        recipe = replace(recipe, use_activation=wanted)
    return replace(recipe, dimensions=given.dimensions)


def _require_causal(recipe: Recipe, config: Json) -> None:
    """A cache hit skips rows, so only the last one can be pooled."""
    kind, others = config.get("model_type"), f"and it is none of the encoders ({', '.join(ENCODERS)})"
    if config.get("use_bidirectional_attention") or not config.get("is_causal", True):
        raise StartupError(f"this {kind} model attends both ways, {others}")
    if recipe.modes != ("lasttoken",):
        raise StartupError(f"this {kind} model pools by {' + '.join(recipe.modes)}, not by its last token, {others}")


def _tokenizer_limit(source: Source) -> int | None:
    limit = hub.read_tokenizer_settings(hub.fetch(source, hub.TOKENIZER_SETTINGS)).get("model_max_length")
    return int(limit) if limit and limit < 2**31 else None


def _kind(path: str) -> str:
    """A class of another package keeps its whole name, which no case matches."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _activation(path: str) -> str:
    return path.rpartition(".")[2].lower() if path.startswith("torch.") else path
