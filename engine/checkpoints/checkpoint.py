"""Where weights come from: safetensors files, or a random generator."""

import logging
import math
import re
from itertools import product
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from spillgate.engine.checkpoints.mapped import MappedRows
from spillgate.engine.checkpoints.schemes import SMALLEST_GROUP, UNQUANTIZED, Scheme
from spillgate.engine.checkpoints.tensor_files import TensorFiles
from spillgate.engine.checkpoints.unpacking import MARKS, Bits, StoredMatrix, Weight
from spillgate.engine.errors import StartupError
from spillgate.kernels.blocks import Blocks
from spillgate.kernels.quantized import Quantized

logger = logging.getLogger(__name__)

# A copy of a tied head, old RoPE tables, drafters and their parts that serve other engines, and what reads images.
_SPARE = re.compile(
    r"^(language_model\.)?lm_head\.|rotary_emb|^[dt]2[dt]$|^confidence_head\."
    r"|^(model\.)?(vision_tower|vision_model|visual|connector|multi_modal_projector|vit_large_projector|mm_projector)\."
    r"|^(model\.)?(embed_vision|embed_audio|audio_tower|vision_embedder)\.|^model\.mtp(_layers)?\.|^mtp\.(layers|\d+)\."
    r"|^(vision|aligner)\.|^image_(start|end|newline|pad)\b|\.gate\.bias_vl$"
)
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_TIED = re.compile(r"(language_model\.)?(lm_head|model\.(language_model\.)?embed_tokens)\.weight")
# A drafter's first matrix, and the prefix of its names.
_MTP = re.compile(r"(.*\.)eh_proj\.|(mtp\.)(?:fc|0\.h_proj|0\.main_proj)\.")
# For engines that round activations or KV as the checkpoint's writer did, and a shape that config.json gives too.
_UNUSED_SCALES = re.compile(
    r"\.((input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)|input_scale_ub|weight_shape|[kv]_bias)$"
)


class Checkpoint(Protocol):
    files: list[Path]  # with `label`, all that decides the weights
    label: str

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        """With `expert`, that entry of a stack."""

    def stored_bits(self, module: str) -> Bits:
        """If the module's weight was published quantized, the packed form that suits it: 4, 8 or a block format."""

    def read_matrix(self, module: str, shape: tuple[int, int], expert: int | None = None) -> Weight:
        """A module's weight. It comes as codes if a packed form of `stored_bits` can keep those as they are."""

    def read_indices(self, name: str, *shape: int) -> Tensor: ...

    def __contains__(self, name: str) -> bool: ...

    def report_unread(self, layers: bool = True, head: bool = True) -> None:
        """A pipeline's stage leaves `layers` to the others, and an untied `head` or embedding."""


def untied_error(head: str, embedding: str) -> StartupError:
    return StartupError(
        f"config.json ties {head} to {embedding}, but the checkpoint's differ; set tie_word_embeddings to false there"
    )


