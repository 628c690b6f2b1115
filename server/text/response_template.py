"""A tokenizer's `response_template`, with which transformers parses replies, as a syntax of ours."""

import re
from dataclasses import replace
from typing import Any

from spillgate.server.text.known import CALLS
from spillgate.server.text.schemas import follow
from spillgate.server.text.syntax import KEY, NAME, TYPE, CallSyntax, Literals, Markers, Syntax, Tags

_VALUE = "\ue010"
_GROUPS = {"name": NAME, "key": KEY, "value": _VALUE}
_ATOM = r"(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])"  # of a regex: an escape, a class, or another character


def declared_syntax(template: Any) -> Syntax:
    """As far as its markers are literal text, or regexes that spell some."""
    fields = follow(template, "fields")
    if not isinstance(fields, dict):
        return Syntax()
    thought = _markers(
        next((fields[key] for key in ("thinking", "reasoning_content", "reasoning") if key in fields), 0)
    )
    answer = _markers(fields.get("content"))
    return Syntax(
        thinking=Markers(*map(str.strip, thought)) if thought.closing else None,
        answer=Markers(*map(str.strip, answer)) if answer.opening else Markers(),
        calls=_calls(fields.get("tool_calls")),
    )


def _calls(field: Any) -> CallSyntax | None:
    (opening, closing), content = _markers(field), follow(field, "content")
    options = follow(field, "content_args")
    if content == "python-call-list":
        return replace(CALLS["pythonic"], opening=f"{opening}[", closing=f"]{closing}")
    if content == "xml-inline" and NAME in opening:
        head, _, tail = _example(str(follow(options, "tag_pattern"))).partition(_VALUE)
        tags = Tags(head=head, tail=tail)
        return CallSyntax(head=opening, arguments=tags, tail=closing) if tags.is_readable else None
    if content != "json" or not opening:
        return None
    if NAME in opening:
        ((quote, _), *_), is_own = follow(options, "string_delims") or ['""'], bool(follow(options, "unquoted_keys"))
        own = Literals(assignment=":", comma=",", quote=quote, has_bare_keys=True)
        return CallSyntax(head=opening, arguments=own if is_own else Literals(), tail=closing)
    name, arguments = (
        str(follow(field, "transform", "function", key) or key).strip("{}").rpartition(".")[2]
        for key in ("name", "arguments")
    )
    head = f'{{"{name}": "{NAME}", "{arguments}": '
    if follow(field, "transform_each"):
        return CallSyntax(opening=f"{opening}[", head=head, tail="}", separator=", ", closing=f"]{closing}")
    return CallSyntax(head=opening + head, tail=f"}}{closing}")


def _markers(field: Any) -> Markers:
    def one(side: str) -> str:
        if pattern := follow(field, f"{side}_pattern"):
            return _example(str(pattern))
        literal = follow(field, side) or ""
        return str(literal[0] if isinstance(literal, list) else literal)

    return Markers(one("open"), one("close"))


def _example(pattern: str) -> str:
    """A short text that matches, with holes for its groups. Of alternatives, it takes the longest."""
    pattern = re.sub(rf"\(\?P<(\w+)>{_ATOM}*\)", lambda group: _GROUPS.get(group[1], TYPE), pattern)
    pattern = re.sub(rf"{_ATOM}[*?]\??", "", _unanchored(pattern))
    while group := re.search(rf"(?<!\\)\((\?[:=!])?({_ATOM}*)\)([*?]?)", pattern):
        is_absent = group[3] or group[1] in ("?=", "?!")
        longest = "" if is_absent else max(re.split(r"(?<!\\)\|", group[2]), key=len)
        pattern = pattern[: group.start()] + longest + pattern[group.end() :]
    return re.sub(r"\\(.)\+?", lambda escape: {"n": "\n", "s": " "}.get(escape[1], escape[1]), pattern)


def _unanchored(pattern: str) -> str:
    return re.sub(r"(?<![\\\[])[$^]", "", f"({pattern})")
