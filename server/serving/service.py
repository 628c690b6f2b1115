"""What every route works with."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from spillgate.engine.api import Adapter, EngineInfo
from spillgate.engine.watermark.config import Watermark, parse_watermark_config
from spillgate.server.config import ServerConfig
from spillgate.server.ipc.member import Member
from spillgate.server.ipc.pool import AnyClient, EnginePool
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
    engine: AnyClient
    tokenizer: Tokenizer
    template: ChatTemplate | None

    @property
    def names(self) -> tuple[str, ...]:
        """That a request may ask for."""
        return (*self.config.model_names, *self.adapters)

    @property
    def adapters(self) -> dict[str, Adapter]:
        """Routes add and remove some. An engine needs no word of that, as a request says where its adapter is."""
        return self.info.adapters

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

    @property
    def members(self) -> list[Member]:
        """The data-parallel engines, if there are several."""
        return self.engine.members if isinstance(self.engine, EnginePool) else []

    def home(self, request_id: str) -> int:
        """The number of the engine that has a request."""
        return self.engine.home(request_id) if isinstance(self.engine, EnginePool) else 0

    @property
    def slots(self) -> int:
        """The choices that can run at once."""
        return self.info.max_num_seqs * self.config.data_parallel_size

    @cached_property
    def engine_metrics(self) -> list[Metrics]:
        several = [
            Metrics(self.config, each.info, partial(getattr, each, "stats"), each.number) for each in self.members
        ]
        return several or [Metrics(self.config, self.info, lambda: self.engine.stats)]

    @property
    def metrics(self) -> Metrics:
        """The first engine's also count what belongs to none."""
        return self.engine_metrics[0]

    @cached_property
    def sleep(self) -> Sleep:
        return Sleep(self.engine)

    @cached_property
    def admission(self) -> Admission:
        return Admission(self.config.max_num_queued_reqs or max(8 * self.slots, 1024), self.metrics)
