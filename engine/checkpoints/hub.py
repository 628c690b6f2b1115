"""Find a model's files: in a folder, in the Hugging Face cache, or by downloading them.

Files are asked for by name, as mirrors often list no folders, and all at one commit. The cache's name for a branch
moves to a new commit only once that has its weights, so a start without the hub always finds a whole model.
"""

import json
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import huggingface_hub
from huggingface_hub import constants, errors

from spillgate.engine.api import Source
from spillgate.engine.checkpoints.gguf import files as gguf_files
from spillgate.engine.checkpoints.gguf.folder import described
from spillgate.engine.checkpoints.overrides import overridden, with_config
from spillgate.engine.errors import StartupError

logger = logging.getLogger(__name__)

_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json"]
TOKENIZER_FILES = ["tokenizer.json", *TOKENIZER_SETTINGS, "chat_template.jinja", "chat_template.json", _TOOL_TEMPLATE]
SCHEME_FILES = ["hf_quant_config.json", "quantize_config.json"]  # where older writers declare a quantization
DESCRIPTION_FILES = ["config.json", "generation_config.json", "modules.json", "mask_embedding.pt", *SCHEME_FILES]
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# A model or a tokenizer has one of these.
_FIRST_FILES = "config.json", "tokenizer_config.json", "tokenizer.json", "tekken.json", "tokenizer.model"
_PATIENCE = 2  # seconds that the hub gets to name a newer commit than the cached one
_DOWNLOADS = 8  # at a time


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model, in the cache."""

    model: str
    revision: str
    cache: str
    variant: str | None = None  # which GGUF was asked for, if one was
    gguf: list[str] = field(default_factory=list)  # its files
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


_snapshots: dict[tuple[str, str, str, str | None], Snapshot] = {}


def resolve(source: Source) -> Snapshot | None:
    """The commit that this process reads `source` at, or None if it is on this machine."""
    path = expand_home(source.name)
    if path.is_dir() or gguf_files.local_files(path):
        return None
    model, variant = gguf_files.split_name(source.name)
    if gguf_files.is_gguf(model) and not path.exists():
        raise StartupError(f"there is no file {model}")
    if path.exists() or model.startswith(("/", ".", "~")):
        kinds = "a Hugging Face model id, a folder that holds config.json, or a GGUF file"
        raise StartupError(f"{source.name} is not a folder; give {kinds}")
    cache = str(expand_home(source.download_dir or constants.HF_HUB_CACHE).absolute())
    key = model, source.revision or "main", cache, variant
    if key not in _snapshots:
        adopt(_find_commit(Snapshot(*key, token=source.token), source.has_weights))
    return _snapshots[key]


def adopt(snapshot: Snapshot) -> None:
    """Read a model at the commit that another process does."""
    _snapshots[snapshot.model, snapshot.revision, snapshot.cache, snapshot.variant] = snapshot


def fetch(source: Source, names: list[str]) -> Path:
    """The folder that holds those of the named files that `source` has, with its overrides made in config.json."""
    folder = _fetch(source, names)
    if source.overrides:
        return with_config(folder, overridden(read_json(folder / "config.json"), source.overrides))
    return folder


def _fetch(source: Source, names: list[str]) -> Path:
    if files := gguf_paths(source):
        return _describe_gguf(resolve(source), files, needs_tokenizer="tokenizer.json" in names)
    if not (snapshot := resolve(source)):
        return expand_home(source.name)
    if not snapshot.fault:
        _download(snapshot, names)
        if not snapshot.ref.exists():
            _move_ref(snapshot)
    return snapshot.folder


def fetch_adapter(name: str, like: Source, revision: str | None = None) -> Path:
    """From a folder or from the hub, with the cache and the token of `like`."""
    if name.startswith(("/", ".", "~")) and not expand_home(name).is_dir():
        raise StartupError(f"{name} is not a folder")
    return _fetch(replace(like, name=name, revision=revision), ADAPTER_FILES).absolute()


def holds_adapter(source: Source) -> bool:
    return not gguf_paths(source) and (_fetch(source, ADAPTER_FILES[:1]) / ADAPTER_FILES[0]).exists()


def base_of(source: Source, needed: Sequence[str] = ()) -> Source:
    """An adapter stands for the model that it names, unless it has one of the `needed` files or a model beside it."""
    if not holds_adapter(source):
        return source
    folder, weights = _fetch(source, list(needed)), () if resolve(source) else (_WHOLE, _INDEX)
    if any((folder / name).exists() for name in (*needed, *weights)):
        return source
    config = read_json(folder / ADAPTER_FILES[0])
    if not (isinstance(name := config.get("base_model_name_or_path"), str) and name):
        raise StartupError(f"{source.name} is an adapter that names no base model; serve that, with --lora-modules")
    return replace(source, name=name, revision=str(config.get("revision") or "") or None)


def prefetch(model: Source, tokenizer: Source) -> list[Snapshot]:
    """Get the small files of both. A process that adopts the snapshots has nothing to ask the hub for but weights."""
    fetch(model, [*DESCRIPTION_FILES, _INDEX])
    fetch(tokenizer, TOKENIZER_FILES)
    return [snapshot for snapshot in map(resolve, (model, tokenizer)) if snapshot]


def fetch_weights(source: Source) -> list[Path]:
    """The model's safetensors or GGUF files. Those that it lacks are named too."""
    if lacks_weights(source) and (snapshot := resolve(source)):
        if snapshot.fault:
            raise StartupError(f"cannot get the weights of {source.name}: {snapshot.fault}")
        _download(snapshot, snapshot.gguf or [_WHOLE], progress=True)
        _download(snapshot, snapshot.gguf or _weight_names(snapshot.folder), progress=True)
    if (snapshot := resolve(source)) and _has_weights(snapshot):
        _move_ref(snapshot)
    folder = _fetch(source, [_INDEX])
    return gguf_paths(source) or [folder / name for name in _weight_names(folder)]


