"""Makes the fixtures in gguf/ with llama.cpp's own converter, quantizer, tokenizer and forward pass.

    PYTHONPATH=$LLAMA_CPP:$LLAMA_CPP/gguf-py:../../support python write_gguf.py [CASE ...]

It needs llama.cpp's source, its llama-quantize on PATH, llama-cpp-python and sentencepiece.

Each model is a tiny random one. answers.json has llama.cpp's logprobs of a prompt under each, with its weights widened
to float32 so that no activation is rounded; and llama.cpp's tokens for some texts under each vocabulary.
"""

import io
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import conversion
import gguf
import llama_cpp
import sentencepiece
import tokenizers
import torch
import transformers
from conversion.base import TextModel
from safetensors.torch import load_file, save_file

import tiny

HERE = Path(__file__).parent / "gguf"
PROMPT = torch.randint(3, 48, (40,), generator=torch.Generator().manual_seed(0)).tolist()
SIZES = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 256}
HEADS = {"head_dim": 16}
TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
SLOW = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
YARN = SLOW | {"rope_type": "yarn", "factor": 8.0}
GRANITE = TWO_HEADS | {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "residual_multiplier": 0.7}
GRANITE |= {"logits_scaling": 0.5}
MROPE = {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
DELTA = HEADS | {"linear_num_value_heads": 6, "rope_parameters": MROPE}
DELTA |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 32}
DELTA_MOE = DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
LATENT = EXPERTS | {"n_routed_experts": 4, "q_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 32}
LATENT |= {"routed_scaling_factor": 1.5, "num_nextn_predict_layers": 0, "scoring_func": "sigmoid"}
INDEXED = LATENT | {
    "index_topk": 64,
    "index_head_dim": 64,
    "index_n_heads": 2,
}  # llama.cpp and transformers both break ties as they like
STEP = EXPERTS | HEADS | {"moe_num_experts": 4, "share_expert_dim": 32, "num_attention_groups": 2}
STEP |= {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"], "rope_theta": [5e4, 1e3, 1e3]}
STEP |= {"partial_rotary_factors": [0.5, 1.0, 1.0], "norm_expert_weight": True, "moe_router_activation": "sigmoid"}
LLAMA3 = SLOW | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA4 = HEADS | {"global_head_dim": 32, "vocab_size_per_layer_input": 48}
LLAMA4 = HEADS | {"layer_types": ["chunked_attention"] * 3 + ["full_attention"], "no_rope_layers": [1, 1, 1, 0]}
LLAMA4 |= {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1, "intermediate_size_mlp": 64}
LLAMA4 |= {"moe_layers": [1, 3], "interleave_moe_layer_step": 2}
NEMOTRON = HEADS | EXPERTS | {"mamba_num_heads": 4, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32}
LONG = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0, 1.5] * 3, "long_factor": [2.0, 3.0] * 3}
TYPES = "Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS IQ4_NL MXFP4 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ3_S TQ2_0"

