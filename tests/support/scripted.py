"""The routes over an engine that plays a script."""

import asyncio
import dataclasses
import time

import httpx
import httpx2

from serving import Server, save_byte_level_tokenizer
from spillgate.engine.api import EngineInfo, EngineStats, Output, Prefill
from spillgate.server.api.app import create_app
from spillgate.server.config import ServerConfig
from spillgate.server.serving.service import Service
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
    unavailable, stats, silent_seconds, tiers_left = None, EngineStats(), 0, ()

    def __init__(self, folder):
        save_byte_level_tokenizer(folder)
        self.config = ServerConfig(model=str(folder))
        self.tokenizer, self.template = load_text_tools(self.config)
        self.info, self.requests, self.aborts, self.open = INFO, [], [], set()

    def ids(self, text):
        return self.tokenizer.encode(text, False)

    def post(self, script=None, headers=None, **fields):
        return self.call(*Server.request(fields), script, headers)

    def says(self, text, finish_reason="stop"):
        """A script that gives `text` a token at a time."""
        opening, *rest = self.ids(text)
        ending = later([2], finish_reason=finish_reason)
        return [first([opening]), *(later([token]) for token in rest), ending]

    def use_template(self, source):
        _, self.template = load_text_tools(dataclasses.replace(self.config, chat_template=source))
        self.info = dataclasses.replace(self.info, max_model_len=10_000)

    @property
    def prompt(self):
        return b"".join(map(self.tokenizer.token_bytes, self.requests[-1].prompt)).decode()

    def transport(self, script):
        """For OpenAI's and Anthropic's clients. Its calls all go to one server, which can thus store responses."""
        app = self.new_app()

        def answer(request):
            sent = {"content": request.content, "headers": dict(request.headers)}
            reply = self.send(app, script, request.method, str(request.url), **sent)
            return httpx2.Response(reply.status_code, headers=dict(reply.headers), content=reply.content)

        return httpx2.Client(transport=httpx2.MockTransport(answer))

    def new_app(self):
        return create_app(Service(self.config, self.info, self, self.tokenizer, self.template))

    def call(self, route, body, script=None, headers=None):
        return self.send(self.new_app(), script, "POST", route, json=body, headers=headers)

    def send(self, app, script, method, url, **request):
        self._script = script or [first([5], finish_reason="length")]

        async def call():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
                return await http.request(method, url, **request)

        reply = asyncio.run(call())
        assert not self.open
        return reply

    def sent(self, **fields):
        """The request that reaches the engine."""
        assert self.post(**fields).status_code == 200
        return self.requests[-1]

    def add(self, requests, grammar, listener, budget):
        self.requests += requests
        self.grammar, self.budget = grammar, budget
        if grammar:
            listener.on_compiled(None)
        for request in requests:
            self.open.add(request.id)
            for output in self._script:
                asyncio.get_running_loop().call_soon(
                    listener.on_output, dataclasses.replace(output, request_id=request.id)
                )

    async def reset_prefix_cache(self):
        return self.tiers_left

    async def sleep(self):
        pass

    def abort(self, request_id, index=None):
        self.aborts.append(index)

    def remove_listener(self, request_id):
        self.open.remove(request_id)
