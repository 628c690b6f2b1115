"""Images among a prompt's tokens, held to transformers' whole model."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

pytest.importorskip("PIL")
pytest.importorskip("psutil")

from pictures import SEEING, Seeing, file_of, picture
from spillgate.engine import EngineConfig, Request, RequestError, SamplingParams
from spillgate.engine.api import Image
from spillgate.engine.startup.capacity import MetaCpu, Planner
from spillgate.engine.vision.finding import NoImages, find_processor
from spillgate.engine.vision.tower import Tower
from tiny import run, tokens_in

pytestmark = pytest.mark.usefixtures("unchecked", "always_load")

SAMPLING = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0)
CAT, DOG, WIDE = picture(0), picture(1), picture(2, 72, 24)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda kind: Seeing(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def towers(monkeypatch):
    """The images that a tower was run on. It keeps none of its outputs but the last."""
    seen, compute = [], Tower.compute
    monkeypatch.setattr("spillgate.engine.vision.tower._KEPT_BYTES", 0)
    monkeypatch.setattr(Tower, "compute", lambda self, run: (seen.append(run.image.data), compute(self, run)))
    return seen


def request_for(model, name, content):
    prompt, placeholder = model.inputs(content)["input_ids"][0].tolist(), model.model.config.image_token_id
    places, images = [at for at, token in enumerate(prompt) if token == placeholder], []
    for each in (each for each in content if not isinstance(each, str)):
        alone = model.inputs([each])
        count = int((alone["input_ids"] == placeholder).sum())
        columns = int(alone["image_grid_thw"][0, 2]) // 2 if "image_grid_thw" in alone else 0
        images.append(Image(data=file_of(each), start=places[0], stop=places[count - 1] + 1, columns=columns))
        del places[:count]
    return Request(id=name, prompt=prompt, sampling=SAMPLING, images=tuple(images))


def assert_right(engine, model, *contents):
    """Returns how many tokens each tier supplied to the first."""
    outputs = run(engine, *(request_for(model, str(number), each) for number, each in enumerate(contents)))
    for number, content in enumerate(contents):
        reply = tokens_in(ours := outputs[str(number), 0])
        theirs = model.logprobs(content, reply)
        assert reply == theirs.argmax(-1).tolist()
        scores = torch.tensor([score.logprob for output in ours for score in output.logprobs])
        torch.testing.assert_close(scores, theirs.amax(-1), atol=2e-4, rtol=0)
    return outputs["0", 0][0].prefill.cached_by_tier


@pytest.mark.parametrize("kind", list(SEEING))
def test_through_chunks_hits_spill_and_drafts(start, seeing, towers, kind):
    if kind == "step3p7":
        pytest.importorskip("torchvision")
    model, text = seeing(kind), "the cat sat on the mat and one dog " * 3
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    engine = start(
        model.folder, kv_offloading_size=0.01, speculative_config=drafts, block_size=8, num_gpu_blocks_override=192
    )
    first = ["one ", CAT, text]
    assert_right(engine, model, first, ["one ", DOG, text], [text, WIDE, " and ", CAT], [DOG, WIDE])

    towers.clear()
    assert sum(assert_right(engine, model, first).values()) >= request_for(model, "", first).images[0].stop
    engine.sleep()  # which leaves only the host's pages
    assert assert_right(engine, model, first)["host"] and not towers


def test_a_hit_may_end_within_an_image_whose_tokens_see_each_other(start, seeing):
    model = seeing("gemma3")
    engine, content = start(model.folder, block_size=4, swa_bounded_replay=False), ["a", CAT]
    request = request_for(model, "", content)
    (image,) = request.images
    cut = replace(request, prompt=request.prompt[: image.stop], sampling=replace(SAMPLING, max_tokens=1))
    run(engine, cut)
    assert image.start < sum(assert_right(engine, model, content).values()) < image.stop


def test_the_towers_output_is_kept_for_one_salt_alone(start, seeing, towers):
    model = seeing("gemma3")
    engine = start(model.folder)
    for text, salt, runs in ("one", None, 1), ("and", None, 1), ("one", "another's", 2):
        run(engine, replace(request_for(model, "", [text, CAT]), cache_salt=salt))
        assert len(towers) == runs


def test_a_drafter_has_the_positions_that_images_leave(start, seeing):
    model = seeing("qwen3_vl")
    drafts = {"method": "draft_model", "model": str(model.folder), "num_speculative_tokens": 2}
    assert_right(engine := start(model.folder, speculative_config=drafts), model, [CAT, "one"])
    assert engine._runner.drafter._stages.inputs.shifts[:, 0].tolist() == [6 - 24] * 3  # its columns, less its tokens


def test_gemmas_published_names_load_without_a_word(start, seeing, tmp_path, capfd):
    model = seeing("gemma3")
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    older = {"language_model.": "language_model.model.", "vision_tower.": "vision_tower.vision_model."}
    tensors = model.model.model.state_dict()
    for ours, theirs in older.items():
        tensors = {name.replace(ours, theirs): each for name, each in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    capfd.readouterr()
    assert_right(start(tmp_path), model, [CAT])
    assert "Loading weights" not in capfd.readouterr().err


@pytest.mark.parametrize("axis", ["tensor", "pipeline"])
def test_ranks_are_sent_the_towers_output(start, seeing, followers, axis):
    model = seeing("qwen3_vl")
    assert_right(start(model.folder, **{f"{axis}_parallel_size": 2}), model, ["one ", CAT, " and ", WIDE])


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_images_rows_are_divided_unless_they_see_each_other(start, seeing, followers, kind):
    model = seeing(kind)
    content = ["one ", CAT, " and ", WIDE, "the cat sat on the mat and one dog " * 3]
    assert_right(start(model.folder, prefill_context_parallel_size=2), model, content)


def test_a_wrong_image_costs_only_its_request(start, seeing):
    model = seeing("idefics3")
    engine, good = start(model.folder), request_for(model, "good", [CAT])
    (image,) = good.images
    with pytest.raises(RequestError, match="does not fit the placeholders"):
        engine.add(replace(good, images=(replace(image, start=0, stop=1),)))
    wrong = {"damaged": replace(image, data=image.data[:200]), "short": replace(image, stop=image.stop - 1)}
    outputs = run(engine, good, *(replace(good, id=name, images=(each,)) for name, each in wrong.items()))
    assert "damaged" in outputs["damaged", 0][0].error and "placeholders" in outputs["short", 0][0].error
    assert outputs["good", 0][-1].finish_reason == "length"
    assert run(engine, replace(good, images=(wrong["damaged"],)))["good", 0][0].error, "its pages were not kept"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"language_model_only": True}, "for text alone"),
        ({"max_num_batched_tokens": 16}, "25 tokens are more than"),
        ({"hf_overrides": {"vision_config": {"num_attention_heads": 3}}}, "its tower"),
    ],
)
def test_a_model_that_can_take_no_images_still_takes_text(start, seeing, settings, reason):
    model = seeing("gemma3")
    engine = start(model.folder, **settings)
    assert "vision_tower" not in engine.info.memory and engine.generate([[5, 6]], SAMPLING)
    with pytest.raises(RequestError, match=reason):
        engine.add(request_for(model, "", [CAT]))


def test_a_model_that_pools_takes_no_images_rather_than_ignore_them(seeing):
    folder = seeing("qwen3_vl").folder
    with pytest.raises(NoImages, match="only text is embedded"):
        find_processor(EngineConfig(model=str(folder), runner="pooling"), folder)


def test_the_tower_is_counted_as_weights_are(start, seeing):
    folder, memory = seeing("gemma3").folder, 2**30
    config = EngineConfig(model=str(folder), dtype="float32", kv_offloading_size=0)
    whole, text = (
        Planner(each, MetaCpu(memory), memory).plan(None, "auto").formats[0].memory
        for each in (config, replace(config, language_model_only=True))
    )
    assert whole["vision_tower"] == start(folder).info.memory["vision_tower"]
    assert 0 <= text["kv_cache"] - whole["kv_cache"] <= whole["vision_tower"] + 2**20
