"""Makes the fixtures beside it: one layer in each published layout, written and decoded by that layout's own library.

    python write.py                # needs compressed-tensors, autoawq, auto-gptq, gptqmodel and transformers; no GPU
    python write.py --blocks       # adds the microscaled floats, and needs compressed-tensors and nvidia-modelopt
    python write.py --actorder     # adds the layout that needs compressed-tensors 0.12, as later ones dropped it

layouts.json has each layout's writer and quantization_config. layouts.safetensors has `<layout>/<tensor>`, and the
library's own dequantized weight as `<layout>/answer`.
"""

import importlib.util
import json
import sys
import tempfile
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
OUTPUTS, INPUTS = 32, 96


def linear():
    torch.manual_seed(0)
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    # Every group of every row gets its own scale and zero point.
    spread = (torch.rand(OUTPUTS, 1) + 0.5) * torch.linspace(0.05, 0.2, INPUTS)
    layer.weight.data = ((torch.randn(OUTPUTS, INPUTS) + torch.randn(OUTPUTS, 1) / 4) * spread).half()
    return layer


def positive_first_row(layer):
    """Its zero points are 0, which GPTQ's first format has to store as -1."""
    layer.weight.data[0].abs_()
    return layer


def auto_gptq(bits, group_size, sym, desc_act):
    # The package's __init__ needs an old transformers, and these modules do not.
    if "auto_gptq" not in sys.modules:
        sys.modules["auto_gptq"] = importlib.util.module_from_spec(importlib.util.find_spec("auto_gptq"))
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    layer = linear()
    scales, zeros, groups = run_gptq(layer, bits, group_size, sym, desc_act)
    assert zeros.min() > 0, "AutoGPTQ would overwrite the zero points beside a 0"
    packed = QuantLinear(bits, group_size, INPUTS, OUTPUTS, bias=False)
    packed.pack(layer, scales, zeros, groups)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return "auto-gptq", config, packed.state_dict(), packed(torch.eye(INPUTS).half()).T


def run_gptq(layer, bits, group_size, sym, desc_act):
    from auto_gptq.quantization.gptq import GPTQ

    torch.cuda.synchronize = lambda: None
    solver = GPTQ(layer)
    solver.quantizer.configure(bits, perchannel=True, sym=sym)
    solver.add_batch(torch.randn(512, INPUTS), None)
    return solver.fasterquant(group_size=group_size, actorder=desc_act)


def gptqmodel(format, bits, group_size, sym):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import GPTQConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    layer = positive_first_row(linear())
    scales, zeros, groups = run_gptq(layer, bits, group_size, sym, desc_act=False)
    packed = TorchLinear(bits, group_size, sym, False, INPUTS, OUTPUTS)
    packed.pack_original(layer, scales, zeros, groups)
    packed.optimize = lambda *_, **__: None
    packed.post_init()
    answer = packed.dequantize_weight().T.clone()
    config = GPTQConfig(bits=bits, group_size=group_size, sym=sym, desc_act=False, format=format)
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    fields = {name: value for name, value in config.to_dict().items() if name != "meta"}
    return "gptqmodel", fields, packed.state_dict(), answer


def autoawq(group_size):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    layer, settings = positive_first_row(linear()), SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4)
    layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight.data)
    packed = WQLinear_GEMM.from_linear(layer, 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    answer = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group_size).T
    return "autoawq", config, packed.state_dict(), answer


def transformers_fp8(block, scale_fmt="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    owner = SimpleNamespace(quantization_config=config)
    written = Fp8Quantize(owner).convert({"layer.weight": linear().weight.data})
    tensors = {name.removeprefix("layer."): tensor for name, tensor in written.items()}
    return "transformers", config.to_dict(), tensors, Fp8Dequantize(owner).convert(tensors)["weight"]


def compressed_tensors(format, activations=None, **weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.ModuleDict({"layer": linear()})
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}))
    layer, args = model.layer, model.layer.quantization_scheme.weights
    ordered = layer.weight.data
    if weights.get("actorder"):
        order = torch.randperm(INPUTS)
        layer.weight_g_idx.data[order] = torch.arange(INPUTS, dtype=torch.int32) // args.group_size
        ordered = ordered[:, order]
    usual = (OUTPUTS if args.strategy == "tensor" else 1, args.group_size or INPUTS)
    rows, columns = args.block_structure or usual
    blocks = [band.split(columns, 1) for band in ordered.split(rows)]
    low, high = (torch.tensor([[pick(each) for each in band] for band in blocks]) for pick in (torch.min, torch.max))
    factor = {}
    if args.strategy == "tensor_group":
        factor = {"global_scale": layer.weight_global_scale.data.copy_(generate_gparam(low.min(), high.max()))}
    scales, zeros = calculate_qparams(low, high, args, **factor)
    layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zeros.view_as(layer.weight_zero_point))
    if activations:
        layer.input_scale.data.fill_(0.1)

    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in model.layer.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text("{}")
        compressor.update_config(folder)
        config = json.loads(path.read_text())["quantization_config"]
    compressor.decompress_model(model)
    return "compressed-tensors", config, tensors, model.layer.weight.data


