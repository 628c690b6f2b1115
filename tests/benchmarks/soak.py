"""A mixed load on a server whose pool is too small for it: `make bench NAME=soak`, with --seconds and --clients."""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import psutil

from serving import parse_events, save_byte_level_tokenizer, serve, wait_until

GAUGES = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
TOOLS = [{"function": {"name": "f"}}]
BAD = [{"temperature": -1}, {"prompt": [5] * 600}, {"guided_regex": "("}, {"n": 0}, {"guided_json": {"type": "x"}}]


class Refused(Exception):
    pass


class Client:
    """Each action raises unless its reply is right."""

    def __init__(self, url, seed):
        self.http = httpx.AsyncClient(base_url=url, timeout=300, trust_env=False, verify=False)
        self.rng = random.Random(seed)

    def body(self, **fields):
        shared = [self.rng.randrange(5, 25)] * self.rng.randrange(1, 100)
        prompt = shared + self.rng.choices(range(5, 300), k=self.rng.randrange(40))
        return {"prompt": prompt, "max_tokens": self.rng.randint(1, 100), "ignore_eos": True} | fields

    async def send(self, body, route="/v1/completions", pause=0):
        async with self.http.stream("POST", route, json=body) as reply:
            text, slow_until = "", time.monotonic() + 10 * pause
            async for piece in reply.aiter_text():
                text += piece
                await asyncio.sleep(pause if time.monotonic() < slow_until else 0)
        if reply.status_code == 503 and "queue is full" in text:
            raise Refused(float(reply.headers["retry-after"]))
        return reply.status_code, text

    async def whole(self):
        _, text = await self.send(body := self.body(n=self.rng.randint(1, 3)))
        assert json.loads(text)["usage"]["completion_tokens"] == body["n"] * body["max_tokens"]

    async def stream(self, pause=0):
        _, text = await self.send(body := self.body(stream=True, return_token_ids=True), pause=pause)
        choices = [event["choices"][0] for event in parse_events(text)]
        assert sum(len(choice["token_ids"]) for choice in choices) == body["max_tokens"]
        assert choices[-1]["finish_reason"] == "length"

    async def slow_reader(self):
        await self.stream(pause=0.3)

    async def hang_up(self):
        grammar = self.rng.choice([None, f"a{{{self.rng.randrange(100, 9999)}}}"])
        body = self.body(stream=self.rng.random() < 0.5, guided_regex=grammar)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.send(body), 10 ** self.rng.uniform(-3, 0.5))

    async def bad_request(self):
        status, text = await self.send(self.body(stream=True, **self.rng.choice(BAD)))
        assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")

    async def grammar(self):
        answers = [{"a": self.rng.randrange(10**6)} for _ in range(2)]  # never seen before, so it must be compiled
        _, text = await self.send(self.body(guided_json={"enum": answers}, max_tokens=116))
        choice = json.loads(text)["choices"][0]
        assert choice["finish_reason"] == "length" or json.loads(choice["text"]) in answers

    async def forced_call(self):
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "tool_choice": TOOLS[0]}
        _, text = await self.send(body, "/v1/chat/completions")
        assert json.loads(text)["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"

    async def run(self, deadline, outcomes):
        actions = [self.whole, self.stream, self.slow_reader, self.hang_up, self.bad_request, self.grammar]
        async with self.http:
            while time.monotonic() < deadline:
                action = self.rng.choice([*actions, self.forced_call])
                try:
                    await action()
                    outcomes[action.__name__] += 1
                except Refused as refusal:
                    outcomes["refused"] += 1
                    await asyncio.sleep(refusal.args[0])
                except Exception as error:
                    outcomes[f"FAILED {action.__name__}: {error!r}"] += 1


def put_load(url, seconds, clients, seed):
    async def run():
        everyone = [Client(url, f"{seed}:{number}") for number in range(clients)]
        deadline = time.monotonic() + seconds
        await asyncio.gather(*(client.run(deadline, outcomes) for client in everyone))

    outcomes = Counter()
    asyncio.run(run())
    return dict(sorted(outcomes.items()))


def soak(model, *, seconds, clients, seed):
    """The figures. It fails only if the server does not come back to rest."""
    pool = ["--max-model-len", 512, "--num-gpu-blocks-override", 40, "--kv-offloading-size", 0.002]
    spawn = multiprocessing.get_context("spawn")  # the load has a process of its own, so that it cannot delay the probe
    with (
        serve(model, *pool, "--max-num-queued-reqs", clients * 9 // 10, env={"OMP_NUM_THREADS": "1"}) as server,
        ProcessPoolExecutor(1, spawn) as loader,
    ):
        load, waits, sizes = loader.submit(put_load, server.url, seconds, clients, seed), [], []
        frontend = psutil.Process(server.process.pid)
        while not load.done():
            started = time.perf_counter()
            assert server.http.get("/health").status_code == 200
            waits.append(time.perf_counter() - started)
            if len(waits) % 10 == 1:
                sizes.append([each.memory_info().rss for each in (frontend, server.engine_process())])
            time.sleep(0.05)
        wait_until(lambda: not any(map(server.metric, GAUGES)) and not server.http.get("/load").json()["server_load"])
        fifths = [sizes[(len(sizes) - 1) * fifth // 5] for fifth in range(1, 6)]
        return {
            "outcomes": load.result(),
            "tokens": server.metric("vllm:generation_tokens_total"),
            "preemptions": server.metric("vllm:num_preemptions_total"),
            "tracebacks": server.log.count("Traceback"),
            "health_p99_ms": round(1000 * statistics.quantiles(waits, n=100)[-1], 1),
            "frontend_mib_by_fifth": [round(size[0] / 2**20, 1) for size in fifths],
            "engine_mib_by_fifth": [round(size[1] / 2**20, 1) for size in fifths],
        }


def failures(figures):
    return [outcome for outcome in figures["outcomes"] if "FAILED" in outcome] + ["traceback"] * figures["tracebacks"]


def main():
    from tiny import save_tiny_model

    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("seconds", 600), ("clients", 200), ("seed", 0):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, vocab_size=384)
        save_byte_level_tokenizer(Path(folder))
        figures = soak(folder, **vars(parser.parse_args()))
    print(json.dumps(figures, indent=2))
    return bool(failures(figures))


if __name__ == "__main__":
    sys.exit(main())
