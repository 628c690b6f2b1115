"""Picks the kernels: the best back end that agrees with the reference, on this device and this model's shapes."""

import importlib
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from spillgate.engine.checkpoints.fingerprint import stamp_check
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device, is_out_of_memory
from spillgate.engine.errors import StartupError
from spillgate.engine.models.compressed_layout import compressed_shape
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.runner.graphs import frozen_garbage, record
from spillgate.engine.startup.weight_cache import has_passed
from spillgate.kernels.blocks import BlockFormat
from spillgate.kernels.checks import CHECKS, SLOT_CHECKS, check, compare, serving, sparse, striped, variants
from spillgate.kernels.formats import FORMATS
from spillgate.kernels.interface import Kernels, UnavailableError
from spillgate.kernels.quantized import QuantFormat
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.shapes import AttentionKind, Shapes
from spillgate.kernels.tracing import Call

logger = logging.getLogger(__name__)

# Imported only when tried. Each of these modules has `load(device, shapes) -> Kernels`.
_MODULES = {
    "cpu": "spillgate.kernels.cpu.backend",
    "flashinfer": "spillgate.kernels.cuda.flashinfer_backend",
    "triton": "spillgate.kernels.cuda.triton_backend",
}
_INSTALL_FLASHINFER = "add Spillgate's `cuda` extra, then run `pip install --no-deps flashinfer-python==0.7.8`"


def load_backend(name: str, device: Device, shapes: Shapes) -> Kernels:
    """Raises UnavailableError."""
    if name == "reference":
        return ReferenceKernels()
    try:
        module = importlib.import_module(_MODULES[name])
    except ModuleNotFoundError as error:
        remedy = _INSTALL_FLASHINFER if error.name == "flashinfer" else "it comes with Spillgate's `cuda` extra"
        raise UnavailableError(f"{error.name} is not installed; {remedy}") from error
    kernels: Kernels = module.load(device.torch_device, shapes)
    return kernels


def run_check(name: str, kernels: Kernels, device: Device, shapes: Shapes) -> float:
    return check(name, kernels, shapes, device.torch_device, partial(record, device))


def choose_backend(
    config: EngineConfig, device: Device, shapes: Shapes, *, only_products: bool = False
) -> tuple[Kernels, tuple[str, ...]]:
    """The kernels, and the names of better ones that failed. A back end that the user named has no fallback."""
    named = config.attention_backend != "auto"
    failed, reasons = [], []
    for name in [config.attention_backend] if named else device.tuning.backends:
        try:
            kernels = load_backend(name, device, shapes)
            if only_products:
                _pass_or_fall_back(kernels, device, partial(run_check, "linear", kernels, device, shapes))
            elif not _is_vouched_for(kernels, config, device, shapes):
                _checked(kernels, device, shapes)
        except UnavailableError as error:
            if named:
                raise StartupError(f"the {name} back end cannot be used: {error}") from error
            logger.warning("Passing over the %s back end: %s", name, error)
            reasons.append(f"{name}: {error}")
        except Exception as error:  # a JIT compiler or a driver can raise anything
            if is_out_of_memory(error):
                raise
            cause = f"the {name} back end failed its check ({type(error).__name__}: {summarize(error)})"
            if named or not _responds(device):
                raise StartupError(f"{cause}; choose another with --attention-backend") from error
            _report_fallback(cause)
            failed.append(name)
            reasons.append(cause)
        else:
            return kernels, tuple(failed)
    raise StartupError(
        f"no back end can run this model on the {device.name} ({'; '.join(reasons)}). --attention-backend reference "
        "needs none of them, but is many times slower"
    )


def check_backend_on(chosen: Kernels, device: Device, shapes: Shapes) -> Kernels:
    """For a drafter's shapes: a back end that packs weights as `chosen` does, as the two models share some."""
    name = chosen.name.partition("-")[0]
    try:
        try:
            kernels = load_backend(name, device, shapes)
        except UnavailableError:
            if name != "flashinfer":
                raise
            kernels = load_backend("triton", device, shapes)
        return _checked(kernels, device, shapes)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"the {chosen.name} back end cannot run the drafter ({summarize(error)})"
        raise StartupError(f"{cause}; choose another with --attention-backend") from error


def check_published(
    kernels: Kernels, device: Device, dtype: torch.dtype, forms: Collection[object], in_slots: bool = False
) -> None:
    """For those of the loaded weights' forms that choosing the back end did not cover, and for experts in slots."""
    unit: dict[str, Any] = dict.fromkeys(["heads", "kv_heads", "head_size", "vocab_size", "page_size"], 1)
    wanted = [form for form in forms if isinstance(form, BlockFormat)]
    reordered = any(isinstance(form, QuantFormat) and form.reordered for form in forms)
    shapes = Shapes(dtype=dtype, inputs=512, outputs=80, **unit, runs=((0, 29),))
    shapes = replace(shapes, published=(*wanted, *[QuantFormat(4, 128, reordered=True)] * reordered))
    shapes = replace(shapes, weight_bits=(16, *{form.bits for form in forms if isinstance(form, QuantFormat)}))
    names = [*["published"] * bool(shapes.published), *(SLOT_CHECKS if in_slots else ())]
    with _refusing(kernels):
        for name in names if kernels.name != "reference" else ():
            _pass_or_fall_back(kernels, device, partial(run_check, name, kernels, device, shapes))


