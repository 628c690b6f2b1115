"""Prometheus metrics. Those named vllm:* keep vLLM's labels and bucket edges, so its boards and alerts carry over."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from spillgate.engine.api import AdapterStats, EngineInfo, EngineStats, Prefill, Request
from spillgate.engine.watermark.config import Status
from spillgate.server.config import ServerConfig

# The name, its field in EngineStats, and its help. A name that ends in _total is a counter.
ENGINE_METRICS = [
    ("spillgate:engine_up", "is_up", "0 while a data-parallel engine is being replaced."),
    ("spillgate:engine_restarts_total", "restarts", "Times that it has been."),
    ("vllm:num_requests_running", "running", "Choices in the running batch."),
    ("vllm:num_requests_waiting", "waiting", "Choices waiting to run."),
    ("vllm:kv_cache_usage_perc", "kv_usage", "Share of KV pages in use, from 0 to 1."),
    ("vllm:prefix_cache_queries_total", "prefix_query_tokens", "Tokens looked up in the prefix cache."),
    ("vllm:prefix_cache_hits_total", "prefix_hit_tokens", "Tokens found in the prefix cache."),
    ("vllm:num_preemptions_total", "preemptions", "Times that a choice gave up its pages."),
    ("spillgate:replayed_steps_total", "replayed_steps", "Steps replayed from a recording."),
    ("spillgate:eager_steps_total", "eager_steps", "Steps launched kernel by kernel."),
    ("spillgate:step_tokens_total", "step_tokens", "Tokens run through the model."),
    ("spillgate:padding_tokens_total", "padding_tokens", "Rows added to fill a step's bucket."),
    ("spillgate:peak_borrowed_bytes", "peak_borrowed_bytes", "The most that eager work has borrowed from the arena."),
    ("vllm:spec_decode_num_drafts_total", "speculation.drafts", "Drafts verified."),
    ("vllm:spec_decode_num_draft_tokens_total", "speculation.draft_tokens", "Tokens in those drafts."),
    ("vllm:spec_decode_num_accepted_tokens_total", "speculation.accepted_tokens", "Drafted tokens that were kept."),
    ("spillgate:hisparse_resident_hits_total", "hisparse.resident_hits", "Selected rows that were on a device page."),
    ("vllm:hisparse_cache_hits_total", "hisparse.cache_hits", "Selected rows that were in a hot buffer."),
    ("vllm:hisparse_cache_misses_total", "hisparse.cache_misses", "Selected rows that were fetched from the host."),
    ("vllm:hisparse_host_to_device_bytes_total", "hisparse.host_to_device_bytes", "The size of those rows."),
    ("vllm:hisparse_host_cache_usage_perc", "hisparse.host_usage", "Share of host pages that are held, from 0 to 1."),
    ("vllm:hisparse_pending_page_transfers", "hisparse.pending_page_transfers", "Pages yet to be copied to the host."),
    ("spillgate:adapters_resident", "adapters.resident", "Adapters on the device, idle ones included."),
    ("spillgate:adapter_resident_bytes", "adapters.resident_bytes", "The KV pool's pages that those fill."),
    ("spillgate:adapter_lookups_total", "adapters.lookups", "Requests for an adapter."),
    ("spillgate:adapter_hits_total", "adapters.hits", "Those whose adapter was on the device when they came."),
    ("spillgate:adapter_failures_total", "adapters.failures", "Times that an adapter could not be used."),
    ("spillgate:kv_transfer_holds", "transfer.holds", "Requests whose pages are kept here for a peer."),
    ("spillgate:kv_transfer_pulls", "transfer.pulls", "Requests whose pages a peer keeps for this server."),
    ("vllm:nixl_num_kv_expired_reqs_total", "transfer.expired_holds", "Holds whose lease ran out."),
    ("vllm:nixl_num_failed_transfers_total", "transfer.failed_pulls", "Pulls that failed."),
    ("vllm:nixl_num_failed_notifications_total", "transfer.failed_notices", "Renewals and releases that failed."),
    ("spillgate:memory_budget_bytes", "residency.budget_bytes", "What the models of this server share."),
    ("spillgate:model_resident_bytes", "residency.held_bytes", "What the model has of it."),
    ("spillgate:model_kv_bytes", "residency.kv_bytes", "The part of that which is its KV pool."),
    ("spillgate:model_hits_total", "residency.hits", "Requests that found the model in memory."),
    ("spillgate:model_misses_total", "residency.misses", "Requests that waited for it to load."),
    ("spillgate:model_evictions_total", "residency.evictions", "Times that it gave way to another, or slept."),
    ("spillgate:model_loads_total", "residency.loads", "Times that it came back."),
    ("spillgate:model_loaded_bytes_total", "residency.loaded_bytes", "The size of those loads."),
    ("spillgate:model_load_seconds_total", "residency.load_seconds", "Their time."),
]
# The fields of ExpertStats give the names.
EXPERT_METRICS = [
    ("slots", "Experts that the device has room for now."),
    ("slot_bytes", "The size of one."),
    ("hits_total", "Uses of an expert that needed no load."),
    ("guessed_total", "Uses whose load began a layer ahead."),
    ("misses_total", "Uses whose load began only then."),
    ("loads_total", "Loads into a slot, wrong guesses included."),
    ("reads_total", "Experts read from disk."),
    ("read_bytes_total", "Their size."),
    ("load_seconds_total", "Time from a miss until its expert was read and checked."),
    ("wait_seconds_total", "Time that steps waited for the disk."),
    ("damaged_total", "Files of experts that were found damaged or missing."),
]
ENGINE_METRICS += [
    (f"spillgate:expert_{name}", f"experts.{name.removesuffix('_total')}", text) for name, text in EXPERT_METRICS
]
# The same for TierStats, whose fields give the names.
TIER_METRICS = [
    ("up", "0 while the tier is off, or does not answer."),
    ("capacity_bytes", "What the tier can hold; 0 once it has turned itself off."),
    ("used_bytes", "What the tier holds, idle cached pages included."),
    ("hit_tokens_total", "Tokens that the tier supplied."),
    ("miss_tokens_total", "Tokens that the tier was asked for and did not supply."),
    ("evictions_total", "Pages dropped to make room."),
    ("checksum_failures_total", "Pages found damaged."),
    ("reads_total", "Copies to the tier above."),
    ("read_bytes_total", "Bytes copied to the tier above."),
    ("read_seconds_total", "Time taken by copies to the tier above."),
    ("written_bytes_total", "Bytes copied from the tier above."),
    ("write_seconds_total", "Time taken by copies from the tier above."),
    ("skipped_reads_total", "Reads not started, since computing the pages looked quicker."),
    ("late_reads_total", "Reads given up on."),
]
_LOCAL_ONLY = {"capacity_bytes", "used_bytes", "evictions_total"}

# fmt: off
_FIRST_TOKEN_EDGES = [
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
]
_TOKEN_GAP_EDGES = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_PHASE_EDGES = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
# fmt: on
_STEP_EDGES = [1, *(2**power for power in range(3, 15)), math.inf]
# vLLM's name for each tier.
_SOURCES = {"device": "device", "host": "host", "disk": "disk", "peer": "p2p", "store": "external_unspecified"}


class Metrics:
    def __init__(
        self, config: ServerConfig, info: EngineInfo, stats: Callable[[], EngineStats], engine: int = 0
    ) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        labels = {"model_name": config.model_names[0], "engine": str(engine)}
        self.stats, self.generated = stats, 0  # for the log line: a Prometheus counter cannot be read back
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(_EngineCollector(config, info, stats, labels))

        def counter(name: str, text: str) -> prometheus.Counter:
            return prometheus.Counter(f"vllm:{name}", text, labels, registry=registry).labels(**labels)

        def histogram(name: str, text: str, edges: list[float]) -> prometheus.Histogram:
            return prometheus.Histogram(f"vllm:{name}", text, labels, registry=registry, buckets=edges).labels(**labels)

        def counters(name: str, text: str, label: str, values: Iterable[str]) -> dict[str, prometheus.Counter]:
            family = prometheus.Counter(f"vllm:{name}", text, [*labels, label], registry=registry)
            return {value: family.labels(*labels.values(), value) for value in values}

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached = counter("prompt_tokens_cached", "Prompt tokens that a tier supplied.")
        self._by_tier = counters("prompt_tokens_cached_by_source", "The same, by tier.", "source", _SOURCES.values())
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        reasons = "stop", "length", "abort", "error"
        self.ended = counters("request_success", "Choices that ended.", "finished_reason", reasons)
        refused = prometheus.Counter(
            "vllm:admission_rejections", "Requests refused with 503.", ["model_name", "reason"], registry=registry
        )
        self.refused = {
            why: refused.labels(labels["model_name"], why) for why in ("queue_full", "draining") if not engine
        }
        self.http_requests = prometheus.Counter(
            "http_requests", "Requests, by their class of status.", ["method", "status", "handler"], registry=registry
        )
        self.watermark = counters("watermark_requests", "Choices, by their watermark.", "status", get_args(Status))

        self.first_token = histogram("time_to_first_token_seconds", "Arrival to first token.", _FIRST_TOKEN_EDGES)
        self.token_gap = histogram("inter_token_latency_seconds", "Time between outputs.", _TOKEN_GAP_EDGES)
        self.mean_gap = histogram("request_time_per_output_token_seconds", "A choice's mean gap.", _TOKEN_GAP_EDGES)
        self.end_to_end = histogram("e2e_request_latency_seconds", "Arrival to last token.", _PHASE_EDGES)
        self.queue = histogram("request_queue_time_seconds", "Arrival to first step.", _PHASE_EDGES)
        self.prefill = histogram("request_prefill_time_seconds", "First step to first token.", _PHASE_EDGES)
        self.decode = histogram("request_decode_time_seconds", "First token to last token.", _PHASE_EDGES)
        self.inference = histogram("request_inference_time_seconds", "First step to last token.", _PHASE_EDGES)

        sizes: list[float] = [m * 10**e for e in range(10) for m in (1, 2, 5) if m * 10**e <= info.max_model_len]
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a choice's prompt.", sizes)
        self.reply_length = histogram("request_generation_tokens", "Tokens that a choice generated.", sizes)
        self.longest_reply = histogram("request_max_num_generation_tokens", "A request's longest choice.", sizes)
        self._computed = histogram("request_prefill_kv_computed_tokens", "A prompt's tokens that no tier had.", sizes)
        self._max_tokens = histogram("request_params_max_tokens", "The longest reply that a prompt allows.", sizes)
        self._choices = histogram("request_params_n", "The choices asked of a prompt.", [1, 2, 5, 10, 20])

    def record_prompt(self, request: Request, prefill: Prefill) -> None:
        length, cached = len(request.prompt), prefill.cached_tokens
        self.prompt_tokens.inc(length)
        self._cached.inc(cached)
        for tier, tokens in prefill.cached_by_tier.items():
            self._by_tier[_SOURCES.get(tier, _SOURCES["store"])].inc(tokens)  # a peer names its own tiers
        self._computed.observe(length - cached)
        self._max_tokens.observe(request.sampling.max_tokens)
        self._choices.observe(request.n)


def render(models: Iterable[Metrics]) -> bytes:
    return prometheus.generate_latest(merged(models))


def merged(models: Iterable[Metrics]) -> prometheus.CollectorRegistry:
    (registry := prometheus.CollectorRegistry()).register(_Merged([each.registry for each in models]))
    return registry


class _Merged(Collector):
    """A scrape may name a family only once. What is of the whole process, all models have, and the first one tells."""

    def __init__(self, registries: list[prometheus.CollectorRegistry]) -> None:
        self._registries = registries

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for family in (family for registry in self._registries for family in registry.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += [sample for sample in family.samples if "model_name" in sample.labels]
        return families.values()


class ChoiceMeter:
    """Times one choice from its arrival to its end."""

    def __init__(self, metrics: Metrics, request: Request, arrived_at: float) -> None:
        self.metrics, self._prompt_length, self._arrived_at = metrics, len(request.prompt), arrived_at
        self._scheduled_at = self._first_at = self._last_at = arrived_at

    def record_output(self, tokens: int, prefill: Prefill | None) -> None:
        metrics, now = self.metrics, time.monotonic()
        metrics.generation_tokens.inc(tokens)
        metrics.generated += tokens
        if prefill:
            self._scheduled_at, self._first_at = prefill.scheduled_at, now
            metrics.first_token.observe(now - self._arrived_at)
            metrics.queue.observe(prefill.scheduled_at - self._arrived_at)
            metrics.prefill.observe(now - prefill.scheduled_at)
        else:
            metrics.token_gap.observe(now - self._last_at)
        self._last_at = now

    def record_end(self, reason: str, tokens: int) -> None:
        metrics = self.metrics
        metrics.ended[reason].inc()
        if reason in ("stop", "length"):  # a choice that was cut short says nothing about latency
            metrics.end_to_end.observe(self._last_at - self._arrived_at)
            metrics.decode.observe(self._last_at - self._first_at)
            metrics.inference.observe(self._last_at - self._scheduled_at)
            metrics.prompt_length.observe(self._prompt_length)
            metrics.reply_length.observe(tokens)
            if tokens > 1:
                metrics.mean_gap.observe((self._last_at - self._first_at) / (tokens - 1))


class _EngineCollector(Collector):
    """Reads the engine's latest figures at scrape time, so that a step costs nothing here."""

    def __init__(
        self, config: ServerConfig, info: EngineInfo, stats: Callable[[], EngineStats], labels: dict[str, str]
    ) -> None:
        self._config, self._info, self._stats, self._labels = config, info, stats, labels

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, field, text in ENGINE_METRICS:
            family = _family(name, text, list(self._labels))
            family.add_metric(list(self._labels.values()), attrgetter(field)(stats))
            yield family
        for name, text in TIER_METRICS:
            tiers = {tier: each for tier, each in stats.tiers.items() if not (each.is_remote and name in _LOCAL_ONLY)}
            values = {tier: getattr(figures, name.removesuffix("_total")) for tier, figures in tiers.items()}
            yield self._split(f"spillgate:kv_tier_{name}", text, "tier", values)
        yield self._split(
            "vllm:spec_decode_num_accepted_tokens_per_pos_total",
            "Drafted tokens that were kept, by their place in the draft.",
            "position",
            {str(place): count for place, count in enumerate(stats.speculation.accepted_per_position or [0])},
        )
        yield from self._describe_adapters(stats.adapters)
        experts = {"device": stats.experts.on_device, "host": stats.experts.on_host, "all": stats.experts.experts}
        yield self._split("spillgate:experts", "Offloaded experts in each tier.", "tier", experts)
        states = {"awake": not stats.is_sleeping, "weights_offloaded": False, "discard_all": stats.is_sleeping}
        yield self._split("vllm:engine_sleep_state", "1 for the state that the engine is in.", "sleep_state", states)
        yield self._split("spillgate:memory_bytes", "Memory set aside at start-up.", "part", self._info.memory)

        steps = HistogramMetricFamily("vllm:iteration_tokens_total", "Tokens in a step.", labels=list(self._labels))
        up_to = {edge: sum(n for size, n in stats.step_sizes.items() if size <= edge) for edge in _STEP_EDGES}
        buckets = [(floatToGoString(edge), count) for edge, count in up_to.items()]  # type: ignore[no-untyped-call]
        steps.add_metric(list(self._labels.values()), buckets, stats.step_tokens)
        yield steps

        cache = self._labels | {
            "block_size": str(self._info.block_size),
            "num_gpu_blocks": str(self._info.num_blocks),
            "enable_prefix_caching": str(self._config.enable_prefix_caching),
        }
        cache_info = GaugeMetricFamily("vllm:cache_config_info", "The KV pool's settings.", labels=list(cache))
        cache_info.add_metric(list(cache.values()), 1)
        yield cache_info

    def _describe_adapters(self, stats: AdapterStats) -> Iterator[Metric]:
        loads, seconds = ({"file": 0.0, **each} for each in (stats.loads, stats.load_seconds))
        yield self._split("spillgate:adapter_loads_total", "Adapters brought to the device.", "tier", loads)
        yield self._split("spillgate:adapter_load_seconds_total", "Time taken by those loads.", "tier", seconds)
        labels = self._labels | {
            "max_lora": str(self._config.max_loras or self._info.max_num_seqs if self._info.takes_adapters else 0),
            "running_lora_adapters": ",".join(stats.running),
            "waiting_lora_adapters": ",".join(stats.waiting),
        }
        family = _family("vllm:lora_requests_info", "The adapters of running and waiting requests.", list(labels))
        family.add_metric(list(labels.values()), time.time())  # routers take the series with the latest time
        yield family

    def _split(self, name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
        family = _family(name, text, [*self._labels, label])
        for key, value in values.items():
            family.add_metric([*self._labels.values(), key], value)
        return family


def _family(name: str, text: str, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    return (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, text, labels=labels)
