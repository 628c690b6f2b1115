"""What Triton's compiler makes of the kernels, for GPUs that are not here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from deepseek_v4 import save_v4, save_v41
from tiny import save_tiny_model

pytest.importorskip("triton")

SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one block can have
TARGETS = [
    *(("Qwen3-4B", "bfloat16", sm) for sm in SHARED_MEMORY_KIB),
    ("Qwen2.5-7B", "float16", 86),
    ("SmolLM2-360M", "bfloat16", 89),
    ("wide-heads", "bfloat16", 86),
]
FORMAT_TARGETS = [("Qwen3-4B", "nvfp4", 90), ("Qwen3-4B", "mxfp8", 80), ("SmolLM2-360M", "k8v4", 86)]
SPARSE_TARGETS = [("DeepSeek-V3.2", "auto", 90), ("DeepSeek-V3", "nvfp4", 86), ("Qwen3-4B", "fp8", 80)]
FAMILY_TARGETS = {("Qwen3-Next-80B", 90): "_scan", ("gpt-oss-20b", 86): "_multiply", ("Gemma-4-26B-A4B", 86): "_attend"}
PRODUCT_TARGETS = [("bfloat16", 90), ("float16", 120)]
KERNELS = {"embed", "gather", "add_rms_norm", "gated_silu", "rope_and_cache", "_attend", "_merge"}
KERNELS |= {"apply_token_mask", "_survey", "_pick", "_summarize", "_report"}
ROTATING = {"rope_and_cache", "store_latent", "attend_gathered", "store_index", "score_index"}
ROTATING |= {"store_rows", "score_entries", "attend_compressed", "join_parts"}


@pytest.fixture(scope="module")
def dry_gpu():
    command = [sys.executable, Path(__file__).parents[1] / "support" / "dry_gpu.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TRITON_INTERPRET": "0"}, **pipes) as process:

        def ask(*arguments):
            print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
            found = json.loads(process.stdout.readline())
            assert found is not None, "stderr has the cause"
            return found

        yield ask


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: "-".join(map(str, target)))
def test_every_kernel_fits(dry_gpu, target):
    kernels = dry_gpu("compile", *target)
    assert {kernel["kernel"] for kernel in kernels} == KERNELS | {"put_tokens", "spread"}
    assert_within_limits(kernels)


@pytest.mark.parametrize("target", FORMAT_TARGETS, ids=lambda target: "-".join(map(str, target)))
def test_every_encoding_fits(dry_gpu, target):
    kernels = dry_gpu("format", *target)
    assert [kernel["kernel"] for kernel in kernels] == ["rope_and_cache", "_attend", "_attend"]
    assert_within_limits(kernels)


@pytest.mark.parametrize("target", SPARSE_TARGETS, ids=lambda target: "-".join(map(str, target)))
def test_latent_and_sparse_attention_fit(dry_gpu, target):
    kernels = dry_gpu("sparse", *target)
    assert any(kernel["kernel"] == "attend_gathered" and kernel["wide_prefetches"] for kernel in kernels)
    assert_within_limits(kernels)


def test_attention_over_a_stripe_fits(dry_gpu):
    kernels = dry_gpu("stripes", "Qwen3-4B", 90)
    assert {kernel["kernel"] for kernel in kernels} == {"rope_and_cache", "_attend", "_merge", "merge_stripes"}
    assert_within_limits(kernels)


@pytest.mark.parametrize("target", FAMILY_TARGETS, ids=lambda target: "-".join(map(str, target)))
def test_windows_and_recurrence_fit(dry_gpu, target):
    kernels = dry_gpu("family", *target)
    assert any(kernel["kernel"] == FAMILY_TARGETS[target] and kernel["tensor_cores"] for kernel in kernels)
    assert_within_limits(kernels)


@pytest.mark.parametrize("sm", [90, 100])
@pytest.mark.parametrize("model", ["DeepSeek-V4-Flash", "DeepSeek-V4.1-Flash"])
def test_compressed_attention_and_streams_fit(dry_gpu, model, sm):
    kernels = dry_gpu("compressed", model, sm)
    products = {"attend_compressed", "score_entries", "project_streams", "_multiply_heads"}
    assert {kernel["kernel"] for kernel in kernels if kernel["tensor_cores"]} == products
    assert_within_limits(kernels)


@pytest.mark.parametrize("target", [(12, 32, "float16", 86), (16, 64, "bfloat16", 90)], ids=str)
def test_an_encoders_attention_fits_in_one_variant(dry_gpu, target):
    (kernel,) = dry_gpu("encoder", *target)
    assert_within_limits([kernel])
    assert kernel["tensor_cores"]


def test_adapters_fit(dry_gpu):
    kernels = dry_gpu("adapters", "bfloat16", 86)
    assert [kernel["tensor_cores"] for kernel in kernels] == [True] * 6 + [False]
    assert_within_limits(kernels)


def assert_within_limits(kernels):
    for kernel in kernels:
        assert kernel["shared"] <= 1024 * SHARED_MEMORY_KIB[kernel["sm"]], kernel
        assert kernel["registers"] * kernel["threads"] <= 65536, kernel
        # Spilled registers show as stack. The exact sine and cosine keep a small table there for huge angles.
        assert kernel["stack"] <= (32 if kernel["kernel"] in ROTATING else 0), kernel
        if kernel["kernel"] == "_attend":
            assert kernel["tensor_cores"] and kernel["prefetches"], kernel


def test_serving_needs_no_variant_that_warming_up_did_not_compile(dry_gpu, qwen):
    variants = dry_gpu("variants", qwen[0])
    assert {name.split()[0] for name in variants["rehearsed"]} >= KERNELS
    assert variants["late"] == []


@pytest.mark.parametrize("name", ["mtp", "dspark"])
def test_drafting_needs_no_late_variant(dry_gpu, drafters, name):
    settings = drafters.settings(name)
    assert dry_gpu("variants", settings["model"], json.dumps(settings["speculative_config"]))["late"] == []


@pytest.mark.parametrize("target", PRODUCT_TARGETS, ids=lambda target: "-".join(map(str, target)))
def test_experts_and_quantized_products_fit(dry_gpu, target):
    kernels = dry_gpu("products", *target)
    names = {"_multiply", "_add_parts", "dequantize", "embed_quantized", "reorder", *["round_rows"] * (target[1] >= 89)}
    assert {kernel["kernel"] for kernel in kernels} == names | {"pick_experts", "group_by_expert", "combine_experts"}
    assert all(kernel["tensor_cores"] and kernel["prefetches"] for kernel in kernels if kernel["kernel"] == "_multiply")
    assert_within_limits(kernels)


def test_a_cache_of_experts_fits(dry_gpu):
    kernels = dry_gpu("slots", 5000, 90)
    assert {kernel["kernel"] for kernel in kernels} >= {"_resolve_experts", "_fetch_experts", "_multiply"}
    assert_within_limits(kernels)


@pytest.mark.parametrize(("family", "bits"), [("llama", "int4"), ("qwen3_moe", "int8")])
def test_quantized_products_need_no_late_variant(dry_gpu, tmp_path, family, bits):
    save_tiny_model(tmp_path, family, hidden_size=1024, num_hidden_layers=1)
    variants = dry_gpu("variants", tmp_path, "null", json.dumps({"quantization": bits}))
    assert "_add_parts" in {name.split()[0] for name in variants["rehearsed"]} and variants["late"] == []


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_sparse_attention_needs_no_late_variant(dry_gpu, tmp_path, family):
    save_tiny_model(tmp_path, family)
    settings = {"hisparse_config": {}, "kv_offloading_size": 0.01, "num_gpu_blocks_override": 12}
    settings["sparse_attention_tokens"] = 8 if family == "llama" else None
    variants = dry_gpu("variants", tmp_path, "null", json.dumps(settings))
    assert {name.split()[0] for name in variants["rehearsed"]} >= {"fetch", "use_hot_buffers", "attend_gathered"}
    assert variants["late"] == []


@pytest.mark.parametrize("save", [save_v4, save_v41])
def test_compressed_attention_needs_no_late_variant(dry_gpu, tmp_path, save):
    save(tmp_path)
    variants = dry_gpu("variants", tmp_path)
    assert {name.split()[0] for name in variants["rehearsed"]} >= {"attend_compressed", "score_entries", "make_mixes"}
    assert variants["late"] == []
