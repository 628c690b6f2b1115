"""Tiny random models, and what transformers makes of them."""

from functools import partial

import torch
import transformers

DEEPSEEK = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 24,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
}
# With few heads, scores tie at zero, and transformers breaks ties as it likes.
INDEXED = DEEPSEEK | {"index_n_heads": 24, "index_head_dim": 24, "index_topk": 8}


def latent(config_class, defaults):
    return lambda **given: config_class(**defaults | given | {"num_key_value_heads": given["num_attention_heads"]})


FAMILIES = {
    "llama": transformers.LlamaConfig,
    "mistral": transformers.MistralConfig,
    "qwen2": transformers.Qwen2Config,
    "qwen3": transformers.Qwen3Config,
    "qwen3_moe": partial(transformers.Qwen3MoeConfig, num_experts=20, num_experts_per_tok=3, moe_intermediate_size=24),
    "mixtral": transformers.MixtralConfig,
    "granitemoe": transformers.GraniteMoeConfig,
    "deepseek_v3": latent(transformers.DeepseekV3Config, DEEPSEEK),
    "deepseek_v32": latent(transformers.DeepseekV32Config, INDEXED),
    "glm_moe_dsa": latent(transformers.GlmMoeDsaConfig, INDEXED),
}
VOCAB = 211
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_tiny_model(folder, family="llama", shard_size="1GB", **overrides):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(FAMILIES[family](**SHAPE | overrides)).eval()
    # Fresh norms are all ones and fresh biases all zeros, which would hide a kernel that ignored them.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(mean=float("norm" in name), std=0.15)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def random_prompt(seed, length):
    return torch.randint(3, VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def logprobs_of(model, tokens):
    """Row i scores the token after tokens[i]."""
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def greedy_tokens(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logprobs_of(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def run(engine, *requests):
    """Each choice's outputs, by (request id, index)."""
    outputs = {}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for output in engine.step():
            outputs.setdefault((output.request_id, output.index), []).append(output)
    return outputs


def tokens_in(outputs):
    return [token for output in outputs for token in output.token_ids]
