"""What coding agents send to /v1/responses and /v1/messages, through the makers' clients, which check every reply."""

import json
from dataclasses import replace

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from scripted import first, later
from spillgate.engine.api import TokenLogprobs
from spillgate.server.api.errors import ApiError
from spillgate.server.api.responses import body
from spillgate.server.api.responses.store import Store, Stored

TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}
{%- for message in messages %}<|start|>{{ message.role }}:
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}{{ reasoning_effort or "" }}"""
CLIENT = {"api_key": "a", "max_retries": 0, "_strict_response_validation": True}
HI = [{"role": "user", "content": "Hi"}]
OBJECT = {"type": "object", "properties": {}}
PATCH = '*** Add File: "é😀"\n+a\\b\n' * 9
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "***" /.*/'}
RUN = {"type": "function", "name": "run", "strict": False, "parameters": OBJECT}
NOTES = {"type": "namespace", "name": "mcp__notes", "description": "My notes.", "tools": [RUN | {"name": "read"}]}
TOOLS = [RUN, NOTES, {"type": "custom", "name": "patch", "format": LARK}]
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": OBJECT}


@pytest.fixture
def engine(engine):
    engine.use_template(TEMPLATE)
    return engine


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def responses(engine, reply="Yes.", script=None):
    transport = engine.transport(script or engine.says(reply))
    return openai.OpenAI(base_url="http://localhost/v1", http_client=transport, **CLIENT).responses


def claude(engine, reply="Yes.", script=None):
    transport = engine.transport(script or engine.says(reply))
    return anthropic.Anthropic(base_url="http://localhost", http_client=transport, **CLIENT)


def message(client, **fields):
    return client.messages.create(**{"model": "", "max_tokens": 500, "messages": HI} | fields)


def offered(engine):
    return {(tool := json.loads(line))["name"]: tool for line in engine.prompt.partition("<|start|>")[0].splitlines()}


def deltas(events, name):
    return [event for event in events if event.type == f"response.{name}.delta"]


def test_a_turn_with_every_kind_of_tool_comes_back_as_it_was_written(engine):
    reply = "<think>Hm.</think>Wait." + call("run", a=1) + call("mcp__notes__read") + call("patch", input=PATCH)
    client, tools = responses(engine, reply), [*TOOLS, {"type": "web_search", "external_web_access": False}]
    ask = {"tools": tools, "store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    events = list(client.create(input=HI, stream=True, **ask))
    before, response = engine.prompt, events[-1].response
    assert list(offered(engine)) == ["run", "mcp__notes__read", "patch"]
    assert "My notes." in str(offered(engine)["mcp__notes__read"]) and "start: " in str(offered(engine)["patch"])
    assert [tool.type for tool in response.tools] == ["function", "namespace", "custom"]
    assert [item.id.partition("_")[0] for item in response.output] == ["rs", "msg", "fc", "fc", "ctc"]
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    thought, *others, read, patch = (item.to_dict() for item in response.output)
    assert (read["namespace"], read["name"], patch["input"]) == ("mcp__notes", "read", PATCH)
    pieces = [event.delta for event in deltas(events, "custom_tool_call_input")]
    assert "".join(pieces) == PATCH and len(pieces) > 20

    picture = [{"type": "input_text", "text": "Done:"}, {"type": "input_image", "image_url": "data:,"}]
    results = [{"type": f"{c['type']}_output", "call_id": c["call_id"], "output": picture} for c in (read, patch)]
    client.create(input=[*HI, thought | {"content": None}, *others, read, patch, *results], **ask)
    assert engine.prompt.startswith(f"{before}{reply}<|end|><|start|>tool:Done:\n[An image")


def test_events_have_exactly_the_types_that_the_client_declares(engine):
    script = engine.says("<think>Hm.</think>Wait." + call("run") + call("patch", input="a") + call("tool_search"))
    ask = {"input": "Hi", "tools": [*TOOLS, SEARCH], "stream": True, "text": {"format": {"type": "json_object"}}}
    lines = engine.call("/v1/responses", ask, script).text.splitlines()
    check = TypeAdapter(ResponseStreamEvent).validate_json
    assert check(lines[-2].removeprefix("data: ")).response.output[-1].type == "tool_search_call"
    for name, data in zip(lines[::3], lines[1::3], strict=True):
        assert name == f"event: {check(data.removeprefix('data: '), strict=True).type}"


@pytest.mark.parametrize(("arguments", "text"), [({"patch": "a"}, "a"), ({}, ""), ({"input": 1}, '{"input": 1}')])
def test_a_custom_tool_that_is_called_carelessly(engine, arguments, text):
    assert responses(engine, call("patch", **arguments)).create(input="Hi", tools=TOOLS).output[0].input == text


@pytest.mark.parametrize(
    ("end", "kept"), [('"rm -r /tmp', {"a": 1}), ('["rm", "-r", "/tmp', {"a": 1}), ('"ls"}', {"a": 1, "input": "ls"})]
)
def test_an_argument_that_is_cut_off_cannot_be_run(engine, end, kept):
    def cut_call(name):
        return engine.says(
            f'{call("run")}<tool_call>{{"name": "{name}", "arguments": {{"a": 1, "input": {end}', "length"
        )

    events = list(responses(engine, script=cut_call("run")).create(input="Hi", tools=TOOLS, stream=True))
    assert [(each.status, json.loads(each.arguments)) for each in events[-1].response.output] == [
        ("completed", {}),
        ("incomplete", kept),
    ]
    assert json.loads(events[-2].item.arguments) == json.loads(events[-3].arguments) == kept
    custom = responses(engine, script=cut_call("patch")).create(input="Hi", tools=TOOLS).output[-1]
    assert custom.input == kept.get("input", "")
    client, tools = claude(engine, script=cut_call("run")), [{"name": "run", "input_schema": OBJECT}]
    with client.messages.stream(model="", max_tokens=999, messages=HI, tools=tools) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
    assert "".join(pieces).endswith(end) and message(client, tools=tools).content[-1].input == kept


def test_a_custom_tools_regex_is_enforced(engine):
    form = {"type": "grammar", "syntax": "regex", "definition": "wanted+"}
    responses(engine).create(input="Hi", tools=[{"type": "custom", "name": "say", "format": form}])
    assert "wanted+" in engine.grammar


def test_tools_that_the_client_looks_up_or_adds(engine):
    client, later_one = responses(engine, call("tool_search", query="note")), RUN | {"defer_loading": True}
    [search] = client.create(input=HI, tools=[SEARCH, later_one]).output
    assert (list(offered(engine)), search.arguments) == (["tool_search"], {"query": "note"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [NOTES | {"tools": [later_one]}]}
    added = {"type": "additional_tools", "role": "developer", "tools": [NOTES | {"name": "functions"}]}
    client.create(input=[added, *HI, search, found], tools=[SEARCH])
    assert list(offered(engine)) == ["tool_search", "read", "mcp__notes__run"]
    assert f"{call('tool_search', query='note')}<|end|><|start|>tool:Tools found: mcp__notes__run" in engine.prompt
    client.create(input=HI, tools=[{"type": "tool_search"}, later_one])  # nobody would run this search
    assert list(offered(engine)) == ["run"]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(engine, mode):
    names = {name: {"type": "function", "function": {"name": name}} for name in ("first_one", "second_one")}
    allowed = {"mode": mode, "tools": [names["second_one"]]}
    engine.sent(tools=list(names.values()), tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert list(offered(engine)) == list(names) and "second_one" in engine.grammar and "first_one" not in engine.grammar
    kinds = [{"type": "custom", "name": "patch"}, {"type": "namespace", "name": "mcp__notes"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": mode, "tools": kinds}
    assert responses(engine).create(input="Hi", tools=TOOLS, tool_choice=choice).tool_choice.to_dict() == choice
    assert [name in engine.grammar for name in ("run", "mcp__notes__read", "patch")] == [False, True, True]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "file_search", "vector_store_ids": ["a"]}]}, "file_search"),
        ({"tools": [NOTES, RUN | {"name": "mcp__notes__read"}]}, "Two tools"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "needs a name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "not among the tools"),
        ({"tools": [RUN], "tool_choice": {"type": "allowed_tools", "tools": TOOLS[2:]}}, "not among the tools"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "file_1"}]}]}, "input[0]"),
        ({"input": []}, "input"),
    ],
)
def test_what_responses_refuses(engine, fields, cause):
    reply = engine.call("/v1/responses", {"input": "Hi"} | fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_a_conversation_goes_on_from_stored_responses(engine):
    reply = "<think>Hm.</think>" + call("mcp__notes__read")
    client = responses(engine, reply)
    one = client.create(input="Hi", instructions="Only once.", tools=TOOLS)
    assert client.retrieve(one.id) == one
    result = [{"type": "function_call_output", "call_id": one.output[1].call_id, "output": "A note."}]
    two = list(client.create(input=result, previous_response_id=one.id, tools=TOOLS, stream=True))[-1].response
    second = engine.prompt
    assert f"user:Hi<|end|><|start|>assistant:{reply}<|end|><|start|>tool:A note." in second and "once" not in second
    references = [{"type": "item_reference", "id": one.output[0].id}, {"id": one.output[1].id}]
    unstored = client.create(input=[*HI, *references, *result], tools=TOOLS, store=False)
    assert engine.prompt == second

    client.delete(one.id)
    ask = {"input": "More", "previous_response_id": two.id, "tools": TOOLS}
    assert client.create(**ask).usage.input_tokens == client.input_tokens.count(**ask).input_tokens
    assert engine.prompt.startswith(f"{second}{reply}")
    for gone in one, unstored:
        with pytest.raises(openai.NotFoundError):
            client.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="previous_response_id") as refusal:
            client.create(input="Hi", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


@pytest.mark.parametrize("keys", [{"api_key": ("a", "b")}, {"api_key": ("a",), "admin_key": "b"}])
def test_a_stored_response_is_private_to_its_key(engine, keys):
    engine.config = replace(engine.config, **keys)
    client, other = responses(engine), {"extra_headers": {"Authorization": "Bearer b"}}
    mine = client.create(input="Hi")
    for attempt in (
        lambda: client.retrieve(mine.id, **other),
        lambda: client.delete(mine.id, **other),
        lambda: client.create(input="Hi", previous_response_id=mine.id, **other),
        lambda: client.create(input=[{"id": mine.output[0].id}], **other),
        lambda: client.input_tokens.count(previous_response_id=mine.id, **other),
    ):
        with pytest.raises(openai.APIStatusError, match="not stored"):
            attempt()
    assert client.retrieve(mine.id) == mine


def test_the_store_is_bounded_and_its_heaviest_user_pays():
    entry = Stored(b"a" * 1000, b"")
    store = Store(4 * entry.size)

    def has(caller, name):
        try:
            return bool(store.get(caller, name, "id"))
        except ApiError:
            return False

    assert store.put("light", "old", entry) and not store.put("heavy", "huge", Stored(b"a" * store.capacity, b""))
    for name in "abcde":
        assert store.put("heavy", name, entry) and has("heavy", "a")
    assert has("light", "old") and [name for name in "abcde" if has("heavy", name)] == ["a", "d", "e"]
    store.delete("light", "old")
    assert store.put("heavy", "f", entry) and has("heavy", "a")


def test_the_store_can_be_off_and_references_cannot_multiply_a_request(engine, monkeypatch):
    monkeypatch.setattr(body, "MAX_BODY_BYTES", 1000)
    client = responses(engine)
    reference = {"id": client.create(input="Hi").output[0].id}
    with pytest.raises(openai.BadRequestError, match="at most"):
        client.create(input=[reference] * 10)
    engine.config = replace(engine.config, response_store_size=0)
    assert responses(engine).create(input="Hi").to_dict()["store"] is False


@pytest.mark.parametrize("at_once", [1, 3, 999])
@pytest.mark.parametrize("text", ["think", "t", "the cat 😀 <tool"])
def test_logprobs_are_those_of_the_text(engine, text, at_once):
    before = f"<think>{text}</think>\n\n"
    tokens = [*engine.ids(before), *engine.ids(text), *engine.ids(call("run", a=text)), 2]
    scores = [TokenLogprobs(-place, 1, [5], [-1]) for place in range(len(tokens))]
    steps = [slice(start, start + at_once) for start in range(0, len(tokens), at_once)]
    script = [(later if step.start else first)(tokens[step], logprobs=scores[step]) for step in steps]
    script[-1].finish_reason = "stop"
    client, ask = responses(engine, script=script), {"input": "Hi", "tools": [RUN], "top_logprobs": 1}
    streamed = [score for each in deltas(client.create(stream=True, **ask), "output_text") for score in each.logprobs]
    whole = client.create(**ask).output[1].content[0].logprobs
    assert bytes(byte for score in whole for byte in score.bytes).decode() == text
    assert [score.logprob for score in streamed] == [score.logprob for score in whole]
    assert (whole[0].logprob, len(whole[0].top_logprobs)) == (-len(engine.ids(before)), 1)


def test_an_effort_reaches_the_template(engine):
    assert responses(engine).create(input="Hi", reasoning={"effort": "high"}).reasoning.effort == "high"
    assert engine.prompt.endswith("high")
    message(claude(engine), output_config={"effort": "low"})
    assert engine.prompt.endswith("low")


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Hm, é."), ("omitted", "")])
def test_a_signature_carries_the_thought(engine, display, shown):
    client, thinking = claude(engine, "<think>Hm, é.</think>Yes."), {"type": "adaptive", "display": display}
    with client.messages.stream(model="", max_tokens=99, messages=HI, thinking=thinking) as stream:
        streamed = stream.get_final_message().content[0]
    whole = message(client, thinking=thinking).content
    assert (streamed.thinking, streamed.signature) == (shown, whole[0].signature) and whole[0].thinking == shown
    message(client, messages=[*HI, {"role": "assistant", "content": whole}, *HI])
    assert "assistant:<think>Hm, é.</think>Yes." in engine.prompt


def test_what_another_server_wrote_is_taken_back(engine):
    foreign = [
        {"type": "thinking", "thinking": "", "signature": "SGlkZGVu"},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": {"error_code": "unavailable"}},
        {"type": "text", "text": "Yes."},
    ]
    message(claude(engine), messages=[*HI, {"role": "assistant", "content": foreign}, *HI])
    expected = engine.prompt
    items = [
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAB=="},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Yes."}]},
    ]
    relayed = {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Hi"}]}
    responses(engine).create(input=[*HI, *items, relayed])
    assert engine.prompt == expected and "assistant:Yes.<|end|>" in expected


def test_documents_and_search_results_are_text_in_their_places(engine):
    def text(words):
        return {"type": "text", "text": words}

    plain = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "one"}}
    parts = {"type": "document", "context": "C", "source": {"type": "content", "content": [text("two")]}}
    found = {"type": "search_result", "source": "a.md", "title": "A", "content": [text("three")]}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": [found, pdf]}]}
    client = claude(engine)
    message(client, messages=[{"role": "user", "content": [plain, text("and"), parts]}, use, result])
    assert "<title>T</title>\none\n</document>\nand\n<document>\n<context>C</context>\ntwo\n" in engine.prompt
    assert "<source>a.md</source>\n<title>A</title>\nthree\n</search_result>\n[An image or a file" in engine.prompt
    with pytest.raises(anthropic.BadRequestError, match="PDF"):
        message(client, messages=[{"role": "user", "content": [pdf]}])


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it(engine):
    client = claude(engine)
    tools = [{"name": name, "input_schema": OBJECT, "defer_loading": name != "find"} for name in ("find", "a", "b")]
    message(client, tools=[*tools, {"type": "web_search_20250305", "name": "web_search"}])
    assert list(offered(engine)) == ["find"]
    use = {"type": "tool_use", "id": "toolu_1", "name": "find", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "toolu_1",
        "content": [{"type": "tool_reference", "tool_name": "b"}],
    }
    turns = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    message(client, tools=tools, messages=turns)
    assert list(offered(engine)) == ["find", "b"] and "tool:The tool b " in engine.prompt
    message(client, tools=[*tools, {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}])
    assert list(offered(engine)) == ["find", "a", "b"]
    with pytest.raises(anthropic.BadRequestError, match="input_schema"):
        message(client, tools=[{"type": "bash_20250124", "name": "bash"}])


def test_a_billing_line_never_reaches_the_prompt(engine):
    client, line = claude(engine), "x-anthropic-billing-header: cc_version=1.2; cch=4f1c0;"
    for system in f"{line}\nBe brief.", [{"type": "text", "text": text} for text in (line, "Be brief.")]:
        message(client, system=system, messages=[{"role": "user", "content": line}])
        assert engine.prompt.startswith(f"<|start|>system:Be brief.<|end|><|start|>user:{line}")


def test_max_tokens_is_cut_to_the_context(engine):
    room = 3
    engine.info = replace(engine.info, max_model_len=len(engine.sent(messages=HI).prompt) + room)
    client = claude(engine, script=[first([5] * room, finish_reason="length")])
    assert message(client, max_tokens=room).stop_reason == "max_tokens"
    assert message(client, max_tokens=4000).stop_reason == "model_context_window_exceeded"
    assert engine.requests[-1].sampling.max_tokens == room
    with pytest.raises(anthropic.BadRequestError, match="maximum context length"):
        message(client, system="Too long by now.")


def test_anthropics_client_lists_the_models(engine):
    engine.config = replace(engine.config, served_model_name=("a", "org/b"))
    models = claude(engine).models
    assert [(model.id, model.max_input_tokens) for model in models.list()] == [("a", 10_000), ("org/b", 10_000)]
    assert models.retrieve("org/b").display_name == "org/b"
    with pytest.raises(anthropic.NotFoundError) as refusal:
        models.retrieve("c")
    assert refusal.value.body["type"] == "error"
