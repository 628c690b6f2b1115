"""What every route works with."""

from dataclasses import dataclass

from spillgate.engine.api import EngineInfo
from spillgate.server.config import ServerConfig
from spillgate.server.ipc.client import EngineClient
from spillgate.server.metrics import Metrics
from spillgate.server.text.template import ChatTemplate
from spillgate.server.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Service:
    config: ServerConfig
    info: EngineInfo
    engine: EngineClient
    tokenizer: Tokenizer
    template: ChatTemplate | None
    metrics: Metrics
