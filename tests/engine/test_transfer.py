"""Split prefill and decode, between engines that talk over real sockets."""

import hmac
import json
import socket
import struct
import threading
import time
import zlib
from contextlib import closing
from dataclasses import replace
from hashlib import sha256
from types import SimpleNamespace
from unittest.mock import ANY

import pytest

from neighbours import HOST, SECRET, VALKEY, Relay, valkey
from spillgate.engine import Request, RequestError, StartupError
from spillgate.engine.api import RemoteHold, TransferStats
from spillgate.engine.offload import store
from spillgate.engine.offload.peer import wire
from spillgate.engine.offload.peer.config import SECRET_VARIABLE, parse_transfer_config
from spillgate.engine.parallel import group
from tiny import FAMILIES, GREEDY, ask, greedy_tokens, random_prompt, run, save_tiny_model, tokens_in

pytestmark = pytest.mark.usefixtures("always_load", "unchecked")

PAGE_BYTES = 8192
PROMPT = random_prompt(0, 133)  # 8 pages and a bit


@pytest.fixture(scope="module")
def right(llama):
    return greedy_tokens(llama[1], PROMPT, GREEDY.max_tokens)


class Pair:
    """Two engines. Each reaches the other through a relay."""

    def __init__(self, sides):
        self.prefiller, self.decoder = self.engines = [side.engine for side in sides]
        self.relay, self._relays = sides[0].relay, {side.engine: side.relay for side in sides}
        self.outputs = {}

    def run(self, until):
        deadline = time.monotonic() + 120
        while not until():
            assert time.monotonic() < deadline
            for engine in self.engines:
                for output in engine.step():
                    self.outputs.setdefault((output.request_id, output.index), []).append(output)

    def finish(self, engine, request):
        engine.add(request)
        self.run(lambda: not engine.stats().running + engine.stats().waiting)
        return [self.outputs.pop((request.id, index)) for index in range(request.n)][-1]

    def prefill(self, prompt=PROMPT, name="hold", on=None, **fields):
        engine, sampling = on or self.prefiller, replace(GREEDY, max_tokens=1)
        self.finish(engine, Request(id="p", prompt=prompt, sampling=sampling, hold=name, **fields))
        return RemoteHold(host=HOST, port=self._relays[engine].port, name=name)

    def decode(self, hold, prompt=PROMPT, on=None, **fields):
        return self.finish(on or self.decoder, Request(id="d", prompt=prompt, sampling=GREEDY, pull=hold, **fields))

    def pulled(self):
        return self.decoder.stats().tiers["peer"].hit_tokens

    def rest(self):
        """Both sides' totals, once they hold nothing at all."""
        self.run(lambda: not any(engine.busy for engine in self.engines))
        for engine in self.engines:
            holds, pulls = engine._connector.transfer[:2]
            tables = (
                holds._holds,
                holds._requests,
                pulls._pulls,
                pulls._requests,
                *pulls.offers,
                engine._connector.waiting_for_remote,
            )
            assert not any(tables) and not holds._wanted and not engine.stats().kv_usage
            assert all(pool.available == pool.size for pool in holds._pools)
        return [engine.stats().transfer for engine in self.engines]


@pytest.fixture
def pair(start, llama, monkeypatch):
    """`pair(ours, theirs, **settings)`: with the prefill side's and the decode side's settings, and common ones."""
    monkeypatch.setenv(SECRET_VARIABLE, SECRET)
    with closing(Relay()) as first, closing(Relay()) as second:

        def side(relay, peer, model=llama[0], transfer=None, **settings):
            config = {"kv_port": 0, "peers": [f"{HOST}:{peer.port}"], "kv_lease_duration": 600} | (transfer or {})
            defaults = {"kv_offloading_size": 0.002, "enforce_eager": True}
            engine = start(model, kv_transfer_config=config, **defaults | settings)
            relay.target = engine.info.transfer_port
            return SimpleNamespace(engine=engine, relay=relay)

        yield lambda ours=None, theirs=None, **both: Pair(
            [side(first, second, **both | (ours or {})), side(second, first, **both | (theirs or {}))]
        )


def test_a_prompt_moves_between_pipelines_of_two_machines(pair, right, followers, monkeypatch):
    monkeypatch.setattr(group, "_machine", lambda: threading.current_thread().name)
    sides = pair(pipeline_parallel_size=2)
    assert tokens_in(sides.decode(sides.prefill())) == right and sides.pulled() == 128


