"""`spillgate doctor`: every check on every back end that this machine has, as a table for a bug report."""

import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

import torch

from spillgate.engine.devices import open_device
from spillgate.engine.devices.base import Device
from spillgate.engine.runner.graphs import frozen_garbage
from spillgate.engine.startup.backends import load_backend, run_check, summarize
from spillgate.kernels.checks import CHECKS, sparse, variants
from spillgate.kernels.checks.families import FAMILIES, SPARSE_FAMILIES
from spillgate.kernels.interface import UnavailableError
from spillgate.kernels.shapes import Shapes
from spillgate.server.cli.flags import Parser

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
    if device.torch_device.type == "cpu":
        with suppress(UnavailableError):  # the table says why
            print(f"Kernels: {load_backend('cpu', device, _SMOLLM2).name}")
    print(", ".join(f"{package} {_version(package)}" for package in _PACKAGES), end="\n\n")

    notes: list[str] = []
    cells: set[str] = set()
    for title, cases in _tables().items():
        columns = {
            f"{backend}, {heading}": _examine(backend, device, checks, notes)
            for backend in device.tuning.backends
            for heading, checks in cases.items()
            if backend != "reference"
        }
        _print_table(title, columns)
        cells.update(cell for column in columns.values() for cell in column.values())
    for note in dict.fromkeys(notes):
        print(note, end="\n\n")
    return int("FAILED" in cells or cells == {"not run"})


def _tables() -> dict[str, dict[str, dict[str, Shapes]]]:
    """By table, column and check, the shapes to run it at."""
    # As at start-up, few rows are selected: the checks' contexts are short.
    models = [*FAMILIES.values(), *(replace(each, selected=64) for each in SPARSE_FAMILIES.values())]
    optional = {name: shapes for shapes in models for name in [*variants.needed(shapes), *sparse.needed(shapes)]}
    return {
        "Largest error": {heading: dict.fromkeys(CHECKS, shapes) for heading, shapes in _CASES.items()},
        "For some families": {"bf16": optional},
    }


def _examine(backend: str, device: Device, checks: dict[str, Shapes], notes: list[str]) -> dict[str, str]:
    cells = {}
    with frozen_garbage():
        for name, shapes in checks.items():
            try:
                cells[name] = f"{run_check(name, load_backend(backend, device, shapes), device, shapes):.0e} ok"
            except Exception as error:  # a JIT compiler or a driver can raise anything
                cells[name] = "not run" if isinstance(error, UnavailableError) else "FAILED"
                notes.append(f"{backend}: {type(error).__name__}: {summarize(error)}")
    return cells


def _print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    rows = [[title, *columns], ["---"] * (len(columns) + 1)]
    rows += [[name, *(column[name] for column in columns.values())] for name in next(iter(columns.values()))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print()


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "absent"
