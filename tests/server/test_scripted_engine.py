"""The routes over an engine that plays a script, for the outputs that a real one gives rarely or by chance."""

import asyncio
import dataclasses
import time

import httpx
import pytest

from serving import Server, parse_events, save_byte_level_tokenizer
from spillgate.engine.api import EngineInfo, EngineStats, Output, Prefill, TokenLogprobs
from spillgate.server.api.app import create_app
from spillgate.server.config import ServerConfig
from spillgate.server.service import Service
from spillgate.server.text.loading import load_text_tools

INFO = EngineInfo(
    architecture="Scripted",
    device="cpu",
    backend="none",
    failed_backends=(),
    dtype="float32",
    vocab_size=384,
    max_model_len=100,
    max_num_seqs=4,
    max_num_batched_tokens=64,
    block_size=16,
    num_blocks=8,
    memory={},
    graphs=0,
    capture_seconds=0,
    eos_token_ids=(2,),
    sampling_defaults={},
)


def first(tokens, *, index=0, prompt_logprobs=None, **fields):
    prefill = Prefill(scheduled_at=time.monotonic(), cached_tokens=0, logprobs=prompt_logprobs)
    return later(tokens, index=index, prefill=prefill, **fields)


def later(tokens, *, index=0, **fields):
    return Output(request_id="", index=index, token_ids=tokens, **fields)


class ScriptedEngine:
    unavailable, stats, silent_seconds = None, EngineStats(), 0

    def __init__(self, folder):
        save_byte_level_tokenizer(folder)
        self.config = ServerConfig(model=str(folder))
        self.tokenizer, self.template = load_text_tools(self.config)
        self.info, self.requests, self.aborts, self.open = INFO, [], [], set()

    def ids(self, text):
        return self.tokenizer.encode(text, False)

    def post(self, script=None, headers=None, **fields):
        self._script = script or [first([5], finish_reason="length")]
        app = create_app(Service(self.config, self.info, self, self.tokenizer, self.template))
        route, body = Server.request(fields)

        async def call():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
                return await http.post(route, json=body, headers=headers)

        reply = asyncio.run(call())
        assert not self.open
        return reply

    def sent(self, **fields):
        """The request that reaches the engine."""
        assert self.post(**fields).status_code == 200
        return self.requests[-1]

    def add(self, requests, grammar, listener):
        self.requests += requests
        for request in requests:
            self.open.add(request.id)
            for output in self._script:
                asyncio.get_running_loop().call_soon(
                    listener.on_output, dataclasses.replace(output, request_id=request.id)
                )

    def abort(self, request_id, index=None):
        self.aborts.append(index)

    def release(self, request_id):
        self.open.remove(request_id)


@pytest.fixture
def engine(tmp_path):
    return ScriptedEngine(tmp_path)


def test_tokens_after_a_stop_string_are_not_counted(engine):
    script = [first(engine.ids(" the cat and the")), later(engine.ids(" dog"))]
    reply = engine.post(script, prompt="Hello", stop="t a", return_token_ids=True).json()
    assert reply["choices"][0]["text"] == " the ca"
    assert reply["choices"][0]["token_ids"] == engine.ids(" the cat and")
    assert reply["usage"]["completion_tokens"] == 3
    assert engine.aborts == [0]


def test_an_engine_error_fails_every_choice(engine):
    script = [first(engine.ids(" cat")), later([], index=1, finish_reason="error", error="NaN logits")]
    whole = engine.post(script, n=2)
    assert (whole.status_code, whole.json()["error"]["message"]) == (500, "NaN logits")
    assert engine.aborts == [None]
    _, token, failure = parse_events(engine.post(script, n=2, stream=True).text)
    assert token["choices"][0]["delta"]["content"] == " cat"
    assert failure == whole.json()


def test_a_choice_waits_for_the_scores_of_its_prompt(engine):
    scores = [TokenLogprobs(float("-inf"), 9, [], [])]
    done = {"logprobs": [TokenLogprobs(-1.0, 1, [], [])], "finish_reason": "length"}
    script = [first([7], index=1, **done), first([8], prompt_logprobs=scores, **done)]
    chunks = parse_events(engine.post(script, prompt=[5, 6], n=2, echo=True, logprobs=0, stream=True).text)
    assert [chunk["choices"][0]["logprobs"]["token_logprobs"] for chunk in chunks] == [[None, -9999, -1]] * 2


def test_the_request_beats_the_models_defaults(engine):
    engine.info = dataclasses.replace(INFO, sampling_defaults={"temperature": 0.6, "top_k": 20, "max_tokens": 50})
    sampling = engine.sent(prompt=[5], temperature=None, top_k=0, max_tokens=None).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_tokens) == (0.6, 0, 1, 50)
    assert engine.sent(prompt=[5] * 90, max_tokens=None).sampling.max_tokens == 10
    assert engine.sent(prompt=[5], max_tokens=70).sampling.max_tokens == 70


def test_token_limits(engine):
    assert engine.sent(prompt=[5], max_tokens=None).sampling.max_tokens == 16
    assert engine.sent(prompt=[5], max_tokens=None, min_tokens=30).sampling.max_tokens == 30
    assert engine.sent(max_tokens=3, max_completion_tokens=7).sampling.max_tokens == 7
    chat = engine.sent(max_tokens=None)
    assert len(chat.prompt) + chat.sampling.max_tokens == 100


def test_truncation_keeps_the_end(engine):
    assert engine.sent(prompt=list(range(200)), truncate_prompt_tokens=3).prompt == [197, 198, 199]
    assert engine.sent(prompt=list(range(200)), truncate_prompt_tokens=-1).prompt == list(range(104, 200))
    assert engine.sent(prompt=" cat" * 200_000 + " dog", truncate_prompt_tokens=2).prompt == engine.ids(" cat dog")


def test_priority_and_salt_reach_the_engine(engine):
    request = engine.sent(priority=-3, cache_salt="tenant")
    assert (request.priority, request.cache_salt) == (-3, "tenant")
    assert engine.sent(priority=-3, headers={"X-Vllm-Priority": "4"}).priority == 4


def test_what_the_template_is_given(engine):
    seen = "{{ messages | map('tojson') | join }} {{ reasoning_effort }} {{ enable_thinking }}"
    _, engine.template = load_text_tools(dataclasses.replace(engine.config, chat_template=seen))
    engine.info = dataclasses.replace(INFO, max_model_len=1000)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "name": None, "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    request = engine.sent(messages=messages, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})
    assert b"".join(map(engine.tokenizer.token_bytes, request.prompt)).decode() == (
        '{"role": "user", "content": "a\\nb"}'
        '{"role": "assistant", "content": "", "tool_calls": '
        '[{"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]}'
        '{"role": "tool", "tool_call_id": "1", "content": "2"} low False'
    )


def test_chat_without_a_template_says_what_to_do(engine):
    engine.template = None
    reply = engine.post()
    assert reply.status_code == 400
    assert "--chat-template" in reply.json()["error"]["message"]


def test_a_stream_is_refused_without_an_engine(engine):
    engine.unavailable = "The engine has died."
    reply = engine.post(stream=True)
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
