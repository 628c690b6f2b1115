"""Which CPUs share which memory."""

import os
from pathlib import Path


def numa_nodes(root: Path = Path("/")) -> list[list[int]]:
    """The CPUs of each node, of those that this process may use. None if OpenMP was told where its threads go."""
    if any(name in os.environ for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")):
        return []
    nodes = [
        sorted({int(cpu.name.removeprefix("cpu")) for cpu in node.glob("cpu[0-9]*")} & os.sched_getaffinity(0))
        for node in root.glob("sys/devices/system/node/node[0-9]*")
    ]
    return sorted(filter(None, nodes))
