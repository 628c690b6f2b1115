"""Render a conversation with a model's Jinja chat template, as transformers does."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn
from uuid import uuid4

import jinja2
from jinja2 import ext, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from spillgate.engine.errors import RequestError, StartupError

_INSTRUCTING = "system", "developer"


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """`variables` are the special tokens and the operator's defaults. A request may override them."""
        # A template is a stranger's code, hence the sandbox.
        environment = ImmutableSandboxedEnvironment(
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
        self.takes_tools = any(name.name == "tools" for name in environment.parse(source).find_all(nodes.Name))
        self._variables = {"tools": None, "documents": None, **variables}
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        if not self._knows_developer:
            messages = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in messages]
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

    def _render(self, messages: list[dict[str, Any]], context: dict[str, Any]) -> str:
        try:
            return self._template.render(context | {"messages": messages})
        except Exception as error:  # a template may raise anything at messages that it does not expect
            # Qwen3.5's and Gemma's take one instruction, and Gemma's one user turn at a time. Agents send several.
            if (joined := _with_users_joined(with_one_instruction(messages))) != messages:
                return self._render(joined, context)
            raise RequestError("messages", f"The chat template refused these messages: {error}") from error


def with_one_instruction(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """All system and developer messages, joined at the start."""
    instructions = [each["content"] for each in messages if each["role"] in _INSTRUCTING]
    first = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    return first + [each for each in messages if each["role"] not in _INSTRUCTING]


def _with_users_joined(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    for turn in messages:
        if turns and turns[-1]["role"] == turn["role"] == "user":
            turn = turn | {"content": f"{turns.pop()['content']}\n\n{turn['content']}"}
        turns.append(turn)
    return turns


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
