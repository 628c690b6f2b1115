"""One scripted reply with reasoning, text and two calls, through each of the three APIs and its maker's client."""

import json

import anthropic
import openai
import pytest

from scripted import first, later
from serving import parse_events

TEMPLATE = "{# <tool_call> </think> #}{{ {'messages': messages, 'tools': tools} | tojson }}{{ ending }}"
REPLY = (
    "<think>\nHm.\n</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
)
CALLS = [("weather", {"city": "Köln"}), ("time", {})]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name, _ in CALLS]
ASK = [{"role": "user", "content": "Hi"}]
CLIENT = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture
def engine(engine):
    engine.use_template(TEMPLATE)
    return engine


def openai_client(engine, script):
    return openai.OpenAI(base_url="http://localhost/v1", http_client=engine.transport(script), **CLIENT)


def anthropic_client(engine, script):
    return anthropic.Anthropic(base_url="http://localhost", http_client=engine.transport(script), **CLIENT)


def assert_the_template_saw_the_whole_exchange(engine):
    seen = json.loads(engine.prompt)
    system, user, assistant, *results = seen["messages"]
    assert (system, [user], seen["tools"]) == ({"role": "system", "content": "Be brief."}, ASK, TOOLS)
    assert (assistant["reasoning_content"], assistant["content"]) == ("Hm.", "One moment.")
    assert [tuple(call["function"].values()) for call in assistant["tool_calls"]] == CALLS
    assert results == [{"role": "tool", "tool_call_id": c["id"], "content": "OK"} for c in assistant["tool_calls"]]
    assert results[0] != results[1]


def test_chat(engine):
    chat = openai_client(engine, engine.says(REPLY)).chat.completions
    ask = {"model": "", "tools": TOOLS, "messages": [{"role": "system", "content": "Be brief."}, *ASK]}
    whole = chat.create(**ask)
    with chat.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    for choice in whole.choices[0], streamed.choices[0]:
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "One moment.")
        assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS
        assert choice.finish_reason == "tool_calls"
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(engine.ids("\nHm.\n</think>"))
    message = whole.choices[0].message
    ask["messages"] += [message, *({"role": "tool", "tool_call_id": c.id, "content": "OK"} for c in message.tool_calls)]
    chat.create(**ask)
    assert_the_template_saw_the_whole_exchange(engine)


def test_responses(engine):
    responses = openai_client(engine, engine.says(REPLY)).responses
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    ask = {"model": "", "tools": tools, "instructions": "Be brief."}
    whole = responses.create(input="Hi", **ask)
    with responses.stream(input="Hi", **ask) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type.endswith(".delta")) == 'Hm.One moment.{"city": "Köln"}{}'
    for response in whole, events[-1].response:
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Hm.", "One moment.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "OK"} for call in whole.output[2:]]
    responses.create(input=[*ASK, *whole.output, *results], **ask)
    assert_the_template_saw_the_whole_exchange(engine)


def test_messages(engine):
    messages = anthropic_client(engine, engine.says(REPLY)).messages
    tools = [{"name": name, "input_schema": SCHEMA} for name, _ in CALLS]
    ask = {"model": "", "max_tokens": 500, "tools": tools, "system": "Be brief."}
    whole = messages.create(messages=ASK, **ask)
    with messages.stream(messages=ASK, **ask) as stream:
        streamed = stream.get_final_message()
    for message in whole, streamed:
        thought, text, *calls = message.content
        assert (message.stop_reason, thought.thinking, text.text) == ("tool_use", "Hm.", "One moment.")
        assert [(call.name, call.input) for call in calls] == CALLS
        assert message.usage.output_tokens == len(engine.ids(REPLY)) + 1
    assert messages.count_tokens(model="", messages=ASK, tools=tools, system="Be brief.").input_tokens == (
        whole.usage.input_tokens
    )
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "OK"} for call in whole.content[2:]]
    turns = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
    messages.create(messages=ASK + turns, **ask)
    assert_the_template_saw_the_whole_exchange(engine)


def test_a_call_that_is_cut_short_says_so(engine):
    script = engine.says(REPLY.partition("ln")[0], "length")
    assert engine.post(script, tools=TOOLS).json()["choices"][0]["finish_reason"] == "length"
    response = openai_client(engine, script).responses.create(input="Hi", tools=[{"type": "function", "name": "f"}])
    assert (response.incomplete_details.reason, response.output[-1].status) == ("max_output_tokens", "incomplete")
    tools = [{"name": "f", "input_schema": {}}]
    message = anthropic_client(engine, script).messages.create(model="", max_tokens=99, messages=ASK, tools=tools)
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {})


