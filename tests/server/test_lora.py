"""Adapters by their names, the routes that load and unload them, and `LLM`'s lora_request. All share one engine."""

from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lora import projections, write_adapter
from spillgate import LLM, RequestError, SamplingParams
from spillgate.lora.request import LoRARequest

PROMPT, HELLO = list(range(5, 45)), [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def write(model_folder, tmp_path_factory):
    root, modules = tmp_path_factory.mktemp("adapters"), projections(model_folder)
    return lambda name, seed: write_adapter(root / name, modules, 4 + seed, seed, std=0.2).path


@pytest.fixture(scope="module")
def llm(model_folder, write):
    modules = [f"a={write('a', 1)}", f'{{"name": "org/b", "path": "{write("b", 2)}"}}']
    settings = {"served_model_name": "base", "max_model_len": 256, "num_gpu_blocks_override": 256, "max_loras": 3}
    with LLM(model_folder, dtype="float32", lora_modules=modules, admin_key="root", **settings) as loaded:
        yield loaded


@pytest.fixture
def call(llm):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(llm._server.app), base_url="http://localhost")

    def call(route, key="root", **body):
        headers = {"Authorization": f"Bearer {key}"}
        return llm._server.run(client.request("POST" if body else "GET", route, json=body or None, headers=headers))

    return call


@pytest.fixture
def tokens(call):
    def tokens(model):
        fields = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
        reply = call("/v1/completions", model=model, prompt=PROMPT, **fields)
        return reply.json()["choices"][0]["token_ids"] if reply.is_success else (reply.status_code, reply.text)

    return tokens


@pytest.fixture
def updating(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")


def test_an_adapter_is_a_model_on_every_route(call, tokens):
    cards = {card["id"]: card["parent"] for card in call("/v1/models").json()["data"]}
    assert cards == {"base": None, "a": "base", "org/b": "base"}
    assert len({tuple(tokens(name)) for name in cards}) == 3
    assert tokens("c")[0] == 404
    chat = {"messages": HELLO, "max_tokens": 2}
    for route, body in (
        ("chat/completions", chat),
        ("messages", chat),
        ("responses", {"input": "Hello", "max_output_tokens": 2}),
    ):
        assert call(f"/v1/{route}", model="a", **body).json()["model"] == "a"
    families = text_string_to_metric_families(call("/metrics").text)
    samples = {sample.name: sample for family in families for sample in family.samples}
    names = "adapter_lookups_total", "adapter_hits_total", "adapter_loads_total", "adapters_resident"
    assert [samples[f"spillgate:{name}"].value for name in names] == [5, 3, 2, 2]
    assert samples["vllm:lora_requests_info"].labels["max_lora"] == "3"


def test_only_the_operator_loads_and_only_if_that_is_enabled(call, write, monkeypatch):
    body = {"lora_name": "a", "lora_path": write("c", 3), "load_inplace": True}
    for route in "/v1/load_lora_adapter", "/v1/unload_lora_adapter":
        monkeypatch.delenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", raising=False)
        assert "--allow-runtime-lora-updating" in call(route, **body).text
        monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        assert call(route, key="other", **body).status_code == 403


def test_a_folder_that_is_written_over_and_loaded_again_hits_no_stale_page(call, tokens, write, updating):
    def load(**fields):
        return call("/v1/load_lora_adapter", **{"lora_name": "c", "lora_path": path} | fields)

    path = write("c", 1)
    assert load().is_success and tokens("c") == tokens("a")
    write("c", 2)
    assert "load_inplace" in load().text and tokens("c") == tokens("a")
    assert load(load_inplace=True).is_success and tokens("c") == tokens("org/b")
    Path(path, "adapter_model.safetensors").write_bytes(b"short")
    assert "damaged" in load(load_inplace=True).text and tokens("c") == tokens("org/b")
    refused = [load(lora_name="base"), load(lora_name="x,y"), load(lora_name="d", lora_path=f"{path}/none")]
    assert [each.status_code for each in refused] == [400, 400, 404]
    assert [call("/v1/unload_lora_adapter", lora_name="c").status_code for _ in range(2)] == [200, 404]
    assert tokens("c")[0] == 404


def test_a_missing_file_fails_its_own_requests_with_its_cause(llm, call, tokens, write, updating):
    path = write("gone", 4)
    assert call("/v1/load_lora_adapter", lora_name="gone", lora_path=path).is_success
    right = tokens("a")
    Path(path, "adapter_model.safetensors").unlink()
    llm.reset_prefix_cache()
    status, message = tokens("gone")
    assert (status, tokens("a")) == (500, right)
    assert "gone cannot be used: adapter_model.safetensors is missing" in message and path not in message


def test_the_library_takes_an_adapter_for_each_prompt(llm, tokens, write):
    def generate(count, lora_request):
        outputs = llm.generate([PROMPT] * count, sampling, lora_request=lora_request, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    sampling, path = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True), write("own", 1)
    assert generate(2, [None, LoRARequest("own", 1, path)]) == [tokens("base"), tokens("a")]
    write("own", 2)
    assert generate(1, LoRARequest("own", 1, path, load_inplace=True)) == [tokens("org/b")]
    replies = llm.chat([HELLO] * 2, sampling, lora_request=[None, LoRARequest("own", 1, path)])
    assert replies[0].outputs[0].token_ids != replies[1].outputs[0].token_ids
    for wrong in "own", LoRARequest("none", 2, f"{path}/none"):
        with pytest.raises(RequestError) as refusal:
            generate(1, wrong)
        assert refusal.value.param == "lora_request"
