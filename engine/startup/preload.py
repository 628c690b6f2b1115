"""The Fast Start daemon: start-up as far as the weights, which it then holds for others."""

import gc
import logging
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NoReturn

from spillgate.engine.checkpoints.fingerprint import stamp_check
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import open_device, require_gpus
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.models.sharding import Mesh
from spillgate.engine.startup.resolve import ResolvedConfig, load_models
from spillgate.engine.startup.weight_cache import Block, Listener

logger = logging.getLogger(__name__)


def preload(config: EngineConfig) -> NoReturn:
    """Hold the weights that an engine with this config would load, until the process is interrupted."""
    if config.load_format == "dummy":
        raise StartupError("--load-format dummy has no weights to preload")
    own, blocks = replace(config, load_format="ipc_cache"), []
    with ExitStack() as resources:
        listener = Listener(config.weight_cache_socket_dir, resources)
        layout, held = config.layout if config.layout.in_lockstep else config.layout.alone(), set()
        for rank, place in _places(config).items():
            with closing(open_device(config.device, place)) as device:
                if (shard := (rank % layout.size, device.identity)) not in held:  # engines on a CPU map the same
                    blocks += _load_blocks(ResolvedConfig(own, device, Mesh(layout, shard[0]).tensor))
                held.add(shard)
                gc.collect()
                device.available_memory()  # hands back what loading took besides
        listener.open()
        logger.info(
            "Holding %s of weights for %s, at %s. Servers map them with --load-format ipc_cache",
            *(format_bytes(sum(block.size for block in blocks)), config.model, listener.address),
        )
        listener.serve(blocks)


def _places(config: EngineConfig) -> dict[int, int | None]:
    """The ranks whose shards are this daemon's to hold, each with the place of its device."""
    if (rank := config.torchrun_rank) is not None:
        require_gpus(config.device, int(os.environ["LOCAL_WORLD_SIZE"]))
        return {rank: int(os.environ["LOCAL_RANK"])}
    require_gpus(config.device, size := config.layout.size)
    return {rank: rank if size > 1 else None for rank in range(size)}


def _load_blocks(resolved: ResolvedConfig) -> list[Block]:
    kernels, _, target, drafter = load_models(resolved, to_share=True)
    blocks = [block for block in (target.block, drafter and drafter[0].block) if block]
    return [replace(block, check=stamp_check(kernels, resolved.shapes())) for block in blocks]
