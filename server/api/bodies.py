"""Request bodies. Types are checked here; the ranges of sampling fields are the engine's to check."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast
from uuid import uuid4

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import from_json
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from spillgate.engine.api import RemoteHold
from spillgate.engine.errors import RequestError
from spillgate.kernels.limits import MAX_LOGPROBS

MAX_CHOICES = 4096  # prompts times n
MAX_REPEATED_VALUES = 2**22  # a prompt's tokens and scores, repeated in each further choice
MAX_MESSAGES = 2**14
MAX_TOOLS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

# Fields of other servers that would change the answer, each with the values at which it would not.
UNSUPPORTED: dict[str, list[Any]] = {
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "best_of": [1],
    "chat_template": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logits_processors": [[]],
    "lora_path": [],
    "modalities": [["text"]],
    "prompt_embeds": [],
    "stop_regex": [[]],
    "structural_tag": [],
    "suffix": [""],
    "thinking_token_budget": [],
    "truncation_side": ["left"],
    "use_beam_search": [False],
    "web_search_options": [],
}


def must_be(description: str) -> WrapValidator:
    """One plain message, in place of one for each member of a union or each key of a mapping."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # a million bad items make one error, not a million
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]  # what the channel to the engine can carry
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Choices = Annotated[List[str], Field(min_length=1)]
Schema = Annotated[
    dict[str, Any],
    BeforeValidator(lambda given: from_json(given) if isinstance(given, str) else given),
    must_be("a JSON Schema, as an object or as text"),
]


class Body(BaseModel):
    """Null means unset, and unknown keys are ignored."""

    unsupported: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.unsupported.items():
            if given.get(name) not in (None, *harmless):
                raise RequestError(name, f"{name} is not supported")
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    definition: Schema = Field(default={}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    unsupported = {"structural_tag": [], "whitespace_pattern": []}

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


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
    min_tokens: Int64 = 0
    temperature: float | None = None
    top_k: Int64 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float] | None, must_be("an object that maps token ids to numbers")] = None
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
    guided_json: Schema | None = Field(None, validation_alias=AliasChoices("guided_json", "json_schema"))
    guided_regex: str | None = Field(None, validation_alias=AliasChoices("guided_regex", "regex"))
    guided_choice: Choices | None = None
    guided_grammar: str | None = Field(None, validation_alias=AliasChoices("guided_grammar", "ebnf"))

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


class FunctionCall(Body):
    name: str
    arguments: Annotated[str | dict[str, Any], must_be("a JSON string or an object")] = ""


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | List[TextPart] | None, must_be("a string or a list of text parts; other parts are not supported")
    ] = None
    name: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _check_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message must have content")
        return self


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(GenerationBody):
    messages: Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    echo: Literal[False] = False

    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Tool, must_be('"auto", "none", "required", or a function by name')
    ] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    add_special_tokens: bool = False  # the template writes its own
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    documents: List[dict[str, Any]] | None = None

    @property
    def callable_tools(self) -> list[Function]:
        functions = [tool.function for tool in self.tools if self.tool_choice != "none"]
        if isinstance(self.tool_choice, Tool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return functions

    @model_validator(mode="after")
    def _check_chat_combinations(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        if self.tool_choice == "required" and not self.tools:
            raise RequestError("tool_choice", "tool_choice requires a call, but there are no tools")
        if isinstance(self.tool_choice, Tool) and not self.callable_tools:
            raise RequestError("tool_choice", "tool_choice names a function that is not among the tools")
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message", "continue_final_message rules out add_generation_prompt")
        return self
