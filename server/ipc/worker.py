"""The engine's process: one synchronous loop that takes commands, steps, and reports."""

import json
import logging
import os
import shutil
import sys
import threading
from typing import TYPE_CHECKING

import msgspec
import zmq

from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError
from spillgate.server import logs
from spillgate.server.ipc import messages

if TYPE_CHECKING:
    from spillgate.engine.core import Engine

logger = logging.getLogger("spillgate.server.ipc.worker")


def main(folder: str, address: str) -> None:
    settings = sys.stdin.buffer.readline()
    watchdog = threading.Thread(target=_exit_with_frontend, args=(folder,), daemon=True)
    watchdog.start()
    if not settings:
        watchdog.join()
    socket = messages.open_socket(zmq.Context())
    socket.connect(address)

    from spillgate.engine.core import Engine  # takes seconds, so the watchdog starts first

    try:
        engine = Engine(msgspec.convert(json.loads(settings), EngineConfig))
    except StartupError as error:
        socket.send(messages.encode(messages.StartupFailed(str(error))))
        watchdog.join()  # exiting now could overtake the message
    else:
        socket.send(messages.encode(messages.Ready(engine.info)))
        _serve(engine, socket)
        engine.close()


def _serve(engine: "Engine", socket: zmq.SyncSocket) -> None:
    reported = None
    while True:
        wait = not engine.busy
        while wait or socket.poll(0):
            wait = False
            match messages.decode_command(socket.recv()):
                case messages.Add(requests):
                    for request in requests:
                        engine.add(request)
                case messages.Abort(request_id, index):
                    engine.abort(request_id, index)
                case messages.Shutdown():
                    return
        outputs = engine.step() if engine.busy else []
        stats = engine.stats()
        if outputs or stats != reported:
            socket.send(messages.encode(messages.Step(outputs, stats)))
            reported = stats


def _exit_with_frontend(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    logs.configure()
    try:
        main(*sys.argv[1:])
    except Exception:
        logger.exception("The engine failed.")
        os._exit(1)  # a normal exit would wait for threads that may never finish their step
