"""Load a model's tokenizer and chat template, without transformers (and so without torch) where that is exact."""

import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from spillgate.engine.checkpoints import hub
from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError, suggestion
from spillgate.server.config import ServerConfig
from spillgate.server.text.inputs import Inputs
from spillgate.server.text.template import ChatTemplate
from spillgate.server.text.tokenizer import Tokenizer
from spillgate.server.text.vocabularies import VOCABULARIES, read_vocabulary

logger = logging.getLogger(__name__)

_OLDER_VOCABULARIES = ["*.model", "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt"]


def load_text_tools(config: ServerConfig) -> tuple[Tokenizer, ChatTemplate | None]:
    name, folder = config.tokenizer_source.name, hub.fetch(config.tokenizer_source, hub.TOKENIZER_FILES)
    tokenizer, settings = _read_tokenizer(folder, config)
    template = _load_template(folder, settings, config)
    if recipe := config.read_recipe():
        Inputs(recipe, tokenizer, template).check_template()
    elif not template:
        logger.warning("%s has no chat template: only /v1/completions works. Pass one with --chat-template.", name)
    return tokenizer, template


def _load_template(folder: Path, settings: dict[str, Any], config: ServerConfig) -> ChatTemplate | None:
    sources = _own_templates(folder, settings)
    built_in = None
    if given := config.chat_template:
        sources = {"default": sources.get(given) or _given_template(given)}
    elif config.tokenizer_mode != "auto" or not sources:
        built_in = _built_in_template(config)
        sources = {"default": built_in} if built_in else {}
    if not (source := sources.get("default", sources.get("tool_use"))):
        return None
    defaults = config.default_chat_template_kwargs or {}
    read = partial(
        ChatTemplate,
        variables=_special_tokens(settings) | defaults,
        response_template=None if given else settings.get("response_template"),
        between_parts="\n\n" if built_in else "\n",
    )
    template = read(source, for_tools=read(sources["tool_use"]) if "tool_use" in sources else None)
    if unread := next((key for key in defaults if key not in template.names | template.for_tools.names), None):
        hint = suggestion(unread, template.names)
        raise StartupError(f"--default-chat-template-kwargs sets {unread}, which the chat template never reads{hint}")
    return template


def _built_in_template(config: ServerConfig) -> str | None:
    """For models whose makers publish a program instead."""
    kind: object = config.tokenizer_mode
    if kind == "auto" and (path := hub.fetch(config.source, ["config.json"]) / "config.json").exists():
        kind = hub.read_json(path).get("model_type")
    if kind not in ("deepseek_v4", "deepseek_v41", "deepseek_v41_text"):
        return None
    return f"{{% set is_v41 = {kind != 'deepseek_v4'} %}}" + _read_text(Path(__file__).with_name("deepseek_v4.jinja"))


def load_tokenizer(config: EngineConfig) -> Tokenizer:
    return _read_tokenizer(hub.fetch(config.tokenizer_source, hub.TOKENIZER_FILES), config)[0]


def _read_tokenizer(folder: Path, config: EngineConfig) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and its settings, which name its special tokens."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
    settings = hub.read_tokenizer_settings(folder)
    backend = _read_backend(folder / "tokenizer.json")
    has_own_code = config.trust_remote_code and "auto_map" in settings
    if backend and not has_own_code and _is_self_contained(backend, settings):
        return _from_backend(backend), settings
    if not (backend or has_own_code) and (found := read_vocabulary(hub.fetch(config.tokenizer_source, VOCABULARIES))):
        return _from_backend(found[0]), found[1] | settings
    tokenizer, special_tokens = _from_transformers(folder, config)
    return tokenizer, settings | special_tokens


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and their kin, which templates use by name."""
    named = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: value for name, value in named.items() if name.endswith("_token") and isinstance(value, str)}


def _read_backend(path: Path) -> tokenizers.Tokenizer | None:
    try:
        return tokenizers.Tokenizer.from_file(str(path)) if path.exists() else None
    except Exception as error:  # the library raises nothing more specific
        hub.refuse_lfs_pointer(path)
        raise StartupError(f"cannot read {path}: {error}") from error


def _is_self_contained(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> bool:
    """Whether tokenizer.json says it all. transformers adds tokens that it lacks, and rebuilds old Llama ones."""
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    declared = {token["content"] for token in settings.get("added_tokens_decoder", {}).values()}
    prepends_space = backend.normalizer is not None and backend.normalizer.normalize_str("a") == "▁a"
    is_rebuilt = prepends_space and settings.get("tokenizer_class") != "PreTrainedTokenizerFast"
    return declared | set(_special_tokens(settings).values()) <= added and not is_rebuilt


def _from_backend(backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.no_truncation()
    backend.no_padding()
    added = backend.get_added_tokens_decoder()

    def encode(text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL and skips the offsets.
        return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    return Tokenizer(
        encode=encode,
        piece_of=backend.id_to_token,
        join=backend.decoder.decode if backend.decoder else " ".join,
        added_tokens={token_id: token.content for token_id, token in added.items()},
        special_ids=frozenset(token_id for token_id, token in added.items() if token.special),
        backend=backend,
    )


def _from_transformers(folder: Path, config: EngineConfig) -> tuple[Tokenizer, dict[str, str]]:
    from transformers import AutoTokenizer

    name = config.tokenizer_source.name
    # Only a tokenizer's class knows the names of its files, so transformers fetches them, at our commit.
    source: dict[str, Any] = {"pretrained_model_name_or_path": folder}
    if (snapshot := hub.resolve(config.tokenizer_source)) and not snapshot.fault:
        source = {"pretrained_model_name_or_path": name, "revision": snapshot.commit, "cache_dir": snapshot.cache}
        source["token"] = snapshot.token
    loaded: Any = None
    try:
        loaded = AutoTokenizer.from_pretrained(**source, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # each tokenizer class fails in its own way
        if _holds_tokenizer(folder):
            raise StartupError(f"cannot load the tokenizer of {name}: {' '.join(str(error).split())}") from error
    if not _holds_tokenizer(folder):  # from config.json alone, transformers makes an empty one
        raise StartupError(f"{name} holds no tokenizer; check the name, or take one from elsewhere with --tokenizer")
    special_tokens = _special_tokens(loaded.special_tokens_map)
    if hasattr(loaded, "backend_tokenizer"):
        return _from_backend(loaded.backend_tokenizer), special_tokens
    size = len(loaded)
    tokenizer = Tokenizer(
        encode=lambda text, add_special_tokens: loaded.encode(text, add_special_tokens=add_special_tokens),
        piece_of=lambda token: loaded.convert_ids_to_tokens(token) if token < size else None,
        join=loaded.convert_tokens_to_string,
        added_tokens={token_id: token.content for token_id, token in loaded.added_tokens_decoder.items()},
        special_ids=frozenset(loaded.all_special_ids),
        joins_added_tokens=False,
    )
    return tokenizer, special_tokens


def _holds_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ["tokenizer*.json", *_OLDER_VOCABULARIES])


def _own_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """By name. As in transformers, any file of templates puts those in the settings out of use."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (path := folder / "chat_template.jinja").exists():
        files["default"] = path
    if files:
        return {name: _read_text(path) for name, path in files.items()}
    path = folder / "chat_template.json"  # a processor's, which knows images where the tokenizer's may not
    source = (hub.read_json(path) if path.exists() else settings).get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return source if isinstance(source, dict) else {"default": source} if source else {}


def _given_template(given: str) -> str:
    return given if "{{" in given or "{%" in given else _read_text(Path(given).expanduser())


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read the chat template {path}: {getattr(error, 'strerror', error)}") from error
