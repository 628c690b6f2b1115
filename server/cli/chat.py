"""`spillgate chat`: a conversation with a running server, in the terminal."""

import contextlib
import json
import sys
from dataclasses import dataclass
from typing import Any

import httpx
from rich.console import Console

from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError
from spillgate.server.cli import flags
from spillgate.server.cli.bench.client import connection_options, describe_refusal


@dataclass(frozen=True, kw_only=True)
class ChatConfig:
    """Talk to a running server. Ctrl-C stops a reply, and Ctrl-D leaves."""

    url: str = setting("http://127.0.0.1:8000", "the server, with or without /v1")
    model: str | None = setting(None, "the model to ask for (default: the server's)")
    api_key: str | None = setting(None, "sent as a bearer token")
    system_prompt: str | None = setting(None, "the conversation's first message")
    quick: str | None = setting(None, "send this one message, print the reply and leave")
    extra_body: dict[str, Any] | None = setting(None, 'more request fields, such as {"temperature": 0}')


def main(argv: list[str]) -> int:
    config = flags.parse(ChatConfig, argv, command="chat")
    history = [{"role": "system", "content": config.system_prompt}] if config.system_prompt else []
    fields = {"model": config.model, **(config.extra_body or {}), "stream": True}
    with httpx.Client(
        **connection_options(config.url, config.api_key), timeout=httpx.Timeout(None, connect=10)
    ) as http:
        if config.quick:
            _print_reply(http, fields | {"messages": [*history, {"role": "user", "content": config.quick}]})
            return 0
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
        while (line := _read_line()) is not None:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _print_reply(http, fields | {"messages": asked})}]
            except StartupError as error:  # the conversation so far is still good
                print(f"spillgate: error: {error}", file=sys.stderr)
    return 0


def _read_line() -> str | None:
    try:
        while not (line := input("> " * sys.stdin.isatty())).strip():
            pass
    except EOFError:
        return None
    return line


def _print_reply(http: httpx.Client, body: dict[str, Any]) -> str:
    """Returns the text so far, also when Ctrl-C cuts it short."""
    aside, text = Console(stderr=True), ""  # reasoning stays out of a pipe
    try:
        with contextlib.suppress(KeyboardInterrupt), http.stream("POST", "chat/completions", json=body) as reply:
            if reply.status_code != 200:
                reply.read()
                raise StartupError(describe_refusal(reply))
            for event in (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data: {")):
                if "error" in event:
                    raise StartupError(event["error"]["message"])
                for delta in (choice["delta"] for choice in event["choices"]):
                    if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                        aside.out(_printable(thought), style="dim", end="", highlight=False)
                    text += (piece := delta.get("content") or "")
                    print(_printable(piece), end="", flush=True)
    except httpx.HTTPError as error:
        raise StartupError(f"cannot reach {http.base_url}: {str(error) or type(error).__name__}") from error
    print()
    return text


def _printable(text: str) -> str:
    """A model's escape sequences must not reach the terminal."""
    return text.translate({code: None for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"})
