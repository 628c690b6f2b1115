"""What stands beside servers in a fleet: a store, a router, and a faulty network. All of it is on loopback."""

import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

HOST = "127.0.0.1"
SECRET = "a secret for the tests"
VALKEY = shutil.which("valkey-server") or shutil.which("redis-server")


def installed(program):
    return shutil.which(program, path=Path(sys.executable).parent)


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, port):
    """A program, once it listens on `port`."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log, cwd=folder)
        try:
            deadline = time.monotonic() + 120
            while not _listens(port):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.02)
            yield process
        finally:
            process.kill()
            process.wait()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex((HOST, port))


@contextlib.contextmanager
def valkey(*options, port=None):
    """Its URL and its process."""
    port = port or free_port()
    with running([VALKEY, "--bind", HOST, "--port", port, "--save", "", *options], port) as process:
        yield f"valkey://{HOST}:{port}", process


@contextlib.contextmanager
def mooncake(size="64MB"):
    """A master, and one process that lends it memory. The URL, and the master's process."""
    port, lender_port = free_port(), free_port()
    master = [installed("mooncake_master"), f"--rpc_address={HOST}", f"--rpc_port={port}"]
    master += [f"--metrics_host={HOST}", f"--metrics_port={free_port()}"]
    lender = [installed("mooncake_client"), f"--host={HOST}", f"--port={lender_port}", f"--global_segment_size={size}"]
    lender += [f"--master_server_address={HOST}:{port}", "--metadata_server=P2PHANDSHAKE"]
    with running(master, port) as process, running(lender, lender_port):
        yield f"mooncake://{HOST}:{port}", process


@contextlib.contextmanager
def router(*options):
    """vllm-router's URL. Its workers must be up."""
    port = free_port()
    ours = ["--host", HOST, "--port", port, "--prometheus-port", free_port(), "--worker-startup-check-interval", 1]
    with running([installed("vllm-router"), *ours, "--log-level", "warning", *options], port):
        yield f"http://{HOST}:{port}"


class Relay:
    """Stands before the port `target`. `alter(position, data)` sees what comes back, and gives None to hang up."""

    def __init__(self):
        self.target, self.calls, self.alter = None, 0, lambda position, data: data
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                self.calls += 1
                threading.Thread(target=self._relay, args=(caller,), daemon=True).start()

    def _relay(self, caller):
        with caller, contextlib.suppress(OSError), socket.create_connection((HOST, self.target)) as callee:
            forth = threading.Thread(target=_copy, args=(caller, callee, lambda position, data: data), daemon=True)
            forth.start()
            _copy(callee, caller, self.alter)
            forth.join()


def _copy(source, target, alter):
    position = 0
    with contextlib.suppress(OSError):
        while (data := source.recv(4096)) and (altered := alter(position, data)) is not None:
            target.sendall(altered)
            position += len(data)
    for each in source, target:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
