"""The start-up summary: what is running, on what, and where the memory went."""

from rich.console import Console
from rich.table import Table

from spillgate.engine.api import EngineInfo
from spillgate.server.config import ServerConfig


def print_summary(config: ServerConfig, info: EngineInfo, port: int) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row("Model", f"{config.model} ({info.architecture}, {info.dtype})")
    table.add_row("Back end", f"{info.backend} on {info.device}")
    if info.failed_backends:
        table.add_row("Passed over", f"{', '.join(info.failed_backends)} (failed the start-up check)", style="red")
    table.add_row("Replay", f"{info.graphs} recordings, made in {info.capture_seconds:.1f} s" if info.graphs else "off")
    table.add_row("Context", f"{info.max_model_len:,} tokens")
    table.add_row("Step", f"up to {info.max_num_seqs:,} choices and {info.max_num_batched_tokens:,} tokens")
    table.add_row("KV pool", f"{info.num_blocks * info.block_size:,} tokens, in pages of {info.block_size}")
    if info.sampling_defaults:
        table.add_row("Defaults", ", ".join(f"{name} {value}" for name, value in info.sampling_defaults.items()))
    table.add_row("Memory", "\n".join(f"{size / 2**20:9,.1f} MiB  {part}" for part, size in info.memory.items()))

    host = f"[{config.host}]" if ":" in config.host else config.host
    guard = " (API key required)" if config.accepted_keys else ""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print(f"Ready at http://{host}:{port}/v1{guard}", style="bold green", soft_wrap=True)
