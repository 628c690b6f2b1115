"""Replicas that share their pages through a real Valkey or Redis, or a real Mooncake."""

import logging
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from urllib.parse import urlsplit

import pytest

pytest.importorskip("valkey")

from valkey import Valkey, ValkeyError

from neighbours import HOST, VALKEY, free_port, installed, mooncake, valkey
from spillgate.engine import Request, StartupError
from spillgate.engine.kv.tiers import Tiers
from spillgate.engine.offload import store as shared
from spillgate.engine.offload import store_clients
from spillgate.engine.offload.format import Digests
from spillgate.engine.parallel import group
from tiny import GREEDY, ask, greedy_tokens, random_prompt, run

pytestmark = [
    pytest.mark.usefixtures("always_load", "unchecked"),
    pytest.mark.skipif(not VALKEY, reason="needs Valkey or Redis"),
]
needs_mooncake = pytest.mark.skipif(not installed("mooncake_master"), reason="needs Mooncake")

PROMPTS = [random_prompt(seed, 67) for seed in range(4)]


@pytest.fixture
def replica(start, monkeypatch):
    monkeypatch.setattr(shared, "_LOOKUP_SECONDS", 60)  # the machine may be busy
    monkeypatch.setattr(shared, "_NEGLIGIBLE", 60)

    def replica(url, **settings):
        engine = start(kv_store_url=url, **{"kv_offloading_size": 0.001, "enforce_eager": True} | settings)
        run(engine)
        return engine

    return replica


@pytest.mark.parametrize("store", [valkey, pytest.param(mooncake, marks=needs_mooncake)])
def test_a_replica_hits_what_another_computed(replica, llama, store):
    with store() as (url, _), replica(url) as first, replica(url) as second:
        reply, _ = ask(first, PROMPTS[0])
        assert ask(second, PROMPTS[0]) == (greedy_tokens(llama[1], PROMPTS[0], 6), {"store": 64})
        assert [second.stats().tiers["store"].reads, second.stats().tiers["store"].written_bytes] == [1, 0]
        longer = PROMPTS[0] + reply + PROMPTS[1]
        assert ask(first, longer)[1] == {"device": 64}
        assert ask(second, longer)[1] == {"device": 64, "store": 64}
        assert ask(second, PROMPTS[0], cache_salt="other")[1] == {}
        with replica(url, kv_cache_dtype="fp8") as unlike:
            assert ask(unlike, PROMPTS[0])[1] == {}

        ask(first, PROMPTS[2])
        first.reset_prefix_cache()
        run(first)
        assert ask(second, PROMPTS[2])[1] == {}


def test_replicas_whose_heads_are_cut_between_machines(replica, llama, followers, monkeypatch):
    monkeypatch.setattr(group, "_machine", lambda: threading.current_thread().name)
    with valkey() as (url, _):
        for hits in {}, {"store": 64}:
            with replica(url, tensor_parallel_size=2) as engine:
                assert ask(engine, PROMPTS[0]) == (greedy_tokens(llama[1], PROMPTS[0], 6), hits)


@pytest.mark.parametrize("fault", ["flipped", "truncated", "foreign", "evicted"])
def test_a_bad_page_is_computed_again_and_replaced(replica, fault):
    with valkey() as (url, _), Valkey.from_url(url) as store:
        first = replica(url)
        ask(first, PROMPTS[0][:33])
        earlier = store.keys()
        ask(first, PROMPTS[0][:49])
        (name,) = set(store.keys()) - set(earlier)
        reply, value = ask(first, PROMPTS[0])[0], store.get(name)
        assert 0 < store.ttl(name) <= 24 * 3600
        values = {
            "flipped": value[:-1] + bytes([value[-1] ^ 1]),
            "truncated": value[:99],
            "foreign": store.get(earlier[0]),
        }
        store.delete(name) if fault == "evicted" else store.set(name, values[fault])

        second = replica(url)
        assert ask(second, PROMPTS[0]) == (reply, {"store": 32})
        assert second.stats().tiers["store"].checksum_failures == (fault != "evicted")
        assert ask(replica(url), PROMPTS[0]) == (reply, {"store": 64})


