"""Atomic writes, file locks and versioned JSON."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from filelock import FileLock, Timeout

from everlearn.core.errors import RunError, UsageError

T = TypeVar("T")

_LOCK_POLL_SECONDS = 0.01


class _VersionHeader(msgspec.Struct):
    format: int


def create_directory(path: Path) -> None:
    """Create a directory and its parents."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise UsageError(f"{path} must be a directory, but it or a parent is a file.") from None


@contextmanager
def acquire_file_lock(path: Path, error_message: str, timeout: float = 0) -> Iterator[None]:
    """Hold a lock file. Raise `UsageError` if it is still taken after `timeout` seconds."""
    create_directory(path.parent)
    try:
        lock = FileLock(path).acquire(timeout=timeout)
    except Timeout:
        raise UsageError(error_message) from None
    with lock:
        yield


@contextmanager
def lock_for_writing(path: Path) -> Iterator[None]:
    """Wait for exclusive write access to `path`, among threads and processes.

    The lock file is deleted on exit. Like every temporary file, it matches `.*.partial`.
    """
    lock_path = path.with_name(f".{path.name}.lock.partial")
    with FileLock(lock_path).acquire(poll_interval=_LOCK_POLL_SECONDS):
        try:
            yield
        finally:
            # Unlinked before the release: a waiter that then locks the unlinked inode retries.
            with suppress(PermissionError):  # On Windows, filelock unlinks it after the release.
                lock_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path, name_pattern: str, *, locks: bool = False) -> None:
    """Delete the temporary files of killed writes to names that match the regex `name_pattern`.

    The caller must exclude other writers of those files. `locks` includes their lock files.
    """
    owner = r"(\d+|lock)" if locks else r"\d+"
    for path in directory.glob(".*.partial"):
        if re.fullmatch(rf"\.{name_pattern}\.{owner}\.partial", path.name):
            path.unlink(missing_ok=True)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file that atomically replaces `path` if the block succeeds. Writers are serialized."""
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with lock_for_writing(path):
            remove_temporary_files(path.parent, re.escape(path.name))
            try:
                with partial_path.open("wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                partial_path.replace(path)
            finally:
                partial_path.unlink(missing_ok=True)
    except OSError as error:
        error.filename = str(path)  # The error of a failed write has no file name.
        raise


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content` atomically."""
    with open_atomically(path) as file:
        file.write(content)


def write_json(path: Path, value: object) -> None:
    """Write indented JSON atomically."""
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def read_versioned_json(path: Path, schema: type[T], newest_format: int) -> T:
    """Decode a JSON file as `schema`. Reject a `format` number above `newest_format`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (file_format := msgspec.json.decode(text, type=_VersionHeader).format) > newest_format:
            raise UsageError(
                f"{path} has format {file_format}, and this everlearn reads formats up to "
                f"{newest_format}. Upgrade everlearn."
            )
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RunError(f"{path} is damaged, or was not written by everlearn: {error}.") from None
