"""Finds the other ranks if torchrun started this one, and else starts them."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import open_device, require_gpus
from spillgate.engine.errors import RankLostError, StartupError
from spillgate.engine.parallel.collectives import connect
from spillgate.engine.parallel.group import dist
from spillgate.engine.startup.ranks import MultiRank

logger = logging.getLogger(__name__)

_CHILD_SECONDS = 120  # to import what rank 0 just has
_MACHINE_SECONDS = 600  # another machine may have to fetch its libraries first
_QUIET_SECONDS = 20
_engines = count()


def lead(config: EngineConfig, resources: ExitStack) -> MultiRank:
    if config.torchrun_rank is not None:
        if config.torchrun_rank:
            raise StartupError("under torchrun only rank 0 makes an Engine, and the others call `follow`")
        return join_torchrun(config, resources)
    size = config.tensor_parallel_size
    require_gpus(config.device, size)
    folder = tempfile.mkdtemp(prefix="spillgate-")  # only this user may enter
    resources.callback(shutil.rmtree, folder, ignore_errors=True)
    children = [resources.enter_context(_child(config, folder, rank)) for rank in range(1, size)]
    store = dist.FileStore(str(Path(folder, "store")), size)
    rank_setup = _join(config, store, 0, resources, children=children)

    def clear_away(_: object) -> None:  # a server then exits without closing anything
        for child in children:
            child.kill()
        shutil.rmtree(folder, ignore_errors=True)

    rank_setup.lost.add_done_callback(clear_away)
    return rank_setup


def join_parent(folder: str, rank: int, config: EngineConfig, resources: ExitStack) -> MultiRank:
    return _join(config, dist.FileStore(str(Path(folder, "store")), config.tensor_parallel_size), rank, resources)


def join_torchrun(config: EngineConfig, resources: ExitStack) -> MultiRank:
    if (size := int(os.environ["WORLD_SIZE"])) != config.tensor_parallel_size:
        raise StartupError(
            f"torchrun started {size} ranks, but --tensor-parallel-size is {config.tensor_parallel_size}"
        )
    place, places = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    require_gpus(config.device, places)
    store, rank, _ = next(dist.rendezvous("env://"))
    prefix = f"spillgate {os.environ.get('TORCHELASTIC_RESTART_COUNT')} {next(_engines)}"  # the store outlives both
    return _join(config, dist.PrefixStore(prefix, store), rank, resources, (place, places))


def _join(
    config: EngineConfig,
    store: Any,
    rank: int,
    resources: ExitStack,
    seat: tuple[int, int] | None = None,
    children: Sequence[subprocess.Popen[bytes]] = (),
) -> MultiRank:
    """`seat` is this rank's place among so many on its machine, if there may be other machines."""
    size = config.tensor_parallel_size
    device = resources.enter_context(closing(open_device(config.device, *seat or (rank, size))))
    try:
        store.set(f"up {rank}", "yes")
        _await_all(store, size, _MACHINE_SECONDS if seat else _CHILD_SECONDS, children)
        ranks = resources.enter_context(closing(connect(store, rank, size, device.torch_device, loopback=not seat)))
    except RankLostError as error:
        raise StartupError(str(error)) from error
    except RuntimeError as error:
        hint = "; GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name the network interface to use" if seat else ""
        raise StartupError(f"the ranks cannot reach each other ({str(error).splitlines()[0]}){hint}") from error
    return resources.enter_context(closing(MultiRank(config, device, ranks, resources)))


def _await_all(store: Any, size: int, patience: int, children: Sequence[subprocess.Popen[bytes]]) -> None:
    """Until the ranks have a pulse, only an exit code or the clock tells that one will never come."""
    began, said = time.monotonic(), False
    while late := next((f"rank {rank}" for rank in range(size) if not store.check([f"up {rank}"])), None):
        for rank, child in enumerate(children, 1):
            if child.poll() is not None:
                raise StartupError(f"rank {rank} ended with code {child.returncode} as it started")
        if (waited := time.monotonic() - began) > patience:
            raise StartupError(f"{late} has not started within {patience} seconds")
        if waited > _QUIET_SECONDS and not said:
            logger.info("Waiting for %s to start, for %d seconds at most", late, patience)
            said = True
        time.sleep(0.02)


@contextmanager
def _child(config: EngineConfig, folder: str, rank: int) -> Iterator[subprocess.Popen[bytes]]:
    """Its stdin carries the config and then stays open, so that it ends when we do, however we do."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # those are for rank 0 to answer
    try:
        command = [sys.executable, "-P", "-m", "spillgate.engine.worker", folder, str(rank)]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with child:
        try:
            assert child.stdin
            settings = {each.name: getattr(config, each.name) for each in fields(EngineConfig)}
            with suppress(BrokenPipeError):
                child.stdin.write(json.dumps(settings, default=str).encode() + b"\n")
            yield child
        finally:
            child.kill()
