"""Tiny drafting heads as plain dense forwards, trained on a tiny target and saved in their published layouts.

They share no code with the engine. Every draft is computed from scratch, with no cache.
"""

import json
from copy import deepcopy

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tiny import save_tiny_model

VOCAB, WIDTH, HEADS, KV_HEADS, HEAD, INNER, LAYERS, THETA, EPS = 24, 64, 4, 2, 16, 88, 4, 1e4, 1e-6
LAYER_CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "rms_norm_eps": EPS,
    "rope_theta": THETA,
    "num_hidden_layers": 1,
}


@torch.no_grad()
def streams(target, tokens):
    """The residual stream entering each layer, and leaving the last; then the normed output."""
    left = []
    hook = target.model.layers[-1].register_forward_hook(lambda _, __, out: left.append(out))
    *entering, output = target.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
    hook.remove()
    return [*entering, *left, output]


def rotate(x, positions):
    angles = positions[:, None] * THETA ** -(torch.arange(0, HEAD, 2) / HEAD)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Head:
    steps = 120

    def __init__(self, target):
        self.target, self.tensors = target, {}
        self.embedding, self.output = target.model.embed_tokens.weight.detach(), target.lm_head.weight.detach()

    def weight(self, name, *shape):
        """Made on first use."""
        if f"{name}.weight" not in self.tensors:
            fresh = 1 + 0.2 * torch.randn(shape) if len(shape) == 1 else torch.randn(shape) * shape[1] ** -0.5
            self.tensors[f"{name}.weight"] = fresh.requires_grad_()
        return self.tensors[f"{name}.weight"]

    def linear(self, name, x, outputs):
        return x @ self.weight(name, outputs, x.shape[-1]).T

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weight(name, x.shape[-1]), EPS)

    def attention(self, name, x, context, *, causal, qk_norm=False):
        """`x` is the last rows of `context`."""

        def heads(letter, rows, count):
            split = (
                self.linear(f"{name}.{letter}_proj", rows, count * HEAD).unflatten(-1, (count, HEAD)).transpose(1, 2)
            )
            return self.norm(f"{name}.{letter}_norm", split) if qk_norm and letter != "v" else split

        positions = torch.arange(context.shape[1])
        q, k = rotate(heads("q", x, HEADS), positions[-x.shape[1] :]), rotate(heads("k", context, KV_HEADS), positions)
        mixed = functional.scaled_dot_product_attention(
            q, k, heads("v", context, KV_HEADS), is_causal=causal, enable_gqa=True
        )
        return self.linear(f"{name}.o_proj", mixed.transpose(1, 2).flatten(2), WIDTH)

    def add_mlp(self, layer, x):
        normed = self.norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (self.linear(f"{layer}.mlp.{part}_proj", normed, INNER) for part in ("gate", "up"))
        return x + self.linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up, WIDTH)

    def train(self, texts):
        features = self.features(streams(self.target, texts))
        self.loss(texts, features, 0)
        optimizer = torch.optim.Adam(self.tensors.values(), lr=8e-3)
        for step in range(self.steps):
            batch = torch.randint(len(texts), (16,))
            optimizer.zero_grad()
            self.loss(texts[batch], features[batch], step).backward()
            optimizer.step()
        return self

    def write(self, folder, config, **more):
        folder.mkdir(exist_ok=True)
        save_file({name: each.detach() for name, each in self.tensors.items()} | more, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))


class RecurrentHead(Head):
    """Row i pairs state i with token i + 1, and predicts token i + 2."""

    ids = torch.arange(VOCAB)  # the target's id of each output

    def loss(self, texts, features, step):
        _, logits = self.forward(self.fuse(features[:, :-2]), texts[:, 1:-1])
        labels = torch.full((VOCAB,), -100).index_put((self.ids,), torch.arange(len(self.ids)))[texts[:, 2:]]
        return functional.cross_entropy(logits.transpose(1, 2), labels)

    @torch.no_grad()
    def draft(self, tokens, count):
        text = torch.tensor([tokens])
        states = self.fuse(self.features(streams(self.target, text[:, :-1])))
        for _ in range(count):
            outputs, logits = self.forward(states, text[:, 1:])
            states, text = (
                torch.cat([states, outputs[:, -1:]], 1),
                torch.cat([text, self.ids[logits[:, -1:].argmax(-1)]], 1),
            )
        return text[0, len(tokens) :].tolist()


