import math

import pytest

from spillgate.engine.devices.machine import available_memory, core_quota

GIB = 2**30
MACHINES = {
    "no cgroup": ({}, 8 * GIB, math.inf),
    "v2 without limits": (
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/cpu.max": "max 100000"},
        8 * GIB,
        math.inf,
    ),
    "v2 limited by a parent": (
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 4 * GIB,
            "sys/fs/cgroup/pod/memory.current": 3 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        },
        3 * GIB,
        2.5,
    ),
    "v1 inside a container": (
        {
            "proc/self/cgroup": "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 400000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
        GIB,
        4,
    ),
}


@pytest.mark.parametrize("name", MACHINES)
def test_limits(tmp_path, name):
    files, memory, cores = MACHINES[name]
    for path, content in {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {8 * 2**20} kB", **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    assert (available_memory(tmp_path), core_quota(tmp_path)) == (memory, cores)
