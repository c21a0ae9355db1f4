"""Deferral of SIGINT and SIGTERM until the training state can be saved."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

_pending_signals: list[int] = []


def is_pending() -> bool:
    """Return whether a deferred signal awaits delivery."""
    return bool(_pending_signals)


@contextmanager
def defer_signals(
    signal_numbers: Sequence[int] = (signal.SIGINT, signal.SIGTERM),
) -> Iterator[None]:
    """Deliver signals when the outermost such block ends. A second SIGINT is not deferred."""
    with ExitStack() as stack:
        # Python runs signal handlers only in the main thread.
        if threading.current_thread() is threading.main_thread():
            previous_handlers = {
                signal_number: signal.getsignal(signal_number) for signal_number in signal_numbers
            }
            if _record_signal not in previous_handlers.values():
                stack.callback(_raise_pending_signal)
                for signal_number, handler in previous_handlers.items():
                    if handler not in (signal.SIG_IGN, None):
                        stack.callback(signal.signal, signal_number, handler)
                        signal.signal(signal_number, _record_signal)
        yield


def defer_keyboard_interrupt() -> AbstractContextManager[None]:
    """Defer only SIGINT, unless the program has installed its own handler."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return defer_signals((signal.SIGINT,)) if is_default else nullcontext()


def _record_signal(signal_number: int, _: object) -> None:
    if signal_number == signal.SIGINT and signal_number in _pending_signals:
        raise KeyboardInterrupt
    _pending_signals.append(signal_number)


def _raise_pending_signal() -> None:
    if _pending_signals:
        signal_number = _pending_signals[0]
        _pending_signals.clear()
        signal.raise_signal(signal_number)
