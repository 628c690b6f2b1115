"""The host and disk tiers, with real memory, threads and files."""

import errno
import shutil
import stat
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from spillgate.engine import Request, SamplingParams, StartupError
from spillgate.engine.offload import direct_io, disk, format
from tiny import GREEDY, ask, drop_from_cache, greedy_tokens, random_prompt, run

pytestmark = pytest.mark.usefixtures("always_load")

STORED = Path(__file__).with_name("stored")
PAGE = 16 * 512 / 2**30  # in GiB
PROMPTS = [random_prompt(seed, 67) for seed in range(6)]


@pytest.fixture
def with_disk(start, llama, tmp_path):
    def with_disk(model=llama[0], **settings):
        sizes = {"kv_disk_dir": str(tmp_path / "kv"), "kv_disk_size": 0.01, "kv_offloading_size": 6 * PAGE}
        engine = start(model, **{"num_gpu_blocks_override": 6, "enforce_eager": True} | sizes | settings)
        run(engine)  # until the folder has been read
        return engine

    return with_disk


def pages_in(tmp_path):
    return sorted(path for path in (tmp_path / "kv").rglob("*") if len(path.name) == 64)


def stored(with_disk, prompts=PROMPTS[:1], **settings):
    with with_disk(**settings) as engine:
        return [ask(engine, prompt)[0] for prompt in prompts]


def test_the_host_serves_a_working_set_larger_than_the_pool(start, llama):
    engine = start(num_gpu_blocks_override=6, kv_offloading_size=64 * PAGE)
    right = [greedy_tokens(llama[1], prompt, 6) for prompt in PROMPTS]
    assert [ask(engine, prompt) for prompt in PROMPTS] == [(tokens, {}) for tokens in right]
    assert [ask(engine, prompt) for prompt in PROMPTS] == [(tokens, {"host": 64}) for tokens in right]
    host = engine.stats().tiers["host"]
    assert (host.hit_tokens, host.miss_tokens, host.evictions) == (6 * 64, 6 * 64, 0)
    assert host.read_bytes == host.written_bytes == host.used_bytes == 24 * 8192


def test_the_disk_survives_a_restart_and_is_private(with_disk, tmp_path):
    replies = stored(with_disk, PROMPTS)
    engine = with_disk()
    assert [ask(engine, prompt) for prompt in PROMPTS] == [(tokens, {"disk": 64}) for tokens in replies]
    assert ask(engine, PROMPTS[0], cache_salt="other")[1] == {}
    page = pages_in(tmp_path)[0]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (page.parent, page)] == [0o700, 0o600]


def test_cold_pages_come_back_where_there_is_no_direct_io(with_disk, tmp_path, monkeypatch):
    (right,) = stored(with_disk)
    drop_from_cache(pages_in(tmp_path))
    monkeypatch.setattr(direct_io, "_SYSCALLS", {})
    assert ask(with_disk(), PROMPTS[0]) == (right, {"disk": 64})


def test_closing_flushes_what_is_pending(with_disk):
    with with_disk() as engine:
        engine.add(Request(id="", prompt=PROMPTS[0], sampling=SamplingParams(max_tokens=1)))
        while not engine.step():
            pass
    assert ask(with_disk(), PROMPTS[0])[1] == {"disk": 64}


def test_closing_also_writes_what_a_small_host_pool_dropped_on_the_way(with_disk, tmp_path, monkeypatch):
    engine = with_disk(num_gpu_blocks_override=64)
    with monkeypatch.context() as stalled:
        stalled.setattr(disk.DiskStore, "writable", False)
        engine.generate(PROMPTS, GREEDY)
    engine.close()
    assert len(pages_in(tmp_path)) == 4 * len(PROMPTS)


def test_the_disk_keeps_the_most_recently_used_within_its_size_across_restarts(with_disk, tmp_path):
    size = 8 * format.size_on_disk(8192) / 2**30
    stored(with_disk, [PROMPTS[0], PROMPTS[1], PROMPTS[0]], kv_disk_size=size)
    stored(with_disk, [PROMPTS[2]], kv_disk_size=size)
    assert len(pages_in(tmp_path)) == 8
    engine = with_disk(kv_disk_size=size)
    assert [ask(engine, PROMPTS[n])[1] for n in (0, 2, 1)] == [{"disk": 64}, {"disk": 64}, {}]


def flip_a_bit(path, other):
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "bit": flip_a_bit,
    "truncated": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path, other: path.write_bytes(b""),
    "extended": lambda path, other: path.write_bytes(path.read_bytes() + b"\0"),
    "foreign": lambda path, other: path.write_bytes(other.read_bytes()),
}


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_page_is_a_counted_miss_and_is_replaced(with_disk, tmp_path, damage, cold):
    (right,) = stored(with_disk)
    by_age = sorted(pages_in(tmp_path), key=lambda path: path.stat().st_mtime_ns)  # tail first
    DAMAGE[damage](by_age[1], by_age[0])
    drop_from_cache(by_age if cold else [])
    with with_disk() as engine:
        assert ask(engine, PROMPTS[0]) == (right, {"disk": 32})
        assert engine.stats().tiers["disk"].checksum_failures == 1
    assert ask(with_disk(), PROMPTS[0]) == (right, {"disk": 64})


@pytest.mark.parametrize("change", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"load_format": "dummy"}], ids=str)
def test_another_format_never_hits(with_disk, change):
    stored(with_disk, dtype="bfloat16" if change.get("dtype") == "float16" else "float32")
    assert ask(with_disk(**change), PROMPTS[0])[1] == {}


