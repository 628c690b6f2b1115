"""`LLM`, `run-batch` and `chat MODEL`. They share one engine, which the last test kills."""

import asyncio
import contextlib
import fcntl
import io
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import psutil
import pytest
from openai.types.chat import ChatCompletion

import embedders
from serving import CHATML, has_exited, wait_until
from spillgate import LLM, EngineArgs, GenerationFailed, RequestError, SamplingParams, StartupError, TokensPrompt
from spillgate.arguments import read_keywords
from spillgate.sampling_params import StructuredOutputsParams
from spillgate.server import embedded
from spillgate.server.api import tokens
from spillgate.server.cli import chat, run_batch
from spillgate.utils.argparse_utils import FlexibleArgumentParser

HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 512


@pytest.fixture(scope="module")
def llm(model_folder):
    overrides = {"temperature": 0, "max_new_tokens": 300}
    settings = {"max_model_len": CONTEXT, "num_gpu_blocks_override": CONTEXT // 16 + 1, "max_num_seqs": 2}
    with LLM(model_folder, dtype="float32", override_generation_config=overrides, api_key="k", **settings) as loaded:
        yield loaded


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 4} | fields)


def post(llm, url, **body):
    status, reply = llm._server.run(llm._server.ask(url, json.dumps(body).encode()))
    assert status == 200, reply
    return json.loads(reply)


def test_each_prompt_gets_what_the_routes_give_for_its_own_parameters(llm):
    prompts = ["the dog", [7, 8], TokensPrompt(prompt_token_ids=np.array([5, 6])), {"prompt": "a cat"}]
    params = [SamplingParams(seed=seed, n=seed, max_tokens=seed + 2, ignore_eos=True) for seed in range(1, 5)]
    outputs = llm.generate(prompts, params)
    assert [output.prompt for output in outputs] == ["the dog", None, None, "a cat"]
    for output, each in zip(outputs, params, strict=True):
        fields = {"seed": each.seed, "n": each.n, "max_tokens": each.max_tokens, "ignore_eos": True, "temperature": 1}
        choices = post(llm, "/v1/completions", prompt=output.prompt_token_ids, return_token_ids=True, **fields)[
            "choices"
        ]
        names = "index", "text", "token_ids", "finish_reason"
        assert [[getattr(reply, name) for name in names] for reply in output.outputs] == [
            [choice[name] for name in names] for choice in choices
        ]
    assert (llm.generate([]), len(llm.generate([7, 8])), len(llm.generate(np.array([[7], [8]])))) == ([], 1, 2)


def test_conversations_go_through_the_template(llm):
    (one,), several = llm.chat(HELLO, greedy()), llm.chat([HELLO * 2, HELLO], greedy())
    assert one.prompt == "<|start|>user\nHello<|end|>\n<|start|>assistant\n"
    assert one.prompt == llm.get_tokenizer().apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    served = post(llm, "/v1/chat/completions", messages=HELLO, max_tokens=4)["choices"][0]["message"]["content"]
    assert one.outputs[0].text == several[1].outputs[0].text == served
    (other,) = llm.chat(
        HELLO, greedy(), chat_template="{{ messages[0].content }}{{ x }}", chat_template_kwargs={"x": 1}
    )
    assert other.prompt == "Hello1"


def test_a_replys_text_keeps_its_reasoning(llm, always):
    (output,) = llm.chat(HELLO, greedy(**always("<think>")), chat_template=CHATML + "{# <think></think> #}")
    assert output.outputs[0].text == "<think>" * 4


def test_stop_strings_and_grammars(llm, always):
    def shaped(**given):
        return SamplingParams(structured_outputs=StructuredOutputsParams(**given), max_tokens=50)

    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    params = [greedy(stop=["t c"], **always(" cat")), shaped(choice=["Yes"]), shaped(regex="x{3}"), shaped(json=schema)]
    stopped, *others = (output.outputs[0] for output in llm.generate(["a"] * 4, params))
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (" ca", "stop", "t c")
    assert [others[0].text, others[1].text, json.loads(others[2].text)] == ["Yes", "xxx", {"a": 1}]


