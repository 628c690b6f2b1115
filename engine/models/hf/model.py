"""transformers' modules as a model that the runner can serve. Products and attention are our kernels."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.models.hf.hooks import (
    NAME,
    WeightProxy,
    hollow_model,
    replace_tensor,
    run_rows,
    stored_tensors,
    use_attention,
)
from spillgate.engine.models.hf.spec import HFSpec, Kind
from spillgate.engine.models.model import AuxOutputs, ForwardBatch, Model
from spillgate.engine.models.weights import Weights
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.interface import Kernels
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.types import Matrix, Rows, Softmax

_ROUTER = re.compile(r"router|\.gate\.weight$")  # a wrong pick costs too much for these to be quantized


class _HeadReachedError(Exception):
    """Ends a forward pass with the states that were about to become logits, as only some rows need any."""


class HFModel(Model):
    spec: HFSpec
    recordable = False

    def __init__(self, spec: HFSpec, weights: Weights) -> None:
        self.spec, self.dtype, self.activation_dtype = spec, weights.dtype, weights.activation_dtype
        self.loose_bytes = 8 * spec.intermediate_size * self.activation_dtype.itemsize
        self._all_rows = weights.constant(torch.tensor([2**30], dtype=torch.int32))
        self._module = hollow_model(spec.config, spec.loader, self.activation_dtype, self)
        self._head = self._module.get_submodule(spec.head)
        self._matrices: dict[str, Matrix] = {}
        self._watch: Callable[[str, Tensor], Tensor] | None = None
        self._take_weights(weights)
        groups = list(enumerate(spec.attention_groups))
        places = {call: (group, layer, each.scale) for group, each in groups for layer, call in enumerate(each.layers)}
        self._places = [(*places[call.source], call) for call in spec.calls]
        # For the length of a forward pass only: no tensor of the arena's may outlive it.
        self._kernels: Kernels
        self._step: ForwardBatch
        self._calls: Iterator[Any]

    def cache_groups(self, page_size: int, format: KVFormat) -> list[PageLayout]:
        return [
            PageLayout(
                len(group.layers), kind.kv_heads, page_size, kind.head_size, self.dtype, format, window=kind.window
            )
            for kind, group in zip(self.spec.kinds, self.spec.attention_groups, strict=True)
        ]

    @torch.no_grad()
    def forward(self, step: ForwardBatch, hidden: Tensor, aux: AuxOutputs = ()) -> None:
        if hidden.is_meta:
            for kind in self.spec.kinds:
                with step.arena.frame():
                    _take_scratch(step, len(hidden), kind)
            return
        rows = step.batch.rows
        tokens = step.slot_table[rows.slots, HEADER_WORDS + rows.positions]
        positions = rows.positions.clamp(max=self.spec.context_length - 1)  # start-up's own runs may go past it
        self._kernels, self._step, self._calls = step.kernels, step, iter(self._places)
        try:
            with self._head.register_forward_pre_hook(_stop):
                run_rows(self._module, tokens, positions)
        except _HeadReachedError as reached:
            hidden.copy_(reached.args[0].reshape(hidden.shape))
        finally:
            del self._step
        assert next(self._calls, None) is None, "the model passed over an attention layer"

    def project(self, kernels: Kernels, logits: Tensor, states: Tensor, live: Tensor) -> None:
        kernels.linear(logits, states, self.head, self._head.bias, live)
        if logits.is_meta:
            return
        if cap := self.spec.logit_cap:
            logits.mul_(self.spec.logit_scale / cap).tanh_().mul_(cap)
        elif self.spec.logit_scale != 1:
            logits.mul_(self.spec.logit_scale)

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
        kind, kv = call.kind, step.caches[group][layer]
        if call.scale != scale:  # a back end may plan for one scale in a group
            queries = queries * (call.scale / scale)
        qkv = torch.cat([_widened(each, kind.head_size) for each in (queries, keys, values)], 1)
        qkv = qkv.to(self.activation_dtype).contiguous()
        out = qkv.new_empty(len(qkv), kind.heads, kind.head_size)
        sinks = options["s_aux"].float() if kind.sinks else None
        softmax = Softmax(sinks, kind.cap) if kind.sinks or kind.cap else None
        step.kernels.rope_and_cache(qkv, None, None, None, kv, step.batch)
        with step.arena.frame():
            scratch = _take_scratch(step, len(qkv), kind)
            step.kernels.attend(out, qkv[:, : kind.heads], kv, step.batch, scale, scratch, softmax)
        return out[..., : values.shape[2]].to(values.dtype).contiguous()

    def multiply(self, weight: str, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        matrix, rows = self._matrices[weight], x.to(self.activation_dtype).contiguous()
        out = rows.new_empty(len(x), matrix.outputs, dtype=torch.promote_types(x.dtype, rows.dtype))  # for a router
        if len(x):
            rows = self._watch(weight, rows) if self._watch else rows
            self._kernels.linear(out, rows, matrix, None if bias is None else bias.to(rows.dtype), self._all_rows)
        return out.to(x.dtype)

    def multiply_groups(self, weight: str, x: Tensor, starts: Tensor, transposed: bool) -> Tensor:
        stack, rows = self._matrices[weight], x.to(self.activation_dtype).contiguous()
        out = rows.new_empty(len(x), stack.outputs)
        self._kernels.grouped_linear(out, rows, stack, starts)
        return out.to(x.dtype)

    def look_up(self, weight: str, indices: Tensor) -> Tensor:
        """The kernel reads a slot table, so the indices are given as the tokens of one slot."""
        table, slot = self._matrices[weight], functional.pad(indices.int(), (HEADER_WORDS, 0))
        order = torch.arange(len(indices), dtype=torch.int32, device=slot.device)
        out = torch.empty(len(indices), self._widths[weight], dtype=self.activation_dtype, device=slot.device)
        self._kernels.embed(out, table, slot[None], Rows(self._all_rows, torch.zeros_like(order), order))
        return out

    def read(self, weight: str) -> NoReturn:
        raise RuntimeError(f"the model reads {weight} in a way that it did not at start-up")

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
                self._matrices[name] = _take_matrix(weights, name, like.mT if spec.packed[name] else like, least_bits)
            elif not name.startswith(spec.idle):
                dtype = torch.float32 if any(re.search(part, name) for part in in_float32) else like.dtype
                owner, _, kind = name.rpartition(".")
                tensor = weights.vector({owner or name: like.numel()}, kind if owner else "weight", dtype)
                tensor = tensor.view(like.shape)
            if tensor is None:
                tensor = WeightProxy.of(self, name, like.shape, like.dtype, device)
            replace_tensor(module, tied, tensor)
            if head in tied:
                self.head = self._matrices.get(name) or _take_matrix(weights, name, like, least_bits=8)


def _take_matrix(weights: Weights, name: str, like: Tensor, least_bits: int) -> Matrix:
    module, (*count, outputs, inputs) = name.removesuffix(".weight"), like.shape
    if count:
        return weights.stack([{f"{module}#{expert}": outputs} for expert in range(*count)], inputs, least_bits)
    return weights.matrix({module: outputs}, inputs, least_bits)


def _take_scratch(step: ForwardBatch, rows: int, kind: Kind) -> Tensor:
    size = step.kernels.attention_scratch(rows, kind.heads, kind.head_size, kind.kv_heads)
    return step.arena.take(size, dtype=torch.uint8)


def _widened(heads: Tensor, size: int) -> Tensor:
    return heads if heads.shape[2] == size else functional.pad(heads, (0, size - heads.shape[2]))


def _stop(head: object, inputs: tuple[Tensor]) -> NoReturn:
    raise _HeadReachedError(*inputs)
