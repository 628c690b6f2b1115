"""Learns from config.json alone what a model asks of attention, by running it on a few tokens with weights of zero."""

import logging
import re
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spillgate.engine.checkpoints.hub import read_json
from spillgate.engine.checkpoints.schemes import declared_quantization
from spillgate.engine.devices.base import is_out_of_memory
from spillgate.engine.errors import StartupError
from spillgate.engine.models.hf.hooks import Mask, WeightProxy, hollow_model, replace_tensor, run_rows, stored_tensors
from spillgate.engine.models.hf.norms import plain_norms
from spillgate.engine.models.hf.published import require_plain_layout
from spillgate.engine.models.hf.recording import HostReads, Trial, unwatched
from spillgate.engine.models.hf.screening import UnfitError, context_length, read_config
from spillgate.engine.models.hf.spec import Call, HFSpec, Kind

logger = logging.getLogger(__name__)

_ROWS = 3
_NO_INTERFACE = "its layers do not use transformers' attention interface"
# Attention's arguments that we honour, or that say nothing beyond its mask.
_KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids", "cache_position"}
_KNOWN_OPTIONS |= {"return_dict", "output_hidden_states", "output_router_logits"}


def steady_context(model: nn.Module, context: int) -> int:
    """How far positions go, up to `context`, before one token's begins to change how the others are computed.

    LongRoPE, for one, picks its frequencies by the last position in a batch. From there on, cached keys would be out of
    date, and a long request would change the answers of short ones. The model's weights may be zeros, since what is
    made from positions alone still shows.
    """
    usual = _beside(model, 1)

    def disturbs(position: int) -> bool:
        seen = _beside(model, position)
        return len(seen) != len(usual) or not all(map(torch.equal, seen, usual))

    if not disturbs(context - 1):
        return context
    if disturbs(2):
        raise UnfitError("what it makes of a token depends on the positions of other tokens")
    return bisect_left(range(context), True, lo=3, key=disturbs)


def _beside(model: nn.Module, position: int) -> list[Tensor]:
    """What each module gives for a token at position 1, in a batch with one at `position`."""
    seen: list[Tensor] = []
    positions = torch.tensor([0, 1, position])

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        for each in torch.utils._pytree.tree_leaves(output):
            if type(each) is Tensor and each.shape[:1] == positions.shape:
                seen.append(each[1].nan_to_num())

    hooks = [module.register_forward_hook(note) for module in model.modules()]
    try:
        run_rows(model, torch.zeros_like(positions), positions)
    finally:
        for hook in hooks:
            hook.remove()
    return seen


def inspect_model(folder: Path) -> HFSpec:
    raw = read_json(folder / "config.json")
    architecture = str((raw.get("architectures") or [raw.get("model_type", "this model")])[0])
    with refusing(architecture), torch.no_grad():
        return _Inspection(*read_config(folder, raw)).describe(architecture, bool(declared_quantization(folder)))


@contextmanager
def refusing(architecture: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's code can raise anything
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300]
        if "'Mask'" in cause:  # it took ours for a tensor
            cause = "it applies its attention mask itself, outside transformers' attention interface"
        elif not isinstance(error, UnfitError):
            cause = f"it fails with {type(error).__name__}: {cause}"
        raise StartupError(f"{architecture} cannot run on transformers' modules: {cause}") from error


