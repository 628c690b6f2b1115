"""Folders of files that we derive from a model's own."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

_private: dict[Path, Path] = {}  # what stands in for the folders that could not be made


def asset_folder(kind: str, key: object, write: Callable[[Path], object]) -> Path:
    """Named by `key`, which decides its contents, since servers share it and may read it again when they wake."""
    name = hashlib.sha256(repr((os.geteuid(), key)).encode()).hexdigest()[:16]
    folder = Path(constants.HF_ASSETS_CACHE, "spillgate", kind, name).absolute()
    if folder in _private or os.access(folder, os.R_OK):
        return _private.get(folder, folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
    except OSError:  # the cache may be read-only
        draft = Path(tempfile.mkdtemp(prefix="spillgate-"))
        atexit.register(shutil.rmtree, draft, ignore_errors=True)
        write(draft)
        return _private.setdefault(folder, draft)
    try:
        write(draft)
        with suppress(OSError):  # another process was quicker
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder
