"""Finds the other ranks if torchrun started this one, and else starts them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import fields
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import open_device, require_gpus
from spillgate.engine.errors import StartupError
from spillgate.engine.parallel.collectives import connect
from spillgate.engine.parallel.ranks import dist
from spillgate.engine.parallel.team import RankTeam

_ARRIVAL = timedelta(minutes=10)  # machines take different times to import torch
_engines = count()


def lead(config: EngineConfig, resources: ExitStack) -> RankTeam:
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
    for rank, child in enumerate(children, 1):  # gloo would wait in vain for one that cannot even import torch
        while not store.check([f"up {rank}"]):
            if child.poll() is not None:
                raise StartupError(f"rank {rank} ended with code {child.returncode} as it started")
            time.sleep(0.02)
    team = _join(config, store, 0, resources)

    def clear_away(_: object) -> None:  # a server then exits without closing anything
        for child in children:
            child.kill()
        shutil.rmtree(folder, ignore_errors=True)

    team.lost.add_done_callback(clear_away)
    return team


def join_parent(folder: str, rank: int, config: EngineConfig, resources: ExitStack) -> RankTeam:
    return _join(config, dist.FileStore(str(Path(folder, "store")), config.tensor_parallel_size), rank, resources)


def join_torchrun(config: EngineConfig, resources: ExitStack) -> RankTeam:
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
    config: EngineConfig, store: Any, rank: int, resources: ExitStack, seat: tuple[int, int] | None = None
) -> RankTeam:
    """`seat` is this rank's place among so many on its machine, if there may be other machines."""
    size = config.tensor_parallel_size
    device = resources.enter_context(closing(open_device(config.device, *seat or (rank, size))))
    store.set(f"up {rank}", "yes")
    try:
        store.wait([f"up {other}" for other in range(size)], _ARRIVAL)
        ranks = resources.enter_context(closing(connect(store, rank, size, device.torch_device, loopback=not seat)))
    except RuntimeError as error:
        hint = "; GLOO_SOCKET_IFNAME names the network interface to use" if seat else ""
        raise StartupError(f"the ranks cannot reach each other ({str(error).splitlines()[0]}){hint}") from error
    return resources.enter_context(closing(RankTeam(config, device, ranks, resources)))


@contextmanager
def _child(config: EngineConfig, folder: str, rank: int) -> Iterator[subprocess.Popen[bytes]]:
    """Its stdin carries the config and then stays open, so that it ends when we do, however we do."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # those are for rank 0 to answer
    try:
        command = [sys.executable, "-P", "-m", "spillgate.engine.parallel", folder, str(rank)]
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
