"""Keeps the keys' centers beside the pages that they name, as each kind of machine computes slightly other ones."""

import logging
from contextlib import suppress

from spillgate.engine.offload.format import PageFiles, crc32
from spillgate.engine.offload.store import VERSION, SharedPool

logger = logging.getLogger(__name__)

_FILE = "centers-"


def settle_centers(name: str, ours: bytes, files: PageFiles | None, shared: SharedPool | None) -> bytes:
    """The folder's centers, else the store's, else `ours`. Both tiers then have some under `name`."""
    ours += _checksum(ours)

    def if_whole(found: bytes | None) -> bytes | None:
        return found if found and len(found) == len(ours) and found[-4:] == _checksum(found[:-4]) else None

    local = None
    if files:
        with suppress(OSError):
            local = if_whole((files.folder / (_FILE + name)).read_bytes())
    fleets = if_whole(shared.agree(f"centers:v{VERSION}:{name}", local or ours)) if shared else None
    chosen = local or fleets or ours
    if files and not local:
        with suppress(OSError):  # the disk tier reports a folder that it cannot use
            chosen = ours if chosen != ours and _has_pages_from_before_centers(files) else chosen
            files.replace(_FILE + name, chosen)
    if fleets not in (None, chosen):
        logger.warning(
            "The pages in --kv-disk-dir have other key centers than the KV store's, so this server shares no pages "
            "with the other replicas. Empty that folder and restart to join them."
        )
    return chosen[:-4]


def _has_pages_from_before_centers(files: PageFiles) -> bool:
    """Their centers were not kept, and can only be those that this machine computes."""
    pages, kept = files.scan(), [path.stat().st_mtime_ns for path in files.folder.glob(f"{_FILE}*")]
    return bool(pages) and (not kept or (files.folder / pages[0][0].hex()).stat().st_mtime_ns < min(kept))


def _checksum(data: bytes) -> bytes:
    return crc32(data).to_bytes(4, "little")
