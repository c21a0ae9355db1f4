"""Binding a task to the values that it refers to, so that a loop cannot change an earlier task.

An env receives the user's own objects while they are unchanged, and restored copies after that.
What changes while an env is open counts as the env's output, such as a log, and stays shared.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from threading import RLock
from typing import Any
from weakref import WeakValueDictionary

from everlearn.envs.identity.snapshots import ArraySnapshot, Snapshot, SnapshotBuilder
from everlearn.envs.wrappers import Env

_LOCK = RLock()
_ENV_IDS = count()
_BINDINGS_BY_OPEN_ENV: WeakValueDictionary[int, "Binding"] = WeakValueDictionary()


class Binding:
    """A task's `env` and `kwargs`, as they were when the task was constructed."""

    def __init__(self, env: Any, kwargs: dict[str, Any]) -> None:
        builder = SnapshotBuilder()
        with _LOCK:
            # An env that was never closed must not make a loop's changes count as its own.
            _BINDINGS_BY_OPEN_ENV.clear()
            root = builder.build_snapshot((env, kwargs))
        assert root is not None
        self._root, self._module_snapshots = root, builder.module_snapshots
        self._snapshots = list(builder.snapshots.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, self.restore_arguments()

    def restore_arguments(self) -> tuple[Any, dict[str, Any]]:
        """Return the bound `env` and `kwargs`. Raise `UsageError` for an irreversible change."""
        with _LOCK:
            open_bindings = set(_BINDINGS_BY_OPEN_ENV.values())
            for binding in open_bindings:
                # A large array is read once for all the envs that a task has open together.
                binding._refresh_snapshots(mark_written=True, skip_arrays=binding is self)
            if self not in open_bindings:
                self._refresh_snapshots(mark_written=False)
            results: dict[Snapshot, Any] = {}
            for snapshot in self._module_snapshots:
                snapshot.restore_value(results)
            env, kwargs = self._root.restore_value(results)
        return env, kwargs

    def make_env(self, factory: Callable[[Any, dict[str, Any]], Env]) -> Env:
        """Call `factory` with the bound values, and track writes to them until the env closes."""
        with _LOCK:
            values, env_id = self.restore_arguments(), next(_ENV_IDS)
            _BINDINGS_BY_OPEN_ENV[env_id] = self
        try:
            env = factory(*values)
        except BaseException:
            _stop_tracking(env_id)
            raise
        close = env.close
        if isinstance(close, partial) and close.func is _close_env:  # The factory reuses its env.
            close = close.args[0]
        vars(env)["close"] = partial(_close_env, close, env_id)  # A wrapper would slow `step`.
        return env

    def _refresh_snapshots(self, *, mark_written: bool, skip_arrays: bool = False) -> None:
        for snapshot in self._snapshots:
            if not (skip_arrays and isinstance(snapshot, ArraySnapshot)):
                snapshot.refresh_items(mark_written=mark_written)


def _close_env(close: Callable[[], None], env_id: int) -> None:
    try:
        close()
    finally:
        _stop_tracking(env_id)


def _stop_tracking(env_id: int) -> None:
    with _LOCK:
        binding = _BINDINGS_BY_OPEN_ENV.pop(env_id, None)
        if binding and binding not in _BINDINGS_BY_OPEN_ENV.values():
            binding._refresh_snapshots(mark_written=True)
