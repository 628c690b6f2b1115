"""What every route works with."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from spillgate.engine.api import EngineInfo
from spillgate.engine.watermark.config import Watermark, parse_watermark_config
from spillgate.server.config import ServerConfig
from spillgate.server.ipc.client import EngineClient
from spillgate.server.serving.admission import Admission
from spillgate.server.serving.metrics import Metrics
from spillgate.server.serving.sleep import Sleep
from spillgate.server.text.inputs import Inputs
from spillgate.server.text.prompter import Prompter
from spillgate.server.text.template import ChatTemplate
from spillgate.server.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from spillgate.server.images.prompts import ImagePrompts


@dataclass(frozen=True)
class Service:
    config: ServerConfig
    info: EngineInfo
    engine: EngineClient
    tokenizer: Tokenizer
    template: ChatTemplate | None

    @property
    def names(self) -> tuple[str, ...]:
        """That a request may ask for."""
        return self.config.model_names

    @cached_property
    def prompters(self) -> dict[ChatTemplate, Prompter]:
        """A model may have a second template, for conversations with tools."""
        templates = {self.template, self.template.for_tools} if self.template else ()
        return {each: Prompter(each, self.tokenizer, self.config, self.info.eos_token_ids) for each in templates}

    @cached_property
    def inputs(self) -> Inputs:
        """Only for a model that pools."""
        recipe = self.config.read_recipe()
        assert recipe
        return Inputs(recipe, self.tokenizer, self.template)

    @cached_property
    def images(self) -> "ImagePrompts":
        """Only a model that takes images pays for transformers in this process."""
        from spillgate.server.images.prompts import ImagePrompts

        return ImagePrompts(self.config, self.info.max_model_len)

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
