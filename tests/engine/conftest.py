from contextlib import ExitStack
from copy import deepcopy

import pytest
import torch

from heads import HEADS_BY_NAME, LAYERS, VOCAB
from spillgate.engine import Engine, EngineConfig
from tiny import save_tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model's folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder)


class Drafters:
    """A tiny target, and a drafter of each kind that is right about it more often than not."""

    METHODS = ("ngram", "draft_model", *HEADS_BY_NAME)

    def __init__(self, folder):
        self.folder, self.heads = folder, {}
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
            self.heads[name] = HEADS_BY_NAME[name](self.target).train(self.texts)
            self.heads[name].save(self.folder / name)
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


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    return Drafters(tmp_path_factory.mktemp("drafters"))


@pytest.fixture(params=Drafters.METHODS)
def method(request):
    return request.param


@pytest.fixture
def start(llama):
    """Starts engines, on the tiny Llama in float32 unless told otherwise, and closes them after the test."""
    with ExitStack() as engines:

        def start(model=llama[0], **settings):
            defaults = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 32}
            defaults["speculative_config"] = {"method": "none"}
            if "kv_cache_memory_bytes" not in settings and "gpu_memory_utilization" not in settings:
                defaults["num_gpu_blocks_override"] = 128
            return engines.enter_context(Engine(EngineConfig(model=str(model), **defaults | settings)))

        yield start
