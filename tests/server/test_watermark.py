"""The watermark over HTTP and on the command line."""

import io
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from serving import serve
from spillgate.engine.errors import StartupError
from spillgate.server.cli import serve as serve_command
from spillgate.server.cli import watermark

KEY = 12345678901234567890
CONFIG = json.dumps({"key": KEY})
SAMPLED = {"temperature": 1, "max_tokens": 60, "ignore_eos": True, "return_token_ids": True, "seed": 1}


@pytest.fixture(scope="module")
def marking(model_folder, tmp_path_factory):
    key_file = tmp_path_factory.mktemp("secret") / "key"
    key_file.write_text(f"{KEY}\n")
    flags = ["--max-model-len", "256", "--watermark-config", json.dumps({"key_file": str(key_file)})]
    with serve(model_folder, *flags) as running:
        key_file.unlink()
        yield running


def detect(server, **body):
    reply = server.http.post("/v1/watermark/detect", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_replies_are_marked_and_counted_and_the_key_shows_nowhere(marking):
    def counts():
        statuses = "watermarked", "not_watermarked", "skipped"
        return [marking.metric("vllm:watermark_requests_total", status=status) for status in statuses]

    before = counts()
    marked = marking.choice(**SAMPLED, n=3)
    declined = marking.choice(**SAMPLED, prompt="the cat", watermarking=False, n=2)
    marking.choice(temperature=0)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 2, 1]

    found = detect(marking, token_ids=marked["token_ids"])
    assert found.keys() == {"score", "p_value", "num_scored_tokens", "is_watermarked"}
    assert found["is_watermarked"] and found["p_value"] < 1e-9 and found["num_scored_tokens"] == 60
    assert not detect(marking, token_ids=declined["token_ids"])["is_watermarked"]

    assert "Watermark" in marking.log
    for page in marking.log, *(marking.http.get(path).text for path in ("/metrics", "/openapi.json", "/v1/models")):
        assert str(KEY) not in page


def test_the_command_agrees_with_the_route_and_needs_no_torch(marking, model_folder, vocabulary, monkeypatch, capsys):
    text = "the cat and the dog sat on a café mat"
    ids = vocabulary.encode(text).ids
    wanted = detect(marking, text=text)
    assert wanted == detect(marking, token_ids=ids)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(ids).encode())))
    watermark.main(["detect", "--watermark-config", CONFIG])
    assert json.loads(capsys.readouterr().out) == wanted

    script = "import sys; from spillgate.server.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    arguments = ["watermark", "detect", "--watermark-config", CONFIG, "--tokenizer", model_folder]
    printed = subprocess.check_output([sys.executable, "-P", "-c", script, *arguments], input=text.encode())
    assert json.loads(printed) == wanted


@pytest.mark.parametrize(
    ("route", "body"),
    [("/v1/responses", {"input": "a"}), ("/v1/messages", {"messages": [{"role": "user", "content": "a"}]})],
)
def test_the_other_apis_can_opt_out(engine, route, body):
    assert engine.call(route, body | {"watermarking": False}).status_code == 200
    assert not engine.requests[-1].sampling.watermarking


@pytest.mark.parametrize(
    "body", [{}, {"text": "a", "token_ids": [1]}, {"token_ids": [-1]}, {"token_ids": [2**31]}, {"text": 5}], ids=str
)
def test_bad_bodies(engine, body):
    assert engine.call("/v1/watermark/detect", {"text": "a"}).status_code == 404
    engine.config = replace(engine.config, watermark_config={"key": KEY})
    assert engine.call("/v1/watermark/detect", {"text": ""}).json()["p_value"] == 1
    assert engine.call("/v1/watermark/detect", body).status_code == 400


@pytest.mark.parametrize(
    "words",
    [[CONFIG[:-1]], [str(KEY)], [f"[{KEY}]"], ["{key:", f"{KEY}}}"], ["alpha:0.1", f"key:{KEY}"], [f'{{"{KEY}": 1}}']],
    ids=["cut-short", "bare", "list", "split", "brace-expanded", "as-a-name"],
)
@pytest.mark.parametrize(
    "command",
    [lambda words: serve_command.main(["model", *words]), lambda words: watermark.main(["detect", *words])],
    ids=["serve", "detect"],
)
def test_a_mistyped_flag_is_not_echoed(command, words):
    with pytest.raises(StartupError, match="--watermark-config") as refusal:
        command(["--watermark-config", *words])
    assert str(KEY) not in str(refusal.value)


@pytest.mark.parametrize("value", [f"{{key:{KEY}}}", f"{{key: {KEY}", f"{KEY}", f"[{KEY}]", f"{{{KEY}: 1}}"])
def test_a_mistyped_config_file_does_not_show_the_key(tmp_path, value):
    (tmp_path / "serve.yaml").write_text(f"watermark-config: {value}\n")
    with pytest.raises(StartupError) as refusal:
        serve_command.main(["model", "--config", str(tmp_path / "serve.yaml")])
    assert str(KEY) not in str(refusal.value)


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), (b"\xff", "UTF-8"), (b"[-1]", "--tokenizer")])
def test_the_command_names_what_is_wrong_with_its_input(tmp_path, content, cause):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        watermark.main(["detect", str(tmp_path / "text"), "--watermark-config", CONFIG])
