"""A model's image processor. It says which tokens stand for an image, and makes what the tower reads."""

import inspect
import json
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image

from spillgate.engine.checkpoints import hub
from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError
from spillgate.engine.images import ImageRules
from spillgate.engine.vision.finding import PROCESSOR_FILES, UNCONFIGURED, NoImages


class Processed(NamedTuple):
    text: str  # that replaces the template's mark
    placeholders: int
    columns: int  # of its grid, if it has one
    inputs: dict[str, Any]


class Processor:
    def __init__(self, config: EngineConfig) -> None:
        """Raises NoImages."""
        folder = hub.fetch(config.source, ["config.json", *PROCESSOR_FILES])
        self._options = options = config.mm_processor_kwargs or {}
        try:
            self.config, self._processor = _load(folder, hub.fetch(config.tokenizer_source, hub.TOKENIZER_FILES))
        except Exception as error:  # most often a package that only this processor needs
            raise NoImages(f"transformers cannot load its processor: {' '.join(str(error).split())}") from error
        own = self._processor.image_processor
        if unknown := options.keys() - own.valid_kwargs.__annotations__.keys():
            raise StartupError(f"--mm-processor-kwargs sets {min(unknown)}, which {type(own).__name__} does not take")
        self.mark: str = self._processor.image_token  # what a chat template writes for an image
        self._merge_size = getattr(self.config.vision_config, "spatial_merge_size", 0)
        self.rules = ImageRules(
            placeholder=self.config.image_token_id,
            identity=sha256(json.dumps([own.to_dict(), options], sort_keys=True, default=str).encode()).digest(),
            longest_block=self.config.mm_tokens_per_image if self.config.model_type == "gemma3" else 0,
            has_grid=bool(self._merge_size),
        )

    def __call__(self, image: Image) -> Processed:
        inputs = self._processor(
            text=[self.mark],
            images=[[image]],
            images_kwargs=dict(self._options),
            return_tensors="pt",
            return_text_replacement_offsets=True,
        )
        ((replaced,),) = inputs["text_replacement_offsets"]
        columns = int(inputs["image_grid_thw"][0, 2]) // self._merge_size if self._merge_size else 0
        placeholders = int((inputs["input_ids"] == self.rules.placeholder).sum())
        return Processed(replaced["replacement"], placeholders, columns, dict(inputs))


def _load(folder: Path, tokenizer_folder: Path) -> tuple[Any, Any]:
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    whole: Any = transformers.PROCESSOR_MAPPING[type(config)]
    # Its part for video needs torchvision. Pillow's resizing is asked for, so that pixels do not depend on that either.
    still = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])})
    if config.model_type in UNCONFIGURED:
        images = getattr(transformers, UNCONFIGURED[config.model_type])()
    else:
        images = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    parts = {
        "image_processor": images,
        "tokenizer": transformers.AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False),
        "video_processor": None,
    }
    given, names = whole.get_processor_dict(folder)[0] | parts, inspect.signature(whole).parameters
    return config, still(**{name: value for name, value in given.items() if name in names})
