"""Read settings from a YAML file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from spillgate.engine.errors import StartupError


def read_entries(path: Path) -> Iterator[tuple[str, Any, str]]:
    """Each key that has a value, that value, and where it stands.

    Scalars stay text, so that they are read exactly as a flag's would be. YAML's own guesses would turn the
    revision 0123456 into an octal number, and the model name `no` into false.
    """
    try:
        content = path.expanduser().read_bytes()
        yield from _entries(yaml.SafeLoader(content), path)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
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
        if not _is_null(node):
            yield name, _value(loader, node), where


def _value(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    return node.value


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
