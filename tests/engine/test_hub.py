"""Models by name, from a mirror that lists no folders."""

import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants

from mirror import NAME, run_mirror
from spillgate.engine import EngineConfig, StartupError
from spillgate.engine.checkpoints import hub, remote
from spillgate.engine.startup.capacity import MetaCpu, Planner
from spillgate.engine.startup.loading import fetch_description

SHARDS = ["model-1.safetensors", "model-2.safetensors"]


@pytest.fixture
def mirror(monkeypatch):
    with run_mirror() as mirror:
        monkeypatch.setattr(constants, "ENDPOINT", mirror.url)
        template = mirror.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's tries
        yield mirror


@pytest.fixture
def publish(mirror, tmp_path):
    def publish(version, weights=SHARDS, index=SHARDS):
        (folder := tmp_path / version).mkdir()
        (folder / "config.json").write_text(f'{{"version": "{version}"}}')
        for name in [*weights, "pytorch_model.bin"]:
            (folder / name).write_text(f"{version} {name}")
        if index:
            entries = ", ".join(f'"{number}": "{name}"' for number, name in enumerate(index))
            (folder / "model.safetensors.index.json").write_text(f'{{"weight_map": {{{entries}}}}}')
        return mirror.publish(folder)

    return publish


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Forgets what is kept in memory, and gives the settings."""

    def forget(**settings):
        monkeypatch.setattr(hub, "_snapshots", {})
        return EngineConfig(model=NAME, download_dir=str(tmp_path / "cache"), **settings)

    return forget


def versions(config):
    described = hub.read_json(fetch_description(config) / "config.json")["version"]
    return [described, *(path.read_text().split()[0] for path in hub.fetch_weights(config.source))]


def test_the_index_names_the_shards_and_they_come_side_by_side(mirror, publish, new_process):
    publish("a")
    together = threading.Barrier(2, timeout=60)
    mirror.before_reply = lambda _, name: name in SHARDS and together.wait() and None
    assert versions(new_process()) == ["a"] * 3
    assert not together.broken and "pytorch_model.bin" not in {name for _, name in mirror.asked}


def test_an_adapter_on_the_hub_stands_for_its_base_but_keeps_its_tokenizer(mirror, new_process, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_config.json").write_text(f'{{"base_model_name_or_path": "{tmp_path}"}}')
    (folder / "adapter_model.safetensors").write_text("weights")
    mirror.publish(folder)
    config = new_process()
    assert config.source.name == config.tokenizer_source.name == str(tmp_path)
    assert (hub.fetch_adapter(NAME, config.source) / "adapter_model.safetensors").read_text() == "weights"
    (folder / "tokenizer.json").write_text("{}")
    mirror.publish(folder)
    assert new_process().tokenizer_source.name == NAME


def test_an_index_that_was_left_over_is_passed_by(publish, new_process):
    publish("a", weights=["model.safetensors"])
    assert [path.read_text() for path in hub.fetch_weights(new_process().source)] == ["a model.safetensors"]


def test_a_commit_in_the_middle_of_a_start_is_not_mixed_in(publish, new_process):
    first, config = publish("a"), new_process()
    fetch_description(config)
    publish("b")
    assert versions(config) == ["a"] * 3
    assert versions(new_process()) == ["b"] * 3
    assert versions(new_process(revision=first)) == ["a"] * 3


def test_the_small_files_of_a_new_commit_leave_the_old_one_for_offline_starts(publish, new_process, monkeypatch):
    publish("a")
    versions(new_process())
    publish("b")
    fetch_description(new_process())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert versions(new_process()) == ["a"] * 3
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    versions(new_process())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert versions(new_process()) == ["b"] * 3


@pytest.mark.parametrize("fault", ["silent", "failing"])
def test_a_cached_model_asks_a_sick_hub_only_once(mirror, publish, new_process, monkeypatch, fault):
    publish("a")
    versions(new_process())
    over = threading.Event()
    mirror.asked.clear()
    mirror.before_reply = lambda *_: 503 if fault == "failing" or over.wait() else None
    monkeypatch.setattr(hub, "_PATIENCE", 0.5)
    assert versions(new_process()) == ["a"] * 3
    assert len(mirror.asked) <= 1
    over.set()


def test_opening_the_files_again_asks_nothing(mirror, publish, new_process):
    publish("a", weights=["model.safetensors"], index=None)
    versions(config := new_process())
    mirror.asked.clear()
    assert versions(config) == ["a"] * 2 and not mirror.asked


def test_a_dropped_download_names_its_file_and_the_next_start_finishes_it(mirror, publish, new_process):
    publish("a")
    mirror.cut_short.add(SHARDS[1])
    with pytest.raises(StartupError, match=f"cannot get {SHARDS[1]} of {NAME}: .* did not answer in full"):
        versions(new_process())
    mirror.before_reply = lambda *_: 503
    with pytest.raises(StartupError, match=r"cannot get the weights of .* answered 503"):
        versions(new_process())
    mirror.cut_short.clear()
    mirror.before_reply = lambda *_: None
    assert versions(new_process()) == ["a"] * 3


def test_a_name_that_the_hub_lacks_is_refused(mirror, new_process):
    with pytest.raises(StartupError, match=f"cannot get the model {NAME}: .*check the name"):
        fetch_description(new_process())


def test_a_token_opens_a_private_model_and_is_never_shown(mirror, publish, new_process):
    publish("a")
    mirror.token = "hf_secret"
    with pytest.raises(StartupError) as refusal:
        versions(new_process(hf_token="hf_secret_of_another"))
    config = new_process(hf_token="hf_secret\n")
    assert versions(config) == ["a"] * 3
    with pytest.raises(StartupError, match="one word") as split:
        new_process(hf_token="hf_secret\nmore")
    assert "hf_secret" not in repr([refusal.value, split.value, config, config.source, hub.resolve(config.source)])


def test_the_tokenizer_may_come_from_another_commit(publish, new_process):
    old, new = publish("a"), publish("b")
    config = new_process(tokenizer_revision=old)
    assert [hub.resolve(each).commit for each in (config.source, config.tokenizer_source)] == [new, old]


def test_overrides_leave_the_cached_files_alone(publish, new_process, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    publish("a")
    assert versions(new_process(hf_overrides={"version": "mine"})) == ["mine", "a", "a"]
    assert versions(new_process()) == ["a"] * 3


GGUF = Path(__file__).parent / "published" / "gguf"


@pytest.fixture
def publish_gguf(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(remote, "_AT_A_TIME", 1000)

    def publish_gguf(files):
        for name, fixture in files.items():
            (path := tmp_path / "published" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(GGUF / fixture, path)
        mirror.publish(tmp_path / "published")

    return publish_gguf


def test_a_gguf_is_planned_from_its_headers_and_then_downloaded(mirror, publish_gguf, new_process, start, unchecked):
    parts = {f"Q4_0/any-Q4_0-0000{part}-of-00002.gguf": f"llama-0000{part}-of-00002.gguf" for part in (1, 2)}
    publish_gguf(parts | {"any-Q8_0.gguf": "qwen3.gguf"})
    mirror.lists = mirror.takes_ranges = True
    config = replace(new_process(), model=f"{NAME}:q4_0", dtype="float32")
    weights = Planner(config, MetaCpu(2**33), 2**33).plan(None, "auto").weights
    assert not mirror.downloaded
    assert start(config.model, download_dir=config.download_dir).info.memory["weights"] == weights
    assert sorted(mirror.downloaded) == list(parts)
    with pytest.raises(StartupError, match=r"no GGUF for Q5_0; .* any-Q8_0.gguf"):
        fetch_description(replace(config, model=f"{NAME}:Q5_0"))

    mirror.before_reply, _ = lambda *_: 500, new_process()
    assert [path.exists() for path in hub.fetch_weights(config.source)] == [True, True]
    with pytest.raises(StartupError, match="answered 500"):
        fetch_description(replace(config, model=f"{NAME}:Q8_0"))


@pytest.mark.parametrize("suffix", [":Q4_K_M", ":", ":tiny.Q4_K_M.gguf", "/tiny.Q4_K_M.gguf"])
def test_a_gguf_comes_from_a_mirror_that_has_no_lists_or_ranges(suffix, mirror, publish_gguf, new_process):
    publish_gguf({"tiny.Q4_K_M.gguf": "phi3.gguf"})
    config = replace(new_process(), model=NAME + suffix)
    rope = hub.read_json(fetch_description(config) / "config.json")["rope_parameters"]
    assert rope["long_factor"] == [2, 3] * 3 and not mirror.downloaded
    assert [path.name for path in hub.fetch_weights(config.source)] == mirror.downloaded == ["tiny.Q4_K_M.gguf"]


def test_what_a_plan_refuses_is_not_downloaded(mirror, llama, new_process, start, unchecked, tmp_path):
    shutil.copytree(llama[0], folder := tmp_path / "vast")
    (folder / "config.json").write_text(json.dumps(hub.read_json(folder / "config.json") | {"vocab_size": 2**34}))
    mirror.publish(folder)
    with pytest.raises(StartupError, match="the weights need"):
        start(NAME, download_dir=new_process().download_dir)
    assert "config.json" in mirror.downloaded and "model.safetensors" not in mirror.downloaded
