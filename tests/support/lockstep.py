"""Data-parallel engines that share their experts, each on a thread that steps it as a server's process does."""

import json
import os
import select
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue

import torch
from safetensors.torch import load_file, save_file

from ranks import PRESSED
from spillgate.engine import Engine, EngineConfig
from tiny import SHAPE, save_tiny_model


def save_with_mtp(folder, **shape):
    """A tiny DeepSeek-V3 whose last layer, experts and all, is made its MTP layer."""
    save_tiny_model(folder, "deepseek_v3", num_hidden_layers=3, **shape)
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    width = SHAPE["hidden_size"]
    own = {name: torch.ones(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj"] = torch.randn(width, 2 * width) * 0.15
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {f"model.layers.2.{name}.weight": own[name] for name in own}, folder / "model.safetensors")


class Driver:
    def __init__(self):
        self._jobs, (self._heard, self._sound) = SimpleQueue(), os.pipe()

    def submit(self, job):
        """`job` is given the engine. None closes it."""
        self._jobs.put((job, future := Future()))
        os.write(self._sound, b"!")
        return future

    def run(self, config, started):
        try:
            with Engine(config) as engine:
                started.set_result(engine.info)
                self._serve(engine)
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    def _serve(self, engine):
        poller = select.poll()
        for each in self._heard, engine.bell:
            poller.register(each, select.POLLIN)
        while True:
            if self._heard in dict(poller.poll(0 if engine.busy else None)):
                os.read(self._heard, 1)
                job, future = self._jobs.get()
                if job is None:
                    return
                try:
                    future.set_result(job(engine))
                except BaseException as error:
                    future.set_exception(error)
                    raise
            elif engine.busy:
                assert not engine.step()


class Engines:
    def __init__(self, drivers, infos):
        self._drivers, self.infos = drivers, infos

    def run(self, *jobs):
        """A job for each of the first engines, all at once. The rest, and those given None, only keep step."""
        futures = [job and driver.submit(job) for job, driver in zip(jobs, self._drivers, strict=False)]
        return [future and future.result(60) for future in futures]


@contextmanager
def in_lockstep(model, engines=2, **settings):
    """Use it within `ranks_as_threads` if an engine has several ranks."""
    layout = {"data_parallel_size": engines, "enable_expert_parallel": True, "device": "cpu"}
    config, drivers = EngineConfig(model=str(model), **PRESSED | layout | settings), [Driver() for _ in range(engines)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(engines, "engine") as threads:
        starts = [Future() for _ in drivers]
        configs = [replace(config.for_engine(number), meeting_folder=folder) for number in range(engines)]
        lives = [threads.submit(each.run, *given) for each, *given in zip(drivers, configs, starts, strict=True)]
        try:
            yield Engines(drivers, [each.result() for each in starts])
        finally:
            for driver in drivers:
                driver.submit(None)
        for life in lives:
            life.result()