def test_a_slow_store_is_a_miss_until_it_answers_again(replica, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    with valkey() as (url, process):
        first, second = replica(url), replica(url)
        replies = [ask(first, prompt)[0] for prompt in PROMPTS]
        process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as hasty:
            hasty.setattr(shared, "_LOOKUP_SECONDS", 0.05)
            hasty.setattr("spillgate.engine.kv.store._STUCK_AFTER", 0)  # or `run` would wait for the stuck call
            assert [ask(second, prompt) for prompt in PROMPTS[:2]] == [(reply, {}) for reply in replies[:2]]
        assert not second.stats().tiers["store"].up
        second.sleep()
        assert second._tiers.copies, "a sleep does not wait for the stuck call, as the next request would have to"
        process.send_signal(signal.SIGCONT)
        ask(second, PROMPTS[2])
        assert ask(second, PROMPTS[3]) == (replies[3], {"store": 64})
        assert [caplog.text.count(words) for words in ("is a miss until", "KV store answers again")] == [1, 1]


class Gate:
    """Stands before a client's `find`, which waits while it is shut."""

    def __init__(self, engine):
        client, self.open, self.calls = engine._connector.shared._client, threading.Event(), []
        find = client.find
        client.find = lambda names: self.calls.append(len(names)) or (self.open.wait(60) and find(names))


def test_prompts_that_wait_share_a_round_trip_and_a_long_queue_is_no_outage(replica, monkeypatch):
    with valkey() as (url, _):
        engine = replica(url)
        gate, prompts = Gate(engine), [PROMPTS[0], *(PROMPTS[1][:32] + prompt for prompt in PROMPTS)]
        for number, prompt in enumerate(prompts):
            engine.add(Request(id=str(number), prompt=prompt, sampling=GREEDY))
            while not gate.calls:
                time.sleep(0.001)
        assert not engine.step() and len(engine._connector.waiting_for_remote) == 5
        engine._tiers.copies.clock = lambda: time.monotonic() + 61
        engine._connector.shared._asked_at += 61  # they have waited too long, but the call in hand is young
        engine.step()
        assert not engine._connector.waiting_for_remote and engine.stats().tiers["store"].up
        gate.open.set()
        run(engine)
        assert gate.calls == [4, 2 + 4 * 4]


def test_no_request_waits_for_an_answer_that_cannot_pay(replica, monkeypatch):
    with valkey() as (url, _):
        engine = replica(url)
        ask(engine, PROMPTS[0])
        gate = Gate(engine)

        def waits(prompt):
            engine.add(Request(id="", prompt=prompt, sampling=GREEDY))
            engine.step()
            waiting = bool(engine._connector.waiting_for_remote)
            engine.abort("")
            return waiting

        assert (waits(PROMPTS[0]), waits(PROMPTS[1])) == (False, True), "only the second lacks pages"
        monkeypatch.setattr(shared, "_NEGLIGIBLE", 0)
        engine._connector.shared._lookup_times.extend([30] * 3)
        assert not waits(PROMPTS[2]), "computing is quicker than this store has been"
        gate.open.set()


def test_pages_stored_in_format_version_1_still_hit(replica):
    """Never change these names: replicas of two releases share a store. Another format takes another version."""
    golden = Path(__file__).parent / "stored/cc616cf/dense"
    files = {path.name: path.read_bytes() for path in (golden / "kv/spillgate-kv-v1").iterdir()}
    identity = "0bb82171f4980d3612bae5a42d5f19f7c1a620957acc3d3eeac3f93e3cc058f6"
    keys = [
        "21c7ac44bfdcdb2a6d4fcb9fbd27a967bbe5366f54433e84c64866cb39d0e6c6",
        "fc7f7ee9984a5cc3ae58762ed0520dd91985727f5b46b764d6bf43980294952d",
    ]
    pages = {
        f"spillgate:kv:v1:{identity}:{key}": files[sha256(bytes.fromhex(identity + key)).hexdigest()] for key in keys
    }
    with valkey() as (url, _), Valkey.from_url(url) as store:
        store.mset(pages)
        engine, prompt = replica(url, model=golden / "model", dtype="auto"), list(range(3, 36))
        tokens, supplied = ask(engine, prompt, cache_salt="salt")
        assert (tokens, supplied) == (ask(engine, prompt)[0], {"store": 32})
        engine.reset_prefix_cache()
        run(engine)
        ask(engine, prompt, cache_salt="salt")
        # Up to the checksum: another processor may round the page otherwise.
        assert {name.decode(): store.get(name)[:48] for name in store.scan_iter()} == {
            n: v[:48] for n, v in pages.items()
        }


@needs_mooncake
def test_mooncake_takes_a_page_as_large_as_a_recurrent_state():
    with mooncake("128MB") as (url, _), closing(store_clients.open_client(url)) as client:
        client.put(["state"], [page := bytes(50 << 20)])
        assert client.get(["state"]) == [page]


def test_a_dead_store_is_a_miss_and_may_come_later(replica):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        port = closed.getsockname()[1]
        engine = replica(f"valkey://{HOST}:{port}")
        reply, _ = ask(engine, PROMPTS[0])
        assert not engine.stats().tiers["store"].up
    with valkey(port=port) as (url, process):
        ask(engine, PROMPTS[1])
        other = replica(url)
        assert ask(other, PROMPTS[0]) == (reply, {"store": 64}), "what it missed was written"
        process.send_signal(signal.SIGSTOP)
        process.kill()
        assert ask(other, PROMPTS[1])[1] == {}
        assert not other.stats().tiers["store"].up


def test_a_full_store_is_still_read(replica, caplog):
    with valkey() as (url, _), Valkey.from_url(url) as store:
        first, second = replica(url), replica(url)
        ask(first, PROMPTS[0])
        store.config_set("maxmemory", 1)
        ask(second, PROMPTS[1])
        assert ask(second, PROMPTS[0])[1] == {"store": 64}
        assert caplog.text.count("takes no pages") == 1


def test_a_unix_socket(replica, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    with valkey("--unixsocket", path) as (url, _):
        ask(replica(url), PROMPTS[0])
        assert ask(replica(f"unix://{path}"), PROMPTS[0])[1] == {"store": 64}


def test_a_password_is_used_and_never_shown(replica, caplog):
    with valkey("--requirepass", "sesame") as (url, _):
        engines = [replica(f"redis://:{word}@{urlsplit(url).netloc}/1") for word in ("sesame", "sesame!")]
        assert [engine.stats().tiers["store"].up for engine in engines] == [True, False]
    assert "password" in caplog.text and "sesame" not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "sesame",
        "http://:sesame@host",
        "valkey://:sesame@host:port",
        "valkey://h?sesame=1",
        "valkey://:/sesame@host",
        "valkey://user:12/sesame@host",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(StartupError, match="--kv-store-url must be") as refusal:
        store_clients.open_client(url)
    assert "sesame" not in str(refusal.value) and not refusal.value.__context__


@pytest.mark.parametrize("store", [valkey, pytest.param(mooncake, marks=needs_mooncake)])
def test_unlike_machines_agree_on_the_centers(replica, other_machine, store):
    with store() as (url, _), replica(url, kv_cache_dtype="fp8") as first:
        reply, _ = ask(first, PROMPTS[0])
        other_machine()
        with replica(url, kv_cache_dtype="fp8") as second:
            assert ask(second, PROMPTS[0]) == (reply, {"store": 64})


def test_a_store_that_lost_the_centers_gets_them_again(replica, other_machine):
    with valkey() as (url, _), Valkey.from_url(url) as store:
        first = replica(url, kv_cache_dtype="fp8")
        store.flushall()
        ask(first, PROMPTS[0])
        other_machine()
        assert ask(replica(url, kv_cache_dtype="fp8"), PROMPTS[0])[1] == {"store": 64}


def test_a_folder_without_centers_keeps_its_pages_in_a_fleet(replica, start, other_machine, tmp_path, caplog):
    folder = {"kv_cache_dtype": "fp8", "kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    with valkey() as (url, _):
        replica(url, kv_cache_dtype="fp8")
        other_machine()
        with start(**folder) as alone:
            run(alone)
            ask(alone, PROMPTS[0])
        next(tmp_path.rglob("centers-*")).unlink()
        assert ask(replica(url, **folder), PROMPTS[0])[1] == {"disk": 64}
        assert "shares no pages" in caplog.text


def test_a_reset_stays_owed_until_the_store_has_carried_it_out(replica):
    with valkey() as (url, _), Valkey.from_url(url) as store:
        engine = replica(url)
        ask(engine, PROMPTS[0])
        store.execute_command("ACL", "SETUSER", "default", "-scan")
        engine.reset_prefix_cache()
        run(engine)
        assert engine.stats().tiers["store"].reset == "failed"
        assert ask(engine, PROMPTS[0])[1] == {} and store.keys()
        store.execute_command("ACL", "SETUSER", "default", "+scan")
        ask(engine, [5] * 3 + PROMPTS[0][:14])
        assert engine.stats().tiers["store"].reset == "done"
        assert ask(replica(url), PROMPTS[0])[1] == {}


def test_a_reset_before_the_weights_are_hashed_is_carried_out_after(replica, start, monkeypatch):
    with valkey() as (url, _), Valkey.from_url(url) as store:
        ask(replica(url), PROMPTS[0])
        gate, digest = threading.Event(), Digests.of
        monkeypatch.setattr(Digests, "of", lambda *given: gate.wait(60) and digest(*given))
        monkeypatch.setattr(Tiers, "drain", lambda *_: None)
        engine = start(kv_store_url=url, kv_offloading_size=0.001)
        engine.reset_prefix_cache()
        assert engine.stats().tiers["store"].reset == "running"
        gate.set()
        run(engine)
        assert engine.stats().tiers["store"].reset == "done" and not store.keys()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs OpenSSL")
def test_a_trusted_certificate_must_name_the_host(tmp_path):
    certificate, key, port = tmp_path / "certificate", tmp_path / "key", free_port()
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=localhost",
    ]
    names = ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*command, *names, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with valkey("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"):
        assert store_clients.open_client(f"valkeys://localhost:{port}?ssl_ca_certs={certificate}").find(["a"]) == [
            False
        ]
        for scheme in "valkeys", "rediss":
            with pytest.raises(ValkeyError, match="mismatch"):
                store_clients.open_client(f"{scheme}://{HOST}:{port}?ssl_ca_certs={certificate}").find(["a"])
