"""--help: the example and the common flags first, then the rest by section."""

import argparse
import inspect
from collections.abc import Mapping, Sequence

from spillgate.server.cli.settings import Setting, settings_of


class _Formatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """An indented paragraph is an example, and keeps its lines."""
        fill = super()._fill_text
        return "\n\n".join(each if each.startswith(" ") else fill(each, width, indent) for each in text.split("\n\n"))


def format_help(config: type, command: str, aliases: Mapping[str, str], common: Sequence[str]) -> str:
    first, *others = settings_of(config).values()
    parser = argparse.ArgumentParser(
        prog=f"spillgate {command}",
        usage=f"%(prog)s [{first.name.upper()}{' ...' * first.takes_several}] [options]",
        description=inspect.cleandoc(config.__doc__ or ""),
        formatter_class=_Formatter,
        add_help=False,
    )
    top = group = parser.add_argument_group("Common" if common else "Options")
    top.add_argument(first.name.upper(), help=f"{_help(first)}; also {first.flag}")
    # A command's own flags come before those that it takes from the server's.
    own = () if common else inspect.get_annotations(config)
    placed = {name: (top, setting) for name in common for setting in others if setting.name == name}
    for setting in others:
        group = parser.add_argument_group(setting.section) if setting.section else group
        placed.setdefault(setting.name, (top if setting.name in own else group, setting))
    for group, setting in placed.values():
        flags = [setting.flag, *(alias for alias, name in aliases.items() if name == setting.name)]
        if setting.kind is bool:
            flags[0] = flags[0].replace("--", "--[no-]", setting.default is True)
            group.add_argument(*flags, action="store_true", help=_help(setting))
        else:
            count = "+" if setting.takes_several else None
            group.add_argument(*flags, nargs=count, metavar=_metavar(setting), help=_help(setting))
    top.add_argument("--config", metavar="FILE", help="a YAML file whose keys are these flags' names; flags win")
    return parser.format_help()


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
