"""Cuts a step into runs of its rows, which a pipeline's stages can work on at once, and joins their results."""

from dataclasses import replace

from spillgate.engine.batch import ScheduledBatch, ScheduledSeq, SeqResult


def split(scheduled: ScheduledBatch, count: int, fewest: int, page_size: int) -> list[ScheduledBatch]:
    """Into at most `count` of about equal rows. A prompt's chunk is cut only into parts of `fewest` rows or more."""
    batches: list[ScheduledBatch] = []
    rest, rows = scheduled[::-1], sum(seq.length for seq in scheduled)
    while rest:
        batch, room = list[ScheduledSeq](), -(-rows // (count - len(batches)))
        while rest and room > 0:
            seq, taken = rest.pop(), max(room, fewest)
            if seq.length - taken >= fewest and not (seq.drafts or seq.images):  # an image's rows see each other
                seq, later = _cut(seq, taken, page_size)
                rest.append(later)
            batch.append(seq)
            room, rows = room - seq.length, rows - seq.length
        batches.append(batch)
    return batches


def join(results: list[tuple[ScheduledSeq, SeqResult]]) -> list[SeqResult]:
    """One for each sequence, from those of the step's microbatches in their order."""
    by_slot: dict[int, SeqResult] = {}
    for seq, result in results:
        if earlier := by_slot.get(seq.slot):
            result.prompt_logprobs[:0] = earlier.prompt_logprobs
            result.error = earlier.error or result.error
        by_slot[seq.slot] = result
    return list(by_slot.values())


def _cut(seq: ScheduledSeq, rows: int, page_size: int) -> tuple[ScheduledSeq, ScheduledSeq]:
    at, scored = seq.start + rows, seq.scored
    pages = [table[: -(-at // page_size)] for table in seq.pages]
    first = replace(seq, length=rows, pages=pages, samples=0, grammar=None, reports_masks=False)
    second = replace(seq, start=at, length=seq.length - rows, new=None)
    first.scored = range(scored.start, min(at, scored.stop)) or range(0)
    second.scored = range(max(at, scored.start), scored.stop) or range(0)
    if seq.targets:  # a recurrent state waits for the second part in the page that it will end in
        kept = {row: page for row, page in seq.targets if row < rows}
        second.source = kept.setdefault(rows - 1, seq.targets[-1][1])
        first.targets = tuple(kept.items())
        second.targets = tuple((row - rows, page) for row, page in seq.targets if row >= rows)
    return first, second