def after(count, act):
    """For a relay: `act` gets the piece in which the byte after `count` pages goes by."""
    return lambda position, data: act(data) if position <= count * PAGE_BYTES + 999 < position + len(data) else data


def flip(data):
    return bytes(byte ^ 1 for byte in data)


def test_either_engine_takes_either_role(pair, right):
    both = pair()
    for prefiller, decoder, salt in (*both.engines, "a"), (*both.engines[::-1], "b"):
        hold, before = both.prefill(on=prefiller, cache_salt=salt), decoder.stats().step_tokens
        outputs = both.decode(hold, on=decoder, cache_salt=salt)
        assert tokens_in(outputs) == right
        assert decoder.stats().step_tokens - before == len(PROMPT) - 128 + len(right) - 1
        assert outputs[0].prefill.cached_tokens == 0, "the prefill side hit nothing"
    assert both.rest() == [TransferStats()] * 2


def test_only_missing_pages_move_and_the_prefill_sides_hits_are_reported(pair, right):
    both = pair()
    ask(both.prefiller, PROMPT[:33])
    ask(both.decoder, PROMPT[:81])
    outputs = both.decode(both.prefill(n=2), n=2)
    assert (tokens_in(outputs), both.decoder.stats().tiers["peer"].read_bytes) == (right, 3 * PAGE_BYTES)
    again = both.decode(both.prefill(name="again"))  # it lacks nothing, and must still say so
    assert (again[0].prefill.cached_tokens, both.pulled()) == (128, 48)
    other = [*PROMPT[:32], *random_prompt(1, 40)]
    assert both.decode(both.prefill(other, name="other"), other)[0].prefill.cached_tokens == 32
    assert both.decode(both.prefill([5], name="short"), [5])[0].prefill.cached_tokens == 0
    assert both.rest() == [TransferStats()] * 2


def test_held_pages_outlast_eviction_a_reset_and_a_sleep(pair, right):
    both = pair({"num_gpu_blocks_override": 10, "kv_offloading_size": 20 * PAGE_BYTES / 2**30})
    hold = both.prefill()
    for seed in range(1, 5):
        both.finish(both.prefiller, Request(id="", prompt=random_prompt(seed, 133), sampling=GREEDY))
    both.prefiller.reset_prefix_cache()
    both.prefiller.sleep()
    assert (tokens_in(both.decode(hold)), both.pulled()) == (right, 128)
    both.rest()


def test_holds_wait_for_room_and_a_prompt_beyond_the_pool_moves_in_part(pair, right):
    both = pair({"kv_offloading_size": 6 * PAGE_BYTES / 2**30}, {"kv_offloading_size": 2 * PAGE_BYTES / 2**30})
    hold = both.prefill()
    both.prefiller.add(Request(id="next", prompt=random_prompt(1, 40), sampling=GREEDY, hold="next"))
    assert [both.prefiller.step() for _ in range(5)] == [[]] * 5
    assert tokens_in(both.decode(hold)) == right
    assert both.pulled() in (80, 96), "a spill may have had one of the six pages just then"
    both.run(lambda: ("next", 0) in both.outputs)
    both.prefiller.release_hold("next")
    both.rest()


def test_of_states_only_the_last_is_held_and_it_counts_against_the_room(pair, tmp_path):
    save_tiny_model(tmp_path, "granite_hybrid")  # the host pool has room for 27 states, or 216 pages of attention
    both = pair(model=tmp_path, kv_offloading_size=0.001)
    for length in 20, 60, 100:
        ask(both.prefiller, PROMPT[:length])
    both.prefill()
    holds, sampling = both.prefiller._connector.transfer.holds, replace(GREEDY, max_tokens=1)
    for seed in range(1, 31):
        both.prefiller.add(Request(id=str(seed), prompt=random_prompt(seed, 20), sampling=sampling, hold=str(seed)))
    both.run(lambda: len(holds) > 1 and all(hold.ready.is_set() for hold in holds._holds.values()))
    assert [[len(pages) for pages in hold.pages] for hold in holds._holds.values()] == [[8, 1]] + [[1, 1]] * 10
    for name in "hold", *map(str, range(1, 31)):
        both.prefiller.abort(name)
        both.prefiller.release_hold(name)
    both.rest()