# A family, what it has otherwise, and the converter's options.
MODELS = {
    "llama": ("llama", HEADS | {"attention_bias": True, "mlp_bias": True}, {"split_max_tensors": 20}),
    "llama3": ("llama", HEADS | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, {"fuse_qkv": True}),
    "types": ("llama", {"hidden_size": 256, "head_dim": 16, "num_hidden_layers": 3} | TWO_HEADS, {}),
    "mixtral": ("mixtral", HEADS | {"num_local_experts": 4}, {}),
    "phi3": ("phi3", TWO_HEADS | {"original_max_position_embeddings": 32, "partial_rotary_factor": 0.75}, {}),
    "qwen2": ("qwen2", TWO_HEADS | {"rope_parameters": YARN}, {}),
    "qwen3": ("qwen3", HEADS, {}),
    "qwen3_moe": ("qwen3_moe", HEADS | EXPERTS | {"num_experts": 4, "norm_topk_prob": True}, {}),
    "qwen3_next": ("qwen3_next", DELTA_MOE, {}),
    "qwen3_5": ("qwen3_5", DELTA, {}),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA_MOE, {"fuse_gate_up_exps": True}),
    "gemma3": ("gemma3", HEADS | {"query_pre_attn_scalar": 16, "layer_types": None, "num_hidden_layers": 6}, {}),
    "gpt_oss": (
        "gpt_oss",
        HEADS | {"num_local_experts": 4, "swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": True}},
        {},
    ),
    "granite": ("granite", GRANITE, {}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 4}, {}),
    "granite_hybrid": ("granite_hybrid", GRANITE | {"mamba_n_heads": 4, "mamba_d_head": 16}, {}),
    "deepseek_v3": ("deepseek_v3", LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}, {}),
    "deepseek_v32": ("deepseek_v32", INDEXED, {}),
    "glm_moe_dsa": ("glm_moe_dsa", INDEXED, {}),
    "glm4_moe": ("glm4_moe", HEADS | EXPERTS | {"n_routed_experts": 4, "num_nextn_predict_layers": 0}, {}),
    "gemma4": ("gemma4", GEMMA4 | {"num_experts": 4, "moe_intermediate_size": 32}, {}),
    "gemma4_small": ("gemma4_small", GEMMA4 | {"hidden_size_per_layer_input": 32}, {}),
    "llama4": ("llama4", LLAMA4 | {"rope_parameters": LLAMA3 | {"high_freq_factor": 1.0}}, {}),
    "minimax_m2": ("minimax_m2", HEADS | {"rotary_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}, {}),
    "mimo_v2": ("mimo_v2", EXPERTS | {"n_routed_experts": 4, "head_dim": 24, "v_head_dim": 16}, {}),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*-"}, {}),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "ME*E"}, {}),
    "step": ("step", STEP | {"rope_scaling": LLAMA3 | {"rope_theta": 5e4}}, {}),
}
MODELS["phi3"][1]["rope_parameters"] = LONG

TEXTS = [
    "",
    " Hello,  world!  It's 12345.678 o'clock; WE'LL seeHTTPServer_v2.\n\n\tif (x1 <= y) { a/b }/\r\n   ",
    "<s>[INST] naïve café, été 2024年の東京タワー, 北京ABC 한국어 नमस्ते 🦙!</s> next<|end|>\n  <think>last",
]
ADDED = ["<|end|>", "[INST]"]


def convert(folder, out, vocabulary="_set_vocab_none", **options):
    config = json.loads((folder / "config.json").read_text())
    kind = conversion.get_model_class(config["architectures"][0])
    changes = {"model_arch": kind.model_arch, "no_mtp": True}
    if vocabulary:
        changes["set_vocab"] = lambda self: (
            self._set_vocab_none(),
            self.gguf_writer.add_vocab_size(SIZES["vocab_size"]),
        )
    model = type(kind.__name__, (kind,), changes)(folder, gguf.LlamaFileType.ALL_F32, out, model_name="tiny", **options)
    model.write() if vocabulary else model.write_vocab()


def as_published(folder, family, fields):
    """The converter reads the spellings that these families were published in, and not transformers' own."""
    config = json.loads((folder / "config.json").read_text())
    if family == "step":
        config = tiny.SHAPE | SIZES | tiny.STEP | fields | {"num_hidden_layers": 3, "rms_norm_eps": 1e-5}
        config |= {"architectures": ["Step3p5ForCausalLM"], "model_type": "unknown"}
        tensors = load_file(folder / "model.safetensors")
        kept = {name: each.clone() for name, each in tensors.items() if name.startswith(("model.", "lm_head"))}
        save_file(kept, folder / "model.safetensors")
    if family == "granite_hybrid":
        config["attn_layer_indices"] = [at for at, kind in enumerate(config.pop("layer_types")) if "full" in kind]
        config["model_type"] = "unknown"
    if family == "minimax_m2":
        config["scoring_func"] = "sigmoid"
    if family == "mimo_v2":
        config |= {f"swa_{name}": config[name] for name in ("head_dim", "v_head_dim", "num_attention_heads")}
        config |= {"swa_num_key_value_heads": 4, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        config["hybrid_layer_pattern"] = [int("sliding" in kind) for kind in config["layer_types"]]
        config["rope_parameters"]["partial_rotary_factor"], config["model_type"] = 0.334, "unknown"
    if family == "nemotron_h" and "E" not in fields["hybrid_override_pattern"]:
        config = {key: value for key, value in config.items() if not re.search("expert|_group$", key)}
        config |= {"model_type": "unknown", "hybrid_override_pattern": fields["hybrid_override_pattern"]}
    if family.startswith("gemma"):
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 48}, "added_tokens": []}))
    (folder / "config.json").write_text(json.dumps(config))


