import asyncio
import json
import random
import socket
import statistics
import sys
from dataclasses import replace
from itertools import pairwise

import httpx
import pytest

from serving import run_spillgate
from spillgate.engine.errors import StartupError
from spillgate.server.cli.bench import command
from spillgate.server.cli.bench.client import LoadClient, Trace
from spillgate.server.cli.bench.report import Objective, summarize
from spillgate.server.cli.bench.runs import Run
from spillgate.server.cli.bench.workloads import WORKLOADS, Conversation

TOKEN = {"choices": [{"delta": {"content": "a"}}]}
FINISH = {"choices": [{"delta": {}, "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}


def trace_of(*events, status=200):
    async def answer(request):
        if not events:
            await asyncio.Event().wait()
        return httpx.Response(status, text="".join(f"data: {json.dumps(event)}\n\n" for event in events))

    http = httpx.AsyncClient(base_url="http://localhost/v1", transport=httpx.MockTransport(answer))
    return asyncio.run(LoadClient(http=http, chat=True, fields={}, timeout=60 if events else 0.01).send(["a"], 2))


def test_opening_and_closing_chunks_are_not_tokens():
    trace = trace_of({"choices": [{"delta": {"role": "assistant", "content": ""}}]}, TOKEN, TOKEN, FINISH, USAGE)
    assert (len(trace.token_times), trace.prompt_tokens, trace.output_tokens, trace.error) == (2, 3, 2, None)


@pytest.mark.parametrize(
    ("events", "status", "cause"),
    [
        ([TOKEN, {"error": {"message": "died"}}], 200, "error in the stream: died"),
        ([TOKEN], 200, "without a finish_reason"),
        ([TOKEN, FINISH], 200, "no usage"),
        ([[1]], 200, "not in OpenAI's format"),
        ([TOKEN], 503, "HTTP 503"),
        ([], 200, "not finished after"),
    ],
)
def test_what_counts_as_a_failure(events, status, cause):
    assert cause in trace_of(*events, status=status).error


def test_figures_leave_failures_out():
    traces = [Trace([0.1, 0.2, 0.5], 10, 3), Trace([0.3, 0.4], 10, 2), Trace([9, 19], 10, 2, "broken")]
    result = summarize(Run("single", WORKLOADS["single"], traces, seconds=2), Objective())
    assert (result.output_tokens_per_second, result.prompt_tokens_per_second) == (2.5, 10)
    assert (result.first_token_ms["p50"], result.first_token_ms["p99"]) == (100, 300)
    assert (result.inter_token_ms["p50"], result.inter_token_ms["p99"]) == (100, 300)
    assert (result.succeeded, result.failures) == (2, {"broken": 1})


def test_goodput_counts_requests_within_both_limits():
    in_time, in_bursts = Trace([0.1, 0.2, 0.3], 9, 3), Trace([0.1, 0.5], 9, 5)
    late, slow, failed = Trace([0.3, 0.31], 9, 2), Trace([0.1, 0.4], 9, 2), Trace([0.1], 9, 1, "broken")
    run = Run("single", WORKLOADS["single"], [in_time, in_bursts, late, slow, failed], seconds=2)
    result = summarize(run, Objective(first_token_ms=200, token_ms=150))
    assert (result.requests_per_second, result.goodput) == (2, 1)


def test_poisson_arrivals_wait_for_no_reply(monkeypatch):
    count, delays, arrived, all_here, sleep = 400, [], [], asyncio.Event(), asyncio.sleep

    async def answer(request):
        arrived.append(request)
        if len(arrived) == count:
            all_here.set()
        await all_here.wait()
        return httpx.Response(200, text="".join(f"data: {json.dumps(e)}\n\n" for e in (TOKEN, FINISH, USAGE)))

    monkeypatch.setattr(asyncio, "sleep", lambda seconds: delays.append(seconds) or sleep(0))
    http = httpx.AsyncClient(base_url="http://localhost/v1", transport=httpx.MockTransport(answer))
    conversations = [Conversation(random.Random(seed)) for seed in range(count)]
    load = replace(WORKLOADS["single"], request_rate=10)
    traces = asyncio.run(LoadClient(http=http, chat=True, fields={}, timeout=20).run(conversations, load, 1, 1))
    assert [trace.error for trace in traces] == [None] * count
    gaps = [later - earlier for earlier, later in pairwise(delays)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.1, 0.1), rel=0.15)  # as if exponential


def test_a_poisson_load_of_conversations_is_plotted(server, tmp_path, capsys):
    flags = f"--request-rate 200 --requests 4 --turns 3 --prompt-tokens 8 --output-tokens 3 --url {server.url}"
    assert command.main(["multi-turn", *flags.split(), "--plot", str(tmp_path / "load.svg")]) == 0
    assert {"arrivals/s", "4/4", "8/8", "goodput,"} <= set(capsys.readouterr().out.split())
    assert "multi-turn returning" in (tmp_path / "load.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--plot load.png", "needs matplotlib"),
        ("--plot load.txt", "must end in one of .png"),
        ("--plot missing/load.png", "no folder missing"),
        ("--request-rate 2 --concurrency 2", "exclude each other"),
        ("--request-rate nan", "must be positive"),
        ("sweep", "name a comparison"),
        ("sweep spil", "one of chunking, spill"),
        ("sweep spill --contexts 1K long", "a number of tokens"),
        ("sweep spill --concurrency 1 0", "must be positive, not 0"),
        ("sweep spill --urls localhost", "two servers"),
        ("sweep spill --serve-args '", "cannot be split"),
        ("sweep spill --serve-args=--dtpye", "the server for spill did not start: unknown argument --dtpye"),
    ],
)
def test_mistakes_are_named_before_any_load(arguments, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(StartupError, match=cause):
        command.main(arguments.split())


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_against_a_server(server, endpoint):
    before = server.metric("vllm:generation_tokens_total")
    flags = ["--endpoint", endpoint, "--requests", 5, "--prompt-tokens", 8, "--output-tokens", 6]
    result = run_spillgate("bench", "single", "batch", "--url", f"{server.url}/v1", "--json", *flags)
    assert result.returncode == 0, result.stderr
    assert [(row["workload"], row["succeeded"]) for row in json.loads(result.stdout)] == [("single", 5), ("batch", 5)]
    assert server.metric("vllm:generation_tokens_total") - before == 4 + 2 * 5 * 6  # with the warm-up


def test_conversations_keep_their_history_and_return_in_turn():
    sent = []

    def answer(request):
        sent.append([message["content"] for message in json.loads(request.content)["messages"]])
        return httpx.Response(200, text="".join(f"data: {json.dumps(e)}\n\n" for e in (TOKEN, TOKEN, FINISH, USAGE)))

    http = httpx.AsyncClient(base_url="http://localhost/v1", transport=httpx.MockTransport(answer))
    one, other = (Conversation(random.Random(seed)) for seed in (1, 2))
    asyncio.run(LoadClient(http=http, chat=True, fields={}, timeout=60).run([one, other], WORKLOADS["single"], 5, 2))
    assert sent == [one.texts[:1], other.texts[:1], one.texts[:3], other.texts[:3]]
    assert (one.texts[1], len(one.texts[2].split())) == ("aa", 5)


def test_first_and_returning_turns_are_reported_apart(server):
    flags = ["--conversations", 5, "--turns", 3, "--prompt-tokens", 64, "--follow-up-tokens", 2, "--output-tokens", 2]
    first, returning = json.loads(run_spillgate("bench", "multi-turn", "--url", server.url, "--json", *flags).stdout)
    assert (first["succeeded"], first["cached_share"], returning["succeeded"]) == (5, 0, 10)
    assert returning["cached_share"] > 0.8


def test_failures_are_shown_and_fail_the_command(server):
    result = run_spillgate("bench", "single", "--url", server.url, "--output-tokens", "40k")
    assert result.returncode == 1
    assert "0/3" in result.stdout
    assert "maximum context length" in result.stdout


def test_no_server():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        result = run_spillgate("bench", "--url", f"127.0.0.1:{silent.getsockname()[1]}")
    assert result.returncode == 1
    assert result.stderr.startswith("spillgate: error: cannot reach http://127.0.0.1")
