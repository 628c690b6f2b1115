"""Tiny DeepSeek-V4s and V4.1s, and their oracles: transformers for V4, and a plain forward pass for V4.1."""

import json
import math
import re
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad, silu, softplus

from tiny import VOCAB, logprobs_of

# In the words of the published config.json. The window is no multiple of a page or of a ratio.
SHARED = {"vocab_size": VOCAB, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}
SHARED |= {"qk_rope_head_dim": 8, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32, "sliding_window": 6}
SHARED |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1}
SHARED |= {"routed_scaling_factor": 1.5, "swiglu_limit": 1.5, "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20}
# With few heads, scores tie at zero, and transformers breaks ties as it likes.
SHARED |= {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 4, "max_position_embeddings": 512}
SHARED |= {"rope_theta": 100, "compress_rope_theta": 1600, "bos_token_id": 1, "eos_token_id": 2}
SHARED["rope_scaling"] = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "beta_fast": 8}
V4 = SHARED | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 2, "compress_rate_hca": 16}
V41 = SHARED | {"num_hidden_layers": 7, "compress_ratios": [0, 2, 2, 2, 1, 1, 1], "rms_norm_eps": 1e-20}
V41 |= {"kv_source_layer_ids": [1, 3, 4], "index_source_layer_ids": [1, 3, 4, 6], "num_nextn_predict_layers": 0}
V41 |= {"candidate_source_layer_id": 4, "candidate_topk_blocks": 4, "candidate_block_size": 2}
# V4.1-Flash's own, but for Engram, the drafter and the vision tower.
FLASH = {"vocab_size": 129280, "hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 64, "head_dim": 512}
FLASH |= {"qk_rope_head_dim": 64, "q_lora_rank": 1280, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128}
FLASH |= {"n_routed_experts": 384, "num_experts_per_tok": 6, "moe_intermediate_size": 2304, "swiglu_limit": 10.0}
FLASH |= {"compress_ratios": [0, 0] + [2] * 18 + [1] * 20 + [0] * 3, "kv_source_layer_ids": [2, 8, 14, 20]}
FLASH |= {"index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36], "index_n_heads": 32, "index_head_dim": 128}
FLASH |= {"index_topk": 512, "candidate_source_layer_id": 20, "candidate_topk_blocks": 2048, "candidate_block_size": 8}
FLASH |= {"max_position_embeddings": 2**20, "rope_theta": 10000, "compress_rope_theta": 160000}
FLASH["rope_scaling"] = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}


def save_v4(folder, **overrides):
    """Returns the oracle: from tokens to each one's logprobs of the next. Its `model` is transformers'."""
    torch.manual_seed(0)
    config = transformers.DeepseekV4Config(**json.loads(json.dumps(V4 | overrides)))
    model = transformers.DeepseekV4ForCausalLM(config).eval()
    # A fresh model's sinks, biases, mixers and hash tables are constant, which would hide code that ignored them.
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        else:
            tensor.copy_(_random(name, tensor.shape))
    model.save_pretrained(folder)
    oracle = partial(logprobs_of, model)
    oracle.model = model
    return oracle


def write_v41_config(folder, quantization=None, **overrides):
    config = V41 | overrides
    whole = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41", "dtype": "bfloat16"}
    whole |= {"bos_token_id": 1, "eos_token_id": 2} | ({"quantization_config": quantization} if quantization else {})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(whole | {"text_config": config | {"model_type": "deepseek_v41_text"}})
    )
    return config


def save_v41(folder, **overrides):
    torch.manual_seed(0)
    config = write_v41_config(folder, **overrides)
    tensors = {name: _random(name, shape) for name, shape in _v41_shapes(config).items()}
    save_file(tensors, folder / "model.safetensors")
    return PlainV41(config, tensors)


def _random(name, shape):
    if name.endswith(("norm.weight", "scale")):
        return 1 + 0.15 * torch.randn(shape)
    if name.endswith(("sinks", "attn_sink", "position_bias", "base", "embed.weight", "embed_tokens.weight")):
        return torch.randn(shape)
    return torch.randn(shape) * (0.3 if name.endswith("bias") else shape[-1] ** -0.5)