def modelopt(preset, block_sizes=None):
    """Its exporter takes only whole models. The answer is what its own class of tensor makes of the exported ones."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": INPUTS, "intermediate_size": OUTPUTS, "num_attention_heads": 3, "vocab_size": 32}
    config = LlamaConfig(**sizes, num_hidden_layers=1, architectures=["LlamaForCausalLM"], dtype=torch.float16)
    model, settings = LlamaForCausalLM(config).half(), deepcopy(getattr(mtq, preset))
    model.model.layers[0].mlp.up_proj = linear()
    for entry in settings["quant_cfg"] if block_sizes else ():
        if entry["quantizer_name"] == "*weight_quantizer":
            entry["cfg"]["block_sizes"] = block_sizes
    mtq.quantize(model, settings, lambda model: model(torch.arange(32)[None]))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, torch.float16, export_dir=folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        everything = load_file(Path(folder, "model.safetensors"))
        tensors = {name.rpartition(".")[2]: each.clone() for name, each in everything.items() if "up_proj" in name}
    kind = next(name for name in ("NVFP4", "MXFP4", "MXFP8", "FP8") if name in config["quant_algo"])
    weight = getattr(qtensor, f"{kind}QTensor")(torch.Size([OUTPUTS, INPUTS]), torch.float32, tensors["weight"].clone())
    scale = tensors["weight_scale"]
    answer = weight.dequantize(
        scale=scale.view(-1, 1) if kind == "MXFP4" else scale.flatten(1),
        double_scale=tensors.get("weight_scale_2"),
        block_sizes=block_sizes or {-1: config["group_size"]},
    )
    return "nvidia-modelopt", config, tensors, answer.view(OUTPUTS, INPUTS)


def block_layouts():
    from compressed_tensors.quantization import preset_name_to_scheme

    def preset(format, name):
        return compressed_tensors(format, **preset_name_to_scheme(name, []).weights.model_dump())

    return {
        "ct-nvfp4": preset("nvfp4-pack-quantized", "NVFP4A16"),
        "ct-mxfp4": preset("mxfp4-pack-quantized", "MXFP4A16"),
        "ct-mxfp8": preset("mxfp8-quantized", "MXFP8A16"),
        "modelopt-nvfp4": modelopt("NVFP4_DEFAULT_CFG"),
        "modelopt-groups-of-32-nvfp4": modelopt("W4A8_NVFP4_FP8_CFG"),
        "modelopt-mxfp4": modelopt("MXFP4_DEFAULT_CFG"),
        "modelopt-mxfp8": modelopt("MXFP8_DEFAULT_CFG"),
        "modelopt-fp8-block": modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", {-1: 32, -2: 32}),
    }


def current_layouts():
    packed, fp8 = "pack-quantized", {"type": "float", "num_bits": 8}
    return {
        "awq": autoawq(32),
        "awq-groups-of-16": autoawq(16),
        "gptq-4-sym": auto_gptq(4, 32, sym=True, desc_act=False),
        "gptq-4-act-order": auto_gptq(4, 32, sym=False, desc_act=True),
        "gptq-4-short-last-group": auto_gptq(4, 64, sym=False, desc_act=False),
        "gptq-8-sym-channel": auto_gptq(8, -1, sym=True, desc_act=True),
        "gptq-v1-4-asym": gptqmodel("gptq", 4, 32, sym=False),
        "gptq-v1-8-asym": gptqmodel("gptq", 8, 32, sym=False),
        "gptq-v2-4-asym": gptqmodel("gptq_v2", 4, 32, sym=False),
        "gptq-v2-8-sym": gptqmodel("gptq_v2", 8, 32, sym=True),
        "fp8-block": transformers_fp8((16, 32)),
        "fp8-block-ue8m0": transformers_fp8((16, 32), "ue8m0"),
        "fp8-tensor": transformers_fp8(None),
        "ct-packed-4-group": compressed_tensors(packed, num_bits=4, group_size=32),
        "ct-packed-4-group-asym": compressed_tensors(packed, num_bits=4, group_size=32, symmetric=False),
        "ct-packed-8-channel": compressed_tensors(packed, strategy="channel"),
        "ct-packed-8-channel-asym": compressed_tensors(packed, strategy="channel", symmetric=False),
        "ct-int-8-channel": compressed_tensors("int-quantized", {"symmetric": False}, strategy="channel"),
        "ct-int-8-tensor-asym": compressed_tensors("int-quantized", strategy="tensor", symmetric=False),
        "ct-int-4-group": compressed_tensors("int-quantized", num_bits=4, group_size=32),
        "ct-float-tensor": compressed_tensors("float-quantized", fp8, strategy="tensor", **fp8),
        "ct-float-channel": compressed_tensors("float-quantized", strategy="channel", **fp8),
        "ct-float-ragged-block": compressed_tensors(
            "float-quantized", strategy="block", block_structure=[24, 64], **fp8
        ),
    }


def main():
    described, tensors = {}, {}
    if sys.argv[1:]:
        described, tensors = json.loads((HERE / "layouts.json").read_text()), load_file(HERE / "layouts.safetensors")
    if "--actorder" in sys.argv:
        layouts = {
            "ct-packed-4-act-order": compressed_tensors("pack-quantized", num_bits=4, group_size=32, actorder=True)
        }
    elif "--blocks" in sys.argv:
        layouts = block_layouts()
    else:
        layouts = current_layouts()
    for name, (library, config, stored, answer) in layouts.items():
        described[name] = {"writer": f"{library} {version(library)}", "quantization_config": config}
        stored = {**stored, "answer": answer.half()}
        tensors |= {f"{name}/{kind}": tensor.detach().contiguous() for kind, tensor in stored.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in described.items()]
    (HERE / "layouts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, HERE / "layouts.safetensors")


if __name__ == "__main__":
    main()
