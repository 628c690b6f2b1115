"""What Engram's tables cost a tiny V4.1: tables of 200 GB at start-up, and rows that come from the disk."""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from deepseek_v4_parts import FLASH_ENGRAM, save_with_tables
from spillgate.engine import Engine, EngineConfig, SamplingParams
from tiny import drop_from_cache, random_prompt

SETTINGS = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 256}
SETTINGS |= {"speculative_config": {"method": "none"}, "enable_prefix_caching": False}
PROMPT, REPLY = 384, 96


def start(folder):
    began = time.perf_counter()
    return Engine(EngineConfig(model=str(folder), **SETTINGS)), time.perf_counter() - began


def milliseconds(engine, seed):
    """For each token of a prompt, and of a reply."""
    marks = [time.perf_counter()]
    for prompt, count in (random_prompt(seed, PROMPT), 1), (random_prompt(seed, 1), REPLY):
        engine.generate([prompt], SamplingParams(max_tokens=count, seed=seed, ignore_eos=True))
        marks.append(time.perf_counter())
    return 1e3 * (marks[1] - marks[0]) / PROMPT, 1e3 * (marks[2] - marks[1]) / REPLY


def main():
    with tempfile.TemporaryDirectory() as root:
        small = save_with_tables(Path(root, "small"), 50, [2**13] * 2)
        huge = save_with_tables(Path(root, "huge"), 16_000_000, FLASH_ENGRAM["engram_num_embeddings"])
        start(small)[0].close()  # the first start checks the kernels
        for folder in small, huge:
            seconds = []
            for _ in range(3):
                engine, took = start(folder)
                seconds.append(took)
                engine.close()
            print(
                f"a checkpoint of {(folder / 'model.safetensors').stat().st_size / 1e9:.2f} GB: starts in "
                f"{min(seconds):.2f} s, with {sum(engine.info.memory.values()):,} bytes on the device"
            )

        fill = torch.randint(112, 127, (1 << 24,), dtype=torch.uint8).numpy().tobytes()
        written = save_with_tables(Path(root, "written"), 80_000, [2_000_000] * 2, fill)
        drop_from_cache([written / "model.safetensors"])
        with start(written)[0] as engine:
            cold = milliseconds(engine, 0)
            warm = map(statistics.median, zip(*(milliseconds(engine, 0) for _ in range(5)), strict=True))
        for name, (prompt, reply) in ("on the disk", cold), ("in memory", warm):
            print(f"1 GB of tables, rows {name}: {prompt:.2f} ms a token of a prompt, {reply:.2f} ms of a reply")


if __name__ == "__main__":
    main()
