"""Reads a command line and its --config file into a config dataclass, by vLLM's rules, and tells all faults at once."""

import argparse
import dataclasses
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec

from spillgate.engine.errors import StartupError, suggestion
from spillgate.server.cli.config_file import read_entries
from spillgate.server.cli.foreign import Foreign, Takes
from spillgate.server.cli.help import format_help
from spillgate.server.cli.settings import BOOLEANS, Setting, flag_of, quantity, settings_of
from spillgate.server.cli.vllm_flags import SHORT_FLAGS

__all__ = ["Parser", "lay_over", "parse", "settings_of"]

logger = logging.getLogger(__name__)

Config = TypeVar("Config")

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)  # so -1 is a value
_ALIASES = SHORT_FLAGS | {"-h": "help", "-i": "input_file", "-o": "output_file"}
_ALIASES |= {"--conversations": "requests", "--dataset-path": "workload"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)  # one line, without the usage text


def parse(
    config: type[Config],
    argv: list[str],
    *,
    command: str,
    foreign: Mapping[str, Foreign] | None = None,
    common: Sequence[str] = (),
) -> Config:
    """Flags beat the file, which beats the defaults. The first field may also be given without its flag."""
    reading = _Reading(settings_of(config), foreign or {})
    flags = list(reading.split(argv))
    if any(flag.name == "help" for flag in flags):
        print(format_help(config, command, _ALIASES, common), end="")
        sys.exit(0)
    for file in [flag.value for flag in flags if flag.name == "config"][-1:]:
        with reading.noting_faults():
            overruled = {flag.name for flag in flags if not flag.keys} - reading.settings.keys()
            reading.take(each for each in reading.read_keys(read_entries(Path(file))) if each.name not in overruled)
    reading.take(flag for flag in flags if flag.name != "config")

    first = reading.first
    if reading.values.get("models"):  # the list may be all there is
        reading.values.setdefault(first.name, "")
    elif first.default is dataclasses.MISSING and not reading.values.get(first.name):
        if not (reading.has_skipped or any(flag.name == first.name and flag.value for flag in flags)):
            example = f"spillgate {command} {first.name.upper()}"
            reading.faults.append(f"name a {first.name}, as in `{example}`: {first.help}")
        reading.values[first.name] = first.read([*first.choices, "?"][0])  # so that the rest can be checked
    return reading.build(config)


def lay_over(config: type[Config], base: dict[str, Any], own: dict[str, Any], foreign: Mapping[str, Foreign]) -> Config:
    """`own` is read as a file's keys are. `base` holds values that have been read already."""
    reading = _Reading(settings_of(config), foreign)
    reading.values |= base
    texts = {key: json.dumps(value) if isinstance(value, int | float) else value for key, value in own.items()}
    reading.take(reading.read_keys((key, value, "") for key, value in texts.items()))
    return reading.build(config)


class _Entry(NamedTuple):
    name: str
    keys: tuple[str, ...]  # a path into the flag's JSON
    value: Any
    where: str = ""


