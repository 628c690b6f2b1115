import asyncio
import json
import random
import re

import httpx
import pytest

from spillgate.engine.errors import StartupError
from spillgate.server.cli.bench import command
from spillgate.server.cli.bench.client import LoadClient
from spillgate.server.cli.bench.replay import read_scripts, replay


def said(*turns):
    return [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


def shared(*turns):
    return {"id": 7, "conversations": [{"from": each["role"], "value": each["content"]} for each in said(*turns)]}


RECORDS = [
    {"prompt": "Café\u2028", "output_tokens": 3.0},
    {"custom_id": "a", "body": {"model": "theirs", "messages": said("user", "Hi"), "max_completion_tokens": "2"}},
    shared("gpt", "cut off", "human", "One", "gpt", "x" * 21, "human", "Two", "gpt", "y" * 8, "human", "Unanswered"),
    shared(),
    {"messages": said("system", "Be brief", "user", "Hi", "assistant", "Yo"), "temperature": 0},
]
SENT = [
    {"prompt": "Café\u2028", "max_tokens": 3, "ignore_eos": True},
    {"messages": said("user", "Hi"), "max_tokens": 2},
    {"messages": said("user", "One"), "max_tokens": 5, "ignore_eos": True},
    {"messages": said("user", "One", "assistant", "x" * 21, "user", "Two"), "max_tokens": 2, "ignore_eos": True},
    {"messages": said("system", "Be brief", "user", "Hi"), "temperature": 0, "max_tokens": 1, "ignore_eos": True},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def sent_for(path, **settings):
    bodies, config = [], command.BenchConfig(workload=(str(path),), **settings)

    def answer(request):
        bodies.append(body := json.loads(request.content))
        assert (body.pop("model"), body.pop("stream"), "chat" in request.url.path) == ("ours", True, "messages" in body)
        del body["stream_options"]
        return httpx.Response(200)

    http = httpx.AsyncClient(base_url="http://localhost/v1", transport=httpx.MockTransport(answer))
    client = LoadClient(http=http, chat=False, fields={"model": "ours"}, timeout=60)
    scripts = read_scripts(path, config.requests, chat=config.endpoint == "chat")
    asyncio.run(replay(client, scripts, config.load_of(scripts), random.Random(0), lambda: None))
    return bodies


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\r\n\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
        json.dumps(RECORDS, indent=2).encode("utf-16"),
    ],
    ids=["lines", "windows", "list"],
)
def test_each_kind_of_record_is_sent_as_it_was_recorded(tmp_path, content):
    (path := tmp_path / "load").write_bytes(content)
    assert sent_for(path, concurrency=1) == SENT


def test_flags_cut_a_file_short_and_set_lengths(tmp_path):
    (path := tmp_path / "load").write_text("\n".join([*LINES[:3], "never read"]))
    bodies = sent_for(path, requests=3, turns=1, output_tokens=9, endpoint="chat", request_rate=1e6)
    expected = {(text, 9, True) for text in ("Café\u2028", "Hi", "One")}
    assert len(bodies) == 3
    assert {(body["messages"][-1]["content"], body["max_tokens"], body["ignore_eos"]) for body in bodies} == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}\n\n{"text": "b"}', 'line 3: a record needs a "prompt"'),
        ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "record that begins on line 2"),
        ('[{"prompt": "a"}, "b"]', "item 2: a record must be a JSON object"),
        ('{"prompt": "a", "max_tokens": 5.5}', "line 1: max_tokens must be a positive whole number"),
        ('{"conversations": [{"from": "Bob", "value": "a"}]}', "a turn is from 'Bob'"),
        ('{"messages": "a"}', "messages must be a list"),
        ("\n", "holds no request"),
        ("[" * 10**5, "nested too deeply"),
    ],
    ids=lambda each: each[:20],
)
def test_a_bad_record_is_named_before_any_load(tmp_path, content, cause):
    (path := tmp_path / "load.jsonl").write_text(content)
    with pytest.raises(StartupError, match=re.escape(cause)):
        command.main([str(path)])


def test_a_file_is_replayed_on_a_server(server, tmp_path, capsys):
    (path := tmp_path / "load.jsonl").write_text("\n".join(LINES))
    assert command.main(["--dataset-path", str(path), "--url", server.url, "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)
    assert (result["workload"], result["succeeded"], result["load"]["requests"]) == ("load.jsonl", 5, 4)
