"""Structured output and forced calls. A random model writes nothing valid unless the masks make it."""

import json
import random
import re
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from scripted import INFO
from serving import CHATML, save_byte_fallback_tokenizer, save_byte_level_tokenizer
from spillgate.engine.config import EngineConfig
from spillgate.server.grammar import writing
from spillgate.server.grammar.budget import BudgetConstraint, ThinkingBudget
from spillgate.server.grammar.compiler import Compiler
from spillgate.server.text.known import CALLS, HARMONY, HERMES, THINK_TAGS
from spillgate.server.text.loading import load_tokenizer
from spillgate.server.text.parser import ReplySyntax
from spillgate.server.text.syntax import NAME, CallSyntax
from templates import parse

LLAMA, MISTRAL_LIST, MISTRAL = CALLS["llama3_json"], CALLS["mistral"], CallSyntax(head=f"[TOOL_CALLS]{NAME}[ARGS]")
EOS = 2
SCHEMA = {
    "$defs": {"pet": {"enum": ["cat", "🦊"]}},
    "type": "object",
    "properties": {"pet": {"$ref": "#/$defs/pet"}},
    "required": ["pet"],
    "additionalProperties": False,
}
ANSWERS = [{"pet": "cat"}, {"pet": "🦊"}]
TOOLS = [{"type": "function", "function": f} for f in ({"name": "pick", "parameters": SCHEMA}, {"name": "rest"})]
SAMPLED = {"temperature": 1, "seed": 0, "n": 8, "max_tokens": 400}


def texts(server, **fields):
    choices = server.ask(**SAMPLED | fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["text"] if "text" in choice else choice["message"]["content"] for choice in choices]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA}, "ignore_eos": True},
        {"guided_json": json.dumps(SCHEMA), "prompt": ["a", "b"]},
    ],
)
def test_a_schema(server, fields):
    assert all(json.loads(text) in ANSWERS for text in texts(server, **fields))


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{2}/[a-c]"}}, "[0-9]{2}/[a-c]"),
        ({"regex": ""}, ""),
        ({"guided_choice": ['"é"\n', "<|end|>\x7f"]}, '"é"\n|<\\|end\\|>\x7f'),
        ({"structured_outputs": {"grammar": 'root ::= "a" rest\nrest ::= [x-z] | "b"'}}, "a[bxyz]"),
        ({"guided_grammar": 'start: "a" REST\nREST: /[x-z]/'}, "a[xyz]"),
    ],
)
def test_the_other_kinds(server, fields, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(server, **fields))


def test_any_object(server, always):
    assert texts(server, response_format={"type": "json_object"}, **always("}")) == ["{}"] * 8


@pytest.mark.parametrize("space", [" ", "\n", "\t"])
def test_space_is_bounded(server, always, space):
    assert all(json.loads(text) in ANSWERS for text in texts(server, guided_json=SCHEMA, **always(space)))


