"""The process of a rank that rank 0 started."""

import ctypes
import json
import logging
import os
import shutil
import signal
import sys
import threading
from functools import partial

logger = logging.getLogger("spillgate.engine.worker")

_SET_PARENT_DEATH_SIGNAL = 1
_UNHEARD_SECONDS = 5


def main(folder: str, rank: int, is_shared: bool) -> None:
    def leave() -> None:
        if not is_shared:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    def leave_with_rank_0() -> None:
        os.read(sys.stdin.fileno(), 1)
        leave()

    if sys.platform == "linux":  # stopped, it would outlive rank 0 and keep its GPU
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGCONT))
    settings = sys.stdin.buffer.readline()
    (watchdog := threading.Thread(target=leave_with_rank_0, daemon=True)).start()
    # Rank 0 has the same warnings and the same downloads to show.
    logging.basicConfig(level=logging.ERROR, format=f"Rank {rank}: %(message)s")
    logging.getLogger("spillgate.engine.startup.loading").setLevel(
        logging.WARNING
    )  # but a daemon may lack this shard alone
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    # These take seconds, so the watchdog starts first.
    from spillgate.engine.config import EngineConfig
    from spillgate.engine.errors import RankLostError, StartupError
    from spillgate.engine.startup.follower import follow
    from spillgate.engine.startup.launch import Seat, join_parent

    try:
        follow(EngineConfig(**json.loads(settings)), partial(join_parent, Seat(folder, rank, is_shared)))
    except RankLostError as error:
        watchdog.join(_UNHEARD_SECONDS)  # rank 0 gives the cause and ends us, unless it is the one that is stuck
        logger.error("cannot go on: %s.", error)
        leave()
    except Exception as error:
        logger.error("%s", error, exc_info=not isinstance(error, StartupError))
        os._exit(1)
    watchdog.join()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), "shared" in sys.argv[3:])
