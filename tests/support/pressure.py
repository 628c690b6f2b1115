"""One workload that takes a model through all that the cache does, held to transformers."""

import torch

from spillgate.engine import Request, SamplingParams
from tiny import VOCAB, logprobs_of, random_prompt, tokens_in

FAMILIES_WITH_GROUPS = ["gemma3", "gpt_oss", "step", "granite_hybrid", "qwen3_next", "qwen3_5"]
FAMILIES_WITH_GROUPS += ["gemma4", "gemma4_small", "llama4", "mimo_v2", "nemotron_h"]
PRESSED = {
    "block_size": 8,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 32,
    "num_gpu_blocks_override": 14,
    "kv_offloading_size": 0.05,
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
}
# A reply of few different tokens repeats itself, so some drafts are right and some are wrong.
FAVOURED = dict.fromkeys([5, 6, 7], 30.0)
SAMPLING = SamplingParams(temperature=0, max_tokens=40, logit_bias=FAVOURED, logprobs=0, ignore_eos=True)


def interrupting(engine, prompts):
    """Each prompt's outputs. It comes once the one before is under way, and is more urgent."""
    outputs = [[] for _ in prompts]
    for at, prompt in enumerate(prompts):
        engine.add(Request(id=str(at), prompt=prompt, sampling=SAMPLING, priority=-at))
        while engine.busy and (len(outputs[at]) < 2 or prompt is prompts[-1]):
            for output in engine.step():
                outputs[int(output.request_id)].append(output)
    return outputs


def assert_right_under_pressure(engine, model, tolerance):
    """Questions about one long prefix, then a second turn of each. `engine` has the `PRESSED` settings."""
    bias = torch.tensor([FAVOURED.get(token, 0.0) for token in range(VOCAB)])
    prompts = [random_prompt(0, 75) + random_prompt(seed, 6 * seed) for seed in range(1, 6)]
    for turn in range(2):
        for at, (prompt, outputs) in enumerate(zip(prompts, interrupting(engine, prompts), strict=True)):
            reply, scores = tokens_in(outputs), [each.logprob for output in outputs for each in output.logprobs]
            right = logprobs_of(model, prompt + reply)[-SAMPLING.max_tokens - 1 : -1]
            chosen = right[range(len(right)), reply]
            assert (torch.tensor(scores) - chosen).abs().max() < tolerance
            assert ((right + bias).amax(-1) - chosen - bias[reply]).max() < tolerance
            prompts[at] = prompt + reply + random_prompt(turn, 3)

    stats = engine.stats()
    assert stats.preemptions and stats.tiers["device"].hit_tokens and stats.tiers["host"].hit_tokens
    assert 0 < stats.speculation.accepted_tokens < stats.speculation.draft_tokens
    assert stats.kv_usage == 0
