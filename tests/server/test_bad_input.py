"""Whatever a client sends, it gets an answer or a refusal that names the field, and the server lives on."""

import pytest

from spillgate.server.api.bodies import ChatBody, CompletionBody
from spillgate.server.api.uploads import MAX_BODY_BYTES

JSON = {"Content-Type": "application/json"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": [[5], []]}, "prompt"),
        ({"prompt": [5, "a"]}, "prompt"),
        ({"prompt": [384]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": ["a", "b"], "n": 4096}, "prompt"),
        ({"prompt": [5] * 100, "n": 4096, "echo": True, "logprobs": 20}, "n"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "logprobs": 21}, "logprobs"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": ""}] * 20_000, "truncate_prompt_tokens": 5}, "messages"),
        ({"messages": [{"role": "user\nrobot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
        ({"max_completion_tokens": 40_000}, "max_completion_tokens"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 2**64}, "top_k"),
        ({"seed": 2**63}, "seed"),
        ({"n": 10**9}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [TOOL] * 1025}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"function": {"name": "f", "parameters": {"required": 1}}}], "tool_choice": "required"}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"guided_json": {"type": "strng"}}, "guided_json"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"$ref": "#"}}, "guided_json"),
        ({"guided_json": {"enum": ["a" * 2**20]}}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "(" * 10**5 + ")" * 10**5}, "guided_regex"),
        ({"guided_grammar": "start: " + "(" * 10**5 + '"a"' + ")" * 10**5}, "guided_grammar"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "a", "min_tokens": 2}, "min_tokens"),
        ({"guided_regex": "a", "n": 257}, "n"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_field(server, fields, param):
    reply = server.post(stream=True, **fields)
    assert reply.status_code == 400, reply.text
    error = reply.json()["error"]
    assert (error["param"], error["type"], error["code"]) == (param, "invalid_request_error", None)


def test_nulls_unknown_keys_and_harmless_values_change_nothing(server):
    nulls = dict.fromkeys(ChatBody.model_fields.keys() - {"messages", "temperature", "max_tokens"})
    harmless = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "best_of": 1, "user": "me"}
    assert server.choice(**nulls | harmless) == server.choice()


@pytest.mark.parametrize("words", [33_000, 3_000_000])
def test_an_overlong_prompt(server, words):
    error = server.post(messages=[{"role": "user", "content": " cat" * words}], max_tokens=None).json()["error"]
    assert error["param"] == "messages"
    assert "This model's maximum context length is 32768 tokens" in error["message"]


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"null", b"\xff", b'{"prompt": "\\ud83e"}', b'{"prompt": "a", "x": ' + b"[" * 10**5],
    ids=lambda content: repr(content[:20]),
)
def test_a_body_that_is_not_a_json_object(server, content):
    reply = server.http.post("/v1/completions", content=content, headers=JSON)
    assert reply.status_code == 400
    assert "JSON" in reply.json()["error"]["message"]


def test_other_refusals_have_the_same_shape(server):
    replies = [
        server.http.post("/v1/completions", data={"prompt": "a"}),
        server.http.post("/v1/moderations", json={}),
        server.post(model="other"),
        server.http.get("/v1/completions"),
        server.http.post("/v1/completions", content=b" " * (MAX_BODY_BYTES + 1), headers=JSON),
        server.post(prompt=[5] * 2_000_000),
    ]
    assert [reply.status_code for reply in replies] == [400, 404, 404, 405, 413, 413]
    assert all(reply.json()["error"].keys() == {"message", "type", "param", "code"} for reply in replies)


@pytest.mark.parametrize(("body", "base"), [(ChatBody, {}), (CompletionBody, {"prompt": "Hello"})])
def test_no_odd_value_in_any_field_is_a_server_error(server, body, base):
    numbers = [0, -1, 2, 2**31, 2**63 - 1, -(2**63), 10**400, 1e-320, 1e308, float("inf"), float("nan")]
    odd = [*numbers, True, "", "\0\n", "\ud800", [], [[]], [None], [2**64], {}, {"1": float("nan")}, {"self": 1}]
    for name in body.model_fields:
        for value in odd:
            reply = server.post(**base | {"temperature": 1, name: value})
            assert reply.status_code in (200, 400, 404), (name, value, reply.text)
    assert server.http.get("/health").status_code == 200