def lacks_weights(source: Source) -> bool:
    """Whether some would have to be downloaded."""
    _fetch(source, [_INDEX])
    snapshot = resolve(source)
    return bool(snapshot and not _has_weights(snapshot))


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


def _has_weights(snapshot: Snapshot) -> bool:
    names = _weight_names(snapshot.folder) if snapshot.variant is None else snapshot.gguf
    return bool(names) and all((snapshot.folder / name).exists() for name in names)


def gguf_paths(source: Source) -> list[Path]:
    """Empty, unless `source` stands for a GGUF. They need not have been downloaded."""
    if not source.has_weights and (expand_home(source.name) / "tokenizer.json").exists():
        return []
    if snapshot := resolve(source):
        return [snapshot.folder / name for name in snapshot.gguf]
    return gguf_files.local_files(expand_home(source.name))


def _describe_gguf(snapshot: Snapshot | None, files: list[Path], needs_tokenizer: bool) -> Path:
    if snapshot:
        stamp = snapshot.model, snapshot.commit, snapshot.gguf
        return described(stamp, snapshot.gguf, partial(_open_from, snapshot), needs_tokenizer)
    try:
        abouts = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, files)]
        names = [str(path.absolute()) for path in files]
        return described((names, abouts), names, lambda name: Path(name).open("rb"), needs_tokenizer)
    except OSError as error:
        raise StartupError(f"cannot read {error.filename or files[0]}: {error.strerror}") from error


@contextmanager
def _open_from(snapshot: Snapshot, name: str) -> Iterator[BinaryIO]:
    """It is not downloaded for this."""
    from spillgate.engine.checkpoints.remote import open_remote

    url = huggingface_hub.hf_hub_url(snapshot.model, name, revision=snapshot.commit)
    path = snapshot.folder / name
    try:
        with path.open("rb") if path.exists() else open_remote(url, snapshot.token) as file:
            yield file
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"cannot get {name} of {snapshot.model}: {_explain(error, snapshot)}") from error


def _find_commit(wanted: Snapshot, needs_weights: bool) -> Snapshot:
    cached = replace(wanted, commit=wanted.revision)
    with suppress(OSError):
        cached = replace(wanted, commit=wanted.ref.read_text().strip())
    if wanted.variant is not None:
        with suppress(StartupError):
            cached = replace(cached, gguf=gguf_files.choose_in(cached.folder, wanted.variant))
    is_cached = cached.folder.is_dir() if wanted.variant is None else _has_weights(cached)
    is_whole = is_cached and (not needs_weights or _has_weights(cached))
    reply: Future[Snapshot] = Future()

    def ask() -> None:
        try:
            reply.set_result(_ask_commit(wanted))
        except Exception as error:  # each release of the library has its own HTTP client, and so its own errors
            reply.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()  # a client's own time limit leaves out the look-up of a name
    try:
        return reply.result(_PATIENCE if is_whole else None)
    except Exception as error:
        fault = _explain(error, wanted)
        if not is_cached:
            raise StartupError(f"cannot get the model {wanted.model}: {fault}") from error
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached copy of %s, as %s", wanted.model, fault)
        return replace(cached, fault=fault)


def _ask_commit(wanted: Snapshot) -> Snapshot:
    """From a file's own reply: a mirror's listing may name another commit than the one that it serves."""
    for name in (*_FIRST_FILES, ADAPTER_FILES[0]) if wanted.variant is None else _likely_ggufs(wanted, wanted.variant):
        url = huggingface_hub.hf_hub_url(wanted.model, name, revision=wanted.revision)
        try:
            commit = huggingface_hub.get_hf_file_metadata(url, token=wanted.token).commit_hash
        except errors.HfHubHTTPError as error:
            if _denies_file(error):
                continue
            raise
        if not (commit and commit.isalnum()):
            raise ValueError(f"{constants.ENDPOINT} names no commit, so it is no Hugging Face hub or mirror")
        return replace(wanted, commit=commit, gguf=[] if wanted.variant is None else gguf_files.parts_of(name))
    if wanted.variant is not None:
        raise ValueError(
            f"{constants.ENDPOINT} has no such GGUF; check the name, and give the file's own after the colon"
        )
    advice = "check the name and the revision, and if it holds GGUF files add one's type, as in :Q4_K_M"
    raise ValueError(f"{constants.ENDPOINT} has no config.json or tokenizer for it; {advice}")


def _likely_ggufs(wanted: Snapshot, variant: str) -> list[str]:
    if gguf_files.is_gguf(variant):
        return [variant]
    try:
        listing = huggingface_hub.HfApi(token=wanted.token).model_info(wanted.model, revision=wanted.revision)
    except errors.HfHubHTTPError as error:
        if _denies_file(error):
            return gguf_files.usual_names(wanted.model, variant)
        raise
    return gguf_files.choose([each.rfilename for each in listing.siblings or ()], variant, "it")[:1]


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
    if isinstance(error, ValueError | StartupError) or (isinstance(error, OSError) and error.errno):
        return cause
    return f"{constants.ENDPOINT} did not answer in full ({cause or 'it took too long'})"


def _silent_bar() -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    return Silent
