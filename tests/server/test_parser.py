"""Reasoning and tool calls, however the text is cut."""

import json
import random
from dataclasses import replace

import pytest

from spillgate.server.config import ServerConfig
from spillgate.server.text.parser import ReplyParser, ReplySyntax, merged
from spillgate.server.text.syntax import (
    HARMONY,
    HARMONY_THINKING,
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    MISTRAL_THINKING,
    THINK_TAGS,
    XML,
    ModelSyntax,
    infer_syntax,
)
from spillgate.server.text.template import ChatTemplate

ARGUMENTS = json.dumps({"q": 'a "}" \\', "tags": ["</tool_call>", {"é": [1, None]}]}, ensure_ascii=False)
F, G = [("call", "f"), ("arguments", ARGUMENTS)], [("call", "g"), ("arguments", "{}")]
CALL_F, CALL_G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","arguments":{}}'

hermes = ReplySyntax(thinking=THINK_TAGS, calls=HERMES, tools={"f": {}, "g": {}})
llama, mistral, mistral_list = (replace(hermes, calls=calls) for calls in (LLAMA, MISTRAL, MISTRAL_LIST))
harmony = replace(hermes, thinking=HARMONY_THINKING, calls=HARMONY)
PARAMETERS = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"$ref": "#/$defs/list"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "choice": {"enum": ["1", "2"]},
}
LIST = {"anyOf": [{"type": "array"}, {"$ref": "#/$defs/list"}]}
xml = replace(
    hermes, calls=XML, tools={"f": {"properties": PARAMETERS, "$defs": {"list": LIST}}, "g": {"properties": 7}}
)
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
    (hermes, '<tool_call>{"name": "f", "arguments": {"a": "b', [("call", "f"), ("arguments", '{"a": "b')]),
    (llama, f'{{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}; {CALL_G}\n{CALL_G}', F + G + G),
    unchanged(llama, ' {"name": "Ada", "parameters": {}}'),
    unchanged(llama, '{"name": "f", "age": 3}'),
    unchanged(llama, f"Like so: {CALL_G}"),
    (mistral_list, f'[TOOL_CALLS] [{CALL_F[:-1]}, "id": "abcdefghi"}}, {CALL_G}]', F + G),
    (mistral, f"So[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}", [("text", "So"), *F, *G]),
    unchanged(mistral, "[TOOL_CALLS]f and [ARGS]"),
    (xml, f"So\n\n{function('g')}\n{function('g')}", [("text", "So"), *G, *G]),
    (xml, function("f", s='\n "é" </par\n\n', n=12, b=True), called("f", s='\n "é" </par\n\n', n=12, b=True)),
    (xml, function("f", s=12, o='[1, {"a": null}]', choice=1), called("f", s="12", o=[1, {"a": None}], choice="1")),
    (xml, function("f", maybe=None) + function("f", maybe=3), called("f", maybe=None) + called("f", maybe="3")),
    (xml, function("f", n="many", s=""), called("f", n="many", s="")),
    (xml, function("g", a=1.5, b="NaN", c='"\\ud800"'), called("g", a=1.5, b="NaN", c='"\\ud800"')),
    (xml, "<tool_call><function=f><parameter=s>a</parameter></tool_call>", called("f", s="a")),
    (xml, "<tool_call>\n<function=f>\n<parameter=s>\na\nb", [("call", "f"), ("arguments", '{"s": "a\\nb')]),
    (xml, tagged(CALL_F), F),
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


def parse(syntax, pieces):
    parser = ReplyParser(syntax)
    return merged([*(part for piece in pieces for part in parser.push(piece)), *parser.push("", is_last=True)])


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


def test_arguments_stream_before_the_call_ends():
    parser = ReplyParser(hermes)
    assert parser.push('<tool_call>{"name": "f", "arguments": {"a') == [("call", "f"), ("arguments", '{"a')]
    assert parser.push('": 1') == [("arguments", '": 1')]
    assert merged(ReplyParser(xml).push("<tool_call><function=f><parameter=s>\na"))[1] == ("arguments", '{"s": "a')


@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        ("{{ tools }}<tool_call></think>", {}, ModelSyntax(THINK_TAGS, HERMES)),
        ("{{ tools }}<|start_header_id|>", {}, ModelSyntax(None, LLAMA)),
        ("{{ tools }}[TOOL_CALLS]", {}, ModelSyntax(None, MISTRAL_LIST)),
        ("{{ tools }}[TOOL_CALLS][ARGS][/THINK]", {}, ModelSyntax(MISTRAL_THINKING, MISTRAL)),
        ("{{ tools }}<tool_call><function=", {}, ModelSyntax(None, XML)),
        ("{{ tools }}<tool_call><arg_key>", {}, ModelSyntax(None, None)),
        ("{{ tools }}", {"tool_call_parser": "step3p5", "reasoning_parser": "step3p5"}, ModelSyntax(THINK_TAGS, XML)),
        ("{{ tools }}<|channel|>analysis<|message|>", {}, ModelSyntax(HARMONY_THINKING, HARMONY)),
        ("{{ tools }}", {"reasoning_parser": "openai_gptoss"}, ModelSyntax(HARMONY_THINKING, HARMONY)),
        ("no tools <|start_header_id|>", {}, ModelSyntax(None, HERMES)),
        (
            "{{ tools }}",
            {"tool_call_parser": "llama3_json", "reasoning_parser": "qwen3"},
            ModelSyntax(THINK_TAGS, LLAMA),
        ),
        ("{{ tools }}</think>", {"reasoning_parser": "none"}, ModelSyntax(None, None)),
    ],
)
def test_the_syntax_comes_from_the_template_unless_a_flag_says(source, flags, expected):
    assert infer_syntax(ServerConfig(model="m", **flags), ChatTemplate(source, {})) == expected