def quantize(source, out, kind, *options):
    command = ["llama-quantize", "--allow-requantize", *options, source, out, kind, "1"]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RuntimeError(done.stderr[-1000:])


def logprobs(path):
    floats = {"type_k": 0, "type_v": 0}
    model = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, n_threads=1, n_threads_batch=1, **floats)
    model.eval(PROMPT)
    return torch.tensor(model.scores[: len(PROMPT) - 1]).log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]


def write_model(name, folder):
    family, fields, options = MODELS[name]
    original = tiny.save_tiny_model(folder, family, **SIZES | fields)
    as_published(folder, family, fields)
    convert(folder, folder / "whole.gguf", **options)
    whole, choices = min(folder.glob("whole*.gguf")), ["--keep-split"] * ("split_max_tensors" in options)
    if name == "types":
        places = [
            rf"blk\.{layer}\.{part}\."
            for layer in range(3)
            for part in ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"]
        ]
        for place, kind in zip(places, TYPES.split(), strict=True):
            choices += ["--tensor-type", f"{place}={kind}"]
    quantize(whole, HERE / f"{name}.gguf", {"types": "Q4_K_M", "gpt_oss": "MXFP4_MOE"}.get(name, "Q4_0"), *choices)
    quantize(min([*HERE.glob(f"{name}.gguf"), *HERE.glob(f"{name}-0*")]), folder / "widened.gguf", "F32")
    theirs = tiny.logprobs_of(original, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    print(f"{name}: before rounding, llama.cpp is {(logprobs(whole) - theirs).abs().max():.1e} from transformers")
    return [round(each, 5) for each in logprobs(folder / "widened.gguf").tolist()]


def tokens_under(path, **settings):
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False, kv_overrides=settings)
    return [model.tokenize(text.encode(), special=True) for text in TEXTS]


def write_vocabularies(folder):
    """The byte-level one has tokens that cross the edges of words, so that each rule for those gives other tokens."""
    from spillgate.engine.checkpoints.gguf.tokenizer import _RULES

    corpus = [text[start:] for text in TEXTS for start in range(0, 60, 3)]
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=420)
    config.save_pretrained(folder)
    pieces = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    pieces |= {"remove_extra_whitespaces": False, "control_symbols": ADDED, "user_defined_symbols": ["<think>"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus), model_writer=(trained := io.BytesIO()), vocab_size=420, **pieces
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    convert(folder, HERE / "sentencepiece.gguf", vocabulary=None)
    (folder / "tokenizer.model").unlink()

    backend, spelling = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    backend.pre_tokenizer = spelling(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=410, initial_alphabet=spelling.alphabet(), max_token_length=7)
    backend.train_from_iterator(corpus, trainer)
    backend.add_tokens(["<think>"])
    named = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ADDED}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)
    tokenizer.chat_template = {"default": "{{ bos_token }}{{ messages[0].content }}<|end|>", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(folder)
    TextModel.get_vocab_base_pre = lambda *_: "llama-bpe"  # it knows only published vocabularies, by a hash
    convert(folder, HERE / "bytes.gguf", vocabulary=None)
    by_rule = {rule: tokens_under(HERE / "bytes.gguf", **{"tokenizer.ggml.pre": rule}) for rule in _RULES}
    return by_rule | {"sentencepiece": tokens_under(HERE / "sentencepiece.gguf")}


def main():
    HERE.mkdir(exist_ok=True)
    path = HERE / "answers.json"
    answers = (json.loads(path.read_text()) if path.exists() else {}) | {"prompt": PROMPT, "texts": TEXTS}
    for name in sys.argv[1:] or [*MODELS, "tokens"]:
        with tempfile.TemporaryDirectory() as folder:
            answers[name] = write_vocabularies(Path(folder)) if name == "tokens" else write_model(name, Path(folder))
        lines = [f"{json.dumps(name)}: {json.dumps(entry, separators=',:')}" for name, entry in answers.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
