"""`spillgate preload`: hold a model's weights, in their final form, for servers to map."""

import signal
from dataclasses import dataclass

from spillgate.server.cli import flags
from spillgate.server.cli.machines import MachinesConfig, hand_over_to_torchrun
from spillgate.server.cli.vllm_flags import VLLM_FLAGS


@dataclass(frozen=True, kw_only=True)
class PreloadConfig(MachinesConfig):
    """Hold a model's weights for `spillgate serve --load-format ipc_cache`. It takes the server's flags and files."""


def main(argv: list[str]) -> int:
    config = flags.parse(PreloadConfig, argv, command="preload", foreign=VLLM_FLAGS)
    hand_over_to_torchrun(config)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # It takes seconds, which --help need not.
        from spillgate.engine.startup.preload import preload

        preload(config)
    except KeyboardInterrupt:
        return 0
