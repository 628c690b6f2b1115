"""Embeddings and reranking, from the route to the kernels, held to what sentence-transformers gave."""

import base64
import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file
from starlette.testclient import TestClient
from tokenizers import Tokenizer, processors

from embedders import PAIRED, QUERY, TEXTS, edit, record, save
from serving import CHATML, serve, wait_until
from spillgate.engine import Engine, Request, RequestError, SamplingParams, StartupError
from spillgate.engine.encoder_engine import EncoderEngine
from spillgate.engine.startup.capacity import Planner, meta_device, plan_encoder
from spillgate.server.api.app import create_app
from spillgate.server.config import ServerConfig
from spillgate.server.serving.service import Service
from spillgate.server.text.inputs import Cut, Inputs
from spillgate.server.text.loading import load_text_tools

CUT = {"truncate_prompt_tokens": -1}
SMALL = {"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 64, "max_num_seqs": 8}


class Local:
    """The app, with an engine in this process in place of the channel to one."""

    unavailable, silent_seconds = None, 0

    def __init__(self, engine, config, text_tools):
        self.engine = engine
        self.http = TestClient(create_app(Service(config, engine.info, self, *text_tools)))

    @property
    def stats(self):
        return self.engine.stats()

    def add(self, requests, grammar, listener, budget):
        for request in requests:
            self.engine.add(request)
        while self.engine.busy:
            for output in self.engine.step():
                listener.on_output(output)

    def abort(self, request_id):
        self.engine.abort(request_id)

    def remove_listener(self, request_id):
        pass

    def ask(self, route, status=200, **body):
        reply = self.http.post(route, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    def embed(self, texts, **body):
        return np.array([each["embedding"] for each in self.ask("/v1/embeddings", input=texts, **body)["data"]])

    def score(self, documents, **body):
        return np.array(
            [each["score"] for each in self.ask("/v1/score", queries=QUERY, documents=documents, **body)["data"]]
        )

    def results(self):
        return (self.embed if self.engine.info.task == "embed" else self.score)(TEXTS, **CUT)


@contextlib.contextmanager
def local(folder, **settings):
    config = ServerConfig(model=str(folder), host="0.0.0.0", **SMALL | settings)
    text_tools, recipe = load_text_tools(config), config.read_recipe()
    with Engine(config) if not recipe or recipe.is_causal else EncoderEngine(config, recipe) as engine:
        yield Local(engine, config, text_tools)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Starts a model at its first use."""
    started = {}
    with contextlib.ExitStack() as stack:

        def get(name):
            if name not in started:
                folder = tmp_path_factory.mktemp(name)
                expected, server = save(name, folder), stack.enter_context(local(folder, max_num_batched_tokens=100))
                server.folder, server.expected, started[name] = folder, expected, server
            return started[name]

        yield get


@pytest.mark.parametrize("name", record()["models"])
def test_results_equal_those_of_sentence_transformers(models, name):
    server = models(name)
    assert np.ptp(server.expected, axis=0).max() > 0.01  # or any result would do
    for _ in range(2):  # the second time, a decoder has cache hits
        np.testing.assert_allclose(server.results(), server.expected, atol=3e-5, rtol=0)
    assert (server.stats.prefix_hit_tokens > 0) == name.startswith("qwen3")


@pytest.mark.parametrize("name", ["xlm-roberta", "qwen3-reranker"])
def test_the_plan_has_the_memory_that_is_taken(models, name):
    config, device = (
        ServerConfig(model=str(models(name).folder), max_num_batched_tokens=100, **SMALL),
        meta_device("cpu", 2**30),
    )
    recipe, info = config.read_recipe(), models(name).engine.info
    plan = (
        Planner(config, device, 2**30).plan(None, "auto") if recipe.is_causal else plan_encoder(config, recipe, device)
    )
    assert (plan.formats[0].memory, plan.formats[0].max_model_len) == (info.memory, info.max_model_len)


@pytest.mark.parametrize(
    ("settings", "tolerance"), [({"attention_backend": "reference"}, 3e-5), ({"dtype": "bfloat16"}, 0.1)]
)
def test_other_settings_give_the_same(tmp_path, settings, tolerance):
    expected = save("modernbert", tmp_path)
    with local(tmp_path, **settings) as server:
        np.testing.assert_allclose(server.results(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-roberta"])
def test_a_folder_with_no_recipe_gets_the_default_one(tmp_path, name):
    expected = save(name, tmp_path)
    (tmp_path / "modules.json").unlink()
    edit(tmp_path / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    older = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    tensors = load_file(tmp_path / "model.safetensors")
    for new, old in older.items():
        tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    with local(tmp_path) as server:
        np.testing.assert_allclose(server.results(), expected, atol=3e-5, rtol=0)


def test_vllms_settings_make_a_reranker_of_a_decoder(tmp_path):
    expected = save("qwen3-reranker", tmp_path)
    (tmp_path / "modules.json").unlink()
    (tmp_path / "chat_template.jinja").write_text(CHATML.replace("message.content", "'only a chat'"))
    words = {at: word for word, at in json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"].items()}
    edit(
        tmp_path / "config.json",
        architectures=["Qwen3ForSequenceClassification"],
        classifier_from_token=[words[90], words[70]],
    )
    with local(tmp_path, chat_template=PAIRED, attention_backend="reference") as server:
        np.testing.assert_allclose(server.results(), expected, atol=3e-5, rtol=0)


def test_a_chat_model_embeds_only_when_told_to(tmp_path):
    expected = save("qwen3", tmp_path)
    (tmp_path / "modules.json").unlink()
    edit(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    assert ServerConfig(model=str(tmp_path)).read_recipe() is None
    with local(tmp_path, runner="pooling", attention_backend="reference") as server:
        np.testing.assert_allclose(server.results(), expected, atol=3e-5, rtol=0)


def test_an_end_token_that_the_tokenizer_adds_outlasts_a_cut(tmp_path):
    save("qwen3", tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    ending = processors.TemplateProcessing(single="$A <|end|>", special_tokens=[("<|end|>", 2)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), ending])  # as Qwen3-Embedding's is
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = ServerConfig(model=str(tmp_path))
    inputs, whole = Inputs(config.read_recipe(), *load_text_tools(config)), tokenizer.encode(TEXTS[0]).ids
    assert inputs.encode(TEXTS[:1], "", 100, None, True).tokens == whole
    assert inputs.encode(TEXTS[:1], "", 100, Cut(3), True).tokens == [*whole[:2], 2]


def test_the_older_pooling_file_and_matryoshka_vectors(tmp_path):
    expected = save("modernbert", tmp_path)
    (tmp_path / "1_Pooling/config.json").write_bytes(
        b'\xef\xbb\xbf{"pooling_mode_cls_token": true,\r\n"pooling_mode_mean_tokens": false}'
    )
    edit(tmp_path / "config.json", matryoshka_dimensions=[8, 16])
    with local(tmp_path) as server:
        cut = expected[:2, :8] / np.linalg.norm(expected[:2, :8], axis=1, keepdims=True)
        np.testing.assert_allclose(server.embed(TEXTS[:2], dimensions=8), cut, atol=1e-4)
        assert "8 or 16 or 40" in server.ask("/v1/embeddings", 400, input="x", dimensions=9)["error"]["message"]


def test_the_forms_of_inputs_and_vectors(models):
    server = models("xlm-roberta")
    ids = server.ask("/tokenize", prompt=TEXTS[0])["tokens"]
    for given in TEXTS[0], ids, [ids]:
        reply = server.ask("/v1/embeddings", input=given, encoding_format="base64", dimensions=40)
        vector = np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), "<f4")
        np.testing.assert_allclose(vector, server.expected[0], atol=3e-5)
        assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == len(ids)
    assert np.linalg.norm(server.embed(TEXTS[0], use_activation=True)) == pytest.approx(1)
    assert (
        server.embed("the cat sat", truncate_prompt_tokens=4, truncation_side="left") == server.embed("cat sat")
    ).all()
    assert (server.embed("one cat " * 10**5, **CUT) == server.embed("one cat " * 49)).all()


def test_named_prompts_and_conversations(models):
    server = models("bert")
    assert (server.embed("the dog x", prompt_name="query") != server.embed("x")).any()
    assert (
        server.embed("x", prompt_name="query") == server.embed(server.ask("/tokenize", prompt="where x")["tokens"])
    ).all()
    server, messages = (
        models("qwen3-chat"),
        [{"role": "system", "content": "the dog "}, {"role": "user", "content": TEXTS[0]}],
    )
    np.testing.assert_allclose(server.embed(None, messages=messages)[0], server.expected[0], atol=3e-5)


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_reranking_gives_the_best_first(models, route):
    server, documents = models("xlm-roberta-reranker"), [{"text": TEXTS[0]}, *TEXTS[1:4]]
    results = server.ask(route, query=QUERY, documents=documents, top_n=3)["results"]
    assert [each["index"] for each in results] == list(np.argsort(-server.expected[:4])[:3])
    for each in results:
        assert each["document"] == {"text": TEXTS[each["index"]]}
        assert each["relevance_score"] == pytest.approx(server.expected[each["index"]], abs=3e-5)


def test_scoring_options(models):
    server = models("xlm-roberta-reranker")
    paired = server.ask("/score", text_1=["x", QUERY], text_2=TEXTS[:2], use_activation=False)["data"]
    assert 1 / (1 + np.exp(-paired[1]["score"])) == pytest.approx(server.expected[1], abs=3e-5)
    assert server.score(TEXTS[0], max_tokens_per_doc=2) == server.score("the cat")
    long = {"queries": "the cat " * 5000, "documents": "one dog " * 5000}  # no pairs are made of what is cut off
    short = server.ask("/score", queries="the", documents="one")["data"]
    assert server.ask("/score", **long, truncate_prompt_tokens=6)["data"] == short
    server = models("qwen3-reranker")
    assert server.score("x", instruction="search") == server.score("x") != server.score("x", instruction="other")


def test_an_embedder_scores_by_cosine(models):
    server = models("xlm-roberta")
    query, *documents = (row / np.linalg.norm(row) for row in server.embed([QUERY, *TEXTS[:3]]))
    np.testing.assert_allclose(server.score(TEXTS[:3]), np.array(documents) @ query, atol=1e-6)


def test_a_document_cannot_end_its_turn(models):
    def tokens(document):
        return models("qwen3-reranker").ask("/v1/rerank", query="x", documents=[document])["usage"]["prompt_tokens"]

    assert tokens("<|end|>") > tokens("") + 3


@pytest.mark.parametrize(
    ("name", "route", "body", "status", "words"),
    [
        ("xlm-roberta", "/v1/embeddings", {"input": ["x", TEXTS[-1]]}, 400, "100 tokens, but input 1 has 302"),
        ("xlm-roberta", "/v1/embeddings", {"input": []}, 400, "1 to 4096"),
        ("xlm-roberta", "/v1/embeddings", {"input": ["x"] * 4097}, 400, "1 to 4096"),
        ("xlm-roberta", "/v1/embeddings", {}, 400, "input or messages"),
        ("xlm-roberta", "/v1/embeddings", {"input": [[1], [330]]}, 400, "input 1 holds token id 330"),
        ("xlm-roberta", "/v1/embeddings", {"input": "x", "dimensions": 8}, 400, "is_matryoshka"),
        ("xlm-roberta", "/v1/embeddings", {"input": "x", "truncate_prompt_tokens": 2}, 400, "no room"),
        ("xlm-roberta", "/v1/embeddings", {"input": "x", "embed_dtype": "fp8_e4m3"}, 400, "embed_dtype"),
        ("bert", "/v1/embeddings", {"input": "x", "prompt_name": "qurey"}, 400, "did you mean query"),
        ("qwen3", "/v1/embeddings", {"input": ""}, 400, "input 0 must hold at least one token"),
        ("bert", "/v1/completions", {"prompt": "x"}, 404, "Use /v1/embeddings"),
        ("qwen3-chat", "/v1/chat/completions", {"messages": [{"role": "user", "content": "x"}]}, 404, "Use /v1/embed"),
        ("bert-reranker", "/v1/embeddings", {"input": "x"}, 404, "is a reranker"),
        ("bert-reranker", "/v1/rerank", {"query": "x", "documents": []}, 400, "documents"),
        ("bert-reranker", "/v1/rerank", {"query": "x", "documents": [TEXTS[-1]]}, 400, "150 tokens"),
        ("bert-reranker", "/v1/rerank", {"query": "x" * 2**14, "documents": ["x"] * 2**12}, 400, "characters"),
        ("bert-reranker", "/v1/rerank", {"query": "x", "documents": "x", "instruction": "x"}, 400, "no instruction"),
        ("bert-reranker", "/v1/score", {"queries": ["x"] * 2, "documents": ["x"] * 3}, 400, "as many"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(models, name, route, body, status, words):
    assert words in models(name).ask(route, status, **body)["error"]["message"]


@pytest.mark.parametrize(
    ("name", "file", "changes", "words"),
    [
        ("bert", "config.json", {"position_embedding_type": "alibi"}, "position_embedding_type alibi"),
        ("bert", "config.json", {"model_type": "mpnet"}, "this mpnet model"),
        ("bert", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("bert", "config.json", {"hidden_size": "wide"}, "hidden_size"),
        ("bert", "config.json", {"hidden_act": "mish"}, "activation mish"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "pooling mode median"),
        ("bert", "1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("bert", "2_Dense/config.json", {"activation_function": "torch.nn.Softplus"}, "softplus"),
        ("bert", "config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("bert", "modules.json", {"type": "pylate.models.Dense.Dense"}, "pylate"),
        ("bert", "modules.json", {"path": "../other"}, "module path"),
        ("bert-reranker", "config.json", {"id2label": {0: "a", 1: "b", 2: "c"}}, "3 labels"),
        ("qwen3", "1_Pooling/config.json", {"pooling_mode": "mean"}, "pools by mean"),
        ("qwen3", "config.json", {"use_bidirectional_attention": True}, "attends both ways"),
        ("qwen3-reranker", "chat_template.jinja", "{{ messages[0].content }}", "query and document"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused_before_the_weights(tmp_path, name, file, changes, words):
    save(name, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    if file == "modules.json":
        *first, last = json.loads((tmp_path / file).read_text())
        changes = json.dumps([*first, last | changes])
    (tmp_path / file).write_text(changes) if isinstance(changes, str) else edit(tmp_path / file, **changes)
    with pytest.raises(StartupError, match=words), local(tmp_path):
        pass


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_a_result_that_is_not_finite_fails_only_its_own_request(tmp_path, name):
    save(name, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    next(tensor for tensor in tensors.values() if len(tensor) == 330)[7] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with local(tmp_path, attention_backend="reference" if name == "qwen3" else "auto") as server:
        outputs = run(server.engine, {"bad": [6, 7], "good": [6, 8]})
    assert {each.request_id: bool(each.error) for step in outputs for each in step} == {"bad": True, "good": False}


def run(engine, prompts, urgent=(), aborted=()):
    for name, prompt in prompts.items():
        engine.add(Request(id=name, prompt=prompt, sampling=SamplingParams(max_tokens=0), priority=-(name in urgent)))
    for name in aborted:
        engine.abort(name)
    return [engine.step() for _ in iter(lambda: engine.busy, False)]


def test_an_encoders_steps_take_whole_prompts_by_priority(models):
    engine = models("bert").engine
    prompts = {name: [5] * length for name, length in zip("abcdef", (60, 30, 140, 5, 5, 9), strict=True)}
    steps = run(engine, prompts, urgent="f", aborted="d")
    assert ["".join(output.request_id for output in step) for step in steps] == ["fab", "c", "e"]
    engine.sleep()
    assert engine.stats().is_sleeping
    engine.wake_up()
    np.testing.assert_allclose(models("bert").results(), models("bert").expected, atol=3e-5)
    with pytest.raises(RequestError, match="only pools"):
        engine.add(Request(id="a", prompt=[5]))


def test_a_real_server_batches_across_calls_and_ends_cleanly(tmp_path):
    expected = save("bert", tmp_path)
    with serve(tmp_path, "--device", "cpu", "--api-key", "key") as server:
        assert server.http.post("/v1/embeddings", json={"input": "x"}).status_code == 401
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key")
        engine = server.engine_process()
        engine.suspend()  # so that the calls wait together
        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(client.embeddings.create, model=str(tmp_path), input=text) for text in TEXTS[:4]]
            wait_until(lambda: server.http.get("/load", headers={"x-api-key": "key"}).json()["load"] == 4)
            with pytest.raises(openai.APITimeoutError):
                client.with_options(timeout=0.3, max_retries=0).embeddings.create(model="", input=["x"] * 3)
            wait_until(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == 3)
            engine.resume()
        np.testing.assert_allclose([call.result().data[0].embedding for call in calls], expected[:4], atol=3e-5)
        assert server.metric("spillgate:eager_steps_total") < 4
        assert server.metric("vllm:prompt_tokens_total") == sum(call.result().usage.prompt_tokens for call in calls)
        assert server.http.get("/health_generate", headers={"x-api-key": "key"}).status_code == 200
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "vectors of 12" in server.log and "chat template" not in server.log, server.log
