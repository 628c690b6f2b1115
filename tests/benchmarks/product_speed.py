"""Times a model's matrix products alone, in each form: `make bench NAME=product_speed ARGS=MODEL`."""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import closing

import torch

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import open_device
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import format_bytes
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.layers.dense import Linear
from spillgate.engine.runner.graphs import record
from spillgate.engine.startup.resolve import ResolvedConfig, load_models
from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Matrix

Product = tuple[Matrix, int]  # and its inputs


def time_products(device: Device, kernels: Kernels, model: Decoder, products: list[Product], rows: int) -> float:
    """The median seconds of one recording of them all."""
    where = device.torch_device
    live = torch.tensor([rows], dtype=torch.int32, device=where)
    inputs, outputs = (
        {width: torch.randn(rows, width, dtype=model.activation_dtype, device=where) for width in widths}
        for widths in ({width for _, width in products}, {matrix.outputs for matrix, _ in products})
    )

    def step(kernels: Kernels) -> None:
        for matrix, width in products:
            kernels.linear(outputs[matrix.outputs], inputs[width], matrix, None, live)

    return _median_seconds(device, record(device, kernels, step))


def _median_seconds(device: Device, replay: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.4:
        began = time.perf_counter()
        device.submit(replay)()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def report(config: EngineConfig, device: Device, row_counts: list[int]) -> None:
    began = time.perf_counter()
    resolved = ResolvedConfig(config, device)
    (kernels, _, loaded, _), spec, dtype = load_models(resolved), resolved.spec, resolved.dtype
    print(
        f"{loaded.quantization or dtype}: {format_bytes(loaded.nbytes)}, loaded in {time.perf_counter() - began:.1f} s"
    )
    layers = [
        part
        for layer in loaded.model.stack.layers
        for block in (layer.attention, layer.mlp)
        for part in vars(block).values()
    ]
    products = [(layer.matrix, layer.inputs) for layer in layers if isinstance(layer, Linear)]
    products.append((loaded.model.head, spec.hidden_size))
    parts = [part for matrix, _ in products for part in matrix.parts or [matrix]]
    nbytes = sum(plane.nbytes for part in parts for plane in part.planes.values())
    operations = 2 * sum(matrix.outputs * width for matrix, width in products)
    for rows in row_counts:
        seconds = time_products(device, kernels, loaded.model, products, rows)
        rates = f"{nbytes / seconds / 1e9:6.1f} GB/s {rows * operations / seconds / 1e9:7.0f} GOP/s"
        print(f"{rows:5} rows {1000 * seconds:8.2f} ms {rates}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Time the dense layers and the head of a model, for a step of each size."
    )
    parser.add_argument("model")
    parser.add_argument("--forms", nargs="+", default=["none", "int8", "int4"], help="values of --quantization")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16, 96])
    arguments = parser.parse_args()
    with closing(open_device("auto")) as device:
        for form in arguments.forms:
            report(EngineConfig(model=arguments.model, quantization=form), device, arguments.rows)


if __name__ == "__main__":
    main()
