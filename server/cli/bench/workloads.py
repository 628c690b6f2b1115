"""The named loads, and their prompts."""

import random
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle, islice

CHARACTERS_A_TOKEN = 4.2  # of Python's language reference, in the common vocabularies

# Speculation's gain depends on the text, so some prompts must mean something.
_NOTE = (
    "The libary will be closed on Monday while the heating is repaired. Books that are due on that day can be "
    "returned on Tuesday without a fine. The reading room on the second floor stays open, but visitors must use the "
    "side entrence on Mill Street. Story hour moves to Wednesday at ten, and the chess club meets in the town hall "
    "insted. We are sorry for the trouble, and we thank you for your patience."
)
_CODE = '''def summarize(orders):
    """Return the number of paid orders and their total for each customer."""
    res = {}
    for order in orders:
        if order["status"] != "paid":
            continue
        count, total = res.get(order["customer"], (0, 0.0))
        res[order["customer"]] = (count + 1, total + order["price"] * order["quantity"])
    return dict(sorted(res.items(), key=lambda item: item[1][1], reverse=True))'''
_LEASE = (
    "1. Rent is due on the first day of each month, and is paid by bank transfer to the account named by the "
    "landlord.\n2. The tenant may keep one cat or one small dog, provided that it does not disturb the neighbours and "
    "that any damage which it causes is repaired at the tenant's expense before the end of the lease.\n3. Either party "
    "may end the lease by giving three months' notice in writing."
)

EDITS = (
    f"Fix the spelling in this note. Reply with the whole corrected note and nothing else.\n\n{_NOTE}",
    f"Rename the variable res to totals. Reply with the whole function and nothing else.\n\n```python\n{_CODE}\n```",
    f"Quote, word for word, the clause of this lease that is about pets.\n\n{_LEASE}",
)
QUESTIONS = (
    "Why is the sky blue?",
    "What should I see on a two-day visit to Rome?",
    "Explain the difference between a process and a thread.",
    "How do I make a simple tomato soup?",
)
STORIES = (
    "Write a strange story about a lighthouse.",
    "Invent a myth about where salt comes from.",
    "Write a free-verse poem about a night train.",
    "Describe a dream in which the weather speaks.",
)

# Each is one token, after a space, in the common vocabularies. So the client needs no tokenizer.
_WORDS = (  # noqa: SIM905 (a list would take a line for each)
    "time year people way day man thing life child world school state family group country problem hand part place "
    "case week company system program question work number night point home water room mother area money story fact "
    "month book eye job word business side kind head house service friend father power hour game line end member law "
    "car city name team idea body back face level office door health person art war history party result change"
).split()

# Workloads of real prompts, which go to the chat route, and the request fields that each sets.
_NATURAL: dict[str, object] = {"temperature": 0, "ignore_eos": False}
TASKS: dict[str, tuple[tuple[str, ...], dict[str, object]]] = {
    "edit": (EDITS, _NATURAL),
    "chat": (QUESTIONS, _NATURAL),
    "story": (STORIES, {"temperature": 1.2, "top_p": 1}),
}


@cache
def background(tokens: int) -> tuple[str, ...]:
    """An earlier exchange of about that length. All requests share it, so a prefix cache computes it once."""
    if not tokens:
        return ()
    from pydoc_data.topics import topics

    text, length = " ".join(" ".join(topics.values()).split()), round(tokens * CHARACTERS_A_TOKEN)
    return (text * (1 + length // len(text)))[:length], "Noted."


@dataclass
class Conversation:
    """Random words, so that no conversation finds its beginning in a prefix cache; or else one given task."""

    rng: random.Random  # its own, so that a seed gives the same words whatever order the replies come in
    texts: list[str] = field(default_factory=list)  # the client's and the server's, in turn
    task: str | None = None

    def say(self, tokens: int) -> None:
        if self.task and not self.texts:
            self.texts += *background(tokens), self.task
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


def open_conversations(name: str, count: int, rng: random.Random) -> list[Conversation]:
    prompts = TASKS[name][0] if name in TASKS else (None,)
    return [Conversation(random.Random(rng.random()), task=task) for task in islice(cycle(prompts), count)]
