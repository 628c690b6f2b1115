"""Anthropic's /v1/messages: a translation onto the chat path."""
# ruff: noqa: RUF012 (pydantic copies a field's default)

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from uuid import uuid4

import msgspec
from pydantic import Field, model_validator
from starlette.responses import Response

from spillgate.server.api import chat
from spillgate.server.api.blocks import Block, BlockFormat
from spillgate.server.api.bodies import MAX_MESSAGES, MAX_TOOLS, ChatBody, TextPart
from spillgate.server.api.errors import ApiError
from spillgate.server.api.fields import Body, List, must_be
from spillgate.server.api.output_formats import ResponseFormat
from spillgate.server.api.replies import Json
from spillgate.server.api.translated import (
    OR_STRING,
    UNREADABLE,
    TranslatedBody,
    image_part,
    is_hosted,
    pack_thought,
    text_part,
    unpack_thought,
)
from spillgate.server.serving.generation import Generation
from spillgate.server.serving.service import Service

# Claude Code starts its system text with a line that differs in every request, and that only Anthropic reads.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\s*")


class Source(Body):
    type: Annotated[Literal["text", "content"], must_be("text or content; a PDF cannot be read")]
    data: str = ""
    content: Annotated[List[TextPart], OR_STRING] = []

    @property
    def text(self) -> str:
        return self.data or "\n".join(part.text for part in self.content)


class ImageSource(Body):
    type: Annotated[Literal["base64", "url"], must_be("base64 or url; there are no stored files")]
    data: str = ""
    url: str = ""


class ContentBlock(Body):
    """Each kind uses some of the fields."""

    type: Literal[
        "text",
        "image",
        "document",
        "search_result",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
    ]
    text: str = ""
    title: str = ""
    context: str = ""
    source: Source | None = None
    origin: str = ""  # a search result's `source`
    picture: ImageSource | None = None  # an image's `source`
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Annotated[List["ResultBlock"], OR_STRING] = []
    is_error: bool = False
    tool_name: str = ""

    @classmethod
    def respelled(cls, given: Json) -> Json:
        kind = given.get("type")
        if isinstance(kind, str) and (kind == "server_tool_use" or kind.endswith("_tool_result")):
            return {"type": "redacted_thinking"}  # another server's own work, of which the model sees nothing
        if kind == "search_result":  # a document, but for where it keeps things
            text = {"type": "content", "content": given.pop("content", None)}
            return given | {"origin": given.get("source", ""), "source": text}
        return given | {"picture": given.get("source", {}), "source": None} if kind == "image" else given

    @property
    def parts(self) -> list[Json]:
        if picture := self.picture:
            return [image_part(picture.url if picture.type == "url" else f"data:;base64,{picture.data}")]
        if self.type != "tool_result":
            return [text_part(self.shown)]
        parts = [part for block in self.content for part in block.parts] or [text_part("")]
        if self.is_error:  # templates have no place for that but the text
            parts[:1] = [text_part(f"Error: {parts[0].get('text', '')}"), *parts[:1] * ("text" not in parts[0])]
        return parts

    @property
    def shown(self) -> str:
        """Templates have no place for a source but the text."""
        if self.type == "text":
            return self.text
        if self.type == "tool_reference":
            return f"The tool {self.tool_name} can be called now."
        facts = {"source": self.origin, "title": self.title, "context": self.context}
        head = "".join(f"<{name}>{text}</{name}>\n" for name, text in facts.items() if text)
        return f"<{self.type}>\n{head}{self.source.text if self.source else ''}\n</{self.type}>"


