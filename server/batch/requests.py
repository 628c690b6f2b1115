"""Read a batch's input."""

import codecs
import hashlib
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

ID_PREFIX = "spillgate-"

# What a prompt is made of, in the order in which it shows.
_PROMPT_FIELDS = "cache_salt", "tools", "system", "instructions", "messages", "prompt", "input", "query", "queries"


@dataclass(slots=True)
class Line:
    number: int
    id: str  # of its result. It names the request and the model, so a later run knows the result for its own
    custom_id: str | int | None = None
    url: str = ""
    body: bytes = b""  # with the prompt first, so that sorting bodies puts shared prefixes side by side
    fault: str | None = None


def read_lines(content: bytes, model: str) -> list[Line]:
    """`model` is all in the settings that shapes a reply. Blank lines are left out, and faulty ones are kept."""
    lines, numbers = [], dict[str | int, int]()
    for number, text in enumerate(content.splitlines(), 1):
        if text := text.removeprefix(codecs.BOM_UTF8).strip():
            lines.append(line := Line(number, f"{ID_PREFIX}line-{number}"))
            try:
                _read(line, _parse(text), numbers)
            except ValueError as error:
                line.fault = str(error)
            else:
                digest = hashlib.sha256(to_json([model, line.custom_id, line.url]) + line.body)
                line.id = ID_PREFIX + digest.hexdigest()[:32]
    return lines


def _parse(text: bytes) -> dict[str, Any]:
    try:
        given = from_json(text.decode())
    except UnicodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"not valid JSON: {str(error).replace(' line 1 column', ' column')}") from None
    if not isinstance(given, dict):
        raise ValueError("not a JSON object")
    return given


def _read(line: Line, given: dict[str, Any], numbers: dict[str | int, int]) -> None:
    name = _field(given, "custom_id", str | int, "text")
    if (earlier := numbers.setdefault(name, line.number)) != line.number:
        # Its result has no custom_id, or it would take the place of the first one's in a table.
        raise ValueError(f"custom_id {name!r} is already that of line {earlier}")
    line.custom_id = name
    line.url = _field(given, "url", str, "text")
    if str(method := given.get("method") or "POST").upper() != "POST":
        raise ValueError(f"method must be POST, not {method!r}")
    body = _field(given, "body", dict, "a JSON object")
    body.pop("stream", None)  # a result is always whole
    line.body = to_json({name: body[name] for name in _PROMPT_FIELDS if name in body} | body)


def _field(given: dict[str, Any], name: str, kind: Any, description: str) -> Any:
    if not isinstance(given.get(name), kind):
        raise ValueError(f"{name} must be {description}" if name in given else f"{name} is missing")
    return given[name]
