"""The chat path: `prepare` takes a conversation to a generation, and `ChatFormat` is OpenAI's way to report it."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any, ClassVar

import pydantic_core
from starlette.responses import Response

from spillgate.engine.api import Request
from spillgate.engine.errors import RequestError
from spillgate.server.api.bodies import ChatBody, Message, ToolCall
from spillgate.server.api.logprobs import LogprobWriter
from spillgate.server.api.prepare import engine_request, text_rules
from spillgate.server.api.replies import Json, openai_response
from spillgate.server.generation import Delta, Generation
from spillgate.server.service import Service


async def respond(service: Service, body: ChatBody, model: str) -> Response:
    generation = await prepare(service, body)
    return openai_response(generation, body, model, ChatFormat(service, body, generation))


async def prepare(service: Service, body: ChatBody) -> Generation:
    arrived_at = time.monotonic()
    request = await asyncio.to_thread(_engine_request, service, body)
    return Generation(service, [request], text_rules(body), arrived_at)


def _engine_request(service: Service, body: ChatBody) -> Request:
    if service.template is None:
        message = "This model has no chat template. Use /v1/completions, or start the server with --chat-template."
        raise RequestError("messages", message)
    variables = body.model_dump(include={"reasoning_effort", "documents"}, exclude_none=True)
    prompt = service.template.render(
        [_for_template(message) for message in body.messages],
        variables | body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )
    return engine_request(
        service,
        body,
        prompt,
        prompt_param="messages",
        default_max_tokens=service.info.max_model_len,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )


def _for_template(message: Message) -> dict[str, Any]:
    """Templates expect content as one string, arguments as objects, and absent keys rather than nulls."""
    turn = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
    content = message.content or ""
    turn["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    if reasoning := message.reasoning_content or message.reasoning:
        turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    if message.tool_calls:
        turn["tool_calls"] = [_call_for_template(call) for call in message.tool_calls]
    return turn


def _call_for_template(call: ToolCall) -> dict[str, Any]:
    plain = call.model_dump(exclude_none=True)
    if isinstance(arguments := call.function.arguments, str):
        try:
            plain["function"]["arguments"] = pydantic_core.from_json(arguments or "{}")
        except ValueError as error:
            raise RequestError("messages", f"A tool call's arguments are not valid JSON: {error}") from error
    return plain


class ChatFormat:
    id_prefix: ClassVar[str] = "chatcmpl"
    whole_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, generation: Generation) -> None:
        self._body, self._generation = body, generation
        self._prompt = generation.requests[0].prompt
        self._logprobs = LogprobWriter(service.tokenizer, tokens_as_ids=body.return_tokens_as_token_ids)

    def whole(self, choices: list[Delta]) -> Json:
        reply: Json = {
            "choices": [
                self._choice(choice, "message", {"role": "assistant", "content": choice.text, "refusal": None})
                for choice in choices
            ]
        }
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
        yield {"choices": [self._choice(delta, "delta", {"content": delta.text})]}

    def _choice(self, delta: Delta, key: str, content: Json) -> Json:
        choice = {
            "index": delta.index,
            key: content,
            "logprobs": self._logprobs.for_chat(delta.token_ids, delta.logprobs) if self._body.logprobs else None,
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice
