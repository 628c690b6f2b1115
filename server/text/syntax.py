"""How a model marks reasoning and tool calls in its replies, as far as its chat template shows."""

import json
import random
import string
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

from spillgate.server.config import ServerConfig
from spillgate.server.text.template import ChatTemplate, with_one_instruction


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """The parser takes the variants that models write; a grammar forces the one that is spelled out here."""

    name: str  # as --tool-call-parser has it
    opening: str  # empty if calls are bare JSON, which then must start the answer
    closing: str = ""
    padding: str = ""  # inside the two
    separator: str  # between calls
    arguments_key: str = "arguments"
    is_list: bool = False  # one opening, then a JSON list of calls
    name_ending: str = ""  # if set, the name stands bare before this, and the arguments follow
    takes_xml: bool = False  # the model writes <function=f><parameter=a>..., unless a grammar makes it write JSON
    id_prefix: str = "call_"
    id_length: int = 24

    def new_id(self) -> str:
        return self.id_prefix + "".join(random.choices(string.ascii_letters + string.digits, k=self.id_length))


HERMES = CallSyntax(name="hermes", opening="<tool_call>", closing="</tool_call>", padding="\n", separator="\n")
LLAMA = CallSyntax(name="llama3_json", opening="", separator="; ", arguments_key="parameters")
# Mistral's templates refuse any id but nine letters and digits.
MISTRAL_LIST = CallSyntax(
    name="mistral", opening="[TOOL_CALLS]", separator=", ", is_list=True, id_prefix="", id_length=9
)
MISTRAL = replace(MISTRAL_LIST, separator="", is_list=False, name_ending="[ARGS]")
XML = replace(HERMES, name="qwen3_coder", takes_xml=True)
# A call is a message of its own, which ends the reply.
HARMONY = CallSyntax(
    name="openai",
    opening="<|channel|>commentary to=functions.",
    separator="",
    name_ending=" <|constrain|>json<|message|>",
)
HARMONY_MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]

THINK_TAGS = Thinking("<think>", "</think>")
MISTRAL_THINKING = Thinking("[THINK]", "[/THINK]")
HARMONY_THINKING = Thinking("<|channel|>analysis<|message|>", "<|end|>")


@dataclass(frozen=True)
class ModelSyntax:
    thinking: Thinking | None = None
    calls: CallSyntax | None = None  # None if the template teaches a syntax that is not known here


def infer_syntax(config: ServerConfig, template: ChatTemplate | None) -> ModelSyntax:
    if template is None:
        return ModelSyntax()
    source = template.source
    harmony = HARMONY_THINKING.opening in source
    usual = next((pair for pair in (THINK_TAGS, MISTRAL_THINKING) if pair.closing in source), None)
    thinking = {
        "auto": HARMONY_THINKING if harmony else usual,
        "openai_gptoss": HARMONY_THINKING,
        "none": None,
        "mistral": MISTRAL_THINKING,
    }.get(config.reasoning_parser, THINK_TAGS)
    if thinking == HARMONY_THINKING or (harmony and config.tool_call_parser == "auto"):
        return ModelSyntax(thinking, HARMONY)
    if not template.takes_tools:
        return ModelSyntax(thinking, HERMES)  # which `explain_tools` teaches
    mistral = MISTRAL if "[ARGS]" in source else MISTRAL_LIST
    if config.tool_call_parser != "auto":
        named = (each for each in (HERMES, LLAMA, mistral, HARMONY) if each.name == config.tool_call_parser)
        return ModelSyntax(thinking, next(named, XML))  # which goes by several names
    if "[TOOL_CALLS]" in source:
        return ModelSyntax(thinking, mistral)
    if "<tool_call>" in source and "<arg_key>" not in source:  # that is GLM's own XML
        return ModelSyntax(thinking, XML if "<function=" in source else HERMES)
    return ModelSyntax(thinking, LLAMA if "<|start_header_id|>" in source else None)


def explain_tools(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: the same conversation, with tools, calls and results as plain text."""
    turns: list[dict[str, Any]] = []
    texts: list[list[str]] = []  # of each turn
    previous = None
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        if previous != "tool" or role != "user":  # many templates insist that roles alternate
            rest = {name: value for name, value in message.items() if name != "tool_calls"}  # or they may show twice
            turns.append(rest | {"role": role})
            texts.append([])
        texts[-1] += filter(None, [text, *(_written_call(call["function"]) for call in message.get("tool_calls", []))])
        previous = message["role"]
    for turn, lines in zip(turns, texts, strict=True):
        turn["content"] = "\n".join(lines)
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = _written_call({"name": "NAME", "arguments": {"PARAMETER": "VALUE"}})
        guide = f"You have these tools:\n{listing}\n\nTo use one, write:\n{example}"
        first = turns[0]  # not a system message of its own, which some templates refuse and others already write
        is_system = first["role"] in ("system", "developer")
        first["content"] = f"{first['content']}\n\n{guide}" if is_system else f"{guide}\n\n{first['content']}"
    return turns


def fit_to_harmony(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """gpt-oss's template shows only a first instruction and a turn's first call, and no text beside that call."""
    turns: list[dict[str, Any]] = []
    waiting: OrderedDict[int, dict[str, Any]] = OrderedDict()  # calls, each of which goes right before its result
    places: dict[str | None, int] = {}  # of those, by id
    thoughts: dict[str, str] = {}  # these go with the first
    for message in with_one_instruction(messages):
        if message["role"] == "tool" and waiting:
            call = waiting.pop(places.get(message.get("tool_call_id"), -1), None) or waiting.popitem(last=False)[1]
            turns.append(call | thoughts)
            thoughts = {}
        else:
            turns += waiting.values()
            waiting.clear()
        if calls := message.get("tool_calls"):
            waiting.update(enumerate({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls))
            places = {call.get("id"): place for place, call in reversed(list(enumerate(calls)))}
            thoughts = {"thinking": "\n".join(filter(None, [message.get("thinking"), message["content"]]))}
        else:
            turns.append(message)
    return [*turns, *waiting.values()]


def _written_call(function: dict[str, Any]) -> str:
    return f"{HERMES.opening}\n{json.dumps(function, ensure_ascii=False)}\n{HERMES.closing}"
