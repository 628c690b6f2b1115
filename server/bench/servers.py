"""Start servers of our own on loopback, for as long as a sweep lasts."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from spillgate.engine.errors import StartupError

_SPILLGATE = sys.executable, "-P", "-c", "from spillgate.server.cli import main; raise SystemExit(main())"


@contextmanager
def serve(name: str, arguments: list[str]) -> Iterator[str]:
    """The URL of a server that is ready."""
    command = [*_SPILLGATE, "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
    environment = {key: value for key, value in os.environ.items() if key != "VLLM_API_KEY"}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            with Console(stderr=True).status(f"Starting the server for {name}"):
                url = _wait_until_ready(name, process, Path(log.name))
            yield url
        finally:
            process.terminate()


def _wait_until_ready(name: str, process: subprocess.Popen[bytes], log: Path) -> str:
    while process.poll() is None:
        if ready := re.search(r"Ready at (http://\S+)/v1", said := log.read_text(errors="replace")):
            # What is about to be measured, and any warning, such as that of a slow back end.
            print(f"The server for {name}:\n{said}", file=sys.stderr)
            return ready[1]
        time.sleep(0.1)
    lines = log.read_text(errors="replace").strip().splitlines() or [f"its exit code was {process.returncode}"]
    raise StartupError(f"the server for {name} did not start: {lines[-1].removeprefix('spillgate: error: ')}")
