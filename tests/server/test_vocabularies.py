"""Folders with no tokenizer.json, against Mistral's own library (see published/write_mistral.py)."""

import json
import shutil
from pathlib import Path

import pytest

from spillgate.engine import StartupError
from spillgate.server.config import ServerConfig
from spillgate.server.text.loading import load_text_tools

PUBLISHED = Path(__file__).parent / "published"
ANSWERS = json.loads((PUBLISHED / "mistral.json").read_text())


def loaded(folder):
    """As the --tokenizer of a model that has none."""
    (model := folder / "model").mkdir(exist_ok=True)
    (model / "config.json").write_text('{"architectures": ["MistralForCausalLM"], "model_type": "mistral"}')
    return load_text_tools(ServerConfig(model=str(model), tokenizer=str(folder)))


@pytest.mark.parametrize("name", ANSWERS["cases"])
def test_texts_and_chats_have_mistrals_own_tokens(name, tmp_path):
    case = ANSWERS["cases"][name]
    if "changes" in case:
        tekken = json.loads((PUBLISHED / "tekken.json").read_text()) | case["changes"]
        (tmp_path / "tekken.json").write_text(json.dumps(tekken), encoding="utf-8-sig")
    else:
        shutil.copy(PUBLISHED / "tokenizer.model", tmp_path / name)
    tokenizer, template = loaded(tmp_path)
    for text, tokens in zip(ANSWERS["texts"], case["texts"], strict=True):
        assert tokenizer.encode(text, True) == tokens
        assert b"".join(map(tokenizer.token_bytes, tokens[1:])).decode().removeprefix(" " * ("model" in name)) == text
    for (messages, tools), tokens in zip(ANSWERS["chats"], case["chats"], strict=True):
        prompt = template.render(messages, {"tools": tools}, add_generation_prompt=True)
        assert prompt.replace(" ", "") == b"".join(map(tokenizer.token_bytes, tokens)).decode().replace(" ", "")
        assert tokenizer.encode(prompt, False) == tokens


def test_a_folders_own_template_comes_first(tmp_path):
    shutil.copy(PUBLISHED / "tekken.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ eos_token }}{{ messages[0].content }}")
    assert loaded(tmp_path)[1].render([{"role": "user", "content": "a"}], {}, add_generation_prompt=True) == "</s>a"


def test_a_sentencepiece_model_with_and_without_settings(tmp_path):
    shutil.copy(PUBLISHED / "tokenizer.model", tmp_path)
    text, tokens = ANSWERS["texts"][2], ANSWERS["cases"]["tokenizer.model.v3"]["texts"][2]
    tokenizer, template = loaded(tmp_path)
    assert tokenizer.encode(text, True) == tokens and template is None
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "added_tokens_decoder": {}}
    settings["added_tokens_decoder"]["400"] = {"content": "<|im_end|>", "special": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert loaded(tmp_path)[0].encode(text + "<|im_end|>", True) == [*tokens, 400]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tekken.json", "{}", "cannot read .*tekken.json"),
        ("tokenizer.model", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_damaged_one_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(StartupError, match=message):
        loaded(tmp_path)
