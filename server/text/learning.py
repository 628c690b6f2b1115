"""Learn a model's syntax by rendering turns through its chat template, and seeing what stands around their words."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product, takewhile
from typing import Any

from spillgate.server.text.probes import (
    ANSWER,
    CALL_IDS,
    KEYS,
    NAMES,
    PAIR,
    THOUGHT,
    THOUGHT_KEYS,
    VALUES,
    Probes,
    assistant,
)
from spillgate.server.text.syntax import (
    ID,
    KEY,
    NAME,
    NUMBER,
    TYPE,
    CallSyntax,
    Literals,
    Markers,
    Syntax,
    Tags,
    is_tag,
    type_of,
    units,
)

_VALUE, _ARGUMENTS = "\ue010", "\ue011"
_HOLES = dict.fromkeys(NAMES, NAME) | dict.fromkeys(CALL_IDS, ID) | dict.fromkeys(KEYS, KEY)
_HOLES |= dict.fromkeys(VALUES, _VALUE)
_LITERALS = re.compile(
    rf"([{{(])\s*(['\"]?){KEY}\2(\s*[:=]\s*)(\S*?){_VALUE}\4(\s*,?\s*)\2{KEY}\2\3\4{_VALUE}\4\s*([}})])"
)
_ITEM = "zitem"


def learn(probes: Probes, end_tokens: Sequence[str]) -> tuple[Syntax, Markers]:
    """The syntax, as far as the template shows it, and what stands around every reply."""
    lesson = _Lesson(probes, end_tokens)
    syntax = Syntax(thinking=lesson.thinking, answer=lesson.answer, calls=lesson.calls())
    return syntax, Markers(lesson.header, lesson.after_answer)


class _Lesson:
    """Each text here is what follows the user's question. A turn is its header, the model's reply and its ending."""

    def __init__(self, probes: Probes, end_tokens: Sequence[str]) -> None:
        self._probes, self._end_tokens = probes, end_tokens
        self._prompts = [probes.after_question(thinks=thinks) for thinks in (True, False)]
        turns = [
            probes.after_question(assistant(ANSWER), *later, thinks=thinks)
            for later, thinks in product([[], [{"role": "user", "content": "Go on."}]], (True, False))
        ]
        before_answers = [turn.partition(ANSWER)[0] for turn in turns if ANSWER in turn]
        self.after_answer = turns[1].partition(ANSWER)[2]
        calling, thought = probes.calling([PAIR]), self._turn_with_thought()

        self.header = _common_start([*before_answers, *filter(None, [calling, thought])])
        for prompt in filter(None, self._prompts):
            self.header = prompt if self.header.startswith(prompt.rstrip()) else self.header
        self._ending = _common_end([self.after_answer, calling]) if calling else self.after_answer

        # What no variant of a turn lacks belongs to the answer. The rest, or a lone closing tag, to the thought.
        opening = min((self._reply(each).lstrip() for each in before_answers), key=len, default="")
        self.thinking, opening = self._split_thought(thought, opening) if thought else (None, opening)
        self.answer = self._around_answer(opening)

    def _turn_with_thought(self) -> str:
        """Some templates show a thought only before a call."""
        probes = self._probes
        turns = probes.after_question(assistant(ANSWER, THOUGHT), thinks=True), probes.calling([PAIR], THOUGHT)
        return next((turn for turn in turns if THOUGHT in turn and probes.reads(*THOUGHT_KEYS)), "")

    def _split_thought(self, turn: str, answer_opening: str) -> tuple[Markers | None, str]:
        """The thought's markers, and the answer's opening if it is more than the thought's closing."""
        before, _, after = turn.partition(THOUGHT)
        closing = next(filter(is_tag, units(after)), "")  # before a call
        if ANSWER in after:
            between = after.partition(ANSWER)[0].lstrip()
            answer_opening = answer_opening if between.endswith(answer_opening) and between != answer_opening else ""
            closing = between.removesuffix(answer_opening).strip()
        opening, last = self._reply(before).strip(), "".join(units(before.rstrip())[-1:])
        if not opening and is_tag(last) and "</" in closing:  # every turn has a thought, so it looked like the header
            opening, self.header = last, self.header.rstrip().removesuffix(last)
        opening = opening or self._reply(self._prompts[0]).strip()
        return Markers(opening, closing) if closing else None, answer_opening

    def _around_answer(self, opening: str) -> Markers:
        """An opening that is an empty thought is none. Nor is one that the prompt writes, but its closing stays."""
        closing = self._without_ending(self.after_answer).strip()
        if not (re.search("think", opening, re.IGNORECASE) or all(opening.strip() in each for each in self._prompts)):
            return Markers(opening, closing)
        is_before_end = any(self.after_answer.startswith(closing + token) for token in self._end_tokens)
        return Markers("", closing if is_tag(closing) and is_before_end else "")

    def calls(self) -> CallSyntax | None:
        one, two = self._calling(PAIR), self._calling(PAIR, PAIR)
        if NAME not in one or one.count(_VALUE) != 2 or not self._probes.reads("tool_calls"):
            return None
        arguments, written = self._literals(one) or self._tags(one)
        if len(pieces := two.split(written)) != 3:  # it takes one call a turn
            before, _, after = one.partition(written)
            pieces = [before, after + before, after]
        keys = self._probes.calling([dict(reversed(PAIR.items()))])
        arguments = replace(arguments, is_sorted=keys.find(KEYS[0]) < keys.find(KEYS[1]))
        if isinstance(arguments, Tags) and self._calling({}) == one.replace(written, "\n"):
            arguments = replace(arguments, blank="\n")
        opening, head, tail, separator, closing = _repetition(*pieces)
        syntax = CallSyntax(
            opening=opening.lstrip(), head=head, arguments=arguments, tail=tail, separator=separator, closing=closing
        )
        if not (syntax.keys or NAME in head) or (isinstance(arguments, Tags) and not arguments.is_readable):
            return None
        return replace(syntax, separator="; ") if syntax.is_bare and not separator and syntax.keys else syntax

    def _literals(self, call: str) -> tuple[Literals | Tags, str] | None:
        if not (found := _LITERALS.search(call)):
            return None
        opening, key_quote, assignment, quote, comma, closing = found.groups()
        quote, comma = quote or '"', comma if "," in comma else ", "  # a template may be sloppier than its model
        own = Literals(brackets=opening + closing, assignment=assignment, comma=comma, quote=quote, has_bare_keys=True)
        return Literals() if key_quote else own, found[0]

    def _tags(self, call: str) -> tuple[Literals | Tags, str]:
        _, head, tail, separator, _ = _repetition(*call.split(_VALUE))
        written = f"{head}{_VALUE}{tail}{separator}{head}{_VALUE}{tail}"
        start = call.find(written)

        def head_of(value: Any) -> str:
            return self._calling({KEYS[0]: value})[start:]

        quotes = head.endswith('"') and tail.startswith('"') and not head_of(777).startswith(head)
        tags = Tags(head=head[: len(head) - quotes], tail=tail[quotes:], separator=separator, quotes_strings=quotes)
        words = _words(tags.head)
        place = next((n for n, (a, b) in enumerate(zip(words, _words(head_of(777)), strict=False)) if a != b), None)
        if place is not None:
            samples: list[Any] = ["a", 777, True, [], {}, None]
            labels = {type_of(each): _words(head_of(each))[place:][:1] for each in samples}
            head = "".join([*words[:place], TYPE, *words[place + 1 :]])
            tags = replace(tags, head=head, labels=tuple((kind, "".join(word)) for kind, word in labels.items()))
        item = re.search(re.escape(tags.head.strip()).replace(KEY, r"(\w+)") + _ITEM, head_of([_ITEM]))
        return replace(tags, item_key=item[1] if item else "", has_cdata="<![CDATA[" in head_of("<\n>")), written

    def _calling(self, *arguments: dict[str, Any]) -> str:
        """What the model would write for these calls, with holes."""
        text = self._without_ending(self._reply(self._probes.calling(arguments)))
        if (given := self._reply(self._prompts[1]).strip()) and text.lstrip().startswith(given):  # after other space
            text = text.lstrip().removeprefix(given).lstrip()
        if self.thinking and self.thinking.closing in text.partition(NAMES[0])[0]:  # an empty thought
            text = text.partition(self.thinking.closing)[2]
        text = re.sub(r"^\s*(<[^<>]*think[^<>]*>\s*)+", "", text, flags=re.IGNORECASE)
        if text.lstrip().startswith(self.answer.opening):  # an empty answer
            for wrapper in filter(None, self.answer):
                text = text.lstrip().removeprefix(wrapper)
        text = re.sub(r'"(\{\\".*?\})"', lambda found: found[1].replace('\\"', '"'), text)  # arguments as a string
        text = re.sub("|".join(_HOLES), lambda found: _HOLES[found[0]], text)
        return re.sub(r"\b\d\b", NUMBER, text)

    def _reply(self, turn: str) -> str:
        return turn[len(_common_start([turn, self.header])) :]

    def _without_ending(self, turn: str) -> str:
        """Tags between the reply and its last token are the model's to write."""
        turn = turn.removesuffix(self._ending)
        ends = [place for token in self._end_tokens if (place := (turn + self._ending).find(token)) >= 0]
        is_near = ends and " " not in (turn + self._ending)[len(turn) : min(ends)]
        return ((turn + self._ending)[: min(ends)] if is_near else turn).rstrip()


def _repetition(before: str, between: str, after: str) -> tuple[str, str, str, str, str]:
    """From what stands around two items: the opening, each one's head and tail, the separator and the closing."""
    head = _common_end([before, between])
    tail = _common_start([between := between.removesuffix(head), after])
    return before.removesuffix(head), head, tail, between.removeprefix(tail), after.removeprefix(tail)


def _common_start(texts: Sequence[str]) -> str:
    return "".join(_shared([units(text) for text in texts]))


def _common_end(texts: Sequence[str]) -> str:
    return "".join(reversed(_shared([units(text)[::-1] for text in texts])))


def _shared(runs: Sequence[Sequence[str]]) -> list[str]:
    return [same[0] for same in takewhile(lambda each: len(set(each)) == 1, zip(*runs, strict=False))]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\W", text)
