"""Makes the fixtures beside it, and needs mistral-common and sentencepiece.

tekken.json is the start of the vocabulary that mistral-common ships (Apache-2.0), and tokenizer.model a tiny one that
is trained here. mistral.json has the tokens that those two libraries give for some texts and chats.
"""

import io
import json
import tempfile
from importlib.resources import files
from pathlib import Path

import sentencepiece
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

HERE = Path(__file__).parent
TEXTS = ["", " the  other\n\n\t2024 isThere naïve 東京 🦙 ", "in a/b\r\n    return;"]
FIRST = [str(each["token_str"].value) for each in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
LATER = [*FIRST, "[ARGS]", "[CALL_ID]"]
SPECIALS = {"v3": None, "v7": None, "v11": LATER, "v13": [*LATER, "[THINK]", "[/THINK]"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "é", "parameters": {"type": "object"}}}]
CALLS = [{"id": f"abcdefgh{n}", "type": "function", "function": {"name": "f", "arguments": {"n": n}}} for n in (1, 2)]
TALK = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello "), ("user", "One"), ("user", "two")]
TALK = [{"role": role, "content": content} for role, content in TALK]
RESULTS = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in CALLS]
CHATS = [(TALK, None), ([*TALK, {"role": "assistant", "content": "", "tool_calls": CALLS}, *RESULTS], TOOLS)]


def answers_of(path):
    tokenizer = MistralTokenizer.from_file(path)
    requests = [ChatCompletionRequest(messages=json.loads(json.dumps(turns)), tools=tools) for turns, tools in CHATS]
    return {
        "texts": [tokenizer.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False) for text in TEXTS],
        "chats": [tokenizer.encode_chat_completion(request).tokens for request in requests],
    }


def main():
    whole = json.loads((files("mistral_common") / "data" / "tekken_240718.json").read_bytes())
    sizes = {"num_vocab_tokens": 420, "default_vocab_size": 440, "default_num_special_tokens": 40}
    tekken = {"config": whole["config"] | sizes, "vocab": [each | {"token_str": None} for each in whole["vocab"][:420]]}
    (HERE / "tekken.json").write_text(json.dumps(tekken, separators=",:"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS, json.dumps(CHATS)]),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        control_symbols=FIRST[3:],
        minloglevel=2,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    (HERE / "tokenizer.model").write_bytes(trained.getvalue())

    cases = {}
    with tempfile.TemporaryDirectory() as folder:
        for version, specials in SPECIALS.items():
            changes = {"config": tekken["config"] | {"version": version}}
            if version != "v3":
                ranked = enumerate(specials or FIRST)
                changes["special_tokens"] = [{"rank": at, "token_str": text, "is_control": True} for at, text in ranked]
            (path := Path(folder, "tekken.json")).write_text(json.dumps(tekken | changes))
            cases[version] = {"changes": changes} | answers_of(path)
        for name in "tokenizer.model.v3", "tokenizer.model.v7":
            (path := Path(folder, name)).write_bytes(trained.getvalue())
            cases[name] = answers_of(path)
    (HERE / "mistral.json").write_text(json.dumps({"texts": TEXTS, "chats": CHATS, "cases": cases}, separators=",:"))


if __name__ == "__main__":
    main()
