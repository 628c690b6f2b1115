"""The tokens of a text to embed, or of a query and a document to score, made as sentence-transformers makes them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Literal, NamedTuple

from tokenizers import Encoding

from spillgate.engine.errors import RequestError, StartupError
from spillgate.engine.pooling.recipe import Recipe
from spillgate.server.text.template import ChatTemplate
from spillgate.server.text.tokenizer import Escaper, Tokenizer

logger = logging.getLogger(__name__)

_LONG_TEXT = 2**17  # characters
_MARK = "a5f0c3"


class Input(NamedTuple):
    tokens: list[int]
    second_segment: int | None = None


@dataclass(frozen=True)
class Cut:
    """What an input that is too long is cut to."""

    tokens: int
    side: Literal["left", "right"] = "right"

    def of(self, tokens: list[int]) -> list[int]:
        return tokens[: self.tokens] if self.side == "right" else tokens[-self.tokens :]


class Inputs:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        if tokenizer.backend is None:
            raise StartupError("embeddings and reranking need a tokenizer that the `tokenizers` library can run")
        self.recipe, self._tokenizer, self._backend, self._template = recipe, tokenizer, tokenizer.backend, template
        self._roles = ("query", "document") if recipe.task == "score" else ("user",)
        # A reranker's template is recognized by its roles, so one from --chat-template needs no other setting.
        self._is_chat = (recipe.template_variables is not None or recipe.task == "score") and self._shows("")

    def check_template(self) -> None:
        if self.recipe.template_variables is not None and not self._is_chat:
            roles = " and ".join(self._roles)
            raise StartupError(f"the model needs a chat template that shows the roles {roles}; give --chat-template")
        if self.recipe.task == "score" and self.recipe.is_causal and not self._is_chat:
            logger.warning(
                "No chat template shows the roles query and document, so the two are only joined. Unless clients "
                "write the prompt that this reranker was trained on, its scores mean little; give --chat-template."
            )

    @cached_property
    def takes_instruction(self) -> bool:
        return self._is_chat and self._shows(f"{_MARK}system")

    def of_chat(self, text: str, longest: int, cut: Cut | None, add_special_tokens: bool) -> Input:
        """For a conversation that the template has rendered."""
        text = self._enough_of(text, longest, cut.side if cut else "right")
        tokens = self._tokenizer.encode(text, add_special_tokens)
        return Input(cut.of(tokens) if cut else tokens)

    def encode(
        self, texts: Sequence[str], prompt: str, longest: int, cut: Cut | None, add_special_tokens: bool
    ) -> Input:
        """One text, or a pair. With no `cut`, a result of over `longest` tokens may be only part of the whole."""
        side = cut.side if cut else "right"
        if self._is_chat:
            return Input(self._through_template([self.clip(text, longest + 1, side) for text in texts], prompt, cut))
        parts = [self._encode(text, longest, side) for text in (prompt + texts[0], *texts[1:])]
        if cut:
            room = cut.tokens - add_special_tokens * self._backend.num_special_tokens_to_add(len(parts) > 1)
            for part, length in zip(parts, _shares([len(part) for part in parts], _require_room(room)), strict=True):
                # The last cut's remains are kept in pieces, and those of two texts would be joined in every pairing.
                part.truncate(length + 1, direction=cut.side)
                part.truncate(length, direction=cut.side)
        whole = self._backend.post_process(parts[0], parts[1] if parts[1:] else None, add_special_tokens)
        return Input(whole.ids, whole.type_ids.index(1) if 1 in whole.type_ids else None)

    def clip(self, text: str, tokens: int, side: str = "right") -> str:
        """As much of a text as makes so many tokens."""
        if len(text) * 4 <= tokens:  # a token has a byte at least
            return text
        text = self._enough_of(text, tokens, side)
        if len(offsets := self._backend.encode_batch([text], add_special_tokens=False)[0].offsets) <= tokens:
            return text
        return text[: offsets[tokens - 1][1]] if side == "right" else text[offsets[-tokens][0] :]

    def _encode(self, text: str, tokens: int, side: str) -> Encoding:
        text = self._enough_of(text, tokens, side)
        text = text.lower() if self.recipe.lowercase else text
        # Unlike `encode`, the batch call releases the GIL and skips the offsets.
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0]

    def _enough_of(self, text: str, tokens: int, side: str) -> str:
        """Tokenizing takes a hundred times a text's size in memory, so of a huge one try ever longer parts."""
        size = _LONG_TEXT
        while size < len(text):
            part = text[:size] if side == "right" else text[-size:]
            if len(self._tokenizer.encode(part, False)) > 2 * tokens:
                return part
            size *= 2
        return text

    def _through_template(self, texts: list[str], prompt: str, cut: Cut | None) -> list[int]:
        tokens = self._tokenizer.encode(self._render(self._escape(texts), self._escape(prompt)), False)
        if not cut or len(tokens) <= cut.tokens:
            return tokens
        if cut.side == "left":
            return cut.of(tokens)
        return tokens[: _require_room(cut.tokens - len(self._ending))] + self._ending

    @cached_property
    def _ending(self) -> list[int]:
        """What the template puts after the last text. The last token's state means nothing without it."""
        one, other = [self._tokenizer.encode(self._render([text] * len(self._roles), ""), False) for text in ("a", "0")]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other), strict=False))
        return [token for token, _ in shared][::-1]

    @cached_property
    def _escape(self) -> Escaper:
        return Escaper(self._tokenizer.control_tokens(self._template.source if self._template else ""))

    def _render(self, texts: list[str], prompt: str) -> str:
        assert self._template
        messages = [{"role": role, "content": text} for role, text in zip(self._roles, texts, strict=True)]
        messages[:0] = [{"role": "system", "content": prompt}] if prompt else []
        variables = self.recipe.template_variables or {}
        is_asked = bool(variables.get("add_generation_prompt"))
        return self._template.render(messages, variables, add_generation_prompt=is_asked)

    def _shows(self, prompt: str) -> bool:
        """Whether the template renders each role's text, and this prompt."""
        marks = [_MARK + role for role in self._roles]
        try:
            return bool(self._template) and all(mark in self._render(marks, prompt) for mark in (*marks, prompt))
        except RequestError:
            return False


def _shares(lengths: list[int], room: int) -> list[int]:
    """The longer of a pair is cut first."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _require_room(room: int) -> int:
    if room < 1:
        raise RequestError("truncate_prompt_tokens", "truncate_prompt_tokens leaves no room beside the special tokens.")
    return room
