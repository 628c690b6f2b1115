"""Runs the engine's launches through Triton's real front end for a GPU that is not there, and prints what it found.

A script, as Triton cannot both interpret and compile in one process. Nothing is computed.

    dry_gpu.py compile MODEL DTYPE SM...   each kernel's registers, stack and shared memory
    dry_gpu.py format MODEL FORMAT SM      the same, for the kernels that touch a quantized cache
    dry_gpu.py products DTYPE SM           the same, for experts and quantized weights
    dry_gpu.py slots COUNT SM              the same, for a cache of experts
    dry_gpu.py sparse MODEL FORMAT SM      the same, for the kernels of latent and sparse attention
    dry_gpu.py family MODEL SM             the same, for what only that family needs
    dry_gpu.py compressed MODEL SM         the same, for DeepSeek-V4's kernels
    dry_gpu.py variants FOLDER             the variants that rehearsal needs, and those that only serving does
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from spillgate.engine.devices.arena import endless_arena
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.kernels.adapters import Adapters
from spillgate.kernels.blocks import GGUF_FORMATS, MXFP8, NVFP4
from spillgate.kernels.checks import SPARSE_CHECKS, STRIPED_CHECKS, VARIANT_CHECKS, Rig, compressed, sparse, striped
from spillgate.kernels.checks import variants as variant_checks
from spillgate.kernels.checks.encoder import run_encoder_kernels
from spillgate.kernels.checks.families import FAMILIES, SPARSE_FAMILIES
from spillgate.kernels.cuda import triton_backend
from spillgate.kernels.cuda.attention import Card
from spillgate.kernels.cuda.encoder import TritonEncoderKernels
from spillgate.kernels.expert_slots import ExpertSlots, Wave
from spillgate.kernels.formats import FORMATS
from spillgate.kernels.quantized import QuantFormat
from spillgate.kernels.types import Batch, Matrix, Norm, Rotary, Router, Routes, Rows

# Width, MLP width, heads, KV heads, head size, vocabulary, and whether queries and keys are normed.
MODELS = {
    "Qwen3-4B": (2560, 9728, 32, 8, 128, 151936, True),
    "Qwen2.5-7B": (3584, 18944, 28, 4, 128, 152064, False),
    "SmolLM2-360M": (960, 2560, 15, 5, 64, 49152, False),
    "wide-heads": (8192, 28672, 16, 2, 256, 262144, True),
}
SPARSE_MODELS = SPARSE_FAMILIES | {"DeepSeek-V3": replace(SPARSE_FAMILIES["DeepSeek-V3.2"], selected=0)}
PROCESSORS = 132
REORDERED = QuantFormat(4, 128, reordered=True)
FP8 = QuantFormat(8, 128, is_float=True, block_rows=128)


def pretend(capability, on_variant):
    """From now on, a launch hands its variant, if it is new, to `on_variant(kernel, compile)`, and returns."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    idle = SimpleNamespace(launch_metadata=lambda *_: None, run=lambda *_: None, function=None, packed_metadata=None)

    def intercept(kernel, key, signature, device, constants, options, attributes, warmup):
        source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
        on_variant(f"{kernel.__name__} {key}", lambda: triton.compile(source, target, options.__dict__))
        kernel.device_caches[device][0][key] = idle

    JITFunction._do_compile = intercept


