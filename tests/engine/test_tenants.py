"""Several models within one budget of bytes."""

import random
from contextlib import ExitStack
from dataclasses import replace

import pytest

from lora import projections, write_adapter
from spillgate.engine import EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.devices.base import Device
from spillgate.engine.tenants import open_engines
from tiny import GREEDY, ask, random_prompt, run, save_tiny_model, tokens_in

pytestmark = pytest.mark.usefixtures("always_load", "unchecked")

SMALL = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 128}
PROMPT = random_prompt(0, 67)
FAMILIES = "llama", "gemma3", "qwen3_next"  # pages, windows and states


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = [tmp_path_factory.mktemp(family) for family in FAMILIES]
    for folder, family in zip(made, FAMILIES, strict=True):
        save_tiny_model(folder, family)
    return made


@pytest.fixture
def share(monkeypatch, tmp_path):
    monkeypatch.setattr(Device, "granule", 4096)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with ExitStack() as stack:

        def share(folders, **settings):
            settings = SMALL | {"kv_offloading_size": 0.01} | settings
            configs = [EngineConfig(model=str(each), **settings) for each in folders]
            tenants = stack.enter_context(open_engines(configs, 1 << 28))
            return tenants, tenants[0]._budget

        yield share


def squeeze(tenants, more=0):
    """Leaves the budget that the neediest takes for its longest request, and `more` bytes."""
    budget, needs = tenants[0]._budget, {}
    for each in tenants:
        each.sleep()
        needs[each] = sum(part.nbytes for part in each.parts)
    kv = {each: each.kv.slabs_to_admit(each.engine.scheduler.cache.groups, 128) for each in tenants if each.kv}
    room = max(needs[each] + each.kv.bytes_for(slabs) for each, slabs in kv.items()) + more
    budget.capacity = budget.set_aside + room
    for each in kv:
        each.kv.limit(room - needs[each])


def request(name, prompt, tokens):
    return Request(id=name, prompt=prompt, sampling=replace(GREEDY, max_tokens=tokens))


@pytest.mark.parametrize("more", [0, 1_000_000], ids=["one at a time", "side by side"])
def test_any_traffic_gets_each_models_own_tokens_within_the_budget(share, folders, more):
    tenants, budget = share(folders)
    rng, asked = random.Random(more), []
    for number in range(45):
        prompt = random_prompt(rng.randrange(12), 90)[: rng.randint(1, 90)]
        asked.append((rng.randrange(3), request(str(number), prompt, rng.randint(1, 30))))
    right = {each.id: tokens_in(run(tenants[model], each)[each.id, 0]) for model, each in asked}
    for tenant in tenants:
        tenant.reset_prefix_cache()
    squeeze(tenants, more)
    assert not any(each.held for each in tenants)

    got = {}
    while asked or any(each.busy for each in tenants):
        if asked and rng.random() < 0.3:
            model, each = asked.pop()
            tenants[model].add(each)
            if rng.random() < 0.1:
                tenants[model].abort(each.id)
                del right[each.id]
        for output in (output for each in tenants if each.busy for output in each.step()):
            got.setdefault(output.request_id, []).extend(output.token_ids)
        assert budget.free >= 0
    assert got == right
    assert all(each.stats().kv_usage == 0 for each in tenants)
    assert sum(each.stats().residency.loads for each in tenants) > 3


def test_an_evicted_model_comes_back_with_its_conversation(share, folders, tmp_path):
    pytest.importorskip("embedders").save("bert", tmp_path / "embedder")
    (chat, other, embedder), _ = share([*folders[:2], tmp_path / "embedder"], max_model_len=None)
    squeeze([chat, other, embedder])
    pooling = Request(id="", prompt=[5, 6, 7], sampling=SamplingParams(max_tokens=0))
    (tokens, _), vector = ask(chat, PROMPT), run(embedder, pooling)["", 0][0].pooled
    ask(other, PROMPT)
    assert not chat.stats().residency.is_whole
    assert ask(chat, PROMPT) == (tokens, {"host": 64})
    assert run(embedder, pooling)["", 0][0].pooled == vector


