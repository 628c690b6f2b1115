"""Render a conversation with a model's Jinja chat template, as transformers does."""

import json
import re
import secrets
from collections.abc import Mapping
from copy import deepcopy
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any, NoReturn
from uuid import uuid4

import jinja2
from jinja2 import ext, nodes
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from spillgate.engine.errors import RequestError, StartupError
from spillgate.server.text.tokenizer import SEAM

Turn = dict[str, Any]

IMAGE = secrets.token_hex(6)  # stands for an image in a message's text

INSTRUCTING = "system", "developer"
_MUTATION = re.compile(r"\.(append|extend|insert|pop|remove|clear|update|setdefault|sort|reverse)\b")
_PROBE = "a5f0c3"
_USER = {"role": "user", "content": "Hello"}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {}}}
# For each role, the turns before and after one of its messages in a conversation that any template should take.
_SETTINGS: dict[str, tuple[list[Turn], list[Turn]]] = {
    "user": ([], []),
    "system": ([], [_USER]),
    "developer": ([], [_USER]),
    "assistant": ([_USER], [_USER]),
    "tool": ([_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], []),
}


class ChatTemplate:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        for_tools: "ChatTemplate | None" = None,
        response_template: Any = None,
        between_parts: str = "\n",
    ) -> None:
        """`variables` are the special tokens and the operator's defaults. A request may override them."""
        self.for_tools, self.response_template = for_tools or self, response_template
        self.between_parts = between_parts  # of a message's text
        # A template is a stranger's code, hence the sandbox.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from error
        self.source = source
        self.names = {name.name for name in environment.parse(source).find_all(nodes.Name)}  # that it mentions
        self._mutates = bool(_MUTATION.search(source))
        self._variables = {"tools": None, "documents": None, **variables}
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(
        self,
        messages: list[Turn],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool = False,
    ) -> str:
        if not self._knows_developer:
            messages = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in messages]
        if any(turn["role"] in INSTRUCTING for turn in messages[1:]) and self._keeps_one_instruction:
            messages = _with_one_instruction(messages)
        if "user" in self._forms and "system" not in self._forms:  # it would drop the instructions, or refuse them
            messages = _with_instructions_from_the_user(messages)
        context = {**self._variables, **variables, "add_generation_prompt": add_generation_prompt}
        if not continue_final_message:
            return self._render(messages, context)

        # Mark the end of the last message, and cut there. The space shows whether the template trims messages.
        mark = uuid4().hex
        last = messages[-1] | {"content": f"{messages[-1]['content']}{mark} "}
        text, found, rest = self._render([*messages[:-1], last], context).rpartition(mark)
        if not found:
            raise RequestError("continue_final_message", "The chat template drops the message to be continued.")
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, messages: list[Turn], context: dict[str, Any]) -> str:
        try:
            return self._rendered(context | {"messages": _in_forms(messages, self._forms)})
        except Exception as error:  # a template may raise anything at messages that it does not expect
            # Qwen3.5's and Gemma's take one instruction, and Gemma's one user turn at a time. Agents send several.
            if (joined := _with_users_joined(_with_one_instruction(messages))) != messages:
                return self._render(joined, context)
            cause = str(error).replace(SEAM, "")
            raise RequestError("messages", f"The chat template refused these messages: {cause}") from error

    def _rendered(self, context: dict[str, Any]) -> str:
        """Unlike transformers, this lets a template change a list, as those that were written for llama.cpp do."""
        return self._template.render(deepcopy(context) if self._mutates else context)

    @cached_property
    def _keeps_one_instruction(self) -> bool:
        """Some show only the first, and DeepSeek-R1's only the last."""
        first, later = ({"role": "system", "content": f"{_PROBE}{each}"} for each in "ab")
        messages = [first, _USER, {"role": "assistant", "content": "Hi"}, later, _USER]
        try:
            text = self._rendered(self._variables | {"messages": _in_forms(messages, self._forms)})
        except Exception:  # then it says so itself
            return False
        return first["content"] not in text or later["content"] not in text

    @cached_property
    def _forms(self) -> dict[str, type]:
        """The roles whose text it shows, each with the form that it reads: a `str`, or only a `list` of parts."""
        forms: dict[str, type] = {}
        for role in _SETTINGS:
            shown = (form for form in (str, list) if self._shows(role, dict.fromkeys(_SETTINGS, form) | forms))
            if form := next(shown, None):
                forms[role] = form
        return forms

    def _shows(self, role: str, forms: Mapping[str, type]) -> bool:
        before, after = _SETTINGS[role]
        messages = _in_forms([*before, {"role": role, "content": _PROBE, "tool_call_id": _CALL["id"]}, *after], forms)
        try:
            return _PROBE in self._rendered(self._variables | {"messages": messages})
        except Exception:
            return False


def _with_one_instruction(messages: list[Turn]) -> list[Turn]:
    """All system and developer messages, joined at the start."""
    instructions = [each["content"] for each in messages if each["role"] in INSTRUCTING]
    first = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    return first + [each for each in messages if each["role"] not in INSTRUCTING]


def _with_users_joined(messages: list[Turn]) -> list[Turn]:
    turns: list[Turn] = []
    for role, group in groupby(messages, lambda turn: turn["role"]):
        run = list(group)
        turns += [run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)}] if role == "user" else run
    return turns


def _with_instructions_from_the_user(messages: list[Turn]) -> list[Turn]:
    first, *others = _with_one_instruction(messages)
    return _with_users_joined([first | {"role": "user"}, *others]) if first["role"] == "system" else messages


def _in_forms(messages: list[Turn], forms: Mapping[str, type]) -> list[Turn]:
    return [
        turn | {"content": _as_parts(text)}
        if (text := turn["content"]) is not None
        and (IMAGE in text or forms.get(turn["role"], forms.get("user")) is list)
        else turn
        for turn in messages
    ]


def _as_parts(text: str) -> list[dict[str, str]]:
    pieces = list(filter(None, re.split(f"({IMAGE})", text))) or [""]
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
