"""Everything that crosses between the two processes: typed msgpack over one ZeroMQ socket pair."""

from typing import Any, TypeVar

import msgspec
import zmq

from spillgate.engine.api import EngineInfo, EngineStats, Output, RemoteHold, Request
from spillgate.server.grammar.budget import ThinkingBudget

Socket = TypeVar("Socket", bound=zmq.Socket)  # type: ignore[type-arg]


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Add(Message):
    requests: list[Request]
    grammar: str | None  # in llguidance's format. With one, the engine answers Compiled before any output
    budget: ThinkingBudget | None = None


class Abort(Message):
    request_id: str
    index: int | None  # None is every choice


class ResetCache(Message):
    pass


class Release(Message):
    hold: RemoteHold | str


class Sleep(Message):
    """It and WakeUp are answered by Settled. The frontend sends one at a time, and no request to a sleeping engine."""


class WakeUp(Message):
    pass


class Shutdown(Message):
    pass


class Hello(Message):
    """From a headless server, before all that its engine says."""

    settings: dict[str, Any]
    clock: float  # time.monotonic()
    transfer_host: str | None


class Ready(Message):
    info: EngineInfo
    stats: EngineStats


class StartupFailed(Message):
    reason: str


class Step(Message):
    outputs: list[Output]
    stats: EngineStats
    busy: bool  # whether a request is unfinished, so that another step is due


class Compiled(Message):
    request_id: str  # the first of its Add
    error: str | None  # why the grammar is refused, and none of the requests will run


class Settled(Message):
    stats: EngineStats
    error: str | None  # why the engine could not wake


Command = Add | Abort | ResetCache | Release | Sleep | WakeUp | Shutdown

encode = msgspec.msgpack.Encoder().encode
decode_command = msgspec.msgpack.Decoder(Command).decode
decode_hello = msgspec.msgpack.Decoder(Hello).decode
decode_greeting = msgspec.msgpack.Decoder(Ready | StartupFailed).decode
decode_report = msgspec.msgpack.Decoder(Step | Compiled | Settled).decode


def open_socket(context: zmq.Context[Socket], patience: float | None = None) -> Socket:
    """With `patience`, it drops a peer that has answered no heartbeat for so many seconds."""
    socket = context.socket(zmq.PAIR)
    socket.set_hwm(0)  # no limit, so that neither side ever waits for the other
    socket.linger = 0
    if patience:
        socket.heartbeat_ivl, socket.heartbeat_timeout = 1000, int(1000 * patience)
    return socket
