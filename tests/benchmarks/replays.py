"""Bounded replay as transformers would compute it, and how far that strays on a model trained with windows.

Run `make bench NAME=replays`. It uses GPT-Neo, whose every other layer has a window of 256 tokens.
"""

import argparse
import math
from contextlib import ExitStack

import torch
import transformers


def window_mask(length, window, replay_start):
    """Who sees whom. Rows from `replay_start` on see nothing before it."""
    rows, keys = torch.arange(length)[:, None], torch.arange(length)
    return (keys <= rows) & (keys > rows - window) & ((keys >= replay_start) | (rows < replay_start))


@torch.no_grad()
def exact_and_replayed(forward, full_attentions, replayed):
    """`forward` takes where the windows begin anew. Full attention keeps the exact run's KV for the whole hit."""
    cached = {}

    def keep(module, _, rows):
        rows[:, : replayed.stop] = cached.setdefault(module, rows.clone())[:, : replayed.stop]

    with ExitStack() as hooks:
        for attention in full_attentions:
            for projection in attention.k_proj, attention.v_proj:
                hooks.enter_context(projection.register_forward_hook(keep))
        return forward(0), forward(replayed.start)


def main():
    # A bare GPU machine lacks the server's packages.
    from spillgate.server.cli.bench.quality import compare, read_text

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/gpt-neo-125m", help="of GPT-Neo's architecture")
    parser.add_argument("--hit", type=int, default=768, help="tokens that are cached")
    parser.add_argument("--passages", type=int, default=6)
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    text = transformers.AutoTokenizer.from_pretrained(options.model)(read_text(None), verbose=False).input_ids
    hit, window = options.hit, model.config.window_size
    length, attentions = hit + window, [block.attn.attention for block in model.transformer.h]
    spans = {span: torch.zeros(2, 3) for span in (range(16), range(16, 64), range(64, window))}

    for passage in (passages := torch.tensor(text).unfold(0, length + 1, length)[: options.passages]):

        def forward(replay_start, tokens=passage[None, :-1]):
            for attention in attentions:
                if attention.attention_type == "local":
                    attention.bias = window_mask(length, window, replay_start)[None, None]
            return model(tokens, use_cache=False, logits_to_keep=window).logits[0]

        full = [attention for attention in attentions if attention.attention_type == "global"]
        runs = exact_and_replayed(forward, full, range(hit - window, hit))
        for span, sums in spans.items():
            sums += torch.stack([compare(run[span], runs[0][span], passage[hit + 1 :][span]) for run in runs])

    print("tokens after the hit  KL, nats  same top token  perplexity, exact  replayed")
    for span, sums in spans.items():
        (exact, _, _), (loss, divergence, same) = (sums / (len(span) * len(passages))).tolist()
        place = f"{span.start + 1} to {span.stop}"
        print(f"{place:>20} {divergence:9.6f} {same:15.1%} {math.exp(exact):18.3f} {math.exp(loss):9.3f}")


if __name__ == "__main__":
    main()
