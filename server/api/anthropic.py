"""Anthropic's /v1/messages: a translation onto the chat path."""
# ruff: noqa: RUF012 (pydantic copies a field's default)

from collections.abc import Iterator
from typing import Annotated, Any, Literal
from uuid import uuid4

import pydantic_core
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from spillgate.server.api import chat
from spillgate.server.api.blocks import Block, BlockFormat
from spillgate.server.api.bodies import MAX_MESSAGES, MAX_TOOLS, ChatBody, TextPart
from spillgate.server.api.errors import ApiError
from spillgate.server.api.fields import Body, List
from spillgate.server.api.output_formats import ResponseFormat
from spillgate.server.api.replies import Json
from spillgate.server.api.translated import TranslatedBody
from spillgate.server.serving.generation import Generation
from spillgate.server.serving.service import Service

_OR_STRING = BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given)


class ContentBlock(Body):
    """One of five kinds, each of which uses some of the fields."""

    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Annotated[List[TextPart], _OR_STRING] = []
    is_error: bool = False

    @property
    def result(self) -> str:
        """Templates have no place for a failure but the text."""
        return "Error: " * self.is_error + "\n".join(part.text for part in self.content)


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[List[ContentBlock], _OR_STRING]

    def as_chat(self) -> list[Json]:
        """Tool results are blocks of a user's turn here, and messages of their own in a chat."""
        results = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.result}
            for block in self._all("tool_result")
        ]
        own = {
            "role": self.role,
            "content": "\n".join(block.text for block in self._all("text")),
            "reasoning": "\n".join(block.thinking for block in self._all("thinking")),
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in self._all("tool_use")
            ],
        }
        return results if results and not own["content"] else [*results, own]

    def _all(self, kind: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type == kind]


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def as_chat(self) -> Json:
        return {
            "function": self.model_dump(include={"name", "description", "strict"}) | {"parameters": self.input_schema}
        }


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    format: ResponseFormat | None = None
    effort: str | None = None


class MessagesBody(TranslatedBody):
    unsupported = {"container": [], "mcp_servers": [[]]}

    messages: Annotated[List[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Annotated[List[TextPart], _OR_STRING] = []
    tools: Annotated[List[ClientTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()

    def translated(self) -> Json:
        system = [{"role": "system", "content": self.system}] if self.system else []
        choice = self.tool_choice
        return {
            "messages": system + [message for turn in self.messages for message in turn.as_chat()],
            "continue_final_message": self.messages[-1].role == "assistant",
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "response_format": self.output_config.format,
            "reasoning_effort": self.output_config.effort,
        }


async def respond(service: Service, translated: ChatBody) -> Response:
    return _Format(await chat.prepare(service, translated), translated.model).response(stream=translated.stream)


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Format(BlockFormat):
    def __init__(self, generation: Generation, model: str | None) -> None:
        super().__init__(generation)
        self._envelope = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def begun(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body()

    def whole(self) -> Json:
        content = [_content(block) for block in self.blocks]
        return self._envelope | self._ending() | {"content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        if self.last is None:
            return {"stop_reason": None, "stop_sequence": None}
        if isinstance(self.last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_reason}
        reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        return {"stop_reason": "max_tokens" if self.last.finish_reason == "length" else reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # Anthropic's counts do not overlap
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = pydantic_core.from_json(block.text, allow_partial=True)
    except ValueError:
        arguments = {}
    known = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": known}
