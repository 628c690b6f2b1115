"""The ids that each token was drawn from, against transformers' own filters."""

import numpy as np
import pytest
from transformers import TopKLogitsWarper, TopPLogitsWarper

from spillgate.engine import Request, RequestError, SamplingParams
from tiny import logprobs_of, random_prompt, run, tokens_in

PROMPT = random_prompt(0, 20)


def request(name, **sampling):
    defaults = {"max_tokens": 25, "ignore_eos": True, "seed": 3, "top_k": 9, "return_sampling_mask": True}
    return Request(id=name, prompt=PROMPT, sampling=SamplingParams(**defaults | sampling))


def masks_in(outputs):
    assert all(len(output.sampling_masks) == len(output.token_ids) for output in outputs)
    return [mask for output in outputs for mask in output.sampling_masks]


@pytest.mark.parametrize("drafts", [0, 4])
def test_masks_are_what_the_filters_leave(start, llama, drafts):
    speculation = {"method": "draft_model", "model": str(llama[0]), "num_speculative_tokens": drafts}
    engine = start(speculative_config=speculation if drafts else None, watermark_config={"key": 1})
    silent = {"top_p": 0.7, "return_sampling_mask": False}
    requests = request("0", **silent), request("1", top_p=0.7), request("2", **silent), request("3", temperature=0)
    before, asking, between, greedy = (each for _, each in sorted(run(engine, *requests).items()))
    assert max(len(output.token_ids) for output in asking) == 1 + drafts

    scores = logprobs_of(llama[1], PROMPT + tokens_in(asking))[len(PROMPT) - 1 : -1]
    left = TopPLogitsWarper(0.7)(None, TopKLogitsWarper(9)(None, scores)).isfinite()
    assert masks_in(asking) == [row.nonzero()[:, 0].tolist() for row in left]
    assert masks_in(greedy) == [[token] for token in tokens_in(greedy)]
    assert tokens_in(before) == tokens_in(asking)
    assert all(output.sampling_masks is None for output in before + between)


def test_masks_end_at_a_stop_token_inside_a_draft(start, llama):
    engine = start(speculative_config={"method": "draft_model", "model": str(llama[0]), "num_speculative_tokens": 4})
    whole = run(engine, request("whole"))["whole", 0]
    stopped = run(engine, request("stopped", stop_token_ids=(tokens_in(whole)[3],)))["stopped", 0]
    assert masks_in(stopped) == masks_in(whole)[:4]


class Alternating:
    """Allows tokens 10 to 12, then 40 and 41, and so on."""

    def __init__(self):
        self.taken = 0

    def fill_mask(self, bits):
        bits[:] = 0
        bits[self.taken % 2] = np.int32([7 << 10, 3 << 8][self.taken % 2])

    def accept(self, token):
        self.taken += 1
        return True

    def copy(self):
        return Alternating()


def test_a_grammars_mask_and_the_samplers_share_a_buffer(start):
    engine = start()
    engine.add(request("bound", max_tokens=6), Alternating())
    outputs = run(engine, request("free"))
    assert masks_in(outputs["bound", 0]) == [[10, 11, 12], [40, 41]] * 3
    assert {len(mask) for mask in masks_in(outputs["free", 0])} == {9}


@pytest.mark.parametrize("top_k", [0, -1, 4097])
def test_a_mask_must_be_bounded(top_k):
    with pytest.raises(RequestError, match="return_sampling_mask needs a top_k"):
        request("any", top_k=top_k).sampling.check()
