import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError
from spillgate.server.cli import flags, serve
from spillgate.server.cli.bench.command import BenchConfig
from spillgate.server.cli.bench.sweep import SweepConfig
from spillgate.server.cli.chat import ChatConfig
from spillgate.server.cli.flags import settings_of
from spillgate.server.cli.models import ServeConfig
from spillgate.server.cli.quantize import QuantizeConfig
from spillgate.server.cli.vllm_flags import VLLM_FLAGS
from spillgate.server.config import ServerConfig


def parse(*argv, config=ServerConfig):
    return flags.parse(config, list(map(str, argv)), command="serve", foreign=VLLM_FLAGS)


@pytest.fixture
def from_file(tmp_path):
    def read(content, *argv):
        path = tmp_path / "serve.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse("--config", path, *argv)

    return read


def test_a_vllm_command_line():
    config = parse(
        *("org/my_model", "--max_model_len=8K", "-tp", 1, "--no-enable-prefix-caching", "--trust_remote_code"),
        *("--served-model-name", "a_1", "b", "--gpu-memory-utilization", "0.9", "--dtype", "half"),
        *("--override-generation-config", '{"top_k": 5}'),
    )
    assert config == ServerConfig(
        model="org/my_model",
        max_model_len=8192,
        enable_prefix_caching=False,
        trust_remote_code=True,
        served_model_name=("a_1", "b"),
        gpu_memory_utilization=0.9,
        dtype="half",
        override_generation_config={"top_k": 5},
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [("4096", 4096), ("8k", 8000), ("8K", 8192), ("1.5M", 1572864), ("4GiB", 4 << 30), ("4 GB", 4 * 10**9)],
)
def test_units(text, value):
    assert parse("m", "--kv-cache-memory-bytes", text).kv_cache_memory_bytes == value


@pytest.mark.parametrize(("text", "value"), [("auto", None), ("-1", -1)])
def test_a_context_length_left_to_the_engine(text, value):
    assert parse("--model", "m", "--max-model-len", text).max_model_len == value


def test_a_new_field_is_a_flag(capsys):
    @dataclass(frozen=True)
    class Draft:
        method: str
        tokens: int = 3

    @dataclass(frozen=True, kw_only=True)
    class Extended(ServerConfig):
        bits: Literal[4, 8] | None = setting(None, "50% smaller")
        draft: Draft | None = setting(None, "a drafter")
        peers: tuple[int, ...] = setting((), "ports")

    config = parse("m", "--bits", 4, "--draft", '{"method": "ngram"}', "--peers", 1, 2, config=Extended)
    assert (config.bits, config.draft, config.peers) == (4, Draft("ngram"), (1, 2))
    with pytest.raises(SystemExit):
        parse("--help", config=Extended)
    assert re.search(r"--bits \{4,8\}\s+50% smaller", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "name a model"),
        (["a", "--model", "b"], "given twice"),
        (["m", "--max-model-length=5"], "--max-model-length; did you mean --max-model-len?"),
        (["m", "--port", "http"], "--port must be a whole number, not 'http'"),
        (["m", "--port", "70000"], "--port must be between 0 and 65535"),
        (["m", "--port"], "--port: expected one argument"),
        (["m", "--dtype", "int8"], "--dtype must be one of auto, bfloat16"),
        (["m", "--max-model-len", "lots"], "a number of tokens"),
        (["m", "--default-chat-template-kwargs", "[1]"], "must be a JSON object"),
        (["m", "--api-key", ""], "--api-key must not be empty"),
        (["m", "-q", "int3"], "--quantization must be int8, fp8, int4"),
        (["m", "--generation-config", "folder"], "as --override-generation-config"),
        (["m", "--tokenizer-mode", "deepseek_v32"], "give one with --chat-template"),
        (["m", "--task", "classify"], "--task classify is not supported: only generate, embed"),
        (["m", "--enable-prompt-adapter"], "--enable-prompt-adapter is not supported"),
        (["m", "--lora-modules", "folder"], "--lora-modules takes NAME=PATH"),
        (["m", "--lora-modules", '{"name": "a"}'], "--lora-modules takes NAME=PATH"),
        (["m", "--lora-modules", "a=x", '{"name": "a", "path": "y"}'], "one name to two adapters"),
        (["m", "--lora-modules", "m=x"], "the model's own name"),
        (["m", "--decode_context_parallel_size=2"], "--decode-context-parallel-size 2 must divide --tensor"),
        (["m", "-pp", "0"], "--pipeline-parallel-size must be positive"),
        (["m", "--config", "/no/such.yaml"], "cannot read /no/such.yaml"),
    ],
)
def test_mistakes_are_named(argv, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        parse(*argv)


def test_flags_for_vllms_insides_get_one_warning(caplog):
    line = """--async-scheduling m --swap-space 4 -O3 -cc.pass_config.fuse true --no-enable-chunked-prefill
        --cudagraph-capture-sizes 1 2 --media-io-kwargs.video 0 --attention-config.backend X --swap-space 8"""
    assert parse(*line.split()) == ServerConfig(model="m")
    (warning,) = caplog.messages
    assert warning.count("--swap-space (see --kv-offloading-size)") == 1
    assert "--optimization-level" in warning and "--attention-config" in warning


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        (
            "--tensor-parallel 2 --max-model 1k --served a",
            {"tensor_parallel_size": 2, "max_model_len": 1000, "served_model_name": ("a",)},
        ),
        ("-tp=2 --max-model-len -1 --seed 1 --seed 2", {"tensor_parallel_size": 2, "max_model_len": -1, "seed": 2}),
        ("--disable-prefix-caching --enable-log-requests --disable-log-requests", {"enable_prefix_caching": False}),
        (
            "--no-enable-prefix --trust-remote-code=True --enforce-eager false",
            {"enable_prefix_caching": False, "trust_remote_code": True},
        ),
        ("--api-key a --api-key b c", {"api_key": ("a", "b", "c")}),
        ("--seed None --tokenizer '' --hf-token --max-model-len AUTO", {}),
        ("--hf-token hf_x --device-memory-utilization 0.5", {"hf_token": "hf_x", "gpu_memory_utilization": 0.5}),
        ("--tokenizer_mode mistral --config_format mistral --load_format mistral", {}),
        ("--attention-backend TRITON_ATTN --model-impl vllm --log-level INFO", {"attention_backend": "triton"}),
        ("--attention-backend FLASH_ATTN --kv-cache-dtype fp8_e5m2", {"kv_cache_dtype": "fp8"}),
        (
            "--task embed --convert none --override-pooler-config.dimensions 8",
            {"runner": "pooling", "pooler_config": {"dimensions": 8}},
        ),
        ("-q int8_per_channel_weight_only", {"quantization": "int8"}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        (
            """-sc.num_speculative_tokens=2 --speculative_config '{"method": "mtp", "num_speculative_tokens": 1}'""",
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
        ),
        (
            "--spec-model org/d.1 --spec-tokens 3",
            {"speculative_config": {"model": "org/d.1", "num_speculative_tokens": 3}},
        ),
        (
            """--rope-scaling.factor 4.0 --rope-scaling.rope_type yarn --rope-theta 5 --hf-overrides '{"a": {"b": 1}}'
            --hf-overrides.a.c 8K --hf-overrides.d+ x,y --hf-overrides.d+=z""",
            {
                "hf_overrides": {
                    "rope_scaling": {"factor": 4, "rope_type": "yarn"},
                    "rope_theta": 5,
                    "a": {"b": 1, "c": 8192},
                    "d": ["x", "y", "z"],
                }
            },
        ),
    ],
)
def test_vllms_spellings(line, settings):
    assert parse("m", *shlex.split(line)) == ServerConfig(model="m", **settings)


