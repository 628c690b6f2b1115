"""Data parallelism: several engines behind the interface of one EngineClient."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path

from spillgate.engine.api import EngineInfo, EngineStats, Output, RemoteHold, Request
from spillgate.engine.errors import StartupError, WakeError
from spillgate.server.grammar.budget import ThinkingBudget
from spillgate.server.ipc import client, routing
from spillgate.server.ipc.client import EngineClient, Listener
from spillgate.server.ipc.member import Member
from spillgate.server.ipc.processes import AnyProcess, EngineProcesses

logger = logging.getLogger(__name__)

RETRY_SECONDS = 2, 60  # after a replacement has failed to start: at first, and at most
_SUSPECT_SECONDS = 10  # an engine that has been silent for so long gets no more requests, if another can take them
_ALIKE = "task", "architecture", "dtype", "quantization", "vocab_size", "weights"


class EnginePool:
    def __init__(self, processes: EngineProcesses) -> None:
        self.members = [Member(processes, number) for number in range(processes.config.data_parallel_size)]
        self._processes, self._config = processes, processes.config
        self._loads: list[routing.Load] = []
        self._placed: dict[str, _Placed] = {}
        self._closed: str | None = "The model is still loading."
        self._is_asleep = False
        disk = self._config.kv_disk_dir
        self._saved = Path(disk, "spillgate-routes").expanduser() if disk else None

    async def ready(self) -> EngineInfo:
        """Of one engine, with the context that all of them hold."""
        await asyncio.gather(*(member.start() for member in self.members))
        infos = [member.info for member in self.members]
        self._info = replace(infos[0], max_model_len=min(info.max_model_len for info in infos))
        for member in self.members:
            self._require_alike(member)
            member.is_up = True
            self._loads.append(routing.Load(routing.Prefixes(self._reach(member)), member.info.max_num_seqs))
        if self._saved:
            routing.restore(self._loads, self._saved)
        self._closed = None
        return self._info

    async def dispatch(self) -> None:
        """Replace the engines that end, for ever."""
        await asyncio.gather(*map(self._keep, self.members))

    @property
    def unavailable(self) -> str | None:
        return self._closed or (None if self._running else "Every engine has died; they are being replaced.")

    @property
    def stats(self) -> EngineStats:
        """Of one engine: if any sleeps, then of such a one."""
        return max((each.client.stats for each in self._running or self.members), key=lambda stats: stats.is_sleeping)

    @property
    def silent_seconds(self) -> float:
        """An engine that is about to be replaced is no reason to restart the whole server."""
        seconds = [member.client.silent_seconds for member in self._running]
        return (min if self._processes.are_replaceable else max)(seconds, default=0)

    def home(self, request_id: str) -> int:
        """The number of the engine that a request was given to, until its listener is removed."""
        return placed.member.number if (placed := self._placed.get(request_id)) else 0

    def add(
        self, requests: list[Request], grammar: str | None, listener: Listener, budget: ThinkingBudget | None = None
    ) -> None:
        if reason := self.unavailable:
            listener.on_engine_gone(reason)
            return
        running = [member for member in self._running if member.client.silent_seconds < _SUSPECT_SECONDS]
        members = {self._loads[member.number]: member for member in running or self._running}
        # A grammar is compiled once for a call, and a hold has one address.
        stay_together, given = grammar or requests[0].hold or requests[0].pull, dict[Member, list[Request]]()
        for request in requests:
            marks = routing.marks_of(request, self._info.block_size)
            load, warm = routing.choose(list(members), marks, request.sampling.max_tokens)
            members = {load: members[load]} if stay_together else members
            self._placed[request.id] = _Placed(members[load], load, request, warm)
            given.setdefault(members[load], []).append(request)
        for member, its in given.items():
            member.client.add(its, grammar, _Relay(self._placed, listener), budget)

    def abort(self, request_id: str, index: int | None = None) -> None:
        if placed := self._placed.get(request_id):
            placed.client.abort(request_id, index)
            placed.finish(index)

    def remove_listener(self, request_id: str) -> None:
        if placed := self._placed.pop(request_id, None):
            placed.client.remove_listener(request_id)
            placed.finish(None)

    def fail_requests(self, reason: str) -> None:
        for member in self._running:
            member.client.fail_requests(reason)

    def release_hold(self, hold: RemoteHold | str) -> None:
        """Any engine can tell a peer. One of our own may be on any."""
        for member in self._running if isinstance(hold, str) else self._running[:1]:
            member.client.release_hold(hold)

    async def reset_prefix_cache(self) -> list[str]:
        for load in self._loads:
            load.prefixes.clear()
        out_of_reach = ["disk"] if self._saved and len(self._running) < len(self.members) else []
        left = await asyncio.gather(*(member.client.reset_prefix_cache() for member in self._running))
        return list(dict.fromkeys(tier for tiers in [*left, out_of_reach] for tier in tiers))

    async def sleep(self) -> None:
        self._is_asleep = True
        await asyncio.gather(*(member.client.sleep() for member in self._running))

    async def wake_up(self) -> None:
        async def wake(engine: EngineClient) -> None:
            try:
                await engine.wake_up()
            except WakeError:
                if self._closed or not engine.unavailable:  # one that has died is replaced, awake
                    raise

        self._is_asleep = False
        for failure in await asyncio.gather(*(wake(each.client) for each in self._running), return_exceptions=True):
            if failure:
                raise failure

    async def __aexit__(self, *_: object) -> None:
        was_running, self._closed = not self._closed, self._closed or "The server is shutting down."
        if self._saved and was_running:
            routing.save(self._loads, self._saved)
        for member in self.members if not was_running else ():
            member.stop(self._closed)
        await asyncio.gather(*(member.close() for member in self.members))

    @property
    def _running(self) -> list[Member]:
        return [member for member in self.members if member.is_up]

    async def _keep(self, member: Member) -> None:
        while True:
            fate = await member.ended()
            if not self._processes.are_replaceable:
                self._closed = "The engine has died."
                self._processes.end(f"number {member.number} {fate}")
                await asyncio.Event().wait()
            logger.error("Engine %d %s. Its requests fail, and it is being replaced.", member.number, fate)
            member.stop(f"Engine {member.number} has died.")
            if not self._saved:
                self._loads[member.number].prefixes.clear()
            await self._replace(member)
            logger.info("Engine %d is back.", member.number)

    async def _replace(self, member: Member) -> None:
        seconds, longest = RETRY_SECONDS
        while True:
            try:
                await member.start()
                self._require_alike(member)
                while member.client.stats.is_sleeping != self._is_asleep and not member.client.unavailable:
                    await (member.client.sleep() if self._is_asleep else member.client.wake_up())
            except (StartupError, WakeError) as error:
                logger.error("Engine %d cannot start, and is tried again in %d s: %s", member.number, seconds, error)
                member.stop(str(error))
                await asyncio.sleep(seconds)
                seconds = min(2 * seconds, longest)
            else:
                member.is_up, member.restarts = True, member.restarts + 1
                return

    def _require_alike(self, member: Member) -> None:
        ours, theirs = self._info, member.info
        for name in _ALIKE:
            if (first := getattr(ours, name)) != (other := getattr(theirs, name)):
                raise StartupError(
                    f"engine {member.number} has loaded another model: its {name} is {other}, not {first}"
                )
        if theirs.max_model_len < ours.max_model_len:
            raise StartupError(
                f"engine {member.number} has room for a context of {theirs.max_model_len} tokens, and the server takes "
                f"{ours.max_model_len}; free some memory, or lower --max-model-len"
            )

    def _reach(self, member: Member) -> int:
        """The tokens that its largest tier holds."""
        info, tiers = member.info, member.client.stats.tiers
        if not (self._config.enable_prefix_caching and info.num_blocks):
            return 0
        largest = max(tier.capacity_bytes for tier in tiers.values())
        return info.num_blocks * info.block_size * largest // tiers["device"].capacity_bytes


class _Placed:
    """A request's part of an engine's load."""

    def __init__(self, member: Member, load: routing.Load, request: Request, warm: int) -> None:
        self.member, self.client = member, member.client
        self._load, self._request, self._reply = load, request, list[int]()
        self._open, self._cold = set(range(request.n)), len(request.prompt) - warm
        load.choices += request.n
        load.backlog += self._cold

    def note(self, output: Output) -> None:
        if output.prefill:
            self._clear_backlog()
            if offset := self.member.clock_offset:
                output.prefill = replace(output.prefill, scheduled_at=output.prefill.scheduled_at + offset)
        if not output.index:
            self._reply += output.token_ids
        if output.finish_reason:
            self.finish(output.index)

    def finish(self, index: int | None) -> None:
        ended = set(self._open) if index is None else self._open & {index}
        self._open -= ended
        self._load.choices -= len(ended)
        if not self._open:
            self._clear_backlog()
        if 0 in ended and self._reply and not self.client.unavailable:  # the next turn will begin with the reply too
            self._load.prefixes.remember(routing.marks_of(self._request, self.member.info.block_size, self._reply))

    def _clear_backlog(self) -> None:
        self._load.backlog -= self._cold
        self._cold = 0


class _Relay:
    def __init__(self, placed: dict[str, _Placed], listener: Listener) -> None:
        self._placed, self._listener = placed, listener

    def on_output(self, output: Output) -> None:
        self._placed[output.request_id].note(output)
        self._listener.on_output(output)

    def on_compiled(self, error: str | None) -> None:
        self._listener.on_compiled(error)

    def on_engine_gone(self, reason: str) -> None:
        self._listener.on_engine_gone(reason)


AnyClient = EngineClient | EnginePool


@contextlib.asynccontextmanager
async def connect(process: AnyProcess, models: int = 1) -> AsyncIterator[Sequence[AnyClient]]:
    if isinstance(process, EngineProcesses):
        pool = EnginePool(process)
        try:
            yield [pool]
        finally:
            await pool.__aexit__()
    else:
        async with client.connect(process, models) as clients:
            yield clients
