"""FlashInfer's real Python wrappers on the CPU, over a compiled module that is replaced by what its manual says."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

PROCESSORS = 132


class PaperModule:
    def __init__(self, launch):
        self.launch = launch
        self.pinned = []
        self.plans = []

    def plan(self, floats, ints, pinned, row_starts, page_starts, lengths, rows, batch, heads, kv_heads, page, graph,
             head_size, *_):  # fmt: skip
        """Holds the workspaces to the most that FlashInfer's scheduler can ask of them."""
        assert all(map(self.is_pinned, (pinned, row_starts, page_starts, lengths))), "a plain upload can block"
        assert len(row_starts) == len(page_starts) == len(lengths) + 1 == batch + 1
        assert (row_starts.diff() >= 0).all()
        assert torch.equal(page_starts.diff(), -(-lengths // page))
        group, jobs, tile = heads // kv_heads, 2 * PROCESSORS // kv_heads, 128
        if graph:
            longest = (rows - batch + 1) * group
            tile = 16 if longest <= 16 else 64 if longest <= 64 else 128
            jobs = max(jobs, -(-rows * group // tile) + batch - 1)
        assert floats.nbytes >= 4 * heads * -(-jobs * tile // group) * (head_size + 1) + 16
        assert min(ints.nbytes, pinned.nbytes) >= 13 * jobs + 4 * (batch + rows + 4) + 8 * 16
        self.plans.append(SimpleNamespace(graph=graph, batch=batch, staging=pinned, tables=row_starts))
        return [rows, batch]

    def paged_run(self, floats, ints, plan, q, keys, values, row_starts, page_starts, pages, last_lengths, out, lse,
                  mask, layout, window, *rest, **_):  # fmt: skip
        assert (mask, layout) == (1, 1)  # causal, HND
        assert keys.stride() == values.stride()  # or a second module is compiled
        assert {table.dtype for table in (row_starts, page_starts, pages, last_lengths)} == {torch.int32}
        scale = rest[8]
        self.launch(attend, q, keys, values, row_starts, page_starts, pages, last_lengths, out, scale, window)

    def is_pinned(self, tensor):
        return any(tensor.untyped_storage().data_ptr() == block.data_ptr() for block in self.pinned)


def attend(q, keys, values, row_starts, page_starts, pages, last_lengths, out, scale, window_left):
    # A kernel has addresses and strides, and takes its row count from the tables.
    q, out = (each.as_strided((int(row_starts[-1]), *each.shape[1:]), each.stride()) for each in (q, out))
    for sequence, last_length in enumerate(last_lengths.tolist()):
        run = slice(*row_starts[sequence : sequence + 2].tolist())
        own = pages[slice(*page_starts[sequence : sequence + 2].tolist())]
        if run.start == run.stop:
            continue
        assert 1 <= last_length <= keys.shape[2]
        length = (len(own) - 1) * keys.shape[2] + last_length
        k, v = (part[own].transpose(0, 1).flatten(1, 2)[:, :length].float() for part in (keys, values))
        visible = torch.ones(len(q[run]), length, dtype=torch.bool).tril(length - len(q[run]))
        if window_left >= 0:
            first = length - len(q[run]) - window_left
            k, v, visible = (part[:, max(0, first) :] for part in (k, v, visible.triu(first)))
        out[run] = torch.nn.functional.scaled_dot_product_attention(
            q[run].transpose(0, 1).float(), k, v, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def install(monkeypatch, launch=lambda kernel, *args: kernel(*args)):
    prefill = pytest.importorskip("flashinfer.prefill", reason="FlashInfer is not installed; `make test` installs it")
    module, empty = PaperModule(launch), torch.empty

    def maybe_pinned(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        module.pinned += [tensor] * pin_memory
        return tensor

    event = SimpleNamespace(query=lambda: True, record=lambda _: None)
    monkeypatch.setattr(torch, "empty", maybe_pinned)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: None)
    monkeypatch.setattr(prefill, "get_batch_prefill_module", lambda *_: module)
    monkeypatch.setattr(prefill, "get_compute_capability", lambda _: (9, 0))
    monkeypatch.setattr(prefill, "device_support_pdl", lambda _: False)
    return module
