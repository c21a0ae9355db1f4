"""Undoing in-place tensor operations, so that a graph can be captured without its effects."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import torch

from everlearn.backend import private_api
from everlearn.backend.capture import suspend_replay
from everlearn.backend.private_api import Operator, OperatorInterceptor
from everlearn.backend.trees import list_arrays


@final
class _UndoLog(OperatorInterceptor):  # type: ignore[no-untyped-call]
    """Copies each storage before the first operator that may write to it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def dispatch_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if private_api.mutates_arguments(operator):
            for tensor in list_arrays((args, kwargs)):
                storage = tensor.untyped_storage()
                if storage.nbytes() and storage.data_ptr() not in self._copies:
                    self._copies[storage.data_ptr()] = storage, storage.clone()
        return operator(*args, **kwargs)

    def restore_storages(self) -> None:
        """Write the copies back."""
        for storage, original in self._copies.values():
            storage.copy_(original)


def capture_without_effects(function: Callable[[], object]) -> None:
    """Capture the graphs that `function` runs, and undo its writes to tensors.

    A tensor that it creates, such as an optimiser's moment, gets its initial value back.
    """
    with suspend_replay(), _UndoLog() as undo_log:  # A CUDA graph's writes bypass the log.
        function()
    function()  # A CUDA graph would capture the log's copies too.
    undo_log.restore_storages()
