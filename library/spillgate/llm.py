"""vLLM's `LLM`, over the server's own path from a request's body to its text."""

import asyncio
import itertools
import json
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Self, TypeVar
from uuid import uuid4

from tqdm.auto import tqdm

from spillgate.arguments import EngineArgs, read_keywords
from spillgate.engine.api import Adapter
from spillgate.engine.checkpoints import hub
from spillgate.engine.errors import RequestError, StartupError
from spillgate.inputs import (
    Json,
    LoRARequest,
    Prompt,
    as_json,
    for_each,
    read_prompt,
    read_tokenization,
    several,
    validated,
)
from spillgate.outputs import EmbeddingOutput, PoolingRequestOutput, RequestOutput, ScoringOutput, from_generation
from spillgate.sampling_params import PoolingParams, SamplingParams
from spillgate.server.api import chat, completions
from spillgate.server.api.bodies import ChatBody, CompletionBody
from spillgate.server.embedded import Embedded
from spillgate.server.serving.generation import Generation, GenerationFailed
from spillgate.server.text.loading import load_text_tools
from spillgate.server.text.tokenizer import decode_pieces

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
T = TypeVar("T")


class LLM:
    """A loaded model. Its process ends with `close`, with the last reference to it, or with the program."""

    def __init__(self, model: str, **settings: Any) -> None:
        """`settings` are the flags of `spillgate serve`, with _ for -."""
        self._server = Embedded(read_keywords({"model": model, "seed": 0} | settings))
        self._service, self._ids = self._server.service, itertools.count()
        self.close = weakref.finalize(self, self._server.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**asdict(engine_args))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Json | None = None,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in their order. No prompt runs unless all are valid."""
        given = [read_prompt(each) | read_tokenization(tokenization_kwargs) for each in several(prompts, int)]

        async def prepare(given: Json) -> Generation:
            body = validated(CompletionBody, given)
            return (await asyncio.to_thread(completions.prepare, self._service, body, time.monotonic()))[0]

        outputs = self._complete(prepare, self._adapted(given, lora_request), sampling_params, priority, use_tqdm)
        for output, each in zip(outputs, given, strict=True):
            output.prompt = each["prompt"] if isinstance(each["prompt"], str) else None
        return outputs

    def chat(
        self,
        messages: Sequence[Json] | Sequence[Sequence[Json]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[Json] | None = None,
        chat_template_kwargs: Json | None = None,
        tokenization_kwargs: Json | None = None,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """The same for a conversation, or several. A reply's text is as the model wrote it, with thoughts and calls."""
        service = self._service
        if chat_template:
            service = replace(
                service, template=load_text_tools(replace(service.config, chat_template=chat_template))[1]
            )
        shared = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            **read_tokenization(tokenization_kwargs),
        }

        async def prepare(given: Json) -> Generation:
            count = given["logprobs"]
            given |= {"logprobs": count is not None, "top_logprobs": count}
            return await chat.prepare(service, validated(ChatBody, given))

        given = [shared | {"messages": each} for each in several(messages, Mapping)]
        outputs = self._complete(prepare, self._adapted(given, lora_request), sampling_params, priority, use_tqdm)
        for output in outputs:
            output.prompt = "".join(
                decode_pieces(service.tokenizer, output.prompt_token_ids, skip_special_tokens=False)
            )
        return outputs

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Json | None = None,
        lora_request: Loras = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        given = [read_prompt(each) for each in several(prompts, int)]
        bodies = [{"input": each.pop("prompt")} | each for each in given]
        bodies = self._adapted(bodies, lora_request)
        return self._pool("embeddings", EmbeddingOutput, bodies, pooling_params, tokenization_kwargs, use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Json | None = None,
        lora_request: Loras = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Each document against the one query, or against its own."""
        firsts, seconds = several(queries, int), several(documents, int)
        firsts = for_each("queries", firsts * len(seconds) if len(firsts) == 1 else firsts, len(seconds))
        bodies = [{"queries": [query], "documents": [text]} for query, text in zip(firsts, seconds, strict=True)]
        bodies = self._adapted(bodies, lora_request)
        return self._pool("score", ScoringOutput, bodies, pooling_params, tokenization_kwargs, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """With the values of the model's generation_config.json."""
        defaults: Json = self._service.info.sampling_defaults
        return SamplingParams(**defaults)

    def get_tokenizer(self) -> Any:
        """transformers' own, for `apply_chat_template` and the like."""
        return self._tokenizer

    def reset_prefix_cache(self) -> bool:
        """Returns whether every tier is empty."""
        return not self._server.run(self._service.engine.reset_prefix_cache())

    def sleep(self, level: int = 1) -> None:
        """Give the device's memory back, until `wake_up` or the next prompt. vLLM's two levels are one here."""
        self._server.run(self._service.sleep.begin())

    def wake_up(self) -> None:
        async def wake() -> None:
            async with self._service.sleep.kept_awake():
                pass

        self._server.run(wake())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        config = self._service.config
        folder = hub.fetch(config.tokenizer_source, hub.TOKENIZER_FILES)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)

    def _adapted(self, bodies: list[Json], lora_request: Loras) -> list[Json]:
        """Each adapter becomes a model of the server's, which its bodies ask for."""
        loras, service = for_each("lora_request", lora_request, len(bodies)), self._service
        if not all(isinstance(each, LoRARequest | None) for each in loras):
            raise RequestError("lora_request", "lora_request must be a spillgate.LoRARequest, or a list of them")
        names = {each: repr((each.lora_name, each.lora_int_id, str(each.lora_path))) for each in loras if each}
        for lora, name in names.items():
            if not service.info.takes_adapters:
                raise RequestError("lora_request", "lora_request needs an LLM with enable_lora=True")
            if lora.load_inplace or name not in service.adapters:
                try:
                    folder = hub.fetch_adapter(str(lora.lora_path), service.config.source)
                except StartupError as error:
                    raise RequestError(
                        "lora_request", f"The adapter {lora.lora_name} cannot be used: {error}."
                    ) from None
                service.adapters[name] = Adapter(lora.lora_name, str(folder), uuid4().hex)
        return [body | {"model": names[lora]} if lora else body for body, lora in zip(bodies, loras, strict=True)]

    def _complete(
        self,
        prepare: Callable[[Json], Awaitable[Generation]],
        prompts: list[Json],
        sampling_params: Params,
        priority: int | Sequence[int] | None,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        if self._service.info.task != "generate":
            raise RequestError("model", "This model generates no text. Use `embed` or `score`.")
        sampling_params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params = for_each("sampling_params", sampling_params, len(prompts))
        priorities = for_each("priority", priority, len(prompts))
        if not all(isinstance(each, SamplingParams) for each in params):
            raise RequestError(
                "sampling_params", "sampling_params must be a spillgate.SamplingParams, or a list of them"
            )
        ids = [str(next(self._ids)) for _ in prompts]
        generations: list[Generation] = []
        outputs: dict[int, RequestOutput] = {}

        async def run(at: int) -> None:
            with _blamed(at, len(prompts)), generations[at] as generation:
                outputs[at] = from_generation(ids[at], generation, await generation.collect(), params[at].detokenize)
            bar.update()

        async def run_all() -> None:
            for at, prompt in enumerate(prompts):
                with _blamed(at, len(prompts)):
                    generations.append(await prepare(_fields(params[at]) | prompt | {"priority": priorities[at]}))
            async with self._service.sleep.kept_awake():
                await self._server.map(run, _order(generations, params))

        with tqdm(total=len(prompts), unit="prompt", smoothing=0, disable=not use_tqdm) as bar:
            self._server.run(run_all())
        return [outputs[at] for at in range(len(prompts))]

    def _pool(
        self,
        route: str,
        kind: Callable[[Any], T],
        bodies: list[Json],
        params: PoolingParams | None,
        tokenization: Json | None,
        use_tqdm: bool,
    ) -> list[PoolingRequestOutput[T]]:
        """The routes' replies hold all that is wanted here."""
        shared = vars(params or PoolingParams()) | read_tokenization(tokenization)
        ids, outputs = [str(next(self._ids)) for _ in bodies], dict[int, PoolingRequestOutput[T]]()

        async def run(at: int) -> None:
            with _blamed(at, len(bodies)):
                status, reply = await self._server.ask(f"/v1/{route}", as_json(shared | bodies[at]))
                if status != 200:
                    error = json.loads(reply)["error"]
                    if status >= 500:
                        raise GenerationFailed(error["message"])
                    raise RequestError(error["param"] or "model", error["message"])
            (result,) = json.loads(reply)["data"]
            outputs[at] = PoolingRequestOutput(ids[at], kind(result[result["object"]]))
            bar.update()

        with tqdm(total=len(bodies), unit="prompt", smoothing=0, disable=not use_tqdm) as bar:
            self._server.run(self._server.map(run, range(len(bodies))))
        return [outputs[at] for at in range(len(bodies))]


def _order(generations: list[Generation], params: list[SamplingParams]) -> list[int]:
    """By shared prefix. But each grammar's first use leads, as only the engine can tell that it is at fault."""
    grammars = {repr(each.structured_outputs): at for at, each in enumerate(params) if each.structured_outputs}
    leaders, requests = set(grammars.values()), [each.requests[0] for each in generations]
    return sorted(range(len(params)), key=lambda at: (at not in leaders, requests[at].priority, requests[at].prompt))


def _fields(params: SamplingParams) -> Json:
    """As in vLLM's library, a reply that would outgrow the context ends there."""
    given = vars(params) | {"cuts_max_tokens": True}
    del given["detokenize"], given["spaces_between_special_tokens"]
    return given | {"max_tokens": 2**62} if params.max_tokens is None else given


@contextmanager
def _blamed(at: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(error.param, f"Prompt {at}: {error}" if count > 1 else str(error)) from None
