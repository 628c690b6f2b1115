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
from contextlib import ExitStack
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
from spillgate.server.ipc.guard import guard
from spillgate.server.text.loading import load_tokenizer
from spillgate.server.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from spillgate.engine.tenants import AnyEngine

logger = logging.getLogger("spillgate.server.ipc.worker")

_IDLE_MS = 500
_last_words = threading.Lock()


def main(folder: str) -> None:
    settings: Future[bytes] = Future()
    watchdog = threading.Thread(target=_follow_frontend, args=(settings, folder), daemon=True)
    watchdog.start()

    gc.disable()  # collecting among the libraries' objects would only slow their import
    import_module("spillgate.engine.tenants")  # it takes seconds, so the watchdog starts first
    gc.freeze()
    gc.enable()

    orders = tuple[list[EngineConfig], int | None, str, list[hub.Snapshot]]
    configs, budget, log_level, snapshots = msgspec.convert(json.loads(settings.result()), orders)
    logs.set_level(log_level)
    for snapshot in snapshots:
        hub.adopt(snapshot)
    guard(configs[0])
    context = zmq.Context()
    sockets = [messages.open_socket(context) for _ in configs]
    for model, socket in enumerate(sockets):
        socket.connect(f"ipc://{folder}/{model}")
    _serve(configs, budget, sockets, watchdog)


def _serve(
    configs: list[EngineConfig], budget: int | None, sockets: list[zmq.SyncSocket], watchdog: threading.Thread
) -> None:
    """Apart from `main`, whose frame the imports' frozen garbage keeps: the engines must be freed before the exit."""
    from spillgate.engine.devices.base import calm_collector
    from spillgate.engine.tenants import open_engines

    resources = ExitStack()
    try:
        tokenizers = list(map(load_tokenizer, configs))  # now, as their files may be replaced later
        engines = resources.enter_context(open_engines(configs, budget))
    except StartupError as error:
        sockets[0].send(messages.encode(messages.StartupFailed(str(error))))
        watchdog.join()  # exiting now could overtake the message
    else:
        calm_collector()
        channels = [_Channel(*each) for each in zip(engines, sockets, tokenizers, strict=True)]
        _run(channels)
        for channel in channels:
            channel.compiler.close()
        resources.close()


def _run(channels: "list[_Channel]") -> None:
    """The models take turns, a step each."""
    poller, cold = zmq.Poller(), [channel for channel in channels if channel.engine.info.task == "generate"]
    for channel in channels:
        poller.register(channel.socket, zmq.POLLIN)
        if bell := getattr(channel.engine, "bell", None):
            poller.register(bell, zmq.POLLIN)
    while True:
        if not any(channel.engine.busy for channel in channels):
            if any(channel.compiling for channel in channels):
                poller.poll(1)
            elif not poller.poll(_IDLE_MS if cold else None):
                cold.pop().compiler.warm_up()
        if not all(channel.take_turn() for channel in channels):
            return


class _Channel:
    def __init__(self, engine: "AnyEngine", socket: zmq.SyncSocket, tokenizer: Tokenizer) -> None:
        self.engine, self.socket, self._tokenizer, self._reported = engine, socket, tokenizer, b""
        self.compiling: dict[str, tuple[Future[Constraint], messages.Add]] = {}  # by the first request's id
        engine.lost.add_done_callback(lambda lost: _give_up(lost.result()))  # even if the loop is idle, or stuck
        socket.send(messages.encode(messages.Ready(engine.info, engine.stats())))
        self.compiler = Compiler(tokenizer, engine.info)

    def take_turn(self) -> bool:
        """Take commands, step and report. Returns whether to go on."""
        engine, socket = self.engine, self.socket
        while socket.poll(0):
            self._reported = b""  # a command is always answered, which shows that the loop is alive
            if not self._obey(messages.decode_command(socket.recv())):
                return False
        outputs = self._add_compiled()
        outputs += engine.step() if engine.busy else []
        stats = engine.stats()
        busy = bool(stats.running or stats.waiting)
        report = messages.encode(messages.Step(outputs, stats, busy))
        if outputs or busy or report != self._reported:  # waiting for a peer or a tier must not look like a stall
            socket.send(report)
            self._reported = report
        return True

    def _obey(self, command: messages.Command) -> bool:
        """Returns whether to go on."""
        match command:
            case messages.Add(_, None):
                self._add(command, None)
            case messages.Add(requests, str(grammar)):
                self.compiling[requests[0].id] = self.compiler.submit(grammar), command
            case messages.Abort(request_id) if request_id in self.compiling:
                self.compiling.pop(request_id)[0].cancel()  # before its first output, a call is only aborted whole
            case messages.Abort(request_id, index):
                self.engine.abort(request_id, index)
            case messages.ResetCache():
                self.engine.reset_prefix_cache()
            case messages.Release(hold):
                self.engine.release_hold(hold)
            case messages.Sleep():
                self._settle(self.engine.sleep)
            case messages.WakeUp():
                self._settle(self.engine.wake_up)
        return not isinstance(command, messages.Shutdown)

    def _add(self, command: messages.Add, constraint: Constraint | None) -> None:
        if command.budget:
            constraint = BudgetConstraint(command.budget, self._tokenizer, constraint)
        for request in command.requests:
            self.engine.add(request, constraint)

    def _settle(self, change: Callable[[], None]) -> None:
        error = None
        try:
            change()
        except WakeError as failure:
            error = str(failure)
        self.socket.send(messages.encode(messages.Settled(self.engine.stats(), error)))

    def _add_compiled(self) -> list[Output]:
        """Start the requests whose grammars are ready. Returns the failures that are our own fault."""
        failures = []
        for first_id in [first_id for first_id, (future, _) in self.compiling.items() if future.done()]:
            future, command = self.compiling.pop(first_id)
            match future.exception():
                case None:
                    self.socket.send(messages.encode(messages.Compiled(first_id, None)))
                    self._add(command, future.result())
                case GrammarError() as error:
                    self.socket.send(messages.encode(messages.Compiled(first_id, str(error))))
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
