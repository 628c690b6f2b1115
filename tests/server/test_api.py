"""The wire format, against a real server on a tiny model."""

import json
import re
import socket
from pathlib import Path

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM

from serving import wait_until

EOS = 2
KINDS = pytest.mark.parametrize("kind", [{}, {"prompt": "Hello"}], ids=["chat", "completion"])


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


def test_the_openai_client_validates_every_reply(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True)
    assert [model.id for model in client.models.list()] == ["tiny", "org/alias"]
    ask = {"model": "org/alias", "max_tokens": 30, "seed": 1, "n": 2, "logprobs": True, "top_logprobs": 2}
    ask["messages"] = [{"role": "user", "content": "Hello"}]
    whole = client.chat.completions.create(**ask)
    with client.chat.completions.stream(**ask) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert whole.model == "org/alias"
    for one, other in zip(whole.choices, joined.choices, strict=True):
        assert (one.message.role, one.message.content) == (other.message.role, other.message.content)
        assert [entry.bytes for entry in one.logprobs.content] == [entry.bytes for entry in other.logprobs.content]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    openai.types.Completion.model_validate(server.ask(prompt="Hello", logprobs=1))


def test_models(server, model_folder):
    entry = server.http.get("/v1/models/org/alias").json()
    assert (entry["root"], entry["max_model_len"]) == (str(model_folder), 32768)
    assert entry in server.http.get("/v1/models").json()["data"]


@KINDS
def test_a_stream_from_start_to_end(server, always, kind):
    *chunks, last = server.chunks(n=2, max_tokens=3, stream_options={"include_usage": True}, **always(" cat"), **kind)
    for index in 0, 1:
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        if not kind:
            assert own.pop(0)["delta"] == {"role": "assistant", "content": ""}
        assert [(text_of(c), c["finish_reason"]) for c in own] == [(" cat", None), (" cat", None), (" cat", "length")]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)
    assert not any("usage" in chunk for chunk in chunks)
    assert len({(c["id"], c["object"], c["created"], c["model"]) for c in [*chunks, last]}) == 1
    options = {"include_usage": True, "continuous_usage_stats": True}
    assert all(chunk["usage"]["completion_tokens"] for chunk in server.chunks(stream_options=options, **kind))


@pytest.mark.parametrize(
    ("token", "fields", "expected"),
    [
        (" cat", {"stop": "t c"}, (" ca", "stop", "t c", 2)),
        (" cat", {"stop": ["", "t c"], "include_stop_str_in_output": True}, (" cat c", "stop", "t c", 2)),
        (" cat", {"stop": "cat", "min_tokens": 2}, (" cat cat ", "stop", "cat", 3)),
        (" cat", {"stop": " cat dog", "max_tokens": 2}, (" cat cat", "length", None, 2)),
        (40, {"stop_token_ids": [40]}, ("", "stop", 40, 1)),
        (EOS, {}, ("", "stop", None, 1)),
        (EOS, {"ignore_eos": True}, ("", "length", None, 4)),
        (EOS, {"ignore_eos": True, "skip_special_tokens": False}, ("<|end|>" * 4, "length", None, 4)),
        ("<think>", {"max_tokens": 1}, ("<think>", "length", None, 1)),
        (383, {"logprobs": True}, ("", "length", None, 4)),
    ],
)
def test_how_a_choice_ends(server, always, token, fields, expected):
    reply = server.ask(**always(token), **fields)
    choice = reply["choices"][0]
    ending = choice["finish_reason"], choice["stop_reason"]
    assert (text_of(choice), *ending, reply["usage"]["completion_tokens"]) == expected
    streamed = [chunk["choices"][0] for chunk in server.chunks(**always(token), **fields)]
    assert ("".join(map(text_of, streamed)), streamed[-1]["finish_reason"]) == expected[:2]


def test_several_prompts_and_samples_keep_their_order(server, vocabulary):
    prompts = ["the cat", "Hello world, one dog"]
    ids = [vocabulary.encode(prompt).ids for prompt in prompts]
    alone = [server.choice(prompt=prompt)["text"] for prompt in ids]
    for form in prompts, ids:
        reply = server.ask(prompt=form, n=2, echo=True, return_token_ids=True)
        expected = [(2 * p + s, prompts[p] + alone[p], ids[p]) for p in (0, 1) for s in (0, 1)]
        assert [(c["index"], c["text"], c["prompt_token_ids"]) for c in reply["choices"]] == expected
        assert reply["usage"]["prompt_tokens"] == sum(map(len, ids))


