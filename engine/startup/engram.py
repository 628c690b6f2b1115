"""--engram-config, and what start-up does about Engram's tables."""

import hashlib
import logging
from dataclasses import dataclass, fields, replace

from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.json_flags import read_json_flag
from spillgate.engine.models.model import Model
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.runner.engram import tables_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Flag:
    cpu_offload: bool | None = None
    disk_offload: bool = False


def configure_engram(spec: ModelSpec, config: EngineConfig) -> ModelSpec:
    given, known = config.engram_config or {}, {each.name for each in fields(_Flag)}
    flag = read_json_flag("--engram-config", _Flag, {key: value for key, value in given.items() if key in known})
    if idle := sorted(given.keys() - known if spec.engram else given):
        logger.warning("--engram-config: these keys mean nothing here, and are ignored: %s", ", ".join(idle))
    if not spec.engram:
        return spec
    if flag.cpu_offload is False and not flag.disk_offload:
        raise StartupError("--engram-config: the tables are never on the device, so cpu_offload cannot be false")
    tokenizer = None if config.load_format == "dummy" else config.tokenizer_source
    resident = bool(flag.cpu_offload) and not flag.disk_offload
    return replace(spec, engram=replace(spec.engram, tokenizer=tokenizer, resident=resident))


def engram_facts(spec: ModelSpec) -> dict[str, object]:
    """For the names of stored pages, as the tokenizer decides which rows are read. Refuses one that does not fit."""
    return {"engram": hashlib.sha256(spec.engram.folded.data).hexdigest()} if spec.engram else {}


def keep_tables(model: Model, room: int) -> None:
    """`room` is the host memory that KV leaves."""
    if not (spec := model.spec.engram):
        return
    files = [file for table in tables_of(model).values() for file in table.files]
    size = sum(file.rows.nbytes for file in files)
    if spec.resident and size > room:
        raise StartupError(
            f"--engram-config: cpu_offload needs {format_bytes(size)} of host memory, and {format_bytes(max(0, room))} "
            "is left beside the KV pools; without it, rows are read from the checkpoint as they are needed"
        )
    for file in files if spec.resident else ():
        file.keep_resident()
    how = "are being read into host memory" if spec.resident else "stay in the checkpoint's files"
    logger.info("Engram's tables, %s, %s", format_bytes(size), how)
