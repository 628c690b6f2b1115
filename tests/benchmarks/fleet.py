"""Servers behind vllm-router, put through what docs/scaling.md promises: make bench NAME=fleet ARGS='PROOF [MODEL]'

Each proof raises if a promise is broken, and else gives its figures. Flags after the model go to every server.
"""

import argparse
import json
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

import neighbours
from neighbours import HOST, SECRET, free_port
from serving import Server, launch, save_byte_level_tokenizer, serve, wait_until

GAUGES = [f"vllm:{name}" for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")]
GAUGES += ["spillgate:kv_transfer_holds", "spillgate:kv_transfer_pulls"]
PAGE = 16
WORDS = ["the", "cat", "and", "dog", "sat", "on", "a", "mat", "one", "world"]
# The router must notice within --shutdown-delay that a replica is leaving. No retry may hide a dropped request.
WATCHFUL = ["--health-check-endpoint", "/ready", "--health-check-interval-secs", 1, "--health-failure-threshold", 1]
WATCHFUL += ["--disable-retries"]


class Fleet(ExitStack):
    """Two servers that are each other's peers. They take one thread each."""

    def __init__(self, model, *flags, second=(), lease=600):
        """`second` has flags for that server alone."""
        super().__init__()
        self._model, self._flags, self._lease = model, [flags, (*flags, *second)], lease
        self._ports = [(free_port(), free_port()) for _ in range(2)]

    def __enter__(self):
        self.servers = [self._launch(place) for place in range(2)]
        try:
            for server in self.servers:
                server.wait_until_ready()
        except BaseException:
            self.close()
            raise
        return self

    def replace(self, place):
        self.servers[place] = self._launch(place)
        self.servers[place].wait_until_ready()

    def split(self):
        first, second = (server.url for server in self.servers)
        return _front("--vllm-pd-disaggregation", "--prefill", first, "--decode", second, *WATCHFUL)

    def balanced(self):
        return _front("--worker-urls", *(server.url for server in self.servers), "--policy", "round_robin", *WATCHFUL)

    def _launch(self, place):
        (port, kv_port), (_, theirs) = self._ports[place], self._ports[1 - place]
        transfer = {"kv_port": kv_port, "peers": [f"{HOST}:{theirs}"], "kv_lease_duration": self._lease}
        flags = "--port", port, "--kv-transfer-config", json.dumps(transfer), "--shutdown-delay", 4, *self._flags[place]
        environment = {"SPILLGATE_KV_SECRET": SECRET, "OMP_NUM_THREADS": "1"}
        return self.enter_context(launch(self._model, *flags, env=environment))


@contextmanager
def _front(*options):
    """The router, to be asked like a server."""
    with neighbours.router(*options) as url:
        front = Server(None, None)
        with front.http:
            front.http.base_url = url
            yield front


def words(count, seed=None):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def come_to_rest(*servers):
    """Every table with an entry for a request is empty, and no page is held."""
    for server in servers:
        wait_until(lambda at=server: not (any(map(at.metric, GAUGES)) or at.http.get("/load").json()["server_load"]))
        assert "Traceback" not in server.log, server.log


def tier(server, name, figure):
    return server.metric(f"spillgate:kv_tier_{figure}_total", tier=name)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def split(fleet, front, length=300):
    """The router's replies are one server's, and the decode side computes at most a page of each prompt."""
    (prefiller, decoder), computed = fleet.servers, []
    sampled = {"temperature": 1, "seed": 7, "min_tokens": 4}
    chat = {"messages": [{"role": "user", "content": words(length)}]}
    for fields in {"prompt": words(length)}, {"prompt": words(length), "n": 2} | sampled, chat, chat | {"stream": True}:
        fields |= {"max_tokens": 12, "ignore_eos": True, "return_token_ids": True, "cache_salt": words(20)}
        looked_up, hit = (decoder.metric(f"vllm:prefix_cache_{name}_total") for name in ("queries", "hits"))
        ours = _tokens(front, fields)
        come_to_rest(*fleet.servers)
        looked_up = decoder.metric("vllm:prefix_cache_queries_total") - looked_up
        computed.append((looked_up - decoder.metric("vllm:prefix_cache_hits_total") + hit) / fields.get("n", 1))
        assert ours == _tokens(prefiller, fields | {"cache_salt": "alone"}) and len(ours) == 12 * fields.get("n", 1)
        assert looked_up >= length and computed[-1] <= PAGE

    first = front.ask(prompt=(prompt := words(length)))
    assert (cached(first), cached(front.ask(prompt=prompt))) == (
        0,
        (first["usage"]["prompt_tokens"] - 1) // PAGE * PAGE,
    )
    return {"prompt_tokens": first["usage"]["prompt_tokens"], "computed_by_the_decode_side": computed}


def _tokens(server, fields):
    plain = {name: value for name, value in fields.items() if name != "stream"}
    replies = server.chunks(**plain) if "stream" in fields else [server.ask(**fields)]
    return [token for reply in replies for choice in reply["choices"] for token in choice.get("token_ids") or []]


def reject(fleet, front, count=10_000):
    """The prefill side takes each request, and the decode side refuses it, at one of three depths."""
    prefiller, decoder = fleet.servers
    faults = [{"max_tokens": 2**30}, {"prompt_logprobs": 0, "stream": True}, {"min_tokens": 2, "guided_regex": "a"}]

    def attempt(number):
        return front.post(prompt=words(20, number % 50), **faults[number % len(faults)]).status_code

    def sizes():
        processes = (each for server in fleet.servers for each in _processes(server))
        return [round(process.memory_info().rss / 2**20, 1) for process in processes]

    prefilled = prefiller.metric("vllm:request_generation_tokens_count")
    with ThreadPoolExecutor(8) as clients:
        statuses = Counter(clients.map(attempt, range(count // 5)))
        early = sizes()
        statuses.update(clients.map(attempt, range(count // 5, count)))
    come_to_rest(*fleet.servers)
    assert statuses == {400: count}, statuses
    assert prefiller.metric("vllm:request_generation_tokens_count") - prefilled == count
    assert not prefiller.metric("vllm:nixl_num_kv_expired_reqs_total"), "the holds were released, and did not expire"
    assert not decoder.metric("vllm:nixl_num_failed_notifications_total")
    return {"rejected": count, "mib_after_a_fifth": early, "mib_at_the_end": sizes()}


def _processes(server):
    return psutil.Process(server.process.pid), server.engine_process()


def kill(fleet, front, victim, length):
    """Ends a server while the decode side has some of a prompt's pages, and lacks others."""
    decoder, survivor = fleet.servers[1], fleet.servers[1 - victim]
    fields = {"prompt": words(length), "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    before, doomed = tier(decoder, "peer", "read_bytes"), fleet.servers[victim].process.pid
    (puller := decoder.engine_process()).suspend()
    with ThreadPoolExecutor(1) as client:
        asked = client.submit(front.post, **fields)
        try:
            wait_until(lambda: asked.done() or decoder.http.get("/load").json()["server_load"])
            while not (asked.done() or (arrived := tier(decoder, "peer", "read_bytes") - before)):
                puller.resume()  # in short bursts, or the transfer would be over before it was seen
                time.sleep(0.002)
                puller.suspend()
            os.killpg(doomed, signal.SIGKILL)
        finally:
            with suppress(psutil.NoSuchProcess):
                puller.resume()
        reply = asked.result()
    come_to_rest(survivor)
    alone = survivor.ask(**fields, cache_salt="alone")
    figures = {"status": reply.status_code, "prompt_tokens": alone["usage"]["prompt_tokens"]}
    if survivor is decoder:
        assert reply.json()["choices"][0]["token_ids"] == alone["choices"][0]["token_ids"]
        assert decoder.metric("vllm:nixl_num_failed_transfers_total") == 1
        figures["tokens_that_arrived"] = tier(decoder, "peer", "hit_tokens")
        assert 0 < figures["tokens_that_arrived"] < figures["prompt_tokens"] - PAGE
    else:
        figures["expired_holds"] = survivor.metric("vllm:nixl_num_kv_expired_reqs_total")
        assert figures["expired_holds"], "the decode side had not finished, or it would have released the hold"
    return figures | {"mib_seen_to_arrive": arrived / 2**20}


def converse(front, name, turns, system, length, reply_tokens):
    """Each turn's reply, to a history that grows by `length` words and the last reply."""
    messages = [{"role": "system", "content": words(system, name)}]
    for turn in range(turns):
        messages.append({"role": "user", "content": words(length, f"{name} {turn}")})
        yield (reply := front.ask(messages=messages, max_tokens=reply_tokens, ignore_eos=True))
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""})


def share(fleet, front, users=3, turns=24, system=200, length=24, reply_tokens=16):
    """Conversations that have nothing in common, whose turns go to either replica. Cold first turns count."""
    names = "vllm:prompt_tokens_total", "vllm:prefix_cache_hits_total"
    before = [[server.metric(name) for name in names] for server in fleet.servers]
    seed, by_tier = words(20), Counter()
    with ThreadPoolExecutor(users) as clients:
        talks = (converse(front, f"{seed} {user}", turns, system, length, reply_tokens) for user in range(users))
        usages = [reply["usage"] for replies in clients.map(list, talks) for reply in replies]
    for usage in usages:
        by_tier.update(usage["prompt_tokens_details"]["cached_tokens_by_tier"])
    total, rates = sum(usage["prompt_tokens"] for usage in usages), []
    for server, (asked, hit) in zip(fleet.servers, before, strict=True):
        rates.append(round((server.metric(names[1]) - hit) / (server.metric(names[0]) - asked), 3))
    return {"prompt_tokens": total, "hit": round(by_tier.total() / total, 3), "by_replica": rates, "by_tier": +by_tier}


def roll(fleet, front, users=4, places=(0, 1)):
    """Restarts each replica in turn, under streams and whole replies. Any that fails raises."""
    done, stem = threading.Event(), words(200)

    def keep_asking(user):
        count, fields = 0, {"max_tokens": 16, "ignore_eos": True, "return_token_ids": True}
        while not done.is_set():
            prompt = {"prompt": f"{stem} {words(20)}"} | ({"stream": True} if user % 2 else {})
            assert len(_tokens(front, fields | prompt)) == 16
            count += 1
        return count

    def wait_for_traffic(server):
        served = server.metric("vllm:request_generation_tokens_count") + 2
        wait_until(
            lambda: any(it.done() for it in loads) or server.metric("vllm:request_generation_tokens_count") > served
        )

    with ThreadPoolExecutor(users) as clients:
        loads = [clients.submit(keep_asking, user) for user in range(users)]
        try:
            for place in places:
                wait_for_traffic(old := fleet.servers[place])
                old.process.terminate()
                assert old.process.wait(120) == 0 and "Traceback" not in old.log
                fleet.replace(place)
                wait_for_traffic(fleet.servers[place])
        finally:
            done.set()
    from_store = [tier(fleet.servers[place], "store", "hit_tokens") for place in places]
    return {"requests": sum(load.result() for load in loads), "dropped": 0, "tokens_from_the_store": from_store}


def move(fleet, length=2000, repeats=4):
    """The time to a first token, when the prompt's KV is computed, read from the store, or pulled from a peer."""
    (first, second), figures = fleet.servers, defaultdict(list)

    def timed(server, way, **fields):
        time.sleep(1)  # for the last pages to reach the tiers below
        began = time.perf_counter()
        reply = server.ask(max_tokens=1, **fields)
        figures[f"seconds_{way}"].append(time.perf_counter() - began)
        return reply

    def moved(way, **fields):
        before = [tier(second, way, figure) for figure in ("read_bytes", "read_seconds")]
        tokens = timed(second, way, **fields)["usage"]["prompt_tokens"]
        size = tier(second, way, "read_bytes") - before[0]
        figures[f"gb_a_second_{way}"].append(size / (tier(second, way, "read_seconds") - before[1]) / 1e9)
        figures[f"bytes_a_token_{way}"].append(size / ((tokens - 1) // PAGE * PAGE))

    for _ in range(repeats):
        prompt = words(length)
        hold = timed(first, "computed", prompt=prompt, kv_transfer_params={"do_remote_decode": True})
        moved("store", prompt=prompt)
        assert second.http.post("/reset_prefix_cache").status_code == 200
        moved("peer", prompt=prompt, kv_transfer_params=hold["kv_transfer_params"])
        assert second.http.post("/reset_prefix_cache").status_code == 200
    # The first round touches the pools' memory for the first time, and the resets make the others use it again.
    return {
        name: {"first": round(each[0], 3), "later": round(statistics.median(each[1:]), 3)}
        for name, each in figures.items()
    }


def sleep(model, *flags, length=1500):
    """Resident memory, awake and asleep, and what the request that wakes the server finds."""
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(model, "--kv-disk-dir", folder, "--kv-disk-size", 4, "--kv-offloading-size", 0.06, *flags) as server,
    ):
        pool, engine = server.metric("spillgate:memory_bytes", part="kv_cache"), server.engine_process()
        while server.metric("spillgate:kv_tier_used_bytes", tier="device") < 0.95 * pool:
            first = server.ask(prompt=(prompt := words(length)))
        awake, began = engine.memory_info().rss, time.perf_counter()
        assert server.http.post("/sleep").status_code == 200
        falling, asleep, waking, waiting = time.perf_counter() - began, engine.memory_info().rss, [], []
        for seconds in [waking, waiting] * 3:
            began = time.perf_counter()
            if seconds is waking:
                assert server.http.post("/wake_up").status_code == 200
            else:
                again = server.ask(prompt=prompt, max_tokens=1)
                assert first["choices"][0]["text"].startswith(again["choices"][0]["text"]) and cached(again)
            seconds.append(round(time.perf_counter() - began, 2))
            assert server.http.post("/sleep").status_code == 200
        sizes = {"weights": server.metric("spillgate:memory_bytes", part="weights"), "pool": pool}
        sizes |= {"awake": awake, "asleep": asleep, "asleep_again": engine.memory_info().rss}
        return {f"{name}_mib": round(size / 2**20) for name, size in sizes.items()} | {
            "seconds_to_sleep": round(falling, 2),
            "seconds_to_wake": waking,
            "seconds_to_a_first_token": waiting,
            "usage": again["usage"],
        }


def prove(proof, model, *flags):
    if proof == "sleep":
        return sleep(model, *flags)
    with ExitStack() as stack:
        if proof in ("share", "roll", "move"):
            store = neighbours.mooncake("1GB") if "--mooncake" in flags else neighbours.valkey()
            flags = *(flag for flag in flags if flag != "--mooncake"), "--kv-store-url", stack.enter_context(store)[0]
        # A small host pool cuts a transfer into many reads, and the metrics show each.
        settings = {"second": ("--kv-offloading-size", 0.005), "lease": 5} if proof == "kill" else {}
        fleet = stack.enter_context(Fleet(model, *flags, **settings))
        if proof == "move":
            return move(fleet)
        if proof == "kill":
            figures = {}
            for victim, role in enumerate(["prefill", "decode"]):
                with fleet.split() as front:
                    figures[f"{role} side killed"] = kill(fleet, front, victim, 2000)
                fleet.replace(victim)
            return figures
        front = stack.enter_context(fleet.split() if proof in ("split", "reject") else fleet.balanced())
        return {"split": split, "reject": reject, "share": share, "roll": roll}[proof](fleet, front)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("proof", choices=["sleep", "split", "kill", "reject", "share", "roll", "move"])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or tiny")
    arguments, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model == "tiny":
            from tiny import save_tiny_model

            save_tiny_model(folder, vocab_size=384, max_position_embeddings=8192)
            save_byte_level_tokenizer(Path(folder))
            arguments.model = folder
        print(json.dumps(prove(arguments.proof, arguments.model, *rest), indent=2))
