"""The named loads, and their prompts."""

import random
from dataclasses import dataclass

# Each is one token, after a space, in the common vocabularies. So the client needs no tokenizer.
_WORDS = (  # noqa: SIM905 (a list would take a line for each)
    "time year people way day man thing life child world school state family group country problem hand part place "
    "case week company system program question work number night point home water room mother area money story fact "
    "month book eye job word business side kind head house service friend father power hour game line end member law "
    "car city name team idea body back face level office door health person art war history party result change"
).split()


@dataclass(frozen=True, kw_only=True)
class Workload:
    concurrency: int  # clients, each of which sends its next request when its last one ends
    requests: int  # in all
    prompt_tokens: int
    output_tokens: int

    def prompts(self, rng: random.Random) -> list[str]:
        """Random words, so that no prompt finds its beginning in a prefix cache."""
        return [" ".join(rng.choices(_WORDS, k=self.prompt_tokens)) for _ in range(self.requests)]


WORKLOADS = {
    "single": Workload(concurrency=1, requests=3, prompt_tokens=32, output_tokens=128),
    "batch": Workload(concurrency=16, requests=16, prompt_tokens=128, output_tokens=128),
    "prefill": Workload(concurrency=1, requests=2, prompt_tokens=2048, output_tokens=1),
}
