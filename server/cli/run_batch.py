"""`spillgate run-batch`: answer a file of requests, with no server."""

import hashlib
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from tempfile import TemporaryFile

import httpx
from prometheus_client import start_http_server

from spillgate.engine.checkpoints.hub import expand_home
from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError
from spillgate.server import logs
from spillgate.server.batch.requests import Line, read_lines
from spillgate.server.batch.results import Results
from spillgate.server.batch.runner import Runner
from spillgate.server.cli import flags
from spillgate.server.cli.vllm_flags import VLLM_FLAGS
from spillgate.server.config import ServerConfig
from spillgate.server.embedded import Embedded
from spillgate.server.serving.generation import EngineGone
from spillgate.server.serving.metrics import merged

logger = logging.getLogger(__name__)

# A run resumes only if these are as they were. Those of speed and memory may change.
_SHAPE_REPLIES = """revision hf_overrides tokenizer tokenizer_revision quantization generation_config
override_generation_config chat_template default_chat_template_kwargs runner pooler_config"""
_HTTP_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class BatchConfig(ServerConfig):
    """Answer a file in OpenAI's batch format.

      spillgate run-batch MODEL -i requests.jsonl -o results.jsonl

    The same command resumes a run that was stopped. The exit code is 1 if any line failed.
    """

    input_file: str | None = setting(None, "the requests, one on each line: a path, a URL to GET, or - for stdin")
    output_file: str | None = setting(None, "the results, in the same order: a path, a URL to PUT, or - for stdout")
    output_tmp_dir: str = setting(".", "where results wait until they are sent to a URL")
    max_inflight: int | None = setting(None, "how many lines are under way at once (default: twice --max-num-seqs)")
    enable_metrics: bool = setting(False, "serve Prometheus' metrics at --host and --port while the batch runs")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.input_file and self.output_file):
            raise StartupError("name both files, as in `spillgate run-batch MODEL -i requests.jsonl -o results.jsonl`")
        self._require("max_inflight", self.max_inflight is None or 0 < self.max_inflight <= 2**16, "from 1 to 65536")


def main(argv: list[str]) -> int:
    config = flags.parse(BatchConfig, argv, command="run-batch", foreign=VLLM_FLAGS)
    logs.set_level(config.log_level)
    if not config.enable_log_requests:  # a refusal is logged here, with its line
        logging.getLogger("spillgate.server.api.request_log").disabled = True
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    lines = read_lines(_read_input(str(config.input_file)), _describe_model(config))
    if not lines:
        logger.warning("The input is empty.")
    elif all(line.fault for line in lines):
        cause = f"line {lines[0].number}: {lines[0].fault}"
        raise StartupError(f"no line of the input is a request with a custom_id, a url and a body ({cause})")
    try:
        with _open_results(config, lines) as results:
            if done := len(lines) - len(results.missing):
                logger.info("Resuming: %d of %d lines have their results.", done, len(lines))
            runner = Runner(results, len(lines))
            if results.missing:
                with Embedded(config) as server:
                    if config.enable_metrics:
                        with _explained(f"serve metrics on port {config.port}"):
                            start_http_server(config.port, config.host, merged(server.service.engine_metrics))
                    runner.run(server, config.max_inflight)
    except EngineGone as error:
        logger.error("%s %d of %d lines are left.", error, len(results.missing), len(lines))
        return 1
    except KeyboardInterrupt:
        logger.warning("Stopped. If the results go to a file, the same command resumes.")
        raise
    if results.failures:
        logger.error("%d of %d lines failed; the `error` of each says why.", results.failures, len(lines))
    return int(results.failures > 0)


def _describe_model(config: BatchConfig) -> str:
    folder = expand_home(config.model)
    model = str(folder.resolve()) if folder.exists() else config.model
    return repr([model, config.load_format == "dummy", *(getattr(config, name) for name in _SHAPE_REPLIES.split())])


def _read_input(name: str) -> bytes:
    with _explained("read the input"):
        if _is_url(name):
            return _checked(httpx.get(name, follow_redirects=True, timeout=_HTTP_SECONDS)).content
        return sys.stdin.buffer.read() if name == "-" else expand_home(name).read_bytes()


@contextmanager
def _open_results(config: BatchConfig, lines: list[Line]) -> Iterator[Results]:
    """They reach their destination, in order, if the block ends well."""
    name = str(config.output_file)
    path = expand_home(name)
    if _is_url(name):  # a signed URL's query may be new each time
        digest = hashlib.sha256(name.partition("?")[0].encode()).hexdigest()[:16]
        path = expand_home(config.output_tmp_dir) / f"batch-{digest}.jsonl"
    with _explained("write the results"):
        if name == "-" or (path.exists() and not path.is_file()):
            with nullcontext(sys.stdout.buffer) if name == "-" else path.open("wb") as pipe, TemporaryFile() as file:
                yield (results := Results(file, lines))
                results.copy_to(pipe)
            return
        with path.open("a+b") as file:
            yield (results := Results(file, lines))
            results.put_in_order()
    if _is_url(name):
        with _explained(f"send the results, which wait in {path}"), path.open("rb") as file:
            _checked(httpx.put(name, content=file, timeout=_HTTP_SECONDS))
        path.unlink()


def _is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _checked(reply: httpx.Response) -> httpx.Response:
    if not reply.is_success:  # httpx's own message would show the URL, which may be signed
        raise httpx.HTTPError(f"HTTP {reply.status_code} {reply.reason_phrase}")
    return reply


@contextmanager
def _explained(task: str) -> Iterator[None]:
    try:
        yield
    except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartupError(f"cannot {task}: {str(error) or type(error).__name__}") from error
