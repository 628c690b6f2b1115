"""Tiny random models in published layouts that transformers does not write."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tiny import SHAPE, STEP, save_tiny_model

# Widths that packed forms can take.
WIDE = {"intermediate_size": 96, "moe_intermediate_size": 32}
WIDE |= dict.fromkeys(["share_expert_dim", "shared_expert_intermediate_size", "shared_intermediate_size"], 64)


def mtp_inputs():
    """The gains of an MTP layer's two norms, and its projection."""
    torch.manual_seed(2)
    return torch.randn(64) / 5, torch.randn(64) / 5, torch.randn(64, 128) / 8


def tensors_in(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def write(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def as_mxfp4(folder):
    """A gpt-oss with random blocks for experts: its config, its tensors, and transformers' reading of them."""
    model, tensors = save_tiny_model(folder, "gpt_oss", **WIDE), tensors_in(folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    return config_in(folder) | {"quantization_config": {"quant_method": "mxfp4"}}, tensors, model


def one_layer(folder, family, **fields):
    """A model of one layer, with tensors unlike the target's, and those of its layer."""
    model, generator = save_tiny_model(folder, family, **fields), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    tensors = tensors_in(folder)
    return model, tensors, {name[15:]: each for name, each in tensors.items() if name.startswith("model.layers.0.")}


def step_with_mtp(folder, own):
    """As Step-3.5 is published: no vision, and lists in its config that go on for the MTP layer."""
    model, tensors = save_tiny_model(folder, "step"), tensors_in(folder)
    lists = {name: values[:1] for name, values in STEP.items() if isinstance(values, list)}
    head, heads_tensors, extra = one_layer(folder, "step", **lists, moe_layers_enum="")
    extra |= {f"{name}.weight": each for name, each in zip(("enorm", "hnorm", "eh_proj"), own, strict=True)}
    extra["transformer.shared_head.norm.weight"] = heads_tensors["model.norm.weight"]
    extra["transformer.shared_head.output.weight"] = heads_tensors["lm_head.weight"]
    tensors = {name: each for name, each in tensors.items() if name.startswith(("model.", "lm_head"))}
    config = SHAPE | STEP | {name: STEP[name] + last for name, last in lists.items()}
    config |= {"architectures": ["Step3p5ForCausalLM"], "model_type": "step3p5", "num_nextn_predict_layers": 1}
    config |= {"num_hidden_layers": 3, "num_attention_groups": config.pop("num_key_value_heads")}
    write(folder, config, tensors | {f"model.layers.3.{name}": each for name, each in extra.items()})
    return model.model.language_model, head.model.language_model, head.lm_head


def qwen_with_mtp(folder, own):
    model, tensors, config = save_tiny_model(folder, "qwen3_5_moe"), tensors_in(folder), config_in(folder)
    head, heads_tensors, layer = one_layer(folder, "qwen3_5_moe", layer_types=["full_attention"])
    names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
    extra = zip(names, (*own, heads_tensors["model.norm.weight"]), strict=True)
    tensors |= {f"mtp.{name}.weight": each for name, each in extra}
    tensors |= {f"mtp.layers.0.{name}": each for name, each in layer.items()}
    write(folder, config | {"mtp_num_hidden_layers": 1}, tensors)
    return model.model, head.model, model.lm_head
