"""Selection of the device, thread count and precision, from the hardware and the workload.

Nothing is timed, so that a seed gives the same result on the same machine.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Literal, final

import proclimits
import psutil
import torch

from everlearn.backend.capture import release_cached_gpu_memory
from everlearn.backend.private_api import has_native_bfloat16
from everlearn.core.errors import UsageError, create_unknown_name_error
from everlearn.core.formats import TaskFormat
from everlearn.core.settings import Settings

Precision = Literal["float32", "tensorfloat32", "bfloat16"]

# Work is parameter count times batch size. Below these values, casts and threads cost time.
_MIN_WORK_FOR_BFLOAT16 = 4_000_000
_WORK_PER_THREAD = 8_000_000
_MIN_WORK_FOR_ALL_CORES = 8_000_000
_MAX_THREADS = 8
# Below these values, starting CUDA and launching kernels cost more than a GPU saves.
_MIN_STEPS_FOR_GPU = 20_000
_MIN_INPUT_SIZE_FOR_GPU = 128
_MIN_POPULATION_FOR_GPU = 16
_MIN_FREE_GPU_BYTES = 2 * 10**9


def find_device(name: str | torch.device) -> torch.device:
    """Return the device called `name`. "auto" is the CPU, until `choose_gpu` gives another."""
    device_type, _, index = str(name).partition(":")
    if device_type not in ("auto", "cpu", "cuda") or (index and not index.isdecimal()):
        raise create_unknown_name_error("device", name, ["auto", "cpu", "cuda", "cuda:0"])
    if device_type == "auto":
        return torch.device("cpu")
    if device_type == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(f"There is no device {name!r}: torch sees {count} GPUs. Use 'cpu'.")
    return torch.device(name)


def choose_gpu(task: TaskFormat, steps: float, population: int) -> torch.device | None:
    """Return a usable GPU if `steps` of `task`, for `population` seeds, would run faster on it."""
    is_large = (
        task.is_continuous
        or sum(entry.size for entry in task.inputs) >= _MIN_INPUT_SIZE_FOR_GPU
        or population >= _MIN_POPULATION_FOR_GPU
    )
    if not (is_large and steps >= _MIN_STEPS_FOR_GPU and torch.cuda.is_available()):
        return None
    try:  # These raise on a full or exclusive GPU, and on one that torch has no kernels for.
        free_bytes = torch.cuda.mem_get_info()[0]
        torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError:
        return None
    return torch.device("cuda") if free_bytes >= _MIN_FREE_GPU_BYTES else None


def count_allowed_cores() -> int:
    """Count the physical cores that CPU affinity and cgroup quotas allow, over all subprocesses."""
    process = psutil.Process()
    affinity = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    limits = (psutil.cpu_count(logical=False) or 1, len(affinity or ()), proclimits.get_cpu_limit())
    return max(1, int(min(filter(None, limits))))


def count_available_cores() -> int:
    """Return the default of `cores`: the allowed cores, up to the user's torch thread count.

    Torch takes that count from `OMP_NUM_THREADS`, `MKL_NUM_THREADS` or `torch.set_num_threads`.
    """
    return min(count_allowed_cores(), _ThreadCountOverride.get_user_count())


def get_available_memory() -> int:
    """Return the available memory in bytes, on the machine and within cgroup limits."""
    free_bytes = int(psutil.virtual_memory().available)
    budget = proclimits.get_memory_budget()
    return min(free_bytes, budget.available) if budget else free_bytes


def choose_thread_count(
    task: TaskFormat, device: torch.device, work: int, settings: Settings
) -> int:
    """Return torch's thread count for updates of size `work`.

    On Atari, half of the cores are left to the emulators, unless the updates take far longer.
    """
    if device.type != "cpu":
        return 1
    is_shared = task.atari and work / settings.steps_per_update < _MIN_WORK_FOR_ALL_CORES
    core_count = settings.cores // 2 if is_shared else settings.cores
    return max(1, min(core_count, work // _WORK_PER_THREAD, _MAX_THREADS))


def choose_precision(settings: Settings, device: torch.device, work: int) -> Precision:
    """Return the precision of updates. Weights, losses and acting are always float32."""
    if settings.precision != "auto":
        return settings.precision
    if device.type == "cuda":  # It needs no casts, each of which would be one more kernel.
        return "tensorfloat32"
    is_worthwhile = work >= _MIN_WORK_FOR_BFLOAT16 and has_native_bfloat16()
    return "bfloat16" if is_worthwhile else "float32"


def configure_cudnn(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    """Make cuDNN deterministic, and allow TF32 unless `precision` is "float32"."""
    if device.type != "cuda":
        return nullcontext()
    allow_tf32 = precision != "float32"
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=allow_tf32)


def fits_in_gpu_memory(device: torch.device, size: int) -> bool:
    """Return whether `device` is a GPU with more than twice `size` bytes free."""
    if device.type != "cuda":
        return False
    release_cached_gpu_memory()  # An earlier stage's replay would count as used.
    return 2 * size < torch.cuda.mem_get_info(device)[0]


def raise_mmap_threshold() -> None:
    """Stop glibc from unmapping each update's buffers, which causes page faults in the next.

    It keeps freed blocks up to the size of the largest freed so far, to a limit of 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def use_torch_threads(count: int) -> AbstractContextManager[None]:
    """Set torch's thread count for a block. Blocks may nest, and overlap across threads."""
    return _ThreadCountOverride(count)


@final
class _ThreadCountOverride:
    """Torch keeps a count for each thread, and initializes it from the last one set in any thread.

    A thread that starts during another's override would read that override as the user's count.
    So the user's count is read only while no override is active, and outermost blocks restore it.
    """

    _lock: ClassVar = threading.RLock()
    _active_threads: ClassVar[set[int]] = set()
    _user_count: ClassVar[int] = 0

    def __init__(self, count: int) -> None:
        self._count = count

    @classmethod
    def get_user_count(cls) -> int:
        """Return the thread count outside all overrides."""
        with cls._lock:
            return cls._user_count if cls._active_threads else torch.get_num_threads()

    def __enter__(self) -> None:
        with self._lock:
            thread_id, current_count = threading.get_ident(), torch.get_num_threads()
            if not self._active_threads:
                _ThreadCountOverride._user_count = current_count
            self._is_nested = thread_id in self._active_threads
            self._previous_count = current_count if self._is_nested else self._user_count
            self._active_threads.add(thread_id)
            if current_count != self._count:
                torch.set_num_threads(self._count)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if not self._is_nested:
                self._active_threads.discard(threading.get_ident())
            if self._previous_count != torch.get_num_threads():
                torch.set_num_threads(self._previous_count)