def test_tokens_can_be_allowed_and_words_banned(llm, always, vocabulary):
    params = [greedy(allowed_token_ids=[9]), greedy(bad_words=["cat"], **always(" cat"))]
    allowed, banned = (output.outputs[0].token_ids for output in llm.generate(["a", "a"], params))
    assert (allowed, vocabulary.encode(" cat").ids[0] in banned) == ([9] * 4, False)


def test_logprobs_of_a_reply_are_those_of_the_same_tokens_in_a_prompt(llm, always, vocabulary):
    (first,) = llm.chat(HELLO, greedy(logprobs=2, **always(" cat")))
    (reply,), cat = first.outputs, vocabulary.encode(" cat").ids[0]
    (scored,) = llm.generate(first.prompt_token_ids + reply.token_ids, greedy(prompt_logprobs=2))
    assert (scored.prompt_logprobs[0], scored.prompt_logprobs[-4:]) == (None, reply.logprobs)
    assert reply.cumulative_logprob == sum(each[cat].logprob for each in reply.logprobs)
    own, best, second = reply.logprobs[0].values()
    assert (own.decoded_token, best.rank, second.rank) == (" cat", 1, 2)
    assert own.rank > 2 and own.logprob < second.logprob < best.logprob
    assert (first.prompt_logprobs, scored.outputs[0].logprobs, scored.outputs[0].cumulative_logprob) == (None,) * 3


