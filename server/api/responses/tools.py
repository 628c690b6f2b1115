"""Tools of several kinds, some in namespaces. A model knows only functions, so each becomes one."""
# ruff: noqa: RUF012 (pydantic copies a field's default)

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from spillgate.engine.errors import RequestError
from spillgate.server.api.bodies import MAX_TOOLS
from spillgate.server.api.fields import Body, List
from spillgate.server.api.replies import Json
from spillgate.server.api.translated import is_hosted


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Tool(Body):
    """Each kind uses some of the fields. The reply repeats them, and any others."""

    model_config = ConfigDict(extra="allow")
    unsupported = {"input_schema": []}

    type: str
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    defer_loading: bool = False
    execution: Literal["server", "client"] = "server"
    tools: "Tools" = []

    @property
    def is_left_out(self) -> bool:
        return is_hosted(self.type) and self.execution == "server"

    def shown(self) -> Json:
        required = {"function": {"description", "parameters", "strict"}, "namespace": {"description"}}
        return self.model_dump(include=required.get(self.type, set())) | self.model_dump(exclude_unset=True)

    def as_function(self) -> Json:
        if self.type != "custom":
            return {"description": self.description or None, "parameters": self.parameters, "strict": self.strict}
        text, form = {"type": "string", "description": "The tool's whole input, as plain text."}, self.format
        if form and form.type == "grammar" and form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition})$"
        elif form and form.type == "grammar":
            text["description"] += f" It must match this Lark grammar:\n{form.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return {"description": self.description or None, "parameters": schema, "strict": "pattern" in text}


Tools = Annotated[List[Tool], Field(max_length=MAX_TOOLS)]


class Callee(NamedTuple):
    """What the client calls a tool."""

    type: str
    name: str
    namespace: str = ""

    @property
    def function(self) -> str:
        """What the model calls it."""
        if self.namespace in ("", "functions"):
            return self.name or self.type
        return f"{self.namespace.rstrip('_')}__{self.name}"


class Toolbox:
    def __init__(self) -> None:
        self.callees: dict[str, Callee] = {}  # both by the model's name
        self.functions: dict[str, Json] = {}

    def add(self, tools: Iterable[Tool], *, defers: bool = False, namespace: Tool | None = None) -> list[str]:
        """Returns the functions' names. With `defers`, leaves out those that the model can look up."""
        names = []
        for tool in tools:
            if tool.is_left_out or (defers and tool.defer_loading):
                continue
            if tool.type == "namespace" and not namespace:
                names += self.add(tool.tools, defers=defers, namespace=tool)
            elif tool.type == "tool_search" or (tool.type in ("function", "custom") and tool.name):
                names.append(self._add_one(tool, namespace))
            elif tool.type in ("function", "custom"):
                raise RequestError("tools", f"A {tool.type} tool needs a name.")
            else:
                raise RequestError("tools", f"The tool type `{tool.type[:64]}` is not supported. Offer a function.")
        return names

    def _add_one(self, tool: Tool, namespace: Tool | None) -> str:
        callee, function = Callee(tool.type, tool.name, namespace.name if namespace else ""), tool.as_function()
        if self.callees.setdefault(name := callee.function, callee) != callee:
            raise RequestError("tools", f"Two tools would have the name `{name[:256]}`.")
        if len(self.callees) > MAX_TOOLS:
            raise RequestError("tools", f"There may be at most {MAX_TOOLS} tools, with those in namespaces.")
        if namespace and namespace.description and tool is namespace.tools[0]:  # once, as it may be long
            function["description"] = f"{namespace.description}\n\n{tool.description}".strip()
        self.functions[name] = {"function": {"name": name} | function}
        return name
