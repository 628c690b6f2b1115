"""Engram and the drafters of tiny DeepSeek-V4s and V4.1s, under their published names, with cacheless oracles."""

import json
import math
import zlib
from itertools import accumulate

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from deepseek_v4 import V4, V41, PlainV41, _random, _v41_shapes, save_v4, write_v41_config
from tiny import VOCAB

FOLDED = (VOCAB + 1) // 2
PRIMES = [[53, 59, 61, 67, 71, 73], [79, 83, 89, 97, 101, 103]]
ENGRAM = {"engram_layer_ids": [1, 3], "engram_num_embeddings": list(map(sum, PRIMES)), "engram_vocab_size": 50}
ENGRAM |= {"engram_max_ngram_size": 4, "engram_n_heads": 2, "engram_head_dim": 64, "engram_pad_token_id": 3}
ENGRAM |= {"engram_compressed_vocab_size": FOLDED}
DSPARK = {"dspark_block_size": 4, "dspark_noise_token_id": VOCAB - 1, "dspark_markov_rank": 32}
V41_DSPARK = DSPARK | {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 3, "num_nextn_predict_layers": 2}
V41_DSPARK |= {"dspark_target_layer_ids": [3, 5, 6], "compress_ratios": V41["compress_ratios"] + [0, 0]}
V4_DSPARK = DSPARK | {"dspark_target_layer_ids": [1, 3], "n_mtp_layers": 2}


def drawn(shapes):
    """A tensor depends on its name and shape alone, so that stored answers stay right."""

    def draw(name, shape):
        torch.manual_seed(zlib.crc32(name.encode()))
        return _random(name, shape) * (8 if name.endswith(("q_weight", "k_weight")) else 1)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def save_tokenizer(folder):
    """Tokens 2n and 2n + 1 fold to n."""
    words = [word for n in range(FOLDED) for word in (f"e{n}", f" É{n}\n")]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words[:VOCAB])}, words[0]))
    tokenizer.save(str(folder / "tokenizer.json"))


