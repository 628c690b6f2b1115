"""The tokenizer, the chat template and the detokenizer, held to transformers."""

import json
import random

import pytest
from tokenizers import AddedToken, decoders, normalizers
from transformers import AutoTokenizer

from scripted import first, later
from serving import parse_events, save_byte_fallback_tokenizer, save_byte_level_tokenizer
from spillgate.engine.api import TokenLogprobs
from spillgate.engine.errors import RequestError, StartupError
from spillgate.server.config import ServerConfig
from spillgate.server.text.loading import load_text_tools
from spillgate.server.text.stops import StopScanner
from spillgate.server.text.tokenizer import Detokenizer, Escaper, decode_pieces

TEXTS = ["Hello world", " the cat\n\n  dog\t", "Grüße, 世界 🦊", "<|start|>a<|end|> b</s> c<think>d", "\0\x7f\xad"]
CHAT = [
    {"role": "system", "content": "Be <brief> & kind, é."},
    {"role": "user", "content": " Hi "},
    {"role": "assistant", "content": "Hello, the "},
]


def load(folder, **settings):
    return load_text_tools(ServerConfig(model=str(folder), **settings))


def render(template, messages=CHAT, *, continuing=False, **variables):
    return template.render(messages, variables, add_generation_prompt=not continuing, continue_final_message=continuing)


def save_old_llama_tokenizer(folder):
    tokenizer = save_byte_fallback_tokenizer(folder, tokenizer_class="LlamaTokenizer", legacy=False)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.save(str(folder / "tokenizer.json"))


def save_without_tokenizer_json(folder):
    save_byte_level_tokenizer(folder, tokenizer_class="GPT2Tokenizer").model.save(str(folder))
    (folder / "tokenizer.json").unlink()


def save_with_a_token_only_in_the_config(folder):
    size = save_byte_level_tokenizer(folder).get_vocab_size()
    save_byte_level_tokenizer(folder, added_tokens_decoder={size: {"content": "</s>", "special": True}})


def save_with_baked_in_truncation(folder):
    tokenizer = save_byte_level_tokenizer(folder)
    tokenizer.enable_truncation(3)
    tokenizer.save(str(folder / "tokenizer.json"))


def save_with_added_spaces(folder):
    """Like Gemma's: no space is put before a text, and runs of them are added tokens."""
    tokenizer = save_byte_fallback_tokenizer(folder)
    tokenizer.pre_tokenizer, tokenizer.normalizer = None, normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_tokens(["▁▁", AddedToken("▁▁▁▁", normalized=False), "\n\n"])
    tokenizer.save(str(folder / "tokenizer.json"))


def save_with_metaspace_decoder(folder):
    """Like T5's."""
    tokenizer = save_byte_fallback_tokenizer(folder)
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_tokens(["▁▁a▁"])
    tokenizer.save(str(folder / "tokenizer.json"))


KINDS = [
    save_byte_level_tokenizer,
    save_byte_fallback_tokenizer,
    save_old_llama_tokenizer,
    save_without_tokenizer_json,
    save_with_a_token_only_in_the_config,
    save_with_baked_in_truncation,
    save_with_added_spaces,
    save_with_metaspace_decoder,
]


