import json

import pytest
from tokenizers import Tokenizer

from scripted import ScriptedEngine
from serving import save_byte_level_tokenizer, serve
from tiny import save_tiny_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A random model whose embeddings are padded beyond its tokenizer's vocabulary."""
    folder = tmp_path_factory.mktemp("tiny model")
    save_tiny_model(folder, vocab_size=384, max_position_embeddings=32768, eos_token_id=2)
    save_byte_level_tokenizer(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    return folder


@pytest.fixture(scope="session")
def vocabulary(model_folder):
    return Tokenizer.from_file(str(model_folder / "tokenizer.json"))


@pytest.fixture(scope="session")
def always(vocabulary):
    """`always(token)`: the request fields that make every generated token that one, given as an id or as text."""

    def fields(token):
        (token_id,) = vocabulary.encode(token).ids if isinstance(token, str) else [token]
        return {"logit_bias": {str(token_id): 100}}

    return fields


@pytest.fixture
def engine(tmp_path):
    return ScriptedEngine(tmp_path)


@pytest.fixture(scope="session")
def server(model_folder):
    flags = ["--dtype", "float32", "--max-model-len", "32K", "--served-model-name", "tiny", "org/alias"]
    with serve(model_folder, *flags) as running:
        yield running
        assert "Traceback" not in running.log
