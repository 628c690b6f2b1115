"""The real scheduler and cache, driving a model made of integers.

A token's "KV" is a hash of everything up to it, and the next token follows from that hash. Every step reads its whole
context or window back through its page table, or else its recurrent state, so a page that is stale, shared wrongly or
not yet written cannot go unseen.
"""

from array import array
from collections import defaultdict, deque
from itertools import accumulate, count
from typing import NamedTuple

from lower_tiers import LowerTiers
from slab_memory import slabs_and_memory
from spillgate.engine.api import Request, SamplingParams, TokenLogprobs
from spillgate.engine.batch import SeqResult
from spillgate.engine.kv.groups.full import Group
from spillgate.engine.kv.groups.hisparse import DISK_SHARE, HiSparseGroup
from spillgate.engine.kv.groups.recurrent import StateGroup
from spillgate.engine.kv.manager import KVCacheManager
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.scheduler.pacing import FixedPacer
from spillgate.engine.scheduler.scheduler import Scheduler, StepLimits
from spillgate.engine.scheduler.sequence import Sequence

VOCAB, EOS = 6, 0


def states(tokens, salt):
    return list(accumulate(tokens, lambda state, token: hash((state, token)), initial=salt))[1:]


def next_token(state, seed):
    return hash((state, seed)) % VOCAB


def right_answer(sequence, seed):
    request, tokens = sequence.request, list(sequence.request.prompt)
    state = states(tokens, salt_of(seed))[-1]
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(state, seed))
        (state,) = states(tokens[-1:], state)
        if tokens[-1] == EOS and not request.sampling.ignore_eos:
            break
    return tokens[len(request.prompt) :]


def salt_of(seed):
    """The salt is folded into the seed, since that is what reaches a runner."""
    return seed % 2


def _reach(work, layers):
    """The first position that a work reads in a group, and the first that it writes."""
    if layers.window:
        return max(work.recomputed.start, work.start + 1 - layers.window), work.start
    return 0, max(work.start, work.recomputed.stop)


class Layers(NamedTuple):
    """A cache group of a model that has windows or recurrent layers."""

    kind: type[Group]
    page_bytes: int = 1
    window: int = 0
    ahead: int = 2
    stacked: int = 0  # layers that prompts may skip

    def build(self, pool, page_size):
        if self.stacked:
            depth = (self.window - 1) * (self.stacked - 1)
            return self.kind(pool, self.page_bytes, page_size, self.window, self.ahead, depth, self.window)
        return self.kind(pool, self.page_bytes, page_size, *((self.window, self.ahead) if self.window else ()))