def test_scores_equal_transformers(server, model_folder, vocabulary, always):
    prompt = vocabulary.encode("the cat and the dog").ids
    tokens = prompt + vocabulary.encode(" cat").ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)(torch.tensor([prompt])).logits
    table = logits[0].log_softmax(-1)
    expected = [table[place, token].item() for place, token in enumerate(tokens[1:])]

    choice = server.choice(prompt=prompt, echo=True, logprobs=1, prompt_logprobs=3, max_tokens=1, **always(" cat"))
    scores = choice["logprobs"]
    assert scores["tokens"] == ["the", " cat", " and", " the", " dog", " cat"]
    assert scores["text_offset"] == [0, 3, 7, 11, 15, 19]
    assert scores["token_logprobs"] == [None, *(pytest.approx(value, abs=1e-3) for value in expected)]
    assert [max(top.values()) for top in scores["top_logprobs"][1:]] == pytest.approx(table.amax(-1).tolist(), abs=1e-3)
    assert all(len(top) <= 2 for top in scores["top_logprobs"][1:])
    nothing, second, *_ = choice["prompt_logprobs"]
    assert nothing is None
    assert {int(token) for token in second} == {prompt[1], *table[0].topk(3).indices.tolist()}

    only_prompt = server.choice(prompt=prompt, echo=True, logprobs=0, max_tokens=0, return_tokens_as_token_ids=True)
    assert (only_prompt["text"], only_prompt["finish_reason"]) == ("the cat and the dog", "length")
    assert only_prompt["logprobs"]["tokens"] == [f"token_id:{token}" for token in prompt]


def test_part_of_a_character_keeps_its_bytes(server, vocabulary, always):
    choice = server.choice(max_tokens=2, logprobs=True, top_logprobs=3, **always(vocabulary.encode("🦊").ids[0]))
    assert text_of(choice) == "\ufffd\ufffd"
    entries = [(entry["token"], entry["bytes"], len(entry["top_logprobs"])) for entry in choice["logprobs"]["content"]]
    assert entries == [("bytes:\\xf0", [240], 3)] * 2


def test_the_chat_prompt(server, vocabulary):
    def prompt(**fields):
        return vocabulary.decode(server.ask(return_token_ids=True, **fields)["prompt_token_ids"], False)

    assert prompt(chat_template_kwargs={"opening": "So"}) == "<|start|>user\nHello<|end|>\n<|start|>assistant\nSo"
    assert prompt(add_generation_prompt=False) == "<|start|>user\nHello<|end|>\n"
    assert prompt(continue_final_message=True) == "<|start|>user\nHello"


def test_a_salt_partitions_the_cache(server):
    def cached(salt):
        return server.ask(prompt=[9] * 70, cache_salt=salt)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 64, 0]


def test_the_request_id_comes_back(server):
    reply = server.post(headers={"X-Request-Id": "abc"})
    assert (reply.headers["x-request-id"], reply.json()["id"]) == ("abc", "chatcmpl-abc")
    assert server.post(headers={"X-Request-Id": "abc"}, n=0).headers["x-request-id"] == "abc"


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_its_work(server, stream):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    generated = server.metric("vllm:generation_tokens_total")
    body = json.dumps({"prompt": "Hello", "n": 2, "max_tokens": 32000, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > generated)
    wait_until(lambda: server.metric("vllm:num_requests_running") == server.metric("vllm:kv_cache_usage_perc") == 0)
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 2


def test_metrics_count_a_request(server, always):
    growth = {
        "vllm:prompt_tokens_total": 9,
        "vllm:generation_tokens_total": 10,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 8,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:request_generation_tokens_sum": 10,
        "vllm:request_max_num_generation_tokens_sum": 5,
    }
    before = {name: server.metric(name, model_name="tiny", engine="0") for name in growth}
    server.ask(prompt=[7] * 9, n=2, max_tokens=5, **always(" cat"))
    assert {name: server.metric(name) - was for name, was in before.items()} == growth
    assert server.metric("spillgate:step_tokens_total") >= 17
    assert server.metric("vllm:cache_config_info", block_size="16") == 1


def test_the_docs_list_exactly_the_metrics_that_exist(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    exported = {family.name + "_total" * (family.type == "counter") for family in families}
    exported = {name for name in exported if not name.startswith("process_")}
    page = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
    assert set(re.findall(r"`((?:vllm:|spillgate:|http_)\w+)`", page)) == exported