def test_how_long_a_reply_may_be(llm):
    defaults = llm.get_default_sampling_params()
    assert (defaults.temperature, defaults.max_tokens) == (0, 300)
    params = [greedy(max_tokens=limit, ignore_eos=True, detokenize=False) for limit in (None, 200)]
    replies = [output.outputs[0] for output in llm.generate([[5] * (CONTEXT - 20)] * 2, params)]
    assert [(len(each.token_ids), each.finish_reason, each.text) for each in replies] == [(20, "length", "")] * 2
    (cut,) = llm.generate([5, 6, 7], greedy(), tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert cut.prompt_token_ids == [6, 7]


@pytest.mark.parametrize(
    ("mistake", "param", "message"),
    [
        (lambda llm: llm.generate(["a", "b" * 600]), "prompt", "Prompt 1: This model's maximum context"),
        (lambda llm: llm.generate(["a", None]), "prompts", "text or a list of token ids"),
        (lambda llm: llm.generate([HELLO]), "prompts", "use `chat`"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {}}), "prompts", "multi_modal_data is not"),
        (lambda llm: llm.generate("\ud800"), "prompts", "surrogates"),
        (lambda llm: llm.generate(["a", "b"], [greedy()]), "sampling_params", "1 items, for 2 prompts"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "sampling_params", "must be a spillgate.SamplingParams"),
        (lambda llm: llm.generate("a", greedy(top_p=3)), "top_p", "between 0 and 1"),
        (lambda llm: llm.generate("a", greedy(stop=3)), "stop", "must be a string"),
        (lambda llm: llm.chat([{"role": "user"}]), "messages[0]", "must have content"),
        (lambda llm: llm.generate("a", tokenization_kwargs={"padding": 1}), "tokenization_kwargs", "padding is not"),
        (lambda llm: llm.embed(["a"]), "model", "generates text"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "queries", "2 items, for 1"),
        (lambda llm: SamplingParams(max_token=3), "max_token", "did you mean max_tokens"),
        (lambda llm: setattr(greedy(), "temprature", 0), "temprature", "did you mean temperature"),
        (lambda llm: StructuredOutputsParams(), "structured_outputs", "Set one of json"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(llm, monkeypatch, mistake, param, message):
    monkeypatch.setattr(llm._service.engine, "add", None)
    with pytest.raises(RequestError, match=message) as refusal:
        mistake(llm)
    assert refusal.value.param == param


def test_a_faulty_grammar_is_found_before_the_work_is_done(llm):
    before = llm._service.metrics.generated
    faulty = greedy(structured_outputs=StructuredOutputsParams(regex="("))
    with pytest.raises(RequestError, match=r"Prompt 200: structured_outputs\.regex cannot be enforced"):
        llm.generate([[5]] * 200 + [[6]], [greedy(max_tokens=400, ignore_eos=True)] * 200 + [faulty])
    assert llm._service.metrics.generated - before < 400 * 100


def test_settings_are_read_as_flags_are():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m", enforce_eager=True)
    config = read_keywords(vars(parser.parse_args(["--max_model_len", "8k", "--no-enable-prefix-caching"])))
    assert (config.model, config.max_model_len, config.enforce_eager) == ("m", 8000, True)
    assert not config.enable_prefix_caching
    assert read_keywords(asdict(EngineArgs(model="m", speculative_config={"method": "none"}))).speculative_config
    assert read_keywords({"model": "m", "served_model_name": ["a", "b"], "swap_space": 4}).model_names == ("a", "b")
    for settings, cause in ({"max_model_length": 3}, "did you mean max_model_len"), ({"dtype": 3}, "must be one of"):
        with pytest.raises(StartupError, match=cause):
            LLM("m", **settings)


def test_a_model_that_cannot_load_leaves_no_process(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(StartupError, match="holds no tokenizer"):
        LLM(tmp_path)
    assert psutil.Process().children() == before


def test_it_runs_inside_an_event_loop_and_from_several_threads(llm):
    def ask():
        return llm.generate("the cat", greedy())[0].outputs

    async def cell():
        return [ask(), *await asyncio.gather(asyncio.to_thread(ask), asyncio.to_thread(ask))]

    assert asyncio.run(cell()) == [ask()] * 3


def test_ctrl_c_drops_the_work_and_keeps_the_model(llm):
    def interrupt():
        wait_until(lambda: engine.stats.running)
        os.kill(os.getpid(), signal.SIGINT)

    engine, before = llm._service.engine, signal.signal(signal.SIGINT, signal.default_int_handler)
    wait_until(lambda: not engine.stats.running)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[5]] * 2000, greedy(max_tokens=500, ignore_eos=True))
    signal.signal(signal.SIGINT, before)
    assert llm.generate("a", greedy())[0].outputs[0].finished()
    wait_until(lambda: not engine.stats.running + engine.stats.waiting, seconds=20)


def test_sleep_and_the_cache(llm):
    def cached():
        return llm.generate([9] * 40, greedy())[0].num_cached_tokens

    assert [cached(), cached(), llm.reset_prefix_cache(), cached()] == [0, 32, True, 0]
    llm.sleep()
    assert llm._service.engine.stats.is_sleeping
    llm.wake_up()
    assert not llm._service.engine.stats.is_sleeping


def test_a_plain_script_embeds_with_no_guard_and_leaves_nothing_behind(tmp_path):
    expected = embedders.save("modernbert", tmp_path)
    (tmp_path / "script.py").write_text(f"""
import json, sys, psutil, spillgate.engine
assert not {{"fastapi", "pydantic", "spillgate.server"}} & sys.modules.keys()
from spillgate import LLM, PoolingParams, RequestError
llm, texts, cut = LLM(model=".", dtype="float32"), {embedders.TEXTS}, PoolingParams(truncate_prompt_tokens=-1)
vectors = [each.outputs.embedding for each in llm.embed(texts, pooling_params=cut)]
scores = [each.outputs.score for each in llm.score(texts[0], texts, pooling_params=cut)]
try:
    llm.generate("Hello")
except RequestError as error:
    print(json.dumps([vectors, scores, str(error), "torch" in sys.modules, psutil.Process().children()[0].pid]))
""")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    vectors, scores, refusal, has_torch, engine = json.loads(done.stdout)
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
    np.testing.assert_allclose(scores, expected @ expected[0], atol=1e-4)
    assert ("Use `embed`" in refusal, has_torch, psutil.pid_exists(engine)) == (True, False, False)


@pytest.fixture
def loads(llm, monkeypatch):
    """The commands get the shared engine. These are the settings that they asked for."""
    configs = []

    def lend(config):
        configs.append(config)
        return contextlib.nullcontext(llm._server)

    monkeypatch.setattr(embedded, "Embedded", lend)
    monkeypatch.setattr(run_batch, "Embedded", lend)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return configs


def test_chat_loads_a_model(loads, always, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Hi\n{'b' * 600}\nHi\n"))
    body = json.dumps({"max_tokens": 2, **always(" cat")})
    assert chat.main(["--extra-body", body, "org/model", "--max-model-len=1K"]) == 0
    assert [(config.model, config.max_model_len) for config in loads] == [("org/model", 1024)]
    out, err = capsys.readouterr()
    assert (out, "maximum context length" in err) == (" cat cat\n" * 2, True)


def request(name, prompt="Hello", url="/v1/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"prompt": prompt, "max_tokens": 2} | body}


def jsonl(lines):
    return "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines).encode()


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def run(self, lines=None, *flags, model="m"):
        if lines is not None:
            self.input.write_bytes(lines if isinstance(lines, bytes) else jsonl(lines))
        return run_batch.main([model, "-i", str(self.input), "-o", str(self.output), *flags])

    @property
    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    @property
    def bodies(self):
        return [result["response"]["body"] for result in self.results]


@pytest.fixture
def batch(loads, tmp_path):
    return Batch(tmp_path)


def test_a_batch_answers_each_line_by_its_url_and_names_the_bad_ones(batch, llm, caplog):
    good = [
        request("chat", url="/v1/chat/completions", messages=HELLO, stream=True),
        request(2, "a\u2028b"),
        {"custom_id": "tokens", "url": "/tokenize", "body": {"prompt": "Hello"}},
    ]
    bad = {
        '{"custom_id": "x", "url": ': "not valid JSON",
        "[]": "not a JSON object",
        json.dumps(request("chat")): "already that of line 1",
        json.dumps({"custom_id": "a", "body": {}}): "url is missing",
        json.dumps(request("b") | {"method": "GET"}): "method must be POST",
        json.dumps(request("c", url="/sleep")): "url must be one of /v1/chat/completions",
        json.dumps(request("d", model="other")): "`other` does not exist",
        json.dumps(request("e", "b" * 600)): "maximum context length",
    }
    assert batch.run([*good[:2], "", *bad, good[2]]) == 1
    first, second, *failed, last = batch.results
    assert [each["custom_id"] for each in batch.results] == ["chat", 2, None, None, None, *"abcde", "tokens"]
    assert [(each["error"], each["response"]["status_code"]) for each in (first, second, last)] == [(None, 200)] * 3
    assert ChatCompletion.model_validate(first["response"]["body"]).usage.completion_tokens == 2
    assert second["response"]["body"]["choices"] == post(llm, "/v1/completions", **good[1]["body"])["choices"]
    for number, (result, cause) in enumerate(zip(failed, bad.values(), strict=True), 4):
        assert (result["error"]["line"], cause in result["error"]["message"]) == (number, True), result
        assert f"Line {number}: {result['error']['message']}" in caplog.text
    assert [each["response"] and each["response"]["status_code"] for each in failed[-3:]] == [None, 404, 400]


def test_a_bug_that_one_line_meets_costs_no_other(batch, monkeypatch):
    monkeypatch.setattr(tokens, "tokenize", None)
    assert batch.run([request("a", url="/tokenize"), request("b")]) == 1
    assert [result["response"]["status_code"] for result in batch.results] == [500, 200]


def test_lines_that_share_a_prefix_compute_it_once(batch):
    """The pool holds two of the six prefixes, which take turns in the file."""
    lines = [request(f"{tail} {head}", [head] * 192 + [tail], seed=tail) for tail in range(4) for head in range(20, 26)]
    for line in lines:
        line["body"] = dict(reversed(line["body"].items()))
    assert batch.run(lines, "--max-inflight", "1") == 0
    assert sum(body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in batch.bodies) == 6 * 3 * 192
    assert [result["custom_id"] for result in batch.results] == [line["custom_id"] for line in lines]


@pytest.mark.parametrize(("kept", "tail"), [(0, b""), (1, b""), (40, b""), (-1, b""), (9, b"\0\0")])
def test_a_batch_resumes_from_a_torn_line(batch, kept, tail):
    assert batch.run([request(name) for name in "abc"]) == 0
    a, b, c = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(c + a[:kept] + tail)
    batch.output.chmod(0o640)
    assert batch.run() == 0
    now = batch.output.read_bytes().splitlines(keepends=True)
    assert [result["custom_id"] for result in batch.results] == list("abc")
    assert [new == old for new, old in zip(now, (a, b, c), strict=True)] == [kept == -1, False, True]
    assert (batch.output.stat().st_mode & 0o777, len(list(batch.output.parent.iterdir()))) == (0o640, 2)


def test_only_what_is_new_or_mended_runs_again(batch, loads):
    assert batch.run([request("a"), "{", request("c", top_p=7)]) == 1
    first = batch.results[0]
    lines = [request("new"), *(request(name) for name in "abc")]
    assert batch.run(lines, "--max-num-seqs", "1") == 0
    assert (batch.results[1], len(batch.results)) == (first, 4)
    before, loads[:] = batch.output.read_bytes(), []
    assert batch.run(b"\xef\xbb\xbf" + jsonl(lines).replace(b"\n", b" \r\n\r\n")) == 0
    assert (batch.output.read_bytes(), loads) == (before, [])


def test_other_contents_of_the_output_file_are_left_alone(batch):
    def refused(cause, *arguments, **options):
        before = batch.output.read_bytes()
        with pytest.raises(StartupError, match=cause):
            batch.run(*arguments, **options)
        assert batch.output.read_bytes() == before

    lines = [request("a"), request("b")]
    assert batch.run(lines) == 0
    refused("another input, model", model="other")
    refused("another input, model", lines, "--quantization", "int8")
    refused("line 2: the result for 'b' is of another input", [request("a"), request("b", "Hi")])
    refused("line 2: the result for 'b' is of another input", [request("a")])
    refused(r"no line of the input is a request .*line 1: not UTF-8", jsonl(lines).decode().encode("utf-16"))
    with batch.output.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        refused("another batch is writing", lines)
    for contents in jsonl(lines), b"my notes", b"my notes\n", b'{"id":"spillgate-\n{':
        batch.output.write_bytes(contents)
        refused("line 1: this is not a result", lines)


def test_a_batch_from_a_url_to_a_url_survives_a_failed_upload(loads, tmp_path):
    uploads = []

    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + jsonl([request("b", "b"), request("a", "a")]))

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.wfile.write(b"HTTP/1.0 %d X\r\n\r\n" % (200 if "new" in self.path else 403))

    with HTTPServer(("127.0.0.1", 0), Bucket) as bucket:
        threading.Thread(target=bucket.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{bucket.server_port}"
        words = ["m", "--output-tmp-dir", str(tmp_path), "--input-file", url, "--output-file"]
        with pytest.raises(StartupError, match=r"which wait in .*: HTTP 403 X$"):
            run_batch.main([*words, f"{url}/out?signed=old"])
        assert run_batch.main([*words, f"{url}/out?signed=new"]) == 0
        bucket.shutdown()
    assert [json.loads(line)["custom_id"] for line in uploads[1].splitlines()] == ["b", "a"]
    assert (uploads[0], len(loads), list(tmp_path.iterdir())) == (uploads[1], 1, [])


def test_a_batch_between_pipes(loads, monkeypatch, capfdbinary):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(jsonl([request("b", "b"), request("a", "a")]))))
    assert run_batch.main(["--model", "m", "-i", "-", "-o", "-"]) == 0
    assert [json.loads(line)["custom_id"] for line in capfdbinary.readouterr().out.splitlines()] == ["b", "a"]


def test_when_the_engine_dies_a_batch_keeps_what_it_has_and_blames_no_line(batch, llm):
    def kill():
        wait_until(lambda: batch.output.exists() and batch.output.stat().st_size)
        engine.kill()

    (engine,) = (child for child in psutil.Process().children() if "spillgate.server.ipc.worker" in child.cmdline())
    threading.Thread(target=kill).start()
    assert batch.run([request(str(at), max_tokens=400, ignore_eos=True) for at in range(2000)]) == 1
    assert 0 < len(batch.results) < 2000
    assert {result["error"] for result in batch.results} == {None}
    assert has_exited(engine)
    with pytest.raises(GenerationFailed, match="died"):
        llm.generate("a")
