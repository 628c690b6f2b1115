"""One chat template with all that is known of it: how to write a prompt with it, and how its model replies."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from spillgate.engine.errors import RequestError
from spillgate.server.config import ServerConfig
from spillgate.server.text import history
from spillgate.server.text.known import ALWAYS_THINKING, CALLS, HARMONY, HERMES, HINTS, THINK_TAGS, THOUGHTS
from spillgate.server.text.learning import learn
from spillgate.server.text.probes import EFFORTS, Probes, switches, with_every_key
from spillgate.server.text.response_template import declared_syntax
from spillgate.server.text.syntax import CallSyntax, Markers, Syntax, start_of
from spillgate.server.text.template import ChatTemplate, Turn
from spillgate.server.text.tokenizer import Escaper, Tokenizer

MAX_OWN_ROLES = 8

_ROLES = "system", "developer", "user", "assistant", "tool"
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}


class Prompter:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, config: ServerConfig, eos: Sequence[int]) -> None:
        self.template, self._probes = template, Probes(template)
        self.always_thinks = config.reasoning_parser in ALWAYS_THINKING
        end_tokens = [tokenizer.token_bytes(token).decode(errors="replace") for token in eos]
        learned, self._frame = learn(self._probes, list(filter(None, end_tokens)))
        control = tokenizer.control_tokens(template.source)
        own = _chosen(learned, template, control, config)
        self._teaches_calls = self._probes.shows_tools and own.calls is not None
        self._calls = own.calls or HERMES
        own = replace(own, calls=self._calls)
        self.syntax = replace(own, thinking=None) if config.reasoning_parser == "none" else own

        self.escape = Escaper(control)  # for what users and tools wrote
        # The model's own turns, and instructions that show it how to write thoughts and calls, may hold their tags.
        spelling, frame = own.spelling(), " ".join([*self._frame, HARMONY.spelling()])
        self.escape_all_but_tags = Escaper(token for token in control if token not in spelling or token in frame)

    def has_closed_thought(self, prompt: str) -> bool:
        """Where a thought is a message of its own, what closes it is also how every reply starts."""
        closing = self.syntax.thinking.closing if self.syntax.thinking else ""
        return prompt.rstrip().endswith(closing) and not self._frame.opening.rstrip().endswith(closing)

    def variables(self, effort: str | None, given: dict[str, Any]) -> dict[str, Any]:
        """A request's own, over the switches for thinking that they or its effort imply."""
        implied: dict[str, Any] = {}
        if isinstance(thinks := given.get("enable_thinking", effort and effort != "none"), bool):
            implied = switches(thinks)
        if effort in EFFORTS and "reasoning_effort" in self.template.names:  # the nearest, if it refuses some
            place = EFFORTS.index(effort) + 0.1
            effort = min(self._probes.efforts, key=lambda each: abs(EFFORTS.index(each) - place), default=None)
        if effort and (effort != "none" or self._probes.takes_no_effort):
            implied["reasoning_effort"] = self.escape(effort)
        return implied | given

    def render(
        self,
        messages: list[Turn],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        *,
        may_call: bool,
        **end: bool,
    ) -> str:
        """`end` is the template's options for how the prompt ends."""
        self._check_roles(messages)
        is_harmony = self.syntax.answer == HARMONY.answer
        messages = history.with_calls_fitted(messages, self._probes, self._calls, calls_are_mute=is_harmony)
        refusal = None
        for turns, shown in self._attempts(messages, tools, may_call):
            try:
                return self.template.render(turns, shown | variables, **end)
            except RequestError as error:
                refusal = refusal or error
        assert refusal
        raise refusal

    def _attempts(
        self, messages: list[Turn], tools: list[dict[str, Any]], may_call: bool
    ) -> Iterator[tuple[list[Turn], dict[str, Any]]]:
        """The conversation as it is, and then ever further from that, for as long as the template refuses it."""

        def explained(turns: list[Turn], listed: list[dict[str, Any]]) -> list[Turn]:
            return history.with_tools_explained(turns, listed, self._calls) if tools and may_call else turns

        if not self._teaches_calls:
            messages = explained(messages, [] if self._probes.shows_tools else tools)
        yield messages, {"tools": tools} if tools else {}
        defaults = {"description": "", "parameters": _NO_PARAMETERS}
        whole = [tool | {"function": tool["function"] | defaults | tool["function"]} for tool in tools]
        yield (messages := with_every_key(history.with_results_named(messages))), {"tools": whole}
        yield (messages := history.with_the_user_first(history.with_roles_alternating(messages))), {"tools": whole}
        if tools:  # many templates fail at a schema that they did not foresee
            yield explained(messages, tools) if self._probes.shows_tools else messages, {"tools": []}

    def _check_roles(self, messages: list[Turn]) -> None:
        own = dict.fromkeys(turn["role"] for turn in messages if turn["role"] not in _ROLES)
        if len(own) > MAX_OWN_ROLES:
            raise RequestError("messages", f"Messages may have at most {MAX_OWN_ROLES} roles of the template's own.")
        if lost := next((role for role in own if not self._probes.shows_role(role)), None):
            raise RequestError("messages", f"This model's chat template shows no message of the role {lost}.")


def _chosen(learned: Syntax, template: ChatTemplate, tokens: set[str], config: ServerConfig) -> Syntax:
    """A flag wins, then the tokenizer's word, then what the template shows, and last what it only mentions."""
    source, declared = template.source, declared_syntax(template.response_template)
    thinking = declared.thinking or learned.thinking or _mentioned_thought(source, tokens)
    if config.reasoning_parser not in ("auto", "none"):
        thinking = THOUGHTS.get(config.reasoning_parser) or thinking or THINK_TAGS
    assert HARMONY.thinking
    is_named = config.reasoning_parser == "openai_gptoss" or config.tool_call_parser == "openai"
    if is_named or HARMONY.thinking.opening in source:
        return HARMONY
    stated = CALLS.get(config.tool_call_parser) or declared.calls
    calls = learned.calls if not stated or (learned.calls and _are_alike(stated, learned.calls)) else stated
    if not calls and "tools" in template.names:
        calls = next((CALLS[name] for hint, name in HINTS.items() if hint in source or hint in tokens), None)
    return Syntax(thinking=thinking, answer=declared.answer if declared.answer.opening else learned.answer, calls=calls)


def _are_alike(one: CallSyntax, other: CallSyntax) -> bool:
    """Then the template's is the better description: it has the model's own spacing, and its generation's variant."""
    starts = {start_of(each.opening + each.head) for each in (one, other)}
    return len(starts) == 1 and type(one.arguments) is type(other.arguments)


def _mentioned_thought(source: str, tokens: set[str]) -> Markers | None:
    if found := re.search(r"</([\w:|]*think[\w:]*)>", source):
        return Markers(f"<{found[1]}>", found[0])
    return next((each for each in THOUGHTS.values() if each.closing in source or each.closing in tokens), None)
