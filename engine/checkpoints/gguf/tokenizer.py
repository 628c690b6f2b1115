"""A GGUF's vocabulary as the `tokenizers` library's file, which then splits text as llama.cpp does."""

from collections.abc import Container
from typing import Any

from spillgate.engine.errors import StartupError

Json = dict[str, Any]

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # kinds of token
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file names one or two tokens that end a reply, where a model may have more. llama.cpp knows those by their text.
_ENDINGS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "</s>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[EOT]", "[EOS]", "[e~["),
}

# A file only names the rule that cuts text into words. These are the rules of the models' own tokenizers.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: int, suffix: str = f"{_SUFFIX}?", but: str = "", after_signs: str = r"\r\n/") -> str:
    upper, lower = f"[{_UPPER}{but}]", f"[{_LOWER}{but}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


_LLAMA3, _TEKKEN, _GLM = ("llama-bpe", "llama3", "llama-v3", "falcon3"), ("tekken", "pixtral"), ("glm4", "glm5")
_RULES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt", "granite-docling", "mellum"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder", "command-r", "minerva-7b"), (r"\p{N}", _GPT2)),
    **dict.fromkeys((*_LLAMA3, *_GLM, "dbrx", "smaug-bpe", "chatglm-bpe"), (_words(3),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), (_words(1),)),
    **dict.fromkeys(("gpt-4o", "llama4", "minimax-m2"), (_cased_words(3),)),
    **dict.fromkeys(_TEKKEN, (_cased_words(1, suffix=""),)),
    "qwen35": (_words(1, r"\p{L}\p{M}"),),
    "kimi-k2": (r"\p{Han}+|" + _cased_words(3, but=r"&&[^\p{Han}]", after_signs=r"\r\n"),),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    ),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"),
}


class Vocabulary:
    def __init__(self, settings: Json, rules: tuple[str, ...] = ()) -> None:
        """`rules` stand in for those that the settings name."""
        self._settings, self._tokens = settings, settings.get("tokenizer.ggml.tokens", [])
        self._kinds = self._get("token_type") or [NORMAL] * len(self._tokens)
        self._rule = self._get("pre")
        self._rules = rules or _RULES.get(self._rule, ())

    def token_id(self, role: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if self._get("model") == "llama" else None
        token = self._get(f"{role}_token_id", usual)
        return token if token in range(len(self._tokens)) else None

    def endings(self) -> list[int]:
        named = [token for token in map(self.token_id, ("eos", "eot", "eom")) if token is not None]
        added = {self._tokens[token]: token for token in self._added()}
        if "<|return|>" in added:  # there, <|end|> only closes one of a reply's messages
            added.pop("<|end|>", None)
        return list(dict.fromkeys(named + [token for text, token in added.items() if text in _ENDINGS]))

    def config(self) -> Json:
        """tokenizer_config.json"""
        named = {name: self._tokens[at] for role, name in _NAMED.items() if (at := self.token_id(role)) is not None}
        templates = [
            {"name": key.removeprefix("tokenizer.chat_template")[1:] or "default", "template": text}
            for key, text in self._settings.items()
            if key.split(".")[:2] == ["tokenizer", "chat_template"]
        ]
        added = {str(each.pop("id")): each for each in self._added_tokens()}
        fields = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added, **named}
        return fields | ({"chat_template": templates} if templates else {})

    def tokenizer(self) -> Json:
        """tokenizer.json"""
        ids = {text: token for token, text in enumerate(self._tokens)}
        model = {"type": "BPE", "vocab": ids, "merges": [_pair(merge) for merge in self._get("merges", ())]}
        kind = self._get("model")
        if kind == "llama":
            stages = _with_byte_pieces(
                model | {"merges": self._merges_by_score(ids)}, self._get("add_space_prefix", True)
            )
        elif kind == "gemma4" or (kind, self._rule) == ("gpt2", "gemma4"):
            stages = _with_byte_pieces(model, adds_space=False)
        elif kind == "gpt2" and self._rules:
            stages = _byte_level(model | {"ignore_merges": self._rule in _LLAMA3 + _TEKKEN + _GLM}, self._rules)
        else:
            what = f"the pre-tokenizer {self._rule or 'unnamed'}" if kind == "gpt2" else f"the kind {kind}"
            raise StartupError(f"its tokenizer, of {what}, is not supported; name the original model with --tokenizer")
        adds_bos = self._get("add_bos_token", kind != "gpt2" or self._rule in _LLAMA3 + _TEKKEN) or kind == "gemma4"
        around = self._around(adds_bos, self._get("add_eos_token"))
        return {"version": "1.0", "added_tokens": self._added_tokens(), "post_processor": around, **stages}

    def _get(self, key: str, default: Any = None) -> Any:
        return self._settings.get(f"tokenizer.ggml.{key}", default)

    def _added(self) -> list[int]:
        """The tokens that are looked for in a text before it is cut into words."""
        named, kinds = set(map(self.token_id, _NAMED)), (UNKNOWN, CONTROL, USER_DEFINED)
        return [token for token, kind in enumerate(self._kinds) if kind in kinds or token in named]

    def _added_tokens(self) -> list[Json]:
        is_phi3 = any(name in str(self._settings.get("general.name")).lower() for name in ("phi-3", "phi3"))
        return [
            {
                "id": token,
                "content": self._tokens[token],
                "special": self._kinds[token] != USER_DEFINED,
                "rstrip": is_phi3 and self._tokens[token] not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
            }
            for token in self._added()
        ]

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the highest score."""
        scores = self._get("scores") or [0] * len(self._tokens)
        pieces = [token for token, kind in enumerate(self._kinds) if kind == NORMAL]
        texts = [self._tokens[token] for token in sorted(pieces, key=lambda at: (-scores[at], -len(self._tokens[at])))]
        return merges_of(texts, ids)

    def _around(self, adds_bos: bool, adds_eos: bool) -> Json:
        wanted = {role: self.token_id(role) for role, adds in {"bos": adds_bos, "eos": adds_eos}.items() if adds}
        tokens = {
            role: {"id": role, "ids": [token], "tokens": [self._tokens[token]]}
            for role, token in wanted.items()
            if token is not None
        }

        def pieces(*names: str) -> list[Json]:
            kinds = dict.fromkeys(tokens, "SpecialToken") | dict.fromkeys("AB", "Sequence")
            return [{kinds[name]: {"id": name, "type_id": 0}} for name in names if name in kinds]

        single, pair = pieces("bos", "A", "eos"), pieces("bos", "A", "eos", "bos", "B", "eos")
        return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}


def merges_of(pieces: list[str], known: Container[str]) -> list[tuple[str, str]]:
    """Every way to make each of the pieces from two known ones."""
    cuts = ((text[:cut], text[cut:]) for text in pieces for cut in range(len(text) - 1, 0, -1))
    return [(left, right) for left, right in cuts if left in known and right in known]


def _pair(merge: str) -> tuple[str, str]:
    cut = merge.index(" ", 1)
    return merge[:cut], merge[cut + 1 :]


def _byte_level(model: Json, rules: tuple[str, ...]) -> Json:
    cuts = [{"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False} for rule in rules]
    spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, spelling]},
        "model": model,
        "decoder": spelling,
    }


def _with_byte_pieces(model: Json, adds_space: bool) -> Json:
    def replace(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    add = [{"type": "Prepend", "prepend": "▁"}] * adds_space
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*add, replace(" ", "▁")]},
        "model": model | {"byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
