"""Make a command line, its --help and its --config file out of a config dataclass."""

import argparse
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from spillgate.engine.errors import StartupError, suggestion
from spillgate.server.config_file import read_entries
from spillgate.server.settings import Setting, settings_of
from spillgate.server.vllm_flags import Foreign

Config = TypeVar("Config")

_ALIASES = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
    "requests": ["--conversations"],
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)  # one line, without the usage text


def parse(
    config: type[Config], argv: list[str], *, command: str, foreign: Mapping[str, Foreign] | None = None
) -> Config:
    """Flags beat the file, which beats the defaults. The first field may also be given without its flag."""
    settings = settings_of(config)
    foreign = {name: flag for name, flag in (foreign or {}).items() if name not in settings}
    first = next(iter(settings.values()))
    parser = _build_parser(command, config.__doc__, first, settings, foreign)
    namespace, unknown = parser.parse_known_args([_with_dashes(word) for word in argv])
    # A shell splits unquoted JSON. Refuse its first piece now, or the others, a key among them, would be echoed below.
    for name in (name for name, setting in settings.items() if setting.takes_json and name in namespace):
        try:
            settings[name].read(getattr(namespace, name))
        except ValueError as error:
            raise StartupError(str(error)) from error
    if unknown:
        word = unknown[0].partition("=")[0]
        raise StartupError(f"unknown argument {word}{suggestion(word, (s.flag for s in settings.values()))}")

    given = vars(namespace)
    if (positional := given.pop("positional")) and given.setdefault(first.name, positional) != positional:
        raise StartupError(f"the {first.name} is given twice, as {positional} and as {given[first.name]}")
    entries = list(read_entries(Path(given.pop("config")))) if "config" in given else []
    entries += [(name, value, "") for name, value in given.items()]

    values = {}
    for name, value, where in entries:
        try:
            if value is None and not (name in settings and settings[name].is_secret):
                continue
            if name in foreign:
                foreign[name].answer(name, value)
            else:
                values.update(_read(settings, name, value))
        except ValueError as error:
            raise StartupError(f"{where}: {error}" if where else str(error)) from error
    if first.default is dataclasses.MISSING and not values.get(first.name):
        raise StartupError(f"name a {first.name}, as in `spillgate {command} {first.name.upper()}`: {first.help}")
    return config(**values)


def _read(settings: dict[str, Setting], name: str, given: Any) -> dict[str, Any]:
    if name in settings:
        return {name: settings[name].read(given)}
    if (negated := settings.get(name.removeprefix("no_"))) and negated.kind is bool:
        return {negated.name: not negated.read(given)}
    key = name.replace("_", "-")
    raise ValueError(f"unknown key {key!r}{suggestion(key.lower(), (s.flag[2:] for s in settings.values()))}")


def _build_parser(
    command: str, description: str | None, first: Setting, settings: dict[str, Setting], foreign: Mapping[str, Foreign]
) -> Parser:
    parser = Parser(
        prog=f"spillgate {command}",
        usage=f"%(prog)s [{first.name.upper()}{' ...' * first.takes_several}] [options]",
        description=description,
        allow_abbrev=False,  # an abbreviation would break as soon as a similar flag is added
        argument_default=argparse.SUPPRESS,
    )
    count = "*" if first.takes_several else "?"
    parser.add_argument("positional", nargs=count, default=None, metavar=first.name.upper(), help=_help(first))
    parser.add_argument("--config", metavar="FILE", help="a YAML file whose keys are these flags' names; flags win")
    for setting in settings.values():
        flags = [setting.flag, *_ALIASES.get(setting.name, [])]
        text = f"the same as {first.name.upper()}" if setting is first else _help(setting)
        if setting.kind is bool:
            parser.add_argument(*flags, action=argparse.BooleanOptionalAction, help=text)
        elif setting.takes_several:
            parser.add_argument(*flags, action="extend", nargs="+", metavar=_metavar(setting), help=text)
        else:
            parser.add_argument(*flags, metavar=_metavar(setting), help=text)
    for name, flag in foreign.items():
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if flag.is_switch else {}
        parser.add_argument("--" + name.replace("_", "-"), *_ALIASES.get(name, []), **options, help=argparse.SUPPRESS)
    return parser


def _help(setting: Setting) -> str:
    shown = {True: "on", False: "off"}[setting.default] if isinstance(setting.default, bool) else setting.default
    suffix = f" (default: {shown})" if isinstance(shown, str | int | float) else ""
    return (setting.help + suffix).replace("%", "%%")


def _metavar(setting: Setting) -> str:
    if setting.choices:
        return "{" + ",".join(setting.choices) + "}"
    if setting.takes_json:
        return "JSON"
    return (setting.unit or {int: "N", float: "X"}.get(setting.item_kind) or setting.name.rpartition("_")[2]).upper()


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else word
