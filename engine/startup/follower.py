"""The life of every rank but the first."""

from collections.abc import Callable
from contextlib import ExitStack

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import calm_collector
from spillgate.engine.errors import RankLostError, StartupError
from spillgate.engine.startup.build import start
from spillgate.engine.startup.launch import join_torchrun
from spillgate.engine.startup.ranks import MultiRank


def follow(config: EngineConfig, join: Callable[[EngineConfig, ExitStack], MultiRank] = join_torchrun) -> None:
    """Load this rank's shard, and do as rank 0 says until its engine is closed, or until RankLostError."""
    with ExitStack() as resources:
        rank_setup = join(config, resources)
        try:
            start(rank_setup)
        except StartupError as error:  # all have been told
            raise RankLostError(rank_setup.lost.result()) from error
        calm_collector()
        with rank_setup.ranks.all_or_none():
            rank_setup.obey()
