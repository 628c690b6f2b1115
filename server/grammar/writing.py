"""Write grammars in llguidance's format: an answer's own, and around it the model's reasoning and tool calls."""

import functools
import json
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from spillgate.engine.errors import RequestError
from spillgate.server.grammar.arguments import arguments_rule
from spillgate.server.grammar.rules import ANY_TEXT, NOTHING, Rules, check_length, quoted, with_options
from spillgate.server.text.parser import ReplySyntax
from spillgate.server.text.syntax import KEY, NAME, CallSyntax, Tags, start_of, units

Json = dict[str, Any]

_LARK = re.compile(
    r"^[ \t]*(%llguidance\b|start[ \t]*:)", re.MULTILINE
)  # llguidance's test is quadratic in blank lines


@dataclass(frozen=True)
class Grammar:
    param: str  # the request's field, to blame if it does not compile
    definitions: list[Json]  # the first may refer to the others by name

    @functools.cached_property
    def text(self) -> str:
        return json.dumps({"grammars": self.definitions}, ensure_ascii=False)

    def __post_init__(self) -> None:
        check_length(self.param, self.text)


def from_schema(param: str, schema: Json) -> Grammar:
    return Grammar(param, [{"json_schema": with_options(schema)}])


def from_regex(param: str, pattern: str) -> Grammar:
    return _lark(param, f"start: /{regex_to_lark(pattern, 'd')}/" if pattern else 'start: ""')


def from_choices(param: str, choices: list[str]) -> Grammar:
    return _lark(param, "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, choices)))


def from_rules(param: str, text: str) -> Grammar:
    """GBNF or Lark."""
    check_length(param, text)
    try:
        return _lark(param, text if _LARK.search(text) else gbnf_to_lark(text))
    except Exception as error:  # the converter raises nothing more specific
        raise RequestError(param, f"{param} is neither Lark nor GBNF: {str(error)[:500]}") from error


def for_reply(
    answer: Grammar | None,
    syntax: ReplySyntax,
    markers: Mapping[str, int],
    *,
    with_prose: bool = False,
    strict: Container[str] = (),
) -> Grammar:
    """Any reasoning, and then either `answer` or calls to the syntax's tools, or else prose that calls may follow.

    The schemas of tools that are not `strict` are followed as far as they can be, and never refused. Beside prose they
    are not followed at all, unless the syntax cannot be spelled without their keys.
    """
    rules, thinking, calls = Rules(markers, syntax.spelling()), syntax.thinking, syntax.calls
    opening, closing = map(rules.text, syntax.answer)
    # Calls may come after some space. Then so must all else, or a line break would commit the model to a call.
    space = r"/[\n ]{0,4}/" if calls and syntax.tools else ""
    opening = f"{space} {opening}" if syntax.answer.opening else opening
    replies = [f"{opening} @answer ({closing})?"] * bool(answer)
    if calls and syntax.tools:
        if with_prose and not (isinstance(calls.arguments, Tags) and KEY in calls.arguments.tail):
            syntax = replace(
                syntax, tools={name: syntax.tools[name] if name in strict else {} for name in syntax.tools}
            )
        tools = _Calls(rules, calls, syntax, strict)
        closes_answer = calls.opening and start_of(calls.opening) == start_of(syntax.answer.closing)
        empty_answer = opening if closes_answer else ""
        # Otherwise the prose may be empty. A second way to start a call would halve the tools that llguidance takes.
        if not with_prose or calls.is_bare or syntax.answer.opening or syntax.is_harmony:
            replies.append(f"{empty_answer} {space} {tools.after((calls.opening + calls.head).lstrip())}")
        if with_prose:
            replies += [f"{opening} {each}" for each in _prose(rules, syntax, calls, tools)]
    start = rules.add(" | ".join(replies))
    if thinking:
        thought = rf"{rules.until(thinking.closing)} /\n{{0,2}}/"
        if not syntax.starts_thinking:
            thought = f"({space} {rules.text(thinking.opening)} {thought})?"
        start = f"{thought} {start}"
    inner = [answer.definitions[0] | {"name": "answer"}] if answer else []
    return Grammar(answer.param if answer else "tools", [{"lark_grammar": rules.lark(start)}, *inner])


class _Calls:
    def __init__(self, rules: Rules, calls: CallSyntax, syntax: ReplySyntax, strict: Container[str]) -> None:
        self._rules, self._calls = rules, calls
        self._arguments = {
            name: rules.add(arguments_rule(rules, calls.arguments, schema, is_strict=name in strict))
            for name, schema in syntax.tools.items()
        }
        self._more = "" if syntax.single_call or syntax.is_harmony else f"{self._one(calls.separator + calls.head)}*"

    def after(self, head: str) -> str:
        """All of them, with `head` before the first one's arguments. A last line break must not force another."""
        return rf'{self._one(head)} {self._more} {self._rules.text(self._calls.closing)} "\n"?'

    def _one(self, head: str) -> str:
        pieces = units(head)  # what all tools share is written once, or the parser would track it for each
        shared = next((place for place, unit in enumerate(pieces) if NAME in unit), len(pieces))
        own, text = "".join(pieces[shared:]), self._rules.text
        each = (
            f"{text(own.replace(NAME, name))} {arguments} {text(self._calls.tail.replace(NAME, name))}"
            for name, arguments in self._arguments.items()
        )
        return self._rules.add(f"{text(''.join(pieces[:shared]))} ({' | '.join(each)})")


def _prose(rules: Rules, syntax: ReplySyntax, calls: CallSyntax, tools: _Calls) -> list[str]:
    """Whatever the parser would take for the start of a call must go on as one."""
    prose, closing = ANY_TEXT, rules.text(syntax.answer.closing)
    if calls.is_bare and not syntax.answer.opening:
        starts = [(calls.opening + calls.head).lstrip()[0], *(syntax.thinking or ())[:1]]
        prose += rf" & ~(/\s*/ ({' | '.join(map(quoted, filter(None, starts)))}) {ANY_TEXT})"
    if trigger := start_of(calls.after_text):
        prose += f" & ~({ANY_TEXT} {quoted(trigger)} {ANY_TEXT})"
    replies = [f"{rules.add(prose, is_terminal=True)} ({closing})?"]
    if trigger := rules.whole_start(calls.after_text, trigger):
        rest = rules.add(tools.after(calls.after_text.removeprefix(trigger)))
        if not syntax.is_harmony:
            replies.append(f"{rules.until(trigger, prose)} {rest}")
        if closing != NOTHING:
            replies.append(f"{rules.until(syntax.answer.closing, prose)} {rules.text(trigger)} {rest}")
    return replies


def _lark(param: str, text: str) -> Grammar:
    return Grammar(param, [{"lark_grammar": text}])
