"""A request's items and tools, as a chat."""
# ruff: noqa: RUF012 (pydantic copies a field's default)

from collections.abc import Hashable
from functools import cache, cached_property
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from spillgate.engine.errors import RequestError
from spillgate.server.api.bodies import MAX_MESSAGES, MAX_TOOLS, ChatBody, LogprobCount
from spillgate.server.api.fields import Body, List, must_be
from spillgate.server.api.output_formats import ResponseFormat
from spillgate.server.api.replies import Json
from spillgate.server.api.responses.store import Store
from spillgate.server.api.responses.tools import Callee, Toolbox, Tools
from spillgate.server.api.translated import OR_STRING, UNREADABLE, TranslatedBody, image_part, text_part, unpack_thought
from spillgate.server.api.uploads import MAX_BODY_BYTES


class Text(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    @classmethod
    def respelled(cls, given: Json) -> Json:
        kind = given.get("type")  # these two keep their text in a field of that name
        return {"type": "text", "text": given.get(kind)} if kind in ("refusal", "encrypted_content") else given


class Content(Text):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "input_image"]  # type: ignore[assignment]
    text: str = ""
    image_url: str = ""

    @model_validator(mode="after")
    def _check_filled(self) -> "Content":
        if (needed := "image_url" if self.type == "input_image" else "text") not in self.model_fields_set:
            raise ValueError(f"needs its {needed}; there are no stored files")
        return self

    def as_chat(self) -> Json:
        return image_part(self.image_url) if self.type == "input_image" else text_part(self.text)


class Result(Content):
    @classmethod
    def respelled(cls, given: Json) -> Json:
        is_stored = given.get("type") == "input_image" and "image_url" not in given
        return text_part(UNREADABLE) if is_stored or given.get("type") == "input_file" else given


class Item(Body):
    """Each kind uses some of the fields."""

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
        "web_search_call",
        "agent_message",
        "item_reference",
    ] = "message"
    id: str = Field(default="", exclude=True)
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Annotated[List[Content], OR_STRING] = []
    summary: List[Text] = []
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Annotated[str | dict[str, Any], must_be("a JSON string or an object")] = ""
    input: str = ""
    output: Annotated[List[Result], OR_STRING] = []
    tools: Tools = []

    @classmethod
    def respelled(cls, given: Json) -> Json:
        return given | {"type": "item_reference"} if given.keys() == {"id"} else given

    @property
    def text(self) -> str:
        said = "\n".join(part.text for part in [*self.content, *self.output])
        return said or unpack_thought(self.encrypted_content) or "\n".join(part.text for part in self.summary)

    @property
    def parts(self) -> str | list[Json]:
        parts = [*self.content, *self.output]
        return [part.as_chat() for part in parts] if any(part.image_url for part in parts) else self.text

    def as_call(self) -> Json:
        name = Callee(self.type.removesuffix("_call"), self.name, self.namespace).function
        arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
        return {"id": self.call_id, "function": {"name": name, "arguments": arguments}}


ITEMS = TypeAdapter(list[Item])


class _Output(msgspec.Struct):
    output: list[msgspec.Raw]


class ToolChoice(Body):
    """One tool, or with the type `allowed_tools` several."""

    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[List["ToolChoice"], Field(max_length=MAX_TOOLS)] = []

    def as_chat(self, toolbox: Toolbox) -> Json:
        if self.type != "allowed_tools":
            return {"function": {"name": Callee(self.type, self.name, self.namespace).function}}
        spaces = {each.name for each in self.tools if each.type == "namespace"}
        whole = [{"function": {"name": name}} for name, callee in toolbox.callees.items() if callee.namespace in spaces]
        kinds = {"function", "custom", *(callee.type for callee in toolbox.callees.values())}
        named = [each.as_chat(toolbox) for each in self.tools if each.type in kinds]
        return {"type": self.type, "mode": self.mode, "tools": whole + named}


class TextOptions(Body):
    format: ResponseFormat | None = None


class ResponsesBody(TranslatedBody):
    unsupported = {"background": [False], "conversation": [], "prompt": [], "truncation": ["disabled"]}

    input: Annotated[
        List[Item],
        Field(max_length=MAX_MESSAGES),
        BeforeValidator(lambda given: [{"content": given}] if isinstance(given, str) else given),
    ] = []
    previous_response_id: str | None = None
    store: bool = True
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Tools = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | ToolChoice,
        must_be('"auto", "none", "required", a tool by name, or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: List[str] = []
    top_logprobs: LogprobCount = 0
    metadata: dict[str, str] = {}

    def recalled_as_chat(self, store: Store, caller: Hashable) -> ChatBody:
        """The stored items that the request names are first put into its `input`."""
        earlier, size = [], 0

        @cache
        def output_of(name: str, param: str) -> list[msgspec.Raw]:
            return msgspec.json.decode(store.get(caller, name, param).response, type=_Output).output

        def counted(encoded: bytes) -> bytes:
            nonlocal size
            if (size := size + len(encoded)) > MAX_BODY_BYTES:
                raise RequestError("input", f"A request may name at most {MAX_BODY_BYTES // 2**20} MiB of items.")
            return encoded

        def named(item_id: str) -> Item:
            name, _, place = item_id.partition("_")[2].partition("_")
            output = output_of(f"resp_{name}", "input")
            if not (place.isdecimal() and len(place) < 9 and int(place) < len(output)):
                raise RequestError("input", f"There is no item `{item_id[:64]}`.")
            return Item.model_validate_json(counted(bytes(output[int(place)])))

        if name := self.previous_response_id:
            earlier = ITEMS.validate_json(counted(store.get(caller, name, "previous_response_id").items))
            earlier += ITEMS.validate_json(counted(msgspec.json.encode(output_of(name, "previous_response_id"))))
        self.input = earlier + [named(item.id) if item.type == "item_reference" else item for item in self.input]
        if not self.input:
            raise RequestError("input", "input must hold at least one item")
        return self.as_chat()

    @cached_property
    def toolbox(self) -> Toolbox:
        toolbox = Toolbox()
        can_search = any(tool.type == "tool_search" and not tool.is_left_out for tool in self.tools)
        toolbox.add(self.tools, defers=can_search)
        for item in self.input:
            toolbox.add(item.tools)
        return toolbox

    def translated(self) -> Json:
        choice, form = self.tool_choice, self.text.format
        return {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": list(self.toolbox.functions.values()),
            "tool_choice": choice if isinstance(choice, str) else choice.as_chat(self.toolbox),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": form if form and form.enforced is not None else None,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
        }

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if item.type == "tool_search_output":
                found = ", ".join(Toolbox().add(item.tools)) or "none"
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": f"Tools found: {found}"})
            elif item.type.endswith("_output"):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.parts})
            elif item.type in ("message", "agent_message") and item.role != "assistant":
                messages.append({"role": item.role, "content": item.parts})
            elif item.type not in ("additional_tools", "web_search_call"):
                # An assistant's reasoning, text and calls are separate items here, and one turn in a chat.
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
                if item.type.endswith("_call"):
                    messages[-1]["tool_calls"].append(item.as_call())
                else:
                    messages[-1]["reasoning" if item.type == "reasoning" else "content"].append(item.text)
        for turn in messages:
            if turn["role"] == "assistant":
                turn |= {key: "".join(turn[key]) for key in ("content", "reasoning")}
        return messages
