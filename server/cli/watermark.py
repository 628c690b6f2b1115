"""`spillgate watermark detect`: look for the watermark in a file, with no server and no weights."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from spillgate.engine.config import EngineConfig, setting
from spillgate.engine.errors import StartupError
from spillgate.engine.watermark.config import parse_watermark_config
from spillgate.engine.watermark.detection import detect
from spillgate.server.cli import flags
from spillgate.server.text.loading import load_tokenizer

_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]


@dataclass(frozen=True, kw_only=True)
class DetectConfig:
    """Score generated text for the watermark, and print the result as JSON."""

    file: str = setting("-", "the text, without its prompt; - is standard input")
    watermark_config: dict[str, Any] | None = setting(None, "the JSON that the server was given", secret=True)
    tokenizer: str | None = setting(
        None, "the model's Hugging Face id or folder (default: FILE is a JSON list of token ids)"
    )


def main(argv: list[str]) -> int:
    if argv[:1] not in (["detect"], ["-h"], ["--help"]):
        raise StartupError("the only action is `spillgate watermark detect`")
    config = flags.parse(DetectConfig, argv[1:] if argv[0] == "detect" else argv, command="watermark detect")
    if (watermark := parse_watermark_config(config.watermark_config)) is None:
        raise StartupError("--watermark-config is needed, as the server was given it")
    print(msgspec.json.encode(detect(watermark, _read_tokens(config))).decode())
    return 0


def _read_tokens(config: DetectConfig) -> list[int]:
    try:
        data = sys.stdin.buffer.read() if config.file == "-" else Path(config.file).expanduser().read_bytes()
        text = data.decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {config.file}: {getattr(error, 'strerror', 'it is not UTF-8')}") from error
    if config.tokenizer:
        return load_tokenizer(EngineConfig(model=config.tokenizer)).encode(text, False)
    try:
        return msgspec.json.decode(text, type=_TokenIds)
    except msgspec.DecodeError as error:
        raise StartupError("the input is not a JSON list of token ids; for text, name its --tokenizer") from error
