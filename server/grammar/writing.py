"""Write grammars in llguidance's format: an answer's own, and around it the model's reasoning and tool calls."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from spillgate.engine.errors import RequestError
from spillgate.server.grammar.unions import with_tagged_unions_as_any_of
from spillgate.server.text.parser import ReplySyntax
from spillgate.server.text.syntax import HARMONY_THINKING, CallSyntax, Thinking

MAX_GRAMMAR_LENGTH = 2**20  # characters

Json = dict[str, Any]

# Enough for indented JSON. Without a bound, a model may spend its whole budget on space.
_JSON_OPTIONS = {"whitespace_pattern": r" |\r?\n[ \t]{0,32}"}
_LARK = re.compile(
    r"^[ \t]*(%llguidance\b|start[ \t]*:)", re.MULTILINE
)  # llguidance's test is quadratic in blank lines
_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Grammar:
    param: str  # the request's field, to blame if it does not compile
    definitions: list[Json]  # the first may refer to the others by name

    @functools.cached_property
    def text(self) -> str:
        return json.dumps({"grammars": self.definitions}, ensure_ascii=False)

    def __post_init__(self) -> None:
        _check_length(self.param, self.text)


def from_schema(param: str, schema: Json) -> Grammar:
    return Grammar(param, [{"json_schema": _with_options(schema)}])


def from_regex(param: str, pattern: str) -> Grammar:
    return _lark(param, f"start: /{regex_to_lark(pattern, 'd')}/" if pattern else 'start: ""')


def from_choices(param: str, choices: list[str]) -> Grammar:
    return _lark(param, "start: CHOICE\nCHOICE: " + " | ".join(map(_quoted, choices)))


def from_rules(param: str, text: str) -> Grammar:
    """GBNF or Lark."""
    _check_length(param, text)
    try:
        return _lark(param, text if _LARK.search(text) else gbnf_to_lark(text))
    except Exception as error:  # the converter raises nothing more specific
        raise RequestError(param, f"{param} is neither Lark nor GBNF: {str(error)[:500]}") from error


def for_reply(
    answer: Grammar | None, syntax: ReplySyntax, markers: Mapping[str, int], *, with_prose: bool = False
) -> Grammar:
    """Any reasoning, and then either `answer` or calls to the syntax's tools, or else prose that calls may follow."""

    def mark(text: str) -> str:
        parts = re.split(r"(<\|\w+\|>)", text)
        return " ".join(f"<[{markers[part]}]>" if part in markers else _quoted(part) for part in parts if part)

    thinking, tools = syntax.thinking, syntax.tools
    is_message = thinking == HARMONY_THINKING  # the answer is a message of its own, after that of the reasoning
    header = mark("<|channel|>final<|message|>") * is_message
    answers = [f"{header} @answer"] * bool(answer)
    rules = {"start": "reply", "reply": " | ".join(answers + ["calls"] * bool(tools))}
    if tools and syntax.calls:
        rules |= _call_rules(tools, syntax.calls, mark, single=syntax.single_call or syntax.is_harmony)
        if with_prose:
            rules |= (
                {"reply": f"{header} {_ANY_TEXT} | calls"}
                if is_message
                else _prose_rules(syntax.calls, thinking, markers)
            )
    if thinking:
        rules["start"] = "thought reply" if syntax.starts_thinking else f"({mark(thinking.opening)} thought)? reply"
        rules["thought"] = f"musing {mark('<|start|>assistant')}" if is_message else r"musing /\n{0,2}/"
        if thinking.closing in markers:
            rules["musing"] = f"{_ANY_TEXT} {mark(thinking.closing)}"
        else:
            rules["musing[lazy]"] = f"{_ANY_TEXT} {_quoted(thinking.closing)}"
    main = {"lark_grammar": "\n".join(f"{name}: {rule}" for name, rule in rules.items())}
    inner = [answer.definitions[0] | {"name": "answer"}] if answer else []
    return Grammar(answer.param if answer else "tools", [main, *inner])


def _call_rules(
    tools: Mapping[str, Mapping[str, Any]], syntax: CallSyntax, mark: Callable[[str], str], *, single: bool
) -> dict[str, str]:
    rules = {}
    for number, (name, schema) in enumerate(tools.items()):
        arguments = f"%json {json.dumps(_with_options({**schema, 'type': 'object'}))}"
        if syntax.name_ending:
            rules[f"tool_{number}"] = f"{_quoted(name)} {mark(syntax.name_ending)} {arguments}"
        else:
            head = f'{{"name": {_quoted(name)}, "{syntax.arguments_key}": '
            rules[f"tool_{number}"] = f'{_quoted(head)} {arguments} "}}"'
    rules["tool"] = " | ".join(rules)
    more = "" if single else f"({_quoted(syntax.separator)} call)*"
    if syntax.is_list:
        rules |= {"call": "tool", "opened": f'" "? "[" call {more} "]"'}
    else:
        rest = f"{_quoted(syntax.padding)} tool {_quoted(syntax.padding)} {mark(syntax.closing)}"
        rules |= {"call": f"{mark(syntax.opening)} {rest}", "opened": f"{rest} {more}"}
    return rules | {"calls": f"{mark(syntax.opening)} opened"}


def _prose_rules(syntax: CallSyntax, thinking: Thinking | None, markers: Mapping[str, int]) -> dict[str, str]:
    """Whatever the parser would take for the start of a call must go on as one."""
    if not syntax.opening:
        starts = " | ".join(map(_quoted, ["{", thinking.opening] if thinking else ["{"]))
        return {"reply": "PROSE | calls", "PROSE": rf"{_ANY_TEXT} & ~(/\s*/ ({starts}) {_ANY_TEXT})"}
    marked = f" | PROSE <[{markers[syntax.opening]}]> opened" if syntax.opening in markers else ""
    return {
        "reply": f"PROSE | spelled opened{marked}",
        "spelled[lazy]": f"PROSE {_quoted(syntax.opening)}",
        "PROSE": _ANY_TEXT,
    }


def _with_options(schema: Json) -> Json:
    own = schema.get("x-guidance")
    return with_tagged_unions_as_any_of(schema) | {"x-guidance": (own if isinstance(own, dict) else {}) | _JSON_OPTIONS}


def _lark(param: str, text: str) -> Grammar:
    return Grammar(param, [{"lark_grammar": text}])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark's strings take no raw DEL


def _check_length(param: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise RequestError(param, f"The grammar of {param} may hold at most {MAX_GRAMMAR_LENGTH:,} characters.")
