"""Tokenizers that come as one file with no tokenizer.json: Mistral's tekken.json, and SentencePiece's model."""

import base64
import json
from pathlib import Path
from typing import Any

import tokenizers

from spillgate.engine.checkpoints import hub
from spillgate.engine.checkpoints.gguf.tokenizer import CONTROL, NORMAL, USER_DEFINED, Vocabulary, merges_of
from spillgate.engine.errors import StartupError
from spillgate.server.text.tokenizer import BYTE_OF_CHARACTER

VOCABULARIES = ["tekken.json", "tokenizer.model", "tokenizer.model.v3", "tokenizer.model.v7"]

# Those of a tekken.json that lists none.
_FIRST_SPECIALS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]
[TOOL_CONTENT]"""
_CHAT_VERSIONS = ("v3", "v7", "v11", "v13")  # of Mistral's format, which its own library builds without a template


def read_vocabulary(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]] | None:
    """The tokenizer, and what its tokenizer_config.json would say. None leaves the folder to transformers."""
    if not (path := next((folder / name for name in VOCABULARIES if (folder / name).exists()), None)):
        return None
    try:
        if path.suffix == ".json":
            vocabulary, version = _tekken(hub.read_json(path))
        elif (folder / "tokenizer_config.json").exists() and path.suffix == ".model":
            return None  # it names a class, which has its own ways
        elif found := _sentencepiece(path):
            vocabulary, version = found, path.suffix[1:]
        else:
            return None
        backend = tokenizers.Tokenizer.from_str(json.dumps(vocabulary.tokenizer()))
    except StartupError:
        raise
    except Exception as error:  # neither protobuf nor tokenizers raises anything specific
        hub.refuse_lfs_pointer(path)
        raise StartupError(f"cannot read {path}: {error!r}") from error
    settings = vocabulary.config()
    if version in _CHAT_VERSIONS:
        source = Path(__file__).with_name("mistral.jinja").read_text(encoding="utf-8")
        thinks = backend.token_to_id("[THINK]") is not None
        settings["chat_template"] = f"{{%- set version, thinks = {version[1:]}, {thinks} %}}{source}"
    return backend, settings


def _tekken(stored: dict[str, Any]) -> tuple[Vocabulary, str]:
    """The special tokens come first, and then byte strings in the order in which they are merged."""
    config, characters = stored["config"], {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    specials = [each["token_str"] for each in stored.get("special_tokens") or ()] or _FIRST_SPECIALS.split()
    specials += [f"<SPECIAL_{token}>" for token in range(len(specials), config["default_num_special_tokens"])]
    used = stored["vocab"][: config["default_vocab_size"] - len(specials)]
    pieces = [base64.b64decode(each["token_bytes"]).decode("latin-1").translate(characters) for each in used]
    fields = {
        "model": "gpt2",
        "pre": "tekken",
        "tokens": specials + pieces,
        "token_type": [CONTROL] * len(specials) + [NORMAL] * len(pieces),
        "merges": [" ".join(pair) for pair in merges_of(pieces, set(pieces))],
        **{f"{role}_token_id": specials.index(f"<{text}>") for role, text in (("bos", "s"), ("eos", "/s"))},
    }
    return Vocabulary(_as_gguf(fields), rules=(config["pattern"],)), config.get("version")


def _sentencepiece(path: Path) -> Vocabulary | None:
    """If it is of Llama's kind, which merges pairs and changes nothing in a text."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(path.read_bytes())
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    changes_text = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
    if trainer.model_type != trainer.BPE or not trainer.byte_fallback or changes_text:
        return None
    fields = {
        "model": "llama",
        "tokens": [each.piece.replace("▁", " ") if each.type == USER_DEFINED else each.piece for each in model.pieces],
        "token_type": [each.type for each in model.pieces],  # GGUF took its numbers from here
        "scores": [each.score for each in model.pieces],
        "add_space_prefix": normalizer.add_dummy_prefix,
        "bos_token_id": trainer.bos_id,
        "eos_token_id": trainer.eos_id,
        "unknown_token_id": trainer.unk_id,
    }
    return Vocabulary(_as_gguf(fields))


def _as_gguf(fields: dict[str, Any]) -> dict[str, Any]:
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
