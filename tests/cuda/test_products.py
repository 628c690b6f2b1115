"""Each way to multiply by a matrix: Triton's tiles, torch's own products, and falling back from those."""

import json
import logging
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._meta_registrations import _check_scaled_mm_sizes_v2
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

import gpu_speed
from spillgate.engine import Engine, EngineConfig, SamplingParams, StartupError
from spillgate.engine.devices import open_device
from spillgate.engine.startup.backends import check_products
from spillgate.engine.startup.capacity import Planner, meta_device
from spillgate.kernels.checks import compare, serving
from spillgate.kernels.cuda import packed, product_backend, products
from spillgate.kernels.cuda.attention import Card
from spillgate.kernels.cuda.triton_backend import TritonKernels, describe_card
from spillgate.kernels.quantized import QuantFormat, Quantized
from spillgate.kernels.tracing import Call
from tiny import greedy_tokens, random_prompt, save_tiny_model

INPUTS, OUTPUTS = 1024, 256
FORMS = {
    "awq": (QuantFormat(4, 128), torch.float16),
    "int4": (QuantFormat(4, 32, torch.bfloat16), torch.bfloat16),
    "int8": (QuantFormat(8, 128), torch.bfloat16),
    "fp8-blocks": (QuantFormat(8, 128, is_float=True, block_rows=128), torch.bfloat16),
    "fp8-rows": (QuantFormat(8, INPUTS, is_float=True), torch.float16),
    "plain": (torch.bfloat16, torch.bfloat16),
}


