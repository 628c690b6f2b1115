"""The `spillgate` command. A subcommand's modules are imported only when it runs."""

import sys
from importlib import import_module
from importlib.metadata import version

from spillgate.engine.errors import StartupError
from spillgate.server import logs
from spillgate.server.cli.flags import Parser

COMMANDS = {
    "serve": ("spillgate.server.cli.serve", "serve a model over the OpenAI API"),
    "preload": ("spillgate.server.cli.preload", "keep a model's weights ready, for servers to map as they start"),
    "plan": ("spillgate.server.cli.plan", "work out how many contexts a machine would hold, from config.json alone"),
    "quantize": ("spillgate.server.cli.quantize", "round a model to 4 bits, with calibration, into a new folder"),
    "chat": ("spillgate.server.cli.chat", "load a model and talk to it, or talk to a running server"),
    "run-batch": ("spillgate.server.cli.run_batch", "answer a file of requests in OpenAI's batch format"),
    "bench": ("spillgate.server.cli.bench.command", "put a load on an OpenAI-compatible server and time it"),
    "watermark": ("spillgate.server.cli.watermark", "detect the watermark in a text"),
    "doctor": ("spillgate.server.cli.doctor", "check every kernel on this machine, and print a table for a bug report"),
}


def main() -> int:
    parser = Parser(prog="spillgate", description="A small, fast, OpenAI-compatible LLM inference server.")
    parser.add_argument("--version", action="version", version=version("spillgate"))
    commands = parser.add_subparsers(dest="command", title="commands")
    for name, (_, description) in COMMANDS.items():
        commands.add_parser(name, help=description)
    logs.configure()
    try:
        if (command := parser.parse_args(sys.argv[1:2]).command) is None:
            parser.print_help()
            return 2
        return int(import_module(COMMANDS[command][0]).main(sys.argv[2:]))
    except StartupError as error:
        print(f"spillgate: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
