"""One model on two "machines": network namespaces with a virtual cable between them, and no other network.

    make bench NAME=two_machines ARGS='[MODEL]'

Under torchrun, each layout must give one rank's tokens, and give them again from the disk after a restart. It prints
the bytes that crossed the cable. The namespaces have no names, so they end with their processes. It needs `ip`,
`unshare` and `nsenter`, and either root or user namespaces. MODEL may be a family of tiny.py.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from serving import SPILLGATE, Server, has_exited, serve, wait_until
from tensor_parallel import PRESSED, model_named, replies

ADDRESSES = "10.0.0.1", "10.0.0.2"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 1]


@contextmanager
def second_machine():
    """This process is on the first. Gives what runs a command on each."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:  # it ends when we do
        wait_until(lambda: not Path(f"/proc/{holder.pid}/ns/net").samefile("/proc/self/ns/net"))
        machines = [], ["nsenter", "--net", "--target", str(holder.pid)]
        subprocess.run(f"ip link add cable type veth peer name cable netns {holder.pid}".split(), check=True)
        for enter, address in zip(machines, ADDRESSES, strict=True):
            for command in f"address add {address}/24 dev cable", "link set cable up", "link set lo up":
                subprocess.run([*enter, "ip", *command.split()], check=True)
        yield machines


@contextmanager
def server_on(machines, model, *flags, by_hand):
    """torchrun is started `by_hand`, or else by `--nnodes`."""
    agents, processes = [], []
    with tempfile.NamedTemporaryFile("w") as log, ExitStack() as ending:
        for number, enter in enumerate(machines):
            place = ["--nnodes", 2, "--node-rank", number, "--master-addr", ADDRESSES[0]]
            serving = [SPILLGATE, "serve", model, "--port", 0, *flags]
            command = [*TORCHRUN, *place, "--no-python", *serving] if by_hand else [*serving, *place]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
            agent = subprocess.Popen([*enter, *map(str, command)], stdout=log, stderr=log, env=environment)
            agents.append(ending.enter_context(agent))
        for agent in agents:
            ending.callback(agent.terminate)  # it passes that on, and kills a rank that stays
        server = Server(agents[0], Path(log.name))
        server.wait_until_ready()
        processes = [each for agent in agents for each in psutil.Process(agent.pid).children(recursive=True)]
        with server.http:
            yield server
    wait_until(lambda: all(map(has_exited, processes)), 10)


def crossed():
    cable = psutil.net_io_counters(pernic=True)["cable"]
    return cable.bytes_sent + cable.bytes_recv


def main(model, folder):
    figures = {}
    with second_machine() as machines:
        with serve(model, *PRESSED) as server:
            right, _ = replies(server)
        for cut in "-tp", "-pp":
            disk = ["--kv-disk-dir", Path(folder, cut), "--kv-disk-size", 1]
            for by_hand in True, False:
                with server_on(machines, model, cut, 2, *PRESSED, *disk, by_hand=by_hand) as server:
                    before = crossed()
                    assert replies(server)[0] == right
                    hits = server.metric("spillgate:kv_tier_hit_tokens_total", tier="disk")
                    assert bool(hits) != by_hand
                    figures[f"{cut} 2, {'cold' if by_hand else 'restarted'}"] = {
                        "equal_tokens": sum(map(len, right)),
                        "disk_hit_tokens": hits,
                        "cable_mib": round((crossed() - before) / 2**20, 1),
                    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        main(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            local = model_named([*sys.argv[1:], "qwen3_moe"][0], temporary)  # while there is a network
            inside = ["unshare", "--net", "--map-root-user", sys.executable, __file__, "--inside", local, temporary]
            sys.exit(subprocess.run(inside).returncode)
