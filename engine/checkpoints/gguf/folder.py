"""Writes the small files of a usual model folder from a GGUF's header, once for each GGUF."""

import hashlib
import json
from pathlib import Path
from typing import Any

from spillgate.engine.checkpoints.assets import asset_folder
from spillgate.engine.checkpoints.gguf.config import model_config
from spillgate.engine.checkpoints.gguf.header import Header, Opener, read_header
from spillgate.engine.checkpoints.gguf.tokenizer import Vocabulary
from spillgate.engine.errors import StartupError

_NO_TOKENIZER = "no_tokenizer.json"  # holds the reason, which matters only if no other tokenizer is named
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


def described(stamp: object, files: list[str], open: Opener, needs_tokenizer: bool) -> Path:
    """`stamp` changes whenever the files do, so that a later start need not read them."""

    def write(folder: Path) -> None:
        header = read_header(files, open)
        try:
            contents = _contents(header)
        except (StartupError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = error if isinstance(error, StartupError) else f"its settings are damaged ({error!r})"
            raise StartupError(f"cannot run {files[0]}: {cause}") from error
        for name, content in contents.items():
            (folder / name).write_text(json.dumps(content))

    code = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
    folder = asset_folder("gguf", (stamp, code.digest()), write)
    if needs_tokenizer and (folder / _NO_TOKENIZER).exists():
        raise StartupError(f"cannot run {files[0]}: {json.loads((folder / _NO_TOKENIZER).read_bytes())}")
    return folder


def _contents(header: Header) -> dict[str, Any]:
    settings, vocabulary = header.settings, Vocabulary(header.settings)
    tokens = {"bos_token_id": vocabulary.token_id("bos"), "eos_token_id": vocabulary.endings()}
    # With the table of tensors, all can be planned and checked before they are at hand.
    scheme = {"quant_method": "gguf", "architecture": settings.get("general.architecture"), "tensors": header.tensors}
    sampling = {name: settings.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    contents = {
        "config.json": model_config(header) | tokens | {"quantization_config": scheme},
        "generation_config.json": {name: round(value, 6) for name, value in sampling.items() if value is not None},
        "tokenizer_config.json": vocabulary.config(),
    }
    try:
        return contents | {"tokenizer.json": vocabulary.tokenizer()}
    except StartupError as error:
        return contents | {_NO_TOKENIZER: str(error)}
