"""The measured cost of an env's calls, and the number of worker processes that it justifies."""

from math import ceil
from statistics import fmean, median, quantiles
from typing import NamedTuple, final

MAX_WORKERS = 32

_MIN_STEP_SAMPLES = 8
_MAX_STEP_SAMPLES = 256
_MAX_OTHER_SAMPLES = 64
# The parent's time for one request to one worker, and for starting the server and each worker.
_REQUEST_SECONDS = 1.5e-4
_SERVER_START_SECONDS = 0.4
_WORKER_START_SECONDS = 0.01
_MIN_SPEEDUP = 1.1
_DEFAULT_EPISODE_STEPS = 200


class Workload(NamedTuple):
    """What a batch of envs will be used for.

    Attributes:
        step_count: The expected number of remaining steps of each env.
        overlap_seconds: The caller's single-threaded work between sending and receiving a step.
    """

    step_count: float
    overlap_seconds: float = 0.0


@final
class EnvTiming:
    """The durations of a task's first calls in this process. Medians discount preemption.

    Attributes:
        crash_count: The number of times that a worker process has died or timed out.
        max_call_seconds: The wall time of the slowest timed step, reset or constructor.
    """

    def __init__(self) -> None:
        self.crash_count = 0
        self.max_call_seconds = 0.0
        self._step_seconds: list[float] = []
        self._step_cpu_seconds: list[float] = []
        self._reset_seconds: list[float] = []
        self._construction_seconds: list[float] = []
        self._episode_count = 0

    @property
    def is_recording(self) -> bool:
        """Whether further steps should be timed."""
        return len(self._step_seconds) < _MAX_STEP_SAMPLES

    @property
    def is_measured(self) -> bool:
        """Whether there are enough samples for the estimates."""
        return len(self._step_seconds) >= _MIN_STEP_SAMPLES

    @property
    def is_negligible(self) -> bool:
        """Whether steps are known to cost too little for any workload to gain from workers."""
        return self.is_measured and self._estimate_step_seconds() < _REQUEST_SECONDS / 4

    def record_step(self, seconds: float, cpu_seconds: float, is_done: bool) -> None:
        """Add the wall time and CPU time of one env's step."""
        self.max_call_seconds = max(self.max_call_seconds, seconds)
        self._step_seconds.append(seconds)
        self._step_cpu_seconds.append(cpu_seconds)
        self._episode_count += is_done

    def record_reset(self, seconds: float) -> None:
        """Add the wall time of one env's reset."""
        self.max_call_seconds = max(self.max_call_seconds, seconds)
        if len(self._reset_seconds) < _MAX_OTHER_SAMPLES:
            self._reset_seconds.append(seconds)

    def record_construction(self, seconds: float) -> None:
        """Add the wall time of one env's constructor."""
        self.max_call_seconds = max(self.max_call_seconds, seconds)
        if len(self._construction_seconds) < _MAX_OTHER_SAMPLES:
            self._construction_seconds.append(seconds)

    def exceeds_step_seconds(self, seconds: float) -> bool:
        """Return whether three quarters of the steps took longer than `seconds`."""
        return self.is_measured and quantiles(self._step_seconds)[0] > seconds

    def estimate_episode_steps(self, step_limit: int) -> float:
        """Return the mean episode length so far, or a guess before any episode has ended."""
        if not self._episode_count:
            return min(step_limit, _DEFAULT_EPISODE_STEPS)
        return min(step_limit, len(self._step_seconds) / self._episode_count)

    def choose_worker_count(
        self, env_count: int, cores: int, workload: Workload, has_server: bool, replay_steps: int
    ) -> int:
        """Return the worker count with the lowest predicted time, or 0 for this process.

        New workers construct their envs and repeat `replay_steps` steps.
        """
        step_seconds, overlap = self._estimate_step_seconds(), workload.overlap_seconds
        if step_seconds * env_count < _REQUEST_SECONDS:
            return 0
        cpu_share = fmean(self._step_cpu_seconds) / max(median(self._step_seconds), 1e-9)
        cpu_seconds = env_count * step_seconds * min(cpu_share, 1)

        def predict_seconds(worker_count: int) -> float:
            envs_per_worker = ceil(env_count / worker_count)
            seconds_per_step = worker_count * _REQUEST_SECONDS + max(
                envs_per_worker * step_seconds, overlap, (cpu_seconds + overlap) / cores
            )
            return (
                (0 if has_server else _SERVER_START_SECONDS)
                + worker_count * _WORKER_START_SECONDS
                + median(self._construction_seconds) * env_count / min(worker_count, cores)
                + seconds_per_step * (workload.step_count + replay_steps)
            )

        best_count = min(range(1, min(env_count, MAX_WORKERS) + 1), key=predict_seconds)
        serial_seconds = (env_count * step_seconds + overlap) * workload.step_count
        return best_count if predict_seconds(best_count) * _MIN_SPEEDUP < serial_seconds else 0

    def _estimate_step_seconds(self) -> float:
        """Return the time of a step, with its share of the resets."""
        resets_per_step = self._episode_count / len(self._step_seconds)
        return median(self._step_seconds) + median(self._reset_seconds) * resets_per_step
