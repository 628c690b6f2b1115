"""The process of a rank that rank 0 started."""

import json
import logging
import os
import shutil
import sys
import threading
from functools import partial

logger = logging.getLogger("spillgate.engine.parallel")


def main(folder: str, rank: int) -> None:
    def leave(code: int) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(code)

    def leave_with_rank_0() -> None:
        os.read(sys.stdin.fileno(), 1)
        leave(1)

    settings = sys.stdin.buffer.readline()
    (watchdog := threading.Thread(target=leave_with_rank_0, daemon=True)).start()
    # Rank 0 has the same warnings and the same downloads to show.
    logging.basicConfig(level=logging.ERROR, format=f"Rank {rank}: %(message)s")
    logging.getLogger("spillgate.engine.loading").setLevel(logging.WARNING)  # but a daemon may lack this shard alone
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    from spillgate.engine.config import EngineConfig
    from spillgate.engine.errors import RankLostError, StartupError
    from spillgate.engine.parallel.follower import follow  # takes seconds, so the watchdog starts first
    from spillgate.engine.parallel.launch import join_parent

    try:
        follow(EngineConfig(**json.loads(settings)), partial(join_parent, folder, rank))
    except RankLostError:
        leave(1)
    except Exception as error:
        logger.error("%s", error, exc_info=not isinstance(error, StartupError))
        os._exit(1)
    watchdog.join()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
