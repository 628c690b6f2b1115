"""Small conversations, whose renderings show what a chat template wants and what it leaves out."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, Literal

from spillgate.engine.errors import RequestError
from spillgate.server.text.template import ChatTemplate, Turn

# Words that no template has. Each pair is in alphabetical order.
QUESTION, ANSWER, THOUGHT, RESULT = "zquestion", "zanswer", "zthought", "zresult"
NAMES, KEYS, VALUES = ("ztoola", "ztoolb"), ("zkeya", "zkeyb"), ("zvaluea", "zvalueb")
PAIR = dict(zip(KEYS, VALUES, strict=True))
CALL_IDS = "zcallidaa", "zcallidbb"  # Mistral's templates refuse any id but nine letters and digits
EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"

THOUGHT_KEYS = "reasoning_content", "reasoning", "thinking", "tool_plan"
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "."} for key in KEYS}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": ".", "parameters": _PARAMETERS | {"required": []}}}
    for name in NAMES
]


def assistant(content: str | None, thought: str = "") -> Turn:
    """Every family has a key of its own for the thought."""
    return {"role": "assistant", "content": content} | dict.fromkeys(THOUGHT_KEYS if thought else (), thought)


class Probes:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def after_question(self, *turns: Turn, thinks: bool = False, **variables: Any) -> str:
        """What follows the user's words: these turns, or else the start of a reply. Empty if they are refused."""
        text = self._rendered(turns, variables | switches(thinks)).partition(QUESTION)[2]
        return re.sub(r"^ ?/\w+", "", text)  # a switch such as /nothink counts as the user's

    def calling(self, arguments: Sequence[dict[str, Any]], thought: str = "") -> str:
        """A turn with a call for each of `arguments`."""
        if self._call_form is None:
            return ""
        ids = [f"functions.{name}:{n}" for n, name in enumerate(NAMES)] if self.ids == "named" else CALL_IDS
        return self.after_question(_turn(arguments, *self._call_form, ids, thought), thinks=bool(thought))

    @cached_property
    def shows_tools(self) -> bool:
        return NAMES[0] in self._rendered([], {})

    def reads(self, *keys: str) -> bool:
        """One that prints whole messages shows all of their keys, but says nothing of its model."""
        return any(key in self._template.source for key in keys)

    @property
    def shows_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return not self.shows_calls or self.calling([PAIR, PAIR]).count(VALUES[0]) > 1

    @cached_property
    def shows_results(self) -> bool:
        call = _turn([PAIR], *self._call_form, CALL_IDS) if self._call_form else assistant(ANSWER)
        result = {"role": "tool", "content": RESULT, "tool_call_id": CALL_IDS[0], "name": NAMES[0]}
        return (self.shows_tools or self.shows_calls) and RESULT in self.after_question(call, result)

    @property
    def wants_arguments_as_text(self) -> bool:
        return self._call_form is not None and self._call_form[0]

    @property
    def wants_null_content(self) -> bool:
        """Or it shows no calls."""
        return self._call_form is not None and self._call_form[1] is None

    @cached_property
    def ids(self) -> Literal["any", "short", "named"]:
        """Kimi's template shows only a call's id, which must therefore hold its name."""
        if self._call_form is None:
            return "any"
        short, long = (
            self.after_question(_turn([PAIR], *self._call_form, [each])) for each in (CALL_IDS[0], CALL_IDS[0] * 3)
        )
        if CALL_IDS[0] in short and NAMES[0] not in short:
            return "named"
        return "short" if not long or (CALL_IDS[0] in short and CALL_IDS[0] * 3 not in long) else "any"

    @cached_property
    def efforts(self) -> list[str]:
        """Those that it does not refuse."""
        return [each for each in EFFORTS if self.after_question(thinks=True, reasoning_effort=each)]

    @cached_property
    def takes_no_effort(self) -> bool:
        """As a value of its own. Others would print it, or take it for their default."""
        return self.reads("'none'", '"none"') and bool(self.after_question(reasoning_effort="none"))

    def shows_role(self, role: str) -> bool:
        turn = {"role": role, "content": RESULT}
        return RESULT in self.after_question(turn) or RESULT in self._rendered([], {}, before=[turn])

    @cached_property
    def _call_form(self) -> tuple[bool, str | None] | None:
        """Whether it wants a call's arguments as text, and what content beside it."""
        if not (self.shows_tools or self.reads("tool_calls")):
            return None
        shown = {}
        for content, as_text in product(["", None], [False, True]):
            if VALUES[0] in (text := self.after_question(_turn([PAIR], as_text, content, CALL_IDS))):
                shown[as_text, content] = f"'{KEYS[0]}'" in text or f'\\"{KEYS[0]}' in text  # a repr, or quoted twice
        return min(shown, key=shown.__getitem__, default=None)

    def _rendered(self, turns: Sequence[Turn], variables: dict[str, Any], before: Sequence[Turn] = ()) -> str:
        messages = [*before, {"role": "user", "content": QUESTION}, *turns]
        for attempt in messages, with_every_key(messages):
            try:
                variables = variables | {"tools": _TOOLS}
                return self._template.render(attempt, variables, add_generation_prompt=not turns)
            except RequestError:
                pass
        return ""


def switches(thinks: bool) -> dict[str, Any]:
    return {"enable_thinking": thinks, "thinking": thinks}


def with_every_key(messages: Sequence[Turn]) -> list[Turn]:
    """Some templates insist on a thought, though it may be empty."""
    return [{"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn for turn in messages]


def _turn(
    arguments: Sequence[dict[str, Any]], as_text: bool, content: str | None, ids: Sequence[str], thought: str = ""
) -> Turn:
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(each) if as_text else each}}
        for id, name, each in zip(ids, NAMES, arguments, strict=False)
    ]
    return assistant(content, thought) | {"tool_calls": calls}
