"""Every page that leaves the process is summed on both sides. zlib-ng does that four times as fast as zlib."""

try:
    from zlib_ng.zlib_ng import adler32, crc32
except ImportError:  # the engine also runs with nothing but torch and transformers
    from zlib import adler32, crc32

__all__ = ["adler32", "crc32"]
