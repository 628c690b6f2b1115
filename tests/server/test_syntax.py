"""What is learned from a template: its own renderings are read back, and the grammar and the parser agree on them."""

import random
from dataclasses import replace
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from transformers.utils.chat_parsing import parse_response

from scripted import INFO
from serving import save_byte_level_tokenizer
from spillgate.engine.config import EngineConfig
from spillgate.server.config import ServerConfig
from spillgate.server.grammar import writing
from spillgate.server.grammar.compiler import Compiler
from spillgate.server.text.known import CALLS, HERMES, THINK_TAGS
from spillgate.server.text.loading import load_tokenizer
from spillgate.server.text.parser import ReplySyntax
from spillgate.server.text.probes import assistant
from spillgate.server.text.prompter import Prompter
from spillgate.server.text.response_template import declared_syntax
from spillgate.server.text.template import ChatTemplate
from templates import END, PARAMETERS, TEMPLATES, TOOLS, calls_in, parse, prompter_of, random_calls, template

EOS = 2
ASK = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    saved = save_byte_level_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    saved.add_special_tokens(["<|call|>", "<|/call|>", "</arg_value>", '<|"|>', "<|say|>", "<|act|>", "]<x>["])
    saved.save(str(folder / "tokenizer.json"))
    return load_tokenizer(EngineConfig(model=str(folder)))


@pytest.fixture(scope="module")
def compiled(tokenizer):
    vocabulary = Compiler(tokenizer, replace(INFO, vocab_size=416))._load()[1]
    return lambda grammar: vocabulary.compile(grammar.text)


def turn_of(calls, text="", thought=""):
    made = [
        {"id": f"call{n:05}", "function": {"name": name, "arguments": each}} for n, (name, each) in enumerate(calls)
    ]
    return assistant(text, thought) | {"tool_calls": made}


def reply_of(prompter, turn):
    whole = prompter.render([ASK, turn], TOOLS, {}, may_call=True, add_generation_prompt=False)
    return whole.rpartition("assistant:")[2].removesuffix(END)


def syntax_of(prompter, **fields):
    return ReplySyntax(**vars(prompter.syntax) | {"tools": PARAMETERS} | fields)


