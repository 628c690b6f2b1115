"""Tiny models as quantizers would write them."""

import re

import torch

from layouts import config_in, tensors_in, write

_QUANTIZED = re.compile(r"(model|backbone)\.layers.*((?<!g_)proj(_qkvz?|_z)?|linear|w[123])\.weight")


def by_channel(weight):
    scales = weight.abs().amax(-1, keepdim=True) / 127
    codes = (weight / scales).round()
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def packed(weight):
    scales = weight.unflatten(-1, (-1, 32)).abs().amax(-1) / 7
    codes = (weight / scales.repeat_interleave(32, -1)).round()
    words = ((codes.int() + 8).unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()
    stored = {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape[-2:])}
    return stored, codes * scales.repeat_interleave(32, -1)


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": group}}


def fp8_by_channel(weight):
    scales = weight.abs().amax(-1, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def fp8_by_block(weight):
    scales = (1 + torch.rand(*weight.shape[:-2], *(-(-side // 32) for side in weight.shape[-2:]))) / 448
    spread = scales.repeat_interleave(32, -1).repeat_interleave(32, -2)[..., : weight.shape[-2], :]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


SCHEMES = {
    by_channel: compressed("int-quantized", strategy="channel"),
    packed: compressed("pack-quantized", num_bits=4, group_size=32),
    fp8_by_channel: compressed("float-quantized", type="float", strategy="channel"),
    fp8_by_block: {"quant_method": "fp8", "weight_block_size": [32, 32]},
}


def encoded(source, folder, encode):
    """A quantized checkpoint, and a plain one of the weights that it stands for."""
    quantized, rounded, config = tensors_in(source), tensors_in(source), config_in(source)
    for name in filter(_QUANTIZED.search, list(rounded)):
        stored, rounded[name] = encode(quantized.pop(name))
        quantized |= {name.replace("weight", kind): tensor for kind, tensor in stored.items()}
    declared = config | {"quantization_config": SCHEMES[encode]}
    return write(folder / "quantized", declared, quantized), write(folder / "rounded", config, rounded)
