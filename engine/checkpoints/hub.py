"""Find a model's files: in a folder, in the Hugging Face cache, or by downloading them.

Files are asked for by name, as mirrors often list no folders, and all at one commit. The cache's name for a branch
moves to a new commit only once that has its weights, so a start without the hub always finds a whole model.
"""

import json
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import huggingface_hub
from huggingface_hub import constants, errors

from spillgate.engine.api import Source
from spillgate.engine.checkpoints.overrides import overridden, with_config
from spillgate.engine.errors import StartupError

logger = logging.getLogger(__name__)

TOKENIZER_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json"]
TOKENIZER_FILES = ["tokenizer.json", *TOKENIZER_SETTINGS, "chat_template.jinja"]
SCHEME_FILES = ["hf_quant_config.json", "quantize_config.json"]  # where older writers declare a quantization
DESCRIPTION_FILES = ["config.json", "generation_config.json", "mask_embedding.pt", *SCHEME_FILES]
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FIRST_FILES = "config.json", "tokenizer_config.json", "tokenizer.json"  # a model or a tokenizer has one of them
_PATIENCE = 2  # seconds that the hub gets to name a newer commit than the cached one
_DOWNLOADS = 8  # at a time


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model, in the cache."""

    model: str
    revision: str
    cache: str
    commit: str = ""
    fault: str | None = None  # why the hub is not asked for what the cache lacks
    # Files that the hub lacks, so that neither another process nor waking has to ask for them again.
    denied: list[str] = field(default_factory=list)
    token: str | None = field(default=None, repr=False)

    @property
    def repository(self) -> Path:
        return Path(self.cache, "--".join(["models", *self.model.split("/")]))

    @property
    def folder(self) -> Path:
        return self.repository / "snapshots" / self.commit

    @property
    def ref(self) -> Path:
        return self.repository / "refs" / self.revision


_snapshots: dict[tuple[str, str, str], Snapshot] = {}


def resolve(source: Source) -> Snapshot | None:
    """The commit that this process reads `source` at, or None if it is a folder."""
    folder = expand_home(model := source.name)
    if folder.is_dir():
        return None
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise StartupError(f"{model} is not a folder; give a Hugging Face model id or a folder that holds config.json")
    key = model, source.revision or "main", str(expand_home(source.download_dir or constants.HF_HUB_CACHE).absolute())
    if key not in _snapshots:
        adopt(_find_commit(Snapshot(*key, token=source.token), source.has_weights))
    return _snapshots[key]


def adopt(snapshot: Snapshot) -> None:
    """Read a model at the commit that another process does."""
    _snapshots[snapshot.model, snapshot.revision, snapshot.cache] = snapshot


def fetch(source: Source, names: list[str]) -> Path:
    """The folder that holds those of the named files that `source` has, with its overrides made in config.json."""
    folder = _fetch(source, names)
    if source.overrides:
        return with_config(folder, overridden(read_json(folder / "config.json"), source.overrides))
    return folder


def _fetch(source: Source, names: list[str]) -> Path:
    if not (snapshot := resolve(source)):
        return expand_home(source.name)
    if not snapshot.fault:
        _download(snapshot, names)
        if not snapshot.ref.exists():
            _move_ref(snapshot)
    return snapshot.folder


def prefetch(model: Source, tokenizer: Source) -> list[Snapshot]:
    """Get the small files of both. A process that adopts the snapshots has nothing to ask the hub for but weights."""
    fetch(model, [*DESCRIPTION_FILES, _INDEX])
    fetch(tokenizer, TOKENIZER_FILES)
    return [snapshot for snapshot in map(resolve, (model, tokenizer)) if snapshot]


def fetch_weights(source: Source) -> list[Path]:
    """The model's safetensors files. Those that it lacks are named too."""
    folder = _fetch(source, [_INDEX])
    if snapshot := resolve(source):
        if not _has_weights(folder):
            if snapshot.fault:
                raise StartupError(f"cannot get the weights of {source.name}: {snapshot.fault}")
            _download(snapshot, [_WHOLE], progress=True)
            _download(snapshot, _weight_names(folder), progress=True)
        if _has_weights(folder):
            _move_ref(snapshot)
    return [folder / name for name in _weight_names(folder)]


