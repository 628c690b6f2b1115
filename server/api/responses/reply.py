"""A reply as output items, and the events that build them."""

import json
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

import msgspec
from starlette.responses import Response

from spillgate.server.api import chat
from spillgate.server.api.blocks import Block, BlockFormat
from spillgate.server.api.bodies import ChatBody
from spillgate.server.api.errors import ApiError
from spillgate.server.api.logprobs import TextScores
from spillgate.server.api.replies import Json
from spillgate.server.api.responses.body import ITEMS, ResponsesBody
from spillgate.server.api.responses.store import Store, Stored
from spillgate.server.api.responses.tools import Callee
from spillgate.server.api.translated import pack_thought
from spillgate.server.serving.generation import Generation
from spillgate.server.serving.service import Service

# For each type of item: how its id starts, and what its events are called.
_TYPES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "tool_search_call": ("tsc", ""),
}
_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", "tool_search": "tool_search_call"}


async def respond_with_items(
    service: Service, body: ResponsesBody, translated: ChatBody, store: Store, caller: Hashable
) -> Response:
    keep = partial(store.put, caller) if body.store and store.capacity else None
    return _Format(await chat.prepare(service, translated), body, translated, keep).response(stream=translated.stream)


class _Format(BlockFormat):
    def __init__(
        self, generation: Generation, body: ResponsesBody, asked: ChatBody, keep: Callable[[str, Stored], bool] | None
    ) -> None:
        scores = TextScores(generation, tokens_as_ids=asked.return_tokens_as_token_ids) if asked.logprobs else None
        super().__init__(generation, shows_reasoning=asked.include_reasoning, scores=scores)
        self._body, self._keep, self._id, self._numbers = body, keep, uuid4().hex, count()
        self._packs_reasoning = "reasoning.encrypted_content" in body.include or not asked.include_reasoning
        self._input, self._pieces_read = "", 0  # of an open call to a custom tool
        sampling, choice, form = generation.requests[0].sampling, body.tool_choice, body.text.format
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
        self._envelope = body.model_dump(include={*repeated, "top_logprobs"}) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": asked.model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "reasoning": {"effort": asked.reasoning_effort, "summary": None},
            "text": {"format": {"type": "text"}},
            "tools": [tool.shown() for tool in body.tools if not tool.is_left_out],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
            "store": keep is not None,
            "error": None,
            "incomplete_details": None,
        }
        if form and form.enforced is not None:
            shown = {"type": form.type, "name": form.name, "schema": form.enforced}
            self._envelope["text"] = {"format": shown if form.type == "json_schema" else {"type": "json_object"}}

    def begun(self) -> Iterator[Json]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._envelope | {"status": "in_progress", "output": []})

    def opened(self, block: Block) -> Iterator[Json]:
        self._input, self._pieces_read = "", 0
        empty: Json = {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        yield self._event("output_item.added", output_index=block.index, item=self._item(block) | empty)
        if block.kind != "call" and self.shows(block):
            yield self._about(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, text: str, scores: list[msgspec.Raw]) -> Iterator[Json]:
        kind = self._type(block)
        if kind == "custom_tool_call":
            # Decoding starts over each time, so it is done ever more rarely.
            if len(block.pieces) > self._pieces_read * 1.02:
                self._pieces_read = len(block.pieces)
                yield from self._grow_input(block, block.so_far.get("input"))
        elif kind != "tool_search_call":
            extra = {"logprobs": scores} if kind == "message" else {}
            yield self._about(block, f"{_TYPES[kind][1]}.delta", delta=text, **extra)

    def closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        done = f"{_TYPES[item['type']][1]}.done"
        if item["type"] == "function_call":
            yield self._about(block, done, name=item["name"], arguments=item["arguments"])
        elif item["type"] == "custom_tool_call":
            yield from self._grow_input(block, item["input"])
            yield self._about(block, done, input=item["input"])
        elif item.get("content"):
            extra = {"logprobs": block.scores} if block.kind == "text" else {}
            yield self._about(block, done, text=block.text, **extra)
            yield self._about(block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ended(self, whole: Json) -> Iterator[Json]:
        yield self._event(whole["status"], response=whole)

    def failed(self, error: ApiError) -> Iterator[Json]:
        cause = {"code": "invalid_prompt" if error.status_code == 400 else "server_error", "message": error.detail}
        yield self._event("failed", response=self._envelope | {"status": "failed", "output": [], "error": cause})

    def finish(self) -> Json:
        usage = self.generation.usage
        response: Json = self._envelope | {
            "status": "incomplete" if self.is_cut else "completed",
            "completed_at": None if self.is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if self.is_cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if self._keep:
            stored = Stored(ITEMS.dump_json(self._body.input, exclude_defaults=True), msgspec.json.encode(response))
            response["store"] = self._keep(response["id"], stored)
        return response

    def _grow_input(self, block: Block, text: object) -> Iterator[Json]:
        if isinstance(text, str) and text.startswith(self._input) and text != self._input:
            yield self._about(block, "custom_tool_call_input.delta", delta=text[len(self._input) :])
            self._input = text

    def _callee(self, block: Block) -> Callee:
        return self._body.toolbox.callees.get(block.name) or Callee("function", block.name)

    def _type(self, block: Block) -> str:
        return {"reasoning": "reasoning", "text": "message"}.get(block.kind) or _CALL_TYPES[self._callee(block).type]

    def _item(self, block: Block) -> Json:
        status = "incomplete" if self.is_cut and block is self.blocks[-1] else "completed"
        item: Json = {"id": self._item_id(block), "type": self._type(block), "status": status}
        if block.kind == "text":
            return item | {"role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            item["encrypted_content"] = pack_thought(block.text) if self._packs_reasoning and block.text else None
            return item | {"summary": [], "content": [_part(block)] if self.shows(block) else []}
        callee, item["call_id"] = self._callee(block), block.call_id
        if callee.type == "tool_search":
            return item | {"execution": "client", "arguments": block.arguments}
        item |= {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
        if callee.type == "custom":
            return item | {"input": _input(block.arguments, "" if block.is_open else block.text)}
        return item | {"arguments": json.dumps(block.arguments, ensure_ascii=False) if block.is_open else block.text}

    def _item_id(self, block: Block) -> str:
        """An `item_reference` finds the item by it."""
        return f"{_TYPES[self._type(block)][0]}_{self._id}_{block.index}"

    def _about(self, block: Block, name: str, /, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": block.scores[:]}


def _input(arguments: Json, otherwise: str) -> str:
    """Of a custom tool. A model may give its one parameter another name, or none of the right kind."""
    text = arguments.get("input", next(iter(arguments.values()), "") if len(arguments) < 2 else None)
    return text if isinstance(text, str) else otherwise