class Simulation:
    def __init__(self, pages=64, page_size=4, groups=1, sequences=8, tokens=16, pacer=None, below=None, paging=None):
        """`groups` is a count of full attention's, or a list of Layers."""
        self.below = below or LowerTiers()
        if isinstance(groups, int):
            self.layers, page_bytes, slabs = [Layers(Group)] * groups, None, None
            self.pools = [PagePool(pages + group) for group in range(groups)]  # unequal, so that they drift apart
            if paging:  # the most that start-up gives the groups that stay
                self.pools[1:] = [PagePool(pages + below.host_pages) for _ in self.pools[1:]]
            self.memory = [{} for _ in range(groups)]  # page -> offset -> state
        else:
            self.layers, page_bytes = groups, [each.page_bytes for each in groups]
            sizes = (max(below.host_pages, 10), pages) if paging else (pages,)
            self.division, self.memory = slabs_and_memory(page_bytes, *sizes)
            self.pools, slabs = self.division.pools, self.division.slabs
        tiers = self.below.build(self.pools, self.memory, DISK_SHARE if paging else 0.5, page_bytes, bool(paging))
        groups = [each.build(pool, page_size) for each, pool in zip(self.layers, self.pools, strict=True)]
        if paging:
            groups[0] = HiSparseGroup(tiers.links[0], page_size, **paging)
            self.below.before_loading = self._run_all_in_flight
        self.paging, self._results = paging, deque()
        self.cache = KVCacheManager(page_size, groups, tiers, slabs)
        self.limits = StepLimits(sequences, tokens, min(tokens, 3 * sequences))
        self.scheduler = Scheduler(self.cache, self.limits, pacer or FixedPacer(tokens))
        self.drafting = None  # a source of random guesses
        self.slots = {}
        self.in_flight = deque()
        self.plans = []
        self.sequences, self.seeds = {}, {}
        self.outputs = defaultdict(list)
        self.aborted = set()
        self._order = count()

    def add(self, prompt, max_tokens=4, priority=0, salt=0, ignore_eos=True, score=False):
        order = next(self._order)
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=ignore_eos, prompt_logprobs=0 if score else None)
        request = Request(id=str(order), prompt=list(prompt), sampling=sampling, priority=priority)
        seed = self.seeds[request.id] = 2 * order + salt
        seq_pages = SeqPages(array("i", prompt), bytes([salt]), priority)
        sequence = Sequence(request, 0, order=order, seed=seed, seq_pages=seq_pages, eos_tokens=(EOS,))
        self.sequences[request.id] = sequence
        self.scheduler.add(sequence)
        return sequence

    def abort(self, sequence):
        if not sequence.done:
            self.aborted.add(sequence.request.id)
            self.scheduler.finish(sequence)

    def _draft(self, rng):
        """Guess the streams' next tokens, mostly rightly."""
        for sequence in self.scheduler.running:
            count = min(rng.randint(0, 6), sequence.tokens_left - 1)
            if (
                sequence.is_decoding
                and sequence.num_remaining == 1
                and count > 0
                and self.scheduler.reserve(sequence, count)
            ):
                seed, text = self.seeds[sequence.request.id], list(sequence.tokens)
                for _ in range(count):
                    text.append(next_token(states(text, salt_of(seed))[-1], seed) if rng.random() < 0.8 else 1)
                sequence.propose(text[-count:], longest=6)

    def launch(self):
        depth = 1 if any(work.drafts for plan in self.in_flight for work in plan) else 2
        if len(self.in_flight) < depth and (plan := self.scheduler.schedule()):
            assert 0 < sum(work.length for work in plan) <= self.limits.tokens
            self._check_exclusive(plan)
            self.in_flight.append(plan)
            self.plans.append(plan)
            return True
        return False

    def collect(self):
        """A step runs as late as it can, which is when a page freed too early does harm."""
        if self.in_flight:
            plan = self.in_flight.popleft()
            outcomes = self._results.popleft() if self._results else [self._run(work) for work in plan]
            for output in self.scheduler.update(outcomes):
                assert output.request_id not in self.aborted
                self.outputs[output.request_id].append(output)
            self.scheduler.observe(seconds=0.01)
            if self.drafting and not self.in_flight:
                self._draft(self.drafting)

    def step(self):
        while self.launch() and not (self.drafting and self.drafting.random() < 0.5):
            pass
        self.collect()

    def drain(self):
        for _ in range(20_000):
            self.cache.tiers.poll()
            if not (self.scheduler.running or self.scheduler.waiting or self.in_flight or self.below.pending):
                return self._audit()
            self.step()
            self.below.progress()
        raise AssertionError("some request never ends")

    def tokens_of(self, sequence):
        return [token for output in self.outputs[sequence.request.id] for token in output.token_ids]

    def _run_all_in_flight(self):
        self._results += ([self._run(work) for work in plan] for plan in list(self.in_flight)[len(self._results) :])

    def _run(self, work):
        if work.new:
            self.slots[work.slot] = list(work.new.tokens), work.new.seed
        tokens, seed = self.slots[work.slot]
        end = work.start + work.length
        if work.drafts:
            tokens[end - len(work.drafts) : end] = work.drafts
        assert len(tokens) >= end
        context = states(tokens[:end], salt_of(seed))
        for layers, memory, pages in zip(self.layers, self.memory, work.pages, strict=True):
            if layers.kind is StateGroup:
                self._recur(work, memory, context)
            elif layers.stacked:
                self._attend_in_stack(work, layers, memory, pages, context)
            else:
                self._attend(work, layers, memory, pages, context)
        sampled = [next_token(state, seed) for state in context[end - work.samples :]]
        accepted = next((at for at, token in enumerate(work.drafts) if token != sampled[at]), len(work.drafts))
        tokens[end - len(work.drafts) : end + bool(sampled)] = sampled
        return SeqResult(sampled[: accepted + 1], [], [TokenLogprobs(0, position, [], []) for position in work.scored])

    def _attend(self, work, layers, memory, pages, context):
        size, end = self.cache.page_size, len(context)
        hot = pages[-(-end // size) :]
        assert len(pages) == -(-end // size) + (self.paging["hot_pages"] if hot or min(pages) < 0 else 0)
        assert min(pages[work.start // size :]) >= 0
        memory.update({page: {} for page in hot})
        memory.update({page: self.below.host_memory[0][~page] for page in pages if page < 0})
        seen, written = _reach(work, layers)
        for position in range(written, end):
            memory.setdefault(pages[position // size], {})[position % size] = context[position]
        assert [memory[pages[position // size]][position % size] for position in range(seen, end)] == context[seen:]

    def _attend_in_stack(self, work, layers, memory, pages, context):
        """A row's KV also counts the layers that it is right in. Each needs a whole window of the one before."""
        size = self.cache.page_size

        def right_in(position):
            state, count = memory[pages[position // size]][position % size] if position >= work.seen_from else (0, 0)
            return count * (state == context[position])

        for position in range(work.start + work.skipped, len(context)):
            earlier = range(max(0, position + 1 - layers.window), position)
            count = min([layers.stacked, *map(right_in, earlier)]) + 1
            memory.setdefault(pages[position // size], {})[position % size] = context[position], count
            assert count > layers.stacked or not (position in work.scored or position >= len(context) - work.samples)
        assert work.skipped < work.length and not (work.skipped and work.scored)

    def _recur(self, work, memory, context):
        assert memory[work.source] == {0: context[work.start - 1]} if work.start else work.source == -1
        for row, page in work.targets:
            memory[page] = {0: context[work.start + row]}

    def _check_exclusive(self, plan):
        """No page that one slot writes is touched by another slot in this step or, unless pages move, the last."""
        works = [work for each in (*(() if self.paging else self.in_flight), plan) for work in each]
        for group in range(len(self.pools)):
            uses = [(work.slot, *self._pages_used(work, group)) for work in works]
            for slot, _, written in uses:
                assert not any(written & touched for other, touched, _ in uses if other != slot)

    def _pages_used(self, work, group):
        """Those that it touches, and those that it writes."""
        if self.layers[group].kind is StateGroup:
            return {work.source} | (written := {page for _, page in work.targets}), written
        return [set(work.pages[group][at // self.cache.page_size :]) for at in _reach(work, self.layers[group])]

    def _audit(self):
        assert [pool.available for pool in self.pools] == [pool.size for pool in self.pools]
        assert sorted(self.scheduler._free_slots) == list(range(self.limits.sequences))
        assert not self.cache._promised
        self.below.audit()
        for name, sequence in self.sequences.items():
            got, right = self.tokens_of(sequence), right_answer(sequence, self.seeds[name])
            if name in self.aborted:
                assert got == right[: len(got)]
                continue
            outputs = self.outputs[name]
            assert got == right
            assert [bool(output.finish_reason) for output in outputs] == [False] * (len(outputs) - 1) + [True]
            assert [bool(output.prefill) for output in outputs] == [True] + [False] * (len(outputs) - 1)
            if sequence.request.sampling.prompt_logprobs is not None:
                scored = [score.rank for score in outputs[0].prefill.logprobs]
                assert scored == list(range(len(sequence.request.prompt) - 1))
