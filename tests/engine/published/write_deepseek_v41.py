"""Writes deepseek_v41.json: llama.cpp's logprobs of a prompt, under a tiny random DeepSeek-V4.1 with Engram.

    PYTHONPATH=$LLAMA_CPP:$LLAMA_CPP/gguf-py:../../support python write_deepseek_v41.py

It needs llama-cpp-python 0.3.38, and the llama.cpp of its source archive. That converter folds the vocabulary and works
out the hashes' constants itself. Experts and KV stay in float32, so that nothing is rounded.
"""

import json
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import torch
from conversion.deepseek41 import DeepseekV41Model

import tiny
from deepseek_v4_parts import save_whole_v41

PROMPT = tiny.random_prompt(0, 96)
# What the converter wants spelled out.
STATED = {"norm_topk_prob": True, "scoring_func": "sqrtsoftplus", "num_hash_layers": 0}


class InFloats(DeepseekV41Model):
    model_arch = DeepseekV41Model.model_arch

    def set_vocab(self):
        self._set_vocab_none()
        self.gguf_writer.add_vocab_size(tiny.VOCAB)

    def _write_mxfp4_experts(self, bid, proj, key):
        names = [f"layers.{bid}.ffn.experts.{n}.{proj}.weight" for n in range(self.hparams["n_routed_experts"])]
        stack = torch.stack([self.model_tensors.pop(name)() for name in names])
        self.gguf_writer.add_tensor(self.format_tensor_name(key, bid), stack.numpy())


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    save_whole_v41(folder, **STATED)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    InFloats(folder, gguf.LlamaFileType.ALL_F32, folder / "tiny.gguf", model_name="tiny", eager=True).write()
    floats = {"type_k": gguf.GGMLQuantizationType.F32, "type_v": gguf.GGMLQuantizationType.F32, "flash_attn": False}
    model = llama_cpp.Llama(
        str(folder / "tiny.gguf"), n_ctx=256, logits_all=True, n_threads=1, n_threads_batch=1, **floats
    )
    model.eval(PROMPT)
    scores = torch.tensor(model.scores[: len(PROMPT) - 1]).log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    answers = {"prompt": PROMPT, "logprobs": [round(each, 6) for each in scores.tolist()]}
    Path(__file__).with_name("deepseek_v41.json").write_text(json.dumps(answers) + "\n")