def save_whole_v41(folder, **overrides):
    """With Engram and DSpark."""
    c = write_v41_config(folder, **ENGRAM | V41_DSPARK | overrides)
    width, streams, size = c["hidden_size"], c["hc_mult"], c["engram_head_dim"]
    tensors = drawn(_v41_shapes(c) | _dspark_shapes(c, c["num_nextn_predict_layers"]))
    for layer, rows in zip(c["engram_layer_ids"], c["engram_num_embeddings"], strict=True):
        shapes = {"wkv.weight": ((streams + 1) * width, 6 * size), "embed.weight": (rows, size)}
        shapes |= {"q_weight": (streams, width), "k_weight": (streams, width)}
        tensors |= drawn({f"layers.{layer}.engram.{name}": shape for name, shape in shapes.items()})
        table = f"layers.{layer}.engram.embed"
        tensors[f"{table}.weight"] = tensors[f"{table}.weight"].to(torch.float8_e4m3fn)
        tensors[f"{table}.scale"] = (2.0 ** torch.randint(-2, 2, (rows, size // 32))).to(torch.float8_e8m0fnu)
    save_file(tensors, folder / "model.safetensors")
    save_tokenizer(folder)
    return WholeV41(c, tensors)


def save_whole_v4(folder, method):
    model, width = save_v4(folder).model, V4["hidden_size"]
    c = V4 | {"rms_norm_eps": model.config.rms_norm_eps} | (V4_DSPARK if method == "dspark" else {})
    if method == "dspark":
        shapes, last = _dspark_shapes(c, 2), "mtp.1"
        shapes = {
            name.replace(".embed.", ".markov_w1.").replace(".head.", ".markov_w2."): shapes[name] for name in shapes
        }
    else:
        shapes, last = _layer_shapes(c, 1), "mtp.0"
        shapes |= {f"mtp.0.{part}norm.weight": (width,) for part in "eh"}
        shapes |= {f"mtp.0.{part}_proj.weight": (width, width) for part in "eh"}
    tensors = drawn(shapes | {f"{last}.hc_head_fn": (4, 4 * width), f"{last}.hc_head_base": (4,)})
    tensors |= drawn({f"{last}.hc_head_scale": (1,)})
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    stated = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(stated | (V4_DSPARK if method == "dspark" else {})))
    tensors = {name.replace("markov_w1", "embed").replace("markov_w2", "head"): tensors[name] for name in tensors}
    return WholeV4(
        c, tensors | {"embed.weight": model.model.embed_tokens.weight, "head.weight": model.lm_head.weight}, model
    )


def _layer_shapes(c, count):
    own = {"num_hidden_layers": count, "kv_source_layer_ids": [], "index_source_layer_ids": []}
    shapes = _v41_shapes(c | own | {"n_routed_experts": c.get("dspark_n_routed_experts", c["n_routed_experts"])})
    layers = {name.replace("layers.", "mtp."): shape for name, shape in shapes.items() if name.startswith("layers.")}
    return layers | {f"mtp.{count - 1}.norm.weight": (c["hidden_size"],)}


def _dspark_shapes(c, count):
    width, rank, last = c["hidden_size"], c["dspark_markov_rank"], f"mtp.{count - 1}"
    shapes = {"mtp.0.main_proj": (width, width * len(c["dspark_target_layer_ids"])), "mtp.0.main_norm": (width,)}
    shapes |= {f"{last}.markov_head.{part}": (c["vocab_size"], rank) for part in ("embed", "head")}
    shapes[f"{last}.confidence_head.proj"] = 1, width + rank
    return _layer_shapes(c, count) | {f"{name}.weight": shape for name, shape in shapes.items()}


class WholeV41(PlainV41):
    lagged = True

    def enter(self, layer, tokens, streams):
        if layer in self.config["engram_layer_ids"]:
            name, count = f"layers.{layer}.engram", self.config["hc_mult"]
            scales = self.tensors[f"{name}.embed.scale"].float().repeat_interleave(32, 1)
            rows = (self.tensors[f"{name}.embed.weight"].float() * scales)[self.rows(layer, tokens)]
            keys, value = self.linear(f"{name}.wkv", rows.flatten(1)).unflatten(1, (count + 1, -1)).split(count, 1)
            weight = self.tensors[f"{name}.q_weight"] * self.tensors[f"{name}.k_weight"]
            z = (self.norm(None, streams) * self.norm(None, keys) * weight).sum(2, keepdim=True) / weight.shape[
                1
            ] ** 0.5
            streams = streams + value * z.abs().clamp(min=1e-6).sqrt().copysign(z).sigmoid()
        self.entering = [*self.entering[:layer], streams] if layer else [streams]
        return streams

    def rows(self, layer, tokens):
        c, found = self.config, []
        primes, bound = PRIMES[c["engram_layer_ids"].index(layer)], (2**63 - 1) // FOLDED // 2
        factors = [2 * int(each) + 1 for each in np.random.default_rng(10007 * layer).integers(0, bound, 4)]
        folded = [token // 2 for token in [c["engram_pad_token_id"]] * 3 + list(tokens)]
        for at in range(3, len(folded)):
            hashes = list(accumulate((folded[at - back] * factors[back] for back in range(4)), int.__xor__))
            found.append([hashes[1 + n // 2] % prime + sum(primes[:n]) for n, prime in enumerate(primes)])
        return torch.tensor(found)

    def taps(self, tokens):
        self(tokens)
        return [self.entering[layer] for layer in self.config["dspark_target_layer_ids"]]

    @torch.no_grad()
    def dspark(self, tokens, count, bias=0):
        """A block that is cut short sees as many more of the rows before it."""
        c, start = self.config, len(tokens) - 1
        means = torch.cat([each.mean(1) for each in self.taps(tokens[:-1])], 1)
        context = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", means))
        block = self.tensors["embed.weight"][[tokens[-1]] + [c["dspark_noise_token_id"]] * (count - 1)]
        seen = (torch.arange(start + count) >= start + count - c["dspark_block_size"] - c["sliding_window"])[None]
        _, logits = self.drafter(2, block[:, None].repeat(1, 4, 1), context, seen)
        drafts = tokens[-1:]
        for row in logits:
            previous = self.tensors["mtp.1.markov_head.embed.weight"][drafts[-1]]
            drafts.append(int((row + self.linear("mtp.1.markov_head.head", previous) + bias).argmax()))
        return drafts[1:]

    def drafter(self, layers, streams, context, seen):
        """The streams that leave it, and their logits. Its rows follow those of `context`."""
        c, last, pre = self.config, f"mtp.{layers - 1}", torch.eye(1, 4)
        routing = PlainV41(c | {"num_experts_per_tok": c.get("dspark_num_experts_per_tok", 2)}, self.tensors)
        for name, kind in ((f"mtp.{layer}", kind) for layer in range(layers) for kind in ("attn", "ffn")):
            own, post, comb = self.mixes(f"{name}.hc_{kind}", streams)
            x = self.norm(f"{name}.{kind}_norm", ((pre if self.lagged else own)[..., None] * streams).sum(1))
            x = routing.route(f"{name}.ffn", x) if kind == "ffn" else self.attend_to(f"{name}.attn", x, context, seen)
            pre, streams = own, post[..., None] * x[:, None] + comb.mT @ streams
        if not self.lagged:
            weight, base, scale = (self.tensors[f"{last}.hc_head_{part}"] for part in ("fn", "base", "scale"))
            pre = (self.norm(None, streams.flatten(1)) @ weight.T * scale + base).sigmoid() + c["hc_eps"]
        return streams, self.linear("head", self.norm(f"{last}.norm", (pre[..., None] * streams).sum(1)))

    def attend_to(self, name, x, context, seen):
        c, at = self.config, torch.arange(len(context) + len(x))
        queries = self.linear(f"{name}.wq_b", self.norm(f"{name}.q_norm", self.linear(f"{name}.wq_a", x)))
        queries = queries.unflatten(1, (-1, c["head_dim"]))
        queries = self.rotate(queries if self.lagged else self.norm(None, queries), at[len(context) :], 0)
        rows = self.rotate(self.norm(f"{name}.kv_norm", self.linear(f"{name}.wkv", torch.cat([context, x]))), at, 0)
        logits = (queries @ rows.T * c["head_dim"] ** -0.5).masked_fill(~seen[:, None], -math.inf)
        sinks = self.tensors[f"{name}.attn_sink"][:, None].expand(len(x), -1, 1)
        attended = self.rotate(torch.cat([logits, sinks], 2).softmax(2)[..., :-1] @ rows, -at[len(context) :], 0)
        lower = torch.block_diag(*self.tensors[f"{name}.wo_a.weight"].chunk(c["o_groups"]))
        return self.linear(f"{name}.wo_b", attended.flatten(1) @ lower.T)


class WholeV4(WholeV41):
    """The model itself is transformers'."""

    lagged = False

    def __init__(self, config, tensors, model):
        super().__init__(config, tensors)
        self.model = model

    def leaving(self, tokens):
        found = []
        hooks = [
            each.register_forward_hook(lambda *given: found.append(given[2][0])) for each in self.model.model.layers
        ]
        self.model(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return found

    def taps(self, tokens):
        leaving = self.leaving(tokens)
        return [leaving[layer] for layer in self.config["dspark_target_layer_ids"]]

    @torch.no_grad()
    def mtp(self, tokens, count, bias=0):
        """Each state stands at its own position, with the token after it."""
        states, text = self.leaving(tokens[:-1])[-1], list(tokens)
        for _ in range(count):
            token = self.linear("mtp.0.e_proj", self.norm("mtp.0.enorm", self.tensors["embed.weight"][text[1:]]))
            streams, at = self.linear("mtp.0.h_proj", self.norm("mtp.0.hnorm", states)), torch.arange(len(states))
            seen = (at <= at[:, None]) & (at > at[:, None] - self.config["sliding_window"])
            left, logits = self.drafter(1, streams + token[:, None], token[:0], seen)
            states, text = torch.cat([states, left[-1:]]), [*text, int((logits[-1] + bias).argmax())]
        return text[len(tokens) :]


# V4.1-Flash's own.
FLASH_ENGRAM = {"engram_layer_ids": [1, 14], "engram_num_embeddings": [384006168, 384016682], "engram_n_heads": 8}
FLASH_ENGRAM |= {"engram_vocab_size": 16_000_000, "engram_max_ngram_size": 4, "engram_head_dim": 256}
FLASH_ENGRAM |= {"engram_compressed_vocab_size": 99092, "engram_pad_token_id": 2}


def save_with_tables(folder, least_prime, rows, fill=b""):
    """A tiny V4.1 whose tables have V4.1-Flash's rows. They are a hole in the file, unless `fill` writes them."""
    own = {"engram_n_heads": 8, "engram_head_dim": 256, "engram_vocab_size": least_prime, "engram_num_embeddings": rows}
    c, header, end = write_v41_config(folder, **ENGRAM | own), {}, 0
    shapes, tables = _v41_shapes(c), {}
    for name, count in zip(("layers.1.engram", "layers.3.engram"), rows, strict=True):
        shapes |= {f"{name}.wkv.weight": (320, 24 * 256), f"{name}.q_weight": (4, 64), f"{name}.k_weight": (4, 64)}
        tables |= {f"{name}.embed.weight": ("F8_E4M3", (count, 256)), f"{name}.embed.scale": ("F8_E8M0", (count, 8))}
    for name, (dtype, shape) in ({name: ("F32", shape) for name, shape in shapes.items()} | tables).items():
        start, end = end, end + math.prod(shape) * (4 if dtype == "F32" else 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensor.numpy().tobytes() for tensor in drawn(shapes).values())
        file.truncate(8 + len(text) + end)
        while fill and (left := 8 + len(text) + end - file.tell()):
            file.write(fill[:left])
    save_tokenizer(folder)
    return folder
