"""The Fast Start daemon: start-up as far as the weights, which it then holds for others."""

import gc
import logging
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from typing import NoReturn

from spillgate.engine import sizing
from spillgate.engine.backends import choose_backend, model_shapes
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import open_device
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.handover import Block, Listener
from spillgate.engine.loading import Preloading, expects_quantized, fetch_description
from spillgate.engine.speculation.setup import SpeculationSetup
from spillgate.engine.target import describe_target, load_target

logger = logging.getLogger(__name__)


def preload(config: EngineConfig) -> NoReturn:
    """Hold the weights that an engine with this config would load, until the process is interrupted."""
    if config.load_format == "dummy":
        raise StartupError("--load-format dummy has no weights to preload")
    settings = {field.name: getattr(config, field.name) for field in fields(EngineConfig)}
    own = replace(Preloading(**settings), load_format="ipc_cache")
    with ExitStack() as resources:
        listener = Listener(config.weight_cache_socket_dir, resources)
        device = resources.enter_context(closing(open_device(config.device)))
        blocks = _load_blocks(own, device)
        gc.collect()
        device.available_memory()  # hands back what loading took besides
        listener.open()
        logger.info(
            "Holding %s of weights for %s on %s, at %s. Servers map them with --load-format ipc_cache",
            *(sizing.size(sum(block.size for block in blocks)), config.model, device.name, listener.address),
        )
        listener.serve(blocks)


def _load_blocks(config: Preloading, device: Device) -> list[Block]:
    folder = fetch_description(config)
    spec = describe_target(folder, config)
    speculation = SpeculationSetup(config, device, folder, spec)
    dtype = sizing.choose_dtype(config, spec, device.tuning)
    shapes = model_shapes(spec, dtype, config.block_size, config.kv_cache_dtype)
    shapes = replace(shapes, weight_bits=(16, 8, 4)) if expects_quantized(folder, config) else shapes
    kernels, _ = choose_backend(config, device, shapes)
    target = load_target(spec, folder, config, device, kernels, dtype)
    drafter = speculation.load_drafter(target.model, kernels, dtype)
    return [block for block in (target.block, drafter and drafter[0].block) if block]
