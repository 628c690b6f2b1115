"""The one chat path, from a conversation to a generation. Each wire format is a translation around it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count, groupby
from typing import TYPE_CHECKING, Any

from spillgate.engine.errors import RequestError
from spillgate.server.api.bodies import ChatBody, ImagePart, Message, Tool, ToolCall
from spillgate.server.api.prepare import answer_grammar, engine_request, fit_to_grammar, limit_prompt_scores, text_rules
from spillgate.server.api.translated import UNREADABLE
from spillgate.server.grammar import writing
from spillgate.server.grammar.budget import ThinkingBudget
from spillgate.server.grammar.writing import Grammar
from spillgate.server.serving.generation import Generation
from spillgate.server.serving.service import Service
from spillgate.server.text.literals import as_arguments
from spillgate.server.text.parser import ReplySyntax
from spillgate.server.text.probes import THOUGHT_KEYS, switches
from spillgate.server.text.prompter import Prompter
from spillgate.server.text.syntax import Markers
from spillgate.server.text.template import Turn

if TYPE_CHECKING:
    from spillgate.server.images.prompts import Placed

_NO_PARAMETERS = {"additionalProperties": False}
_IMAGE_THREADS = ThreadPoolExecutor(8, "spillgate-images")  # they wait for hosts and for each other, and text must not


async def prepare(service: Service, body: ChatBody) -> Generation:
    threads = _IMAGE_THREADS if any(map(_images, body.messages)) else None
    return await asyncio.get_running_loop().run_in_executor(threads, _prepare, service, body, time.monotonic())


def render(service: Service, body: ChatBody) -> tuple[str, list["Placed"]]:
    """The prompt, and the images that stand in it."""
    prompter = _prompter(service, body)
    shown = [(place, part.image_url.url) for place, each in enumerate(body.messages) for part in _images(each)]
    if (sent := next((place for place, _ in shown if body.messages[place].role != "tool"), None)) is not None:
        service.info.check_takes_images(f"messages[{sent}].content")
    if not shown or service.info.no_images:
        return _render(prompter, body, lambda *_: f"\n{UNREADABLE}\n"), []
    if body.truncate_prompt_tokens:
        raise RequestError("truncate_prompt_tokens", "truncate_prompt_tokens cannot be combined with images")
    images = service.images.read([url for _, url in shown], body.cache_salt)
    return service.images.write(images, prompter.template, partial(_render, prompter, body))


def _render(prompter: Prompter, body: ChatBody, image: Callable[[str, int], str]) -> str:
    """`image` gives the text for the conversation's nth, in a turn of some role."""
    if body.documents and "documents" not in prompter.template.names:
        raise RequestError("documents", "This model's chat template shows no documents. Put them in a message.")
    numbers = count()
    messages = [_for_template(prompter, each, lambda role: image(role, next(numbers))) for each in body.messages]
    variables = prompter.variables(body.reasoning_effort, body.chat_template_kwargs)
    variables = prompter.escape(body.model_dump(include={"documents"}, exclude_none=True)) | variables
    tools = prompter.escape([tool.model_dump(exclude_none=True) for tool in body.tools])
    write = partial(prompter.render, tools=tools, may_call=body.tool_choice != "none")
    if (thinking := prompter.syntax.thinking) and (thought := _unfinished_thought(body, thinking)) is not None:
        # A template would close it, or drop it.
        prompt = write(messages[:-1], variables=variables | switches(True), add_generation_prompt=True)
        opening = "" if prompt.rstrip().endswith(thinking.opening) else thinking.opening
        thought = thought if opening else thought.lstrip("\n")
        return f"{prompt}{opening}{prompter.escape(thought)}"
    return write(
        messages,
        variables=variables,
        add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )


def _prompter(service: Service, body: ChatBody) -> Prompter:
    if service.template is None:
        message = "This model has no chat template. Use /v1/completions, or start the server with --chat-template."
        raise RequestError("messages", message)
    return service.prompters[service.template.for_tools if body.tools else service.template]


def _unfinished_thought(body: ChatBody, thinking: Markers) -> str | None:
    """That of a final message which is to be continued."""
    last = body.messages[-1]
    if not (body.continue_final_message and last.role == "assistant" and body.messages[1:]):
        return None
    text = _text(last, str, lambda _: "").lstrip()
    if thinking.opening and text.startswith(thinking.opening) and thinking.closing not in text:
        return text.removeprefix(thinking.opening)
    return last.reasoning_content or last.reasoning if last.content is None else None


