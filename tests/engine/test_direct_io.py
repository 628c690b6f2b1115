"""Pages that are read past the OS's cache. A plain read would hide a failure here from the tiers' tests."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from spillgate.engine.offload.direct_io import DirectReader, is_cached
from spillgate.engine.offload.format import PageFiles
from tiny import drop_from_cache

PIECE, HEADER = 512 << 10, 64
NAMES = [bytes([number]) * 32 for number in range(19)]


@pytest.fixture
def files(tmp_path):
    (probe := tmp_path / "probe").write_bytes(b"x")
    drop_from_cache([probe])
    if is_cached(str(probe)):
        pytest.skip("the temporary folder is not on a Linux disk")
    with closing(PageFiles(tmp_path)) as files:
        yield files


@pytest.fixture
def reader():
    with closing(DirectReader()) as reader:
        yield reader


def write(files, size):
    contents = [os.urandom(size) for _ in NAMES]
    for name, content in zip(NAMES, contents, strict=True):
        files.write(name, memoryview(content), 0)
    return [files.folder / name.hex() for name in NAMES], contents


def read(files, reader, size):
    pages = [memoryview(bytearray(size)) for _ in NAMES]
    return {at: bytes(pages[at]) for at in files.read_uncached(reader, NAMES, pages)}


@pytest.mark.parametrize("size", [16, 4096 - HEADER, 8192, PIECE - HEADER, PIECE, 3 * PIECE + 48])
def test_whole_pages_come_back_and_no_others(files, reader, size):
    paths, contents = write(files, size)
    stored = [path.read_bytes() for path in paths]
    flipped = stored[3][:-1] + bytes([stored[3][-1] ^ 1])
    damaged = {1: stored[1][:-1], 2: stored[2] + b"\0", 3: flipped, 5: b"", 8: stored[9], 18: stored[18][:HEADER]}
    for at, content in damaged.items():
        paths[at].write_bytes(content)
    drop_from_cache(paths)
    paths[6].unlink()
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    assert read(files, reader, size) == {at: each for at, each in enumerate(contents) if at not in {*damaged, 6}}
    assert len(list(Path("/proc/self/fd").iterdir())) == descriptors
    assert not is_cached(str(paths[0]))


def test_what_the_os_has_cached_is_left_to_plain_reads(files, reader):
    paths, _ = write(files, 8192)
    assert not read(files, reader, 8192)
    drop_from_cache(paths[:16])
    assert read(files, reader, 8192).keys() == set(range(16))


def test_a_read_that_was_left_early_does_not_reach_the_next(files, reader):
    paths, contents = write(files, 8192)
    drop_from_cache(paths)
    next(reader.read((str(path), 4096, 4096) for path in reversed(paths)))
    assert read(files, reader, 8192) == dict(enumerate(contents))
