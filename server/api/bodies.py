"""Request bodies. Types are checked here; the ranges of sampling fields are the engine's to check."""
# ruff: noqa: RUF012 (pydantic copies a field's default)

from difflib import get_close_matches
from functools import cached_property
from itertools import islice
from typing import Annotated, Any, Literal, cast
from uuid import uuid4

from pydantic import BeforeValidator, Field, StrictInt, model_validator
from pydantic.json_schema import SkipJsonSchema

from spillgate.engine.api import RemoteHold
from spillgate.engine.errors import RequestError
from spillgate.kernels.limits import MAX_LOGPROBS
from spillgate.server.api.fields import Body, Int64, List, must_be
from spillgate.server.api.output_formats import ANY_OBJECT, Choices, ResponseFormat, Schema, StructuredOutputs
from spillgate.server.api.spellings import CONSTRAINT_SYNONYMS, SYNONYMS, UNSUPPORTED
from spillgate.server.serving.admission import MAX_CHOICES

MAX_REPEATED_TOKENS = 2**22  # of prompts, repeated in each further choice
MAX_MESSAGES = 2**14
MAX_TOOLS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024

LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
BadWord = Annotated[str, Field(max_length=128)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class TransferParams(Body):
    do_remote_decode: bool = False  # keep the prompts' pages for another server
    do_remote_prefill: bool = False  # another has kept them, as the other fields say
    remote_host: Annotated[str, Field(max_length=256)] = ""
    remote_port: Annotated[int, Field(ge=0, le=65535)] = 0
    remote_request_id: Annotated[str, Field(max_length=256)] = ""

    @cached_property
    def hold(self) -> str | None:
        """One name for all the prompts of a call. Only the caller learns it, so nobody else can end the hold."""
        return uuid4().hex if self.do_remote_decode else None

    @property
    def pull(self) -> RemoteHold | None:
        hold = RemoteHold(host=self.remote_host, port=self.remote_port, name=self.remote_request_id)
        return hold if self.do_remote_prefill else None

    @model_validator(mode="after")
    def _check_peer(self) -> "TransferParams":
        if self.do_remote_prefill and not (self.remote_host and self.remote_port and self.remote_request_id):
            raise ValueError("do_remote_prefill needs remote_host, remote_port and remote_request_id")
        return self


class GenerationBody(Body):
    """The fields that chat and completions share. A sampling field left at None takes the model's default."""

    unsupported = UNSUPPORTED

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    max_tokens: Annotated[Int64, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[Int64, Field(ge=0)] | None = None
    cuts_max_tokens: SkipJsonSchema[bool] = False  # to the context that remains, instead of refusing them
    min_tokens: Int64 | None = None
    temperature: float | None = None
    top_k: Int64 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float] | None, must_be("an object that maps token ids to numbers")] = None
    allowed_token_ids: List[StrictInt] | None = None
    bad_words: Annotated[List[BadWord], Field(max_length=MAX_BAD_WORDS)] = []
    seed: Int64 | None = None
    watermarking: bool = True

    stop: Annotated[
        StopString | Annotated[List[StopString], Field(max_length=MAX_STOP_STRINGS)],
        must_be(f"a string or a list of up to {MAX_STOP_STRINGS}, each of up to {MAX_STOP_LENGTH} characters"),
    ] = []
    stop_token_ids: List[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    prompt_logprobs: LogprobCount | None = None
    return_token_ids: bool = False
    return_sampling_mask: bool = False
    return_tokens_as_token_ids: bool = False
    priority: Int64 = 0
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    request_id: Annotated[str, Field(max_length=256)] | None = None
    kv_transfer_params: TransferParams | None = None

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        cls._refuse_misspellings(given)
        if given.get("format") == "json":  # Ollama's
            given["format"] = ANY_OBJECT
        for theirs, ours in CONSTRAINT_SYNONYMS.items():
            is_stated = theirs in given and (given[theirs] != "" or theirs == "regex")  # some always send an empty one
            if is_stated and given.setdefault(ours, given[theirs]) != given[theirs]:
                raise RequestError(theirs, f"{theirs} cannot be combined with {ours}")
        return {ours: given[theirs] for theirs, ours in SYNONYMS.items() if given.get(theirs, -1) != -1} | given

    @classmethod
    def _refuse_misspellings(cls, given: dict[str, Any]) -> None:
        """Clients send many keys of their own, which are ignored. One that is nearly ours was meant to do something."""
        known = cls.model_fields.keys() | cls.unsupported.keys() | SYNONYMS.keys() | CONSTRAINT_SYNONYMS.keys()
        for key in islice((key for key in given if key not in known and len(key) < 40), 64):
            if nearest := get_close_matches(key.lower(), cls.model_fields, 1, cutoff=0.92):
                raise RequestError(nearest[0], f"{key} is no field; did you mean {nearest[0]}?")

    @model_validator(mode="after")
    def _check_combinations(self) -> "GenerationBody":
        if self.kv_transfer_params and self.kv_transfer_params.do_remote_decode:
            if self.stream:
                raise RequestError("kv_transfer_params", "do_remote_decode cannot be combined with stream")
            self.min_tokens = 0  # vllm-router sets 1, which a grammar would refuse, and then drops the token
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs", "prompt_logprobs cannot be combined with stream")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens", "truncate_prompt_tokens must be positive, or -1")
        return self