def expand_home(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise StartupError(f"{path} names a home folder that does not exist") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        refuse_lfs_pointer(path)
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def refuse_lfs_pointer(path: Path) -> None:
    """For a file that could not be read."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise StartupError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder")


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    settings, special = (read_json(folder / name) if (folder / name).exists() else {} for name in TOKENIZER_SETTINGS)
    is_old_layout = "added_tokens_decoder" not in settings
    return settings | special if is_old_layout else settings


def _weight_names(folder: Path) -> list[str]:
    if (folder / _INDEX).exists():
        shards = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
        if _WHOLE in shards or not (folder / _WHOLE).exists():  # else they are left over, and transformers ignores them
            return shards
    return [_WHOLE]


def _has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in _weight_names(folder))


def _find_commit(wanted: Snapshot, needs_weights: bool) -> Snapshot:
    cached = replace(wanted, commit=wanted.revision)
    with suppress(OSError):
        cached = replace(wanted, commit=wanted.ref.read_text().strip())
    is_cached = cached.folder.is_dir()
    is_whole = is_cached and (not needs_weights or _has_weights(cached.folder))
    reply: Future[str] = Future()

    def ask() -> None:
        try:
            reply.set_result(_ask_commit(wanted))
        except Exception as error:  # each release of the library has its own HTTP client, and so its own errors
            reply.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()  # a client's own time limit leaves out the look-up of a name
    try:
        return replace(wanted, commit=reply.result(_PATIENCE if is_whole else None))
    except Exception as error:
        fault = _explain(error, wanted)
        if not is_cached:
            raise StartupError(f"cannot get the model {wanted.model}: {fault}") from error
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached copy of %s, as %s", wanted.model, fault)
        return replace(cached, fault=fault)


def _ask_commit(wanted: Snapshot) -> str:
    """From a file's own reply: a mirror's listing may name another commit than the one that it serves."""
    for name in _FIRST_FILES:
        url = huggingface_hub.hf_hub_url(wanted.model, name, revision=wanted.revision)
        try:
            commit = huggingface_hub.get_hf_file_metadata(url, token=wanted.token).commit_hash
        except errors.HfHubHTTPError as error:
            if _denies_file(error):
                continue
            raise
        if not (commit and commit.isalnum()):
            raise ValueError(f"{constants.ENDPOINT} names no commit, so it is no Hugging Face hub or mirror")
        return commit
    raise ValueError(f"{constants.ENDPOINT} has no config.json or tokenizer for it; check the name and the revision")


def _download(snapshot: Snapshot, names: list[str], progress: bool = False) -> None:
    absent = snapshot.repository / ".no_exist" / snapshot.commit  # the library notes there what the hub has denied
    missing = [name for name in names if not any((each / name).exists() for each in (snapshot.folder, absent))]
    missing = [name for name in missing if name not in snapshot.denied]
    pool = ThreadPoolExecutor(_DOWNLOADS, "spillgate-download")
    try:
        downloads = {pool.submit(_download_one, snapshot, name, progress): name for name in missing}
        for count, done in enumerate(as_completed(downloads), 1):
            if done.result() and progress:
                logger.info("Downloaded %s of %s (%d of %d)", downloads[done], snapshot.model, count, len(missing))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _download_one(snapshot: Snapshot, name: str, progress: bool) -> bool:
    """Whether the model has that file."""
    try:
        path = huggingface_hub.hf_hub_download(
            snapshot.model,
            name,
            revision=snapshot.commit,
            cache_dir=snapshot.cache,
            token=snapshot.token,
            tqdm_class=None if progress else _silent_bar(),
        )
    except Exception as error:
        if _denies_file(error) or _denies_file(error.__cause__):
            snapshot.denied.append(name)
            return False
        raise StartupError(f"cannot get {name} of {snapshot.model}: {_explain(error, snapshot)}") from error
    if Path(path) != snapshot.folder / name:
        raise StartupError(f"asked for {name} of {snapshot.model} at {snapshot.commit}, the hub gave another commit's")
    return True


def _denies_file(error: BaseException | None) -> bool:
    """The hub says in a header what it is that is missing. A mirror may say only 404."""
    about_more = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404 and not about_more


def _move_ref(snapshot: Snapshot) -> None:
    if snapshot.revision == snapshot.commit or snapshot.fault:
        return
    with suppress(OSError):  # the cache may be read-only
        if snapshot.ref.exists() and snapshot.ref.read_text() == snapshot.commit:
            return
        snapshot.ref.parent.mkdir(parents=True, exist_ok=True)
        draft = snapshot.repository / f".ref-{uuid4().hex}"
        draft.write_text(snapshot.commit)
        draft.replace(snapshot.ref)


def _explain(error: BaseException, snapshot: Snapshot) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its licence on huggingface.co and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {snapshot.revision}"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "no such folder or Hugging Face model; check the name, and set HF_TOKEN if it is private"
    if constants.HF_HUB_OFFLINE:
        return "it is not in the cache, or only partly, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _explain(error.__cause__, snapshot)
    if isinstance(error, errors.HfHubHTTPError):
        advice = "check the name, and HF_TOKEN if it is private" if error.response.status_code < 429 else "try again"
        return f"{constants.ENDPOINT} answered {error.response.status_code}; {advice}"
    if isinstance(error, PermissionError):
        return f"this user cannot write to {snapshot.cache}; choose another folder with HF_HOME or --download-dir"
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, ValueError) or (isinstance(error, OSError) and error.errno):
        return cause
    return f"{constants.ENDPOINT} did not answer in full ({cause or 'it took too long'})"


def _silent_bar() -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    return Silent