@pytest.mark.parametrize("save", KINDS)
def test_streamed_text_stop_strings_and_offsets_equal_transformers(tmp_path, engine, save):
    (folder := tmp_path / "other").mkdir()
    save(folder)
    (engine.tokenizer, engine.template), theirs = load(folder), AutoTokenizer.from_pretrained(folder)
    rng = random.Random(0)
    # Runs that spell whole characters: for bytes that spell none, decoders differ in how many U+FFFD they give.
    runs = [[token] for token in range(len(theirs)) if "\ufffd" not in theirs.decode([token])]
    runs += [[token] for token in theirs.added_tokens_decoder] * 10
    runs += [theirs.encode(text, add_special_tokens=False) for text in ["🦊é", " the cat", "    a"]] * 30
    for _ in range(25):
        tokens, skip = [token for run in rng.choices(runs, k=6) for token in run], rng.random() < 0.5
        script = [first(tokens[:1]), *(later([token]) for token in tokens[1:]), later([], finish_reason="length")]
        whole = theirs.decode(tokens, skip_special_tokens=skip)
        stop = whole[(at := rng.randrange(len(whole))) : at + rng.randint(1, 3)]
        events = parse_events(engine.post(script, stream=True, stop=stop, skip_special_tokens=skip).text)
        assert "".join(event["choices"][0]["delta"]["content"] for event in events) == whole.partition(stop)[0]

        prompt = theirs.encode("one", add_special_tokens=False)
        texts = [theirs.decode(prompt + tokens[:count])[3:] for count in range(len(tokens) + 1)]
        script = [first(tokens, logprobs=[TokenLogprobs(0, 1, [], [])] * len(tokens), finish_reason="length")]
        (choice,) = engine.post(script, prompt=prompt, logprobs=0, skip_special_tokens=False).json()["choices"]
        assert choice["text"] == texts[-1]
        for offset, text in zip(choice["logprobs"]["text_offset"], texts, strict=False):
            assert offset == len(text) or "\ufffd" in text


@pytest.mark.parametrize("save", KINDS)
def test_escaped_text_has_no_control_token_and_reads_the_same(tmp_path, save):
    save(tmp_path)
    (ours, _), rng = load(tmp_path), random.Random(0)
    controls = sorted(ours.control_tokens(""))
    escape, words = Escaper(controls), [*controls, "<", "|", ">", " cat", "a", "\n"]
    for _ in range(200):
        text = "a" + "".join(rng.choices(words, k=6))
        tokens = ours.encode(escape(text), False)
        assert not set(tokens) & set(ours.markers.values())
        assert ours.encode(escape(text), True) == ours.encode("", True) + tokens
        if save is not save_with_metaspace_decoder:  # which cannot decode byte pieces
            assert "".join(decode_pieces(ours, tokens, skip_special_tokens=True)) == text


def test_roles_that_are_not_declared_special_are_control_tokens(tmp_path):
    saved = save_byte_level_tokenizer(tmp_path)
    saved.add_tokens(["<\uff5cUser\uff5c>", "[INST]", "<table>", "\n\n"])
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer, _ = load(tmp_path)
    assert tokenizer.control_tokens("[INST]\n\n") - tokenizer.markers.keys() == {"<\uff5cUser\uff5c>", "[INST]"}


@pytest.mark.parametrize("save", KINDS)
def test_encoding_and_decoding_equal_transformers(tmp_path, save):
    save(tmp_path)
    (ours, _), theirs = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        for special in True, False:
            tokens = ours.encode(text, special)
            assert tokens == theirs.encode(text, add_special_tokens=special)
            assert "".join(decode_pieces(ours, tokens, skip_special_tokens=True)) == theirs.decode(
                tokens, skip_special_tokens=True
            )


def test_a_published_model_equals_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    (ours, template), theirs = load(name), AutoTokenizer.from_pretrained(name)
    prompt = render(template, [*CHAT, {"role": "user", "content": "".join(TEXTS)}])
    assert prompt == theirs.apply_chat_template(
        [*CHAT, {"role": "user", "content": "".join(TEXTS)}], add_generation_prompt=True, tokenize=False
    )
    assert ours.encode(prompt, True) == theirs.encode(prompt)
    tokens = random.Random(0).choices(range(len(theirs)), k=20_000)
    assert "".join(decode_pieces(ours, tokens, skip_special_tokens=False)) == theirs.decode(tokens)


