"""`spillgate doctor`: every check on every back end that this machine has, as a table for a bug report."""

import platform
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

import torch

from spillgate.engine.backends import load_backend, run_check, summarize
from spillgate.engine.devices import open_device
from spillgate.engine.devices.base import Device
from spillgate.engine.runner.graphs import frozen_garbage
from spillgate.kernels.checks import CHECKS, Shapes
from spillgate.kernels.interface import UnavailableError
from spillgate.server.flags import Parser

_QWEN3_4B = Shapes(
    dtype=torch.bfloat16,
    inputs=2560,
    outputs=1024,
    heads=32,
    kv_heads=8,
    head_size=128,
    vocab_size=151936,
    page_size=16,
    weight_bits=(16, 8, 4),
)
_SMOLLM2 = replace(_QWEN3_4B, inputs=960, heads=15, kv_heads=5, head_size=64, vocab_size=49152, qk_norm=False)
_CASES = {"Qwen3-4B bf16": _QWEN3_4B, "SmolLM2-360M fp16": replace(_SMOLLM2, dtype=torch.float16)}
_PACKAGES = "spillgate", "torch", "transformers", "triton", "flashinfer-python"


def main(argv: list[str]) -> int:
    parser = Parser(prog="spillgate doctor", description="Check every kernel against the reference. Downloads nothing.")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto", help="where to run the kernels")
    device = open_device(parser.parse_args(argv).device)
    print(f"{device.name}; {platform.platform()}; Python {platform.python_version()}; CUDA {torch.version.cuda}")
    print(", ".join(f"{package} {_version(package)}" for package in _PACKAGES), end="\n\n")

    notes: list[str] = []
    columns = {
        f"{backend}, {case}": _examine(backend, device, shapes, notes)
        for backend in device.tuning.backends
        for case, shapes in _CASES.items()
        if backend != "reference"
    }
    rows = [["Largest error", *columns], ["---"] * (len(columns) + 1)]
    rows += map(list, zip(CHECKS, *columns.values(), strict=True))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    for note in dict.fromkeys(notes):
        print(f"\n{note}")
    cells = {cell for column in columns.values() for cell in column}
    return int("FAILED" in cells or cells == {"not run"})


def _examine(backend: str, device: Device, shapes: Shapes, notes: list[str]) -> list[str]:
    cells, kernels = [], None
    with frozen_garbage():
        for name in CHECKS:
            try:
                kernels = kernels or load_backend(backend, device, shapes)
                cells.append(f"{run_check(name, kernels, device, shapes):.0e} ok")
            except Exception as error:  # a JIT compiler or a driver can raise anything
                cells.append("not run" if isinstance(error, UnavailableError) else "FAILED")
                notes.append(f"{backend}: {type(error).__name__}: {summarize(error)}")
    return cells


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "absent"
