"""Which GGUF files a name such as `org/model-GGUF:Q4_K_M` stands for."""

import re
from contextlib import suppress
from pathlib import Path

from spillgate.engine.errors import StartupError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|imatrix|(^|/)mtp-", re.IGNORECASE)  # what is published beside one
_USUAL = "Q4_K_M"


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def split_name(name: str) -> tuple[str, str | None]:
    """A repository, and its file or quantization if GGUF is meant. An empty one is for the usual choice."""
    repository, colon, wanted = name.partition(":")
    if not colon and is_gguf(name) and name.count("/") > 1:
        owner, model, wanted = name.split("/", 2)
        return f"{owner}/{model}", wanted
    return repository, wanted if colon or name.lower().endswith(("-gguf", "_gguf")) else None


def local_files(path: Path) -> list[Path]:
    """Those that a path stands for: a GGUF, a folder that holds nothing else to run, or a folder and a quantization."""
    if path.is_file():
        return [path.with_name(name) for name in parts_of(path.name)] if _holds_gguf(path) else []
    if path.is_dir():
        is_ours = any(path.glob("*.gguf")) and not any(path.glob("*.safetensors*"))
        return [path / name for name in choose_in(path, "")] if is_ours else []
    folder, colon, wanted = str(path).rpartition(":")
    return [Path(folder, name) for name in choose_in(Path(folder), wanted)] if colon and Path(folder).is_dir() else []


def _holds_gguf(path: Path) -> bool:
    """Ollama names its files by their hashes."""
    with suppress(OSError), path.open("rb") as file:
        return is_gguf(path.name) or file.read(4) == b"GGUF"
    return is_gguf(path.name)


def usual_names(repository: str, wanted: str) -> list[str]:
    """For a mirror that lists no files."""
    model, wanted = re.sub("(?i)[-_]gguf$", "", repository.rpartition("/")[2]), (wanted or _USUAL).upper()
    return [f"{model}-{wanted}.gguf", f"{model}.{wanted}.gguf", f"{model}-{wanted}.gguf".lower()]


def choose_in(folder: Path, wanted: str) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]  # large ones often have a folder for each quantization
    return choose([str(path.relative_to(folder)) for path in paths], wanted, str(folder))


def parts_of(name: str) -> list[str]:
    if not (match := _PART.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}{match[3]}" for part in range(1, int(match[2]) + 1)]


def choose(names: list[str], wanted: str, place: str) -> list[str]:
    """The parts of one of the models among `names`."""
    if is_gguf(wanted):
        return parts_of(wanted)
    models = {parts_of(name)[0] for name in names if is_gguf(name) and not _NO_MODEL.search(name)}
    stems = {name: _PART.sub(r"\1\3", name)[: -len(".gguf")] for name in sorted(models)}
    ending = rf"(?i)(^|[-./]|(?<![0-9K])_){re.escape(wanted or _USUAL)}$"
    found = [name for name, stem in stems.items() if re.search(ending, stem) or (not wanted and len(stems) == 1)]
    found = [name for name in found if "-UD-" not in name] or found  # UD-Q4_K_M is another mix than Q4_K_M
    if len(found) == 1:
        return parts_of(found[0])
    if not stems:
        raise StartupError(f"{place} holds no GGUF of a model")
    fault = f"has {'more than one' if found else 'no'} GGUF for {wanted or _USUAL}"
    raise StartupError(f"{place} {fault}; after a colon, name one of: {', '.join(found or stems)}")
