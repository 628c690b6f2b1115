"""The whole engine on interpreted Triton kernels, under a GPU's rules."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

import paper_flashinfer
from deepseek_v4 import save_v41
from spillgate.engine import Engine, EngineConfig, SamplingParams, StartupError
from spillgate.engine.devices.arena import Arena, ArenaError
from spillgate.engine.runner.inputs import Inputs
from spillgate.engine.runner.stages import Stages
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.kernels.checks import CHECKS, Rig
from spillgate.kernels.cuda.attention import Card
from spillgate.kernels.cuda.triton_backend import TritonKernels
from spillgate.kernels.shapes import Shapes
from strict import GpuRuleError, StrictDevice, tensors_in
from tiny import greedy_tokens, random_prompt, save_tiny_model

pytestmark = pytest.mark.usefixtures("interpreted")

PROMPTS = [random_prompt(0, 9), random_prompt(1, 2)]
GREEDY = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)


@pytest.fixture
def start(qwen, monkeypatch):
    """Starts an engine on a strict device. Interpreting is slow, so a test pays only for the start-up that it needs."""
    engines = []

    def start(model=qwen[0], checks=(), warm_up=False, separate_memory=None, prepare=lambda device: None, **settings):
        device = StrictDevice(monkeypatch, separate_memory=not checks if separate_memory is None else separate_memory)
        device.tuning = replace(device.tuning, reserve=int(warm_up))
        prepare(device)
        monkeypatch.setattr("spillgate.engine.startup.launch.open_device", lambda _: device)
        monkeypatch.setattr("spillgate.engine.startup.backends.CHECKS", checks)
        monkeypatch.setattr(TritonKernels, "specializes", False)  # its checks take memory that this device cannot see
        limits = {"max_num_seqs": 2, "max_num_batched_tokens": 6, "num_gpu_blocks_override": 16, "block_size": 4}
        defaults = {"attention_backend": "triton", "dtype": "float32", **limits}
        engines.append(Engine(EngineConfig(model=str(model), **defaults | settings)))
        return engines[-1], device

    yield start
    for engine in engines:
        engine.close()


def expected(qwen):
    return [greedy_tokens(qwen[1], prompt, GREEDY.max_tokens) for prompt in PROMPTS]


def test_the_engine_gives_the_reference_tokens_after_rehearsing_and_recording(start, qwen):
    sampling = replace(GREEDY, temperature=1.5, top_k=20, top_p=0.8, repetition_penalty=1.3, seed=4, prompt_logprobs=1)
    with Engine(EngineConfig(model=str(qwen[0]), attention_backend="reference", dtype="float32")) as reference:
        sampled = reference.generate([random_prompt(2, 3)], sampling)

    engine, device = start(warm_up=True)
    replays = device.replays
    assert engine.generate(PROMPTS, GREEDY) == expected(qwen)
    assert engine.generate([random_prompt(2, 3)], sampling) == sampled
    stats = engine.stats()
    assert stats.eager_steps and stats.replayed_steps and stats.padding_tokens and device.replays > replays


def test_experts_keep_the_rules_too(start, tmp_path):
    model = save_tiny_model(tmp_path, "granitemoe", num_hidden_layers=1, num_local_experts=3, embedding_multiplier=3.0)
    assert start(tmp_path)[0].generate(PROMPTS, GREEDY) == expected((tmp_path, model))


def test_so_does_a_cache_of_experts_over_pinned_memory(start, tmp_path, monkeypatch):
    def with_host(device):
        device.tuning = replace(device.tuning, host_tier_share=0.3)

    monkeypatch.setattr("spillgate.engine.startup.backends.SLOT_CHECKS", {})
    model = save_tiny_model(tmp_path, "granitemoe", num_local_experts=3, num_experts_per_tok=1)
    engine, _ = start(tmp_path, prepare=with_host, cpu_offload_gb=1, kv_offloading_size=0, max_num_batched_tokens=2)
    assert engine.generate(PROMPTS[1:], GREEDY) == [greedy_tokens(model, PROMPTS[1], GREEDY.max_tokens)]
    stats = engine.stats()
    assert stats.experts.slots == 2 < stats.experts.loads and stats.experts.on_host == 6 and not stats.eager_steps


def test_transformers_modules_are_captured_too(start, tmp_path):
    model = save_tiny_model(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=3)
    settings = {"separate_memory": False, "model_impl": "transformers", "max_model_len": 12}
    engine, device = start(tmp_path, prepare=lambda device: setattr(device, "allows_torch", True), **settings)
    assert engine.generate(PROMPTS, GREEDY) == expected((tmp_path, model))
    assert engine.stats().replayed_steps and device.replays


def test_flashinfer_serves_the_real_runner_after_the_trial_one(start, qwen, monkeypatch):
    modules = []

    def prepare(device):
        modules.append(paper_flashinfer.install(monkeypatch, device.launch))
        from spillgate.kernels.cuda import flashinfer_backend

        card = Card(4, 90)
        monkeypatch.setattr(
            flashinfer_backend, "load", lambda _, shapes: flashinfer_backend.FlashInferKernels(shapes, card)
        )
        monkeypatch.setattr(flashinfer_backend, "LONGEST_DECODE", 1)

    engine, _ = start(
        warm_up=True, separate_memory=False, prepare=prepare, attention_backend="flashinfer", dtype="float16"
    )
    plans = modules[0].plans
    plans.clear()
    assert engine.generate(PROMPTS, GREEDY) == expected(qwen)
    stats, replayed = engine.stats(), [plan.runs for plan in plans if plan.graph]
    assert stats.eager_steps and replayed and all(set(runs) == {1} for runs in replayed)
    engine.generate([random_prompt(3, 3)], replace(GREEDY, max_tokens=1))  # a short prompt is Triton's recording
    assert engine.stats().replayed_steps == stats.replayed_steps + 1 and sum(plan.graph for plan in plans) == len(
        replayed
    )


@pytest.mark.parametrize("name", ["eagle3", "dspark"])
def test_drafters_keep_the_rules_too(start, drafters, monkeypatch, name):
    proposed, propose = [], Sequence.propose
    monkeypatch.setattr(Sequence, "propose", lambda *args: (proposed.append(args[1]), propose(*args)))
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 3}
    engine, _ = start(**drafters.settings(name, length=2), **limits)
    prompt, head = drafters.texts[0, 8:11].tolist(), drafters.head(name)
    right = greedy_tokens(drafters.target, prompt, 4)
    assert engine.generate([prompt], replace(GREEDY, max_tokens=4)) == [right]
    assert proposed[0] == head.draft(prompt + right[:1], 2)


@pytest.mark.parametrize("family", ["llama", "glm_moe_dsa"])
def test_a_context_larger_than_the_pool_keeps_the_rules_too(start, tmp_path, family, monkeypatch):
    monkeypatch.setattr("spillgate.kernels.checks.sparse.needed", lambda _: [])
    monkeypatch.setattr("spillgate.engine.startup.calibration.CHUNK", 4)
    indexed = {"indexer_types": ["full", "shared"], "index_topk": 3, "first_k_dense_replace": 2}
    save_tiny_model(tmp_path, family, **indexed if family != "llama" else {"num_hidden_layers": 1})
    settings = {"sparse_attention_tokens": 3 if family == "llama" else None, "max_model_len": 24, "block_size": 2}
    prompt, sampling = random_prompt(0, 14), replace(GREEDY, max_tokens=4)
    with Engine(EngineConfig(model=str(tmp_path), device="cpu", dtype="float32", **settings)) as native:
        right = native.generate([prompt], sampling)

    settings |= {"hisparse_config": {"device_buffer_size": 4}, "kv_offloading_size": 0.001, "max_num_seqs": 1}
    engine, device = start(tmp_path, **settings, num_gpu_blocks_override=6, prepare=_record_only_decodes)
    assert engine.generate([prompt], sampling) == right
    assert device.replays and engine.stats().eager_steps and engine.stats().hisparse.cache_misses


def test_compressed_attention_and_a_prompts_tail_keep_the_rules_too(start, tmp_path, monkeypatch):
    monkeypatch.setattr("spillgate.engine.startup.backends._checked", lambda kernels, *_: kernels)
    layers = {"num_hidden_layers": 2, "compress_ratios": [2, 2], "kv_source_layer_ids": [0], "sliding_window": 2}
    layers |= {"index_source_layer_ids": [0], "candidate_source_layer_id": -1, "index_topk": 2}
    oracle, prompt = save_v41(tmp_path, **layers, n_routed_experts=2, hc_sinkhorn_iters=2), random_prompt(0, 7)
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "max_model_len": 12, "block_size": 2}
    engine, device = start(tmp_path, **limits, prepare=_record_only_decodes)
    (tokens,) = engine.generate([prompt], replace(GREEDY, max_tokens=2))
    assert tokens == oracle(prompt + tokens[:1])[-2:].argmax(1).tolist()
    assert device.replays and engine.stats().eager_steps


def _record_only_decodes(device):
    device.tuning = replace(device.tuning, largest_recording=1)


def test_a_host_sync_is_caught(start, monkeypatch):
    linear = TritonKernels.linear
    monkeypatch.setattr(
        TritonKernels,
        "linear",
        lambda self, out, x, *rest: linear(self, out[: int(rest[2])], x[: int(rest[2])], *rest),
    )
    with pytest.raises(StartupError, match="makes the host wait"):
        start(checks=["replay"])


def test_a_baked_in_python_value_is_caught(start, monkeypatch):
    linear = TritonKernels.linear

    def on_planned_rows(self, out, x, *rest):
        linear(self, out[: self.planned], x[: self.planned], *rest)

    monkeypatch.setattr(TritonKernels, "prepare_attention", lambda self, p: setattr(self, "planned", p.row_starts[-1]))
    monkeypatch.setattr(TritonKernels, "linear", on_planned_rows)
    with pytest.raises(StartupError, match="MismatchError: replay"):
        start(checks=["replay"])


def test_a_reallocated_input_is_caught(start, qwen):
    engine, device = start()
    stages = engine._runner._stages
    stages.inputs = Inputs(stages.layout, Arena(device.allocate(engine.info.memory["buffers"])))
    engine._runner._staging = cycle([engine._runner._new_staging() for _ in range(2)])
    assert engine.generate(PROMPTS[1:], GREEDY) != expected(qwen)[1:]


def test_a_leaked_borrow_is_caught(start, monkeypatch):
    engine, _ = start(enforce_eager=True)
    kept, gated_silu = [], TritonKernels.gated_silu
    monkeypatch.setattr(TritonKernels, "gated_silu", lambda *args: kept.append(args) or gated_silu(*args))
    with pytest.raises(ArenaError, match="still alive"):
        engine.generate(PROMPTS[1:], GREEDY)


def test_a_tensor_left_on_the_host_is_caught(start, monkeypatch):
    construct = Stages.__init__

    def with_a_host_table(self, *args):
        construct(self, *args)
        self.slot_table = torch.zeros_like(self.slot_table)

    monkeypatch.setattr(Stages, "__init__", with_a_host_table)
    with pytest.raises(GpuRuleError, match="host memory"):
        start()


class OneDevice(TorchDispatchMode):
    """The meta device stands in for a GPU: only a copy may have tensors on both sides."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros_like(args[0], device="cpu")
        assert op is torch.ops.aten.copy_.default or len({each.device for each in tensors_in(args, kwargs)}) <= 1, op
        return op(*args, **kwargs)


@pytest.mark.parametrize("name", CHECKS)
def test_the_start_up_checks_put_every_input_on_the_device(name, monkeypatch):
    devices = set()
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda *args, **_: devices.update(t.device for t in tensors_in(args))
    )
    shapes = Shapes(
        dtype=torch.bfloat16, inputs=64, outputs=64, heads=4, kv_heads=2, head_size=64, vocab_size=99, page_size=16
    )
    meta = torch.device("meta")
    with OneDevice():
        CHECKS[name](
            Rig(
                TritonKernels(2, Card(4, 90, False)),
                shapes,
                shapes.dtype,
                meta,
                lambda kernels, step: lambda: step(kernels),
            )
        )
    assert devices == {meta}