def test_failures_come_in_each_apis_shape(engine):
    script = [first([5]), later([], finish_reason="error", error="NaN logits")]
    responses, messages = openai_client(engine, script).responses, anthropic_client(engine, script).messages
    assert list(responses.create(input="Hi", stream=True))[-1].response.error.message == "NaN logits"
    with pytest.raises(anthropic.APIStatusError, match="NaN logits"):
        list(messages.create(model="", max_tokens=9, messages=ASK, stream=True))
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(input="Hi", previous_response_id="resp_1")
    with pytest.raises(anthropic.BadRequestError) as refusal:
        messages.create(model="", max_tokens=9, messages=ASK, tool_choice={"type": "any"})
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_prefilled_message_is_continued_to_a_stop_sequence(engine):
    turns = [*ASK, {"role": "assistant", "content": "One"}]
    messages = anthropic_client(engine, engine.says(" cat, one dog")).messages
    message = messages.create(model="", max_tokens=9, messages=turns, stop_sequences=[","])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" cat", "stop_sequence", ",")
    assert engine.prompt.endswith('"One')


def message_of(engine, text, **fields):
    return engine.post(engine.says(text), **fields).json()["choices"][0]["message"]


def test_what_a_request_can_turn_off(engine):
    assert len(message_of(engine, REPLY, tools=TOOLS, parallel_tool_calls=False)["tool_calls"]) == 1
    plain = message_of(engine, REPLY, tools=TOOLS, tool_choice="none", include_reasoning=False)
    assert plain == {"role": "assistant", "content": REPLY.partition("\n\n")[2], "refusal": None}


def test_the_template_may_open_or_close_the_reasoning(engine):
    opened = message_of(engine, "a</think>b", chat_template_kwargs={"ending": "<think>\n"})
    assert (opened["reasoning"], opened["content"]) == ("a", "b")
    closed = message_of(engine, "<think>a", chat_template_kwargs={"ending": "</think>\n\n"})
    assert closed["content"] == "<think>a"


def test_a_marker_that_is_a_special_token_reaches_the_parser(engine):
    engine.tokenizer.special_ids |= {engine.tokenizer.markers["<think>"]}
    assert message_of(engine, "<think>a</think>b")["reasoning"] == "a"


def test_each_choice_numbers_its_own_calls(engine):
    tokens = engine.ids(REPLY)
    script = [first([*tokens, 2], index=index, finish_reason="stop") for index in (0, 1)]
    chunks = parse_events(engine.post(script, tools=TOOLS, n=2, stream=True).text)
    assert [call["index"] for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", [])] == [0, 1, 0, 1]


def test_a_template_that_knows_no_tools_is_told_of_them(engine):
    engine.use_template("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    called = message_of(engine, REPLY.partition("\n\n")[2], tools=TOOLS)
    results = [{"role": "tool", "content": text} for text in "12"]
    engine.sent(messages=[*ASK, called, *results], tools=TOOLS)
    assert json.dumps(TOOLS[0]["function"]) in engine.prompt
    assert engine.prompt.endswith(
        "Hi[assistant]" + called["content"] + REPLY.partition("moment.")[2]
        + "[user]<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    )  # fmt: skip
    with_tools = engine.prompt
    engine.sent(messages=[*ASK, called, *results])
    assert with_tools.endswith(engine.prompt.removeprefix("[user]"))


def test_a_template_that_gives_no_hint_of_its_calls_is_taught_ours(engine):
    engine.use_template("{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}")
    assert len(message_of(engine, REPLY.partition("\n\n")[2], tools=TOOLS)["tool_calls"]) == 2
    assert 'To use a tool, write:\n<tool_call>\n{"name": "NAME"' in engine.prompt


def test_xml_arguments_take_their_types_from_the_request(engine):
    engine.use_template("{{ tools }}<tool_call><function=")
    reply = "<tool_call>\n<function=weather>\n<parameter=city>\n1\n</parameter>\n<parameter=days>\n2\n</parameter>"
    (call,) = message_of(engine, f"{reply}\n</function>\n</tool_call>", tools=TOOLS)["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "1", "days": 2}


def test_harmony(engine):
    engine.use_template(TEMPLATE.replace("<tool_call> </think>", "<|channel|>analysis<|message|>"))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    answered = message_of(engine, f"{thought}<|channel|>final<|message|>Yes.")
    assert (answered["reasoning"], answered["content"]) == ("Hm.", "Yes.")
    called = message_of(engine, f"{thought}<|channel|>commentary to=functions.time json<|message|>{{}}", tools=TOOLS)
    assert [call["function"] for call in called["tool_calls"]] == [{"name": "time", "arguments": "{}"}]

    # Another model's turn: text and two calls, answered out of order.
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name, _ in CALLS]
    turn = {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in ("time", "weather")]
    engine.sent(messages=[*ASK, turn, *results], tools=TOOLS)
    seen = json.loads(engine.prompt)
    _, first_call, first_result, second_call, second_result = seen["messages"]
    assert [second_result, first_result] == results
    assert [call["id"] for each in (first_call, second_call) for call in each["tool_calls"]] == ["weather", "time"]
    assert (first_call["thinking"], first_call["content"], second_call.get("thinking")) == ("Hm.\nWait.", "", None)
