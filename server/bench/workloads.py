"""The named loads, and their prompts."""

import random
from dataclasses import dataclass, field
from itertools import cycle, islice

from spillgate.server.bench import tasks

# Each is one token, after a space, in the common vocabularies. So the client needs no tokenizer.
_WORDS = (  # noqa: SIM905 (a list would take a line for each)
    "time year people way day man thing life child world school state family group country problem hand part place "
    "case week company system program question work number night point home water room mother area money story fact "
    "month book eye job word business side kind head house service friend father power hour game line end member law "
    "car city name team idea body back face level office door health person art war history party result change"
).split()


@dataclass
class Conversation:
    """Random words, so that no conversation finds its beginning in a prefix cache; or else one given task."""

    rng: random.Random  # its own, so that a seed gives the same words whatever order the replies come in
    texts: list[str] = field(default_factory=list)  # the client's and the server's, in turn
    task: str | None = None

    def say(self, tokens: int) -> None:
        if self.task and not self.texts:
            self.texts += *tasks.background(tokens), self.task
        else:
            self.texts.append(" " * bool(self.texts) + " ".join(self.rng.choices(_WORDS, k=tokens)))


@dataclass(frozen=True, kw_only=True)
class Workload:
    concurrency: int  # clients, each of which sends its next request when its last one ends
    request_rate: float | None = None  # instead of clients: Poisson arrivals a second, whatever is still unanswered
    requests: int  # those that open a conversation
    prompt_tokens: int
    output_tokens: int
    output_spread: float = 0  # replies are up to this share shorter or longer, so that clients fall out of step
    turns: int = 1
    follow_up_tokens: int = 32  # what each later turn adds to the history

    def draw_output_tokens(self, rng: random.Random) -> int:
        return max(1, round(self.output_tokens * (1 + self.output_spread * rng.uniform(-1, 1))))


WORKLOADS = {
    "single": Workload(concurrency=1, requests=3, prompt_tokens=32, output_tokens=128),
    "batch": Workload(concurrency=16, requests=16, prompt_tokens=128, output_tokens=128),
    "prefill": Workload(concurrency=1, requests=2, prompt_tokens=2048, output_tokens=1),
    "multi-turn": Workload(concurrency=4, requests=8, prompt_tokens=512, output_tokens=32, turns=4),
    "edit": Workload(concurrency=1, requests=3, prompt_tokens=0, output_tokens=256),
    "chat": Workload(concurrency=1, requests=4, prompt_tokens=0, output_tokens=128),
    "story": Workload(concurrency=1, requests=4, prompt_tokens=0, output_tokens=96),
}

# Workloads of real prompts, which go to the chat route, and the request fields that each sets.
_NATURAL: dict[str, object] = {"temperature": 0, "ignore_eos": False}
TASKS: dict[str, tuple[tuple[str, ...], dict[str, object]]] = {
    "edit": (tasks.EDITS, _NATURAL),
    "chat": (tasks.QUESTIONS, _NATURAL),
    "story": (tasks.STORIES, {"temperature": 1.2, "top_p": 1}),
}


def open_conversations(name: str, count: int, rng: random.Random) -> list[Conversation]:
    prompts = TASKS[name][0] if name in TASKS else (None,)
    return [Conversation(random.Random(rng.random()), task=task) for task in islice(cycle(prompts), count)]
