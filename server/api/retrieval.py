"""/v1/embeddings, /v1/rerank and /v1/score. Each input is a request to the engine, which batches all calls' inputs."""
# ruff: noqa: RUF012 (pydantic copies a field's default)

import asyncio
import base64
import time
from collections.abc import Callable, Iterable
from itertools import cycle
from typing import Annotated, Any, Literal, cast
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, StrictInt, model_validator
from starlette.responses import Response

from spillgate.engine.api import Request, SamplingParams
from spillgate.engine.errors import RequestError, suggestion
from spillgate.server.api import chat
from spillgate.server.api.adapters import adapter_for
from spillgate.server.api.bodies import ChatBody
from spillgate.server.api.errors import ApiError
from spillgate.server.api.fields import Body, Int64, List, must_be
from spillgate.server.api.prepare import check_policy
from spillgate.server.api.replies import Json, whole_response
from spillgate.server.serving.admission import MAX_CHOICES
from spillgate.server.serving.generation import Delta, Generation, TextRules
from spillgate.server.serving.service import Service
from spillgate.server.text.inputs import Cut, Input

MAX_TOKENS = 2**22  # in all the inputs of one call
MAX_CHARACTERS = 2**25  # the same, where a query or an instruction counts again with each document
_NO_TOKENS = SamplingParams(max_tokens=0)
_USES = {
    "generate": "generates text. Embeddings and reranking need a model made for them, or --runner pooling",
    "embed": "makes embeddings. Use /v1/embeddings, /v1/rerank or /v1/score",
    "score": "is a reranker. Use /v1/rerank or /v1/score",
}

Rows = NDArray[np.float32]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Text = Annotated[str, BeforeValidator(lambda given: given.get("text") if isinstance(given, dict) else given)]
Texts = Annotated[
    Annotated[List[Text], Field(min_length=1, max_length=MAX_CHOICES)],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    must_be(f"a string, or a list of 1 to {MAX_CHOICES} strings"),
]


class PoolingBody(Body):
    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    priority: Int64 = 0
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    request_id: Annotated[str, Field(max_length=256)] | None = None

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        names = {"normalize": "use_activation", "activation": "use_activation", "items": "documents"}
        names |= {"text_1": "queries", "data_1": "queries", "text_2": "documents", "data_2": "documents"}
        return {ours: given[theirs] for theirs, ours in names.items() if theirs in given} | given


