"""Reasoning and tool calls, however the text is cut."""

import json
import random
from dataclasses import replace

import pytest

from spillgate.server.text.known import CALLS, HARMONY, HERMES, THINK_TAGS
from spillgate.server.text.parser import ReplyParser, ReplySyntax, merged
from spillgate.server.text.syntax import NAME, CallSyntax, Literals, Markers
from templates import calls_in, parse

ARGUMENTS = json.dumps({"q": 'a "}" \\', "tags": ["</tool_call>", {"é": [1, None]}]}, ensure_ascii=False)
F, G = [("call", "f"), ("arguments", ARGUMENTS)], [("call", "g"), ("arguments", "{}")]
CALL_F, CALL_G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","arguments":{}}'

hermes = ReplySyntax(thinking=THINK_TAGS, calls=HERMES, tools={"f": {}, "g": {}})
llama, mistral_list, python, glm = (
    replace(hermes, calls=CALLS[name]) for name in ("llama3_json", "mistral", "pythonic", "glm45")
)
mistral = replace(hermes, calls=CallSyntax(head=f"[TOOL_CALLS]{NAME}[ARGS]"))
harmony = replace(hermes, **vars(HARMONY))
wrapped = replace(hermes, answer=Markers("<say>", "</say>"))
PARAMETERS = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"$ref": "#/$defs/list"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "choice": {"enum": ["1", 2]},
    "version": {"type": ["integer", "string"]},
    "sloppy": {"type": "str"},
}
LIST = {"anyOf": [{"type": "array"}, {"$ref": "#/$defs/list"}]}
xml = replace(
    hermes,
    calls=CALLS["qwen3_coder"],
    tools={"f": {"properties": PARAMETERS, "$defs": {"list": LIST}}, "g": {"properties": 7}},
)
labels = replace(xml, tools={"f": {"additionalProperties": {"type": "string"}}})
QUOTED = Literals(assignment=":", comma=",", quote="<q>", has_bare_keys=True)
gemma = replace(hermes, calls=CallSyntax(head=f"<do>call:{NAME}", arguments=QUOTED, tail="</do>"))
THOUGHT, NEXT = "<|channel|>analysis<|message|>Is a < b?", "<|end|><|start|>assistant"


def function(name, **parameters):
    lines = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items())
    return tagged(f"<function={name}>\n{lines}</function>")


def called(name, **arguments):
    return [("call", name), ("arguments", json.dumps(arguments, ensure_ascii=False))]


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def unchanged(syntax, text):
    return syntax, text, [("text", text)]


