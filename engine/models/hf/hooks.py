"""Where our code enters transformers' modules: its attention, mask and experts interfaces, and the large weights.

The interfaces' registries are global, so what is registered here only passes a call on to the model's own `Hooks`.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, cast

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ExpertsInterface

NAME = "spillgate"
_TRANSPOSE = cast(Any, Tensor).T.__get__  # what torch passes on for `x.T`


class Hooks(Protocol):
    """Weights go by their names. All tensors are rows, with no axis for the batch."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: object, options: dict[str, Any]) -> Tensor:
        """Each is [rows, heads, size]."""

    def multiply(self, weight: str, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor: ...

    def multiply_groups(self, weight: str, x: Tensor, starts: Tensor, transposed: bool) -> Tensor: ...

    def look_up(self, weight: str, indices: Tensor) -> Tensor: ...

    def read(self, weight: str) -> None:
        """A weight is about to be used in some other way, and its stand-in has only zeros to give."""


@dataclass(frozen=True)
class Mask:
    """What a model gets when it asks for a mask. It is never built."""

    sees: Callable[..., Tensor]  # (batch, head, query's position, key's position)


class WeightProxy(Tensor):
    """Has a weight's shape, type and device, but no memory. Products with it go to the plug."""

    plug: Hooks
    weight: str
    turned = False  # it stands for the weight's transpose

    @classmethod
    def of(cls, plug: Hooks, weight: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        stand_in = torch.zeros((), dtype=dtype, device=device).expand(shape).as_subclass(cls)
        stand_in.plug, stand_in.weight = plug, weight
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case (x, WeightProxy() as matrix, *rest) if func is functional.linear and type(x) is Tensor:
                return matrix._multiply(x, rest[0] if rest else (kwargs or {}).get("bias"), transposed=False)
            case (bias, x, WeightProxy() as matrix) if func is torch.addmm and not kwargs:  # GPT-2's Conv1D
                return matrix._multiply(x, bias, transposed=True)
            case (x, WeightProxy() as matrix) if func is Tensor.matmul and type(x) is Tensor and matrix.ndim == 2:
                return matrix._multiply(x, None, transposed=True)
            case (WeightProxy() as matrix,) if func == _TRANSPOSE and matrix.ndim == 2:  # Falcon's
                turned = cls.of(matrix.plug, matrix.weight, matrix.shape[::-1], matrix.dtype, matrix.device)
                turned.turned = not matrix.turned
                return turned
            case (indices, WeightProxy(turned=False) as table) if (
                func is functional.embedding and not kwargs["max_norm"]
            ):
                return table.plug.look_up(table.weight, indices.flatten()).view(*indices.shape, -1)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if not isinstance(result, int | torch.dtype | torch.device | torch.Size):
            for each in torch.utils._pytree.tree_leaves((args, kwargs)):
                if isinstance(each, WeightProxy):
                    each.plug.read(each.weight)
        return result

    def _multiply(self, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        out = self.plug.multiply(self.weight, x.reshape(-1, x.shape[-1]), bias, transposed != self.turned)
        return out.view(*x.shape[:-1], out.shape[1])


def hollow_model(config: Any, loader: Any, dtype: torch.dtype, plug: Hooks) -> Any:
    """What a checkpoint holds has no memory. The other buffers are computed, as `from_pretrained` computes them."""
    with torch.device("meta"):
        model = loader.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=False, attn_implementation="eager"
        )
    stored = model.state_dict(keep_vars=True)
    for tensor in stored.values():
        tensor.requires_grad, tensor._is_hf_initialized = False, True
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:  # one that is left out would fail the check at start-up
            blank = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu")
            replace_tensor(model, [name], blank)
    model.initialize_weights()
    for module in model.modules():
        module.spillgate_plug = plug
        if isinstance(module, transformers.PreTrainedModel):  # it would read the tokens, to warn of nothing
            vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
    use_attention(model, NAME)
    for each in _configs(model):
        each._experts_implementation = NAME
    return model.eval()


def use_attention(model: nn.Module, name: str) -> None:
    for config in _configs(model):
        config._attn_implementation = name


def stored_tensors(model: nn.Module) -> dict[str, list[str]]:
    """The names of what a checkpoint holds, each with all the names that are tied to it."""
    names: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return {tied[0]: tied for tied in names.values()}


def replace_tensor(model: nn.Module, names: list[str], tensor: Tensor) -> None:
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        (module._parameters if attribute in module._parameters else module._buffers)[attribute] = tensor  # type: ignore[assignment]


def run_rows(model: nn.Module, tokens: Tensor, positions: Tensor) -> Any:
    """To the model, each token is a batch entry of its own. So only our attention can carry one token to another."""
    return model(input_ids=tokens.long()[:, None], position_ids=positions.long()[:, None], use_cache=False)


def _configs(model: nn.Module) -> list[Any]:
    found = (getattr(module, "config", None) for module in model.modules())
    return list({id(each): each for each in found if isinstance(each, transformers.PreTrainedConfig)}.values())


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    queries, keys, values = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    options.setdefault("is_causal", getattr(module, "is_causal", True))
    out = module.spillgate_plug.attend(queries, keys, values, attention_mask, options)
    return out.unflatten(0, (len(query), -1)), None


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    experts, order = top_k_index.flatten().sort(stable=True)
    count = len(module.down_proj)
    starts = torch.searchsorted(experts, torch.arange(count + 1, device=experts.device), out_int32=True)

    def project(name: str, x: Tensor) -> Tensor:
        stack = getattr(module, name)
        out: Tensor = stack.plug.multiply_groups(stack.weight, x, starts, module.is_transposed)
        return out + getattr(module, f"{name}_bias")[experts] if module.has_bias else out

    x = hidden_states[order // top_k_index.shape[1]]
    x = module._apply_gate(project("gate_up_proj", x)) if module.has_gate else module.act_fn(project("up_proj", x))
    x = project("down_proj", x)
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, experts)
    x = x[order.argsort()].unflatten(0, top_k_index.shape)
    out: Tensor = (x * top_k_weights[..., None]).sum(1)
    return out.to(hidden_states.dtype)


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, lambda mask_function, **_: Mask(mask_function))
ExpertsInterface.register(NAME, _experts)