class ResultBlock(ContentBlock):
    type: Literal["text", "image", "document", "search_result", "tool_reference"]

    @classmethod
    def respelled(cls, given: Json) -> Json:
        unread = ("file",) if given.get("type") == "image" else ("base64", "url", "file")
        is_file = isinstance(source := given.get("source"), dict) and source.get("type") in unread
        return text_part(UNREADABLE) if is_file else super().respelled(given)


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[List[ContentBlock], OR_STRING]

    def as_chat(self) -> list[Json]:
        """Tool results are blocks of a user's turn here, and messages of their own in a chat."""
        results = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.parts}
            for block in self._all("tool_result")
        ]
        blocks = self._all("text", "image", "document", "search_result", "tool_reference")
        if self.role == "system":
            blocks = [block.model_copy(update={"text": _BILLING_LINE.sub("", block.text)}) for block in blocks]
            blocks = [block for block in blocks if block.text or block.type != "text"]
        own = {
            "role": self.role,
            "content": [part for block in blocks for part in block.parts],
            "reasoning": "\n".join(each.thinking or unpack_thought(each.signature) for each in self._all("thinking")),
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in self._all("tool_use")
            ],
        }
        is_empty = all(block.type == "text" and not block.text for block in blocks)
        return results if (results or self.role == "system") and is_empty else [*results, own]

    def _all(self, *kinds: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type in kinds]


class Tool(Body):
    type: str = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False

    @model_validator(mode="after")
    def _check_schema(self) -> "Tool":
        if not is_hosted(self.type) and (self.type != "custom" or self.input_schema is None):
            raise ValueError("must be a custom tool, with an input_schema")
        return self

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
    system: Annotated[List[TextPart], OR_STRING] = []
    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()

    def translated(self) -> Json:
        turns = [
            Turn.model_validate({"role": "system", "content": [dict(part) for part in self.system]}),
            *self.messages,
        ]
        choice, thinking = self.tool_choice, (self.model_extra or {}).get("thinking")
        return {
            "messages": [message for turn in turns for message in turn.as_chat()],
            "continue_final_message": self.messages[-1].role == "assistant",
            "tools": [tool.as_chat() for tool in self._loaded_tools()],
            "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "response_format": self.output_config.format,
            "reasoning_effort": self.output_config.effort,
            "include_reasoning": False if isinstance(thinking, dict) and thinking.get("display") == "omitted" else None,
            "cuts_max_tokens": True,  # the field is required, so clients send a large constant
        }

    def _loaded_tools(self) -> list[Tool]:
        """A deferred one is shown once the conversation names it, or at once if only a hosted search could find it."""
        tools = [tool for tool in self.tools if tool.type == "custom"]
        if any(tool.type.startswith("tool_search") for tool in self.tools):
            return tools
        blocks = (each for turn in self.messages for block in turn.content for each in (block, *block.content))
        named = {self.tool_choice.name, *(block.tool_name or block.name for block in blocks)}
        return [tool for tool in tools if not tool.defer_loading or tool.name in named]


def describe_model(card: Json) -> Json:
    """From OpenAI's description."""
    return {
        "type": "model",
        "id": card["id"],
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
        "max_tokens": card["max_model_len"],
    }


def list_models(cards: list[Json]) -> Json:
    models = [describe_model(card) for card in cards]
    return {"data": models, "has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}


async def respond(service: Service, translated: ChatBody) -> Response:
    return _Format(await chat.prepare(service, translated), translated).response(stream=translated.stream)


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Format(BlockFormat):
    call_prefix = "toolu"

    def __init__(self, generation: Generation, asked: ChatBody) -> None:
        super().__init__(generation, shows_reasoning=asked.include_reasoning)
        self._max_tokens = asked.max_tokens
        self._envelope = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "model": asked.model}

    def begun(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def grown(self, block: Block, text: str, scores: list[msgspec.Raw]) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":  # clients drop a thought that has no signature
            signature = {"type": "signature_delta", "signature": pack_thought(block.text)}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, whole: Json) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body()

    def finish(self) -> Json:
        return self._message()

    def _message(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        return self._envelope | self._ending() | {"content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        if self.last is None:
            return {"stop_reason": None, "stop_sequence": None}
        if isinstance(self.last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_reason}
        reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        if self.is_cut:
            usage, context = self.generation.usage, self.generation.service.info.max_model_len
            is_full = usage.prompt_tokens + usage.completion_tokens == context
            is_short = usage.completion_tokens != self._max_tokens
            reason = "model_context_window_exceeded" if is_full and is_short else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # Anthropic's counts do not overlap
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":
            signature = block.text and pack_thought(block.text)
            return {"type": "thinking", "thinking": block.text if self.shows(block) else "", "signature": signature}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments}