class Eagle3(RecurrentHead):
    """The original layout, with a reduced vocabulary and the default taps."""

    layer, taps, options = "midlayer", (2, LAYERS // 2, LAYERS - 3), ()
    ids = torch.tensor([token for token in range(VOCAB) if token % 8])

    def features(self, all_streams):
        return torch.cat([all_streams[layer] for layer in self.taps], -1)

    def fuse(self, features):
        if "fc_norm" in self.options:
            features = torch.cat(
                [self.norm(f"fc_norm.{at}", tap) for at, tap in enumerate(features.split(WIDTH, -1))], -1
            )
        return self.linear(
            "fc", self.norm("input_norm", features) if "norm_before_fc" in self.options else features, WIDTH
        )

    def forward(self, states, tokens):
        normed = self.norm(f"{self.layer}.hidden_norm", states)
        both = torch.cat([self.norm(f"{self.layer}.input_layernorm", self.embedding[tokens]), normed], -1)
        residual = normed if "norm_before_residual" in self.options else states
        x = self.add_mlp(self.layer, residual + self.attention(f"{self.layer}.self_attn", both, both, causal=True))
        final = self.norm("norm", x)
        return final if "norm_output" in self.options else x, self.linear("lm_head", final, len(self.ids))

    def save(self, folder):
        config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "draft_vocab_size": len(self.ids)}
        offsets, present = self.ids - torch.arange(len(self.ids)), torch.isin(torch.arange(VOCAB), self.ids)
        self.write(folder, config | LAYER_CONFIG, d2t=offsets, t2d=present)


class SpeculatorsEagle3(Eagle3):
    """The speculators layout, with its own embedding and every option on."""

    layer, taps, ids = "layers.0", (0, 3, 4), torch.arange(VOCAB)
    options = "norm_before_residual", "norm_output", "norm_before_fc", "fc_norm"

    def __init__(self, target):
        super().__init__(target)
        self.embedding = self.weight("embed_tokens", VOCAB, WIDTH)

    def save(self, folder):
        layers = {"transformer_layer_config": {"model_type": "llama"} | LAYER_CONFIG}
        config = {"speculators_model_type": "eagle3", "eagle_aux_hidden_state_layer_ids": self.taps}
        self.write(folder, config | layers | dict.fromkeys(self.options, True))


class Mtp(RecurrentHead):
    layer = f"model.layers.{LAYERS}"

    def features(self, all_streams):
        return all_streams[-1]

    def fuse(self, features):
        return features

    def forward(self, states, tokens):
        embedded = self.embedding[tokens] * (torch.arange(tokens.shape[1]) > 0)[:, None]
        both = torch.cat([self.norm(f"{self.layer}.enorm", embedded), self.norm(f"{self.layer}.hnorm", states)], -1)
        x = self.linear(f"{self.layer}.eh_proj", both, WIDTH)
        normed = self.norm(f"{self.layer}.input_layernorm", x)
        x = self.add_mlp(self.layer, x + self.attention(f"{self.layer}.self_attn", normed, normed, causal=True))
        final = self.norm(f"{self.layer}.shared_head.norm", x)
        return final, final @ self.output.T

    def save(self, folder):
        """Inside a copy of the target's own checkpoint."""
        self.target.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
        copies = {"embed_tokens": self.embedding.clone(), "shared_head.head": self.output.clone()}
        own = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        self.write(folder, config, **own, **{f"{self.layer}.{name}.weight": each for name, each in copies.items()})