def test_a_value_that_is_taken_as_another_says_so(caplog):
    parse("m", "--kv-cache-dtype", "fp8_e5m2", "--hf-token", "hunter2")
    assert caplog.messages == ["--kv-cache-dtype fp8_e5m2 is taken as fp8"]


def test_all_faults_are_told_at_once(from_file):
    line = """m --device-ids 8 --port 70000 --block-size 3 --dtype int8 --max-num 4 --tool-call-parser hermse
        --nonsense 1 --kv-disk-dir d --kv-disk-size -1 -sc.method eagle3 --async-scheduling --seed"""
    with pytest.raises(StartupError) as refusal:
        from_file("grpc: true\nprot: 1", *line.split())
    heading, *faults = str(refusal.value).splitlines()
    causes = [
        *("--device-ids is not supported: choose GPUs", "--port must", "--block-size must"),
        *("--dtype must", "--max-num is ambiguous", "did you mean hermes?", "--nonsense", "--kv-disk-size must"),
        *("eagle3 needs a model", "--seed: expected", "line 1: --grpc is not", "line 2: unknown key 'prot'"),
    ]
    assert heading == f"{len(causes)} faults:" and all(any(cause in each for each in faults) for cause in causes)


@pytest.mark.parametrize(
    "line",
    [
        "m --hf-tokn hunter2",
        "m --hf-tokn=hunter2",
        "m --admin-key two hunter2",
        "m --api-key -hunter2",
        "--model m --hf-token a hunter2",
        'm --watermark-config {"key": hunter2}',
        "m --hf-token.x hunter2",
    ],
)
def test_a_slip_beside_a_secret_does_not_show_it(line):
    with pytest.raises(StartupError) as refusal:
        parse(*line.split())
    assert "hunter2" not in str(refusal.value)


def test_the_command_line_overrules_what_a_file_would_be_refused_for(from_file):
    config = from_file("data-parallel-size: 8\nspeculative-config: {method: ngram}", "m", "-dp", 1, "-sc.method", "mtp")
    assert config == ServerConfig(model="m", speculative_config={"method": "mtp"})


def test_help_begins_with_an_example_and_the_common_flags(capsys):
    with pytest.raises(SystemExit):
        serve.main(["--no-such-flag", "--help"])
    text = capsys.readouterr().out
    marks = [
        "\n  spillgate serve ",
        "\nCommon:",
        "\n  --port",
        "\nModel:",
        "\nKV cache:",
        "\n  --block-size",
        "\nHTTP:",
    ]
    assert sorted(marks, key=text.index) == marks
    listed = re.findall(r"^  --(?:\[no-\])?([a-z-]+)", text, re.MULTILINE)
    assert sorted(listed) == sorted({name.replace("_", "-") for name in settings_of(ServeConfig)} ^ {"model", "config"})


