"""Several models behind one port."""

import json

import pytest

import embedders
from serving import save_byte_level_tokenizer, serve
from spillgate.engine import StartupError
from spillgate.server.cli import flags
from spillgate.server.cli.models import ServeConfig, each_model
from tiny import save_tiny_model


def read(*argv):
    return each_model(flags.parse(ServeConfig, list(argv), command="serve"))


def test_flags_hold_for_all_but_those_that_describe_the_first_models_files():
    own = json.dumps({"model": "c", "dtype": "float16", "max-model-len": "2K", "revision": 1234567})
    configs = read("a", "--revision", "v2", "--dtype", "float32", "--models", "b", own)
    assert [(each.model, each.revision, each.dtype, each.max_model_len) for each in configs] == [
        ("a", "v2", "float32", None),
        ("b", None, "float32", None),
        ("c", "1234567", "float16", 2048),
    ]


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        (["a", "a"], "two models are named a"),
        (["a", '{"model": "b", "port": 1}'], "item 2: --port is the whole server's"),
        (["a", '{"model": "b", "dtyp": "half"}'], "item 2: unknown key 'dtyp'"),
        (['{"dtype": "half"}'], 'item 1: it must be a model, or settings that include "model"'),
        (['{"model": '], "item 1: Expecting value"),
    ],
)
def test_a_faulty_item_is_named(items, cause):
    with pytest.raises(StartupError, match=cause):
        read("--models", *items)


def test_each_has_its_own_template_defaults_and_labels(tmp_path):
    for name, template in ("a", "one {{ messages[0].content }}"), ("b", "{{ messages[0].content }}" * 5):
        save_tiny_model(tmp_path / name, vocab_size=384)
        save_byte_level_tokenizer(tmp_path / name, chat_template=template)
    embedders.save("bert", tmp_path / "embedder")
    (tmp_path / "all.yaml").write_text(
        "max-num-seqs: 4\nmemory-budget: 256MiB\nmodels:\n  - embedder\n  - a\n"
        "  - model: b\n    served-model-name: second\n    override-generation-config: {max_new_tokens: 2}\n"
    )
    with serve("--config", "all.yaml", cwd=tmp_path, env={"XDG_CACHE_HOME": str(tmp_path)}) as server:
        assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == ["embedder", "a", "second"]
        first, second = (
            server.ask(model=name, max_tokens=None if name else 3, ignore_eos=True) for name in (None, "second")
        )
        assert (first["model"], second["model"]) == ("a", "second")
        assert first["usage"]["prompt_tokens"] < second["usage"]["prompt_tokens"]
        assert second["usage"]["completion_tokens"] == 2
        assert server.http.post("/v1/embeddings", json={"input": "a cat"}).json()["model"] == "embedder"
        assert [server.post(model=name).status_code for name in ("b", "embedder")] == [404, 404]
        assert [server.metric("vllm:generation_tokens_total", model_name=name) for name in ("a", "second")] == [3, 2]
        assert server.metric("process_open_fds") > 0

        assert server.http.post("/sleep").status_code == 200
        assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert server.metric("spillgate:model_resident_bytes", model_name="a") == 0
        assert server.choice(model="a", max_tokens=3, ignore_eos=True) == first["choices"][0]
        assert server.metric("spillgate:model_loads_total", model_name="a") == 1
        assert server.http.get("/health_generate").status_code == 200
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "leaked" not in server.log
