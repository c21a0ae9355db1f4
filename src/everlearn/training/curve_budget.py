"""Limits the cost of a slow env's default learning curve."""

from typing import final

from everlearn.core.state import StateDict
from everlearn.envs.task import get_timing
from everlearn.training.config import StageConfig

# Of the training steps' time. It is 12% of the sum, which leaves a margin for starting workers.
_MAX_CURVE_SHARE = 0.135
_MIN_POINT_COUNT = 4
_SLOW_STEP_SECONDS = 7e-4
# Results on a suite's envs are compared with others', so a slower machine must not change them.
_SLOW_SUITE_STEP_SECONDS = 4e-3


@final
class CurveBudget:
    """Selects the points and episodes of a curve. Time only decides whether the env is slow.

    Costs are in training steps. A point costs its steps, as in one process, or `envs` times its
    longest episode, as with a worker per env, whichever is more. The curve is therefore the same
    wherever the envs run.

    Attributes:
        is_active: Whether the env has been found slow, so that the budget applies.
    """

    def __init__(self, config: StageConfig, seed_count: int, step_limit: int) -> None:
        """`step_limit` is the maximum length of an evaluation episode."""
        self.is_active = False
        self._config, self._step_limit = config, step_limit
        self._timing = get_timing(config.task)
        # A single instance's episode sequence also serves training, so the curve affects weights.
        affects_training = config.is_single_instance and config.task.traits.has_episode_sequence
        self._is_decided = "eval_every" in config.overrides or affects_training
        self._total = _MAX_CURVE_SHARE * config.lesson.steps
        self._costs: list[list[int]] = [[] for _ in range(seed_count)]

    @property
    def episode_count(self) -> int:
        """The number of episodes for each point."""
        settings = self._config.settings
        if not self.is_active or "eval_episodes" in self._config.overrides:
            return settings.eval_episodes
        affordable_count = int(self._total / _MIN_POINT_COUNT / self._step_limit)
        return min(max(affordable_count, settings.envs), settings.eval_episodes)

    def classify_env(self) -> None:
        """Activate the budget if the env is slow. This is decided once, when it has been timed."""
        if not self._is_decided and self._timing.is_measured:
            has_user_code = self._config.task.code_digest is not None
            threshold = _SLOW_STEP_SECONDS if has_user_code else _SLOW_SUITE_STEP_SECONDS
            self._is_decided, self.is_active = True, self._timing.exceeds_step_seconds(threshold)

    def allows_point(self, seed: int, step_count: int) -> bool:
        """Return whether a point fits. The first and last are reserved, and the rest are spread."""
        if not (self.is_active and (costs := self._costs[seed])):
            return True
        # Episodes may become longer as the policy improves.
        max_cost = self._compute_cost([self._step_limit] * self.episode_count)
        expected_cost = min(2 * max(costs), max_cost)
        available = self._total - costs[0] - expected_cost
        progress = step_count / max(self._config.lesson.steps, 1)
        # The interval before the last point counts too, so that no point falls just before it.
        return sum(costs[1:]) + expected_cost <= min(
            available, (available + expected_cost) * progress
        )

    def record_point(self, seed: int, lengths: list[int]) -> None:
        """Charge a point whose episodes had these `lengths`."""
        self._costs[seed].append(self._compute_cost(lengths))

    def get_state(self) -> StateDict:
        return {"is_active": self.is_active, "is_decided": self._is_decided, "costs": self._costs}

    def load_state(self, state: StateDict) -> None:
        self.is_active, self._is_decided = state["is_active"], state["is_decided"]
        self._costs = state["costs"]

    def _compute_cost(self, lengths: list[int]) -> int:
        return max(sum(lengths), self._config.settings.envs * max(lengths))