@pytest.mark.parametrize(("fault", "damaged"), [(flip, 1), (lambda data: None, 0)], ids=["damaged", "cut"])
@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_transfer_that_goes_wrong(pair, right, fault, damaged, policy):
    both = pair(transfer={"kv_load_failure_policy": policy}, max_num_batched_tokens=256)
    both.relay.alter = after(3.5, fault)
    outputs = both.decode(both.prefill())
    if policy == "fail":
        assert [(output.token_ids, "did not arrive" in output.error) for output in outputs] == [([], True)]
    else:
        assert (tokens_in(outputs), both.pulled()) == (right, 48)
    assert both.decoder.stats().tiers["peer"].checksum_failures == damaged
    assert both.rest() == [TransferStats(), TransferStats(failed_pulls=1)]
    both.relay.alter = after(0, bytes)
    assert tokens_in(both.decode(both.prefill())) == right, "no damaged page was kept"


def test_without_the_checksum_damage_passes(pair):
    both = pair(transfer={"checksum": False})
    both.relay.alter = after(3.5, flip)
    both.decode(both.prefill())
    assert (both.pulled(), both.decoder.stats().tiers["peer"].checksum_failures) == (128, 0)


def test_a_peer_that_stops_is_given_up_on_while_others_are_served(pair, right, monkeypatch):
    both, resumed = pair(), threading.Event()
    hold, stopped = both.prefill(), threading.Event()
    both.relay.alter = after(3.5, lambda data: stopped.set() or (resumed.wait() and None))
    both.decoder.add(Request(id="stuck", prompt=PROMPT, sampling=GREEDY, pull=hold))
    both.run(stopped.is_set)
    both.decoder.add(Request(id="other", prompt=[5, 6], sampling=GREEDY))
    both.run(lambda: len(tokens_in(both.outputs.get(("other", 0), []))) == GREEDY.max_tokens)
    assert ("stuck", 0) not in both.outputs
    both.decoder.abort("stuck")
    monkeypatch.setattr(wire, "TIMEOUT", 1)
    assert tokens_in(both.decode(both.prefill(name="second"))) == right
    resumed.set()
    both.rest()


def test_a_silent_peer_is_waited_for_once_by_all_who_pull_from_it(pair, monkeypatch):
    both, resumed, silent_calls = pair(theirs={"max_num_seqs": 1}), threading.Event(), []
    prompts = {str(seed): random_prompt(seed, 67) for seed in range(3)}
    holds = [both.prefill(prompt, name) for name, prompt in prompts.items()]
    both.decoder.add(Request(id="long", prompt=[5], sampling=replace(GREEDY, max_tokens=500)))
    for hold in holds:
        both.decoder.add(Request(id=hold.name, prompt=prompts[hold.name], sampling=GREEDY, pull=hold))
    both.run(lambda: not both.decoder._connector.waiting_for_remote)
    both.relay.alter = after(0.5, lambda data: silent_calls.append(1) or (resumed.wait() and None))
    with monkeypatch.context() as hasty:
        hasty.setattr(wire, "TIMEOUT", 0.2)
        both.decoder.abort("long")
        both.run(lambda: not both.decoder.unfinished)
    resumed.set()
    assert len(silent_calls) <= 1 and both.decoder.stats().transfer.failed_pulls == 3
    for name in prompts:
        both.prefiller.release_hold(name)
    both.rest()


def test_the_wire_is_version_1(pair):
    """A caller as docs/formats.md describes it. During a rolling upgrade, two releases are each other's peers."""
    both = pair()
    hold = both.prefill(PROMPT[:17])
    both.run(lambda: both.prefiller._connector.owes_peers)

    def call(**message):
        with socket.create_connection((HOST, hold.port)) as connection, connection.makefile("rb") as theirs:
            assert theirs.read(8) == b"SPGKV/1\n"
            body = json.dumps(message).encode()
            proof = hmac.digest(SECRET.encode(), theirs.read(16) + body, "sha256")
            connection.sendall(len(body).to_bytes(4) + body + proof)
            return json.loads(theirs.read(int.from_bytes(theirs.read(4)))), theirs.read()

    key = sha256(sha256(b"salt:").digest() + struct.pack("<16i", *PROMPT[:16])).hexdigest()
    assert call(open="hold") == ({"identity": ANY, "lease": 600, "keys": [[key]], "cached": {key: {"device": 0}}}, b"")
    answer, rest = call(read="hold", group=0, keys=[key], checksum=True)
    assert (answer, rest[PAGE_BYTES:]) == ({}, zlib.adler32(rest[:PAGE_BYTES]).to_bytes(4))
    assert call(renew=[], release=["hold"]) == ({}, b"")
    assert call(open="hold") == ({"error": "no longer holds the pages"}, b"")


