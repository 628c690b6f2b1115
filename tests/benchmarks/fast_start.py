"""Times starts, to the first answer, from disk and from `spillgate preload`, and measures what two servers share.

    make bench NAME=fast_start ARGS='HuggingFaceTB/SmolLM2-1.7B-Instruct --quantization int8'

The imports end with the log line that names the model's modules, since reading its config is the last thing to import.
Importing torch alone is the floor. The first start only warms the files, and is not counted.
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

SPILLGATE = Path(sys.executable).with_name("spillgate")
STARTS = 5
MIB = 2**10  # in the kernel's units


@contextmanager
def running(*arguments):
    with subprocess.Popen([SPILLGATE, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def await_line(process, pattern):
    for line in process.stderr:
        if match := re.search(pattern, line):
            return match
        if "WARNING" in line or "error" in line:
            print(line, end="", file=sys.stderr)
    sys.exit(f"the process ended before it said {pattern!r}")


@contextmanager
def serving(arguments, mapped):
    """The server, once it has given a token, and the seconds that each part of its start took."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    began, form = time.perf_counter(), "ipc_cache" if mapped else "auto"
    with running("serve", *arguments, "--port", str(port), "--load-format", form) as server:
        await_line(server, "runs on .* modules")
        imported = time.perf_counter()
        seconds = {"imports": imported - began}
        if mapped:
            seconds["weights"] = float(await_line(server, r"Mapped .* in ([\d.]+) s")[1])
        await_line(server, "Ready at")
        body = json.dumps({"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}).encode()
        url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as reply:
            assert json.load(reply)["usage"]["completion_tokens"] == 1
        answered = time.perf_counter()
        seconds["from the imports' end to the first token"] = answered - imported
        yield server, seconds | {"from the launch to the first token": answered - began}


def import_torch():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return {"Python and torch alone": time.perf_counter() - began}


def memory(server):
    """The MiB that its engine has resident, that are its share of those, and that are its alone."""
    (engine,) = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{engine}/smaps_rollup").read_text()))
    return {name: int(sizes[name]) // MIB for name in ("Rss", "Pss", "Anonymous")}


def report(title, runs):
    print(title)
    for part in runs[0]:
        values = [run[part] for run in runs]
        print(f"  {part}: {median(values):.2f} s ({min(values):.2f} to {max(values):.2f})", flush=True)


def main():
    with tempfile.TemporaryDirectory() as sockets, ExitStack() as processes:
        arguments, runs = [*sys.argv[1:], "--weight-cache-socket-dir", sockets], []
        for _ in range(1 + STARTS):
            floor = import_torch()
            with serving(arguments, mapped=False) as (server, seconds):
                runs.append(floor | seconds)
                sizes = memory(server)
        report(f"From disk, {STARTS} times: {sizes} MiB", runs[1:])
        runs.clear()
        print(await_line(processes.enter_context(running("preload", *arguments)), r"Holding .* of weights")[0])
        for _ in range(STARTS):
            with serving(arguments, mapped=True) as (_, seconds):
                runs.append(seconds)
        report(f"From the daemon, {STARTS} times", runs)
        servers = [processes.enter_context(serving(arguments, mapped=True))[0] for _ in range(2)]
        print("Two servers at once:", *map(memory, servers), "MiB")


if __name__ == "__main__":
    main()
