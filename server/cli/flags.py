"""Make a command line, its --help and its --config file out of a config dataclass."""

import argparse
import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec
import yaml

from spillgate.engine.errors import StartupError, suggestion
from spillgate.server.cli.vllm_flags import Foreign

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_QUANTITY = re.compile(r"(-?\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?(b?)", re.IGNORECASE)

_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]+)?", re.IGNORECASE)

Config = TypeVar("Config")

_ALIASES = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
    "requests": ["--conversations"],
}


@dataclass(frozen=True)
class Setting:
    name: str
    kind: Any  # the field's type, less None
    default: Any
    help: str
    unit: str | None
    is_secret: bool

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def takes_several(self) -> bool:
        return get_origin(self.kind) in (tuple, list)

    @property
    def takes_json(self) -> bool:
        return get_origin(self.kind) is dict or dataclasses.is_dataclass(self.kind)

    @property
    def item_kind(self) -> Any:
        return get_args(self.kind)[0] if self.takes_several else self.kind

    @property
    def choices(self) -> list[str]:
        return [str(choice) for choice in get_args(self.item_kind)] if get_origin(self.item_kind) is Literal else []

    def read(self, given: Any) -> Any:
        """The value that `given` stands for: text, a list of texts, or a mapping. Raises ValueError with the cause."""
        if self.is_secret and given in (None, []):  # to YAML, a key that starts with # is a comment
            raise ValueError(f"{self.flag} has no value; put it in quotes, or leave the line out")
        try:
            return msgspec.convert(self._interpret(given), self.kind | None, strict=False)
        except ValueError as error:
            found = f": {error}" if self.takes_json else "" if self.is_secret else f", not {given!r}"
            raise ValueError(f"{self.flag} must be {self._expectation()}{found}") from None

    def _interpret(self, given: Any) -> Any:
        if self.takes_several and self.unit:
            return [_quantity(str(each)) for each in (given if isinstance(given, list) else [given])]
        if self.takes_several and isinstance(given, list) and len(given) == 1:
            given = given[0] if isinstance(given[0], str) else given  # it may be a JSON list, as some of vLLM's are
        if not isinstance(given, str):
            return given
        if self.takes_several:
            return json.loads(given) if given.startswith('["') else [given]
        if self.takes_json:
            return json.loads(given, object_pairs_hook=self._without_repeats)
        if self.kind is bool:
            return _BOOLEANS.get(given.lower(), given)
        if self.unit:
            return self.default if given == "auto" else _quantity(given)
        if given.lower() in self.choices:
            return given.lower()
        return self.kind(given) if self.kind in (int, float) else given

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"{'a key' if self.is_secret else repeated[0]} is set twice")
        return dict(pairs)

    def _expectation(self) -> str:
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        if self.unit:
            return f"a number of {self.unit}, such as {'4GiB' if self.unit == 'bytes' else '8192 or 8K'}"
        if self.takes_json:
            return "a JSON object"
        return {bool: "true or false", int: "a whole number", float: "a number"}.get(self.item_kind, "text")


def settings_of(config: type) -> dict[str, Setting]:
    hints = get_type_hints(config)
    return {
        field.name: Setting(
            field.name,
            _without_none(hints[field.name]),
            field.default,
            field.metadata["help"],
            field.metadata.get("unit"),
            not field.repr,
        )
        for field in dataclasses.fields(config)
    }


def _without_none(hint: Any) -> Any:
    kinds = [kind for kind in get_args(hint) if kind is not NoneType]
    return kinds[0] if get_origin(hint) in (Union, UnionType) and len(kinds) == 1 else hint


def _quantity(text: str) -> int:
    """As in vLLM, 1k is 1000 and 1K is 1024. Spelled out, 1KB is 1000 and 1KiB is 1024."""
    if not (match := _QUANTITY.fullmatch(text.strip().replace("_", ""))):
        return int(text)
    number, prefix, binary, byte = match.groups("")
    if not prefix:
        return int(number)
    base = 1024 if binary or (prefix.isupper() and not byte) else 1000
    return int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def read_entries(path: Path) -> Iterator[tuple[str, Any, str]]:
    """Each key, its value or None, and where it stands.

    Scalars stay text, so that they are read exactly as a flag's would be. YAML's own guesses would turn the
    revision 0123456 into an octal number, and the model name `no` into false. Within a mapping, which stands
    for a flag's JSON, a scalar is a number, a boolean or null only if JSON would spell it so.
    """
    try:
        content = path.expanduser().read_bytes()
        yield from _entries(yaml.SafeLoader(content), path)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except RecursionError:
        raise StartupError(f"{path} is nested too deeply, or a value holds itself") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        unseen = "; the file holds a no-break space, which looks like a plain one" * ("\xa0".encode() in content)
        raise StartupError(f"{path}{line}: not valid YAML: {error.problem}{unseen}") from error
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _entries(loader: yaml.SafeLoader, path: Path) -> Iterator[tuple[str, Any, str]]:
    root = loader.get_single_node()
    if root is None or _is_null(root):
        return
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} must hold lines of the form `key: value`")
    seen = set()
    for key, node in root.value:
        name = str(key.value).strip().lstrip("-").replace("-", "_")
        where = f"{path}, line {key.start_mark.line + 1}"
        if name in seen:
            raise StartupError(f"{where}: {key.value} is set twice")
        seen.add(name)
        yield name, None if _is_null(node) else _value(node, path, is_json=False), where


def _value(node: yaml.Node, path: Path, *, is_json: bool) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, path, is_json=is_json) for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        if is_json and node.style is None:  # not quoted
            return None if _is_null(node) else _literal(node.value)
        return node.value
    mapping: dict[str, Any] = {}
    merged: dict[str, Any] = {}  # by `<<: *anchor`
    for key, value in node.value:
        if (name := str(key.value)) in mapping:
            raise StartupError(f"{path}, line {key.start_mark.line + 1}: this key is set twice")
        if key.tag == "tag:yaml.org,2002:merge" and isinstance(value, yaml.MappingNode):
            merged |= _value(value, path, is_json=True)
        else:
            mapping[name] = _value(value, path, is_json=True)
    return merged | mapping


def _literal(text: str) -> Any:
    return json.loads(text.lower()) if _LITERAL.fullmatch(text) else text


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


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
