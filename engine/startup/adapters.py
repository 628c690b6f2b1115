"""Refuses the adapters that cannot be served, and builds the parts that serve the rest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from spillgate.engine.api import Adapter
from spillgate.engine.checkpoints import hub, peft
from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import AdapterError, StartupError
from spillgate.engine.kv.adapters import AdaptedCache, Settings
from spillgate.engine.models.adapters import AdapterFitter
from spillgate.engine.models.model import Model
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.offload.host import Pieces
from spillgate.engine.runner.adapters import AdapterLoader
from spillgate.engine.runner.inputs import MAX_ADAPTER_PAGES
from spillgate.engine.startup.loading import open_checkpoint


def wants_adapters(config: EngineConfig) -> bool:
    return bool(config.enable_lora or config.lora_modules) or hub.holds_adapter(config.named_source)


class AdapterSetup:
    def __init__(self, config: EngineConfig, spec: ModelSpec) -> None:
        """Before any weights are fetched."""
        self._config = config
        if not spec.native:
            raise StartupError(f"LoRA needs Spillgate's own modules, and this {spec.architecture} is on transformers'")
        if config.hisparse_config is not None:
            raise StartupError("LoRA cannot be combined with --hisparse-config")
        source = config.named_source

        def fetch(name: str, path: str, revision: str | None = None) -> Adapter:
            with _naming(name):
                return Adapter(name, str(hub.fetch_adapter(path, source, revision)))

        self.default = fetch(source.name, source.name, source.revision) if hub.holds_adapter(source) else None
        self.named = {name: fetch(name, path) for name, path in config.adapter_paths.items()}
        self._check_each(peft.describe)

    def fit(self, model: Model, folder: Path, page_bytes: int, takes_images: bool) -> AdapterFitter:
        """Of the named ones only the headers are read, so a thousand hardly delay the start."""
        base = partial(open_checkpoint, folder, self._config, torch.device("cpu"))
        fitter = AdapterFitter(model, page_bytes, self._config.max_lora_rank, takes_images, base)
        self._check_each(lambda folder: fitter.plan(peft.describe(folder)))
        if self.default:
            with _naming(self.default.name):
                fitter.check_tables(peft.read(Path(self.default.path)))
        return fitter

    def build_cache(self, loader: AdapterLoader, group: int, pieces: list[Pieces], *arguments: Any) -> AdaptedCache:
        """`arguments` are a KVCacheManager's."""
        spills = pieces[group].parts == self._config.layout.engine_size
        return AdaptedCache(Settings(group, loader.fill, self._config.max_loras, MAX_ADAPTER_PAGES, spills), *arguments)

    def _check_each(self, check: Callable[[Path], Any]) -> None:
        for adapter in filter(None, [self.default, *self.named.values()]):
            with _naming(adapter.name):
                check(Path(adapter.path))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise AdapterError(f"the adapter {name} cannot be used: {error}") from error
