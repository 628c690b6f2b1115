"""Fit past calls and their results, as any client or server wrote them, to what a chat template takes."""

import hashlib
import re
from collections import defaultdict, deque
from itertools import groupby
from typing import Any

from spillgate.server.text.literals import as_json
from spillgate.server.text.probes import Probes, assistant
from spillgate.server.text.syntax import CallSyntax
from spillgate.server.text.template import INSTRUCTING, Turn


def with_calls_fitted(messages: list[Turn], probes: Probes, syntax: CallSyntax, *, calls_are_mute: bool) -> list[Turn]:
    """`calls_are_mute` if a call is a message of its own, so that text beside it must join the thought."""
    turns: list[Turn] = []
    count = 0
    for turn, results in _exchanges(messages):
        calls = turn.get("tool_calls", [])
        places = _places(calls, results)
        calls = [_fitted(call, number, probes) for number, call in enumerate(calls, count)]
        count += len(calls)
        answers: list[list[Turn]] = [[] for _ in calls]  # a template may go by their order
        for place, result in zip(places, results, strict=True):
            answers[place].append(result | {"tool_call_id": calls[place]["id"]})
        if calls and calls_are_mute:
            turn = assistant("", "\n".join(filter(None, [turn.get("thinking"), turn["content"]])))
        if not calls or (probes.takes_parallel_calls and not calls_are_mute):
            turns += [*_with_calls(turn, calls, probes, syntax), *(each for run in answers for each in run)]
            continue
        for call, run in zip(calls, answers, strict=True):
            turns += [*_with_calls(turn, [call], probes, syntax), *run]
            turn = assistant("")
    return turns if probes.shows_results else _with_results_as_text(turns)


def _with_results_as_text(messages: list[Turn]) -> list[Turn]:
    """In one user turn with whatever the user says next, since many templates insist that roles alternate."""
    turns: list[Turn] = []
    for is_heard, group in groupby(messages, lambda turn: turn["role"] in ("tool", "user")):
        run = list(group)
        if is_heard and any(turn["role"] == "tool" for turn in run):
            texts = [(_from_the_user(turn) if turn["role"] == "tool" else turn)["content"] for turn in run]
            run = [{"role": "user", "content": "\n".join(texts)}]
        turns += run
    return turns


def with_tools_explained(messages: list[Turn], tools: list[dict[str, Any]], syntax: CallSyntax) -> list[Turn]:
    """Not in a system message of its own, which some templates refuse and others already write."""
    listing = "".join(f"{as_json(tool['function'])}\n" for tool in tools)
    guide = f"You have these tools:\n{listing}\nTo use one" if tools else "To use a tool"
    guide += f", write:\n{syntax.write([('NAME', {'PARAMETER': 'VALUE'})])}"
    first, *others = messages
    texts = [first["content"], guide] if first["role"] in INSTRUCTING else [guide, first["content"] or ""]
    return [first | {"content": "\n\n".join(texts)}, *others]


def with_results_named(messages: list[Turn]) -> list[Turn]:
    names = {call["id"]: call["function"]["name"] for turn in messages for call in turn.get("tool_calls", [])}
    return [
        {"name": names[turn["tool_call_id"]]} | turn if turn.get("tool_call_id") in names else turn for turn in messages
    ]


def with_roles_alternating(messages: list[Turn]) -> list[Turn]:
    """Mistral's templates want a reply between a result and the user's next words, so those join the result."""
    runs: list[list[Turn]] = []
    for turn in messages:
        roles = (runs[-1][0]["role"] if runs else None, turn["role"])
        if roles == ("tool", "user") or (roles == ("assistant", "assistant") and not runs[-1][-1].get("tool_calls")):
            runs[-1].append(turn)
        elif turn["content"] or turn["role"] != "assistant" or turn.get("tool_calls"):
            runs.append([turn])
    joined = ["\n\n".join(filter(None, (turn["content"] for turn in run))) for run in runs]
    return [run[-1] | run[0] | {"content": text} if run[1:] else run[0] for run, text in zip(runs, joined, strict=True)]


def with_the_user_first(messages: list[Turn]) -> list[Turn]:
    """A chat may start with the assistant's greeting, or have lost its oldest turns."""
    start = next((place for place, turn in enumerate(messages) if turn["role"] not in INSTRUCTING), 0)
    asking = [{"role": "user", "content": "..."}] if messages[start]["role"] == "assistant" else []
    return [*messages[:start], *asking, *messages[start:]]


def _exchanges(messages: list[Turn]) -> list[tuple[Turn, list[Turn]]]:
    """Each turn, with the results that answer it. One that stands later than a user's remark is moved up."""
    exchanges: list[tuple[Turn, list[Turn]]] = []
    latest = None  # the results of the last assistant turn, if it called
    for turn in messages:
        if turn["role"] != "tool":
            exchanges.append((turn, []))
            latest = latest if turn["role"] != "assistant" else exchanges[-1][1] if turn.get("tool_calls") else None
        elif latest is not None:
            latest.append(turn)
        else:  # its call is no longer in the history
            exchanges.append((_from_the_user(turn), []))
    return exchanges


def _places(calls: list[dict[str, Any]], results: list[Turn]) -> list[int]:
    """Which call each result answers: the first open one with its id, or else the one at its own place."""
    waiting: dict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        waiting[call.get("id")].append(place)
    queues = (waiting[result.get("tool_call_id")] for result in results)
    return [queue.popleft() if queue else min(place, len(calls) - 1) for place, queue in enumerate(queues)]


def _fitted(call: dict[str, Any], number: int, probes: Probes) -> dict[str, Any]:
    """The same history always gets the same ids, or it would miss the prefix cache."""
    function, given = call["function"], call.get("id") or f"call{number:05}"
    if probes.ids == "named":
        given = f"functions.{function['name']}:{number}"
    elif probes.ids == "short" and not re.fullmatch("[a-zA-Z0-9]{9}", given):
        given = hashlib.sha256(given.encode()).hexdigest()[:9]
    return {"id": given, "type": "function", "function": function}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}


def _with_calls(turn: Turn, calls: list[dict[str, Any]], probes: Probes, syntax: CallSyntax) -> list[Turn]:
    if not calls:
        return [turn]
    if probes.shows_calls and not (probes.wants_null_content and turn["content"].strip()):
        if probes.wants_arguments_as_text:
            calls = [_with_arguments_as_text(call) for call in calls]
        return [turn | {"tool_calls": calls} | ({"content": None} if probes.wants_null_content else {})]
    written = syntax.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return [rest | {"content": "\n".join(filter(None, [turn["content"], written]))}]


def _from_the_user(result: Turn) -> Turn:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}
