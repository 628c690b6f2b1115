"""Data-parallel engines that share their experts, each on a thread that steps it as a server's process does."""

import json
import os
import select
import tempfile
from concurrent.futures import ThreadPoolExecutor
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
        self.jobs, self.results = SimpleQueue(), SimpleQueue()
        self._heard, self._sound = os.pipe()

    def submit(self, job):
        """`job` is given the engine. None closes it."""
        self.jobs.put(job)
        os.write(self._sound, b"!")

    def result(self):
        if isinstance(result := self.results.get(timeout=60), BaseException):
            raise result
        return result

    def run(self, config):
        try:
            with Engine(config) as engine:
                self.results.put(engine.info)
                self._serve(engine)
        except BaseException as error:
            self.results.put(error)

    def _serve(self, engine):
        poller = select.poll()
        for each in self._heard, engine.bell:
            poller.register(each, select.POLLIN)
        while True:
            if self._heard in dict(poller.poll(0 if engine.busy else None)):
                os.read(self._heard, 1)
                if not (job := self.jobs.get()):
                    return
                self.results.put(job(engine))
            elif engine.busy:
                assert not engine.step()


class Engines:
    def __init__(self, drivers):
        self._drivers, self.infos = drivers, [each.result() for each in drivers]

    def run(self, *jobs):
        """A job for each of the first engines, all at once. The rest, and those given None, only keep step."""
        given = list(zip(jobs, self._drivers, strict=False))
        for job, driver in given:
            if job:
                driver.submit(job)
        return [job and driver.result() for job, driver in given]


@contextmanager
def in_lockstep(model, engines=2, **settings):
    """Use it within `ranks_as_threads` if an engine has several ranks."""
    layout = {"data_parallel_size": engines, "enable_expert_parallel": True, "device": "cpu"}
    config, drivers = EngineConfig(model=str(model), **PRESSED | layout | settings), [Driver() for _ in range(engines)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(engines, "engine") as threads:
        for number, driver in enumerate(drivers):
            threads.submit(driver.run, replace(config.for_engine(number), meeting_folder=folder))
        try:
            yield Engines(drivers)
        finally:
            for driver in drivers:
                driver.submit(None)
    for driver in drivers:
        assert driver.results.empty(), driver.result()
