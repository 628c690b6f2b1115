"""`spillgate serve`: claim the port, start the engine's process, then become the frontend."""

import errno
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from spillgate.engine.errors import RankLostError, StartupError
from spillgate.engine.watermark.config import parse_watermark_config
from spillgate.server import logs
from spillgate.server.cli import flags
from spillgate.server.cli.machines import hand_over_to_torchrun
from spillgate.server.cli.models import ServeConfig, each_model
from spillgate.server.cli.vllm_flags import VLLM_FLAGS
from spillgate.server.config import ServerConfig
from spillgate.server.ipc.guard import guard
from spillgate.server.ipc.processes import EngineProcesses, start_engines

logger = logging.getLogger(__name__)

UNREAD_SECONDS = 60
_COMMON = (
    *("host", "port", "api_key", "served_model_name", "max_model_len", "quantization", "tensor_parallel_size"),
    *("gpu_memory_utilization", "kv_offloading_size", "kv_disk_dir", "kv_disk_size"),
)


def main(argv: list[str]) -> int:
    config = flags.parse(ServeConfig, argv, command="serve", foreign=VLLM_FLAGS, common=_COMMON)
    hand_over_to_torchrun(config)
    logs.set_level(config.log_level)
    if (config.torchrun_rank or 0) % config.layout.engine_size:
        _follow(config)
    configs = [_settled(each) for each in each_model(config)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the event loop takes both signals over
    try:
        if config.torchrun_rank:
            return _serve_headless(configs[0])
        listening = listen_at_path(Path(config.uds)) if config.uds else listen(config.host, config.port)
        with listening as listener, start_engines(configs[0]) as engine:
            engine.configure(*configs, budget=config.memory_budget)
            # Imported only now, so that the two processes load their libraries side by side.
            from spillgate.server import frontend

            return frontend.run(configs, listener, engine)
    except KeyboardInterrupt:
        return 0


def _settled(config: ServerConfig) -> ServerConfig:
    if config.watermark_config:
        config = replace(config, watermark_config=_read_watermark(json.dumps(config.watermark_config)))
    if config.kv_transfer_config is not None:
        config = replace(config, kv_transfer_config=config.kv_transfer_config | {"kv_ip": config.transfer_host})
    return config


@cache
def _read_watermark(given: str) -> dict[str, Any] | None:
    """A key file is read once, so that all models and both processes agree even if it is a pipe or is replaced."""
    watermark = parse_watermark_config(json.loads(given))
    return asdict(watermark) if watermark else None


def _serve_headless(config: ServerConfig) -> int:
    """The frontend decides when its engines stop, as it may have requests to finish first."""
    from spillgate.server.ipc.remote import serve_headless

    for each in signal.SIGINT, signal.SIGTERM:
        signal.signal(each, signal.SIG_IGN)
    guard(config)
    with EngineProcesses(config) as processes:
        processes.configure(config)
        return serve_headless(processes)


def _follow(config: ServerConfig) -> NoReturn:
    """Only rank 0 serves. It also decides when all stop, as it may have requests to finish first."""
    for each in signal.SIGINT, signal.SIGTERM:
        signal.signal(each, signal.SIG_IGN)
    from spillgate.engine.startup.follower import follow

    guard(config)
    try:
        follow(config.for_engine(config.local_engines[0]))
    except RankLostError as error:
        logger.error("Rank %d cannot go on: %s.", config.torchrun_rank, error)
        os._exit(1)  # a normal exit would wait for threads that wait for the lost rank
    sys.exit(0)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, TypeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} is already in use on {host}; pick another with --port") from error
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host} port {port}: {cause}") from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that takes none of our bytes for that long
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
    return listener


@contextmanager
def listen_at_path(path: Path) -> Iterator[socket.socket]:
    """Takes the place of a socket that a killed server left, and of nothing else."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if path.is_socket() and _is_abandoned(path):
                path.unlink()
            listener.bind(str(path))
        except OSError as error:
            cause = "a server or a file is there already" if error.errno == errno.EADDRINUSE else error.strerror
            raise StartupError(f"cannot listen on the socket {path}: {cause or error}") from error
        listener.listen()
        ours = path.stat()
        try:
            yield listener
        finally:
            with suppress(OSError):
                if os.path.samestat(path.stat(), ours):
                    path.unlink()


def _is_abandoned(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) == errno.ECONNREFUSED
