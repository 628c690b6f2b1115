"""The server's flags as a script's own, and as keyword arguments."""

import argparse
import json
from dataclasses import dataclass
from typing import Any, TypeVar

from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError, suggestion
from spillgate.server.cli import flags
from spillgate.server.cli.vllm_flags import VLLM_FLAGS
from spillgate.server.config import ServerConfig

Parser = TypeVar("Parser", bound=argparse._ActionsContainer)


@dataclass(frozen=True, kw_only=True)
class EngineArgs(EngineConfig):
    """For `LLM(**asdict(arguments))`."""

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """For `LLM(**vars(parser.parse_args()))`, which reads the values."""
        for name, setting in flags.settings_of(EngineConfig).items():
            action = argparse.BooleanOptionalAction if setting.kind is bool else "store"
            parser.add_argument(setting.flag, dest=name, action=action, help=setting.help.replace("%", "%%"))
        return parser


def read_keywords(given: dict[str, Any]) -> ServerConfig:
    """By way of a command line, so that each value, and each of vLLM's settings, gets the answer that it gets there."""
    known, words = flags.settings_of(ServerConfig).keys(), []
    for name, value in given.items():
        is_unset = value is None and hasattr(ServerConfig, name)  # `asdict` also gives the fields that have no flag
        if not (is_unset or name in known | VLLM_FLAGS.keys()):
            raise StartupError(f"LLM has no setting {name}{suggestion(name, known)}")
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name}")
        elif isinstance(value, dict | list | tuple):
            words += [f"--{name}={json.dumps(value, default=str)}"] if value else []
        elif value is not None:
            words.append(f"--{name}={str(value).removeprefix('torch.') if name == 'dtype' else value}")
    return flags.parse(ServerConfig, words, command="serve", foreign=VLLM_FLAGS)
