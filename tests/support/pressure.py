"""One workload that takes a model through all that the cache does, held to transformers."""

import torch

from spillgate.engine import Request, SamplingParams
from tiny import VOCAB, logprobs_of, random_prompt, run, tokens_in

FAMILIES_WITH_GROUPS = ["gemma3", "gpt_oss", "step", "granite_hybrid", "qwen3_next", "qwen3_5"]
PRESSED = {
    "block_size": 8,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
    "num_gpu_blocks_override": 30,
    "kv_offloading_size": 0.05,
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
}
# A reply of few different tokens repeats itself, so some drafts are right and some are wrong.
FAVOURED = dict.fromkeys([5, 6, 7], 30.0)
SAMPLING = SamplingParams(temperature=0, max_tokens=40, logit_bias=FAVOURED, logprobs=0, ignore_eos=True)


def assert_right_under_pressure(engine, model, tolerance):
    """Questions about one long prefix, then a second turn of each. `engine` has the `PRESSED` settings."""
    bias = torch.tensor([FAVOURED.get(token, 0.0) for token in range(VOCAB)])
    prompts = [random_prompt(0, 75) + random_prompt(seed, 6 * seed) for seed in range(1, 6)]
    for turn in range(2):
        outputs = run(engine, *(Request(id=str(at), prompt=each, sampling=SAMPLING) for at, each in enumerate(prompts)))
        for at, prompt in enumerate(prompts):
            reply, scores = tokens_in(own := outputs[str(at), 0]), [each.logprob for o in own for each in o.logprobs]
            right = logprobs_of(model, prompt + reply)[-SAMPLING.max_tokens - 1 : -1]
            chosen = right[range(len(right)), reply]
            assert (torch.tensor(scores) - chosen).abs().max() < tolerance
            assert ((right + bias).amax(-1) - chosen - bias[reply]).max() < tolerance
            prompts[at] = prompt + reply + random_prompt(turn, 3)

    stats = engine.stats()
    assert stats.preemptions and stats.tiers["device"].hit_tokens and stats.tiers["host"].hit_tokens
    assert 0 < stats.speculation.accepted_tokens < stats.speculation.draft_tokens
    assert stats.kv_usage == 0