class SafetensorsCheckpoint:
    """Its tensors say which modules are quantized, and `scheme` says how."""

    def __init__(self, paths: list[Path], scheme: Scheme = UNQUANTIZED) -> None:
        self.files, self.label = paths, "safetensors"
        self._tensors, self._scheme = TensorFiles(paths), scheme
        self._marked = {module for module, _, kind in (name.rpartition(".") for name in self._tensors) if kind in MARKS}
        # DeepSeek-V4's scales have a name that others give to parameters.
        scaled = (name.removesuffix(".scale") for name in self._tensors if name.endswith(".scale"))
        self._marked |= {module for module in scaled if f"{module}.weight" in self._tensors and scheme.encoding(module)}
        self._quantized: dict[str, StoredMatrix] = {}
        first = min((module for module in self._marked if f"{module}.qzeros" in self._tensors), default=None)
        if first and scheme.encoding(first) and (stored := self._stored(first)) and stored.has_shifted_zeros:
            self.label += ", zero points from sym"  # pages that were stored without this came from other weights

    @property
    def is_quantized(self) -> bool:
        return bool(self._marked)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or (name.endswith(".weight") and name.removesuffix(".weight") in self._marked)

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        if name.endswith(".weight") and (stored := self._stored(name.removesuffix(".weight"))):
            weight = stored.of_expert(expert).read(shape, as_codes=False)
            assert isinstance(weight, Tensor)
            return weight
        tensor = self._tensors.read(name, shape, expert)
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise StartupError(f"{name} is stored as {tensor.dtype}, with no scales to decode it by")
        return tensor

    def stored_bits(self, module: str) -> Bits:
        return stored.bits if (stored := self._stored(module)) else None

    def read_matrix(self, module: str, shape: tuple[int, int], expert: int | None = None) -> Weight:
        if stored := self._stored(module):
            return stored.of_expert(expert).read(shape, as_codes=True)
        return self.read(f"{module}.weight", shape, expert)

    def read_indices(self, name: str, *shape: int) -> Tensor:
        return self._tensors.read(name, shape).long()

    def map_rows(self, name: str) -> MappedRows:
        return MappedRows(*self._tensors.locate(name))

    def report_unread(self, layers: bool = True, head: bool = True) -> None:
        # A model's MTP layers and the model itself are read apart, and neither reads the other's tensors.
        marks = {name: match[1] or match[2] for name in self._tensors if (match := _MTP.match(name))}
        mtp = tuple(marks.values())
        if self._tensors.unread.issuperset(marks):
            if head:
                self._check_tied_head()
            unread = [name for name in sorted(self._tensors.unread) if layers and not name.startswith(mtp)]
            # An expert that is on another rank, or already packed on disk, is not read.
            read = {_EXPERT.sub("", name) for name in self._tensors if name not in self._tensors.unread}
            if unread := [name for name in unread if _EXPERT.sub("", name) not in read and not self._is_spare(name)]:
                logger.warning("config.json has no place for %d stored tensors, such as %s", len(unread), unread[0])
        self._tensors.unmap()

    def _check_tied_head(self) -> None:
        """Some fine-tunes train a head of their own and leave it tied in config.json. transformers then uses theirs."""
        tied = {name for name in self._tensors if _TIED.fullmatch(name) and name.rpartition(".")[0] not in self._marked}
        for head, embedding in product(tied & self._tensors.unread, tied - self._tensors.unread):
            table = self._tensors.read(embedding)
            if not torch.equal(table, self._tensors.read(head).to(table.dtype)):
                raise untied_error(head, embedding)

    def _stored(self, module: str) -> StoredMatrix | None:
        if module in self._marked and module not in self._quantized:
            if not (encoding := self._scheme.encoding(module)):
                raise StartupError(f"{module} is stored quantized, but config.json has no quantization_config for it")
            self._quantized[module] = StoredMatrix(self._tensors, module, encoding)
        return self._quantized.get(module)

    def _is_spare(self, name: str) -> bool:
        module, _, kind = name.rpartition(".")
        if module in self._quantized and kind in ("bias", "weight_zero_point"):  # some writers store zeros for none
            return not self._tensors.read(name).float().any()
        return bool(_SPARE.search(name) or _UNUSED_SCALES.search(name))


def seeded(seed: int, device: torch.device) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed % 2**63)


class RandomCheckpoint:
    """Its weights come in the forms that `scheme` leads one to expect."""

    def __init__(self, seed: int, device: torch.device, scheme: Scheme = UNQUANTIZED, dtype: object = None) -> None:
        """`dtype` is the one that config.json names."""
        self.files: list[Path] = []
        self.label = f"random, seed {seed}, {device.type}, torch {torch.__version__}"
        self._device, self._scheme, self._dtype = device, scheme, dtype
        self._generator = seeded(seed, device)

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return (
            tensor.fill_(1) if name.endswith("norm.weight") else tensor.uniform_(-0.03, 0.03, generator=self._generator)
        )

    def stored_bits(self, module: str) -> Bits:
        return encoding.likely_bits if (encoding := self._scheme.likely_encoding(module)) else None

    def read_matrix(self, module: str, shape: tuple[int, int], expert: int | None = None) -> Weight:
        encoding = self._scheme.likely_encoding(module)
        if not (encoding and encoding.likely_kept) or shape[1] % SMALLEST_GROUP:
            return self.read(f"{module}.weight", shape)
        if encoding.form:
            return Blocks.random(encoding.form, shape, 0.03, self._generator)
        middle, groups = 1 << encoding.bits - 1, shape[1] // math.gcd(shape[1], encoding.block[1] or 0)
        codes = torch.empty(shape, dtype=torch.uint8, device=self._device)
        scales = torch.full((shape[0], groups), 0.03 / middle, device=self._device)
        zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        if encoding.is_float:
            codes = (self.read(f"{module}.weight", shape) * (middle / 0.03)).to(torch.float8_e4m3fn).view(torch.uint8)
            return Quantized(8, codes, scales, zeros, True, encoding.block_rows(shape[0]))
        if (encoding.packing, encoding.bits, self._dtype) == ("compressed-tensors", 4, "bfloat16"):
            scales = scales.bfloat16() if scales.is_meta else scales.bfloat16().float()  # it stores them in that type
        order = torch.arange(shape[1], dtype=torch.int32, device=self._device) if encoding.reordered else None
        codes.random_(1, 2 * middle, generator=self._generator)
        return Quantized(encoding.bits, codes, scales, zeros, order=order)

    def read_indices(self, name: str, *shape: int) -> Tensor:
        """Zeros, or else rows that each count up from there."""
        return torch.arange(shape[1]).expand(shape) if len(shape) > 1 else torch.zeros(shape, dtype=torch.long)

    def __contains__(self, name: str) -> bool:
        return False

    def report_unread(self, layers: bool = True, head: bool = True) -> None:
        pass
