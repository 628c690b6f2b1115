"""DeepSeek's mixture of experts against transformers' own block, and the routing's edges."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

from backends import BACKENDS, open_backend
from spillgate.engine import StartupError
from spillgate.engine.checkpoints.checkpoint import SafetensorsCheckpoint
from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.families.deepseek import deepseek_experts
from spillgate.engine.models.layers.moe import Experts
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import load_spec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.types import Router, Routes
from tiny import FAMILIES, SHAPE

SHAPES = Shapes(
    dtype=torch.float32, inputs=64, outputs=64, heads=1, kv_heads=1, head_size=32, vocab_size=9, page_size=4
)
DEEPSEEK = {"hidden_size": 64, "moe_intermediate_size": 24, "n_routed_experts": 15, "num_experts_per_tok": 4}
ROUTINGS = {
    "groups": {"n_group": 5, "topk_group": 2, "n_shared_experts": 2},
    "one-group": {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "routed_scaling_factor": 1.0},
}
LAYER = "model.layers.3"


def save_block(block, path):
    """Under the published names, which have a module for each expert."""
    tensors = {name: tensor for name, tensor in block.state_dict().items() if not name.startswith("experts.")}
    for expert, (gate_up, down) in enumerate(zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)):
        for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            tensors[f"experts.{expert}.{name}_proj.weight"] = weight.clone()
    save_file({f"{LAYER}.mlp.{name}": tensor for name, tensor in tensors.items()}, path)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_deepseeks_block_equals_transformers(llama, tmp_path, backend, routing):
    torch.manual_seed(0)
    config = DeepseekV3Config(**DEEPSEEK | ROUTINGS[routing], experts_implementation="eager")
    theirs, x, path = DeepseekV3MoE(config), torch.randn(9, 64), tmp_path / "model.safetensors"
    for tensor in theirs.state_dict().values():
        tensor.normal_(std=0.15)
    save_block(theirs, path)

    kernels, device = open_backend(backend, SHAPES)
    memory, spec = Arena(device.allocate(2**22)), replace(load_spec(llama[0]), experts=deepseek_experts(config))
    weights = Weights(memory, kernels, torch.float32, SafetensorsCheckpoint([path]))
    ours = Experts(spec, spec.experts, weights, f"{LAYER}.mlp", 3)
    rows = SimpleNamespace(live=torch.tensor([len(x)], dtype=torch.int32, device=device.torch_device))
    padded = torch.cat([x, torch.full((3, 64), torch.nan)]).to(device.torch_device)
    ours(ForwardBatch(kernels, memory, SimpleNamespace(rows=rows), *[None] * 6), padded)
    torch.testing.assert_close(padded[: len(x)].cpu(), theirs(x), atol=1e-5, rtol=1e-5)


def test_the_first_layers_are_dense_and_one_past_the_last_is_not(llama):
    experts = deepseek_experts(DeepseekV3Config(**DEEPSEEK | ROUTINGS["groups"], first_k_dense_replace=1))
    spec = replace(load_spec(llama[0]), experts=experts)
    mtp = replace(spec, first_layer=spec.layers, layers=1)
    assert [layer.mlp for layer in spec.layer_table + mtp.layer_table] == ["dense", "moe", "moe"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("router", [Router(), Router(sigmoid=True, groups=3, open_groups=2)], ids=["softmax", "groups"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_ties_and_nan_pick_the_first_experts(backend, router):
    kernels, device = open_backend(backend, SHAPES)
    logits = torch.tensor([[0.5], [torch.nan], [-torch.inf]]).repeat(1, 9).to(device.torch_device)
    routes = Routes.take(Arena(device.allocate(2**12)).take, 3, 4, 9)
    kernels.pick_experts(routes, logits, router, logits.new_tensor([3], dtype=torch.int32))
    assert routes.picks.tolist() == [[0, 1, 2, 3]] * 3


def test_more_picks_than_experts_are_refused(start, tmp_path):
    FAMILIES["mixtral"](**SHAPE, num_experts_per_tok=9, architectures=["MixtralForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="cannot pick 9 experts out of 8"):
        start(tmp_path)
