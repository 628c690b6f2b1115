"""The routes over an engine that plays a script, for the outputs that a real one gives rarely or by chance."""

import dataclasses

from scripted import INFO, first, later
from serving import parse_events
from spillgate.engine.api import DraftStats, TokenLogprobs
from spillgate.server.serving.generation import MAX_UNREAD_DELTAS


def test_tokens_after_a_stop_string_are_not_counted(engine):
    script = [first(engine.ids(" the cat and the")), later(engine.ids(" dog"))]
    reply = engine.post(script, prompt="Hello", stop="t a", return_token_ids=True).json()
    assert reply["choices"][0]["text"] == " the ca"
    assert reply["choices"][0]["token_ids"] == engine.ids(" the cat and")
    assert reply["usage"]["completion_tokens"] == 3
    assert engine.aborts == [0]


def test_an_engine_error_fails_every_choice(engine):
    script = [first(engine.ids(" cat")), later([], index=1, finish_reason="error", error="NaN logits")]
    whole = engine.post(script, n=2)
    assert (whole.status_code, whole.json()["error"]["message"]) == (500, "NaN logits")
    assert engine.aborts == [None]
    _, token, failure = parse_events(engine.post(script, n=2, stream=True).text)
    assert token["choices"][0]["delta"]["content"] == " cat"
    assert failure == whole.json()


def test_a_calls_requests_are_aborted_in_order(engine):
    """Or a grammar that finished compiling between two aborts would start a request that nobody waits for."""
    aborted = []
    engine.abort = aborted.append
    engine.post([later([], finish_reason="error")], prompt=["a"] * 12, guided_regex="a+")
    assert aborted == [request.id for request in engine.requests]


def test_a_choice_waits_for_the_scores_of_its_prompt(engine):
    scores = [TokenLogprobs(float("-inf"), 9, [], [])]
    done = {"logprobs": [TokenLogprobs(-1.0, 1, [], [])], "finish_reason": "length"}
    script = [first([7], index=1, **done), first([8], prompt_logprobs=scores, **done)]
    chunks = parse_events(engine.post(script, prompt=[5, 6], n=2, echo=True, logprobs=0, stream=True).text)
    assert [chunk["choices"][0]["logprobs"]["token_logprobs"] for chunk in chunks] == [[None, -9999, -1]] * 2


def test_the_request_beats_the_models_defaults(engine):
    engine.info = dataclasses.replace(INFO, sampling_defaults={"temperature": 0.6, "top_k": 20, "max_tokens": 50})
    sampling = engine.sent(prompt=[5], temperature=None, top_k=0, max_tokens=None).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_tokens) == (0.6, 0, 1, 50)
    assert engine.sent(prompt=[5] * 90, max_tokens=None).sampling.max_tokens == 10
    assert engine.sent(prompt=[5], max_tokens=70).sampling.max_tokens == 70


def test_token_limits(engine):
    assert engine.sent(prompt=[5], max_tokens=None).sampling.max_tokens == 16
    assert engine.sent(prompt=[5], max_tokens=None, min_tokens=30).sampling.max_tokens == 30
    assert engine.sent(max_tokens=3, max_completion_tokens=7).sampling.max_tokens == 7
    chat = engine.sent(max_tokens=None)
    assert len(chat.prompt) + chat.sampling.max_tokens == 100


def test_truncation_keeps_the_end(engine):
    assert engine.sent(prompt=list(range(200)), truncate_prompt_tokens=3).prompt == [197, 198, 199]
    assert engine.sent(prompt=list(range(200)), truncate_prompt_tokens=-1).prompt == list(range(104, 200))
    assert engine.sent(prompt=" cat" * 200_000 + " dog", truncate_prompt_tokens=2).prompt == engine.ids(" cat dog")


def test_priority_and_salt_reach_the_engine(engine):
    request = engine.sent(priority=-3, cache_salt="tenant")
    assert (request.priority, request.cache_salt) == (-3, "tenant")
    assert engine.sent(priority=-3, headers={"X-Vllm-Priority": "4"}).priority == 4


def test_what_the_template_is_given(engine):
    seen = "{{ messages | map('tojson') | join }} {{ reasoning_effort }} {{ enable_thinking }}"
    engine.use_template(seen + "{{ tools or '' }}")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "name": None, "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    engine.sent(messages=messages, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})
    assert engine.prompt == (
        '{"role": "user", "content": "a\\nb"}'
        '{"role": "assistant", "content": "", "tool_calls": '
        '[{"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]}'
        '{"role": "tool", "tool_call_id": "1", "content": "2"} low False'
    )
    engine.use_template(seen)  # which knows no tools, so a call is written out, and only that
    engine.sent(messages=messages)
    assert "<tool_call>" in engine.prompt and "tool_calls" not in engine.prompt


def test_chat_without_a_template_says_what_to_do(engine):
    engine.template = None
    reply = engine.post()
    assert reply.status_code == 400
    assert "--chat-template" in reply.json()["error"]["message"]


def test_a_stream_is_refused_without_an_engine(engine):
    engine.unavailable = "The engine has died."
    reply = engine.post(stream=True)
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")


def test_a_stream_that_is_not_read_is_cut_short(engine):
    script = [first([5]), *[later([5])] * 2 * MAX_UNREAD_DELTAS]  # all before the reader's next turn
    *chunks, failure = parse_events(engine.post(script, prompt="a", stream=True).text)
    assert (len(chunks), engine.aborts) == (MAX_UNREAD_DELTAS + 1, [None])
    assert "too far behind" in failure["error"]["message"]


def test_a_reply_reports_its_drafts(engine):
    drafts = DraftStats(drafts=4, draft_tokens=10, accepted_tokens=4, accepted_per_position=[3, 1, 0])
    script = [first([5]), later([5, 6, 7], finish_reason="length", speculation=drafts)]
    metrics = engine.post(script).json()["metrics"]
    figures = metrics["speculative_decoding"]
    assert (figures["mean_acceptance_length"], figures["draft_acceptance_rate"]) == (2, 0.4)
    assert (figures["acceptance_histogram"], figures["num_spec_tokens"]) == ([1, 2, 1, 0], 3)
    stream = engine.post(script, stream=True, stream_options={"include_usage": True})
    assert parse_events(stream.text)[-1]["metrics"] == metrics
    assert "metrics" not in engine.post().json()
