"""Conversations as clients hold them, through templates that are particular about what they take."""

import json
from dataclasses import replace

import pytest

from scripted import first
from serving import save_byte_level_tokenizer
from spillgate.server.text.loading import load_text_tools
from templates import END, OBJECT, TEMPLATES, TOOLS, template

ASK = {"role": "user", "content": "Hi"}
CALL = "{calls}<tool_call>" + OBJECT + "</tool_call>{end}"


def refusing(condition):
    return f"{{% for m in messages %}}{{% if {condition} %}}{{{{ raise_exception('No') }}}}{{% endif %}}{{% endfor %}}"


def called(*arguments, content=None):
    calls = [
        {"id": f"toolu_{n}_of_another_server", "function": {"name": "write", "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(number):
    return {"role": "tool", "tool_call_id": f"toolu_{number}_of_another_server", "content": f"Result {number}"}


def turns(engine, source, *messages, tools=TOOLS, **fields):
    engine.use_template(source)
    engine.sent(messages=[ASK, *messages], tools=tools, **fields)
    return [turn.removesuffix(END) for turn in engine.prompt.split("<|turn|>")[2:]]


def written(arguments):
    return f'<tool_call>{{"name": "write", "arguments": {json.dumps(arguments)}}}</tool_call>'


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        *((nothing, {}) for nothing in (None, "", "null", "{")),
        ('{"text": "cut of', {"text": "cut of"}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ("plain words", {"input": "plain words"}),
    ],
)
def test_arguments_that_are_no_object(engine, given, shown):
    assert turns(engine, template(CALL), called(given))[0] == f"assistant:{written(shown)}"


def test_results_follow_their_calls_whatever_their_order(engine):
    history = called({"a": 0}, {"a": 1}), result(1), {"role": "user", "content": "Hurry"}, result(0)
    one, other = written({"a": 0}), written({"a": 1})
    assert turns(engine, template(CALL), *history)[:-1] == [
        f"assistant:{one}{other}", "tool:Result 0", "tool:Result 1", "user:Hurry"
    ]  # fmt: skip
    assert turns(engine, template(CALL, before=refusing("m.tool_calls | length > 1")), *history)[:-1] == [
        f"assistant:{one}", "tool:Result 0", f"assistant:{other}", "tool:Result 1", "user:Hurry"
    ]  # fmt: skip


def test_a_result_whose_call_is_gone_comes_from_the_user(engine):
    assert turns(engine, template(CALL), result(0))[0] == "user:<tool_response>\nResult 0\n</tool_response>"


def test_ids_take_the_form_that_the_template_needs(engine):
    history, ids = [called({}, {}), result(0), result(1)], "{% for m in messages %}{{ m.tool_call_id }} {% endfor %}"
    source = TEMPLATES["a name and an id"] + refusing("m.tool_calls and m.tool_calls[0].id | length != 9") + ids
    first, *_, last = turns(engine, source, *history)
    assert turns(engine, source, *history)[0] == first
    assert [f"[CALL_ID]{each}[ARGS]" in first for each in set(last.split()[1:])] == [True, True]
    assert turns(engine, TEMPLATES["only an id"] + ids, *history)[-1].split()[1:] == [
        "functions.write:0",
        "functions.write:1",
    ]


def test_the_users_words_join_a_result_only_if_they_may_not_follow_it(engine):
    source = template(CALL, before=refusing("m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'"))
    assert turns(engine, source, called({}), result(0), ASK)[1:-1] == ["tool:Result 0\n\nHi"]


def test_calls_that_a_template_would_drop_are_written_out(engine):
    source = template("", before="{# <|tool_call_start|> #}").replace("m.tool_calls", "false")
    shown = turns(engine, source, called({"a": [True]}, content="So."), result(0))
    assert shown[:2] == ["assistant:So.\n<|tool_call_start|>[write(a=[True])]<|tool_call_end|>", "tool:Result 0"]


def test_tools_that_a_template_fails_at_are_completed_or_explained(engine):
    source = template(CALL, before="{% for t in tools or [] %}{{ t.function.description + '' }}{% endfor %}")
    turns(engine, source, tools=[{"function": {"name": "bare"}}])
    assert '{"name": "bare", "description": "", "parameters"' in engine.prompt
    odd = {"function": {"name": "odd", "description": ".", "parameters": {"type": ["object"]}}}
    turns(engine, source.replace("description", "parameters.type"), tools=[odd])
    assert 'You have these tools:\n{"name": "odd"' in engine.prompt


def test_a_role_is_refused_only_if_it_would_be_lost(engine):
    note = {"role": "context", "content": f"A{END}"}
    assert turns(engine, template(CALL), note)[0] == f"context:A{END}"
    assert engine.requests[-1].prompt.count(*engine.ids(END)) == 2
    engine.use_template(template(CALL).replace("in messages", "in messages if m.role != 'context'"))
    assert "no message of the role context" in engine.post(messages=[ASK, note]).json()["error"]["message"]


@pytest.mark.parametrize("kept", ["first", "last"])
def test_no_instruction_is_lost(engine, kept):
    condition = f"m.role != 'system' or m == messages | selectattr('role', '==', 'system') | list | {kept}"
    source = template(CALL).replace("in messages", f"in messages if {condition}")
    turns(engine, source, *({"role": "system", "content": each} for each in ("Be brief.", "Be kind.")))
    assert "<|turn|>system:Be brief.\n\nBe kind." in engine.prompt


def test_text_beside_calls_is_kept_where_a_template_shows_only_one_of_them(engine):
    source = template(CALL).replace("if m.tool_calls", "if m.tool_calls and m.content is none")
    shown = turns(engine, source, called({}, content="So."), result(0), called({}), result(0))
    assert (shown[0], shown[2]) == (f"assistant:So.\n{written({})}", f"assistant:{written({})}")


def test_a_chat_may_start_with_the_assistants_greeting(engine):
    engine.use_template(template(CALL, before=refusing("loop.first and m.role == 'assistant'")))
    engine.sent(messages=[{"role": "assistant", "content": "Welcome"}, ASK])
    assert f"assistant:Welcome{END}<|turn|>user:Hi" in engine.prompt


def test_a_past_thought_reaches_the_template_though_replies_are_not_split(engine):
    engine.config = replace(engine.config, reasoning_parser="none")
    source = "{# </think> #}{{ messages[1].content.split('<think>')[0] }}"
    turns(engine, source, {"role": "assistant", "content": "Yes<think>So"}, tools=[])
    assert engine.prompt == "Yes"


def test_tools_choose_the_template_named_tool_use(engine, tmp_path):
    save_byte_level_tokenizer(tmp_path, chat_template="unused")
    (tmp_path / "chat_template.jinja").write_text("plain")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATES["python"])
    engine.use_template("")
    _, engine.template = load_text_tools(type(engine.config)(model=str(tmp_path)))
    message = engine.post(engine.says("<|py|>[write_all()]<|/py|>"), tools=TOOLS).json()["choices"][0]["message"]
    assert message["tool_calls"][0]["function"] == {"name": "write_all", "arguments": "{}"}
    engine.sent()
    assert engine.prompt == "plain"


@pytest.mark.parametrize("name", ["objects", "parameters"])
@pytest.mark.parametrize("last", [{"content": "<think>\nOne and"}, {"reasoning": "One and"}])
def test_a_thought_is_continued(engine, name, last):
    engine.use_template(TEMPLATES[name])
    fields = {"messages": [ASK, {"role": "assistant"} | last], "continue_final_message": True}
    message = engine.post(engine.says(" two</think>Three"), **fields).json()["choices"][0]["message"]
    assert engine.prompt.replace("\n", "").endswith("assistant:<think>One and")
    assert (message["reasoning"].strip(), message["content"]) == ("two", "Three")


def test_a_prompt_that_ends_as_a_thought_does_has_not_turned_thinking_off(engine):
    closing = f"{END}<|turn|>assistant:"
    engine.use_template(template(CALL, thought=("<|hm|>", closing), answer=("<|say|>", "")))
    ids = [token for character in f"<|hm|>So{closing}<|say|>Yes" for token in engine.ids(character)]
    message = engine.post([first(ids, finish_reason="length")]).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("So", "Yes")


def test_an_effort_sets_the_switches_that_the_template_has(engine):
    source = "{{ messages[0].content }} {{ thinking }} {{ reasoning_effort }}{# </think> #}"
    engine.use_template(source + refusing("reasoning_effort and reasoning_effort not in ['low', 'high']"))
    for effort, shown in ("medium", "True high"), ("minimal", "True low"), ("none", "False "):
        engine.sent(reasoning_effort=effort)
        assert (engine.prompt, engine.budget is not None) == (f"Hello {shown}", effort == "none")
    engine.use_template("{{ messages[0].content }} {{ reasoning_effort == 'none' }}")
    engine.sent(reasoning_effort="none")
    assert engine.prompt == "Hello True"


def test_a_stop_string_cuts_the_answer_and_never_a_call(engine):
    engine.use_template(template(CALL))
    reply = engine.says(f"{written({'text': 'a; b'})} So; no")
    (choice,) = engine.post(reply, tools=TOOLS, stop=[";"]).json()["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("So", ";")
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"text": "a; b"}
