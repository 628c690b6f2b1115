"""Tokens accepted a step from three trained MTP layers, and from the first of them alone. It is no timing.

A tiny model and its layers learn together to spell Python's manual, as the published ones learned their text.
"""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy

from layouts import config_in, tensors_in, write
from mtp_layers import DEPTH, WithMtpLayers, states_of
from spillgate.engine import Engine, EngineConfig, Request, SamplingParams
from tiny import run, tokens_in

TEXT = torch.tensor(list(" ".join("".join(topics.values()).split()).encode("ascii", "ignore")))
STEPS, BATCH, LENGTH = 300, 16, 24


def excerpts(count, length):
    return TEXT[torch.randint(len(TEXT) - length, (count, 1)) + torch.arange(length)]


def trained(folder, family):
    model = WithMtpLayers(folder, family, vocab_size=128)
    optimizer = torch.optim.Adam([*model.target.requires_grad_().parameters(), *model.layers.parameters()], lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, STEPS)
    for _ in range(STEPS):
        shifted = excerpts(BATCH, LENGTH + DEPTH + 1).unfold(1, LENGTH, 1).unbind(1)
        left, final = states_of(model.body, input_ids=shifted[0])
        states, loss = left if family == "step" else final, cross_entropy(model.target.lm_head(final).mT, shifted[1])
        for depth in range(DEPTH):
            left, logits = model.run(depth, states, shifted[depth + 1])
            states, loss = left if family == "step" else states, loss + cross_entropy(logits.mT, shifted[depth + 2])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.save()


def serve(folder, requests, **drafting):
    config = EngineConfig(model=str(folder), dtype="float32", num_gpu_blocks_override=256, speculative_config=drafting)
    with Engine(config) as engine:
        return {key: tokens_in(each) for key, each in run(engine, *requests).items()}, engine.stats().speculation


def main():
    torch.set_num_threads(1)
    for family in "step", "mimo_v2":
        with tempfile.TemporaryDirectory() as root:
            three = trained(Path(root, "three"), family)
            config = config_in(three) | {"num_nextn_predict_layers": 1}
            if family == "step":  # whose lists go on for its MTP layers
                config = {name: each[:4] if isinstance(each, list) else each for name, each in config.items()}
            first = write(Path(root, "first"), config, tensors_in(three))
            requests = [
                Request(id=str(seed), prompt=prompt, sampling=SamplingParams(seed=seed, max_tokens=16, ignore_eos=True))
                for seed, prompt in enumerate(excerpts(256, 8).tolist())
            ]
            plain, _ = serve(three, requests, method="none")
            for name, folder in ("the first layer", first), ("three layers", three):
                text, stats = serve(folder, requests, method="mtp", num_speculative_tokens=3)
                by_place = ", ".join(f"{count / stats.drafts:.2f}" for count in stats.accepted_per_position)
                print(
                    f"{family}, {name}: {stats.accepted_tokens / stats.drafts:.2f} accepted a step ({by_place}); "
                    f"the same text: {text == plain}"
                )


if __name__ == "__main__":
    main()
