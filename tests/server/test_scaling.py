"""Two real servers, with a real store and the real vllm-router. tests/benchmarks/fleet.py has the long versions."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import fleet as proofs
from fleet import Fleet, come_to_rest, words
from neighbours import VALKEY, installed, valkey
from serving import wait_until

pytestmark = pytest.mark.skipif(not (VALKEY and installed("vllm-router")), reason="needs Redis and vllm-router")

ENDLESS = {"prompt": "Hello", "max_tokens": 32000, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet(model_folder):
    with ExitStack() as stack:
        url, _ = stack.enter_context(valkey())
        flags = "--dtype", "float32", "--kv-store-url", url, "--kv-offloading-size", 0.05
        yield stack.enter_context(Fleet(model_folder, *flags, second=("--idle-sleep-after", 1)))


@pytest.fixture(scope="module")
def front(fleet):
    with fleet.split() as front:
        yield front


def is_sleeping(server):
    return server.http.get("/is_sleeping").json()["is_sleeping"]


def kept(server, **fields):
    return server.ask(max_tokens=1, kv_transfer_params={"do_remote_decode": True}, **fields)["kv_transfer_params"]


def test_the_router_gives_one_servers_tokens(fleet, front):
    proofs.split(fleet, front)
    assert front.choice(prompt=words(40), max_tokens=9, guided_regex="a{3}")["text"] == "aaa"


def test_every_route_and_several_prompts_are_pulled(fleet, front):
    bodies = {
        "/v1/responses": {"input": words(60), "max_output_tokens": 2},
        "/v1/messages": {"messages": [{"role": "user", "content": words(60)}], "max_tokens": 2},
        "/v1/completions": {"prompt": [words(40), words(40)], "max_tokens": 2},
    }
    for route, body in bodies.items():
        before = proofs.tier(fleet.servers[1], "peer", "hit_tokens")
        assert front.http.post(route, json=body).status_code == 200
        come_to_rest(*fleet.servers)
        assert proofs.tier(fleet.servers[1], "peer", "hit_tokens") - before >= 64, route


def test_rejected_requests_leave_nothing(fleet, front):
    proofs.reject(fleet, front, count=30)


def test_a_client_that_leaves_releases_the_hold(fleet):
    decoder, prefiller = fleet.servers  # the roles are the other way round
    with decoder.open_stream(
        **ENDLESS | {"prompt": (prompt := words(40))}, kv_transfer_params=kept(prefiller, prompt=prompt)
    ):
        pass
    route, body = prefiller.request(ENDLESS | {"kv_transfer_params": {"do_remote_decode": True}})
    with pytest.raises(Exception, match="timed out"):
        prefiller.http.post(route, json=body, timeout=0.2)
    come_to_rest(*fleet.servers)


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_transfer_params": {"do_remote_prefill": True}},
        {"kv_transfer_params": {"do_remote_prefill": True, "remote_port": "port"}},
        {"kv_transfer_params": {"do_remote_decode": True}, "stream": True},
        {"kv_transfer_params": "yes"},
    ],
)
def test_bad_transfer_params(fleet, fields):
    reply = fleet.servers[0].post(**fields)
    assert (reply.status_code, reply.json()["error"]["param"].split(".")[0]) == (400, "kv_transfer_params")


def test_turns_hit_on_either_replica(fleet):
    with fleet.balanced() as front:
        figures = proofs.share(fleet, front, users=1, turns=6)
    assert figures["by_tier"]["store"] >= 192 and min(figures["by_replica"]) > 0


def test_sleep_waits_for_open_requests_and_the_next_one_wakes_and_hits(fleet):
    server, prompt = fleet.servers[0], words(100)
    text = server.choice(prompt=prompt)["text"]
    with ThreadPoolExecutor(1) as operator:
        with server.open_stream(**ENDLESS):
            asleep = operator.submit(server.http.post, "/sleep")
            wait_until(lambda: server.ask() and asleep.done())
            assert asleep.result().status_code == 409, "another request came meanwhile"
        with server.open_stream(**ENDLESS) as stream:
            next(events := stream.iter_text())
            assert server.http.post("/sleep?level=2&mode=abort").status_code == 200
            assert "put to sleep" in "".join(events)

    probes = "/health", "/ready", "/health_generate", "/v1/models"
    assert [server.http.get(probe).status_code for probe in probes] == [200] * 4
    assert is_sleeping(server) and not server.metric("vllm:engine_sleep_state", sleep_state="awake")
    with ThreadPoolExecutor(3) as clients:
        replies = list(clients.map(lambda _: server.ask(prompt=prompt), range(3)))
    assert {(reply["choices"][0]["text"], proofs.cached(reply)) for reply in replies} == {(text, 96)}
    for route, state in ("/sleep", True), ("/sleep", True), ("/wake_up", False), ("/wake_up", False):
        assert (server.http.post(route).status_code, is_sleeping(server)) == (200, state)


def test_an_idle_server_sleeps_however_often_it_is_probed(fleet):
    server = fleet.servers[1]
    with server.open_stream(**ENDLESS) as stream:
        assert stream.status_code == 200 and not is_sleeping(server)
    wait_until(lambda: server.http.get("/health_generate").status_code == 200 and is_sleeping(server))


def test_a_leaving_server_fails_its_probe_before_it_refuses_anything(fleet):
    server = fleet.servers[0]
    server.process.terminate()
    wait_until(lambda: server.http.get("/ready").status_code == 503)
    assert server.post().status_code == 200
    assert server.process.wait(60) == 0
