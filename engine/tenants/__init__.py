"""Several models on one device, within one budget of bytes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from spillgate.engine.config import EngineConfig
from spillgate.engine.encoder_engine import EncoderEngine
from spillgate.engine.engine import Engine
from spillgate.engine.errors import StartupError

AnyEngine = Engine | EncoderEngine


@contextmanager
def open_engines(configs: Sequence[EngineConfig], budget: int | None = None) -> Iterator[Sequence[AnyEngine]]:
    if budget or len(configs) > 1:
        raise StartupError("this build holds one model")
    recipe = configs[0].read_recipe()
    with EncoderEngine(configs[0], recipe) if recipe and not recipe.is_causal else Engine(configs[0]) as engine:
        yield [engine]
