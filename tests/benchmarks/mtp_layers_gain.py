"""Tokens accepted a step from three trained MTP layers, and from the first of them alone. It is no timing."""

import tempfile
from pathlib import Path

import torch

from layouts import config_in, tensors_in, write
from mtp_layers import WithMtpLayers
from spillgate.engine import Engine, EngineConfig, SamplingParams

VOCAB, STEPS = 24, 200
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


def trained(folder, family):
    model = WithMtpLayers(folder, family, vocab_size=VOCAB)
    for name, parameter in model.body.named_parameters():
        if "o_proj" in name or "down_proj" in name:  # weak layers, whose text a tiny drafter can learn
            parameter.data *= 0.03
    texts = torch.randint(VOCAB, (256, 8))
    for _ in range(20):
        texts = torch.cat([texts, model.target(input_ids=texts).logits[:, -1:].argmax(-1)], 1)
    model.train(texts[:, 4:], STEPS)
    return model.save()


def serve(folder, prompts, **drafting):
    config = EngineConfig(model=str(folder), dtype="float32", num_gpu_blocks_override=256, speculative_config=drafting)
    with Engine(config) as engine:
        return engine.generate(prompts, GREEDY), engine.stats().speculation


def main():
    torch.set_num_threads(1)
    for family in "step", "mimo_v2":
        with tempfile.TemporaryDirectory() as root:
            three = trained(Path(root, "three"), family)
            first = write(Path(root, "first"), config_in(three) | {"num_nextn_predict_layers": 1}, tensors_in(three))
            if family == "step":
                config = config_in(first)
                write(first, {name: each[:4] if isinstance(each, list) else each for name, each in config.items()})
            prompts = torch.randint(VOCAB, (64, 8)).tolist()
            plain, _ = serve(three, prompts, method="none")
            for name, folder in ("the first layer", first), ("three layers", three):
                text, stats = serve(folder, prompts, method="mtp", num_speculative_tokens=3)
                by_place = ", ".join(f"{count / stats.drafts:.2f}" for count in stats.accepted_per_position)
                print(
                    f"{family}, {name}: {stats.accepted_tokens / stats.drafts:.2f} accepted a step ({by_place}); "
                    f"the same text: {text == plain}"
                )


if __name__ == "__main__":
    main()