def test_every_remedy_names_real_flags():
    hints = " ".join(flag.hint for flag in VLLM_FLAGS.values())
    assert set(re.findall(r"--[a-z-]+", hints)) <= {each.flag for each in settings_of(ServerConfig).values()}


def test_a_refused_flag_may_ask_for_nothing(from_file):
    assert from_file("grpc: false", "m", "-pp", 1, "--no-grpc") == ServerConfig(model="m")


def test_origins_may_be_a_json_list_as_in_vllm():
    assert parse("m", "--allowed-origins", '["a", "b"]') == parse("m", "--allowed-origins", "a", "b")


def test_flags_beat_the_file(from_file):
    config = from_file("model: a\nport: 1\nseed: 2\nenforce-eager: true\n", "b", "--port", 3, "--no-enforce-eager")
    assert config == ServerConfig(model="b", port=3, seed=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(from_file, encoding):
    lines = [
        "model: no",
        "revision: 0123456",
        'port: "8080"',
        "max_model_len: 8k",
        "enable-prefix-caching: False",
        "tokenizer:",
        "served-model-name: [é, 3.10]",
        "api-key: 123",
        "default-chat-template-kwargs:",
        "  enable_thinking: false",
    ]
    assert from_file("\r\n".join(lines).encode(encoding)) == ServerConfig(
        model="no",
        revision="0123456",
        port=8080,
        max_model_len=8000,
        enable_prefix_caching=False,
        served_model_name=("é", "3.10"),
        api_key=("123",),
        default_chat_template_kwargs={"enable_thinking": False},
    )


def test_an_empty_file_and_a_negated_key(from_file):
    assert from_file("# nothing yet\n", "m") == ServerConfig(model="m")
    assert not from_file("no-enable-prefix-caching: true", "m").enable_prefix_caching


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\nmax-num-seq: 4", "line 2: unknown key 'max-num-seq'; did you mean max-num-seqs?"),
        ("block-size: 16\nblock_size: 32", "line 2: block_size is set twice"),
        ("enforce-eager: maybe", "line 1: --enforce-eager must be true or false"),
        ("port: [1, 2]", "--port must be a whole number"),
        ("port: 1\n\thost: x", "line 2: not valid YAML"),
        ("host:\xa0x\nport: 1", "no-break space"),
        ("port=1", "must hold lines of the form"),
        ("host: é".encode("latin-1"), "UTF-8"),
    ],
)
def test_mistakes_in_a_file_are_named(from_file, content, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        from_file(content, "m")


def test_the_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "outer")
    assert parse("m").accepted_keys == ("outer",)
    assert parse("m", "--api-key", "a", "b").accepted_keys == ("a", "b")


@pytest.mark.parametrize(
    ("config", "page"),
    [
        (ServeConfig, "configuration.md"),
        (BenchConfig, "performance.md"),
        (SweepConfig, "performance.md"),
        (QuantizeConfig, "models.md"),
        (ChatConfig, "chat.md"),
    ],
)
def test_every_flag_is_documented(config, page):
    documented = set(re.findall(r"--[a-z-]+", (Path(__file__).parents[2] / "docs" / page).read_text()))
    assert {setting.flag for setting in settings_of(config).values()} <= documented


def test_nested_values_are_typed_only_as_json_would(from_file):
    spelled = "0123456, no, 1_000, 12:30, 2024-01-01, 0x10, '5', 5, -1.5e3, True, false, null, ~"
    config = from_file(f"model: m\ndefault-chat-template-kwargs:\n  a: [{spelled}]\n  <<: {{1: on, a: 0}}\n")
    texts = ["0123456", "no", "1_000", "12:30", "2024-01-01", "0x10", "5"]
    assert config.default_chat_template_kwargs == {"a": [*texts, 5, -1500, True, False, None, None], "1": "on"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("speculative-config:\n  method: ngram\n  method: none", "line 3: this key is set twice"),
        ("""speculative-config: '{"a": {"b": 1, "b": 2}}'""", "b is set twice"),
        ("speculative-config: &a {b: *a}", "holds itself"),
        ("api-key: #hunter2", "--api-key has no value"),
        ("api-key: []", "--api-key has no value"),
        ("admin-key: #hunter2", "--admin-key has no value"),
        ("kv-store-url: ['valkey://:hunter2@host']", "--kv-store-url must be text"),
        ("admin-key: {hunter2: x}", "--admin-key must be text"),
        ("structured-outputs-config: {disable_any_whitespace: true}", "disable_any_whitespace is not supported"),
    ],
)
def test_what_would_be_lost_or_left_open_is_refused_and_no_secret_is_shown(from_file, content, message):
    with pytest.raises(StartupError, match=message) as refusal:
        from_file(content, "m")
    assert "hunter2" not in str(refusal.value)
