"""Torch's default dtype: float32 inside everlearn, and the user's choice inside the user's code.

It does not import torch, because env processes run without it.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _ThreadState(threading.local):
    user_dtype: Any = None
    """The default dtype to restore, while float32 is in effect."""


_state = _ThreadState()


@contextmanager
def use_float32() -> Iterator[None]:
    """Create float32 tensors by default within the block."""
    if _state.user_dtype is not None:
        yield
        return
    _select_float32()
    try:
        yield
    finally:
        _restore_user_dtype()


class UserDtypeScope:
    """Suspends `use_float32` for an env or a callback, which may also change the default dtype.

    It is a class because it wraps every env step, and a generator takes three times as long.
    """

    def __enter__(self) -> None:
        self._is_suspended = _state.user_dtype is not None
        if self._is_suspended:
            _restore_user_dtype()

    def __exit__(self, *_: object) -> None:
        if self._is_suspended:
            _select_float32()


def _select_float32() -> None:
    torch = sys.modules["torch"]
    _state.user_dtype = torch.get_default_dtype()
    if _state.user_dtype != torch.float32:
        torch.set_default_dtype(torch.float32)


def _restore_user_dtype() -> None:
    torch, dtype, _state.user_dtype = sys.modules["torch"], _state.user_dtype, None
    if dtype != torch.float32:
        torch.set_default_dtype(dtype)