def allows(matcher, tokenizer, text):
    matcher, tokens = matcher.deep_copy(), tokenizer.encode_within(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_in_any_pieces_and_allowed_by_the_grammar(tokenizer, compiled, name):
    prompter, rng = prompter_of(TEMPLATES[name], tokenizer), random.Random(0)
    syntax = syntax_of(prompter, starts_thinking=True)
    forced = compiled(writing.for_reply(None, replace(syntax, thinking=None), tokenizer.markers, strict=PARAMETERS))
    for _ in range(12):
        calls, text = random_calls(rng), "Wait." * bool(syntax.calls.after_text)
        reply = reply_of(prompter, turn_of(calls, text, "So."))
        cuts = [0, *sorted(rng.choices(range(len(reply)), k=20)), len(reply)]
        parts = parse(syntax, [reply[start:end] for start, end in pairwise(cuts)])
        assert parts == parse(syntax, [reply])
        assert (parts[: -2 * len(calls)], calls_in(parts)) == (
            [("reasoning", "So."), ("text", text)][: 1 + bool(text)],
            calls,
        )
        assert allows(forced, tokenizer, syntax.calls.write(calls))
        plain = [(tool, arguments | {"text": "a b"} if arguments else {}) for tool, arguments in calls]
        assert allows(forced, tokenizer, reply_of(prompter, turn_of(plain)))
        cut_off = parse(syntax, [reply[: rng.randrange(len(reply))]], is_cut=True)
        assert all(isinstance(arguments, dict) for _, arguments in calls_in(cut_off))


def walk(matcher, tokenizer, rng, ending):
    """A random reply. It tries to close what is open now and then, or a string would go on for ever."""
    matcher, tokens, closing = matcher.deep_copy(), [], tokenizer.encode_within(ending)
    while len(tokens) < 1500:
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        assert not matcher.is_error()
        closes = rng.random() < 0.2 and matcher.validate_tokens(closing) == len(closing)
        if (more := closing if closes else [int(rng.choice(allowed))]) == [EOS]:
            return b"".join(map(tokenizer.token_bytes, tokens)).decode()
        matcher.consume_tokens(more)
        tokens += more
    return None


HARD = {
    "type": "object",
    "$defs": {
        "node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
    },
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "day": {"type": "string", "format": "date"},
        "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "array", "items": {"const": 1}}]},
        "level": {"enum": ["low", None, 3, "4"]},
        "limit": {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 10, "maximum": 11}]},
        "size": {"type": "integer", "minimum": 3, "maximum": 5},
        "tree": {"$ref": "#/$defs/node"},
    },
    "required": ["code", "size"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_grammar_allows_is_read_as_calls_that_fit(tokenizer, compiled, name):
    tools = PARAMETERS | {"hard": HARD, "tangled": HARD | {"minProperties": 2, "required": list(HARD["properties"])}}
    syntax, rng = (
        syntax_of(prompter_of(TEMPLATES[name], tokenizer), tools=tools, thinking=None, is_exact=True),
        random.Random(0),
    )
    matcher, own = compiled(writing.for_reply(None, syntax, tokenizer.markers, strict=tools)), syntax.calls.arguments
    ending = own.around("text", "string").closing if hasattr(own, "tail") else own.quote
    replies = list(filter(None, (walk(matcher, tokenizer, rng, ending) for _ in range(8))))
    assert len(replies) > 3
    for reply in replies:
        parts = parse(syntax, [reply])
        assert {part.kind for part in parts} == {"call", "arguments"}, reply
        for tool, arguments in calls_in(parts):
            jsonschema.validate(arguments, tools[tool])


@pytest.mark.parametrize("name", TEMPLATES)
def test_beside_prose_a_strict_tool_cannot_be_called_wrongly(tokenizer, compiled, name):
    syntax = syntax_of(prompter_of(TEMPLATES[name], tokenizer), thinking=None)
    matcher = compiled(writing.for_reply(None, syntax, tokenizer.markers, with_prose=True, strict=PARAMETERS))
    right, wrong = (syntax.calls.write([("write", {key: "a"})]) for key in ("text", "texts"))
    prose = "Let me see.".join(syntax.answer)
    assert allows(matcher, tokenizer, prose) and allows(matcher, tokenizer, right)
    assert not allows(matcher, tokenizer, wrong)
    if syntax.calls.after_text:
        assert allows(matcher, tokenizer, prose + right) and not allows(matcher, tokenizer, prose + wrong)


@pytest.mark.parametrize("name", ["parameters", "labelled", "python", "own quotes"])
def test_the_grammar_leaves_the_model_its_own_way_to_write_any_value(tokenizer, compiled, name):
    many = {"anyOf": [{"const": f"v{n}"} for n in range(70)]}
    properties = {"-i": {"type": "string"}, "any": {}, "many": many, "day": {"type": ["string", "number"]}}
    tools = {"f": {"properties": properties}, "g": {}, "h": {"properties": {"odd": {"enum": ["\ue002", "a"]}}}}
    prompter = prompter_of(TEMPLATES[name], tokenizer)
    syntax = syntax_of(prompter, tools=tools, is_exact=True)
    matcher = compiled(writing.for_reply(None, syntax, tokenizer.markers))
    calls = [("f", {"-i": "one\n'two' \"three\"", "any": [True, {"a": "b"}], "many": "v69"}), ("g", {"$ü": "a"})]
    calls.append(("f", {"day": "2030-01-01"}))
    reply = reply_of(prompter, turn_of(calls))
    assert calls_in(parse(syntax, [reply])) == calls
    thought = "So.".join(syntax.thinking)
    assert allows(matcher, tokenizer, reply) and allows(matcher, tokenizer, f"\n{thought}\n{reply}\n")
    assert not allows(matcher, tokenizer, reply_of(prompter, turn_of([("h", {"odd": "7"})])))


@pytest.mark.parametrize("name", ["objects", "parameters", "own quotes"])
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(tokenizer, compiled, name):
    extras = {"set": {"type": "array", "uniqueItems": True}, "path": {"type": "string", "format": "path"}}
    tools = {"f": {"properties": {"a": {"enum": ["b"]}, **extras}, "required": ["a"]}}
    syntax = syntax_of(prompter_of(TEMPLATES[name], tokenizer), tools=tools, thinking=None)
    matcher = compiled(writing.for_reply(None, syntax, tokenizer.markers))
    assert [allows(matcher, tokenizer, syntax.calls.write([("f", {"a": each})])) for each in "bc"] == [True, False]
    assert compiled(writing.for_reply(None, syntax, tokenizer.markers, strict=tools)).is_error()


@pytest.mark.parametrize("name", ["parameters", "nested tags"])
def test_beside_prose_any_of_a_thousand_tools_may_be_called(tokenizer, compiled, name):
    tools = {f"f{n}": {"properties": {"a": {"type": "string"}}} for n in range(1024)}
    syntax = syntax_of(prompter_of(TEMPLATES[name], tokenizer), tools=tools)
    matcher = compiled(writing.for_reply(None, syntax, tokenizer.markers, with_prose=True, strict=["f0"]))
    assert allows(matcher, tokenizer, syntax.calls.write([("f7", {"a": "b"})]))


def test_a_token_that_runs_past_a_calls_first_tag_may_follow_prose(tokenizer, compiled):
    syntax = syntax_of(prompter_of(TEMPLATES["objects"].replace("<tool_call>", "]<x>[<do>"), tokenizer))
    matcher = compiled(writing.for_reply(None, syntax, tokenizer.markers, with_prose=True))
    assert allows(matcher, tokenizer, "So." + syntax.calls.write([("write_all", {})]))


def test_arguments_that_a_template_quotes_are_still_json(tokenizer):
    prompter = prompter_of(TEMPLATES["objects"].replace("a | tojson", "a | tojson | tojson"), tokenizer)
    calls = [("write", {"text": 'a "b"'})]
    assert calls_in(parse(syntax_of(prompter), reply_of(prompter, turn_of(calls)))) == calls


def test_the_closing_of_an_answer_that_the_prompt_opens_is_no_text(tokenizer):
    source = "{% for m in messages %}{{ m.content }}{{ '<say>' if m.role == 'user' else '</say><|end|>' }}{% endfor %}"
    prompter = Prompter(ChatTemplate(source, {}), tokenizer, ServerConfig(model="m"), [EOS])
    assert parse(syntax_of(prompter), "Yes</say>") == [("text", "Yes")]


def test_space_that_differs_before_a_turns_header_is_no_part_of_its_calls(tokenizer):
    source = TEMPLATES["a bare object"]
    spaced = source.replace("<|turn|>{{", "{{ ' ' if m.tool_calls }}<|turn|>{{")
    assert prompter_of(spaced, tokenizer).syntax.calls == prompter_of(source, tokenizer).syntax.calls


@pytest.mark.parametrize("name", sorted(CALLS))
def test_a_flag_names_a_syntax(tokenizer, name):
    prompter, calls = prompter_of("{{ tools }}", tokenizer, tool_call_parser=name), random_calls(random.Random(1))
    assert calls_in(parse(syntax_of(prompter), [CALLS[name].write(calls)])) == calls


def test_a_flag_yields_to_the_templates_variant_of_the_same_syntax(tokenizer):
    def calls(source, **flags):
        return prompter_of(source, tokenizer, **flags).syntax.calls

    source = TEMPLATES["a name and an id"]
    assert calls(source, tool_call_parser="mistral") == calls(source, tool_call_parser="hy_v3") == calls(source)
    assert calls(source, tool_call_parser="hermes") == HERMES
    assert calls("{{ tools }} Write <|tool_call|> and a list.") == CALLS["granite"]


@pytest.mark.parametrize(
    ("source", "flag", "expected"),
    [
        ("{# </think> #}", "auto", THINK_TAGS),
        ("{# </my:think> #}", "auto", ("<my:think>", "</my:think>")),
        ("{# [/THINK] #}", "auto", ("[THINK]", "[/THINK]")),
        ("{# </think> #}", "none", None),
        ("{{ messages }}", "qwen3", THINK_TAGS),
        (template("", thought=("<a>", "</a>")), "nano_v3", ("<a>", "</a>")),
        (TEMPLATES["labelled"], "auto", ("I think:", "[ANSWER]")),
    ],
)
def test_where_the_thoughts_markers_come_from(tokenizer, source, flag, expected):
    assert prompter_of(source, tokenizer, reasoning_parser=flag).syntax.thinking == expected


def as_function(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


NAMED = {"repeats": True, "transform": as_function("{name}", "{content}")}
DECLARED = {
    "a list": (
        {"open": "<do>", "close": "</do>", "content": "json", "transform_each": True}
        | {"transform": as_function("{tool}", "{with}")},
        '<do>[{"tool": "write", "with": {"text": "a"}}]</do>',
    ),
    "objects": (
        {"open_pattern": r"\s*<do>", "close": "</do>", "content": "json", "repeats": True}
        | {"transform": {"type": "function", "function": "{content}"}},
        '<do>{"name": "write", "arguments": {"text": "a"}}</do>',
    ),
    "tags": (
        {"open_pattern": r"<do>\s*<f=(?P<name>[^>\n]+)>", "close_pattern": r"</f>\s*</do>", "content": "xml-inline"}
        | {"content_args": {"tag_pattern": r"<a=(?P<key>\w+)>(?P<value>.*?)</a>"}, **NAMED},
        "<do>\n<f=write><a=text>a</a></f>\n</do>",
    ),
    "own quotes": (
        {"open_pattern": r"<\|do>call:(?P<name>\w+)", "close": ["<do|>"], "content": "json", **NAMED}
        | {"content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]}},
        "<|do>call:write{text:<q>a<q>}<do|>",
    ),
    "python": (
        {"open": "<do>", "close": "</do>", "content": "python-call-list", "transform_each": True}
        | {"transform": as_function("{name}", "{arguments}")},
        "<do>[write(text='a')]</do>",
    ),
}


@pytest.mark.parametrize("case", DECLARED)
def test_a_tokenizers_response_template_is_read_as_transformers_reads_it(case):
    field, call = DECLARED[case]
    fields = {"thinking": {"open_pattern": r"(?:^|<hm>\s*)", "close": "</hm>"}, "tool_calls": field}
    declared = {"start_anchor": "assistant:", "fields": fields | {"content": {"open": "<say>", "close": "</say>"}}}
    reply = f"<hm>So.</hm><say>Wait.</say>{call}"
    theirs = parse_response(reply, declared, prefix="")
    parts = parse(ReplySyntax(**vars(declared_syntax(declared)), tools=PARAMETERS), [reply])
    assert parts[:2] == [("reasoning", theirs["thinking"].removeprefix("<hm>")), ("text", theirs["content"])]
    assert [as_function(*each) for each in calls_in(parts)] == theirs["tool_calls"] != []
