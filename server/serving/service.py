"""What every route works with."""

from dataclasses import dataclass
from functools import cached_property

from spillgate.engine.api import EngineInfo
from spillgate.engine.watermark.config import Watermark, parse_watermark_config
from spillgate.server.config import ServerConfig
from spillgate.server.ipc.client import EngineClient
from spillgate.server.serving.admission import Admission
from spillgate.server.serving.metrics import Metrics
from spillgate.server.serving.sleep import Sleep
from spillgate.server.text.parser import ReplySyntax
from spillgate.server.text.syntax import ModelSyntax, infer_syntax
from spillgate.server.text.template import ChatTemplate
from spillgate.server.text.tokenizer import Escaper, Tokenizer


@dataclass(frozen=True)
class Service:
    config: ServerConfig
    info: EngineInfo
    engine: EngineClient
    tokenizer: Tokenizer
    template: ChatTemplate | None

    @cached_property
    def syntax(self) -> ModelSyntax:
        return infer_syntax(self.config, self.template)

    @cached_property
    def escape(self) -> Escaper:
        """For what users and tools wrote."""
        return Escaper(self._control_tokens)

    @cached_property
    def escape_all_but_tags(self) -> Escaper:
        """For the model's own turns, and instructions that show it how to write thoughts and calls."""
        syntax = ReplySyntax(thinking=self.syntax.thinking, calls=self.syntax.calls)
        return Escaper(self._control_tokens.difference(() if syntax.is_harmony else syntax.markers))

    @property
    def _control_tokens(self) -> set[str]:
        return self.tokenizer.control_tokens(self.template.source if self.template else "")

    @cached_property
    def watermark(self) -> Watermark | None:
        return parse_watermark_config(self.config.watermark_config)

    @cached_property
    def metrics(self) -> Metrics:
        return Metrics(self.config, self.info, lambda: self.engine.stats)

    @cached_property
    def sleep(self) -> Sleep:
        return Sleep(self.engine)

    @cached_property
    def admission(self) -> Admission:
        return Admission(self.config.max_num_queued_reqs or max(8 * self.info.max_num_seqs, 1024), self.metrics)