class EmbeddingBody(PoolingBody):
    unsupported = {"embed_dtype": ["float32"], "endianness": ["native", "little"], "chat_template": []}

    input: Annotated[
        str | List[StrictInt] | List[str] | List[List[StrictInt]] | None,
        must_be("a string, a list of token ids, or a list of either"),
    ] = None
    messages: List[Any] | None = None
    add_generation_prompt: bool = False
    add_special_tokens: bool | None = None
    prompt_name: Annotated[str, Field(max_length=256)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None

    @property
    def inputs(self) -> list[str | list[int]]:
        is_single = isinstance(self.input, str) or not self.input or isinstance(self.input[0], int)
        return cast(list[str | list[int]], [self.input or ""] if is_single else self.input)

    @model_validator(mode="after")
    def _check_inputs(self) -> "EmbeddingBody":
        if (self.input is None) == (self.messages is None):
            raise RequestError("input", "Give either input or messages.")
        if self.input == [] or len(self.inputs) > MAX_CHOICES:
            raise RequestError("input", f"input must hold 1 to {MAX_CHOICES} texts")
        return self


class PairsBody(PoolingBody):
    unsupported = {"chat_template_kwargs": [{}], "rank_fields": [[], ["text"]]}

    documents: Texts
    instruction: str | None = None
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0


class ScoreBody(PairsBody):
    queries: Texts


class RerankBody(PairsBody):
    query: Annotated[Text, must_be("a string")]
    top_n: Count = 0
    return_documents: bool = True


def tasks_for(body: Body) -> list[str]:
    """Those of the models that can answer it, the best first."""
    if not isinstance(body, PoolingBody):
        return ["generate"]
    return ["embed"] if isinstance(body, EmbeddingBody) else ["score", "embed"]


def require_task(service: Service, body: Body) -> None:
    """It is a 404, as clients probe for these routes and fall back."""
    if service.info.task not in tasks_for(body):
        raise ApiError(404, f"This route is not for this model, which {_USES[service.info.task]}.", code="wrong_task")


async def embed(service: Service, body: EmbeddingBody) -> Response:
    size = _dimensions(service, body.dimensions)

    def inputs() -> Iterable[Input]:
        cut, longest = _cut(service, body), service.info.max_model_len
        if body.messages is not None:
            as_chat = ChatBody.model_validate(body.model_dump(include={"messages", "add_generation_prompt"}))
            text, _ = chat.render(service, as_chat)
            yield service.inputs.of_chat(text, longest, cut, bool(body.add_special_tokens))
            return
        prompt = _prompt(service, body.prompt_name)
        for each in body.inputs:
            if isinstance(each, str):
                yield service.inputs.encode([each], prompt, longest, cut, body.add_special_tokens is not False)
            else:
                yield Input(cut.of(each) if cut else each)

    def reply(rows: Rows) -> Json:
        rows = _unit(rows[:, :size]) if _uses_activation(service, body) else rows[:, :size]
        in_base64 = body.encoding_format == "base64"
        vectors = (
            [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows] if in_base64 else rows.tolist()
        )
        return _listing("embedding", vectors)

    return await _respond(service, body, "embd", "input" if body.messages is None else "messages", inputs, reply)


async def score(service: Service, body: ScoreBody) -> Response:
    if len(body.queries) not in (1, len(body.documents)):
        raise RequestError("queries", "Give one query, or as many as there are documents.")
    return await _score(service, body, "score", body.queries, lambda scores: _listing("score", scores))


async def rerank(service: Service, body: RerankBody) -> Response:
    def reply(scores: list[float]) -> Json:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best]
        for each in results if body.return_documents else ():
            each["document"] = {"text": body.documents[each["index"]]}
        return {"results": results}

    return await _score(service, body, "rerank", [body.query], reply)


async def _score(
    service: Service, body: PairsBody, kind: str, queries: list[str], reply: Callable[[list[float]], Json]
) -> Response:
    """A reranker reads each pair. An embedder reads each text, and a score is a cosine."""
    in_pairs = service.info.task == "score"
    if body.instruction is not None and not (in_pairs and service.inputs.takes_instruction):
        raise RequestError("instruction", "This model takes no instruction. Put it in the query.")
    prompt = _prompt(service, None) if body.instruction is None else body.instruction

    def inputs() -> Iterable[Input]:
        cut, longest = _cut(service, body), service.info.max_model_len

        def clipped(texts: list[str], most: int) -> list[str]:
            return [service.inputs.clip(text, most) for text in texts] if 0 < most <= longest else texts

        firsts, seconds = clipped(queries, body.max_tokens_per_query), clipped(body.documents, body.max_tokens_per_doc)
        groups = list(zip(cycle(firsts), seconds) if in_pairs else zip(firsts + seconds))
        if sum(len(prompt) + sum(map(len, texts)) for texts in groups) > MAX_CHARACTERS:
            raise RequestError("documents", f"The pairs of one call may hold at most {MAX_CHARACTERS:,} characters.")
        return (service.inputs.encode(texts, prompt, longest, cut, True) for texts in groups)

    def scores(rows: Rows) -> Json:
        if not in_pairs:
            units = _unit(rows[:, : _dimensions(service, None)])
            return reply((units[: len(queries)] * units[len(queries) :]).sum(1).tolist())
        logits = rows[:, 0].astype(float)
        return reply((np.exp(-np.logaddexp(0, -logits)) if _uses_activation(service, body) else logits).tolist())

    return await _respond(service, body, kind, "documents", inputs, scores)