def _prepare(service: Service, body: ChatBody, arrived_at: float) -> Generation:
    prompt, images = render(service, body)
    answer = answer_grammar(body)
    syntax = _reply_syntax(_prompter(service, body), body, prompt, answer)
    if grammar := _grammar(service, body, answer, syntax):
        fit_to_grammar(body, body.n)
    request = engine_request(
        service,
        body,
        prompt,
        prompt_param="messages",
        default_max_tokens=service.info.max_model_len,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    if images:
        request = replace(request, images=service.images.locate(images, request.prompt))
    if body.prompt_logprobs is not None:
        limit_prompt_scores("prompt_logprobs", len(request.prompt) * (1 + body.prompt_logprobs))
    budget = 0 if body.reasoning_effort == "none" else body.thinking_token_budget
    rules = replace(
        text_rules(service, body),
        starts_text=not (answer or body.continue_final_message),  # a grammar's text is shown to the byte
        syntax=syntax if syntax.thinking or syntax.calls or syntax.answer != Markers() else None,
        budget=_budget(budget, syntax, request.sampling.max_tokens),
    )
    return Generation(service, [request], rules, arrived_at, grammar)


def _reply_syntax(prompter: Prompter, body: ChatBody, prompt: str, answer: Grammar | None) -> ReplySyntax:
    own, tools, end = prompter.syntax, body.callable_tools, prompt.rstrip()
    is_exact = bool(
        answer or (tools and (body.tool_choice != "auto" or body.allowed_tools or any(t.strict for t in tools)))
    )
    may_wait = not (body.stream or body.stop or is_exact or body.thinking_token_budget is not None)
    # A template may open the reasoning itself, close it at once to turn it off, or open the answer.
    has_opened = body.continue_final_message or bool(own.answer.opening and end.endswith(own.answer.opening.rstrip()))
    thinking, starts_thinking = own.thinking, False
    if thinking and body.continue_final_message:
        starts_thinking = _unfinished_thought(body, thinking) is not None
        thinking, has_opened = (thinking, False) if starts_thinking else (None, True)
    elif thinking and (has_opened or prompter.has_closed_thought(prompt)):
        thinking = None
    elif thinking:
        starts_thinking = end.endswith(thinking.opening) or (prompter.always_thinks and not (may_wait or is_exact))
    return ReplySyntax(
        thinking=thinking,
        starts_thinking=starts_thinking,
        answer=own.answer._replace(opening="") if has_opened else own.answer,
        calls=own.calls if tools else None,
        may_wait=may_wait,
        is_exact=is_exact,
        tools={tool.name: tool.parameters or _NO_PARAMETERS for tool in tools},
        single_call=not body.parallel_tool_calls or isinstance(body.tool_choice, Tool),
    )


def _budget(tokens: int | None, syntax: ReplySyntax, max_tokens: int) -> ThinkingBudget | None:
    if tokens is None or syntax.thinking is None or not 0 <= tokens < max_tokens:  # it could never be reached
        return None
    return ThinkingBudget(tokens, "" if syntax.starts_thinking else syntax.thinking.opening, syntax.thinking.closing)


def _grammar(service: Service, body: ChatBody, answer: Grammar | None, syntax: ReplySyntax) -> Grammar | None:
    """A forced call rules out an answer. An optional one is constrained if the answer is too, or its tool is strict."""
    if not syntax.is_exact:
        return None
    markers, strict = service.tokenizer.markers, {tool.name for tool in body.callable_tools if tool.strict}
    if body.tool_choice not in ("auto", "none"):
        return writing.for_reply(None, syntax, markers, strict=strict)
    return writing.for_reply(answer, syntax, markers, with_prose=not answer, strict=strict)


def _images(message: Message) -> list[ImagePart]:
    return [part for part in message.content if part.type == "image_url"] if isinstance(message.content, list) else []


def _text(message: Message, escape: Callable[[str], str], image: Callable[[str], str], between: str = "\n") -> str:
    if not isinstance(message.content, list):
        return escape(message.content or "")
    pieces = []
    for kind, run in groupby(message.content, lambda part: part.type):
        texts = [part.text if part.type == "text" else image(message.role) for part in run]
        pieces.append(escape(between.join(texts)) if kind == "text" else "".join(texts))
    return "".join(pieces)


def _for_template(prompter: Prompter, message: Message, image: Callable[[str], str]) -> Turn:
    """Templates expect content as one string, arguments as objects, and absent keys rather than nulls."""
    escape, has_tags = prompter.escape, message.role in ("system", "developer", "assistant")
    turn: Turn = {"role": message.role} | escape(
        message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    )
    turn["content"] = _text(
        message, prompter.escape_all_but_tags if has_tags else escape, image, prompter.template.between_parts
    )
    if reasoning := message.reasoning_content or message.reasoning:
        turn |= dict.fromkeys(THOUGHT_KEYS, escape(reasoning))
    if message.tool_calls and message.role == "assistant":
        turn["tool_calls"] = escape([_call_for_template(call) for call in message.tool_calls])
    return turn


def _call_for_template(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "function": {"name": call.function.name, "arguments": as_arguments(call.function.arguments)}}
