"""V4's MTP layer and both versions' DSpark draft what cacheless passes do, whatever the cache has been through."""

from dataclasses import replace

import pytest
import torch

from deepseek_v4 import FLASH, scheme, write_v41_config
from deepseek_v4_parts import DSPARK, V41_DSPARK, save_whole_v4, save_whole_v41
from pressure import FAVOURED, PRESSED, SAMPLING, interrupting
from spillgate.engine import EngineConfig, StartupError
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.engine.startup.capacity import Planner, meta_device
from tiny import VOCAB, random_prompt, tokens_in

BIAS = torch.tensor([FAVOURED.get(token, 0.0) for token in range(VOCAB)])
pytestmark = pytest.mark.usefixtures("unchecked", "always_load")


@pytest.mark.parametrize(("version", "method"), [("v4", "mtp"), ("v4", "dspark"), ("v41", "dspark")])
def test_they_draft_what_a_cacheless_pass_does_and_change_no_text(
    start, tmp_path, monkeypatch, caplog, version, method
):
    model = save_whole_v41(tmp_path) if version == "v41" else save_whole_v4(tmp_path, method)
    draft, seen, propose = getattr(model, method), [], Sequence.propose
    monkeypatch.setattr(
        Sequence, "propose", lambda self, *args: (seen.append((list(self.tokens), args[0])), propose(self, *args))
    )
    drafting = {"speculative_config": {"method": method, "num_speculative_tokens": 4}}
    engine = start(tmp_path, **PRESSED | drafting | {"block_size": 4, "num_gpu_blocks_override": 24})
    assert "no place" not in caplog.text

    # A prompt that is longer than V4.1's tail, and ones that part just at and after a page's end.
    stem, short = random_prompt(0, 64), replace(SAMPLING, max_tokens=6, logit_bias={})
    engine.generate([stem[:2], stem], short)
    for shared in 60, 60, 61:
        engine.generate([stem[:shared] + random_prompt(len(seen), 1)], short)
    assert engine.stats().prefix_hit_tokens >= 120
    some = [each for each in seen if len(each[1]) > 2]
    assert [drafts for _, drafts in some] == [draft(tokens, len(drafts)) for tokens, drafts in some]

    seen.clear()
    prompts = [stem + random_prompt(seed, 9) for seed in range(4)]
    drafted, plain = (list(map(tokens_in, interrupting(each, prompts))) for each in (engine, start(tmp_path)))
    stats, some = engine.stats(), [each for each in seen if each[1]][::12]
    assert drafted == plain and stats.preemptions and not stats.kv_usage
    assert 0 < stats.speculation.accepted_tokens < stats.speculation.draft_tokens
    assert [drafts for _, drafts in some] == [draft(tokens, len(drafts), BIAS) for tokens, drafts in some]


def test_dspark_adds_nothing_to_v41s_890_bytes_a_token(tmp_path):
    own = DSPARK | {"dspark_target_layer_ids": [37, 38, 39], "num_nextn_predict_layers": 3, "n_routed_experts": 8}
    write_v41_config(tmp_path, scheme(32), **FLASH | own)
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "speculative_config": {"method": "dspark"}}
    planner = Planner(EngineConfig(model=str(tmp_path), **settings), meta_device("cpu", 2**40), 0)
    assert planner.plan(None, "auto").formats[0].bytes_per_token == 890


@pytest.mark.parametrize(
    ("fields", "drafting", "reason"),
    [
        (DSPARK, {"method": "mtp"}, "holds a drafter for dspark"),
        ({"num_nextn_predict_layers": 3}, {"method": "mtp"}, "holds no drafter"),
        (V41_DSPARK | {"dspark_num_experts_per_tok": 5}, {"method": "dspark"}, "no more picks than experts"),
        (V41_DSPARK | {"dspark_block_size": "4"}, {"method": "dspark"}, "positive integers"),
        (DSPARK | {"dspark_target_layer_ids": [8]}, {"method": "dspark"}, "the model has 7 layers"),
        (DSPARK | {"dspark_target_layer_ids": [6]}, {"method": "dspark", "num_speculative_tokens": 5}, "holds 4"),
    ],
)
def test_a_drafter_that_is_not_there_or_does_not_fit_is_refused(start, tmp_path, fields, drafting, reason):
    write_v41_config(tmp_path, **fields)
    with pytest.raises(StartupError, match=reason):
        start(tmp_path, speculative_config=drafting)
