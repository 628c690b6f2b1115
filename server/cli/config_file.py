"""--config: a YAML file whose keys are flags' names."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from spillgate.engine.errors import StartupError

_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]+)?", re.IGNORECASE)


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
