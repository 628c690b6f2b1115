"""What a checkpoint's quantization_config says of each module's weight. Nothing here needs the weights."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import translate
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from spillgate.engine.checkpoints.hub import SCHEME_FILES, read_json
from spillgate.engine.errors import StartupError
from spillgate.kernels.blocks import MXFP4, MXFP8, NVFP4, BlockFormat

SMALLEST_GROUP = 32  # the packed forms take groups of any multiple of this

# A scheme covers what its writer took for linear layers, and most writers leave the head alone too.
_NOT_LINEAR = r".*(embed_tokens(_per_layer)?|\.embeddings|\.gate|shared_expert_gate|\.router(\.layer|\.proj)?)$"
_HEAD = r"(.*\.)?(lm_)?head$"
_EXPERTS = r".*\.experts\."
_V4_PLAIN = r"embed$|.*\.compressor\.w(kv|gate)$"  # what DeepSeek-V4 leaves in 16 bits besides
_TEXT_MODEL = re.compile(r"^(language_model\.model|model\.language_model|model)\.|^(language_model\.)?(?=lm_head)")


@dataclass(frozen=True, kw_only=True)
class Encoding:
    # "plain" has one value an element; the others are named for whose way of filling int32 words they follow.
    packing: Literal["plain", "awq", "gptq_v1", "gptq_v2", "compressed-tensors", "blocks"]
    bits: int
    form: BlockFormat | None = None  # of "blocks"
    is_float: bool = False
    symmetric: bool = True
    block: tuple[int | None, int | None] = (1, None)  # the outputs and inputs that share a scale; None is all
    reordered: bool = False  # a group's inputs may lie anywhere in the row

    def __post_init__(self) -> None:
        if not all(side is None or (isinstance(side, int) and side > 0) for side in self.block) or len(self.block) != 2:
            raise ValueError(f"{list(self.block)} is not the size of a group or a block")

    def block_rows(self, outputs: int) -> int:
        """How many outputs of an FP8 weight can share a row of scales. Kernels gain from 128, and from no other."""
        return 128 if self.block[0] == 128 and outputs % 128 == 0 else 1

    @property
    def likely_bits(self) -> int | BlockFormat:
        """Of the packed form that suits it. Only the tensors can say for sure."""
        return self.form or (self.bits if self.likely_kept else 8)

    @property
    def likely_kept(self) -> bool:
        """Whether that form takes its codes as they are."""
        if self.form:
            return True
        is_regular = not (self.block[1] or 0) % SMALLEST_GROUP
        return is_regular and (self.bits == 4 or (self.symmetric and not self.reordered))


@dataclass(frozen=True)
class Scheme:
    """Patterns are regular expressions for the start of a module's name."""

    rules: list[tuple[re.Pattern[str], Encoding]]  # the first that matches holds
    skipped: list[re.Pattern[str]]
    # These come first, and hold for all that is within a module. There may be one for each of 40,000 experts.
    named: dict[str, Encoding] = field(default_factory=dict)

    def encoding(self, module: str) -> Encoding | None:
        """How the module is stored, if it is quantized at all."""
        for name in _spellings(module) if self.named else ():
            parents = list(accumulate(name.split("."), "{}.{}".format))
            if found := next(filter(None, map(self.named.get, reversed(parents))), None):
                return found
        names = _spellings(module)
        return next((encoding for pattern, encoding in self.rules if any(map(pattern.match, names))), None)

    def likely_encoding(self, module: str) -> Encoding | None:
        """For when there are no tensors to say which modules are quantized."""
        is_skipped = any(pattern.match(name) for name in _spellings(module) for pattern in self.skipped)
        return None if is_skipped else self.encoding(module)


def _spellings(module: str) -> list[str]:
    """Writers name a text model's modules as their release of transformers did, and not always as they are stored."""
    if not (match := _TEXT_MODEL.match(module)):
        return [module]
    prefixes = ("model.", "model.language_model.", "language_model.model.") if match[1] else ("", "language_model.")
    return list(dict.fromkeys([module, *(prefix + module[match.end() :] for prefix in prefixes)]))


UNQUANTIZED = Scheme([], [])


def declared_quantization(folder: Path) -> dict[str, Any] | None:
    """The quantization_config, wherever the model's folder keeps it."""
    config = read_json(folder / "config.json")
    places = config, config.get("text_config") or {}
    fields = (place.get(key) for place in places for key in ("quantization_config", "compression_config"))
    stated: Any = next(filter(None, fields), {})
    if not isinstance(stated, dict):
        raise StartupError("the checkpoint's quantization_config cannot be read: it is no JSON object")
    modelopt, gptq = (folder / name for name in SCHEME_FILES)
    if str(stated.get("quant_method", "modelopt")).lower().startswith("modelopt"):
        # Its own file came first, and still has keys that config.json lacks.
        beside = _unnested(read_json(modelopt)) if modelopt.exists() else {}
        if (theirs := beside | _unnested(stated)).get("quant_algo"):
            return theirs | {"quant_method": "modelopt"}
    if stated and "expert_dtype" in config:  # DeepSeek-V4 has it there
        return {"expert_dtype": config["expert_dtype"]} | stated
    return stated or ({"quant_method": "gptq"} | read_json(gptq) if gptq.exists() else None)


