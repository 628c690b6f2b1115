"""One GGUF file, served here and by llama.cpp in turn: `make bench NAME=gguf_race ARGS='FILE PATH/llama-server'`."""

import argparse
import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import torch

SPILLGATE = Path(sys.executable).with_name("spillgate")
SAMPLING = json.dumps({"temperature": 0.8, "top_p": 0.95, "top_k": 40})
# Streams, and the tokens of a prompt and of a reply. The first load only warms up.
LOADS = {"": (1, 8, 4), "one stream": (1, 32, 64), "16 streams": (16, 16, 32), "a prompt": (1, 512, 1)}


def is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def rate(url, streams, prompt, reply):
    """Tokens a second: of the replies, or of the prompts if replies are one token."""
    sizes = {"concurrency": streams, "requests": streams, "prompt-tokens": prompt, "output-tokens": reply}
    flags = [f"--{name}={value}" for name, value in (sizes | {"url": url, "extra-body": SAMPLING}).items()]
    (report,) = json.loads(subprocess.check_output([SPILLGATE, "bench", "single", "--json", *flags]))
    if report["failures"]:
        sys.exit(f"requests failed: {report['failures']}")
    return report[f"{'prompt' if reply == 1 else 'output'}_tokens_per_second"]


def race(command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], **quiet) as server:
        try:
            while not is_ready(url):
                if server.poll() is not None:
                    sys.exit(f"{' '.join(map(str, command))} ended before it was ready")
                time.sleep(0.2)
            return {name: rate(url, *sizes) for name, sizes in LOADS.items()}
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("llama_server")
    arguments, threads = parser.parse_args(), str(torch.get_num_threads())
    ours = race([SPILLGATE, "serve", arguments.file, "--speculative-config", '{"method": "none"}'])
    settings = ["-t", threads, "-np", "16", "-c", "12288", "--min-p", "0"]
    theirs = race([arguments.llama_server, "-m", arguments.file, *settings])
    for name in filter(None, LOADS):
        figures = f"{ours[name]:.1f} tokens a second, to llama.cpp's {theirs[name]:.1f}"
        print(f"{name}: {figures} ({ours[name] / theirs[name]:.2f} times)")
