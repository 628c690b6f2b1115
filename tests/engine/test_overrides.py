"""--hf-overrides."""

import json
import shutil

import pytest
from huggingface_hub import constants
from transformers import AutoConfig

from spillgate.engine import EngineConfig, StartupError
from spillgate.engine.checkpoints.overrides import overridden
from spillgate.engine.startup.capacity import Planner, meta_device
from spillgate.engine.startup.loading import fetch_description
from tiny import ask, prompt_scores, random_prompt

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.mark.parametrize(
    "stored", [{"rope_theta": 7.0, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 7.0}}]
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 7.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 7.0}),
        ({"rope_parameters": YARN | {"rope_theta": 9.0}}, YARN | {"rope_theta": 9.0}),
        ({"rope_theta": 9.0}, LINEAR | {"rope_theta": 9.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 7.0}),
    ],
)
def test_either_spelling_of_rope_overrides_either(stored, overrides, expected):
    assert AutoConfig.for_model("llama", **overridden(stored, overrides)).rope_parameters == expected


def test_one_rope_cannot_stand_for_those_of_several_kinds_of_layer():
    with pytest.raises(StartupError, match="a RoPE for each of full_attention"):
        overridden({"rope_parameters": {"full_attention": LINEAR}}, {"rope_theta": 9.0})


def test_nested_models_are_merged_and_other_values_replaced():
    stored = {"model_type": "a", "text_config": {"model_type": "b", "x": 1, "y": 1}, "quantization_config": {"x": 1}}
    edited = overridden(stored, {"model_type": "c", "x": 2, "text_config": {"z": 3}, "quantization_config": {"y": 2}})
    assert edited["text_config"] == {"model_type": "b", "x": 2, "y": 1, "z": 3}
    assert (edited["model_type"], edited["quantization_config"]) == ("c", {"y": 2})


def test_a_read_only_cache_is_no_obstacle(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "assets").touch()
    folder = fetch_description(EngineConfig(model=str(llama[0]), hf_overrides={"note": "read-only"}))
    assert json.loads((folder / "config.json").read_text())["note"] == "read-only"


@pytest.mark.usefixtures("unchecked", "always_load")
def test_overrides_are_as_an_edited_file_and_share_no_page_with_the_plain_model(llama, start, tmp_path):
    copy = shutil.copytree(llama[0], tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    config["rope_parameters"] |= YARN
    (copy / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    overrides, prompt = {"rope_scaling": YARN, "max_position_embeddings": 64}, random_prompt(0, 70)

    def reply(*model, **settings):
        with start(*model, kv_disk_dir=str(tmp_path / "kv"), kv_disk_size=1, **settings) as engine:
            hits = sum(ask(engine, prompt)[1].values())
            return hits, prompt_scores(engine, prompt).tolist(), engine.info.max_model_len

    plain, first, again = reply(), reply(hf_overrides=overrides), reply(hf_overrides=overrides)
    assert [plain[0], first[0], again[0]] == [0, 0, 64]
    assert plain[1] != first[1] and first[1:] == reply(copy)[1:]
    settings = EngineConfig(model=str(llama[0]), hf_overrides=overrides)
    assert Planner(settings, meta_device("cpu", 2**33), 2**30).plan(None).context == first[2] == 1024
