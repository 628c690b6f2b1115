"""A user's own requests or conversations, read from a file and sent again."""

import asyncio
import json
import logging
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, dropwhile, islice
from pathlib import Path
from typing import Annotated, Any

import msgspec

from spillgate.engine.errors import StartupError
from spillgate.server.cli.bench.client import LoadClient, Trace
from spillgate.server.cli.bench.workloads import CHARACTERS_A_TOKEN, Workload

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_UNSTATED_LENGTH = 256
_LENGTHS = "output_tokens", "max_completion_tokens", "max_tokens"
_ROLES = {
    **dict.fromkeys(("user", "human", "observation"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}
_WORD = re.compile(r"\S")


@dataclass(frozen=True)
class Script:
    """One request; or a conversation, which has a request before each of its replies."""

    body: Json
    replies: tuple[int, ...] = ()  # their places among the messages

    def requests(self, load: Workload) -> Iterator[Json]:
        """Later turns hold the recorded replies, so that every server gets the same prompts."""
        exact = _exactly(load.output_tokens) if load.output_tokens else {}
        if not self.replies:
            yield self.body | exact
        for place in self.replies[: load.turns]:
            *history, reply = self.body["messages"][: place + 1]
            written = json.dumps(reply["tool_calls"]) if reply.get("tool_calls") else str(reply.get("content") or "")
            length = max(1, round(len(written) / CHARACTERS_A_TOKEN))
            yield self.body | {"messages": history} | (exact or _exactly(length))


def _exactly(tokens: int) -> Json:
    return {"max_tokens": tokens, "ignore_eos": True}


def read_scripts(path: Path, most: int | None, *, chat: bool) -> list[Script]:
    """With `chat`, a bare prompt becomes a user's message."""
    scripts, empty = [], 0
    for where, record in _records(path):
        try:
            script = _script(record, chat)
        except ValueError as error:
            raise StartupError(f"{path}, {where}: {error}") from None
        scripts += [script] if script else []
        empty += not script
        if len(scripts) == most:
            break
    if not scripts:
        raise StartupError(f"{path} holds no request, and no conversation with a user's turn")
    if empty:
        logger.warning("%s: passed over %d conversations that have no user's turn", path, empty)
    return scripts


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """JSON values, one after another or in a list, and where each is."""
    try:
        content = path.expanduser().read_bytes()
        text, decoder, line, end = content.decode(json.detect_encoding(content)), json.JSONDecoder(), 1, 0
        counted = 0
        while found := _WORD.search(text, end):
            line, counted = line + text.count("\n", counted, found.start()), found.start()
            value, end = decoder.raw_decode(text, found.start())
            if isinstance(value, list):
                yield from ((f"item {number}", each) for number, each in enumerate(value, 1))
            else:
                yield f"line {line}", value
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError:
        raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        begun = f", in the record that begins on line {line}" * (error.lineno != line)
        raise StartupError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}{begun}") from None
    except (RecursionError, ValueError):
        raise StartupError(f"{path}, line {line}: nested too deeply, or with too long a number") from None


def _script(record: Any, chat: bool) -> Script | None:
    body = record.get("body", record) if isinstance(record, dict) else None  # as OpenAI's batch files have it
    if not isinstance(body, dict):
        raise ValueError("a record must be a JSON object")
    body = {key: value for key, value in body.items() if value is not None}
    if "conversations" in body:  # ShareGPT's, whose other keys are no request's
        system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        turns = _messages(body["conversations"], "conversations")
        # Long ones were cut into pieces, of which some begin with a reply.
        body = {"messages": [*system, *dropwhile(lambda turn: turn["role"] == "assistant", turns)]}
    elif "messages" in body:
        body["messages"] = _messages(body["messages"], "messages")
    elif not (body.get("prompt") and isinstance(body["prompt"], str | list)):
        raise ValueError('a record needs a "prompt" that is not empty, "messages" or "conversations"')
    elif chat:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]

    lengths = {name: body.pop(name) for name in _LENGTHS if name in body}
    name, length = next(iter(lengths.items()), ("max_tokens", _UNSTATED_LENGTH))
    try:
        length = msgspec.convert(length, Annotated[int, msgspec.Meta(ge=1)], strict=False)  # tables export 30.0 or "30"
    except ValueError:
        raise ValueError(f"{name} must be a positive whole number, not {length!r}") from None
    body |= _exactly(length) if name == "output_tokens" else {"max_tokens": length}
    if "messages" not in body:
        return Script(body)
    roles = [turn["role"] for turn in body["messages"]]
    if "user" not in roles:
        return None
    asked = range(roles.index("user") + 1, len(roles))
    replies = tuple(place for place in asked if roles[place] == "assistant" != roles[place - 1])
    is_transcript = "conversations" in record or (roles[-1] == "assistant" and not body.get("continue_final_message"))
    return Script(body, replies if is_transcript else ())


def _messages(turns: Any, key: str) -> list[Json]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(f"{key} must be a list of objects")
    messages = []
    for turn in turns:
        speaker = turn.get("from", turn.get("role"))
        if not (role := _ROLES.get(str(speaker).strip().lower())):
            raise ValueError(f"a turn is from {speaker!r}, and not from one of {', '.join(_ROLES)}")
        if "from" in turn and not isinstance(turn.get("value"), str):
            raise ValueError(f'a turn from {speaker} has no text as its "value"')
        messages.append({"role": role, "content": turn["value"]} if "from" in turn else turn | {"role": role})
    return messages


async def replay(
    client: LoadClient, scripts: list[Script], load: Workload, rng: random.Random, on_end: Callable[[], None]
) -> list[Trace]:
    """In the file's order. A conversation's next turn is sent when its last has been answered."""
    traces: list[Trace] = []

    async def play(share: Iterator[Script], after: float = 0) -> None:
        await asyncio.sleep(after)
        for script in share:
            for body in script.requests(load):
                traces.append(await client.post(body))
            on_end()

    unsent = iter(scripts)
    if rate := load.request_rate:
        arrivals = accumulate((rng.expovariate(rate) for _ in scripts[1:]), initial=0.0)
        await asyncio.gather(*(play(islice(unsent, 1), after) for after in arrivals))
    else:
        await asyncio.gather(*(play(unsent) for _ in range(load.concurrency)))
    return traces