class DFlash(Head):
    outputs_of, mask_token, first_row = (0, 3), 1, 1
    steps = 300

    def features(self, all_streams):
        return torch.cat([all_streams[layer + 1] for layer in self.outputs_of], -1)

    def forward(self, features, anchors, count):
        """The logits for the `count` tokens after the anchor, which follows the features' tokens."""
        context = self.norm("hidden_norm", self.linear("fc", features, WIDTH))
        x = self.embedding[functional.pad(anchors[:, None], (0, count + self.first_row - 1), value=self.mask_token)]
        for layer in "layers.0", "layers.1":
            normed = self.norm(f"{layer}.input_layernorm", x)
            seen = torch.cat([context, normed], 1)
            x = self.add_mlp(layer, x + self.attention(f"{layer}.self_attn", normed, seen, causal=False, qk_norm=True))
        return self.norm("norm", x)[:, self.first_row :] @ self.output.T

    def correction(self, previous):
        return 0

    def loss(self, texts, features, step):
        anchor = 8 + step % (texts.shape[1] - 11)
        logits = self.forward(features[:, :anchor], texts[:, anchor], 3) + self.correction(
            texts[:, anchor : anchor + 3]
        )
        return functional.cross_entropy(logits.transpose(1, 2), texts[:, anchor + 1 : anchor + 4])

    @torch.no_grad()
    def draft(self, tokens, count):
        text, drafts = torch.tensor([tokens]), tokens[-1:]
        for logits in self.forward(self.features(streams(self.target, text[:, :-1])), text[:, -1], count)[0]:
            drafts.append(int((logits + self.correction(drafts[-1])).argmax()))
        return drafts[1:]

    def save(self, folder):
        own = {"mask_token_id": self.mask_token, "target_layer_ids": self.outputs_of}
        config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "block_size": 4, "dflash_config": own}
        self.write(folder, config | LAYER_CONFIG | {"num_hidden_layers": 2})


class DSpark(DFlash):
    first_row = 0

    def correction(self, previous):
        return self.linear("markov_head.markov_w2", self.weight("markov_head.markov_w1", VOCAB, 16)[previous], VOCAB)

    def save(self, folder):
        own = {
            "mask_token_id": self.mask_token,
            "target_layer_ids": self.outputs_of,
            "markov_rank": 16,
            "block_size": 3,
        }
        config = {"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3"}
        self.write(folder, config | own | LAYER_CONFIG | {"num_hidden_layers": 2})


HEADS_BY_NAME = {
    "eagle3": Eagle3,
    "eagle3-speculators": SpeculatorsEagle3,
    "mtp": Mtp,
    "dflash": DFlash,
    "dspark": DSpark,
}

METHODS = "ngram", "draft_model", *HEADS_BY_NAME


class Drafters:
    """A tiny target, and a drafter of each kind that is right about it more often than not."""

    def __init__(self, folder, shared=None):
        """Processes that have the same `shared` folder train each head only once between them."""
        self.folder, self.shared, self.heads = folder, shared or folder, {}
        self.target = save_tiny_model(folder / "target", vocab_size=VOCAB, num_hidden_layers=LAYERS, head_dim=16)
        with torch.no_grad():
            # Weak layers make the next token follow mostly, but not only, from the last: a head can learn that.
            for layer in self.target.model.layers:
                layer.self_attn.o_proj.weight *= 0.02
                layer.mlp.down_proj.weight *= 0.04
            self.target.save_pretrained(folder / "target")
            self.texts = torch.randint(VOCAB, (128, 8))
            for _ in range(16):
                logits = self.target(self.texts).logits[:, -1]
                self.texts = torch.cat([self.texts, logits.argmax(-1, keepdim=True)], 1)
            smaller = deepcopy(self.target)
            smaller.model.layers[-1].mlp.down_proj.weight *= 0.5
            smaller.save_pretrained(folder / "draft_model")

    def head(self, name):
        if name not in self.heads:
            torch.manual_seed(0)
            head, trained = HEADS_BY_NAME[name](self.target), self.shared / f"{name}.pt"
            with FileLock(f"{trained}.lock"):
                if not trained.exists():
                    torch.save(head.train(self.texts).tensors, trained)
            for key, tensor in torch.load(trained).items():
                head.weight(key.removesuffix(".weight"), *tensor.shape).data = tensor
            head.save(self.folder / name)
            self.heads[name] = head
        return self.heads[name]

    def settings(self, name, length=3):
        """For `start`. A length of None is adaptive."""
        if name in HEADS_BY_NAME:
            self.head(name)
        config = {"method": name.partition("-")[0], "num_speculative_tokens": length}
        if name == "ngram":
            config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 4}
        elif name not in ("mtp", "none"):
            config["model"] = str(self.folder / name)
        return {"model": self.folder / ("mtp" if name == "mtp" else "target"), "speculative_config": config}
