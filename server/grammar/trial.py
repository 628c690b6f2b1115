"""Try each new grammar in a process that may die of it.

llguidance recurses over a grammar's references, and some of its work has no bound. A long chain of rules would overflow
the engine's stack, and a short regex could keep a core busy for minutes.
"""

import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import msgspec

from spillgate.server.grammar.vocabulary import Tokens, Vocabulary

CPU_SECONDS = 3
_STACK_BYTES = 2**20  # well below that of any thread in the engine's process


class Trial:
    """The child starts with the first grammar and after each death, and ends when its stdin does."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def objection(self, tokens: Tokens, grammar: str) -> str | None:
        is_new = self._child is None or self._child.poll() is not None
        if self._child is None or is_new:
            command = [sys.executable, "-P", "-m", __name__]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._child.stdin and self._child.stdout
        if is_new:
            _write(self._child.stdin, msgspec.msgpack.encode(tokens))
        _write(self._child.stdin, grammar.encode())
        if self._child.stdout.read(1):
            return None
        self._child.communicate()
        if self._child.returncode >= 0:
            raise RuntimeError(f"the process that tries grammars exited with code {self._child.returncode}")
        is_slow = self._child.returncode == -signal.SIGPROF
        return f"it takes over {CPU_SECONDS} s to compile" if is_slow else "it is nested too deeply, or too large"


def _write(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(4) + message)
    pipe.flush()


def _read(pipe: IO[bytes]) -> bytes:
    return pipe.read(int.from_bytes(pipe.read(4)))


def _try_grammars() -> None:
    vocabulary = Vocabulary(msgspec.msgpack.decode(_read(sys.stdin.buffer), type=Tokens))
    while grammar := _read(sys.stdin.buffer):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # whose signal kills
        vocabulary.compile(grammar.decode())
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(end=".", flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor() as thread:
        thread.submit(_try_grammars).result()