def test_a_tokenizers_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    save_byte_level_tokenizer(tmp_path, auto_map={"AutoTokenizer": ["letters.Letters", None]})
    (tmp_path / "letters.py").write_text(
        "from transformers import PreTrainedTokenizer\n"
        "class Letters(PreTrainedTokenizer):\n"
        "    vocab_size = 128\n"
        "    def get_vocab(self): return {chr(i): i for i in range(128)}\n"
        "    def _tokenize(self, text): return list(text)\n"
        "    def _convert_token_to_id(self, token): return ord(token[0])\n"
        "    def _convert_id_to_token(self, index): return chr(index)\n"
        "    def convert_tokens_to_string(self, tokens): return ''.join(tokens)\n"
    )
    assert load(tmp_path)[0].encode("ab", False) != [97, 98]
    trusted, _ = load(tmp_path, trust_remote_code=True)
    assert trusted.encode("ab", False) == [97, 98]
    assert [trusted.token_bytes(token) for token in (97, 5000)] == [b"a", b""]


@pytest.mark.parametrize("save", [save_byte_level_tokenizer, save_byte_fallback_tokenizer])
def test_a_character_is_held_until_it_is_whole(tmp_path, save):
    save(tmp_path)
    tokenizer, _ = load(tmp_path)
    fox = tokenizer.encode("🦊", False)[-4:]
    assert [tokenizer.token_bytes(token) for token in fox] == [b"\xf0", b"\x9f", b"\xa6", b"\x8a"]
    (cat,) = tokenizer.encode("the cat", False)[1:]
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=True)
    pieces = [detokenizer.push(token) for token in [cat, *fox, 2, 10_000, fox[0], cat, fox[0]]]
    assert pieces == [" cat", "", "", "", "🦊", "", "", "", "\ufffd cat", ""]
    assert detokenizer.flush() == "\ufffd"


def test_stop_strings_are_found_however_the_text_is_cut():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(2000):
        stop, pieces = word(4), [word(3) for _ in range(6)]
        scanner, seen, shown = StopScanner([stop, "zz"], keep_stop=False), "", ""
        for piece in pieces:
            seen, shown = seen + piece, shown + scanner.push(piece, may_stop=True)
            if scanner.found:
                break
            assert stop.startswith(seen[len(shown) :]), "only the start of a stop string is held back"
        assert shown + scanner.push("", may_stop=True, is_last=True) == "".join(pieces).partition(stop)[0]
        assert bool(scanner.found) == (stop in "".join(pieces))


TEMPLATES = {
    "tokens": "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ pad_token }}",
    "blocks": "{% for m in messages %}\n {% if loop.first %}{% continue %}{% endif %}\n{{ m.content }}\n{% endfor %}",
    "trim": "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}{{ add_generation_prompt }}",
    "json": "{{ messages[0] | tojson }}{{ messages[1] | tojson(indent=2) }}{{ tools }}{{ messages[2].content }}",
    "date": "{{ strftime_now('%Y') }}{{ flavour }}{{ messages[-1].content }}",
    "generation": "{% for m in messages %}{% generation %}\n<{{ m.content }}>{% endgeneration %}\n{% endfor %}",
}


@pytest.mark.parametrize("continuing", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_equal_transformers(tmp_path, name, continuing):
    pad = {"content": "<|pad|>", "__type": "AddedToken"}
    save_byte_level_tokenizer(tmp_path, chat_template=TEMPLATES[name], pad_token=pad)
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=not continuing, continue_final_message=continuing, flavour="mint"
    )
    assert render(load(tmp_path)[1], continuing=continuing, flavour="mint") == expected


def test_where_a_template_comes_from(tmp_path):
    save_byte_level_tokenizer(tmp_path, chat_template=None)
    assert load(tmp_path)[1] is None
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    save_byte_level_tokenizer(tmp_path, chat_template=named)
    assert render(load(tmp_path)[1]) == "named"
    (tmp_path / "chat_template.jinja").write_text("beside")
    assert render(load(tmp_path)[1]) == "beside"
    (tmp_path / "mine.jinja").write_text("file", encoding="utf-8-sig")
    assert render(load(tmp_path, chat_template=str(tmp_path / "mine.jinja"))[1]) == "file"
    settings = {"chat_template": "{{ a }}{{ b }}", "default_chat_template_kwargs": {"a": 1, "b": 2}}
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "config.json").write_text("{}")
    _, inline = load(elsewhere, tokenizer=str(tmp_path), **settings)
    assert render(inline, b=3) == "13"


