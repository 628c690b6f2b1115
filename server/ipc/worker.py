"""The engine's process: one synchronous loop that takes commands, steps, and reports."""

import gc
import json
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib import import_module
from typing import TYPE_CHECKING

import msgspec
import zmq

from spillgate.engine.api import Constraint, Output
from spillgate.engine.checkpoints import hub
from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import RankLostError, StartupError, WakeError
from spillgate.server import logs
from spillgate.server.grammar.budget import BudgetConstraint
from spillgate.server.grammar.compiler import Compiler, GrammarError
from spillgate.server.ipc import messages
from spillgate.server.text.loading import load_tokenizer
from spillgate.server.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from spillgate.engine.encoder_engine import EncoderEngine
    from spillgate.engine.engine import Engine

logger = logging.getLogger("spillgate.server.ipc.worker")

_IDLE_MS = 500
_last_words = threading.Lock()


def main(folder: str, address: str) -> None:
    settings: Future[bytes] = Future()
    watchdog = threading.Thread(target=_follow_frontend, args=(settings, folder), daemon=True)
    watchdog.start()
    socket = messages.open_socket(zmq.Context())
    socket.connect(address)

    gc.disable()  # collecting among the libraries' objects would only slow their import
    import_module("spillgate.engine.engine")  # it takes seconds, so the watchdog starts first
    gc.freeze()
    gc.enable()

    orders = tuple[EngineConfig, str, list[hub.Snapshot]]
    config, log_level, snapshots = msgspec.convert(json.loads(settings.result()), orders)
    logs.set_level(log_level)
    for snapshot in snapshots:
        hub.adopt(snapshot)
    _serve(config, socket, watchdog)


def _serve(config: EngineConfig, socket: zmq.SyncSocket, watchdog: threading.Thread) -> None:
    """Apart from `main`, whose frame the imports' frozen garbage keeps: the engine must be freed before the exit."""
    from spillgate.engine.devices.base import calm_collector
    from spillgate.engine.encoder_engine import EncoderEngine
    from spillgate.engine.engine import Engine

    try:
        tokenizer = load_tokenizer(config)  # now, as its files may be replaced later
        recipe = config.read_recipe()
        engine = EncoderEngine(config, recipe) if recipe and not recipe.is_causal else Engine(config)
    except StartupError as error:
        socket.send(messages.encode(messages.StartupFailed(str(error))))
        watchdog.join()  # exiting now could overtake the message
    else:
        engine.lost.add_done_callback(lambda lost: _give_up(lost.result()))  # even if the loop is idle, or stuck
        calm_collector()
        socket.send(messages.encode(messages.Ready(engine.info, engine.stats())))
        compiler = Compiler(tokenizer, engine.info)
        _Loop(engine, socket, compiler, tokenizer).run()
        compiler.close()
        engine.close()


class _Loop:
    def __init__(
        self, engine: "Engine | EncoderEngine", socket: zmq.SyncSocket, compiler: Compiler, tokenizer: Tokenizer
    ) -> None:
        self._engine, self._socket, self._compiler, self._tokenizer = engine, socket, compiler, tokenizer
        self._compiling: dict[str, tuple[Future[Constraint], messages.Add]] = {}  # by the first request's id

    def run(self) -> None:
        engine, socket, reported = self._engine, self._socket, b""
        is_warm = engine.info.task != "generate"
        while True:
            if not (is_warm or engine.busy or self._compiling or socket.poll(_IDLE_MS)):
                self._compiler.warm_up()
                is_warm = True
            wait_ms = 0 if engine.busy else 1 if self._compiling else None
            while socket.poll(wait_ms):
                wait_ms, reported = 0, b""  # a command is always answered, which shows that the loop is alive
                if not self._obey(messages.decode_command(socket.recv())):
                    return
            outputs = self._add_compiled()
            outputs += engine.step() if engine.busy else []
            stats = engine.stats()
            busy = bool(stats.running or stats.waiting)
            report = messages.encode(messages.Step(outputs, stats, busy))
            if outputs or busy or report != reported:  # waiting for a peer or a tier must not look like a stall
                socket.send(reported := report)

    def _obey(self, command: messages.Command) -> bool:
        """Returns whether to go on."""
        match command:
            case messages.Add(_, None):
                self._add(command, None)
            case messages.Add(requests, str(grammar)):
                self._compiling[requests[0].id] = self._compiler.submit(grammar), command
            case messages.Abort(request_id) if request_id in self._compiling:
                self._compiling.pop(request_id)[0].cancel()  # before its first output, a call is only aborted whole
            case messages.Abort(request_id, index):
                self._engine.abort(request_id, index)
            case messages.ResetCache():
                self._engine.reset_prefix_cache()
            case messages.Release(hold):
                self._engine.release_hold(hold)
            case messages.Sleep():
                self._settle(self._engine.sleep)
            case messages.WakeUp():
                self._settle(self._engine.wake_up)
        return not isinstance(command, messages.Shutdown)

    def _add(self, command: messages.Add, constraint: Constraint | None) -> None:
        if command.budget:
            constraint = BudgetConstraint(command.budget, self._tokenizer, constraint)
        for request in command.requests:
            self._engine.add(request, constraint)

    def _settle(self, change: Callable[[], None]) -> None:
        error = None
        try:
            change()
        except WakeError as failure:
            error = str(failure)
        self._socket.send(messages.encode(messages.Settled(self._engine.stats(), error)))

    def _add_compiled(self) -> list[Output]:
        """Start the requests whose grammars are ready. Returns the failures that are our own fault."""
        failures = []
        for first_id in [first_id for first_id, (future, _) in self._compiling.items() if future.done()]:
            future, command = self._compiling.pop(first_id)
            match future.exception():
                case None:
                    self._socket.send(messages.encode(messages.Compiled(first_id, None)))
                    self._add(command, future.result())
                case GrammarError() as error:
                    self._socket.send(messages.encode(messages.Compiled(first_id, str(error))))
                case error:
                    logger.error("Compiling a grammar failed.", exc_info=error)
                    failures.append(Output(request_id=first_id, index=0, token_ids=[], finish_reason="error"))
        return failures


def _give_up(cause: object) -> None:
    with _last_words:  # two threads may learn of it
        logger.error("The engine cannot go on: %s.", cause)
        os._exit(1)


def _follow_frontend(settings: Future[bytes], folder: str) -> None:
    """Take its line of settings, and exit when it does."""
    stdin = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115 (an exit needs the lock of sys.stdin)
    if (line := stdin.readline()).endswith(b"\n"):
        settings.set_result(line)
        stdin.read()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    logs.configure()
    try:
        main(*sys.argv[1:])
    except RankLostError as error:
        _give_up(error)
    except Exception:
        logger.exception("The engine failed.")
        os._exit(1)  # a normal exit would wait for threads that may never finish their step
