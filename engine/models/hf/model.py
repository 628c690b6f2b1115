"""transformers' modules as a model that the runner can serve. Products and attention are our kernels."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.nn import functional

from spillgate.engine.devices.arena import endless_arena
from spillgate.engine.models.cache_layout import PageLayout, placed
from spillgate.engine.models.hf.hooks import (
    NAME,
    WeightProxy,
    hollow_model,
    replace_tensor,
    run_rows,
    stored_tensors,
    use_attention,
)
from spillgate.engine.models.hf.recording import Recorder
from spillgate.engine.models.hf.spec import HFSpec
from spillgate.engine.models.layers.embedding import VocabParallelMatrix
from spillgate.engine.models.model import Adapt, AuxOutputs, ForwardBatch, Model
from spillgate.engine.models.parts import Role
from spillgate.engine.models.sharding import ShardedDim
from spillgate.engine.models.stripes import striped, unstriped
from spillgate.engine.models.weights import Weights
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.interface import Kernels
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.tracing import Tracer
from spillgate.kernels.types import Matrix, Norm, PagedKV, Rows, Softmax

_ROUTER = re.compile(r"router|\.gate\.weight$")  # a wrong pick costs too much for these to be quantized


class _HeadReachedError(Exception):
    """Ends a forward pass with the states that were about to become logits, as only some rows need any."""


class HFModel(Model):
    spec: HFSpec
    largest_recording = 64  # beyond it, the modules' Python is a small part of a step

    def __init__(self, spec: HFSpec, weights: Weights) -> None:
        self.spec, self.dtype, self.activation_dtype = spec, weights.dtype, weights.activation_dtype
        self.loose_bytes = 8 * spec.intermediate_size * self.activation_dtype.itemsize
        self._all_rows = weights.constant(torch.tensor([2**30], dtype=torch.int32))
        self.recordable, self._recorder = spec.recordable, Recorder(self._all_rows)
        self._shares: dict[str, list[int]] = {}  # of each matrix's outputs, by part
        self._module = hollow_model(spec.config, spec.loader, self.activation_dtype, self)
        self._head = self._module.get_submodule(spec.head)
        self._matrices: dict[str, Matrix] = {}
        self._watch: Callable[[str, Tensor], Tensor] | None = None
        self._nowhere = endless_arena()  # for what a measured step would allocate by itself
        self._take_weights(weights)
        for name, eps in spec.norms.items():
            norm = self._module.get_submodule(name)
            norm.forward = partial(self._normalize, norm.forward, Norm(norm.weight, eps))
        bias = self._head.bias
        self._head_bias = None if bias is None else _own(bias, spec.shard.cut(spec.vocab_size), 0)
        groups = list(enumerate(spec.attention_groups))
        places = {call: (group, layer, each.scale) for group, each in groups for layer, call in enumerate(each.layers)}
        self._places = [(*places[call.source], call) for call in spec.calls]
        # For the length of a forward pass only: no tensor of the arena's may outlive it.
        self._kernels: Kernels
        self._step: ForwardBatch
        self._calls: Iterator[Any]

    def cache_groups(self, page_size: int, format: KVFormat) -> list[PageLayout]:
        layouts = [
            PageLayout(
                len(group.layers), kind.kv_heads, page_size, kind.head_size, self.dtype, format, window=kind.window
            )
            for kind, group in zip(self.spec.kinds, self.spec.attention_groups, strict=True)
        ]
        return [placed(self.spec, layout, Role.ATTENTION) for layout in layouts]

    def forward(self, step: ForwardBatch, hidden: Tensor, aux: AuxOutputs = ()) -> None:
        if hidden.is_meta:
            for kind, (kv, *_) in zip(self.spec.kinds, step.caches, strict=True):
                take = partial(self._nowhere.take, len(hidden), dtype=hidden.dtype)
                out, qkv = (take(heads, kind.head_size) for heads in (kind.heads, kind.heads + 2 * kind.kv_heads))
                _attend(step, out, qkv, kv, 1.0, None)
        elif isinstance(tracer := unstriped(step.kernels), Tracer):
            again = partial(striped, arena=step.arena, group=self.spec.mesh.decode_context)
            self._recorder.record(tracer, lambda kernels: self._run(replace(step, kernels=again(kernels)), hidden))
        else:
            self._run(step, hidden)

    def project(
        self, kernels: Kernels, logits: Tensor, states: Tensor, live: Tensor, adapt: Adapt | None = None
    ) -> None:
        kernels.linear(logits, states, self.head, self._head_bias, live)
        if self.spec.logit_scale != 1:
            kernels.call(_scale, logits, self.spec.logit_scale)
        if self.spec.logit_cap:
            kernels.soft_cap(logits, self.spec.logit_cap, live)

    @torch.no_grad()
    def _run(self, step: ForwardBatch, hidden: Tensor) -> None:
        """Rows of padding point anywhere, and start-up's own runs may go past the context."""
        rows, table = step.batch.rows, step.slot_table[:, HEADER_WORDS:]
        tokens = table[rows.slots.clamp(0, len(table) - 1), rows.positions.clamp(0, table.shape[1] - 1)]
        positions = rows.positions.clamp(0, self.spec.context_length - 1)
        self._kernels, self._step, self._calls = step.kernels, step, iter(self._places)
        try:
            with self._head.register_forward_pre_hook(_stop):
                run_rows(self._module, tokens.clamp(0, self.spec.vocab_size - 1), positions)
        except _HeadReachedError as reached:
            hidden.copy_(reached.args[0].reshape(hidden.shape))
        finally:
            del self._kernels, self._step
        assert next(self._calls, None) is None, "the model passed over an attention layer"

    @torch.no_grad()
    def own_logits(self, kernels: Kernels, tokens: list[int]) -> Tensor:
        """As the modules run without us: one whole sequence, with their own attention, masks and positions."""
        self._kernels, batch = kernels, torch.tensor([tokens], device=self._all_rows.device)
        # Eager attention is the definition, but in 16 bits it rounds large scores badly.
        finer = self.activation_dtype != torch.float32 and self._module._supports_sdpa and not self.spec.sinks
        use_attention(self._module, "sdpa" if finer else "eager")
        try:
            logits: Tensor = self._module(input_ids=batch, use_cache=False).logits[0]
        finally:
            use_attention(self._module, NAME)
        return logits

    @contextmanager
    def watched(self, watch: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
        """`watch` is given each product's weight and rows, and returns the rows to use."""
        self._watch = watch
        try:
            yield
        finally:
            self._watch = None

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: object, options: dict[str, Any]) -> Tensor:
        step, (group, layer, scale, call) = self._step, next(self._calls)
        kind, kv = call.share, step.caches[group][layer]
        if call.scale != scale:  # a back end may plan for one scale in a group
            queries = queries * (call.scale / scale)
        ours = _own(queries, kind.heads, 1), _own(keys, kind.kv_heads, 1), _own(values, kind.kv_heads, 1)
        qkv = queries.new_empty(
            len(queries), kind.heads + 2 * kind.kv_heads, kind.head_size, dtype=self.activation_dtype
        )
        for part, each in zip(qkv.split([each.shape[1] for each in ours], 1), ours, strict=True):
            step.copy(part.flatten(1), _widened(each, kind.head_size).to(qkv.dtype).flatten(1).contiguous())
        out = qkv.new_empty(len(qkv), kind.heads, kind.head_size)
        sinks = _own(options["s_aux"], kind.heads, 0).float() if kind.sinks else None
        softmax = Softmax(sinks, kind.cap) if kind.sinks or kind.cap else None
        _attend(step, out, qkv, kv, scale, softmax)
        return self._joined(out, [kind.heads])[..., : values.shape[2]].to(values.dtype).contiguous()

    def multiply(self, weight: str, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        matrix, rows = self._matrices[weight], x.to(self.activation_dtype).contiguous()
        out = rows.new_empty(len(x), matrix.outputs, dtype=torch.promote_types(x.dtype, rows.dtype))  # for a router
        if len(x):
            rows = self._watch(weight, rows) if self._watch else rows
            bias = None if bias is None else _own(bias, self._shares[weight][0], 0).to(rows.dtype)
            self._kernels.linear(out, rows, matrix, bias, self._live(x))
        return self._joined(out, self._shares[weight]).to(x.dtype)

    def multiply_groups(self, weight: str, x: Tensor, starts: Tensor, transposed: bool) -> Tensor:
        stack, rows = self._matrices[weight], x.to(self.activation_dtype).contiguous()
        out = rows.new_empty(len(x), stack.outputs)
        self._kernels.grouped_linear(out, rows, stack, starts)
        return self._joined(out, self._shares[weight]).to(x.dtype)

    def look_up(self, weight: str, indices: Tensor) -> Tensor:
        """The kernel reads a slot table, so the indices are given as the tokens of one slot."""
        table, (share,) = self._matrices[weight], self._shares[weight]
        if isinstance(share, ShardedDim):
            indices = indices - share.start
            foreign, indices = (indices < share.overlap(share.rank)) | (indices >= share), indices.clamp(0, share - 1)
        slot = functional.pad(indices.int(), (HEADER_WORDS, 0))
        order = torch.arange(len(indices), dtype=torch.int32, device=slot.device)
        out = torch.empty(len(indices), self._widths[weight], dtype=self.activation_dtype, device=slot.device)
        self._kernels.embed(out, table, slot[None], Rows(self._all_rows, torch.zeros_like(order), order))
        if isinstance(share, ShardedDim):
            self._kernels.call(self.spec.shard.all_reduce, out.masked_fill_(foreign[:, None], 0))
        return out

    def read(self, weight: str) -> NoReturn:
        raise RuntimeError(f"the model reads {weight} in a way that it did not at start-up")

    def _normalize(self, own: Callable[..., Tensor], norm: Norm, x: Tensor, *more: Any, **named: Any) -> Tensor:
        """The check at start-up runs the module's own code as the truth."""
        fits = x.dtype == norm.weight.dtype == self.activation_dtype and x.shape[-1:] == norm.weight.shape and x.numel()
        if more or named or not (fits and hasattr(self, "_step")):
            return own(x, *more, **named)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = torch.empty_like(rows)
        self._kernels.add_rms_norm(out, rows, None, norm, self._live(rows))
        return out.view(x.shape)

    def _take_weights(self, weights: Weights) -> None:
        module, spec, device = self._module, self.spec, self._all_rows.device
        tensors, head = module.state_dict(), f"{spec.head}.weight"
        in_float32 = module._get_dtype_plan(self.activation_dtype)
        self._widths = {name: tensors[name].shape[-1] for name in spec.packed}
        for name, buffer in module.named_buffers(remove_duplicate=False):
            if name not in tensors:  # computed, and some are written to, so they stay out of the shared block
                replace_tensor(module, [name], buffer.to(device))
        for name, tied in stored_tensors(module).items():
            like, tensor = tensors[name], None
            if name in spec.packed:
                is_table = head in tied or isinstance(module.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
                least_bits = 16 if _ROUTER.search(name) else 8 if is_table else 4
                upright = like.mT if spec.packed[name] else like
                self._matrices[name] = self._take_matrix(weights, name, upright, least_bits)
            elif not name.startswith(spec.idle):
                dtype = torch.float32 if any(re.search(part, name) for part in in_float32) else like.dtype
                owner, _, kind = name.rpartition(".")
                tensor = weights.vector({owner or name: like.numel()}, kind if owner else "weight", dtype)
                tensor = tensor.view(like.shape)
            if tensor is None:
                tensor = WeightProxy.of(self, name, like.shape, like.dtype, device)
            replace_tensor(module, tied, tensor)
            if head in tied:
                self.head = self._matrices.get(name) or self._take_matrix(weights, name, like, least_bits=8)
                if isinstance(tokens := self._shares[name][0], ShardedDim):
                    self.head = VocabParallelMatrix(**vars(self.head), tokens=tokens, shard=spec.shard)

    def _take_matrix(self, weights: Weights, name: str, like: Tensor, least_bits: int) -> Matrix:
        module, (*count, outputs, inputs) = name.removesuffix(".weight"), like.shape
        # Gates and up projections are quantized apart.
        halves = [".0", ".1"] if count and self.spec.quantized and name.endswith("gate_up_proj") else [""]
        share = self.spec.shard.cut(outputs // len(halves))
        self._shares[name] = [share] * len(halves)
        if not count:
            return weights.matrix({module: share}, inputs, least_bits)
        matrices = [{f"{module}#.{expert}{half}": share for half in halves} for expert in range(*count)]
        return weights.stack(matrices, inputs, least_bits)

    def _joined(self, ours: Tensor, shares: list[int]) -> Tensor:
        """From this rank's runs of the second axis to all of it."""
        if (shard := self.spec.shard).size == 1:
            return ours
        everyone = ours.new_empty(shard.size, *ours.shape)
        self._kernels.call(shard.all_gather, everyone, ours)
        runs = zip(cast(list[ShardedDim], shares), everyone.split(list(map(int, shares)), 2), strict=True)
        return torch.cat([part[:, share.overlap(rank) :] for share, run in runs for rank, part in enumerate(run)], 1)

    def _live(self, x: Tensor) -> Tensor:
        """A step's own rows may end in padding."""
        rows = self._step.batch.rows if hasattr(self, "_step") else None
        return rows.live if rows and len(x) == len(rows.slots) else self._all_rows


def _scale(x: Tensor, factor: float) -> None:
    x.mul_(factor)


def _own(whole: Tensor, share: int, dim: int) -> Tensor:
    return whole.narrow(dim, share.start, share) if isinstance(share, ShardedDim) else whole


def _attend(step: ForwardBatch, out: Tensor, qkv: Tensor, kv: PagedKV, scale: float, softmax: Softmax | None) -> None:
    step.kernels.rope_and_cache(qkv, None, None, None, kv, step.batch)
    with step.arena.frame():
        rows, heads, size = out.shape
        scratch = step.scratch(step.kernels.attention_scratch(rows, heads, size, kv.keys.shape[1]))
        step.kernels.attend(out, qkv[:, :heads], kv, step.batch, scale, scratch, softmax)


def _widened(heads: Tensor, size: int) -> Tensor:
    return heads if heads.shape[2] == size else functional.pad(heads, (0, size - heads.shape[2]))


def _stop(head: object, inputs: tuple[Tensor]) -> NoReturn:
    raise _HeadReachedError(*inputs)
