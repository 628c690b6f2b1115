"""A data-parallel engine that the frontend did not start: under torchrun, and perhaps on another machine.

Its process is the usual one. The process that torchrun started starts it, and relays its channel to the frontend.
"""

import ipaddress
import logging
import os
import socket
import time
from concurrent.futures import Future
from contextlib import suppress

import zmq

from spillgate.engine.errors import StartupError
from spillgate.server.config import ServerConfig
from spillgate.server.ipc import messages
from spillgate.server.ipc.process import EngineProcess
from spillgate.server.ipc.processes import EngineProcesses

logger = logging.getLogger(__name__)

JOIN_SECONDS = 600  # another machine may have to fetch its libraries first
_REJOIN_SECONDS = 90  # longer than the frontend's longest pause between two tries
_POLL_MS = 100


def _endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


class RemoteProcess:
    """What the frontend has in the place of an EngineProcess. Whoever watches the connection sets `exit_code`."""

    fate = "has left, or cannot be reached"

    def __init__(self, config: ServerConfig, number: int) -> None:
        self.exit_code: Future[int] = Future()
        self.exit_code.set_running_or_notify_cancel()
        host = os.environ["MASTER_ADDR"]
        try:
            ipaddress.ip_address(host)
        except ValueError:  # a name may mean another address here than it does there
            is_one_machine = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
            host = socket.gethostbyname(host) if is_one_machine else "*"
        self._address = _endpoint(host, config.data_parallel_rpc_port + number)

    def address(self, model: int) -> str:
        return self._address

    def remove_socket_file(self, model: int) -> None:
        pass


def serve_headless(processes: EngineProcesses) -> int:
    """Until the frontend closes the engine, or is gone. Returns the exit code."""
    config, seconds, ((number, process),) = processes.config, JOIN_SECONDS, processes.local.items()
    host, port = os.environ["MASTER_ADDR"], config.data_parallel_rpc_port + number
    while True:
        with zmq.Context() as context, messages.open_socket(context, config.patience) as frontend:
            frontend.ipv6 = ":" in host
            frontend.immediate = True  # so it can be written to only while it is connected
            with frontend.get_monitor_socket(zmq.EVENT_DISCONNECTED) as parted:
                frontend.connect(_endpoint(host, port))
                logger.info("Engine %d is joining the server at %s, port %d.", number, host, port)
                deadline = time.monotonic() + seconds
                while not frontend.poll(_POLL_MS, zmq.POLLOUT):
                    if time.monotonic() > deadline:
                        raise StartupError(f"no server has answered at {host}, port {port}, for {seconds} seconds")
                process = processes.restart(number) if seconds == _REJOIN_SECONDS else process
                hello = messages.Hello(config.shared_settings(), time.monotonic(), _own_host(config, host, port))
                with suppress(zmq.Again):
                    frontend.send(messages.encode(hello), zmq.DONTWAIT)
                    _relay(process, frontend, parted)
        if process.exit_code.done() and not process.exit_code.result():
            return 0
        logger.error("Engine %d %s.", number, process.fate if process.exit_code.done() else "has lost its server")
        process.__exit__()
        if not processes.are_replaceable:
            return 1
        seconds = _REJOIN_SECONDS
        time.sleep(1)  # in which the frontend finds that the connection has ended


def _relay(process: EngineProcess, frontend: zmq.SyncSocket, parted: zmq.SyncSocket) -> None:
    """Until either end is gone."""
    with messages.open_socket(frontend.context) as engine:
        engine.bind(process.address(0))
        poller = zmq.Poller()
        for each in engine, frontend, parted:
            poller.register(each, zmq.POLLIN)
        while parted not in (ready := dict(poller.poll(_POLL_MS))):
            for source, target in (engine, frontend), (frontend, engine):
                if source in ready:
                    target.send(source.recv(), zmq.DONTWAIT)
            if not ready and process.exit_code.done():
                return


def _own_host(config: ServerConfig, host: str, port: int) -> str | None:
    """Where peers can fetch this machine's KV pages."""
    if config.kv_transfer_config is None:
        return None
    if config.transfer_host not in ("0.0.0.0", "::"):
        return str(config.transfer_host)
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # which sends nothing, but picks the interface
        return str(probe.getsockname()[0])
