"""`spillgate chat`: a conversation in the terminal, with a model that it loads or with a running server."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import httpx
from rich.console import Console

from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError
from spillgate.server import logs
from spillgate.server.cli import flags
from spillgate.server.cli.bench.client import connection_options, describe_refusal
from spillgate.server.cli.vllm_flags import VLLM_FLAGS
from spillgate.server.config import ServerConfig

Post = Callable[[bytes, Callable[[bytes], None]], int]  # sends a body, writes its reply as it comes, gives the status

_URL = re.compile(r"\w+://.*|([\w.-]+|\[.*\]):\d+(/.*)?")


@dataclass(frozen=True, kw_only=True)
class _Conversation:
    system_prompt: str | None = setting(None, "the conversation's first message")
    quick: str | None = setting(None, "send this one message, print the reply and leave")
    extra_body: dict[str, Any] | None = setting(None, 'more request fields, such as {"temperature": 0}')


@dataclass(frozen=True, kw_only=True)
class _Server:
    model: str | None = setting(None, "a model to load; as --model, the one to ask a running server for")
    url: str = setting("http://127.0.0.1:8000", "the running server, with or without /v1")
    api_key: str | None = setting(None, "sent to it as a bearer token")


@dataclass(frozen=True, kw_only=True)
class ChatConfig(_Conversation, _Server):
    """Load MODEL and talk to it, with any of the flags of `spillgate serve`. Without one, talk to a running server.

    Ctrl-C stops a reply, and Ctrl-D leaves.
    """


@dataclass(frozen=True, kw_only=True)
class LocalChatConfig(_Conversation, ServerConfig):
    """Load a model and talk to it. Ctrl-C stops a reply, and Ctrl-D leaves."""


def main(argv: list[str]) -> int:
    # A word that follows a flag is its value.
    bare = [word for before, word in pairwise(["", *argv]) if word[:1] != "-" and (before[:1] != "-" or "=" in before)]
    if bare and not _URL.fullmatch(bare[0]):
        local = flags.parse(LocalChatConfig, argv, command="chat", foreign=VLLM_FLAGS)
        with _loaded(local) as post:
            _converse(post, local, None)
    else:
        argv = [f"--url={word}" if word in bare[:1] else word for word in argv]
        config = flags.parse(ChatConfig, argv, command="chat")
        with _connected(config) as post:
            _converse(post, config, config.model)
    return 0


@contextlib.contextmanager
def _loaded(config: LocalChatConfig) -> Iterator[Post]:
    from spillgate.server.embedded import Embedded  # a client of a running server need not wait for these
    from spillgate.server.serving.generation import EngineGone

    logs.set_level(config.log_level)
    print(f"Loading {config.model} ...", file=sys.stderr)
    with Embedded(config) as server:
        if server.service.info.task != "generate":
            raise StartupError(f"{config.model} generates no text")
        if server.service.template is None:
            raise StartupError(f"{config.model} has no chat template; pass one with --chat-template")
        try:
            yield lambda body, write: server.run(server.post("/v1/chat/completions", body, write))
        except EngineGone as error:
            raise StartupError(str(error)) from error


@contextlib.contextmanager
def _connected(config: ChatConfig) -> Iterator[Post]:
    def post(body: bytes, write: Callable[[bytes], None]) -> int:
        try:
            with http.stream("POST", "chat/completions", content=body, headers=headers) as reply:
                for chunk in reply.iter_bytes():
                    write(chunk)
                return reply.status_code
        except httpx.HTTPError as error:
            hint = "; to load a model instead, run `spillgate chat MODEL`" * isinstance(error, httpx.ConnectError)
            raise StartupError(f"cannot reach {http.base_url}: {str(error) or type(error).__name__}{hint}") from error

    headers, timeout = {"Content-Type": "application/json"}, httpx.Timeout(None, connect=10)
    with httpx.Client(**connection_options(config.url, config.api_key), timeout=timeout) as http:
        yield post


def _converse(post: Post, config: _Conversation, model: str | None) -> None:
    history = [{"role": "system", "content": config.system_prompt}] if config.system_prompt else []
    fields = {"model": model, **(config.extra_body or {}), "stream": True}
    if config.quick:
        _Reply().show(post, fields | {"messages": [*history, {"role": "user", "content": config.quick}]})
        return
    if sys.stdin.isatty():
        print("Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
    while (line := _read_line()) is not None:
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, {"role": "assistant", "content": _Reply().show(post, fields | {"messages": asked})}]
        except StartupError as error:  # the conversation so far is still good
            print(f"spillgate: error: {error}", file=sys.stderr)


def _read_line() -> str | None:
    try:
        while not (line := input("> " * sys.stdin.isatty())).strip():
            pass
    except EOFError:
        return None
    return line


class _Reply:
    def __init__(self) -> None:
        self._aside = Console(stderr=True)  # reasoning stays out of a pipe
        self._text, self._error = "", ""
        self._rest = self._others = b""  # an unfinished line, and those that are no events
        self._is_thinking = False

    def show(self, post: Post, body: dict[str, Any]) -> str:
        """Returns the text so far, also when Ctrl-C cuts it short."""
        with contextlib.suppress(KeyboardInterrupt):
            if (status := post(json.dumps(body).encode(), self._write)) != 200:
                self._error = describe_refusal(httpx.Response(status, content=self._others + self._rest))
        if self._error:
            raise StartupError(self._error)
        print()
        return self._text

    def _write(self, chunk: bytes) -> None:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            if not line.startswith(b"data: {"):
                self._others += line
            elif "error" in (event := json.loads(line[5:])):
                self._error = event["error"]["message"]
            else:
                for choice in event["choices"]:
                    self._print(choice["delta"])

    def _print(self, delta: dict[str, Any]) -> None:
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            self._aside.out(_printable(thought), style="dim", end="", highlight=False)
            self._is_thinking = True
        if piece := delta.get("content"):
            if self._is_thinking:
                self._aside.out("\n")
            self._text, self._is_thinking = self._text + piece, False
            print(_printable(piece), end="", flush=True)


def _printable(text: str) -> str:
    """A model's escape sequences must not reach the terminal."""
    return text.translate({code: None for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"})