class _Reading:
    """A word that has no place is never repeated in a message, as it may be a piece of a secret."""

    def __init__(self, settings: dict[str, Setting], foreign: Mapping[str, Foreign]) -> None:
        self.settings, self.first = settings, next(iter(settings.values()))
        self._foreign = {name: flag for name, flag in foreign.items() if name not in settings or flag.name == name}
        self.values: dict[str, Any] = {}
        self.faults: list[str] = []
        self.has_skipped = False  # words after an unknown flag
        self._ignored: dict[str, str] = {}
        self._notes: list[str] = []
        self._takes: dict[str, Takes] = {"help": "nothing", "config": "one"}
        for name, each in settings.items():
            self._takes[name] = "nothing" if each.kind is bool else "several" if each.takes_several else "one"
        self._takes |= {name: flag.takes for name, flag in self._foreign.items()}
        # Each way to write a flag, with its name and whether that turns it on.
        self._spellings = {name: (name, True) for name in self._takes}
        for name in (name for name, takes in self._takes.items() if takes == "nothing" and name != "help"):
            opposite = re.sub("^(en|dis)able_", lambda word: "disable_" if word[1] == "en" else "enable_", name)
            for spelling, is_on in (f"no_{name}", False), (opposite, False), (f"no_{opposite}", True):
                self._spellings.setdefault(spelling, (name, is_on))

    @contextmanager
    def noting_faults(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except (ValueError, StartupError) as error:
            self.faults.append(f"{where}: {error}" if where else str(error))

    def split(self, argv: list[str]) -> Iterator[_Entry]:
        end = argv.index("--") if "--" in argv else len(argv)
        starts = [at for at, word in enumerate(argv[:end]) if _FLAG.fullmatch(word)]
        free, named, is_hidden = argv[: [*starts, end][0]], None, False
        for start, stop in zip(starts, [*starts[1:], end], strict=False):
            head, *attached = re.sub(r"^-O(\d)", r"-O=\1", argv[start]).split("=", 1)
            flag, *keys = head.split(".")
            try:
                name, is_on = self._resolve(flag)
            except ValueError as error:
                self.faults += [] if is_hidden else [str(error)]
                self.has_skipped |= stop > start + 1
                continue
            words = [*attached, *argv[start + 1 : stop]]
            takes = "one" if keys else self._takes[name]
            is_hidden = not words and name in self.settings and self.settings[name].is_secret and takes != "one or none"
            count = len(words) if takes == "several" and not attached else min(1, len(words))
            if takes == "nothing":  # but for true or false
                count = int(bool(attached) or " ".join(words[:1]).lower() in ("true", "false"))
            if rest := words[count:]:
                if len(free + rest) > 1 and not self.first.takes_several:
                    self.faults.append(f"{flag_of(name)} is followed by too many words; put a value in quotes")
                else:
                    free += rest
            if takes == "nothing":
                yield _switch(name, is_on, words[0] if count else "true")
            elif not words and takes != "one or none":
                self.faults.append(f"{flag_of(name)}: expected one argument")
            else:
                value = words[:count] if takes == "several" else words[0] if words else "true"
                named = value if name == self.first.name else named
                yield _Entry(name, tuple(keys), value)
        if free := free + argv[end + 1 :]:
            value = free if self.first.takes_several else free[0]
            if named not in (None, value) or (len(free) > 1 and not self.first.takes_several):
                self.faults.append(f"the {self.first.name} is given twice")
            elif named is None:
                yield _Entry(self.first.name, (), value)

    def _resolve(self, flag: str) -> tuple[str, bool]:
        given = _ALIASES.get(flag) or (flag[2:].replace("-", "_") if flag.startswith("--") else flag)
        if given in self._spellings:
            return self._spellings[given]
        longer = {meaning: each for each, meaning in reversed(self._spellings.items()) if each.startswith(given)}
        if len(longer) == 1:
            return next(iter(longer))
        if longer:
            ours_first = sorted(longer, key=lambda meaning: (meaning[0] not in self.settings, meaning))
            options = ", ".join(flag_of(longer[meaning]) for meaning in ours_first[:4])
            raise ValueError(f"{flag} is ambiguous: it may be {options}{' or others' * (len(longer) > 4)}")
        raise ValueError(f"unknown argument {flag}{suggestion(flag, map(flag_of, self._takes))}")

    def read_keys(self, entries: Iterable[tuple[str, Any, str]]) -> Iterator[_Entry]:
        """A key is never an abbreviation, so that a slip in a file that lasts cannot come to mean something."""
        for key, value, where in entries:
            spelling, *keys = key.split(".")
            name, is_on = self._spellings.get(spelling, ("", True))
            if name in ("", "help", "config"):
                key = spelling.replace("_", "-")
                hint = suggestion(key.lower(), (flag_of(each)[2:] for each in self.settings))
                if value is not None:
                    self.faults.append(f"{where}: unknown key {key!r}{hint}".removeprefix(": "))
            elif value is not None or (name in self.settings and self.settings[name].is_secret):
                entry = _Entry(name, tuple(keys), value) if is_on else _switch(name, is_on, str(value))
                yield entry._replace(where=where)

    def take(self, entries: Iterable[_Entry]) -> None:
        """A dotted key is laid over its flag's JSON, wherever that stands."""
        ours: list[_Entry] = []
        for entry in entries:
            with self.noting_faults(entry.where):
                ours += self._translate(entry)
        listed: set[str] = set()
        for name, keys, value, where in sorted(ours, key=lambda entry: bool(entry.keys)):
            with self.noting_faults(where):
                setting = self.settings[name]
                if keys and not setting.takes_json:
                    raise ValueError(f"{setting.flag} is not JSON, so it has no keys")
                value = _with_key(msgspec.to_builtins(self.values.get(name)), keys, value) if keys else value
                value = setting.read(value)
                self.values[name] = self.values[name] + value if name in listed else value
                listed |= {name} if setting.takes_several else set()

    def _translate(self, entry: _Entry) -> list[_Entry]:
        name, keys, value, where = entry
        if not (flag := self._foreign.get(name)):
            return [entry]
        settings = flag.translate(flag_of(name), _with_key(None, keys, value) if keys else value)
        if settings is None:
            self._ignored[flag_of(name)] = flag.hint
            return []
        if str(settings.get(name, value)).lower() != str(value).lower():
            self._notes.append(f"{flag_of(name)} {value} is taken as {settings[name]}")
        paths = {tuple(path.split(".")): each for path, each in settings.items()}
        return [_Entry(path[0], path[1:], each, where) for path, each in paths.items()]

    def build(self, config: type[Config]) -> Config:
        """A config stops at its first fault. Without the setting that this names, it shows the next."""
        while True:
            try:
                built = config(**self.values)
                break
            except StartupError as error:
                named = _flags_in(str(error))
                if not set(named) & {flag for fault in self.faults for flag in _flags_in(fault)[:1]}:
                    self.faults.append(str(error))
                culprit = next((name for name in named if name in self.values and name != self.first.name), None)
                if not culprit:
                    break
                del self.values[culprit]
        if faults := list(dict.fromkeys(self.faults)):
            raise StartupError(faults[0] if len(faults) == 1 else "\n  ".join([f"{len(faults)} faults:", *faults]))
        if self._ignored:
            listed = ", ".join(f"{flag} ({hint})" if hint else flag for flag, hint in self._ignored.items())
            logger.warning("These flags of vLLM's mean nothing here, and are ignored: %s", listed)
        for note in self._notes:
            logger.warning("%s", note)
        return built


def _switch(name: str, is_on: bool, text: str) -> _Entry:
    return _Entry(name, (), BOOLEANS[text.lower()] == is_on if text.lower() in BOOLEANS else text)


def _flags_in(message: str) -> list[str]:
    return [flag.replace("-", "_") for flag in re.findall(r"--([a-z][a-z0-9-]*)", message)]


def _with_key(earlier: Any, keys: tuple[str, ...], given: Any) -> dict[str, Any]:
    """The `earlier` JSON with a value at a path. A last key that ends in + adds items, between commas, to a list."""
    whole: dict[str, Any] = earlier if isinstance(earlier, dict) else {}
    key = keys[0]
    if keys[1:]:
        return whole | {key: _with_key(whole.get(key), keys[1:], given)}
    if key.endswith("+"):
        items = whole.get(key[:-1])
        return whole | {key[:-1]: [*(items if isinstance(items, list) else []), *str(given).split(",")]}
    if isinstance(given, str):
        with suppress(ValueError):
            given = quantity(given) if re.fullmatch(r"[0-9.]+[kKmMgGtT]", given) else json.loads(given)
    are_objects = isinstance(given, dict) and isinstance(whole.get(key), dict)
    return whole | {key: whole[key] | given if are_objects else given}