class CompletionBody(GenerationBody):
    unsupported = UNSUPPORTED | {"tools": [[]], "documents": [[]], "thinking_token_budget": []}

    prompt: Annotated[
        str | List[StrictInt] | List[str] | List[List[StrictInt]],
        must_be("a string, a list of token ids, or a list of either"),
    ]
    echo: bool = False
    logprobs: LogprobCount | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], [self.prompt] if is_single else self.prompt)


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str  # its `detail` changes nothing: the processor decides


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)]


class FunctionCall(Body):
    name: str
    arguments: Annotated[str | dict[str, Any], must_be("a JSON string or an object")] = ""


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    unsupported = {"function_call": [], "audio": [], "images": [[]], "prefix": [False], "partial": [False]}

    role: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]  # a template may have roles of its own
    content: Annotated[
        str | List[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None,
        must_be("a string, or a list of text and image_url parts"),
    ] = None
    name: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _check_content(self) -> "Message":
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ValueError(f"a {self.role} message must have content")
        return self


class Function(Body):
    unsupported = {"input_schema": []}

    name: Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(default=None, exclude=True)  # it is for the grammar, and not for the prompt


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    """Only these may be called. The prompt shows the others too, so that its cached prefix stays the same."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)]

    @cached_property
    def names(self) -> set[str]:
        return {tool.function.name for tool in self.tools}


class ChatBody(GenerationBody):
    unsupported = UNSUPPORTED | {"system": [""], "instructions": [""]}

    messages: Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    echo: Literal[False] = False

    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Tool,
        must_be('"auto", "none", "required", a function by name, or allowed_tools'),
    ] = "auto"
    allowed_tools: SkipJsonSchema[AllowedTools | None] = None  # a `tool_choice`, which then holds only its mode
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    add_special_tokens: bool = False  # the template writes its own
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    thinking_token_budget: Annotated[Int64, Field(ge=-1)] | None = None  # -1 is none
    documents: List[dict[str, Any]] | None = None

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Every provider has a switch of its own for thinking."""
        thinking, reasoning = (
            each if isinstance(each := given.get(key), dict) else {} for key in ("thinking", "reasoning")
        )
        switches = [given.get("enable_thinking"), given.get("think"), reasoning.get("enabled")]
        switches.append(thinking["type"] != "disabled" if "type" in thinking else None)
        switch, variables = (
            next((s for s in switches if isinstance(s, bool)), None),
            given.get("chat_template_kwargs", {}),
        )
        if switch is not None and isinstance(variables, dict):
            given["chat_template_kwargs"] = {"enable_thinking": switch} | variables
        if isinstance(choice := given.get("tool_choice"), dict) and choice.get("type") == "allowed_tools":
            allowed = choice.get("allowed_tools") or choice
            mode = allowed.get("mode") if isinstance(allowed, dict) else None
            given |= {"tool_choice": mode or "auto", "allowed_tools": allowed}
        else:
            given.pop("allowed_tools", None)
        budget = thinking.get("budget_tokens", reasoning.get("max_tokens", given.get("thinking_budget")))
        nested = {"reasoning_effort": reasoning.get("effort"), "thinking_token_budget": budget}
        given = nested | super().respelled(given)
        effort = given["reasoning_effort"]  # for DeepSeek-V4.1 it is a number
        return given | {"reasoning_effort": str(effort)} if type(effort) is int else given

    @property
    def callable_tools(self) -> list[Function]:
        functions = [tool.function for tool in self.tools if self.tool_choice != "none"]
        if isinstance(self.tool_choice, Tool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        if self.allowed_tools:
            return [function for function in functions if function.name in self.allowed_tools.names]
        return functions

    @model_validator(mode="after")
    def _check_chat_combinations(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        if self.allowed_tools and len({each.name for each in self.callable_tools}) < len(self.allowed_tools.names):
            raise RequestError("tool_choice", "tool_choice allows a function that is not among the tools")
        if self.tool_choice == "required" and not self.callable_tools:
            raise RequestError("tool_choice", "tool_choice requires a call, but there are no tools")
        if isinstance(self.tool_choice, Tool) and not self.callable_tools:
            raise RequestError("tool_choice", "tool_choice names a function that is not among the tools")
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message", "continue_final_message rules out add_generation_prompt")
        return self