@pytest.mark.parametrize(("name", "other"), [("fp8", "auto"), ("k8v4", "fp8"), ("nvfp4", "k8v4")])
def test_quantized_pages_come_back_whole_and_only_to_their_own_format(with_disk, name, other):
    def scores(engine, prompt):
        outputs = run(engine, Request(id="", prompt=prompt, sampling=replace(GREEDY, logprobs=3)))["", 0]
        return [each.logprobs for each in outputs], outputs[0].prefill.cached_by_tier

    stored(with_disk, kv_cache_dtype=other)
    with with_disk(kv_cache_dtype=name) as engine:
        right, supplied = scores(engine, PROMPTS[0])
        assert not any(supplied.values())
        ask(engine, PROMPTS[1] + PROMPTS[2][:20])  # fills the pool
        again, supplied = scores(engine, PROMPTS[0])
        assert (again, supplied["host"]) == (right, 64)
    again, supplied = scores(with_disk(kv_cache_dtype=name, max_num_batched_tokens=8), PROMPTS[0])
    assert (again, supplied["disk"]) == (right, 64)


def test_weights_are_known_by_their_contents(with_disk, llama, tmp_path):
    stored(with_disk)
    folder = shutil.copytree(llama[0], tmp_path / "copy")
    with with_disk(folder) as engine:
        assert ask(engine, PROMPTS[0])[1] == {"disk": 64}
    weights = folder / "model.safetensors"
    content = bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    assert ask(with_disk(folder), PROMPTS[0])[1] == {}


@pytest.mark.parametrize("fault", ["vanished", "full"])
def test_a_failing_disk_turns_itself_off_with_one_warning(with_disk, llama, tmp_path, monkeypatch, caplog, fault):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = with_disk()
    for prompt in PROMPTS[:3]:
        ask(engine, prompt)
    if fault == "full":
        monkeypatch.setattr(format.PageFiles, "replace", no_space)
    else:
        shutil.rmtree(tmp_path / "kv")
    assert [ask(engine, prompt)[0] for prompt in PROMPTS] == [greedy_tokens(llama[1], prompt, 6) for prompt in PROMPTS]
    assert caplog.text.count("disk tier") == 1
    assert engine.stats().tiers["disk"].capacity_bytes == 0


def test_a_reset_empties_every_tier_and_spares_other_files(with_disk, tmp_path):
    engine = with_disk()
    for prompt in PROMPTS[:3]:
        ask(engine, prompt)
    bystander = pages_in(tmp_path)[0].with_name("notes.txt")
    bystander.touch()
    engine.reset_prefix_cache()
    run(engine)
    assert [tier.used_bytes for tier in engine.stats().tiers.values()] == [0, 0, 0]
    assert (pages_in(tmp_path), bystander.exists()) == ([], True)
    assert [ask(engine, prompt)[1] for prompt in PROMPTS[2::-1]] == [{}] * 3


def test_a_second_server_on_the_folder_is_refused(with_disk):
    with_disk()
    with pytest.raises(StartupError, match="another server is using it"):
        with_disk()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_offloading_size": 1e6}, "--kv-offloading-size asks for"),
        ({"kv_offloading_size": 1e-9}, "at least one KV page"),
        ({"kv_disk_dir": "~nobody_at_all/kv", "kv_disk_size": 1}, "home folder"),
        ({"kv_disk_dir": "kv", "kv_disk_size": 1e308}, "--kv-disk-size must be"),
        ({"kv_disk_size": 1}, "need each other"),
        ({"kv_disk_dir": __file__, "kv_disk_size": 1}, "--kv-disk-dir: cannot use"),
    ],
)
def test_impossible_tiers_are_refused(start, settings, message):
    with pytest.raises(StartupError, match=message):
        start(**settings)


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("golden", sorted(STORED.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_pages_that_a_release_stored_still_hit(with_disk, tmp_path, golden, cold):
    """A folder is named for the commit that wrote it. Never redo one: a change that misses needs a migration."""
    shutil.copytree(golden / "kv", tmp_path / "kv")
    drop_from_cache(pages_in(tmp_path) if cold else [])
    engine = with_disk(golden / "model", dtype="auto", num_gpu_blocks_override=16, kv_offloading_size=0.001)
    prompt = list(range(3, 36))
    tokens, supplied = ask(engine, prompt, cache_salt="salt")
    assert supplied == {"disk": 32}
    assert tokens == ask(engine, prompt)[0]


def test_a_hung_disk_is_reported_and_a_reset_is_unfinished_meanwhile(with_disk, monkeypatch, caplog):
    engine, gate = with_disk(), threading.Event()
    monkeypatch.setattr(disk, "HUNG_SECONDS", 0.01)
    monkeypatch.setattr(format.PageFiles, "delete", lambda *_: gate.wait(60))
    engine.reset_prefix_cache()
    while engine.stats().tiers["disk"].up:
        engine.step()
    assert "has not answered" in caplog.text and engine.stats().tiers["disk"].reset == "running"
    gate.set()
    run(engine)
    assert (engine.stats().tiers["disk"].up, engine.stats().tiers["disk"].reset) == (True, "done")


@pytest.mark.parametrize("loss", ["none", "missing", "damaged"])
def test_a_folder_keeps_the_centers_that_name_its_pages(with_disk, tmp_path, other_machine, loss):
    """Without them, as an earlier release left it, it is still a hit on the machine that wrote it."""
    stored(with_disk, kv_cache_dtype="fp8")
    (centers,) = (tmp_path / "kv").rglob("centers-*")
    if loss == "none":
        other_machine()
    else:
        centers.unlink() if loss == "missing" else centers.write_bytes(b"\x7f" * centers.stat().st_size)
    assert ask(with_disk(kv_cache_dtype="fp8"), PROMPTS[0])[1] == {"disk": 64}
