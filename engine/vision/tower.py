"""transformers' own modules that turn an image into embeddings: the whole model, less its decoder."""

import inspect
import logging
import re
from collections import OrderedDict
from copy import deepcopy
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from spillgate.engine.checkpoints import hub
from spillgate.engine.config import EngineConfig
from spillgate.engine.images import Run
from spillgate.engine.vision.decoding import decode
from spillgate.engine.vision.finding import NoImages
from spillgate.engine.vision.processor import Processor

_DECODERS = "language_model", "text_model"
_KEPT_BYTES = 2**29  # of outputs, on the host. A prompt's later chunks need them; a repeated image is a hit anyway
_MOST_PATCHES = 2**15  # of a large image, unless the processor brings all to one size
_ONE_SIZE = "gemma3", "idefics3", "smolvlm"
_ROWS_PER_PATCH = 16  # of the tower's width, that a layer makes


class Tower:
    """It has no weights until it is loaded, but already knows its size."""

    def __init__(self, config: EngineConfig, dtype: torch.dtype) -> None:
        """Raises NoImages."""
        from transformers import MODEL_MAPPING

        self._engine_config, self._dtype, self.processor = config, dtype, Processor(config)
        self._config = deepcopy(self.processor.config)
        text, vision = self._config.get_text_config(), self._config.vision_config
        vars(self._config).pop("quantization_config", None)  # which is for the decoder
        try:
            text.num_hidden_layers, text.layer_types, text.vocab_size, text.pad_token_id = 0, [], 1, 0
            pixels = self.processor(PIL.Image.new("RGB", (64, 64))).inputs["pixel_values"].numel() // 3
            with torch.device("meta"):
                self._model = _without_decoder(MODEL_MAPPING[type(self._config)])(self._config)
        except Exception as error:
            raise NoImages(f"its processor or its tower fails: {error!r}") from error
        self.nbytes = sum(each.numel() for each in self._model.parameters()) * dtype.itemsize
        is_known = self._config.model_type in _ONE_SIZE and not config.mm_processor_kwargs
        patches = pixels // vision.patch_size**2 if is_known else _MOST_PATCHES
        self.loose_bytes = patches * _ROWS_PER_PATCH * vision.hidden_size * dtype.itemsize
        self._device = torch.device("meta")
        self._outputs: OrderedDict[bytes, Tensor] = OrderedDict()

    def load(self, device: torch.device) -> None:
        """Raises NoImages."""
        if self._engine_config.load_format == "dummy":
            self._model = type(self._model)(self._config).to(self._dtype).eval()
        else:
            self._model = self._published()
        self._device = device
        self.restore()

    def release(self) -> None:
        self._model.to("cpu")

    def restore(self) -> None:
        self._model.to(self._device)

    def has(self, run: Run) -> bool:
        return run.digest in self._outputs

    def embeddings(self, run: Run) -> Tensor:
        """For all of the image's placeholders, and then what each of the first layers adds to those."""
        self._outputs.move_to_end(run.digest)
        if (count := self._outputs[run.digest].shape[1]) != run.total:
            raise ValueError(f"it makes {count} embeddings, and the prompt has {run.total} placeholders for them")
        return self._outputs[run.digest]

    @torch.no_grad()
    def compute(self, run: Run) -> None:
        names, inputs = inspect.signature(self._model.get_image_features).parameters, {}
        for name, value in self.processor(decode(run.image.data)).inputs.items():
            if name in names and isinstance(value, Tensor):
                inputs[name] = value.to(self._device, self._dtype if value.is_floating_point() else None)
        output = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        while sum(each.nbytes for each in self._outputs.values()) > _KEPT_BYTES:
            self._outputs.popitem(last=False)
        joined = [torch.cat([part.flatten(0, -2) for part in level]) for level in levels]
        self._outputs[run.digest] = torch.stack(joined).cpu()

    def _published(self) -> Any:
        from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

        folder = hub.fetch_weights(self._engine_config.source)[0].parent
        library = logging.getLogger("transformers")
        level, hook = library.level, set_tqdm_hook(lambda _, given, named: EmptyTqdm(*given, **named))
        library.setLevel(logging.ERROR)  # or it lists all of the decoder's tensors as unexpected
        try:
            model, report = type(self._model).from_pretrained(
                folder, config=self._config, dtype=self._dtype, output_loading_info=True
            )
        except Exception as error:
            raise NoImages(f"transformers cannot load its tower: {' '.join(str(error).split())[:300]}") from error
        finally:
            library.setLevel(level)
            set_tqdm_hook(hook)
        ours = re.compile(rf"(model\.)?({'|'.join(name for name, _ in self._model.named_children())})\.")
        if missing := sorted(filter(ours.match, report["missing_keys"])):
            raise NoImages(f"its checkpoint lacks {missing[0]}")
        if scales := sorted(name for name in filter(ours.match, report["unexpected_keys"]) if "scale" in name):
            raise NoImages(f"its tower is quantized, as {scales[0]} shows")
        return model


def _without_decoder(whole: Any) -> Any:
    """It drops the decoder before loading, which would otherwise read and widen a table of several GB."""

    def build(self: Any, config: Any) -> None:
        whole.__init__(self, config)
        for name in _DECODERS:
            if hasattr(self, name):
                setattr(self, name, None)

    # transformers finds a checkpoint's older names by these two.
    return type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