def product(kernels, name, rows, experts=0, device="cpu", out_dtype=None, bias=True):
    """A call on a random matrix."""
    (form, dtype), take = FORMS[name], partial(torch.empty, device=device)
    torch.manual_seed(0)
    stack = kernels.take_stack(take, experts or 1, OUTPUTS, INPUTS, form)
    for matrix in (stack[expert] for expert in range(experts or 1)):
        if not isinstance(form, QuantFormat):
            kernels.pack(matrix, torch.randn(OUTPUTS, INPUTS) / 8)
            continue
        scales = (torch.rand(OUTPUTS // form.block_rows, INPUTS // form.group) + 0.1) / 2**form.bits
        scales = scales.repeat_interleave(form.block_rows, 0)
        codes = torch.randint(2**form.bits, (OUTPUTS, INPUTS), dtype=torch.uint8) & (0xF7 if form.is_float else 0xFF)
        kernels.pack_quantized(matrix, Quantized(form.bits, codes, scales, torch.randint_like(scales, 16).byte()))
    out, x = take(rows, OUTPUTS, dtype=out_dtype or dtype), take(rows, INPUTS, dtype=dtype)
    added = torch.randn(experts or 1, OUTPUTS, dtype=dtype, device=device) / 4 if bias else None
    if experts:
        return Call("grouped_linear", (out, x, stack, None, added, x))
    return Call("linear", (out, x, stack[0], added[0] if bias else None, None, x))


def holds(kernels, call, recorded=False):
    got, expected = serving.run_product(kernels, call, len(call.args[1]), recorded)
    compare(call.kernel, [got], [expected])


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(("rows", "experts"), [(3, 0), (20, 0), (40, 0), (130, 0), (5, 3), (200, 3)])
@pytest.mark.parametrize("name", FORMS)
def test_every_tile_with_and_without_a_split_sum(name, rows, experts):
    kernels = TritonKernels(1, Card(8, 90, has_libraries=False))
    holds(kernels, product(kernels, name, rows, experts, out_dtype=torch.float32 if name == "plain" else None))
    assert ("FP8 arithmetic in Triton" in kernels.fast_paths.taken) == ("fp8" in name and rows > 100)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [0, 8])
@pytest.mark.parametrize("name", FORMS)
def test_every_path_on_a_gpu(name, experts):
    device = open_device("cuda")
    kernels = TritonKernels(1, describe_card(device.torch_device))
    if "fp8" in name and not kernels.keeps_fp8:
        pytest.skip("this card has no FP8")
    out_dtype = torch.float32 if name == "plain" and not experts else None
    check_products(kernels, device, [product(kernels, name, 2048, experts, "cuda", out_dtype, bias=name != "plain")])
    assert not kernels.fast_paths.failed


class PaperCublas(TorchDispatchMode):
    """Holds the products that need a GPU to torch's own rules for one, then does what its manual says."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.mm.dtype_out:
            return kwargs["out"].copy_(args[0].float() @ args[1].float())
        if op is not torch.ops.aten._scaled_mm_v2.out:
            return op(*args, **kwargs)
        x, weight, (x_scales,), x_recipe, _, (scales,), recipe, _, bias, dtype = args
        meta = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
            for t in (x, weight, x_scales, scales)
        ]
        _check_scaled_mm_sizes_v2(*meta[:2], [meta[2]], x_recipe, [meta[3]], recipe, bias, dtype)

        def spread(scales, like):
            return torch.kron(
                scales.contiguous(), torch.ones(*(a // b for a, b in zip(like.shape, scales.shape, strict=True)))
            )

        return kwargs["out"].copy_((x.float() * spread(x_scales, x)) @ (weight.float() * spread(scales, weight)))


LIBRARY_PATHS = {
    "torch.scaled_mm by block": {"name": "fp8-blocks", "rows": 68},
    "torch.scaled_mm by row": {"name": "fp8-rows", "rows": 67},
    "dequantizing for torch.mm": {"name": "awq", "rows": 70},
    "torch.grouped_mm": {"name": "plain", "rows": 200, "experts": 3, "bias": False},
    "torch.mm to float32": {"name": "plain", "rows": 5, "out_dtype": torch.float32, "bias": False},
}


@pytest.fixture
def hopper(interpreted, monkeypatch):
    monkeypatch.setattr(product_backend, "_DEQUANTIZED_ROWS", 70)
    with PaperCublas():
        yield TritonKernels(1, Card(8, 90))


@pytest.mark.parametrize("path", LIBRARY_PATHS)
def test_torchs_own_products_take_our_layouts(hopper, path):
    holds(hopper, product(hopper, **LIBRARY_PATHS[path]))
    assert hopper.fast_paths.taken == {path}


def test_a_recording_allocates_nothing_and_rows_that_cublas_refuses_stay_in_triton(hopper):
    holds(hopper, product(hopper, **LIBRARY_PATHS["torch.grouped_mm"]), recorded=True)
    holds(hopper, product(hopper, "fp8-blocks", 67))
    assert hopper.fast_paths.taken == {"FP8 arithmetic in Triton", "splitting a product's sum"}


def test_a_wrong_fast_path_is_given_up_loudly_and_a_wrong_tile_stops_the_start(hopper, monkeypatch, caplog):
    scaled, multiply = product_backend._multiply_scaled, products.multiply
    monkeypatch.setattr(product_backend, "_multiply_scaled", lambda out, *rest: (scaled(out, *rest), out.mul_(1.1)))
    call, device = product(hopper, "fp8-blocks", 68), open_device("cpu")
    with caplog.at_level(logging.ERROR):
        check_products(hopper, device, [call])
    assert hopper.fast_paths.failed == ["torch.scaled_mm by block"] and "FALLING BACK" in caplog.text

    monkeypatch.setattr(products, "multiply", lambda out, *rest: (multiply(out, *rest), len(out) == 8 and out.zero_()))
    with pytest.raises(StartupError, match="linear of 8 rows to 256 outputs"):
        check_products(hopper, device, [call])


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("run", [128, 384])
def test_rows_are_rounded_to_the_nearest_e4m3(run):
    torch.manual_seed(0)
    x = (torch.randn(3, 384) * torch.tensor([[1e-3], [0], [900]])).half()
    codes, scales = products.round_rows(x, run, torch.empty(products.rounded_bytes(3, 384), dtype=torch.uint8))
    runs = x.float().view(3, -1, run)
    torch.testing.assert_close(scales, runs.abs().amax(-1) / 448)
    assert torch.equal(codes.float(), (runs * (1 / scales[..., None])).to(codes.dtype).float().flatten(1))


@pytest.mark.usefixtures("interpreted")
def test_an_fp8_checkpoint_runs_as_published_and_finds_the_pages_that_int8_wrote(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 2}
    model = save_tiny_model(folder := tmp_path / "model", num_hidden_layers=1, num_key_value_heads=1, **sizes)
    weights = load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if "_proj" in name:
            scales = torch.rand(-(-len(weight) // 128), weight.shape[1] // 128) / 500 + 0.002
            spread = torch.kron(scales, torch.ones(128, 128))[: len(weight)]
            weights |= {name: (weight.data / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            weight.data = weights[name].float() * spread
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))

    def start(backend):
        tiers = {"kv_disk_dir": str(tmp_path / "kv"), "kv_disk_size": 0.01, "kv_offloading_size": 0.01}
        limits = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 8, "speculative_config": {"method": "none"}}
        return Engine(EngineConfig(model=str(folder), dtype="float32", attention_backend=backend, **tiers, **limits))

    stored, fresh, greedy = random_prompt(0, 33), random_prompt(1, 5), SamplingParams(max_tokens=3, temperature=0)
    with start("reference") as engine:
        assert "int8" in engine.info.quantization
        engine.generate([stored], greedy)
    with start("triton") as engine:
        assert "fp8" in engine.info.quantization and "int8" not in engine.info.quantization
        assert engine.generate([fresh], greedy) == [greedy_tokens(model, fresh, 3)]
        engine.generate([stored], greedy)
        assert engine.stats().tiers["disk"].hit_tokens == 32


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("model", gpu_speed.MODELS)
def test_every_product_of_a_real_model_has_about_a_program_for_each_processor(model, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(gpu_speed.MODELS[model]))
    planner = Planner(EngineConfig(model=str(tmp_path)), meta_device("cuda", 80 << 30), 64 << 30)
    ((kernels, calls),) = planner._budget("auto").largest.calls.items()
    launches = []

    def note(kernel, *args, grid, **_):
        if kernel in (products._multiply, packed.dequantize):
            launches.append((torch.Size(grid).numel(), args[0].shape))

    monkeypatch.setattr(InterpretedFunction, "run", note)
    monkeypatch.setattr(product_backend, "_multiply_scaled", lambda *_: None)
    for call, rows in serving.products(calls):
        (out, x, weight), grouped = call.args[:3], call.kernel == "grouped_linear"
        if out.dtype == x.dtype and rows >= (8 if grouped else 1):  # a token has eight copies
            rest = (
                *call.args[3:5],
                x.new_empty(kernels.product_scratch(rows, x.shape[1], weight, x.dtype), dtype=torch.uint8),
            )
            getattr(kernels, call.kernel)(out[:rows], x[:rows], weight, *rest)
    assert bool(launches) == (model != "Qwen3-8B")
    assert [launch for launch in launches if launch[0] < 0.7 * 132] == []
