"""How much of this machine the process may really use: containers set limits that the usual calls do not show."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can be taken without swapping, or meeting a cgroup's limit."""
    meminfo = _table(root / "proc/meminfo")
    if "MemAvailable:" in meminfo:
        available = meminfo["MemAvailable:"] * 1024
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    versions = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in versions:
            if limit := _numbers(group / limit_file):
                # Usage counts the page cache, such as the checkpoint just read, which the kernel gives back.
                stat = _table(group / "memory.stat")
                cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                available = min(available, limit[0] - sum(_numbers(group / usage_file)) + cache)
    return max(available, 0)


def memory_for_each_gpu(visible: int, root: Path = ROOT) -> int:
    """Of the host's. A container that was given one GPU still sees the others on the bus."""
    devices = [(_read(each / "vendor"), _read(each / "class")) for each in root.glob("sys/bus/pci/devices/*")]
    gpus = sum(vendor.startswith("0x10de") and kind.startswith("0x03") for vendor, kind in devices)
    total = _table(root / "proc/meminfo").get("MemTotal:", 0) * 1024 or available_memory(root)
    return total // max(gpus, visible, 1)


def core_quota(root: Path = ROOT) -> float:
    """How many cores' worth of time the cgroup allows; infinite if it sets no limit."""
    cores = math.inf
    for group in _cgroups(root, "cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            match [number for file in files for number in _numbers(group / file)]:
                case [quota, period]:
                    cores = min(cores, quota / period)
    return cores


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroup and those above it, as a limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """A file's numbers, without the "max" and -1 that stand for no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
