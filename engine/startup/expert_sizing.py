"""Whether a model's experts stay on the device, and if not, how many do and which tiers hold the rest."""

from dataclasses import dataclass
from typing import Literal

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.models.expert_cache import ExpertCache
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.startup.sizing import GIB

_SLOTS_SHARE = 3 / 4  # of the memory that is left; KV gets the rest
_MOST_SHARE = 0.9  # if flags say how to divide it
_PINNED_SHARE = 0.8  # of the host's memory, if that holds all experts. If not, half of it caches the disk
# For `plan`. With a share s of granite-3.1-1b-a400m's experts cached, about (1 - s) ** _SKEW of their uses miss.
_SKEW = 2.2
_BYTES_A_SECOND = {"host": 25e9, "disk": 3e9}  # PCIe 4 x16, and an NVMe drive


@dataclass(frozen=True, kw_only=True)
class ExpertPlan:
    """Pairs are for experts that are picked evenly, and then as unevenly as a trained model picks them."""

    total: int
    on_device: int
    on_host: int
    expert_bytes: int
    below: Literal["host", "disk"]  # the tier that holds them all
    bytes_a_second: float  # that it is taken to supply
    hit_rates: list[float]
    speeds: list[float] | None  # the most tokens a second that the loads allow one stream, if there are any


class ExpertSizing:
    """Start-up and `plan` both ask this, before anything is loaded."""

    def __init__(self, config: EngineConfig, device: Device, spec: ModelSpec) -> None:
        self.is_possible = bool(spec.experts and spec.native)
        self._config, self._neighbours = config, len(spec.mesh.world.neighbours)
        self._count = spec.experts.count if spec.experts else 0
        self._has_host = device.tuning.host_tier_share > 0  # apart from the device's own memory
        if config.cpu_offload_gb and not self.is_possible:
            lack = "has none" if spec.native else "runs on transformers' modules"
            raise StartupError(
                f"--cpu-offload-gb moves only experts, and {spec.architecture} {lack}; use -tp or --quantization to "
                "fit the weights"
            )
        share = config.gpu_memory_utilization if self._has_host else 1.0
        self._room = min(device.allowed_memory(share), device.available_memory()) if self.is_possible else 0
        self._room -= device.tuning.reserve if self._has_host else int((config.kv_offloading_size or 0) * GIB)
        self._room = self._room if device.budget is None else device.budget

    def is_needed(self, weights: int) -> bool:
        """For a model whose weights take so many bytes, which must leave some for steps and KV."""
        beside = (self._config.kv_cache_memory_bytes or 0) + min(self._room // 16, 2 * GIB)
        return self.is_possible and (bool(self._config.cpu_offload_gb) or weights + beside > self._room)

    def count_slots(self, cache: ExpertCache, set_aside: int) -> int:
        """`set_aside` is all other memory but KV."""
        left, kv, asked = self._room - set_aside, self._config.kv_cache_memory_bytes, self._config.cpu_offload_gb
        fitting = int(left * (_MOST_SHARE if kv or asked else _SLOTS_SHARE) - (kv or 0)) // cache.slot_bytes
        wanted = cache.experts - -(-int((asked or 0) * GIB) // cache.slot_bytes)
        return max(cache.fewest_slots, min(fitting, wanted))

    def count_on_host(self, cache: ExpertCache, available: int) -> int:
        if not self._has_host:
            return 0
        rows = available // self._neighbours // cache.slot_bytes
        return cache.experts if cache.experts <= _PINNED_SHARE * rows else max(1, rows // 2)

    def plan(self, cache: ExpertCache, slots: int, host_memory: int) -> ExpertPlan:
        total, on_host = cache.experts, self.count_on_host(cache, host_memory)
        below: Literal["host", "disk"] = "host" if on_host == total else "disk"
        token_bytes = sum(layer.nbytes * layer.picks * len(layer) / self._count for layer in cache.layers)

        def missed(held: int, skew: float) -> float:
            return float((1 - held / total) ** skew)

        def seconds(skew: float) -> float:
            over_the_bus = missed(slots, skew) / _BYTES_A_SECOND["host"] if on_host else 0
            return token_bytes * (over_the_bus + missed(max(slots, on_host), skew) / _BYTES_A_SECOND["disk"])

        return ExpertPlan(
            total=total,
            on_device=slots,
            on_host=on_host,
            expert_bytes=cache.slot_bytes,
            below=below,
            bytes_a_second=_BYTES_A_SECOND[below],
            hit_rates=[1 - missed(slots, skew) for skew in (1, _SKEW)],
            speeds=[1 / seconds(skew) for skew in (1, _SKEW)] if slots < total else None,
        )
