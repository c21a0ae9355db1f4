"""Zstandard files of training state, and the errors that report damaged ones."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import zstandard

from everlearn.backend.state_codec import StateMismatchError
from everlearn.core.errors import RunError
from everlearn.core.files import open_atomically


def write_compressed(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Replace `path` atomically with the concatenation of `parts`."""
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    with open_atomically(path) as file, compressor.stream_writer(file, closefd=False) as writer:
        for part in parts:
            writer.write(part)


def read_compressed_into(path: Path, buffers: list[memoryview]) -> None:
    """Fill `buffers`, none of which may be empty, with the whole content of `path`."""
    for block in (memoryview(block) for block in decompress_blocks(path)):
        while block and buffers:
            size = min(len(block), len(buffers[0]))
            buffers[0][:size], block = block[:size], block[size:]
            buffers[:1] = filter(None, [buffers[0][size:]])
        if block:
            raise _create_corruption_error(path, "it is too long")
    if buffers:
        raise _create_corruption_error(path, "it is too short")


def decompress_blocks(path: Path) -> Iterator[bytes]:
    """Yield the content of `path` in blocks."""
    reader = zstandard.ZstdDecompressor().decompressobj()
    try:
        with path.open("rb") as file:
            # Small blocks, because blank frames compress by a factor of thousands.
            while block := file.read(1 << 12):
                yield reader.decompress(block)
    except (zstandard.ZstdError, FileNotFoundError) as error:
        raise _create_corruption_error(path, str(error)) from None
    if not reader.eof:
        raise _create_corruption_error(path, "it is truncated")


@contextmanager
def translate_state_errors(path: Path) -> Iterator[None]:
    """Report an intact checkpoint that was written by different code."""
    try:
        yield
    except (StateMismatchError, LookupError, ValueError) as error:
        raise _create_corruption_error(path, f"it does not fit this code ({error})") from error


def _create_corruption_error(path: Path, cause: str) -> RunError:
    return RunError(
        f"The checkpoint {path} is damaged: {cause}. Restore it, or delete the directory "
        f"{path.parent} to learn this one task from its start."
    )