def _v41_shapes(c):
    """By the published names."""
    width, size, rank, inner = c["hidden_size"], c["head_dim"], c["q_lora_rank"], c["moe_intermediate_size"]
    heads, lowered, mixes = (
        c["num_attention_heads"] * size,
        c["o_groups"] * c["o_lora_rank"],
        c["hc_mult"] * (2 + c["hc_mult"]),
    )
    shapes = {
        "embed.weight": (c["vocab_size"], width),
        "head.weight": (c["vocab_size"], width),
        "norm.weight": (width,),
    }
    for layer in range(c["num_hidden_layers"]):
        modules = {"attn_norm": (width,), "ffn_norm": (width,), "ffn.gate": (c["n_routed_experts"], width)}
        modules |= {"attn.wq_a": (rank, width), "attn.q_norm": (rank,), "attn.wq_b": (heads, rank)}
        modules |= {"attn.wkv": (size, width), "attn.kv_norm": (size,)}
        modules |= {"attn.wo_a": (lowered, heads // c["o_groups"]), "attn.wo_b": (width, lowered)}
        for mlp in "shared_experts", *(f"experts.{expert}" for expert in range(c["n_routed_experts"])):
            modules |= {
                f"ffn.{mlp}.w1": (inner, width),
                f"ffn.{mlp}.w3": (inner, width),
                f"ffn.{mlp}.w2": (width, inner),
            }
        if layer in c["kv_source_layer_ids"]:
            modules |= {"attn.compressor.wkv": (size, width), "attn.compressor.norm": (size,)}
            modules |= {"attn.compressor.wgate": (size, width)} if c["compress_ratios"][layer] > 1 else {}
            modules |= {"attn.indexer.wk": (c["index_head_dim"], size), "attn.indexer.k_norm": (c["index_head_dim"],)}
        if layer in c["index_source_layer_ids"]:
            modules["attn.indexer.wq_b"] = c["index_n_heads"] * c["index_head_dim"], rank
            modules["attn.indexer.weights_proj"] = c["index_n_heads"], width
        own = {f"{module}.weight": shape for module, shape in modules.items()}
        own |= {"attn.attn_sink": (c["num_attention_heads"],), "ffn.gate.bias": (c["n_routed_experts"],)}
        for block in "hc_attn", "hc_ffn":
            own |= {f"{block}_fn": (mixes, c["hc_mult"] * width), f"{block}_base": (mixes,), f"{block}_scale": (3,)}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    return shapes


def rounded(x, block, bits, *, e4m3_scales=False):
    """To e4m3 or e2m1, with a scale for each block. It shares no code with the kernels' encodings."""
    blocks, largest = x.unflatten(-1, (-1, block)), 448 if bits == 8 else 6
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / largest
    scales = scales.clamp(min=2**-9).to(torch.float8_e4m3fn).float() if e4m3_scales else scales.log2().ceil().exp2()
    sizes = (blocks / scales).abs().clamp(max=largest)
    steps = (sizes.log2().floor().clamp(min=-6 if bits == 8 else 0) - (3 if bits == 8 else 1)).exp2()
    return ((sizes / steps).round() * steps * scales).copysign(blocks).flatten(-2)


class PlainV41:
    """One whole sequence at a time, in float32, with masks and no cache. With `rounds`, it rounds as it was trained."""

    def __init__(self, config, tensors, rounds=False):
        self.config, self.tensors, self.rounds = config, tensors, rounds

    def __call__(self, tokens):
        streams = self.tensors["embed.weight"][tokens][:, None].repeat(1, self.config["hc_mult"], 1)
        pre, shared = torch.eye(1, self.config["hc_mult"]).expand(len(tokens), -1), {}
        for layer in range(self.config["num_hidden_layers"]):
            streams = self.enter(layer, tokens, streams)
            for kind, block in ("attn", partial(self.attend, layer=layer, shared=shared)), ("ffn", self.route):
                x = self.norm(f"layers.{layer}.{kind}_norm", (pre[..., None] * streams).sum(1))
                pre, post, comb = self.mixes(f"layers.{layer}.hc_{kind}", streams)
                streams = post[..., None] * block(f"layers.{layer}.{kind}", x)[:, None] + comb.mT @ streams
        return self.linear("head", self.norm("norm", (pre[..., None] * streams).sum(1))).log_softmax(-1)

    def enter(self, layer, tokens, streams):
        """For a subclass that changes or keeps the streams before a layer."""
        return streams

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, name, x):
        unit = x * (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()
        return unit * self.tensors[f"{name}.weight"] if name else unit

    def round(self, x, *how, **more):
        return rounded(x, *how, **more) if self.rounds else x

    def mixes(self, name, streams):
        count, eps = self.config["hc_mult"], self.config["hc_eps"]
        weight, base, scale = (self.tensors[f"{name}_{part}"] for part in ("fn", "base", "scale"))
        sizes = [count, count, count * count]
        logits = self.norm(None, streams.flatten(1)) @ weight.T * scale.repeat_interleave(torch.tensor(sizes)) + base
        pre, post, comb = logits.split(sizes, 1)
        comb = comb.unflatten(1, (count, count)).softmax(2) + eps
        for axis in [1, *[2, 1] * (self.config["hc_sinkhorn_iters"] - 1)]:
            comb = comb / (comb.sum(axis, keepdim=True) + eps)
        return pre.sigmoid() + eps, 2 * post.sigmoid(), comb

    def rotate(self, x, positions, ratio):
        c, size = self.config, self.config["qk_rope_head_dim"]
        base, yarn, pairs = (
            c["compress_rope_theta" if ratio else "rope_theta"],
            c["rope_scaling"],
            torch.arange(size // 2),
        )
        speeds = base ** (-2 * pairs / size)
        if ratio:  # pairs that turn often within the original context are left alone, and slow ones are slowed
            turns = yarn.get("beta_fast", 32), yarn.get("beta_slow", 1)
            fast, slow = (
                size / 2 * math.log(yarn["original_max_position_embeddings"] / n / math.tau, base) for n in turns
            )
            fast, slow = max(0, math.floor(fast)), min(size - 1, math.ceil(slow))
            speeds = speeds.lerp(speeds / yarn["factor"], ((pairs - fast) / (slow - fast)).clamp(0, 1))
        angles = (positions[:, None] * speeds).view(len(x), *[1] * (x.ndim - 2), size // 2)
        turned = torch.complex(x[..., -size::2], x[..., 1 - size :: 2]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([x[..., :-size], torch.view_as_real(turned).flatten(-2)], -1)

    def attend(self, name, x, layer, shared):
        c, at, ratio = self.config, torch.arange(len(x)), self.config["compress_ratios"][layer]
        narrow = self.norm(f"{name}.q_norm", self.linear(f"{name}.wq_a", x))
        queries = self.rotate(self.linear(f"{name}.wq_b", narrow).unflatten(1, (-1, c["head_dim"])), at, ratio)
        rows = self.round(self.rotate(self.norm(f"{name}.kv_norm", self.linear(f"{name}.wkv", x)), at, ratio), 32, 8)
        seen = (at <= at[:, None]) & (at > at[:, None] - c["sliding_window"])
        if layer in c["kv_source_layer_ids"]:
            shared |= self.compress(name, x, ratio)
        if layer in c["index_source_layer_ids"]:
            shared |= self.select(f"{name}.indexer", x, narrow, layer, shared)
        if ratio:
            rows, seen = torch.cat([rows, shared["entries"]]), torch.cat([seen, shared["picked"]], 1)
        logits = (queries @ rows.T * c["head_dim"] ** -0.5).masked_fill(~seen[:, None], -math.inf)
        sinks = self.tensors[f"{name}.attn_sink"][:, None].expand(len(x), -1, 1)
        attended = self.rotate(torch.cat([logits, sinks], 2).softmax(2)[..., :-1] @ rows, -at, ratio)
        lower = torch.block_diag(*self.tensors[f"{name}.wo_a.weight"].chunk(c["o_groups"]))
        return self.linear(f"{name}.wo_b", attended.flatten(1) @ lower.T)

    def compress(self, name, x, ratio):
        groups = x[: len(x) // ratio * ratio].unflatten(0, (-1, ratio))
        shares = self.linear(f"{name}.compressor.wgate", groups).softmax(1) if ratio > 1 else 1
        entries = self.norm(f"{name}.compressor.norm", (self.linear(f"{name}.compressor.wkv", groups) * shares).sum(1))
        keys, at = (
            self.norm(f"{name}.indexer.k_norm", self.linear(f"{name}.indexer.wk", entries)),
            torch.arange(len(groups)),
        )
        return {
            "entries": self.round(self.rotate(entries, at * ratio, ratio), 16, 4, e4m3_scales=True),
            "keys": self.round(self.rotate(keys, at * ratio, ratio), 32, 4),
        }

    def select(self, name, x, narrow, layer, shared):
        c, at, ratio, keys = self.config, torch.arange(len(x)), self.config["compress_ratios"][layer], shared["keys"]
        queries = self.linear(f"{name}.wq_b", narrow).unflatten(1, (c["index_n_heads"], -1))
        matches = (self.round(self.rotate(queries, at, ratio), 32, 4) @ keys.T).relu()
        scores, counts = (
            (matches * self.linear(f"{name}.weights_proj", x)[..., None]).sum(1),
            (at[:, None] + 1) // ratio,
        )
        scores = scores.masked_fill(
            (torch.arange(len(keys)) >= counts) | ~shared.get("candidates", at[0] == 0), -math.inf
        )
        found = {"picked": _best(scores, c["index_topk"])}
        if layer == c["candidate_source_layer_id"]:
            size = c["candidate_block_size"]
            peaks = pad(scores, (0, -len(keys) % size), value=-math.inf).unflatten(1, (-1, size)).amax(2)
            peaks = peaks.masked_fill(torch.arange(peaks.shape[1]) == (counts - 1) // size, math.inf)
            found["candidates"] = _best(peaks, c["candidate_topk_blocks"]).repeat_interleave(size, 1)[:, : len(keys)]
        return found

    def route(self, name, x):
        c, limit = self.config, self.config["swiglu_limit"]

        def mlp(part):
            gate, up = (self.linear(f"{name}.{part}.{each}", x) for each in ("w1", "w3"))
            return self.linear(f"{name}.{part}.w2", silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))

        scores = softplus(self.linear(f"{name}.gate", x)).sqrt()
        shares = scores * _best(scores + self.tensors[f"{name}.gate.bias"], c["num_experts_per_tok"])
        shares = shares / shares.sum(1, keepdim=True) * c["routed_scaling_factor"]
        return mlp("shared_experts") + sum(share[:, None] * mlp(f"experts.{at}") for at, share in enumerate(shares.T))


def _best(scores, count):
    """A mask of each row's best finite scores. Of equals, the earliest."""
    return (scores.argsort(dim=1, descending=True, stable=True).argsort(1) < count) & (scores > -math.inf)


def publish(source, folder, block):
    """A saved model under the published names, with MXFP4 experts and FP8 in blocks. Returns the weights as floats."""
    stored, floats = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc", "hc_head")
        name = name.replace(".attn.norm.", ".attn.kv_norm.")
        stored[name] = floats[name] = tensor
        is_expert = ".experts." in name
        if is_expert or re.search(r"(attn\.(wq_.|wkv|wo_.)|indexer\.wq_b|shared_experts\.w.)\.weight", name):
            rows, columns, largest = (1, 32, 6) if is_expert else (block, block, 448)
            blocks = tensor.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
            scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).log2().ceil().exp2()
            if is_expert:
                levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
                codes = ((blocks / scales).abs()[..., None] - levels).abs().argmin(-1)
                values, nibbles = levels[codes].copysign(blocks), (codes + 8 * (blocks < 0)).view(tensor.shape).byte()
                stored[name] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int8)
            else:
                stored[name] = (values := (blocks / scales).to(torch.float8_e4m3fn)).view(tensor.shape)
            stored[name.replace(".weight", ".scale")] = scales[:, 0, :, 0].to(torch.float8_e8m0fnu)
            floats[name] = (values.float() * scales).view(tensor.shape)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = scheme(block)
    if config["model_type"] == "deepseek_v4":
        config["expert_dtype"] = config["quantization_config"].pop("expert_dtype")
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    return floats


def scheme(block):
    fields = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "expert_dtype": "fp4"}
    return fields | {"weight_block_size": [block, block]}
