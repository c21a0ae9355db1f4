"""The subprocess protocol of emulator workers, local jobs and Dask jobs.

Messages are pickles on the worker's stdin and stdout. Unlike a `multiprocessing` process, a worker
imports only the module of its entry point, and can be started from a daemonic process.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, final

from everlearn.core.imports import resolve_reference


@final
class Connection:
    """One end of the pair of pipes between a parent and its worker."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer

    def send_message(self, message: object) -> None:
        """Send `message`. If the peer has exited, the next `receive_message` reports that."""
        try:
            pickle.dump(message, self._writer, pickle.HIGHEST_PROTOCOL)
            self._writer.flush()
        except OSError:
            pass

    def receive_message(self) -> Any:
        """Wait for the next message. Raise `EOFError` if the peer has exited or closed its pipe."""
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError as error:  # The message is truncated.
            raise EOFError from error

    def forward_stop_request(self) -> None:
        """Make the parent's stop request raise SIGTERM in this worker. Receive nothing after it."""

        def wait_for_request() -> None:
            with suppress(OSError):
                os.read(self._reader.fileno(), 1)
            signal.raise_signal(signal.SIGTERM)

        threading.Thread(target=wait_for_request, daemon=True).start()


@final
class WorkerProcess(subprocess.Popen[bytes]):
    """A process that calls `entry_point(connection)`, ignores Ctrl-C and prints to stderr.

    The caller chooses the shutdown: `kill`, `request_stop`, or `wait` for the entry point's return.

    Args:
        entry_point: A function, as `module:name`.
        environment: The environment variables; this process's by default.
        options: Further arguments of `subprocess.Popen`.
    """

    def __init__(
        self, entry_point: str, environment: Mapping[str, str] = os.environ, **options: Any
    ) -> None:
        flags = [f"-W{option}" for option in sys.warnoptions]
        with _block_sigint():
            super().__init__(
                [sys.executable, *flags, "-P", "-m", __name__, entry_point],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                **options,
            )
        assert self.stdin is not None
        assert self.stdout is not None
        self.connection, self._close_stdin = Connection(self.stdout, self.stdin), self.stdin.close

    def request_stop(self) -> None:
        """Close the worker's stdin. Unlike `terminate`, this is not a hard kill on Windows."""
        with suppress(OSError):  # Unsent bytes remain if the worker has exited.
            self._close_stdin()

    def __exit__(self, *exception: Any) -> None:
        self.request_stop()
        super().__exit__(*exception)


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Block SIGINT. A worker inherits the mask, which protects it until it ignores the signal."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _run_worker(entry_point: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":  # Simulators that an env starts must not inherit the mask.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    connection = Connection(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    # User code and its subprocesses must neither read from the pipes nor write to them.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    with suppress(EOFError):  # The parent has exited, or has requested a stop.
        resolve_reference(entry_point)(connection)


if __name__ == "__main__":
    _run_worker(sys.argv[1])
