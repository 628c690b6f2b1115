"""An embedder's or a reranker's results and throughput in float32, beside those of sentence-transformers.

It needs `pip install sentence-transformers`. That library gets all texts in one call, which it sorts by length, and
its best batch size. The server gets them unsorted, over HTTP, from several clients.
"""

import argparse
import base64
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from serving import serve

QUERY = "How are pages moved to the disk?"


def mixed_texts(count):
    """Runs of the licence's words: half have under 35, and the longest 180."""
    words = re.findall(r"\S+", (Path(__file__).parents[2] / "LICENSE").read_text())
    rng = random.Random(0)
    lengths = [min(180, 2 + int(rng.lognormvariate(3.5, 0.9))) for _ in range(count)]
    return [" ".join(words[(start := rng.randrange(len(words) - length)) : start + length]) for length in lengths]


def main():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64])
    options, flags = parser.parse_known_args()
    texts = mixed_texts(options.texts)
    model = (CrossEncoder if options.rerank else SentenceTransformer)(
        options.model, device=options.device, model_kwargs={"dtype": torch.float32}
    )

    def theirs(size):
        if options.rerank:
            return model.predict([(QUERY, text) for text in texts], batch_size=size)
        return model.encode(texts, batch_size=size)

    def call(part):
        fields = (
            {"queries": QUERY, "documents": part} if options.rerank else {"input": part, "encoding_format": "base64"}
        )
        reply = server.http.post(
            "/v1/score" if options.rerank else "/v1/embeddings", json=fields | {"truncate_prompt_tokens": -1}
        )
        data = reply.raise_for_status().json()["data"]
        return [
            each["score"] if options.rerank else np.frombuffer(base64.b64decode(each["embedding"]), "<f4")
            for each in data
        ]

    def ours(size, clients):
        with ThreadPoolExecutor(clients) as pool:
            return np.concatenate(list(pool.map(call, (texts[at : at + size] for at in range(0, len(texts), size)))))

    runs = {f"sentence-transformers, batches of {size}": (theirs, size) for size in options.batch_sizes}
    runs |= {
        f"Spillgate, {clients} clients, {size} a call": (ours, size, clients) for size, clients in ((32, 4), (1, 32))
    }
    seconds, results = dict.fromkeys(runs, float("inf")), {}
    with serve(options.model, "--device", options.device, "--dtype", "float32", *flags) as server:
        for _ in range(options.rounds):  # in turns, so that a slow spell of the machine falls on both
            for name, (run, *arguments) in runs.items():
                began = time.perf_counter()
                results[name] = run(*arguments)
                seconds[name] = min(seconds[name], time.perf_counter() - began)
            print(".", end="", file=sys.stderr, flush=True)
        tokens = server.metric("vllm:prompt_tokens_total") / (2 * options.rounds * len(texts))
    best = min((name for name in runs if runs[name][0] is theirs), key=seconds.get)
    print(f"\n{len(texts)} texts of {tokens:.0f} tokens on average; the best of {options.rounds} rounds")
    for name in runs:
        rate, error = len(texts) / seconds[name], np.abs(results[name] - results[best]).max()
        print(f"{name:38} {rate:7.1f} texts/s {seconds[best] / seconds[name]:5.2f}x  off by {error:.1e}")


if __name__ == "__main__":
    main()
