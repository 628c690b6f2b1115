"""Run the real `spillgate` command on loopback, and build small tokenizers for tiny models."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SPILLGATE = str(Path(sys.executable).with_name("spillgate"))
CHATML = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ opening }}{% endif %}"
)
_CORPUS = ["the cat and the dog sat on a mat", "Hello world, one cat, one dog", "system user assistant"] * 4


def save_byte_level_tokenizer(folder, **settings):
    """Like GPT-2's and Qwen's. <|end|> is id 2."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|pad|>", "<|start|>", "<|end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_tokens(["<think>"])
    return _save(tokenizer, folder, {"bos_token": "<|start|>", "eos_token": "<|end|>", **settings})


def save_byte_fallback_tokenizer(folder, **settings):
    """Like Llama 2's and Mistral's: ▁ for a space, one put before the text, and <0xNN> for what has no piece."""
    draft = Tokenizer(models.BPE())
    draft.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    draft.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(vocab_size=330, special_tokens=reserved, show_progress=False)
    )
    trained = json.loads(draft.to_str())["model"]
    merges = [tuple(pair) for pair in trained["merges"]]
    tokenizer = Tokenizer(models.BPE(trained["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(reserved[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _save(tokenizer, folder, {"bos_token": "<s>", "eos_token": "</s>", **settings})


def _save(tokenizer, folder, settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return tokenizer


def run_spillgate(*arguments, **options):
    return subprocess.run([SPILLGATE, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def wait_until(holds, seconds=120):
    """Return what `holds` returns, once that is true. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := holds()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        self.http = httpx.Client(timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def url(self):
        return str(self.http.base_url).rstrip("/")

    def engine_process(self):
        return wait_until(psutil.Process(self.process.pid).children)[0]

    def wait_until_ready(self):
        wait_until(lambda: "Ready at" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.http.base_url = re.search(r"Ready at (\S+)/v1", self.log)[1]

    @staticmethod
    def request(fields):
        """The route and body for `fields`: a completion if they hold a prompt, and otherwise a chat."""
        body = {"temperature": 0, "max_tokens": 4} | fields
        if "prompt" in fields:
            return "/v1/completions", body
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]} | body

    def post(self, headers=None, **fields):
        route, body = self.request(fields)
        headers = {"Content-Type": "application/json"} | (headers or {})
        return self.http.post(route, content=json.dumps(body), headers=headers)

    def ask(self, **fields):
        reply = self.post(**fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def choice(self, **fields):
        return self.ask(**fields)["choices"][0]

    def chunks(self, **fields):
        reply = self.post(stream=True, **fields)
        assert reply.status_code == 200, reply.text
        return parse_events(reply.text)

    def open_stream(self, **fields):
        route, body = self.request({"stream": True} | fields)
        return self.http.stream("POST", route, json=body)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        (value,) = (s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
        return value


def parse_events(text):
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]


@contextlib.contextmanager
def launch(*arguments, env=None, cwd=None):
    """A server that is still starting, in a process group of its own."""
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"} | (env or {})
    with tempfile.NamedTemporaryFile("w") as log:
        command = [SPILLGATE, "serve", "--port", "0", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=cwd, start_new_session=True)
        server = Server(process, Path(log.name))
        try:
            yield server
        finally:
            server.http.close()
            process.kill()  # the engine follows by itself
            process.wait()


@contextlib.contextmanager
def serve(*arguments, **options):
    with launch(*arguments, **options) as server:
        server.wait_until_ready()
        yield server
