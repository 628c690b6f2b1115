"""`return_sampling_mask` in chat and completions."""

import pytest

from scripted import first, later
from spillgate.server.serving import generation

ASKING = {"return_sampling_mask": True, "return_token_ids": True, "temperature": 1, "top_k": 3, "seed": 2}


@pytest.mark.parametrize("route", [{}, {"prompt": "the cat"}], ids=["chat", "completions"])
def test_masks_are_the_likeliest_tokens_streamed_or_whole(server, route):
    whole = server.choice(**ASKING, **route)
    chunks = [chunk["choices"][0] for chunk in server.chunks(**ASKING, **route)]
    assert [mask for chunk in chunks for mask in chunk.get("sampling_mask", [])] == whole["sampling_mask"]

    prompt = whole.get("prompt_token_ids") or server.ask(**ASKING)["prompt_token_ids"]
    scores = server.choice(prompt=prompt + whole["token_ids"], prompt_logprobs=3)["prompt_logprobs"][len(prompt) :]
    assert whole["sampling_mask"] == [sorted(map(int, ranked)) for ranked in scores]
    assert "sampling_mask" not in server.choice(**route)


def test_masks_end_with_the_tokens_at_a_stop_string(engine):
    script = [first(engine.ids("xyz"), sampling_masks=[[1], [2], [3]])]
    assert engine.post(script, **ASKING, stop="y").json()["choices"][0]["sampling_mask"] == [[1], [2]]


def test_masks_are_bounded(engine, monkeypatch):
    refusal = engine.post(**ASKING | {"top_k": 0})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "top_k")
    monkeypatch.setattr(generation, "MAX_MASK_IDS", 3)
    script = [first([5], sampling_masks=[[5, 6]]), later([5], sampling_masks=[[5, 6]], finish_reason="length")]
    assert "lower top_k" in engine.post(script, **ASKING).json()["error"]["message"]
    assert engine.aborts == [None]