def launch_everything(model, dtype, capability, format="auto"):
    width, mlp, heads, kv_heads, head_size, vocab, normed = MODELS[model]
    kernels, arena = triton_backend.TritonKernels(kv_heads, Card(PROCESSORS, capability)), endless_arena()

    def floats(*shape):
        return arena.take(*shape, dtype=dtype)

    def ints(*shape):
        return arena.take(*shape, dtype=torch.int32)

    def scratch(size):
        return arena.take(size, dtype=torch.uint8)

    centers = None if format == "auto" else arena.take(36, kv_heads, head_size, dtype=torch.float32)
    layout, slot_table = PageLayout(36, kv_heads, 16, head_size, dtype, FORMATS[format], centers), ints(256, 35000)
    kv = layout.layer_views(scratch(100 * layout.nbytes), ints(1025), ints(9999))[1]
    for count in 1, 256:
        rows = Rows(ints(1), ints(count), ints(count))
        batch, x, logits = Batch(rows, ints(count), ints(1025)), floats(count, width), floats(count, vocab)
        qkv, attended = floats(count, heads + 2 * kv_heads, head_size), floats(count, heads, head_size)
        head_norm = Norm(floats(head_size), 1e-6) if normed else None
        rotary = Rotary(arena.take(head_size // 2, dtype=torch.float32), 1.0)
        kernels.embed(x, Matrix(floats(vocab, width), vocab), slot_table, rows)
        kernels.gather(x, x, ints(count), rows.live)
        kernels.add_rms_norm(x, x, x, Norm(floats(width), 1e-6), rows.live)
        kernels.add_rms_norm(x, x, None, Norm(floats(width), 1e-6), rows.live)
        kernels.gated_silu(floats(count, mlp), floats(count, 2 * mlp), rows.live)
        kernels.rope_and_cache(qkv, head_norm, head_norm, rotary, kv, batch)
        kernels.attend(attended, qkv[:, :heads], kv, batch, 0.1, scratch(kernels.attention_scratch(*attended.shape)))
        kernels.put_tokens(slot_table, ints(count), rows)
        kernels.spread(logits, floats(count, 32000), floats(count, 32000), ints(vocab), rows.live)
        kernels.apply_token_mask(logits, ints(count, vocab // 32), ints(count), rows.live)
        kept = ints(count, vocab // 32)
        kernels.sample(ints(count), kept, logits, slot_table, rows, scratch(kernels.sampling_scratch(count, vocab)))
        kernels.score(ints(count, 42), logits, slot_table, rows, scratch(kernels.sampling_scratch(count, vocab)))


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "kernel": compiled.name,
        "threads": 32 * compiled.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "tensor_cores": "mma." in compiled.asm["ptx"],
        "wide_prefetches": len(re.findall(r"cp\.async\.cg", compiled.asm["ptx"])),  # of 16 bytes a thread
        "prefetches": "cp.async" in compiled.asm["ptx"],
    }


def compile_for(model, dtype, *capabilities):
    found = []
    for capability in map(int, capabilities):
        variants = {}
        pretend(capability, variants.__setitem__)
        launch_everything(model, getattr(torch, dtype), capability)
        found += [{"sm": capability} | resources(build()) for build in variants.values()]
    return found


def compile_format(model, format, capability):
    variants = {}
    pretend(int(capability), variants.__setitem__)
    launch_everything(model, torch.bfloat16, int(capability), format)
    builds = [build for name, build in variants.items() if name.split()[0] in ("rope_and_cache", "_attend")]
    return [{"sm": int(capability)} | resources(build()) for build in builds]


def compile_products(dtype, capability):
    """A layer of Qwen3-30B-A3B's experts with DeepSeek's routing, and a head, in each form of weights."""
    variants, arena, dtype = {}, endless_arena(), getattr(torch, dtype)
    pretend(int(capability), variants.__setitem__)
    kernels, ints = (
        triton_backend.TritonKernels(4, Card(PROCESSORS, int(capability))),
        partial(arena.take, dtype=torch.int32),
    )

    def scratch(x, weight):
        return arena.take(kernels.product_scratch(*x.shape, weight, dtype), dtype=torch.uint8)

    kernels.fast_paths.failed += ["torch.grouped_mm", "torch.mm to float32"]
    for count in 1, 2048:
        x, copies = (arena.take(rows, 2048, dtype=dtype) for rows in (count, 8 * count))
        routes, logits = Routes.take(arena.take, count, 8, 128), arena.take(count, 128, dtype=torch.float32)
        rows = Rows(ints(1), ints(count), ints(count))
        kernels.linear(logits, x, kernels.take_stack(arena.take, 1, 128, 2048, dtype)[0], None, rows.live)
        kernels.pick_experts(routes, logits, Router(True, logits[0], 8, 4, True, 2.5), rows.live)
        kernels.group_by_expert(routes, rows.live)
        kernels.combine_experts(x, copies, x, routes, rows.live)
        for form in dtype, QuantFormat(4, 32, torch.bfloat16), QuantFormat(8, 128), *[FP8] * kernels.keeps_fp8:
            stack, out = kernels.take_stack(arena.take, 128, 1536, 2048, form), arena.take(8 * count, 1536, dtype=dtype)
            kernels.grouped_linear(out, copies, stack, routes.starts, None, scratch(copies, stack))
    for form in *(GGUF_FORMATS[name] for name in ("Q5_K", "Q6_K", "IQ4_XS")), NVFP4, MXFP8, REORDERED:
        matrix, out = kernels.take_stack(arena.take, 1, 4096, 2048, form)[0], arena.take(64, 4096, dtype=dtype)
        kernels.linear(out, x[:64], matrix, None, rows.live, scratch(x[:64], matrix))
    awq = kernels.take_stack(arena.take, 1, 4096, 2048, QuantFormat(4, 128))[0]
    kernels.embed(x, awq, ints(256, 35000), rows)
    for count in 1, 32, 64, 512, 2048:
        out = arena.take(count, awq.outputs, dtype=dtype)
        kernels.linear(out, x[:count], awq, None, rows.live, scratch(x[:count], awq))
    return [{"sm": int(capability)} | resources(build()) for build in variants.values()]


def compile_slots(count, capability):
    """For DeepSeek-V3's experts in int4, so many of which are cached."""
    variants, arena = {}, endless_arena()
    pretend(int(capability), variants.__setitem__)
    kernels = triton_backend.TritonKernels(1, Card(PROCESSORS, int(capability)))
    stack = kernels.take_stack(arena.take, int(count), 4096, 7168, QuantFormat(4, 128))
    memory, host = (arena.take(rows, 23 << 20, dtype=torch.uint8) for rows in (int(count), 58 * 256))
    slots, routes = ExpertSlots.take(arena.take, memory, len(host), 256), Routes.take(arena.take, 1, 8, 256)
    table, (x, out) = slots.places[:256], (arena.take(8, width, dtype=torch.bfloat16) for width in (7168, 4096))
    kernels.resolve_experts(slots, Wave(table, routes.starts, 256, True, 184, routes.starts))
    kernels.fetch_experts(slots, host, True)
    scratch = arena.take(kernels.product_scratch(*x.shape, stack, x.dtype), dtype=torch.uint8)
    kernels.slotted_linear(out, x, stack, routes.starts, None, table, scratch)
    return [{"sm": int(capability)} | resources(build()) for build in variants.values()]


def compile_sparse(model, format, capability):
    """The checks launch every kernel that a model needs. Their results are garbage here, and are not looked at."""
    shapes, variants = replace(SPARSE_MODELS[model], kv_format=FORMATS[format], runs=((300, 2),), padding=1), {}
    pretend(int(capability), variants.__setitem__)
    kernels = triton_backend.TritonKernels(shapes.kv_heads, Card(PROCESSORS, int(capability)))
    for name in sparse.needed(shapes):
        SPARSE_CHECKS[name](Rig(kernels, shapes, shapes.dtype, torch.device("cpu"), None))
    return [{"sm": int(capability)} | resources(build()) for build in variants.values()]


def compile_stripes(model, capability):
    shapes, variants = replace(SPARSE_MODELS[model], stripes=4, runs=((300, 2),), padding=1), {}
    shapes = shapes if shapes.latent else replace(shapes, heads=4, kv_heads=1, selected=0)
    pretend(int(capability), variants.__setitem__)
    kernels = triton_backend.TritonKernels(shapes.kv_heads, Card(PROCESSORS, int(capability)))
    for name in striped.needed(shapes):
        STRIPED_CHECKS[name](Rig(kernels, shapes, shapes.dtype, torch.device("cpu"), None))
    return [{"sm": int(capability)} | resources(build()) for build in variants.values()]


def compile_family(model, capability):
    shapes, variants = replace(FAMILIES[model], outputs=128, runs=((150, 1), (0, 99))), {}
    pretend(int(capability), variants.__setitem__)
    kernels = triton_backend.TritonKernels(shapes.kv_heads, Card(PROCESSORS, int(capability)))
    for name in variant_checks.needed(shapes):
        VARIANT_CHECKS[name](Rig(kernels, shapes, shapes.dtype, torch.device("cpu"), None))
    return [{"sm": int(capability)} | resources(build()) for build in variants.values()]


def compile_adapters(dtype, capability):
    """Qwen3-4B's widest product and its experts' kind, in a short step and in a long one."""
    variants, arena, dtype = {}, endless_arena(), getattr(torch, dtype)
    pretend(int(capability), variants.__setitem__)
    kernels, ints = (
        triton_backend.TritonKernels(8, Card(PROCESSORS, int(capability))),
        partial(arena.take, dtype=torch.int32),
    )
    plain = Adapters.over(arena.take(99, 2359296, dtype=torch.uint8), dtype, ints(99), ints(2048), 512)
    for adapters in plain, replace(plain, tokens=ints(2048), starts=ints(129), wave=ints(128)):
        for rows in 16, 2048:
            out, x = (arena.take(rows, 1, size, dtype=dtype) for size in (2 * 9728, 2560))
            scratch = arena.take(kernels.adapter_scratch(rows, 2, 512), dtype=torch.uint8)
            kernels.adapt(out, x, adapters, 7, [9728, 9728], ints(1), scratch)
    kernels.adapt_embedding(x[:, 0], plain, 0, ints(256, 35000), Rows(ints(1), ints(2048), ints(2048)))
    return [{"sm": int(capability)} | resources(build()) for build in variants.values()]


def compile_compressed(model, capability):
    """Of a kernel's variants only the last, to which the checks give the most work, unless they differ in kind."""
    shapes, variants = replace(FAMILIES[model], runs=((150, 2),), padding=1), {}
    shapes = replace(shapes, compressed=replace(shapes.compressed, ratios=shapes.compressed.ratios[:1]))
    compressed._FEW_PICKS, compressed._FEW_BLOCKS = shapes.compressed.picks, shapes.compressed.candidates

    def keep(name, build):
        kernel = name.split()[0]
        if kernel not in ("select", "locate", "use_hot_buffers", "fetch", "_multiply"):  # other models' too
            variants[name if kernel in ("store_rows", "finish_entries", "keep_pools") else kernel] = build

    pretend(int(capability), keep)
    kernels = triton_backend.TritonKernels(1, Card(PROCESSORS, int(capability)))
    for name in compressed.needed(shapes):
        VARIANT_CHECKS[name](Rig(kernels, shapes, shapes.dtype, torch.device("cpu"), None))
    return [{"sm": int(capability)} | resources(build()) for build in variants.values()]


def list_variants(folder, speculative_config="null", settings="{}"):
    from spillgate.engine import Engine, EngineConfig, Request, SamplingParams
    from spillgate.engine.devices.cpu import CpuDevice
    from spillgate.engine.startup import backends, launch, loading

    seen = set()
    pretend(90, lambda name, _: seen.add(name))
    device = CpuDevice()
    device.tuning = replace(device.tuning, reserve=1)
    launch.open_device = lambda _: device
    triton_backend.describe_card = lambda _: Card(PROCESSORS, 90, has_libraries=False)
    torch.mm = torch.addmm = torch.bmm = lambda *_, **__: None
    backends.CHECKS, backends.compare = {}, lambda *_: 0
    loading.check_published = lambda *_, **__: None
    sparse.needed = variant_checks.needed = lambda _: []
    limits = {"max_num_seqs": 5, "max_num_batched_tokens": 150, "num_gpu_blocks_override": 200}
    limits["speculative_config"] = json.loads(speculative_config) or {"method": "none"}
    limits |= json.loads(settings)
    with Engine(EngineConfig(model=folder, attention_backend="triton", enforce_eager=True, **limits)) as engine:
        rehearsed = set(seen)
        sampling = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=1, ignore_eos=True)
        for length in [1, 2, 3, 15, 16, 17, 31, 32, 33, 47, 64, 65, 149, 333]:
            for together in 1, 3, 7:
                for number in range(together):
                    engine.add(Request(id=str(number), prompt=[5] * (length + number), sampling=sampling))
                while engine.busy:
                    engine.step()
    return {"rehearsed": sorted(rehearsed), "late": sorted(seen - rehearsed)}


def compile_encoder(heads, head_size, dtype, capability):
    variants = {}
    pretend(int(capability), variants.__setitem__)
    run_encoder_kernels(TritonEncoderKernels(), int(heads), int(head_size), getattr(torch, dtype), torch.device("cpu"))
    return [{"sm": int(capability)} | resources(build()) for build in variants.values()]


COMMANDS = {
    "adapters": compile_adapters,
    "encoder": compile_encoder,
    "compile": compile_for,
    "format": compile_format,
    "products": compile_products,
    "slots": compile_slots,
    "sparse": compile_sparse,
    "stripes": compile_stripes,
    "family": compile_family,
    "compressed": compile_compressed,
    "variants": list_variants,
}


def answer_lines():
    """A command on each line, as a JSON list. Each gets a fork, so that the libraries are imported only once."""
    import spillgate.engine.engine  # noqa: F401

    for line in sys.stdin:
        if not os.fork():
            try:
                command, *arguments = json.loads(line)
                print(json.dumps(COMMANDS[command](*arguments)), flush=True)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if os.wait()[1]:
            print("null", flush=True)


if __name__ == "__main__":
    print(json.dumps(COMMANDS[sys.argv[1]](*sys.argv[2:]))) if sys.argv[1:] else answer_lines()