def check_products(kernels: Kernels, device: Device, calls: list[Call]) -> None:
    """Those among a largest step's `calls`, on the model's own matrices, at every size of step."""

    def check_one(call: Call, rows: int, recorded: bool) -> None:
        got, expected = serving.run_product(kernels, call, rows, recorded)
        compare(f"{call.kernel} of {rows} rows to {call.args[2].outputs} outputs", [got], [expected])

    with _refusing(kernels):
        for call, rows in serving.products(calls) if kernels.specializes else ():
            for recorded in (False, True) if call.kernel == "grouped_linear" else (False,):
                _pass_or_fall_back(kernels, device, partial(check_one, call, rows, recorded))


@contextmanager
def _refusing(kernels: Kernels) -> Iterator[None]:
    """For a check that comes when the weights are already packed for these kernels."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"the {kernels.name} back end failed its check ({type(error).__name__}: {summarize(error)})"
        raise StartupError(f"{cause}; choose another with --attention-backend") from error


def _is_vouched_for(kernels: Kernels, config: EngineConfig, device: Device, shapes: Shapes) -> bool:
    """By a daemon that holds weights. A GPU's kernels are compiled by each process, so each checks its own."""
    shares = config.load_format == "ipc_cache" and device.torch_device.type == "cpu"
    return shares and has_passed(stamp_check(kernels, shapes), config.weight_cache_socket_dir)


def _checked(kernels: Kernels, device: Device, shapes: Shapes) -> Kernels:
    needed = [*CHECKS, *sparse.needed(shapes), *striped.needed(shapes), *variants.needed(shapes)]
    names = [] if kernels.name == "reference" else needed
    cases = [(name, shapes) for name in names]
    if kernels.specializes and device.torch_device.type == "cuda":  # an interpreter would take minutes over them
        cases += serving.steps(shapes)
    elif kernels.name.startswith("cpu"):  # a lone row and a prompt take other tiles than a few rows do
        cases += [("linear", replace(shapes, outputs=96, runs=((0, rows),))) for rows in (1, 53)]
    with frozen_garbage():
        for name, sizes in cases:
            _pass_or_fall_back(kernels, device, partial(run_check, name, kernels, device, sizes))
    return kernels


def _pass_or_fall_back(kernels: Kernels, device: Device, run: Callable[[], object]) -> None:
    """A check that fails on a fast path is run again without it."""
    paths = kernels.fast_paths
    while True:
        paths.taken.clear()
        try:
            run()
            return
        except Exception as error:  # a JIT compiler or a driver can raise anything
            if not paths.taken or is_out_of_memory(error) or not _responds(device):
                raise
            paths.failed += (names := sorted(paths.taken))
            _report_fallback(f"{' or '.join(names)} failed its check ({type(error).__name__}: {summarize(error)})")


def _report_fallback(cause: str) -> None:
    logger.error("FALLING BACK TO SLOWER KERNELS: %s. Please report it with `spillgate doctor`'s table.", cause)


def model_shapes(spec: ModelSpec, dtype: torch.dtype, page_size: int, kv_cache_dtype: str = "auto") -> Shapes:
    format, experts = FORMATS[kv_cache_dtype], spec.experts
    plain = AttentionKind(heads=spec.heads, kv_heads=spec.kv_heads, head_size=spec.head_size, rotated=spec.head_size)
    sizes = [("head size", kind.head_size) for kind in spec.attention_kinds]
    for what, size in (
        *sizes,
        ("value size", spec.value_size),
        ("latent size", spec.latent.rank if spec.latent else 0),
    ):
        if size % format.head_multiple:
            raise StartupError(
                f"--kv-cache-dtype {kv_cache_dtype} needs a {what} that is a multiple of {format.head_multiple}, "
                f"and {spec.architecture}'s is {size}"
            )
    return Shapes(
        dtype=dtype,
        inputs=spec.hidden_size,
        outputs=min(spec.intermediate_size, 1024),  # more would only cost time
        heads=1 if spec.latent or spec.compression else spec.heads,
        kv_heads=1 if spec.latent else spec.kv_heads,
        head_size=64 if spec.compression else spec.head_size,  # ordinary attention is checked even if it is not used
        vocab_size=spec.vocab_size,
        page_size=page_size,
        kv_format=format,
        qk_norm=spec.qk_norm,
        latent=spec.latent,
        compressed=compressed_shape(spec, dtype, format),
        selected=min(spec.sparsity.selected, 64) if spec.sparsity else 0,  # the checks' contexts are short
        served_selection=spec.sparsity.selected if spec.sparsity else 0,
        indexer=spec.sparsity.indexer if spec.sparsity else None,
        experts=spec.experts.count if spec.experts else 0,
        picks=spec.experts.picks if spec.experts else 0,
        attentions=tuple(kind for kind in spec.attention_kinds if kind != plain),
        activations=tuple(
            dict.fromkeys([*spec.activations.values(), *(experts.activations.values() if experts else ())])
        ),
        gates=bool(spec.attention_gates or (experts and experts.shared_gate)),
        post_norms=bool(spec.output_norms or spec.norm_offset),
        head_norms=spec.value_norm or spec.qk_norm_spans_heads,
        stream_scales=spec.layer_scales,
        squared_relu=spec.squared_relu,
        logit_cap=spec.logit_cap,
        expert_gains=bool(experts and experts.gains),
        expert_bias=bool(experts and experts.linear_bias),
        recurrent=spec.recurrence.sizes if spec.recurrence else None,
        stripes=spec.mesh.decode_context.size,
    )


def summarize(error: Exception) -> str:
    """A compiler's pages of output, as one line."""
    text = " ".join(str(error).split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def _responds(device: Device) -> bool:
    """A kernel that faults takes the process's whole CUDA context with it."""
    try:
        device.available_memory()
    except RuntimeError:
        return False
    return True
