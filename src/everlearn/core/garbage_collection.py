"""Keeping the garbage collector's pauses short while a latency-sensitive loop runs."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Python 3.12 starts with a few hundred frozen objects.
_MAX_INITIAL_FREEZE_COUNT = 1_000

_lock = threading.RLock()
_open_blocks: set[object] = set()


@contextmanager
def freeze_existing_objects() -> Iterator[None]:
    """Exclude all existing objects from collections until the last overlapping block ends.

    A full collection traverses the hundreds of thousands of objects that importing torch creates.
    A program that has called `gc.freeze` itself is left as it is.
    """
    block = object()
    with _lock:
        if _open_blocks:  # The owner of an earlier block may be garbage that is frozen.
            gc.unfreeze()
            gc.collect()
        if gc.get_freeze_count() <= _MAX_INITIAL_FREEZE_COUNT:
            _open_blocks.add(block)
            gc.freeze()
    try:
        yield
    finally:
        with _lock:
            if _open_blocks == {block}:
                gc.unfreeze()
            _open_blocks.discard(block)
