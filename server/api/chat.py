"""The one chat path, from a conversation to a generation. Each wire format is a translation around it."""

import asyncio
import time
from dataclasses import replace
from typing import Any

import pydantic_core

from spillgate.engine.errors import RequestError
from spillgate.server.api.bodies import ChatBody, Message, Tool, ToolCall
from spillgate.server.api.prepare import answer_grammar, engine_request, fit_to_grammar, limit_prompt_scores, text_rules
from spillgate.server.grammar import writing
from spillgate.server.grammar.budget import ThinkingBudget
from spillgate.server.grammar.writing import Grammar
from spillgate.server.serving.generation import Generation
from spillgate.server.serving.service import Service
from spillgate.server.text.parser import ReplySyntax
from spillgate.server.text.syntax import HARMONY, HERMES, explain_tools, fit_to_harmony

_NO_PARAMETERS = {"additionalProperties": False}


async def prepare(service: Service, body: ChatBody) -> Generation:
    return await asyncio.to_thread(_prepare, service, body, time.monotonic())


def render(service: Service, body: ChatBody) -> str:
    if service.template is None:
        message = "This model has no chat template. Use /v1/completions, or start the server with --chat-template."
        raise RequestError("messages", message)
    if body.documents and "documents" not in service.template.names:
        raise RequestError("documents", "This model's chat template shows no documents. Put them in a message.")
    messages = [_for_template(service, message) for message in body.messages]
    variables = service.escape(body.model_dump(include={"reasoning_effort", "documents"}, exclude_none=True))
    if body.reasoning_effort == "none":
        variables["enable_thinking"] = False
    tools = service.escape([tool.model_dump(exclude_none=True) for tool in body.tools])
    if service.syntax.calls == HARMONY:
        messages = fit_to_harmony(messages)
        for tool in tools:
            tool["function"].setdefault("description", "")  # or the template fails
    if not service.template.takes_tools:  # past calls need words even if no tool is offered now
        messages = explain_tools(messages, [] if body.tool_choice == "none" else tools)
    elif tools:
        variables["tools"] = tools
    return service.template.render(
        messages,
        variables | body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )


def _prepare(service: Service, body: ChatBody, arrived_at: float) -> Generation:
    prompt = render(service, body)
    syntax = _reply_syntax(service, body, prompt)
    answer = answer_grammar(body)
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
    if body.prompt_logprobs is not None:
        limit_prompt_scores("prompt_logprobs", len(request.prompt) * (1 + body.prompt_logprobs))
    rules = replace(
        text_rules(service, body),
        starts_text=not (answer or body.continue_final_message),  # a grammar's text is shown to the byte
        syntax=syntax if syntax.thinking or syntax.calls else None,
        budget=_budget(body.thinking_token_budget, syntax, request.sampling.max_tokens),
    )
    return Generation(service, [request], rules, arrived_at, grammar)


def _reply_syntax(service: Service, body: ChatBody, prompt: str) -> ReplySyntax:
    thinking, calls, tools = service.syntax.thinking, service.syntax.calls, body.callable_tools
    if tools and not calls and body.tool_choice == "auto":
        message = "This model's way of calling tools is not known. Force a call, or start with --tool-call-parser."
        raise RequestError("tool_choice", message)
    # A template may open the reasoning itself, or close it at once to turn it off.
    starts_thinking = thinking is not None and prompt.rstrip().endswith(thinking.opening)
    has_thought = thinking is not None and (body.continue_final_message or prompt.rstrip().endswith(thinking.closing))
    return ReplySyntax(
        thinking=None if has_thought and not starts_thinking else thinking,
        starts_thinking=starts_thinking,
        calls=(calls or HERMES) if tools else None,
        tools={tool.name: tool.parameters or _NO_PARAMETERS for tool in tools},
        single_call=not body.parallel_tool_calls or isinstance(body.tool_choice, Tool),
    )


def _budget(tokens: int | None, syntax: ReplySyntax, max_tokens: int) -> ThinkingBudget | None:
    if tokens is None or syntax.thinking is None or not 0 <= tokens < max_tokens:  # it could never be reached
        return None
    return ThinkingBudget(tokens, "" if syntax.starts_thinking else syntax.thinking.opening, syntax.thinking.closing)


def _grammar(service: Service, body: ChatBody, answer: Grammar | None, syntax: ReplySyntax) -> Grammar | None:
    """A forced call rules out an answer. An optional one is constrained if the answer is too, or its tool is strict."""
    markers = service.tokenizer.markers
    if body.tool_choice not in ("auto", "none"):
        return writing.for_reply(None, syntax, markers)
    if answer:
        return writing.for_reply(answer, syntax, markers)
    if any(tool.strict for tool in body.callable_tools):
        schemas = {tool.name: syntax.tools[tool.name] if tool.strict else {} for tool in body.callable_tools}
        return writing.for_reply(None, replace(syntax, tools=schemas), markers, with_prose=True)
    return None


def _for_template(service: Service, message: Message) -> dict[str, Any]:
    """Templates expect content as one string, arguments as objects, and absent keys rather than nulls."""
    turn: dict[str, Any] = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    turn = {"role": message.role} | {key: service.escape(text) for key, text in turn.items()}
    content = message.content or ""
    escape = service.escape if message.role in ("user", "tool") else service.escape_all_but_tags
    turn["content"] = escape(content if isinstance(content, str) else "\n".join(part.text for part in content))
    if reasoning := service.escape(message.reasoning_content or message.reasoning):
        turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    if message.tool_calls:
        turn["tool_calls"] = service.escape([_call_for_template(call) for call in message.tool_calls])
    return turn


def _call_for_template(call: ToolCall) -> dict[str, Any]:
    plain = call.model_dump(exclude_none=True)
    if isinstance(arguments := call.function.arguments, str):
        try:
            plain["function"]["arguments"] = pydantic_core.from_json(arguments or "{}")
        except ValueError as error:
            raise RequestError("messages", f"A tool call's arguments are not valid JSON: {error}") from error
    return plain
