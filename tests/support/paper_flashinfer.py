"""FlashInfer's real Python wrappers on the CPU, over compiled modules that are replaced by what its manual says."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

PROCESSORS = 132


class PaperModule:
    def __init__(self, launch):
        self.launch = launch
        self.pinned = []
        self.plans = []
        self.loaded = set()  # the arguments that modules were asked for by
        self.scheduler = None  # FlashInfer's own, for FA2's plans

    def load(self, backend, *arguments):
        self.loaded.add((backend, *arguments))
        return SimpleNamespace(plan=partial(self.plan, backend), paged_run=self.paged_run)

    def plan(self, backend, *arguments):
        _, _, pinned, row_starts, page_starts, lengths, rows, batch, _, _, page, graph, *_ = arguments
        assert all(map(self.is_pinned, (pinned, row_starts, page_starts, lengths))), "a plain upload can block"
        assert len(row_starts) == len(page_starts) == len(lengths) + 1 == batch + 1
        assert row_starts[0] == 0 and (row_starts.diff() >= 0).all()
        assert torch.equal(page_starts.diff(), -(-lengths // page))
        schedule = self.scheduler(*arguments) if self.scheduler and backend == "fa2" else None
        runs = [run for run in row_starts.diff().tolist() if run]
        facts = {"backend": backend, "graph": graph, "batch": batch, "runs": runs, "schedule": schedule}
        self.plans.append(SimpleNamespace(**facts, staging=pinned, tables=row_starts))
        return [rows, batch]

    def paged_run(self, floats, ints, plan, q, keys, values, row_starts, page_starts, pages, last_lengths, out, lse,
                  mask, layout, window, *rest, **_):  # fmt: skip
        assert (mask, layout) == (1, 1)  # causal, HND
        assert keys.stride() == values.stride()  # or a second module is compiled
        assert {table.dtype for table in (row_starts, page_starts, pages, last_lengths)} == {torch.int32}
        (cap, scale), scales = rest[7:9], rest[27:29]
        tables = row_starts, page_starts, pages, last_lengths
        self.launch(attend, q, keys, values, *scales, *tables, out, scale, cap, window)

    def plan_latent(self, floats, ints, pinned, row_starts, page_starts, lengths, heads, rank, causal):
        assert causal and floats.nbytes >= 2 * PROCESSORS * 64 * (2 * rank + 4)
        self.plans.append(SimpleNamespace(backend="latent", runs=row_starts.diff().tolist()))
        return row_starts, page_starts, lengths

    def run_latent(self, floats, ints, plan, latents, rotated, values, keys, pages, out, lse, mask, heads, page, scale,
                   *_):  # fmt: skip
        row_starts, page_starts, lengths = plan
        queries, keys = torch.cat([latents, rotated], -1), torch.cat([values, keys], -1)
        tables = row_starts, page_starts, pages, (lengths - 1) % page + 1
        attend(queries, keys[:, None], values[:, None], None, None, *tables, out, scale, 0, -1)

    def is_pinned(self, tensor):
        return any(tensor.untyped_storage().data_ptr() == block.data_ptr() for block in self.pinned)


def attend(q, keys, values, key_scales, value_scales, row_starts, page_starts, pages, last_lengths, out, scale, cap,
           window_left):  # fmt: skip
    # A kernel has addresses and strides, and takes its row count from the tables.
    q, out = (each.as_strided((int(row_starts[-1]), *each.shape[1:]), each.stride()) for each in (q, out))
    if key_scales is not None:
        keys, values = keys.float() * key_scales[..., None], values.float() * value_scales[..., None]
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
        k, v = (part.repeat_interleave(q.shape[1] // len(part), 0) for part in (k, v))
        logits = q[run].transpose(0, 1).float() @ k.mT * scale
        logits = cap * torch.tanh(logits / cap) if cap else logits
        out[run] = (logits.masked_fill(~visible, -torch.inf).softmax(-1) @ v).transpose(0, 1)


def install(monkeypatch, launch=lambda kernel, *args: kernel(*args)):
    prefill = pytest.importorskip("flashinfer.prefill", reason="FlashInfer is not installed; `make test` installs it")
    from flashinfer.mla._batch_mla._backends import _fa_common, fa3_backend

    module, empty = PaperModule(launch), torch.empty

    def maybe_pinned(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        module.pinned += [tensor] * pin_memory
        return tensor

    def load_latent(*arguments):
        module.loaded.add(("latent", *arguments))
        return SimpleNamespace(plan=module.plan_latent, run=module.run_latent)

    event = SimpleNamespace(query=lambda: True, record=lambda _: None)
    monkeypatch.setattr(torch, "empty", maybe_pinned)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: None)
    monkeypatch.setattr(prefill, "get_batch_prefill_module", module.load)
    monkeypatch.setattr(prefill, "device_support_pdl", lambda _: False)
    for each in prefill, _fa_common:
        monkeypatch.setattr(each, "get_compute_capability", lambda _: (9, 0))
    for each in _fa_common, fa3_backend:
        monkeypatch.setattr(each, "get_batch_mla_module", load_latent, raising=False)
    monkeypatch.setattr(_fa_common, "is_sm90a_supported", lambda _: True)
    monkeypatch.setattr(_fa_common, "get_device_sm_count", lambda _: PROCESSORS)
    monkeypatch.setattr(_fa_common, "_get_fa_shared_memory_limits", lambda _: (228 << 10, 227 << 10))
    return module
