"""What an operator leans on: the queue's bound, draining, probes, tiers, CORS and the log."""

import errno
import json
import logging
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, islice

import pytest

from neighbours import HOST, SECRET, free_port
from serving import parse_events, run_spillgate, serve, wait_until
from spillgate.engine.api import DraftStats, EngineStats, TierStats
from spillgate.engine.errors import WakeError
from spillgate.server import logs
from spillgate.server.cli import serve as launch
from spillgate.server.config import ServerConfig
from spillgate.server.serving.reports import Reading, describe

ENDLESS = {"prompt": "Hello", "max_tokens": 32000, "ignore_eos": True}


def statuses(server, *paths):
    return [server.http.get(path).status_code for path in paths]


def waiting_for_a_peer_is_no_stall(server):
    def prefill():
        return server.ask(prompt=[5] * 300, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]

    first = prefill()
    with ThreadPoolExecutor(1) as client:
        second = client.submit(prefill)  # there is no room for another hold
        try:
            wait_until(lambda: server.metric("vllm:num_requests_waiting"))
            time.sleep(0.6)
            wait_until(lambda: statuses(server, "/health") == [200], 20)
        finally:
            server.ask(kv_transfer_params=first)
        server.ask(kv_transfer_params=second.result())
    wait_until(lambda: not server.metric("spillgate:kv_transfer_holds"))


