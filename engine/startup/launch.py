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
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import open_device, require_gpus
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import RankLostError, StartupError
from spillgate.engine.parallel.collectives import connect
from spillgate.engine.parallel.links import Links, dist
from spillgate.engine.parallel_layout import ParallelLayout
from spillgate.engine.startup.lockstep_rank import LockstepRank
from spillgate.engine.startup.ranks import MultiRank

logger = logging.getLogger(__name__)

_CHILD_SECONDS = 120  # to import what rank 0 just has
_MACHINE_SECONDS = 600  # another machine may have to fetch its libraries first
_QUIET_SECONDS = 20
_engines = count()


class Seat(NamedTuple):
    """Where a rank that we start belongs."""

    folder: str  # in which its mesh meets
    rank: int  # among all engines' ranks, which is also its GPU
    is_shared: bool  # whether the mesh is that of all engines, or of its own alone


Children = Mapping[int, "subprocess.Popen[bytes]"]  # by their ranks in the mesh


def open_own_device(config: EngineConfig) -> Device:
    """For an engine of one rank, which may have data-parallel neighbours."""
    if config.data_parallel_size == 1:
        return open_device(config.device)
    place, places = _engine_number(config), config.data_parallel_size
    if config.torchrun_rank is not None:
        place, places = _torchrun_place(config)
    require_gpus(config.device, places)
    return open_device(config.device, place, places)


def lead(config: EngineConfig, resources: ExitStack) -> MultiRank:
    """Become an engine's first rank. Engines that are given one folder make one mesh, and stand or fall together."""
    layout, engine, folder = config.layout, _engine_number(config), config.meeting_folder
    if config.torchrun_rank is not None:
        if config.torchrun_rank % layout.engine_size:
            raise StartupError("under torchrun only rank 0 makes an Engine, and the others call `follow`")
        return join_torchrun(config, resources)
    require_gpus(config.device, layout.size)
    ours = tempfile.mkdtemp(prefix="spillgate-") if folder is None else None  # only this user may enter
    children: dict[int, subprocess.Popen[bytes]] = {}

    def clear_away(_: object = None) -> None:
        for child in children.values():
            child.kill()
        if ours:
            shutil.rmtree(ours, ignore_errors=True)

    resources.callback(clear_away)
    first, *others = (
        Seat(str(ours or folder), engine * layout.engine_size + rank, not ours) for rank in range(layout.engine_size)
    )
    for seat in others:
        children[_place(config, seat)[1]] = resources.enter_context(_child(config, seat))
    rank_setup = join_parent(first, config, resources, children)
    rank_setup.lost.add_done_callback(clear_away)  # a server then exits without closing anything
    return rank_setup


def join_parent(seat: Seat, config: EngineConfig, resources: ExitStack, children: Children | None = None) -> MultiRank:
    layout, rank = _place(config, seat)
    store = dist.FileStore(str(Path(seat.folder, "store")), layout.size)
    return _join(config, layout, store, rank, resources, (seat.rank, config.layout.size), children or {})


def join_torchrun(config: EngineConfig, resources: ExitStack) -> MultiRank:
    layout, (place, places) = config.layout, _torchrun_place(config)
    require_gpus(config.device, places)
    store, rank, _ = next(dist.rendezvous("env://"))
    prefix = f"spillgate {os.environ.get('TORCHELASTIC_RESTART_COUNT')} {next(_engines)}"  # the store outlives both
    if not layout.expert_parallel:  # engines then have nothing to say to each other
        layout, (engine, rank) = layout.alone(), divmod(rank, layout.engine_size)
        prefix += f" {engine}"
    return _join(config, layout, dist.PrefixStore(prefix, store), rank, resources, (place, places), None)


def _torchrun_place(config: EngineConfig) -> tuple[int, int]:
    if (size := int(os.environ["WORLD_SIZE"])) != (layout := config.layout).size:
        raise StartupError(f"torchrun started {size} ranks, but {layout} needs {layout.size}")
    return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])


def _engine_number(config: EngineConfig) -> int:
    if config.engine_number is None and config.data_parallel_size > 1:
        raise StartupError("--data-parallel-size is for `serve`, `run-batch` and `LLM`; an Engine is one of several")
    return config.engine_number or 0


def _place(config: EngineConfig, seat: Seat) -> tuple[ParallelLayout, int]:
    """A seat's mesh, and its rank there."""
    layout = config.layout if seat.is_shared else config.layout.alone()
    return layout, seat.rank % layout.size


def _join(
    config: EngineConfig,
    layout: ParallelLayout,
    store: Any,
    rank: int,
    resources: ExitStack,
    place: tuple[int, int],
    children: Children | None,
) -> MultiRank:
    """`place` is this rank's among so many on its machine. Without `children`, there may be other machines."""
    device, is_local = resources.enter_context(closing(open_device(config.device, *place))), children is not None
    try:
        store.set(f"up {rank}", "yes")
        _await_all(store, layout.size, _CHILD_SECONDS if is_local else _MACHINE_SECONDS, children or {})
        kind = LockstepRank if layout.in_lockstep else MultiRank
        mesh = connect(Links(store, rank, layout.size, is_local), layout, device.torch_device, resources)
        return resources.enter_context(closing(kind(config, device, mesh, resources)))
    except RankLostError as error:
        raise StartupError(str(error)) from error
    except RuntimeError as error:
        hint = "" if is_local else "; GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name the network interface to use"
        raise StartupError(f"the ranks cannot reach each other ({str(error).splitlines()[0]}){hint}") from error


def _await_all(store: Any, size: int, patience: int, children: Children) -> None:
    """Until the ranks have a pulse, only an exit code or the clock tells that one will never come."""
    began, said = time.monotonic(), False
    while late := next((f"rank {rank}" for rank in range(size) if not store.check([f"up {rank}"])), None):
        for rank, child in children.items():
            if child.poll() is not None:
                raise StartupError(f"rank {rank} ended with code {child.returncode} as it started")
        if (waited := time.monotonic() - began) > patience:
            raise StartupError(f"{late} has not started within {patience} seconds")
        if waited > _QUIET_SECONDS and not said:
            logger.info("Waiting for %s to start, for %d seconds at most", late, patience)
            said = True
        time.sleep(0.02)


@contextmanager
def _child(config: EngineConfig, seat: Seat) -> Iterator[subprocess.Popen[bytes]]:
    """Its stdin carries the config and then stays open, so that it ends when we do, however we do."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # those are for rank 0 to answer
    try:
        command = [sys.executable, "-P", "-m", "spillgate.engine.worker", seat.folder, str(seat.rank)]
        command += ["shared"] * seat.is_shared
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