def test_an_adapter_takes_its_room_from_the_budget_and_leaves_with_its_model(share, folders, tmp_path):
    (tuned, other), _ = share(folders[:1] * 2, enable_lora=True)
    adapter = write_adapter(tmp_path / "adapter", projections(folders[0]), rank=8)
    tokens, _ = ask(tuned, PROMPT, adapter=adapter)
    pages = tuned.stats().adapters.resident_bytes
    squeeze([tuned, other], pages)
    assert ask(other, PROMPT)[0] != tokens
    assert not tuned.stats().adapters.resident
    assert ask(tuned, PROMPT, adapter=adapter) == (tokens, {"host": 64})
    assert tuned.stats().adapters.loads == {"file": 1, "host": 1}


def test_only_as_much_leaves_as_a_busy_models_kv_needs(share, folders):
    (idle, busy), budget = share(folders[:1] * 2)
    ask(busy, PROMPT[:5])
    budget.capacity -= budget.free
    before, kv = idle.held, busy.kv.held
    run(busy, *(request(str(seed), random_prompt(seed, 100), 9) for seed in range(4)))
    assert busy.kv.held > kv and not busy.stats().preemptions
    assert idle.held > 0 and 0 <= (before - idle.held) - (busy.kv.held - kv) < Device.granule


def test_a_stream_outlasts_a_model_that_needs_its_place_and_newcomers_do_not(share, folders):
    (first, second), _ = share(folders[:1] * 2)
    squeeze([first, second])
    first.add(request("stream", PROMPT, 30))
    while not first.step():
        pass
    second.add(request("waiting", PROMPT, 2))
    second.step()
    first.add(request("newcomer", PROMPT, 2))
    ended = []
    while first.busy or second.busy:
        ended += [output.request_id for each in (first, second) for output in each.step() if output.finish_reason]
    assert ended == ["stream", "waiting", "newcomer"]
    assert not first.stats().preemptions


def test_a_busy_model_gives_up_cached_pages_without_ending_its_stream(share, folders):
    (first, second), budget = share(folders[:1] * 2)
    right = tokens_in(run(second, request("", PROMPT, 60))["", 0])
    second.sleep()
    for seed in range(1, 2 * second.lacking // (7 * first.kv.slabs.size) + 2):
        ask(first, random_prompt(seed, 112))
    budget.capacity -= budget.free
    first.add(request("stream", PROMPT, 60))
    outputs = first.step() + first.step() + first.step()
    second.add(request("other", PROMPT, 1))
    assert tokens_in(run(second)["other", 0]) == right[:1]
    assert first.stats().residency.is_whole
    assert tokens_in(outputs + run(first)["stream", 0]) == right


def test_weights_come_from_the_checkpoint_if_their_copy_is_damaged_and_else_fail_their_own_requests(share, tmp_path):
    made = [tmp_path / name for name in "ab"]
    for folder in made:
        save_tiny_model(folder)
    (first, second), _ = share(made)
    squeeze([first, second])
    tokens, _ = ask(first, PROMPT)
    for is_there in True, False:
        ask(second, PROMPT)
        first.parts[-1]._file.truncate(0)
        if is_there:
            assert ask(first, PROMPT)[0] == tokens
    (made[0] / "model.safetensors").rename(tmp_path / "aside")
    (failure,) = run(first, request("", PROMPT, 1))["", 0]
    assert failure.finish_reason == "error" and "cannot be loaded again" in failure.error
    assert len(ask(second, PROMPT)[0]) == 6
    (tmp_path / "aside").rename(made[0] / "model.safetensors")
    assert ask(first, PROMPT)[0] == tokens


def test_copies_of_one_model_have_disk_tiers_of_their_own(share, folders, tmp_path):
    tenants, _ = share(folders[:1] * 3, kv_disk_dir=str(tmp_path / "disk"), kv_disk_size=0.03)
    assert [each.stats().tiers["disk"].up for each in tenants] == [True] * 3
    assert len(list((tmp_path / "disk").glob("model-*"))) == 2


def test_a_model_that_can_never_fit_is_named(folders):
    with pytest.raises(StartupError, match=rf"{folders[0]}: .*--memory-budget"), ExitStack() as stack:
        stack.enter_context(open_engines([EngineConfig(model=str(folders[0]), kv_offloading_size=0, **SMALL)], 200_000))