def test_developer_is_system_unless_the_template_knows_it(tmp_path):
    save_byte_level_tokenizer(tmp_path)
    turn = [{"role": "developer", "content": ""}]
    assert render(load(tmp_path, chat_template="{{ messages[0].role }}")[1], turn) == "system"
    assert render(load(tmp_path, chat_template="{{ messages[0].role == 'developer' }}")[1], turn) == "True"


def test_turns_are_joined_only_for_a_template_that_refuses_them_apart(tmp_path):
    save_byte_level_tokenizer(tmp_path)
    turns = [{"role": role, "content": role[0]} for role in ("system", "developer", "user", "system", "user")]
    lenient = "{% for turn in messages %}[{{ turn.content }}]{% endfor %}"
    strict = "{% for turn in messages[1:] if turn.role == 'system' %}{{ raise_exception('No') }}{% endfor %}" + lenient
    assert render(load(tmp_path, chat_template=lenient)[1], turns) == "[s][d][u][s][u]"
    assert render(load(tmp_path, chat_template=strict)[1], turns) == "[s\n\nd\n\ns][u\n\nu]"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_refuses_the_request(tmp_path, source, message):
    save_byte_level_tokenizer(tmp_path, chat_template=source)
    with pytest.raises(RequestError, match=message):
        render(load(tmp_path)[1])


def test_what_a_template_changes_lasts_for_one_rendering(tmp_path):
    save_byte_level_tokenizer(tmp_path, chat_template="{{ messages.pop().role }}{{ seen.append(1) or seen }}")
    template, turns = load(tmp_path, default_chat_template_kwargs={"seen": []})[1], [{"role": "user", "content": "a"}]
    assert [render(template, turns) for _ in range(2)] == ["user[1]"] * 2


def test_start_up_mistakes_are_named(tmp_path):
    with pytest.raises(StartupError, match="holds no tokenizer"):
        load(tmp_path)
    save_byte_level_tokenizer(tmp_path)
    with pytest.raises(StartupError, match=r"cannot read the chat template missing\.jinja"):
        load(tmp_path, chat_template="missing.jinja")
    with pytest.raises(StartupError, match="not valid Jinja, at line 1"):
        load(tmp_path, chat_template="{% if %}")
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0"})[:-1])
    with pytest.raises(StartupError, match=r"cannot read .*tokenizer\.json"):
        load(tmp_path)


PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"


@pytest.mark.parametrize(
    "body",
    [
        PARTS,
        "{{ m.content[0].text }}",
        "{% if m.role == 'system' %}{{ m.content + '' }}{% else %}" + PARTS + "{% endif %}",
        "{% if m.content is string %}{{ m.content }}{% else %}parts{% endif %}",
    ],
)
def test_each_role_gets_its_text_in_the_form_that_the_template_reads(tmp_path, body):
    save_byte_level_tokenizer(tmp_path, chat_template="{% for m in messages %}" + body + "|{% endfor %}")
    assert render(load(tmp_path)[1], continuing=True) == "|".join(turn["content"] for turn in CHAT)


@pytest.mark.parametrize("system", ["", "{{ raise_exception('No system role') }}"])
def test_instructions_that_a_template_would_not_show_come_from_the_user(tmp_path, system):
    source = "{% for m in messages %}{% if m.role == 'system' %}" + system + "{% else %}[{{ m.content }}]{% endif %}"
    save_byte_level_tokenizer(tmp_path, chat_template=source + "{% endfor %}")
    assert render(load(tmp_path)[1], CHAT[:2]) == "[Be <brief> & kind, é.\n\n Hi ]"


def test_a_default_that_the_template_never_reads_is_refused(tmp_path):
    save_byte_level_tokenizer(tmp_path, chat_template="{{ enable_thinking }}")
    with pytest.raises(StartupError, match="never reads; did you mean enable_thinking"):
        load(tmp_path, default_chat_template_kwargs={"enable_thinkng": False})