CASES = [
    unchanged(hermes, " a < b <tool_ca \n"),
    unchanged(hermes, "<thin air, and a late <think>x</think>"),
    unchanged(hermes, "Write <tool_call> and then {JSON}."),
    unchanged(hermes, '<tool_call>{"arguments": {}}</tool_call>'),
    unchanged(hermes, '<tool_call>{"name": "\\ud800"}</tool_call>'),
    unchanged(hermes, '<tool_call>\n{"name": "f'),
    unchanged(ReplySyntax(thinking=THINK_TAGS), tagged(CALL_G)),
    (hermes, "\n<think>\nIs a < b?\n</think>\n\nYes. ", [("reasoning", "Is a < b?"), ("text", "Yes. ")]),
    (hermes, "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
    (hermes, "<think>cut </thi", [("reasoning", "cut </thi")]),
    (hermes, f"<think>{tagged(CALL_G)}</think>{tagged(CALL_F)}", [("reasoning", tagged(CALL_G)), *F]),
    (replace(hermes, starts_thinking=True), "So\n</think>Yes", [("reasoning", "So"), ("text", "Yes")]),
    (hermes, f"Wait.\n{tagged(CALL_F)}\n{tagged(CALL_G)}\nOK", [("text", "Wait."), *F, *G, ("text", "OK")]),
    (hermes, f"\n{tagged(CALL_G)}\n{tagged(CALL_G)}\n", G + G),
    (replace(hermes, single_call=True), tagged(CALL_F) + tagged(CALL_G), F),
    (hermes, tagged('{"name": "g"}'), G),
    (hermes, tagged('{"name": "g", "arguments": null}'), G),
    (hermes, tagged(json.dumps({"name": "f", "arguments": ARGUMENTS})), F),
    (hermes, tagged('{"arguments": {"a": 1}, "name": "f"}'), [("call", "f"), ("arguments", '{"a": 1}')]),
    (hermes, f"<tool_call>{CALL_G}", G),
    (hermes, '<tool_call>{"name": "f", "arguments": {"a": "b', called("f", a="b")),
    (llama, f'{{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}; {CALL_G}\n{CALL_G}', F + G + G),
    unchanged(llama, ' {"name": "Ada", "parameters": {}}'),
    unchanged(llama, '{"name": "f", "age": 3}'),
    unchanged(llama, f"Like so: {CALL_G}"),
    (mistral_list, f'[TOOL_CALLS] [{CALL_F[:-1]}, "id": "abcdefghi"}}, {CALL_G}]', F + G),
    (mistral, f"So[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}", [("text", "So"), *F, *G]),
    (mistral, f"[TOOL_CALLS][{CALL_F}, {CALL_G}]", F + G),
    (mistral_list, f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g{{}}", F + G),
    (hermes, tagged(f"[{CALL_G}, {CALL_G}]"), G + G),
    unchanged(hermes, "<tool_call>g</tool_call>"),
    unchanged(mistral, "[TOOL_CALLS]f and [ARGS]"),
    (xml, f"So\n\n{function('g')}\n{function('g')}", [("text", "So"), *G, *G]),
    (xml, function("f", s='\n "é" </par\n\n', n=12, b=True), called("f", s='\n "é" </par\n\n', n=12, b=True)),
    (xml, function("f", s=12, o='[1, {"a": null}]', choice=1), called("f", s="12", o=[1, {"a": None}], choice="1")),
    (xml, function("f", maybe=None) + function("f", maybe=3), called("f", maybe=None) + called("f", maybe="3")),
    (xml, function("f", version="1.10", sloppy=1), called("f", version="1.10", sloppy="1")),
    (labels, function("f", a=1), called("f", a="1")),
    (xml, function("f", n="many", s=""), called("f", n="many", s="")),
    (xml, function("g", a=1.5, b="NaN", c='"\\ud800"'), called("g", a=1.5, b="NaN", c='"\\ud800"')),
    (xml, "<tool_call><function=f><parameter=s>a</parameter></tool_call>", called("f", s="a")),
    (xml, "<tool_call>\n<function=f>\n<parameter=s>\na\nb", called("f", s="a\nb")),
    (xml, tagged(CALL_F), F),
    # JSON as models write it
    (hermes, tagged('{"name": "f", "arguments": {"a": "x\ny\t\\d\\ud83e\\udd8a"}}'), called("f", a="x\ny\t\\d🦊")),
    (
        hermes,
        tagged("{'name': 'f', 'arguments': {'a': 'it\\'s', 'b': [True, None,],}}"),
        called("f", a="it's", b=[True, None]),
    ),
    (
        hermes,
        tagged('{"name": "f", "arguments": {"a": "say "hi" now", b: so}}}'),
        called("f", a='say "hi" now', b="so"),
    ),
    (
        hermes,
        tagged('{"name": "f", "arguments": {"a": [1, 1e999') + tagged(CALL_G),
        called("f", a=[1, 1.7976931348623157e308]) + G,
    ),
    (hermes, tagged('{"name": "f", "arguments": {"a": "b') + tagged(CALL_G), called("f", a="b\n") + G),
    (
        hermes,
        tagged(json.dumps({"name": "f", "arguments": {"a": tagged(CALL_G) * 2}})),
        called("f", a=tagged(CALL_G) * 2),
    ),
    (hermes, '<tool_call>{"name": "f", "arguments": {"a": 1, "b', called("f", a=1)),
    (hermes, f"<tool_call>{CALL_G}<tool_call>{CALL_F}", G + F),
    (hermes, tagged(f"{{{CALL_G}}}"), G),
    *(
        (each, each.calls.write([("f", {"a": text})]), called("f", a=text))
        for each, text in [(hermes, tagged(CALL_G).replace('"', "'")), (gemma, "<do>call:g{}</do>")]
    ),
    (gemma, "<do>call:f{a:<q>b}</do><do>call:f{a:<q>c<q>}</do>", called("f", a="b}") + called("f", a="c")),
    (llama, f"<|python_tag|>{CALL_G}", G),
    (python, "<|python_start|>[g()]<|python_end|>", G),
    # No opening tag
    (gemma, "call:g{}</do>", G),
    (hermes, f"Not:\n{CALL_F}\nbut{tagged(CALL_G)}", [("text", f"Not:\n{CALL_F}\nbut"), *G]),
    (hermes, f"{CALL_G}\n</tool_call>", G),
    (hermes, f"So:\n{CALL_G}\n</tool_call>", [("text", "So:"), *G]),
    unchanged(hermes, f"So:\n{CALL_G}\n"),
    unchanged(replace(hermes, is_exact=True), CALL_G),
    (hermes, tagged(CALL_G) + '{"name": "Ada"}', [*G, ("text", '{"name": "Ada"}')]),
    (xml, "So " + function("f", s="a").removeprefix("<tool_call>"), [("text", "So"), *called("f", s="a")]),
    unchanged(xml, "So <function=h>\n</function>"),
    (glm, "f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", called("f", a=1)),
    unchanged(glm, "f is for <tool_call> and so on"),
    # Closing tags that are left out, or quoted
    (
        xml,
        function("f", s="a").replace("</parameter>\n", "") + function("f", s="b"),
        called("f", s="a") + called("f", s="b"),
    ),
    (xml, function("f", s="a", n=1).replace("</parameter>\n", "", 1), called("f", s="a", n=1)),
    (xml, "<tool_call><function=f><parameter=s>a\n" + function("f", s="b"), called("f", s="a") + called("f", s="b")),
    *(
        (xml, function("f", s=text, n=1), called("f", s=text, n=1))
        for text in ("a </parameter> b", "a <parameter=x> b", "a\n</function>\nb", f"Do:\n{function('g', a=1)}\nOK")
    ),
    (xml, function("f", o="['x', '</parameter>\\n</function>']"), called("f", o=["x", "</parameter>\n</function>"])),
    (xml, "<tool_call><function=f><parameter=n>1</parameter><parameter=s", called("f", n=1)),
    (glm, "<tool_call>f<arg_key>a<arg_value>1</arg_value></tool_call>", called("f", a=1)),
    # Python
    (python, '''[f(a="""x\n"y" z""", b='')]''', called("f", a='x\n"y" z', b="")),
    (python, "[f(a='x', b=[1.5, {'c': None}]), g()]", called("f", a="x", b=[1.5, {"c": None}]) + G),
    unchanged(python, "[f (the first), g]"),
    # Thoughts
    (hermes, f"<think>So.\n{tagged(CALL_G)}", [("reasoning", "So."), *G]),
    (hermes, "<think>Use <tool_call> here", [("reasoning", "Use <tool_call> here")]),
    (hermes, "</think>Yes", [("text", "Yes")]),
    (replace(hermes, may_wait=True), "So\n</think>\n\nYes", [("reasoning", "So"), ("text", "Yes")]),
    (replace(hermes, may_wait=True), "So. </think>\nYes", [("reasoning", "So."), ("text", "Yes")]),
    (replace(llama, may_wait=True), '{"name": "f", "parameters": {"a": "x</think>"}}', called("f", a="x</think>")),
    *(
        (replace(xml, may_wait=True), start + function("f", s="</think>"), [(kind, "So"), *called("f", s="</think>")])
        for start, kind in [("So", "text"), ("<think>So", "reasoning")]
    ),
    (xml, f"<think><function=f> no</think>{function('g')}", [("reasoning", "<function=f> no"), *G]),
    unchanged(replace(hermes, may_wait=True), "It ends with `</think>`."),
    unchanged(replace(hermes, may_wait=True), "Like <think>this</think>."),
    (wrapped, f"<think>So</think><say>Yes</say>{tagged(CALL_G)}", [("reasoning", "So"), ("text", "Yes"), *G]),
    (
        replace(harmony, starts_thinking=True),
        f"so{NEXT}<|channel|>final<|message|>Yes",
        [("reasoning", "so"), ("text", "Yes")],
    ),
    unchanged(xml, "<tool_call><function=f and so on"),
    unchanged(hermes, function("g")),
    (harmony, f"{THOUGHT}{NEXT}<|channel|>final<|message|> Yes. ", [("reasoning", "Is a < b?"), ("text", " Yes. ")]),
    (harmony, f"{THOUGHT}{NEXT}{THOUGHT}{NEXT}<|channel|>fin", [("reasoning", "Is a < b?\nIs a < b?")]),
    (
        harmony,
        f"<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>commentary to=functions.f <|constrain|>json"
        f"<|message|>{ARGUMENTS}",
        [("text", "Wait."), *F],
    ),
    (harmony, f" to=functions.f<|channel|>commentary json<|message|>{ARGUMENTS}{NEXT} to=g<|message|>", F + G),
    (harmony, "<|channel|>analysis to=python code<|message|>1 + 1", [("reasoning", "1 + 1")]),
    (replace(harmony, calls=None), "<|channel|>commentary to=functions.g<|message|>{}", [("text", "{}")]),
    unchanged(harmony, " a continued message, to=day"),
]


@pytest.mark.parametrize(("syntax", "text", "expected"), CASES, ids=range(len(CASES)))
def test_a_reply_cut_at_every_offset(syntax, text, expected):
    assert parse(syntax, text) == expected
    for cut in range(len(text) + 1):
        assert parse(syntax, [text[:cut], text[cut:]]) == expected


def test_a_damaged_reply_reads_the_same_whole_and_by_character():
    rng = random.Random(0)
    for _ in range(3000):
        (syntax, one, _), (_, other, _) = rng.choices(CASES, k=2)
        text = one[: rng.randint(0, len(one))] + other[rng.randint(0, len(other)) :]
        parts = parse(syntax, text)
        assert parts == parse(syntax, [text]), text
        kinds = [part.kind for part in parts]
        assert all(kinds[place - 1] == "call" for place, kind in enumerate(kinds) if kind == "arguments"), text
        assert all(isinstance(arguments, dict) for _, arguments in calls_in(parts)), text


def test_arguments_stream_before_the_call_ends():
    def so_far(parser, text):
        return merged(part for _, part in parser.push(text) if part)

    parser = ReplyParser(hermes)
    assert so_far(parser, '<tool_call>{"name": "f", "arguments": {"a": "b') == [
        ("call", "f"),
        ("arguments", '{"a": "b'),
    ]
    assert so_far(parser, "c") == [("arguments", "c")]
    assert so_far(ReplyParser(xml), "<tool_call><function=f><parameter=s>\na")[1] == ("arguments", '{"s": "a')
    assert so_far(ReplyParser(hermes), "<think>a\n{ b }\nc") == [("reasoning", "a\n{ b }\nc")]
    assert so_far(ReplyParser(llama), '{"title": "Of') == [("text", '{"title": "Of')]


@pytest.mark.parametrize("syntax", [hermes, xml, python, gemma])
def test_no_part_of_an_argument_that_is_cut_off_can_be_used(syntax):
    whole = {"s": "rm -r /tmp/a", "n": 120, "o": ["a", {"b": "cd"}]}
    text, seen = syntax.calls.write([("f", whole)]), []
    for end in range(len(text) + 1):
        for _, arguments in calls_in(parse(syntax, text[:end], is_cut=True)):
            assert all(value in (None, whole[key]) for key, value in arguments.items()), text[:end]
            seen.append(arguments)
    assert {"s": whole["s"], "n": None} in seen and seen[-1] == whole


def test_a_call_in_a_thought_that_ran_out_of_tokens_is_only_a_draft():
    assert parse(hermes, [f"<think>{tagged(CALL_G)}"], is_cut=True) == [("reasoning", tagged(CALL_G))]
