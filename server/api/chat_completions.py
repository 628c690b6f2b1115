"""/v1/chat/completions: OpenAI's way to report the chat path."""

from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

from starlette.responses import Response

from spillgate.server.api import chat
from spillgate.server.api.bodies import ChatBody, Tool
from spillgate.server.api.logprobs import LogprobWriter
from spillgate.server.api.replies import Json, new_call_id, openai_response
from spillgate.server.serving.generation import Delta, Generation
from spillgate.server.serving.service import Service
from spillgate.server.text.parser import merged


async def respond(service: Service, body: ChatBody) -> Response:
    generation = await chat.prepare(service, body)
    return openai_response(generation, body, ChatFormat(service, body, generation))


class ChatFormat:
    id_prefix: ClassVar[str] = "chatcmpl"
    whole_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, generation: Generation) -> None:
        self._body, self._generation = body, generation
        self._prompt = generation.requests[0].prompt
        self._logprobs = LogprobWriter(service.tokenizer, tokens_as_ids=body.return_tokens_as_token_ids)
        self._calls: Counter[int] = Counter()  # so far, by choice

    def whole(self, choices: list[Delta]) -> Json:
        reply: Json = {"choices": [self._choice(choice, "message", self._message(choice)) for choice in choices]}
        if self._body.return_token_ids:
            reply["prompt_token_ids"] = self._prompt
        if (count := self._body.prompt_logprobs) is not None:
            reply["prompt_logprobs"] = self._logprobs.for_prompt(self._prompt, self._generation.prompt_scores[0], count)
        return reply

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.is_first:  # a chunk of its own: OpenAI's client would count a first chunk's logprobs twice
            opening = {"role": "assistant", "content": ""}
            chunk = {"choices": [{"index": delta.index, "delta": opening, "logprobs": None, "finish_reason": None}]}
            yield chunk | {"prompt_token_ids": self._prompt} if self._body.return_token_ids else chunk
        yield {"choices": [self._choice(delta, "delta", self._fields(delta) or {"content": ""})]}

    def _message(self, choice: Delta) -> Json:
        fields = self._fields(choice)
        for call in fields.get("tool_calls", []):
            del call["index"]
        return {"role": "assistant", "content": None if fields else "", "refusal": None} | fields

    def _fields(self, delta: Delta) -> Json:
        fields: Json = {}
        calls: list[Json] = []
        for kind, text in merged(delta.parts):
            if kind == "text":
                fields["content"] = fields.get("content", "") + text
            elif kind == "reasoning":
                if self._body.include_reasoning:  # clients are split over the field's name
                    fields["reasoning"] = fields["reasoning_content"] = fields.get("reasoning", "") + text
            elif kind == "call":
                identity = {"index": self._calls[delta.index], "id": new_call_id("call"), "type": "function"}
                calls.append(identity | {"function": {"name": text, "arguments": ""}})
                self._calls[delta.index] += 1
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": self._calls[delta.index] - 1, "function": {"arguments": text}})
        return fields | {"tool_calls": calls} if calls else fields

    def _choice(self, delta: Delta, key: str, content: Json) -> Json:
        choice = {
            "index": delta.index,
            key: content,
            "logprobs": self._logprobs.for_chat(delta.token_ids, delta.logprobs) if self._body.logprobs else None,
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
            is_named = isinstance(self._body.tool_choice, Tool)  # OpenAI ends those with "stop"
            if delta.finish_reason == "stop" and self._calls[delta.index] and not is_named:
                choice["finish_reason"] = "tool_calls"
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if self._body.return_sampling_mask:
            choice["sampling_mask"] = delta.sampling_masks
        return choice
