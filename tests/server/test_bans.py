"""`bad_words` and `allowed_token_ids`, on a real engine."""

import pytest


def test_a_bad_word_is_banned_with_and_without_a_space(server, vocabulary):
    liked = {str(token): 100 for text in ("the", " the") for token in vocabulary.encode(text).ids}
    assert "the" in server.choice(logit_bias=liked)["message"]["content"]
    assert "the" not in server.choice(logit_bias=liked, bad_words=["the"])["message"]["content"]


def test_only_a_words_last_token_is_banned(server, always):
    assert server.choice(prompt="zz", bad_words=["zzz"], max_tokens=3, **always("z"))["text"].rfind("z") == 1


def test_bans_narrow_a_grammar(server, vocabulary):
    allowed = [vocabulary.token_to_id(letter) for letter in "xyz"]
    fields = {"regex": "[a-y]{9,}", "allowed_token_ids": allowed, "bad_words": ["xx", "yy"], "max_tokens": 6}
    choices = server.ask(prompt=["a", "b"], n=2, temperature=1, **fields)["choices"]
    assert {choice["text"] for choice in choices} <= {"xyxyxy", "yxyxyx"}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [384]}, "allowed_token_ids"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"bad_words": ["z"], "regex": "z"}, "bad_words"),
        ({"prompt": ["a"] * 4096, "allowed_token_ids": list(range(300))}, "prompt"),
    ],
)
def test_bans_that_cannot_be_obeyed_are_the_callers_fault(server, fields, param):
    reply = server.post(**fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