class _Inspection:
    """A plug that notes what it is asked, and answers with zeros."""

    def __init__(self, config: Any, loader: Any) -> None:
        self._config, self._loader, self._context = config, loader, context_length(config)
        self._model = model = hollow_model(config, loader, torch.float32, self)
        self._names = stored_tensors(model)
        self._weights = {name: tensor for name, tensor in model.state_dict().items() if name in self._names}
        for name, tied in self._names.items():
            like = self._weights[name]
            replace_tensor(model, tied, WeightProxy.of(self, name, like.shape, like.dtype, torch.device("cpu")))
        self._uses: dict[str, set[bool | None]] = defaultdict(set)  # transposed or not; None is any other use
        self._calls: list[Call] = []
        self._windows: dict[Mask, int] = {}
        self._attended: list[tuple[Tensor, Tensor]] = []
        self._widths: dict[str, int] = {}

    def describe(self, architecture: str, quantized: bool) -> HFSpec:
        model, head = self._model, self._model.get_output_embeddings()
        if not any(hasattr(sys.modules[type(part).__module__], "ALL_ATTENTION_FUNCTIONS") for part in model.modules()):
            raise UnfitError(_NO_INTERFACE)
        if not isinstance(head, nn.Linear):
            raise UnfitError("its head is not one linear layer")
        if (steady := steady_context(model, self._context)) < self._context:
            logger.warning("The context is limited to %d tokens, as a longer one changes the model's RoPE", steady)
        recordable = self._is_recordable(head, steady)
        self._context, self._calls, self._attended = steady, [], []
        scale, cap = self._run(head)
        for name, module in model.named_modules():
            if isinstance(module, nn.Conv1d) and self._uses[f"{name}.weight"]:
                raise UnfitError(f"{name} is a convolution over tokens")
        head_name = next(name for name, module in model.named_modules() if module is head)
        head_weight = next(name for name, tied in self._names.items() if f"{head_name}.weight" in tied)
        widest = max((self._widths | {head_weight: head.in_features}).values())
        uses = {name: self._uses[_namesake(name)] for name in self._names}
        if quantized:
            require_plain_layout(model, [name for name in uses if uses[name]])
        parts = [f"{name}." for name, part in model.named_modules() if isinstance(part, transformers.PreTrainedModel)]
        first = min(call.kind for call in self._calls)
        return HFSpec(
            architecture=architecture,
            vocab_size=head.out_features,
            hidden_size=head.in_features,
            intermediate_size=widest,
            layers=len(self._calls),
            heads=first.heads,
            kv_heads=first.kv_heads,
            head_size=first.head_size,
            norm_eps=0,
            rope_frequencies=torch.zeros(0),
            rope_scale=1,
            context_length=self._context,
            tied_embeddings=False,
            stored_dtype=self._config.dtype,
            sinks=any(call.kind.sinks or call.kind.cap for call in self._calls),  # so keys are not centered
            logit_scale=scale,
            config=self._config,
            loader=self._loader,
            calls=tuple(self._calls),
            packed={name: True in used for name, used in uses.items() if used in ({False}, {True})},
            tied=tuple(names for names in self._names.values() if len(names) > 1),
            idle=tuple(part for part in parts if not any(uses[name] for name in uses if name.startswith(part))),
            norms=plain_norms(model),
            head=head_name,
            logit_cap=cap,
            quantized=quantized,
            recordable=recordable,
        )

    def _is_recordable(self, head: nn.Linear, context: int) -> bool:
        trials = []
        for positions in torch.tensor([[0, 1, 1], [context - 1, 0, context // 2]]):
            tokens = positions % head.out_features
            with Trial(tokens) as trial, HostReads(trial):
                run_rows(self._model, tokens, positions)
            trials.append(trial)
        return trials[0].steps == trials[1].steps and not any(trial.reads_values for trial in trials)

    def _run(self, head: nn.Linear) -> tuple[float, float]:
        """Returns the logits' scale and cap, which the first and the second row of made-up ones bring out."""
        size = head.out_features
        given = torch.stack([torch.full((size,), 1e-3), torch.full((size,), 1e9), torch.linspace(-60, 60, size)])
        head.register_forward_hook(lambda module, inputs, output: given.clone().view_as(output))
        tokens, positions = torch.tensor([[0, size // 2, size - 1], [0, 1, self._context - 1]])
        logits = run_rows(self._model, tokens, positions).logits
        if not self._calls:
            raise UnfitError(_NO_INTERFACE)
        logits = logits.flatten(1)
        scale = float(logits[0, 0] / given[0, 0])
        cap = float(logits[1, 0]) if logits[1, 0] < scale * given[1, 0] / 2 else 0.0
        expected = cap * torch.tanh(given * scale / cap) if cap else given * scale
        if logits.shape != given.shape or not torch.allclose(logits, expected, rtol=1e-5, atol=1e-5):
            raise UnfitError("it does more to its logits than scale and cap them")
        return scale, cap

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: object, options: dict[str, Any]) -> Tensor:
        with unwatched():
            self._note_call(queries, keys, values, mask, options)
        return queries.new_zeros(_ROWS, queries.shape[1], values.shape[2])

    def _note_call(self, queries: Tensor, keys: Tensor, values: Tensor, mask: object, options: dict[str, Any]) -> None:
        given = {name for name, value in options.items() if isinstance(value, Tensor) or value}
        if unknown := sorted(given - _KNOWN_OPTIONS):
            raise UnfitError(f"its attention takes {' and '.join(unknown)}")
        if mask is None or options["is_causal"] is False:
            raise UnfitError("its attention is not causal")
        if not isinstance(mask, Mask):
            raise UnfitError("it builds an attention mask of its own")
        if not len(queries) == len(keys) == _ROWS or queries.shape[1] % keys.shape[1]:
            raise UnfitError("its attention does not have one query and one key for each token")
        if mask not in self._windows:
            self._windows[mask] = self._window_of(mask)
        sinks, size = options.get("s_aux"), max(keys.shape[2], values.shape[2])
        if isinstance(sinks, WeightProxy):
            self.read(sinks.weight)
        cap = float(options.get("softcap") or 0)
        kind = Kind(self._windows[mask], queries.shape[1], keys.shape[1], size, cap, sinks is not None)
        self._attended.append((keys, values))
        sources = (
            at
            for at, (call, seen) in enumerate(zip(self._calls, self._attended, strict=False))
            if call.kind == kind and keys.is_set_to(seen[0]) and values.is_set_to(seen[1])
        )
        scale = float(options.get("scaling") or queries.shape[2] ** -0.5)
        self._calls.append(Call(kind, scale, next(sources, len(self._calls)), kind))

    def multiply(self, weight: str, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        if isinstance(bias, WeightProxy):
            self.read(bias.weight)
        self._uses[_namesake(weight)].add(transposed)
        outputs = self._weights[weight].shape[-1 if transposed else -2]
        self._widths[weight] = len(x) * max(outputs, x.shape[1]) // _ROWS
        return x.new_zeros(len(x), outputs)

    def multiply_groups(self, weight: str, x: Tensor, starts: Tensor, transposed: bool) -> Tensor:
        return self.multiply(weight, x, None, transposed)

    def look_up(self, weight: str, indices: Tensor) -> Tensor:
        rows, width = self._weights[weight].shape
        with unwatched():
            if not 0 <= indices.min() <= indices.max() < rows:
                raise UnfitError(f"{weight} has too few rows for its vocabulary, or for {self._context} positions")
        self._uses[_namesake(weight)].add(False)
        return indices.new_zeros(len(indices), width, dtype=torch.float32)

    def read(self, weight: str) -> None:
        self._uses[_namesake(weight)].add(None)

    def _window_of(self, mask: Mask) -> int:
        """Some models tell only their mask of a window. 0 is none, or one that the context never outgrows."""
        keys, zero, window = torch.arange(self._context), torch.tensor(0), None
        for query in keys[-1], keys[-2], keys[len(keys) // 2], keys[0]:
            with _AllText(self._context):
                seen = mask.sees(zero, zero, query, keys)
            window = window or int(seen.sum())
            if not torch.equal(seen, (keys <= query) & (keys > query - window)):
                raise UnfitError("its attention is neither causal nor a sliding window")
        return window if window and window < self._context else 0


class _AllText(TorchFunctionMode):
    """A multimodal mask looks up what kind each token is, in a table that was made for one token of text."""

    def __init__(self, context: int) -> None:
        self._context = context

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].shape == (_ROWS, 1):
            args = args[0].expand(-1, self._context), args[1]
        return func(*args, **kwargs or {})


def _namesake(weight: str) -> str:
    """A few tokens reach only some of a layer's experts, which then speak for the others."""
    return re.sub(r"(experts?[._])\d+", r"\1", weight)
