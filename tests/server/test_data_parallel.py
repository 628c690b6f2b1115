"""Several engines behind one port: the router alone, then servers."""

import json
import socket
from contextlib import contextmanager

import psutil
import pytest

from serving import has_exited, launch, parse_events, save_byte_level_tokenizer, serve, wait_until
from spillgate.engine.api import Adapter, Image, Request
from spillgate.server.ipc import routing
from tiny import greedy_tokens, save_tiny_model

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


def test_a_short_prefix_is_left_behind_only_for_a_long_reply():
    for max_tokens, expected in (8, 0), (1000, 1):
        loads = engines()
        send(loads, marks((1, 40)))
        loads[0].choices = 4
        assert routing.choose(loads, marks((1, 48)), max_tokens)[0] is loads[expected]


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
    assert not set(plain) & {*salted, *marks((1, 16), adapter=Adapter("ours", "folder"))}
    assert [ours == theirs for ours, theirs in zip(plain, pictured, strict=True)] == [True, True, False, False]
    assert len(marks((1, 10**6))) < 1000

    prefixes = routing.Prefixes(capacity=24)
    prefixes.remember(plain)
    prefixes.remember(salted)
    assert [prefixes.deepest(each)[0] for each in (plain, salted)] == [8, 16]


@contextmanager
def on_two_machines(model, *flags):
    """The server and the headless one, as torchrun would start them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = model, "-dp", 2, "--data-parallel-rpc-port", probe.getsockname()[1] - 1, *flags
    env = {"TORCHELASTIC_RUN_ID": "", "MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2"}
    env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    with launch(*flags, env=env | {"RANK": "1"}) as headless, serve(*flags, env=env | {"RANK": "0"}) as server:
        yield server, headless


def test_two_engines_through_deaths_a_reset_and_a_sleep(model_folder, tmp_path):
    flags = ["--max-model-len", "8K", "--enforce-eager", "--kv-disk-dir", tmp_path, "--kv-disk-size", 0.25]
    with on_two_machines(model_folder, *flags, "--num-gpu-blocks-override", 600) as (server, headless):

        def cached(prompt):
            return server.ask(prompt=prompt)["usage"]["prompt_tokens_details"]["cached_tokens"]

        def by_engine(name, **labels):
            return [server.metric(name, engine=str(number), **labels) for number in range(2)]

        prompts = [[token] * 40 for token in (5, 6)]
        assert [cached(prompt) for prompt in prompts] == [0, 0]
        assert [cached([*prompts[1], 7]), cached([*prompts[1], 8]), cached([*prompts[0], 7])] == [32] * 3
        assert by_engine("vllm:request_success_total", finished_reason="length") == [2, 3]
        assert by_engine("vllm:prefix_cache_hits_total") == [32, 64]

        first, second = server.engine_process(), headless.engine_process()
        second.suspend()  # so that its request is still open when it dies
        with server.open_stream(prompt=[*prompts[1], 9]) as doomed:
            second.kill()
            error = json.loads(next(filter(None, doomed.iter_lines())).removeprefix("data: "))
        assert error["error"]["message"] == "Engine 1 has died."
        assert by_engine("spillgate:engine_up") == [1, 0]
        assert cached([*prompts[0], 9]) == 32
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/reset_prefix_cache").status_code == 503  # the dead one's disk is out of reach

        assert server.http.post("/sleep").status_code == 200
        first.kill()
        wait_until(lambda: by_engine("spillgate:engine_restarts_total") == [1, 1])
        assert by_engine("vllm:engine_sleep_state", sleep_state="awake") == [0, 0]
        assert server.http.post("/reset_prefix_cache").status_code == 200
        assert [cached(prompt) for prompt in prompts] == [0, 0]
        assert by_engine("vllm:engine_sleep_state", sleep_state="awake") == [1, 1]

        children = server.engine_process(), headless.engine_process()
        server.process.terminate()
        assert [each.process.wait(120) for each in (server, headless)] == [0, 0]
        assert all(map(has_exited, children)) and "Traceback" not in server.log + headless.log

    loads = engines()
    routing.restore(loads, tmp_path / "spillgate-routes")
    assert [len(load.prefixes.dump()) for load in loads] == [2, 2]


def test_engines_that_share_experts_wake_each_other_and_end_together(tmp_path):
    model = save_tiny_model(tmp_path, "mixtral", vocab_size=384)
    save_byte_level_tokenizer(tmp_path)
    flags = "-dp", 2, "-ep", "--dtype", "float32", "--enforce-eager", "--kv-offloading-size", 0.5
    with serve(tmp_path, *flags, "--num-gpu-blocks-override", 64) as server:
        replies = [server.choice(prompt=[5], ignore_eos=True, return_token_ids=True)["token_ids"] for _ in range(2)]
        assert replies == [greedy_tokens(model, [5], 4)] * 2
        assert [server.metric("vllm:generation_tokens_total", engine=engine) for engine in "01"] == [4, 4]
        assert server.metric("spillgate:kv_tier_capacity_bytes", engine="1", tier="host") == 2**28

        processes = psutil.Process(server.process.pid).children(recursive=True)
        idle = max(psutil.Process(server.process.pid).children(), key=lambda child: child.pid)
        idle.suspend()
        with server.open_stream(prompt=[5]) as doomed:
            idle.kill()
            assert "error" in parse_events(doomed.read().decode())[-1]
        assert server.process.wait(120) == 1
        wait_until(lambda: all(map(has_exited, processes)))