def _unnested(fields: dict[str, Any]) -> dict[str, Any]:
    return nested if isinstance(nested := fields.get("quantization"), dict) else fields


def read_scheme(fields: dict[str, Any] | None) -> Scheme:
    """`fields` is a quantization_config. What could not be decoded exactly is refused."""
    if not fields:
        return UNQUANTIZED
    try:
        method = str(fields.get("quant_method")).lower()
        if method not in _METHODS:
            raise StartupError(f"the quantization method {method} is not supported; these are: {', '.join(_METHODS)}")
        return _METHODS[method](fields)
    except _Unsupported as variant:
        raise StartupError(f"{method} checkpoints with {variant}") from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise StartupError(f"the checkpoint's quantization_config cannot be read: {cause}") from error


class _Unsupported(Exception):
    pass


def _in_blocks(form: BlockFormat, group: int | None = None) -> Encoding:
    _require(f"{form.name} and group_size", group or form.group, *sorted({form.group, 32}))
    return Encoding(packing="blocks", form=form, bits=form.bits, is_float=True, block=(1, group or form.group))


def _fp8(fields: dict[str, Any], encoding: Encoding | None = None) -> Scheme:
    _require("expert_dtype", expert_dtype := fields.get("expert_dtype") or "fp8", "fp8", "fp4")
    _forbid(fields, "weight_scale_semantics")  # GPTQModel's weight_scale_inv divides, where everybody else's multiplies
    rows, columns = fields.get("weight_block_size") or (1, None)
    encoding = encoding or Encoding(packing="plain", bits=8, is_float=True, block=(rows, columns))
    skipped = fields.get("modules_to_not_convert") or fields.get("ignored_layers") or ()
    experts = [(_EXPERTS, _in_blocks(MXFP4))] * (expert_dtype == "fp4")
    scheme = _scheme([*experts, ("", encoding)], [_NOT_LINEAR, _HEAD, _V4_PLAIN, *map(_containing, skipped)])
    return replace(scheme, named=_modelopt_layers(fields.get("quantized_layers") or {}))  # NVIDIA's, made from FP8


def _modelopt(fields: dict[str, Any]) -> Scheme:
    if fields["quant_algo"] == "MIXED_PRECISION":
        return Scheme([], [], _modelopt_layers(fields["quantized_layers"]))
    skipped = [translate(each) for each in fields.get("exclude_modules") or fields.get("ignore") or ()]
    return _scheme([("", _modelopt_encoding(fields))], [_NOT_LINEAR, "|".join(skipped) or _HEAD])


def _modelopt_layers(layers: dict[str, Any]) -> dict[str, Encoding]:
    """One expert also speaks for a stack of them, which is what a model may ask for."""
    named = {module: _modelopt_encoding(fields) for module, fields in layers.items()}
    return {re.sub(r"(?<=\.experts)\.\d+\b.*", "", module): each for module, each in named.items()} | named