def test_forced_calls(server):
    choices = server.ask(tools=TOOLS, tool_choice="required", **SAMPLED | {"max_tokens": 4000})["choices"]
    assert {(choice["finish_reason"], choice["message"]["content"]) for choice in choices} == {("tool_calls", None)}
    for call in (call["function"] for choice in choices for call in choice["message"]["tool_calls"]):
        assert json.loads(call["arguments"]) in {"pick": ANSWERS, "rest": [{}]}[call["name"]]
    for choice in server.ask(tools=TOOLS, tool_choice=TOOLS[1], **SAMPLED)["choices"]:
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]["name"]) == ("stop", "rest")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": {"type": "strng"}}, "strng"),
        ({"guided_grammar": "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(40_000))}, "too deeply"),
        ({"guided_regex": "a?" * 20_000}, "to compile"),
    ],
    ids=["wrong", "deep", "slow"],
)
def test_a_bad_grammar_costs_only_its_request(server, fields, cause):
    reply = server.post(stream=True, **fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert texts(server, guided_choice=[cause]) == [cause] * 8


@pytest.fixture(scope="module", params=["markers as text", "markers as tokens", "a leading space"])
def tools(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    saved = (save_byte_fallback_tokenizer if "space" in request.param else save_byte_level_tokenizer)(folder)
    if "tokens" in request.param:
        saved.add_tokens(["</think>", "<tool_call>", "</tool_call>"])
        saved.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
        saved.save(str(folder / "tokenizer.json"))
    config = EngineConfig(model=str(folder))
    compiler = Compiler(tokenizer := load_tokenizer(config), INFO)
    return tokenizer, lambda grammar: compiler.submit(grammar.text).result().copy()


def allowed(constraint):
    bits = np.empty(INFO.vocab_size // 32, np.int32)
    constraint.fill_mask(bits)
    return np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize("calls", [HERMES, LLAMA, MISTRAL, MISTRAL_LIST], ids=["hermes", "llama", "mistral", "list"])
def test_the_parser_reads_whatever_the_grammar_allows(tools, calls):
    (tokenizer, compiled), rng, counts = tools, random.Random(0), set()
    syntax = ReplySyntax(thinking=THINK_TAGS, starts_thinking=True, calls=calls, tools=dict.fromkeys("fg", SCHEMA))
    grammar = writing.for_reply(None, syntax, tokenizer.markers)
    for _ in range(20):
        constraint, tokens = compiled(grammar), tokenizer.encode_within("one cat</think>")
        assert all(map(constraint.accept, tokens))
        while (token := rng.choice(allowed(constraint))) != EOS:
            assert constraint.accept(token)
            tokens.append(token)
        text = b"".join(map(tokenizer.token_bytes, tokens)).decode()
        thought, *parts = parse(syntax, [text])
        assert thought == ("reasoning", "one cat")
        assert {*parts[::2]} <= {("call", "f"), ("call", "g")}
        assert all(json.loads(part.text) in ANSWERS for part in parts[1::2])
        counts.add(len(parts) / 2)
    assert min(counts) == 1 < max(counts)


def test_reasoning_is_optional_before_an_answer_or_a_call(tools):
    tokenizer, compiled = tools
    syntax = ReplySyntax(thinking=THINK_TAGS, calls=HERMES, tools={"f": SCHEMA})
    call = '<tool_call>\n{"name": "f", "arguments": {"pet": "cat"}}\n</tool_call>'

    def allows(text, syntax=syntax):
        grammar = writing.for_reply(writing.from_choices("", ["yes"]), syntax, tokenizer.markers)
        return all(map(compiled(grammar).accept, [*tokenizer.encode_within(text), EOS]))

    assert all(map(allows, ["yes", "<think>no</think>\n\nyes", call, f"{call}\n{call}"]))
    assert not any(map(allows, ["no", "<think>yes", "<think></think>no"]))
    assert not allows(f"{call}\n{call}", replace(syntax, single_call=True))


def test_harmonys_answer_and_call_are_messages(tmp_path):
    saved, config = save_byte_fallback_tokenizer(tmp_path), EngineConfig(model=str(tmp_path))
    saved.add_special_tokens(["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"])
    saved.save(str(tmp_path / "tokenizer.json"))
    compiler = Compiler(tokenizer := load_tokenizer(config), INFO)
    syntax = ReplySyntax(**vars(HARMONY), tools={"f": SCHEMA})
    grammar = writing.for_reply(writing.from_choices("", ["yes"]), syntax, tokenizer.markers)
    thought, answer = "<|channel|>analysis<|message|>no<|end|><|start|>assistant", "<|channel|>final<|message|>yes"
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"pet": "cat"}'

    def allows(text):
        pieces = re.split(r"(<\|\w+\|>)", text)
        tokens = [
            [tokenizer.markers[each]] if each in tokenizer.markers else tokenizer.encode_within(each) for each in pieces
        ]
        return all(map(compiler.submit(grammar.text).result().copy().accept, [*chain(*tokens), EOS]))

    assert all(map(allows, [answer, thought + answer, call, thought + call]))
    assert not any(map(allows, ["yes", thought, thought + "yes", call + call, call.replace("cat", "dog")]))


@pytest.mark.parametrize("pattern", ["the cat", "the cat( dog)?"])
def test_drafts_can_be_refused_and_taken_back(tools, pattern):
    tokenizer, compiled = tools
    constraint, tokens = compiled(writing.from_regex("", pattern)), tokenizer.encode_within("the cat")
    at_first = allowed(constraint)
    assert not any(map(constraint.accept, [EOS, tokens[-1]]))
    assert all(map(constraint.accept, tokens))
    other = constraint.copy()
    assert constraint.accept(EOS)
    assert not any(map(constraint.accept, tokenizer.encode_within(" dog")))
    constraint.rollback(len(tokens) + 1)
    assert allowed(constraint) == at_first
    assert EOS in allowed(other)


@pytest.mark.parametrize("calls", [HERMES, LLAMA, MISTRAL, MISTRAL_LIST], ids=["hermes", "llama", "mistral", "list"])
def test_beside_prose_whatever_reads_as_a_call_fits_its_schema(tools, calls):
    tokenizer, compiled = tools
    syntax = ReplySyntax(thinking=THINK_TAGS, calls=calls, tools={"f": SCHEMA})
    grammar = writing.for_reply(None, syntax, tokenizer.markers, with_prose=True, strict={"f"})
    call = {
        HERMES: '<tool_call>\n{"name": "f", "arguments": {"pet": "cat"}}\n</tool_call>',
        LLAMA: '{"name": "f", "parameters": {"pet": "cat"}}',
        MISTRAL: '[TOOL_CALLS]f[ARGS]{"pet": "cat"}',
        MISTRAL_LIST: '[TOOL_CALLS][{"name": "f", "arguments": {"pet": "cat"}}]',
    }[calls]

    def allows(*pieces):
        return all(map(compiled(grammar).accept, [*chain(*map(tokenizer.encode_within, pieces)), EOS]))

    assert all(map(allows, ["", "one <cat> [a] {b}", call, f"<think>no</think>\n\n{call}", "<think>no</think>a dog"]))
    wrong = call.replace("cat", "dog")
    assert not (allows(wrong) or allows(wrong[0], wrong[1:]) or allows(f"<think>no</think>\n{wrong}"))
    if not calls.is_bare:
        assert allows(f"Let me see.\n{call}") and not allows(f"Let me see.\n{wrong}")


def test_a_token_after_a_slow_mask_is_taken_or_refused_as_usual(tools, monkeypatch):
    monkeypatch.setattr("spillgate.server.grammar.compiler._SLOW_SECONDS", -1)
    tokenizer, compiled = tools
    constraint = compiled(writing.from_regex("", "the cat"))
    for token in [*tokenizer.encode_within("the cat"), EOS]:
        assert token in allowed(constraint) and not constraint.accept(tokenizer.encode_within("z")[0])
        assert token in allowed(constraint) and constraint.accept(token)


def test_only_a_strict_tool_brings_a_grammar(engine):
    engine.use_template(CHATML)
    strict = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
    prompt = engine.sent(tools=TOOLS).prompt
    assert engine.grammar is None
    assert engine.sent(tools=[strict, TOOLS[1]]).prompt == prompt
    assert "#/$defs/pet" in engine.grammar


def test_one_of_is_exact_or_refused(server):
    def tagged(name):
        return {
            "type": "object",
            "properties": {"a": {"const": name}},
            "required": ["a"],
            "additionalProperties": False,
        }

    apart = {"$defs": {name: tagged(name) for name in "xy"}, "oneOf": [{"$ref": f"#/$defs/{name}"} for name in "xy"]}
    assert {json.loads(text)["a"] for text in texts(server, guided_json=apart)} == {"x", "y"}
    untagged = {"x": tagged("x") | {"required": []}, "y": tagged("y") | {"required": []}}
    overlapping = [{"oneOf": [{"enum": [1, 2]}, {"enum": [1, 3]}]}, apart | {"$defs": untagged}]
    for schema in [*overlapping, apart | {"$defs": dict.fromkeys("xy", tagged("x"))}]:
        assert "oneOf may overlap" in server.post(guided_json=schema).json()["error"]["message"]


def test_a_limit_that_is_met_only_midway_is_the_requests_fault(server):
    wide = {"type": "object", "properties": {f"field_{number}": {"type": "string"} for number in range(1000)}}
    refusal = server.post(guided_json=wide | {"additionalProperties": False}, max_tokens=24)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "guided_json")
    assert "max is" in refusal.text


@pytest.mark.parametrize("with_grammar", [False, True])
@pytest.mark.parametrize("opening", ["<think>", ""])
def test_a_thought_is_closed_at_its_budget_and_the_answer_is_left_alone(tools, opening, with_grammar):
    (tokenizer, compiled), rng = tools, random.Random(0)
    syntax = ReplySyntax(thinking=THINK_TAGS, starts_thinking=not opening)
    grammar = compiled(writing.for_reply(writing.from_regex("", "[a-z ]*"), syntax, tokenizer.markers))
    original = BudgetConstraint(ThinkingBudget(3, opening, "</think>"), tokenizer, grammar if with_grammar else None)
    (cat,), closing = tokenizer.encode_within(" cat"), tokenizer.encode_within("</think>")
    for thought in [cat] * 3, [cat, cat, *tokenizer.encode_within("🦊")]:  # a character is finished first
        constraint = original.copy()
        assert all(map(constraint.accept, tokenizer.encode_within(opening) + thought))
        for token in closing:
            assert allowed(constraint) == [token] and not constraint.accept(cat) and constraint.accept(token)
        assert all(map(constraint.accept, [cat] * 9))
        constraint.rollback(9 + (undone := rng.randint(1, len(closing))))
        assert allowed(constraint) == [closing[-undone]]
    assert all(map(original.copy().accept, [cat] * 9)) == bool(opening), "a reply need not think"