@pytest.mark.parametrize(
    ("ours", "cause"),
    [
        ({"transfer": {"secret_file": __file__}}, "has another secret"),
        ({"kv_cache_dtype": "fp8"}, "has other weights"),
        ({"model": "a fine-tune"}, "has other weights"),
    ],
    ids=["secret", "format", "weights"],
)
def test_pages_go_only_to_a_peer_with_the_secret_and_the_same_model(pair, tmp_path, ours, cause):
    if "model" in ours:
        model = save_tiny_model(tmp_path)
        model.model.norm.weight.data[0] += 1
        model.save_pretrained(tmp_path)
        ours = {"model": tmp_path}
    both = pair(ours, {"transfer": {"kv_load_failure_policy": "fail"}})
    assert cause in both.decode(both.prefill())[0].error
    assert not both.decoder.stats().tiers["peer"].read_bytes
    both.prefiller.release_hold("hold")
    both.rest()


def test_an_address_that_was_not_listed_is_never_called(pair, right, caplog):
    both = pair()
    with closing(Relay()) as unlisted:
        unlisted.target = both.prefiller.info.transfer_port
        hold = replace(both.prefill(), port=unlisted.port)
        assert (tokens_in(both.decode(hold)), both.pulled()) == (right, 0)
        both.decoder.release_hold(hold)
        both.run(lambda: not both.decoder.busy)
        assert not unlisted.calls and 'not among the "peers"' in caplog.text
    both.prefiller.release_hold("hold")


def test_a_listed_name_stands_for_its_addresses(pair):
    both = pair()
    both.decoder._connector.transfer.pulls._peers._listed = (("localhost", both.relay.port),)
    both.decode(both.prefill())
    assert both.pulled() == 128


def test_a_lease_runs_out_unless_its_request_is_waiting(pair, right):
    both = pair({"transfer": {"kv_lease_duration": 0.05}})
    hold = both.prefill()
    assert both.rest()[0] == TransferStats(expired_holds=1)
    assert (tokens_in(both.decode(hold)), both.pulled()) == (right, 0)
    assert both.rest()[1] == TransferStats(failed_pulls=1)


def test_a_waiting_request_renews_its_lease(pair, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, perf_counter=time.perf_counter)
    for module in "holds", "pulls":
        monkeypatch.setattr(f"spillgate.engine.offload.peer.{module}.time", clock)
    both = pair(theirs={"max_num_seqs": 1})
    both.decoder.add(Request(id="long", prompt=[5], sampling=replace(GREEDY, max_tokens=500)))
    both.decoder.add(Request(id="waits", prompt=PROMPT, sampling=GREEDY, pull=both.prefill()))
    (hold,) = both.prefiller._connector.transfer.holds._holds.values()
    both.run(lambda: any(both.decoder._connector.transfer.pulls.offers))
    for clock.now in 400, 800, 1200:
        both.run(lambda: hold.expires == clock.now + 600)
    both.decoder.abort("long")
    assert (both.rest(), both.pulled()) == ([TransferStats()] * 2, 128)


def test_an_abort_on_either_side_releases_the_hold_at_once(pair):
    both = pair()
    for steps in range(8):  # in the lobby, while it is computed, while it is copied, and afterwards
        prompt = random_prompt(steps, 133)
        both.prefiller.add(Request(id="", prompt=prompt, sampling=replace(GREEDY, max_tokens=50), hold="ours"))
        for _ in range(steps):
            both.prefiller.step()
        both.prefiller.abort("")
        both.decoder.add(Request(id="", prompt=prompt, sampling=GREEDY, pull=both.prefill(prompt, name=str(steps))))
        for _ in range(steps):
            both.decoder.step()
        both.decoder.abort("")
        assert both.rest() == [TransferStats()] * 2


def test_ten_thousand_rejections_leave_nothing(pair):
    both = pair()
    hold = both.prefill()
    for number in range(10_000):
        both.decoder.release_hold(replace(hold, name=str(number)))
    both.decoder.release_hold(hold)
    assert both.rest() == [TransferStats()] * 2


