"""/v1/responses, without stored state: a translation onto the chat path."""
# ruff: noqa: RUF012 (pydantic copies a field's default)

import time
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from spillgate.server.api import chat
from spillgate.server.api.blocks import Block, BlockFormat
from spillgate.server.api.bodies import MAX_MESSAGES, MAX_TOOLS, ChatBody, Function
from spillgate.server.api.errors import ApiError
from spillgate.server.api.fields import Body, List
from spillgate.server.api.output_formats import ResponseFormat
from spillgate.server.api.replies import Json
from spillgate.server.api.translated import TranslatedBody
from spillgate.server.serving.generation import Generation
from spillgate.server.serving.service import Service


class Text(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


Texts = Annotated[
    List[Text], BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given)
]


class Item(Body):
    """One of four kinds, each of which uses some of the fields."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Texts = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Texts = []


class FunctionTool(Function):
    type: Literal["function"]
    strict: bool | None = None  # unlike chat's, it is shown in the reply


class TextOptions(Body):
    format: ResponseFormat | None = None


class ResponsesBody(TranslatedBody):
    unsupported = {
        "background": [False],
        "conversation": [],
        "previous_response_id": [],
        "prompt": [],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    input: Annotated[
        List[Item],
        Field(min_length=1, max_length=MAX_MESSAGES),
        BeforeValidator(lambda given: [{"content": given}] if isinstance(given, str) else given),
    ]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[List[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    metadata: dict[str, str] = {}

    def translated(self) -> Json:
        choice, form = self.tool_choice, self.text.format
        return {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool.model_dump()} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": form if form and form.enforced is not None else None,
        }

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            text = "\n".join(part.text for part in item.content + item.output)
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": text})
            else:  # an assistant's reasoning, text and calls are separate items here, and one turn in a chat
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
                if item.type == "function_call":
                    function = {"name": item.name, "arguments": item.arguments}
                    messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
                else:
                    messages[-1]["reasoning" if item.type == "reasoning" else "content"].append(text)
        for turn in messages:
            if turn["role"] == "assistant":
                turn |= {key: "".join(turn[key]) for key in ("content", "reasoning")}
        return messages


async def respond(service: Service, body: ResponsesBody, translated: ChatBody) -> Response:
    return _Format(await chat.prepare(service, translated), body, translated.model).response(stream=translated.stream)


_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Format(BlockFormat):
    def __init__(self, generation: Generation, body: ResponsesBody, model: str | None) -> None:
        super().__init__(generation)
        self._id, self._numbers = uuid4().hex, count()
        sampling, choice = generation.requests[0].sampling, body.tool_choice
        self._envelope = body.model_dump(include={"instructions", "max_output_tokens", "metadata", "tools"}) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.name},
            "parallel_tool_calls": body.parallel_tool_calls,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def begun(self) -> Iterator[Json]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._envelope | {"status": "in_progress", "output": []})

    def opened(self, block: Block) -> Iterator[Json]:
        empty: Json = {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        yield self._event("output_item.added", output_index=block.index, item=self._item(block) | empty)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        yield self._about(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._about(block, "function_call_arguments.done", name=block.name, arguments=block.text)
        else:
            yield self._about(block, f"{_EVENT_NAMES[block.kind]}.done", text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def ended(self) -> Iterator[Json]:
        yield self._event("incomplete" if self._is_cut else "completed", response=self.whole())

    def failed(self, error: ApiError) -> Iterator[Json]:
        failure = {"status": "failed", "output": [], "error": {"code": "server_error", "message": error.detail}}
        yield self._event("failed", response=self._envelope | failure)

    def whole(self) -> Json:
        usage = self.generation.usage
        return self._envelope | {
            "status": "incomplete" if self._is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    @property
    def _is_cut(self) -> bool:
        return self.last is not None and self.last.finish_reason == "length"

    def _item(self, block: Block) -> Json:
        status = "incomplete" if self._is_cut and block is self.blocks[-1] else "completed"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _item_id(self, block: Block) -> str:
        return f"item_{self._id}_{block.index}"

    def _about(self, block: Block, name: str, /, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