def _modelopt_encoding(fields: dict[str, Any]) -> Encoding:
    """Activations are not rounded here, so the ways in which they are all come to the same."""
    forms = dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4) | {"MXFP8": MXFP8}
    forms |= dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4)
    algorithm, group = str(fields["quant_algo"]).upper(), fields.get("group_size")
    _require("quant_algo", algorithm, *forms, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
    if algorithm in forms:
        return _in_blocks(forms[algorithm], group)
    block = (group or 128,) * 2 if algorithm == "FP8_PB_WO" else (1, None)
    return Encoding(packing="plain", bits=8, is_float=True, block=block)


def _awq(fields: dict[str, Any]) -> Scheme:
    _require("version", str(fields.get("version") or fields.get("format") or "gemm").lower(), "gemm")
    _require("bits", fields.get("bits", 4), 4)
    if fields.get("backend") == "llm-awq":
        raise _Unsupported("backend = llm-awq are not supported")
    encoding = Encoding(packing="awq", bits=4, symmetric=False, block=(1, _group(fields.get("group_size", 128))))
    return _with_overrides(fields, encoding, map(_containing, fields.get("modules_to_not_convert") or ()))


def _gptq(fields: dict[str, Any]) -> Scheme:
    format = str(fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
    _require("checkpoint_format", format, "gptq", "gptq_v2")
    _require("bits", fields["bits"], 4, 8)
    encoding = Encoding(
        packing="gptq_v1" if format == "gptq" else "gptq_v2",
        bits=fields["bits"],
        symmetric=bool(fields.get("sym", True)),
        block=(1, group := _group(fields.get("group_size", 128))),
        reordered=bool(group and fields.get("desc_act") and not fields.get("static_groups")),
    )
    return _with_overrides(fields, encoding, ())


def _with_overrides(fields: dict[str, Any], usual: Encoding, skipped: Iterable[str]) -> Scheme:
    """AWQ and GPTQ as GPTQModel writes them may give some modules other settings, or none."""
    _forbid(fields, "rotation", "is_marlin_format")
    _require("pack_dtype", fields.get("pack_dtype", "int32"), "int32")
    rules, skipped = [], [_NOT_LINEAR, *skipped, *([] if fields.get("lm_head") else [_HEAD])]
    for pattern, changes in (fields.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            skipped.append(pattern.removeprefix("-:"))
            continue
        bits = changes.get("bits", usual.bits)
        _require("bits", bits, *((4,) if usual.packing == "awq" else (4, 8)))
        block = (1, _group(changes["group_size"])) if "group_size" in changes else usual.block
        reordered = bool(changes.get("desc_act", usual.reordered))
        rules.append((pattern.removeprefix("+:"), replace(usual, bits=bits, block=block, reordered=reordered)))
    return _scheme([*rules, ("", usual)], skipped)


def _compressed_tensors(fields: dict[str, Any]) -> Scheme:
    _require("sparsity format", (fields.get("sparsity_config") or {}).get("format", "dense"), "dense")
    _forbid(fields, "moe_sparsity_config")
    for transform in ((fields.get("transform_config") or {}).get("config_groups") or {}).values():
        for use in transform["apply"]:  # these two are folded into the stored weights; others would have to be run
            _require("transform location", use["location"], "weight_input", "weight_output")

    targets: dict[str, Encoding] = {}
    for group in (fields.get("config_groups") or {}).values():
        if group.get("weights"):
            encoding = _compressed_encoding(group.get("format") or fields["format"], group["weights"])
            targets |= dict.fromkeys(group["targets"], encoding)
    # A name beats a regular expression, which beats a class.
    ordered = sorted(targets, key=lambda target: (_is_class(target), target.startswith("re:"), target))
    skipped = list(map(_target, fields.get("ignore") or ()))
    skipped += [] if "Embedding" in targets else [_NOT_LINEAR]
    return _scheme([(_target(target), targets[target]) for target in ordered], skipped)


def _compressed_encoding(format: str, weights: dict[str, Any]) -> Encoding:
    forms = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4, "mxfp8-quantized": MXFP8}
    _require("format", format, "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", *forms)
    kind, bits, group = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    if form := forms.get(format):
        _require(f"{form.name} and weights of type", f"{kind}{bits}", f"float{form.bits}")
        _require(f"{form.name} and symmetric", weights.get("symmetric", True), True)
        _require(f"{form.name} and actorder", weights.get("actorder") or None, None, "static", "weight")
        return _in_blocks(form, group)
    _require("weights of type", f"{kind}{bits}", "int4", "int8", "float8")
    if kind == "float":
        _require("float weights and symmetric", weights.get("symmetric", True), True)
    blocks = {
        "tensor": (None, None),
        "channel": (1, None),
        "group": (1, group),
        "block": tuple(weights.get("block_structure") or ()),
    }
    strategy = weights.get("strategy") or ("tensor" if group is None else "group" if group > 0 else "channel")
    _require("strategy", strategy, *blocks)
    return Encoding(
        packing="compressed-tensors" if format == "pack-quantized" else "plain",
        bits=bits,
        is_float=kind == "float",
        symmetric=weights.get("symmetric", True),
        block=blocks[strategy],
        reordered=weights.get("actorder") in (True, "group", "dynamic"),
    )


def _mxfp4(fields: dict[str, Any]) -> Scheme:
    """As gpt-oss has it: only the experts."""
    return _scheme([(_EXPERTS, _in_blocks(MXFP4))], [])


_METHODS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gguf": lambda fields: (
        fields["tensors"] and UNQUANTIZED
    ),  # each tensor has a type, and a reader of its own knows them
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": lambda fields: _fp8(fields, _in_blocks(MXFP8)),
}


def _scheme(rules: list[tuple[str, Encoding]], skipped: list[str]) -> Scheme:
    return Scheme([(re.compile(pattern), encoding) for pattern, encoding in rules], list(map(re.compile, skipped)))


def _group(size: int) -> int | None:
    return None if size == -1 else size


def _containing(name: str) -> str:
    return rf"(.*\.)?{re.escape(name)}(\.|$)"


def _is_class(target: str) -> bool:
    return target in ("Linear", "Embedding")


def _target(target: str) -> str:
    if _is_class(target):
        return ".*embed_tokens$" if target == "Embedding" else "(?!.*embed_tokens$)"
    return target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"


def _require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise _Unsupported(f"{what} = {value} are not supported, only {', '.join(map(str, supported))}")


def _forbid(fields: dict[str, Any], *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise _Unsupported(f"{name} are not supported")