async def _respond(
    service: Service,
    body: PoolingBody,
    kind: str,
    param: str,
    inputs: Callable[[], Iterable[Input]],
    reply: Callable[[Rows], Json],
) -> Response:
    def prepare(arrived_at: float) -> Generation:
        requests, total = [], 0
        for index, each in enumerate(inputs()):
            requests.append(_request(service, body, param, index, each))
            if (total := total + len(each.tokens)) > MAX_TOKENS:
                raise RequestError(param, f"One call may hold at most {MAX_TOKENS:,} tokens.")
        return Generation(service, requests, TextRules(), arrived_at)

    def build(choices: list[Delta]) -> Json:
        rows = np.frombuffer(b"".join(choice.pooled for choice in choices), np.float32).reshape(len(choices), -1)
        tokens, cached = generation.usage.prompt_tokens, generation.usage.cached_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
        return {"id": f"{kind}-{body.request_id}", "model": body.model, **reply(rows), "usage": usage}

    generation = await asyncio.to_thread(prepare, time.monotonic())
    return whole_response(generation, build)


def _request(service: Service, body: PoolingBody, param: str, index: int, given: Input) -> Request:
    if len(given.tokens) > (longest := service.info.max_model_len):
        raise RequestError(
            param,
            f"This model's maximum context length is {longest} tokens, but input {index} has {len(given.tokens)} or "
            'more. Shorten it, or send "truncate_prompt_tokens": -1.',
        )
    request = Request(
        id=uuid4().hex,
        prompt=given.tokens,
        second_segment=given.second_segment,
        sampling=_NO_TOKENS,
        priority=body.priority,
        cache_salt=body.cache_salt,
        adapter=adapter_for(service, body.model),
    )
    try:
        service.info.check(request)
    except RequestError as error:
        raise RequestError(param, str(error).replace("prompt", f"input {index}", 1)) from None
    check_policy(service.config, request)
    return request


def _cut(service: Service, body: PoolingBody) -> Cut | None:
    asked, longest = body.truncate_prompt_tokens, service.info.max_model_len
    if asked == 0:
        raise RequestError("truncate_prompt_tokens", "truncate_prompt_tokens must be positive, or -1")
    return None if asked is None else Cut(longest if asked < 0 else min(asked, longest), body.truncation_side)


def _prompt(service: Service, name: str | None) -> str:
    recipe = service.inputs.recipe
    if name is not None and name not in recipe.prompts:
        hint = suggestion(name, recipe.prompts) or f"; it has {', '.join(recipe.prompts) or 'none'}"
        raise RequestError("prompt_name", f"The model has no prompt named {name!r}{hint}")
    return recipe.default_prompt if name is None else recipe.prompts[name]


def _dimensions(service: Service, asked: int | None) -> int:
    recipe, whole = service.inputs.recipe, service.inputs.recipe.size
    if asked is None or asked in (whole, recipe.dimensions):
        return asked or recipe.dimensions or whole
    if asked > whole or (recipe.cuts is not None and asked not in recipe.cuts):
        allowed = f"at most {whole}" if recipe.cuts is None else " or ".join(map(str, sorted({*recipe.cuts, whole})))
        why = "" if recipe.cuts != () else ": config.json lacks is_matryoshka, so shorter vectors would rank badly"
        raise RequestError("dimensions", f"dimensions must be {allowed} for this model{why}.")
    return asked


def _uses_activation(service: Service, body: PoolingBody) -> bool:
    return service.inputs.recipe.use_activation if body.use_activation is None else body.use_activation


def _unit(rows: Rows) -> Rows:
    return cast(Rows, rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))


def _listing(kind: str, values: list[Any]) -> Json:
    data = [{"index": index, "object": kind, kind: value} for index, value in enumerate(values)]
    return {"object": "list", "created": int(time.time()), "data": data}