def test_a_full_queue_a_stall_and_a_drain(model_folder):
    transfer = {"kv_port": (port := free_port()), "peers": [f"{HOST}:{port}"], "kv_lease_duration": 600}
    flags = ["--max-num-queued-reqs", 3, "--stall-timeout", 0.5, "--shutdown-timeout", 600]
    flags += ["--kv-offloading-size", 0.0001, "--kv-transfer-config", json.dumps(transfer)]
    with serve(model_folder, *flags, env={"SPILLGATE_KV_SECRET": SECRET}) as server:
        waiting_for_a_peer_is_no_stall(server)
        engine = server.engine_process()
        engine.suspend()  # so that no request ends before its time
        try:
            assert statuses(server, "/health", "/ready") == [200, 200], "silence without work is no stall"
            with server.open_stream(prompt="Hello", max_tokens=50, ignore_eos=True) as short:
                with server.open_stream(**ENDLESS, n=2):
                    refusal = server.post()
                    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
                    assert server.http.get("/load").json()["server_load"] == 3
                wait_until(lambda: server.http.get("/get_load").json()["load"] == 1)
                wait_until(lambda: statuses(server, "/health", "/ready") == [503, 503])

                with server.open_stream(**ENDLESS):
                    server.process.terminate()
                    wait_until(lambda: "Draining" in server.log)
                    engine.resume()
                    assert parse_events(short.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
                    wait_until(lambda: statuses(server, "/health", "/ready") == [200, 503])
                    assert server.post().status_code == 503
                    for reason in "queue_full", "draining":
                        assert server.metric("vllm:admission_rejections_total", reason=reason) == 1
        finally:
            engine.resume()
        assert server.process.wait(60) == 0


def test_tiers_as_a_client_and_an_operator_see_them(model_folder, tmp_path):
    def cached(token):
        return server.ask(prompt=[token] * 100)["usage"]["prompt_tokens_details"]

    tiers = ["--kv-offloading-size", 0.01, "--kv-disk-dir", tmp_path, "--kv-disk-size", 0.02]
    with serve(model_folder, "--num-gpu-blocks-override", 8, "--max-model-len", 128, *tiers) as server:
        assert "KV on disk" in server.log
        assert server.metric("spillgate:kv_tier_capacity_bytes", tier="host") > 0
        assert [cached(token)["cached_tokens"] for token in (5, 6, 7)] == [0, 0, 0]
        returning = map(cached, cycle([5, 6, 7]))  # the engine may judge computing again quicker, now and then
        details = next(each for each in islice(returning, 300) if each["cached_tokens_by_tier"]["host"])
        by_tier = details["cached_tokens_by_tier"]
        assert (list(by_tier), sum(by_tier.values())) == (["device", "host", "disk"], details["cached_tokens"])
        assert server.metric("spillgate:kv_tier_hit_tokens_total", tier="host") == by_tier["host"]
        assert server.http.post("/reset_prefix_cache").status_code == 200
        assert cached(5)["cached_tokens"] == cached(6)["cached_tokens"] == 0
        wait_until(lambda: "KV device 0%, host" in server.log)


def test_speculation_under_a_grammar_is_reported(model_folder, always):
    with serve(model_folder, "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}') as server:
        assert server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="2") == 0
        reply = server.ask(prompt=" cat" * 20, guided_regex="( cat){10} dog", max_tokens=40, **always(" cat"))
        assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (" cat" * 10 + " dog", "stop")
        figures = reply["metrics"]["speculative_decoding"]
        assert 0 < figures["num_accepted_draft_tokens"] == server.metric("vllm:spec_decode_num_accepted_tokens_total")


def test_a_reset_that_a_tier_did_not_finish_is_no_success(engine):
    engine.tiers_left = ["store"]
    reply = engine.call("/reset_prefix_cache", None)
    assert reply.status_code == 503 and "store" in reply.text


def test_probes_fail_from_a_failed_wake_until_the_server_has_woken_by_itself(model_folder, tmp_path):
    weights = shutil.copytree(model_folder, tmp_path / "model") / "model.safetensors"
    probes = "/health", "/ready", "/health_generate"
    with serve(weights.parent, "--max-model-len", 128) as server:
        assert server.http.post("/sleep").status_code == 200
        weights.rename(tmp_path / "aside")
        assert [server.post().status_code, *statuses(server, *probes)] == [503] * 4
        shutil.copy(tmp_path / "aside", tmp_path / "copy").rename(weights)
        wait_until(lambda: statuses(server, *probes) == [200] * 3)


def test_a_server_that_cannot_wake_says_why(engine):
    async def wake_up():
        raise WakeError("no room")

    engine.stats, engine.wake_up = EngineStats(is_sleeping=True), wake_up
    for reply in engine.post(), engine.post(stream=True), engine.call("/wake_up", None):
        assert (reply.status_code, reply.json()["error"]["message"]) == (503, "no room")
    assert not engine.requests


@pytest.mark.parametrize(("kv_ip", "named"), [("0.0.0.0", "localhost"), ("127.0.0.2", "127.0.0.2")])
def test_a_peer_is_sent_to_the_address_that_the_router_used(engine, kv_ip, named):
    engine.config = ServerConfig(model="m", host="0.0.0.0", kv_transfer_config={"kv_ip": kv_ip})
    engine.info = replace(engine.info, transfer_port=5600)
    params = engine.post(kv_transfer_params={"do_remote_decode": True}).json()["kv_transfer_params"]
    assert [params[f"remote_{name}"] for name in ("host", "port", "request_id")] == [
        named,
        5600,
        engine.requests[0].hold,
    ]


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has this")
def test_a_client_that_takes_no_bytes_is_dropped(monkeypatch):
    monkeypatch.setattr(launch, "UNREAD_SECONDS", 1)
    with launch.listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        connection.settimeout(120)
        with connection, pytest.raises(OSError, match=os.strerror(errno.ETIMEDOUT)):
            connection.sendall(bytes(2**26))


def test_cors_is_off_unless_asked_for(engine):
    def allowed(origin):
        return engine.post(headers={"Origin": origin}).headers.get("access-control-allow-origin")

    assert allowed("http://app.test") is None
    engine.config = ServerConfig(model="m", allowed_origins=("http://app.test",), api_key=("k",))
    assert (allowed("http://app.test"), allowed("http://other.test")) == ("http://app.test", None)


def test_the_small_routes(server):
    assert statuses(server, "/ready", "/health_generate", "/openapi.json") == [200] * 3
    assert server.http.get("/version").json()["version"] == run_spillgate("--version").stdout.strip()


def test_tokenize_gives_what_a_request_would_use(server):
    for fields in {"prompt": "the cat 🦊"}, {"messages": [{"role": "user", "content": "Hi"}]}:
        reply = server.http.post("/tokenize", json=fields | {"return_token_strs": True}).json()
        assert reply["count"] == len(reply["token_strs"]) == server.ask(**fields)["usage"]["prompt_tokens"]
    text = server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"]
    assert text == "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
    refusals = server.http.post("/tokenize", json={}), server.http.post("/detokenize", json={"tokens": [2**40]})
    assert [refusal.json()["error"]["param"] for refusal in refusals] == ["messages", "tokens"]


def test_the_log_line_covers_its_interval():
    before = EngineStats(step_tokens=100, prefix_query_tokens=900, speculation=DraftStats(draft_tokens=70))
    now = EngineStats(
        running=3,
        waiting=1,
        kv_usage=0.5,
        step_tokens=600,
        prefix_query_tokens=1000,
        prefix_hit_tokens=75,
        tiers={"device": TierStats(), "host": TierStats(capacity_bytes=10, used_bytes=1), "disk": TierStats()},
        speculation=DraftStats(draft_tokens=80, accepted_tokens=6),
    )
    assert describe(Reading(10, 7, before), Reading(15, 57, now)) == (
        "3 running, 1 waiting | 10.0 tokens/s out, 100.0 computed | KV device 50%, host 10%, disk off | "
        "cache hits 75% | drafts accepted 60%"
    )


def test_quoted_text_cannot_pose_as_a_log_line():
    record = logging.makeLogRecord({"msg": "a\n12:00:00 ERROR b\r\x1b[2K"})
    assert logs.Formatter("%(message)s").format(record) == "a\n  12:00:00 ERROR b\\r\\x1b[2K"


def test_the_terminal_client_keeps_its_history(server, always):
    def chat(lines):
        body = json.dumps({"max_tokens": 2, **always(" cat")})
        before = server.metric("vllm:prompt_tokens_total")
        result = run_spillgate("chat", "--url", server.url, "--extra-body", body, input=lines)
        return result.stdout, server.metric("vllm:prompt_tokens_total") - before

    (one, short), (two, long) = chat("Hi\n"), chat("Hi\n\nHi\n")
    assert (one, two) == (" cat cat\n", " cat cat\n" * 2)
    assert long > 3 * short
    refused = run_spillgate("chat", "--url", server.url, "--model", "other", "--quick", "Hi")
    assert (refused.returncode, "does not exist" in refused.stderr) == (1, True)