def test_a_closing_engine_lets_go_of_its_pulls_and_waits_for_its_holds(pair, right):
    both = pair()
    kept, dropped = both.prefill(), both.prefill(random_prompt(1, 40), name="dropped")
    leaving = threading.Thread(target=both.engines.pop(0).close)
    leaving.start()
    assert (tokens_in(both.decode(kept)), both.pulled()) == (right, 128)
    both.decoder.add(Request(id="", prompt=random_prompt(1, 40), sampling=GREEDY, pull=dropped))
    both.decoder.close()
    leaving.join()
    assert both.prefiller.stats().transfer == TransferStats()


def test_a_server_without_the_flag_refuses(start):
    with pytest.raises(RequestError, match="--kv-transfer-config"):
        start(enforce_eager=True).add(Request(id="", prompt=[5], hold="hold"))


def test_vllms_config_is_taken(monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, SECRET)
    given = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "peers": ["prefill", "[::1]:7"]}
    config = parse_transfer_config(given | {"kv_connector_extra_config": {"kv_lease_duration": 5}})
    assert (config.addresses, config.kv_lease_duration, config.checksum) == ((("prefill", 5600), ("::1", 7)), 5, True)
    assert SECRET not in repr(config)
    quoted = parse_transfer_config({"kv_port": "21001", "kv_lease_duration": "2.5", "checksum": "false"})
    assert (quoted.kv_port, quoted.kv_lease_duration, quoted.checksum) == (21001, 2.5, False)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "must share a secret"),
        ({"secret_file": "/no/such/file"}, "cannot read secret_file"),
        ({"peer": []}, "did you mean peers"),
        ({"peers": "host"}, "peers must be a list"),
        ({"peers": ["http://host:8000"]}, "a peer is HOST or HOST:PORT"),
        ({"peers": ["host:port"]}, "a peer is HOST or HOST:PORT"),
        ({"kv_port": "port"}, "kv_port must be a whole number"),
        ({"kv_lease_duration": 0}, "kv_lease_duration must be"),
        ({"kv_load_failure_policy": "retry"}, "one of recompute, fail"),
        ({"kv_connector": "LMCacheConnectorV1"}, "--kv-store-url"),
    ],
)
def test_a_bad_config_is_refused_by_name(monkeypatch, given, cause):
    monkeypatch.delenv(SECRET_VARIABLE, raising=False)
    with pytest.raises(StartupError, match=cause):
        parse_transfer_config(given)


def test_a_busy_port_is_found_before_the_model_is(start, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, SECRET)
    with closing(Relay()) as taken, pytest.raises(StartupError, match="set another kv_port"):
        start("/no/model", kv_transfer_config={"kv_port": taken.port})


HISPARSE = {"hisparse_config": {"device_buffer_size": 16}, "num_gpu_blocks_override": 8}
COMBINATIONS = {
    "windows": ("gpt_oss", {"kv_cache_dtype": "k8v4"}),
    "states": ("qwen3_5", {"speculative_config": {"method": "ngram"}, "quantization": "int8"}),
    "paging": ("glm_moe_dsa", HISPARSE),
    "a head": ("eagle3", {"enforce_eager": False}),
    "a draft model": ("draft_model", {}),
    "transformers' modules": ("llama", {"model_impl": "transformers"}),
}


@pytest.mark.skipif(not VALKEY, reason="needs Valkey or Redis")
@pytest.mark.parametrize(("name", "settings"), COMBINATIONS.values(), ids=COMBINATIONS)
def test_a_pull_a_sleep_and_a_store_with_other_features(pair, start, request, tmp_path, monkeypatch, name, settings):
    monkeypatch.setattr(store, "_LOOKUP_SECONDS", 60)
    if name in FAMILIES:
        save_tiny_model(tmp_path, name)
        settings = {"model": tmp_path} | settings
    else:
        settings = request.getfixturevalue("drafters").settings(name) | settings
    prompt = [token % 20 for token in PROMPT]
    with valkey() as (url, _):
        both = pair({"kv_store_url": url}, kv_offloading_size=0.02, **settings)
        hold = both.prefill(prompt)
        outputs = both.decode(hold, prompt)
        both.rest()
        assert both.pulled() == 128
        both.decoder.sleep()
        assert ask(both.decoder, prompt) == (tokens_in(outputs), {"host": 128})
        with start(kv_store_url=url, kv_offloading_size=0.02, **{"enforce_eager": True} | settings) as replica:
            run(replica)
            assert ask(replica, prompt) == (tokens_in(outputs), {"store": 128})
            replica.reset_prefix_cache()
            assert ask(replica, prompt) == (tokens_in(outputs), {})
        both.prefiller.close()
