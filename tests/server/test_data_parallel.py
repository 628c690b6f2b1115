"""Several engines behind one port: the router alone, then a server."""

import json
import signal

import psutil
import pytest

from serving import has_exited, serve, wait_until
from spillgate.engine.api import Image, Request
from spillgate.server.ipc import routing

PAGE = 4


def marks(*runs, **fields):
    """Of a prompt made of runs, each a token and a length."""
    prompt = [token for token, length in runs for _ in range(length)]
    return routing.marks_of(Request(id="", prompt=prompt, **fields), PAGE)


def engines(count=2, capacity=10**6):
    return [routing.Load(routing.Prefixes(capacity), slots=8) for _ in range(count)]


def send(loads, prompt):
    """The engine that takes it, and stays busy with it."""
    load, _ = routing.choose(loads, prompt)
    load.choices += 1
    return loads.index(load)


def test_a_conversation_stays_on_a_busier_engine_until_that_is_overloaded():
    loads = engines()
    home = send(loads, marks((1, 4000)))
    turns = [send(loads, marks((1, 4000), (2, 400 * turn))) for turn in range(1, 9)]
    assert turns == [home] * 7 + [1 - home]


def test_a_system_prompt_does_not_draw_everybody_to_one_engine():
    loads = engines(4)
    homes = [send(loads, marks((1, 1000), (user, 40))) for user in range(2, 22)]
    assert [load.choices for load in loads] == pytest.approx([5] * 4, abs=1)
    for user, home in enumerate(homes, 2):
        loads[home].choices -= 1
        assert send(loads, marks((1, 1000), (user, 200))) == home


def test_prefixes_are_told_apart_as_pages_are_and_forgotten_from_their_ends():
    picture = {"images": (Image(data=b"cat", start=9, stop=12),)}
    plain, salted, pictured = marks((1, 16)), marks((1, 16), cache_salt="ours"), marks((1, 16), **picture)
    assert not set(plain) & set(salted)
    assert [ours == theirs for ours, theirs in zip(plain, pictured, strict=True)] == [True, True, False, False]
    assert len(marks((1, 10**6))) < 1000

    prefixes = routing.Prefixes(capacity=24)
    prefixes.remember(plain)
    prefixes.remember(salted)
    assert [prefixes.deepest(each)[0] for each in (plain, salted)] == [8, 16]


def test_two_engines_through_a_death_a_reset_and_a_sleep(model_folder, tmp_path):
    flags = ["-dp", 2, "--max-model-len", "8K", "--enforce-eager", "--kv-disk-dir", tmp_path, "--kv-disk-size", 0.5]
    with serve(model_folder, *flags, "--num-gpu-blocks-override", 600) as server:

        def cached(prompt):
            return server.ask(prompt=prompt)["usage"]["prompt_tokens_details"]["cached_tokens"]

        def by_engine(name, **labels):
            return [server.metric(name, engine=str(number), **labels) for number in range(2)]

        prompts = [[token] * 40 for token in (5, 6)]
        assert [cached(prompt) for prompt in prompts] == [0, 0]
        assert [cached([*prompts[1], 7]), cached([*prompts[1], 8]), cached([*prompts[0], 7])] == [32] * 3
        assert by_engine("vllm:request_success_total", finished_reason="length") == [2, 3]
        assert by_engine("vllm:prefix_cache_hits_total") == [32, 64]
        assert by_engine("spillgate:kv_tier_capacity_bytes", tier="disk") == [2**28] * 2

        first, second = sorted(psutil.Process(server.process.pid).children(), key=lambda child: child.pid)
        second.suspend()  # so that its request is still open when it dies
        with server.open_stream(prompt=[*prompts[1], 9]) as doomed:
            second.send_signal(signal.SIGKILL)
            error = json.loads(next(filter(None, doomed.iter_lines())).removeprefix("data: "))
        assert error["error"]["message"] == "Engine 1 has died."
        assert by_engine("spillgate:engine_up") == [1, 0]
        assert cached([*prompts[0], 9]) == 32
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/reset_prefix_cache").status_code == 503  # the dead one's disk is out of reach

        assert server.http.post("/sleep").status_code == 200
        wait_until(lambda: by_engine("spillgate:engine_restarts_total") == [0, 1])
        assert by_engine("vllm:engine_sleep_state", sleep_state="awake") == [0, 0]
        assert server.http.post("/reset_prefix_cache").status_code == 200
        assert [cached(prompt) for prompt in prompts] == [0, 0]
        assert by_engine("vllm:engine_sleep_state", sleep_state="awake") == [1, 1]

        children = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert server.process.wait(120) == 0
        assert first in children and all(map(has_exited, children))
        assert "Traceback" not in server.log

    loads = engines()
    routing.restore(loads, tmp_path / "spillgate-routes")
    assert [len(load.prefixes.dump()) for load in loads] == [2, 2]
