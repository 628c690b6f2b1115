"""Each of Step's and MiMo-V2's MTP layers drafts its own place, whatever the cache has been through."""

from dataclasses import replace

import pytest
import torch

from mtp_layers import WithMtpLayers
from pressure import FAVOURED, PRESSED, SAMPLING, interrupting
from spillgate.engine.kv import tiers
from spillgate.engine.scheduler.sequence import Sequence
from tiny import VOCAB, ask, random_prompt, tokens_in

BIAS = torch.tensor([FAVOURED.get(token, 0.0) for token in range(VOCAB)])


@pytest.mark.parametrize(("family", "length"), [("step", 4), ("mimo_v2", 3)])
def test_the_layers_draft_what_a_cacheless_pass_does(start, unchecked, tmp_path, monkeypatch, caplog, family, length):
    model, seen, propose = WithMtpLayers(tmp_path, family), [], Sequence.propose
    monkeypatch.setattr(
        Sequence, "propose", lambda self, *args: (seen.append((list(self.tokens), args[0])), propose(self, *args))
    )
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": length}}
    engine = start(model.save(), **PRESSED | drafting | {"block_size": 4, "num_gpu_blocks_override": 40})
    assert "no place" not in caplog.text

    # Prompts that are shorter than the layers are many, and ones that part just at and after a page's end.
    stem, short = random_prompt(0, 44), replace(SAMPLING, max_tokens=length + 2, logit_bias={})
    engine.generate([stem[:1], stem[:2], stem], short)
    for shared in 40, 40, 41, 42:
        engine.generate([stem[:shared] + random_prompt(len(seen), 1)], short)
    assert engine.stats().prefix_hit_tokens >= 120
    assert [drafts for _, drafts in seen] == [model.draft(tokens, len(drafts)) for tokens, drafts in seen]

    seen.clear()
    prompts = [stem + random_prompt(seed, 9) for seed in range(4)]
    drafted, plain = (list(map(tokens_in, interrupting(each, prompts))) for each in (engine, start(tmp_path)))
    stats = engine.stats()
    assert drafted == plain and stats.preemptions and not stats.kv_usage
    assert 0 < stats.speculation.accepted_tokens < stats.speculation.draft_tokens
    assert [drafts for _, drafts in seen[::8]] == [model.draft(each, len(drafts), BIAS) for each, drafts in seen[::8]]


def test_pages_that_steps_first_layer_stored_stay_hits(start, unchecked, tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "_NEGLIGIBLE", 60)
    folder, prompt = WithMtpLayers(tmp_path / "model", "step").save(), random_prompt(0, 65)
    disk, hits = {"kv_disk_dir": str(tmp_path / "disk"), "kv_disk_size": 0.01}, []
    for layers in {"mtp_layers": 1}, {}, {"mtp_layers": 3}:
        with start(folder, speculative_config={"method": "mtp"} | layers, **disk) as engine:
            hits.append(ask(engine, prompt)[1])
    assert hits == [{}, {"disk": 64}, {}]
