"""Goal-conditioned envs: detecting them, and computing their rewards for hindsight goals."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, final

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from everlearn.core.env_step import HindsightGoals
from everlearn.core.formats import ACHIEVED_GOAL, DESIRED_GOAL, TaskFormat
from everlearn.envs.spaces import extract_input, read_inputs
from everlearn.envs.wrappers import Env, iterate_layers

# An episode is relabelled at its end and whenever its length doubles, so that training need not
# wait for a long one. Beyond the maximum, it is split into independent segments.
_MIN_SEGMENT_LENGTH = 8
_MAX_SEGMENT_LENGTH = 1024


class _GoalStep(NamedTuple):
    achieved_goal: Any
    desired_goal: Any
    previous_desired_goal: Any
    info: Any
    reward: float


def is_goal_conditioned(env: Env, observation: Any) -> bool:
    """Return whether `achieved_goal` can replace `desired_goal`, and `compute_reward` takes both.

    `observation` is the result of a reset.
    """
    space, layers = env.observation_space, _find_layers(env, "compute_reward")
    if not (layers and isinstance(space, Dict) and {ACHIEVED_GOAL, DESIRED_GOAL} <= {*space}):
        return False
    if _describe_goal(space[ACHIEVED_GOAL]) != _describe_goal(space[DESIRED_GOAL]):
        return False
    inner_space = getattr(layers[-1], "observation_space", None)
    if isinstance(inner_space, Dict) and not all(
        _are_equivalent(space[key], inner_space.spaces.get(key, space[key]))
        for key in (ACHIEVED_GOAL, DESIRED_GOAL)
    ):
        return False  # A wrapper changes the goals, so compute_reward would misread them.
    return _find_function(env, "compute_reward", observation) is not None


@final
class GoalRecorder:
    """Records one env's episode, and evaluates its steps for goals that it achieved later.

    The env's functions run on the instance that played the episode, before its next reset. Neither
    the env nor `info` is therefore needed once a step is in replay.
    """

    def __init__(
        self,
        env: Env,
        task_format: TaskFormat,
        index: int,
        create_error: Callable[[str], Exception],
    ) -> None:
        """`index` is the env's position in its batch. `create_error` reports a cause of failure."""
        self._env = env
        self._create_error = create_error
        self._format = task_format
        self._index = index
        self._reward_wrappers = [
            layer
            for layer in _find_layers(env, "compute_reward")[-2::-1]
            if isinstance(layer, gym.RewardWrapper)
        ]
        self._steps: list[_GoalStep] = []

    def start_episode(self, seed: int, observation: Any) -> None:
        """Forget the previous episode. `seed` determines the goals, so that resuming is exact."""
        self._generator = np.random.default_rng([seed, 1])
        self._desired_goal = _copy_containers(observation[DESIRED_GOAL])
        self._steps.clear()

    def record_step(
        self, observation: Any, reward: float, info: Any, terminated: bool, is_done: bool
    ) -> HindsightGoals | None:
        """Record a step. If relabelling is due, return the goals for the latest steps."""
        achieved, desired, info = _copy_containers(
            [observation[ACHIEVED_GOAL], observation[DESIRED_GOAL], info]
        )
        self._steps.append(_GoalStep(achieved, desired, self._desired_goal, info, reward))
        self._desired_goal, length = desired, len(self._steps)
        if not (is_done or (length >= _MIN_SEGMENT_LENGTH and length.bit_count() == 1)):
            return None
        try:
            goals = self._relabel_steps(observation, terminated)
        except Exception as error:
            raise self._create_error(
                f"compute_reward() or compute_terminated() failed for a hindsight goal with "
                f"{error!r}. To train without relabelling, set hindsight_share = 0"
            ) from error
        if length == _MAX_SEGMENT_LENGTH:
            self._steps.clear()
        return goals

    def _relabel_steps(self, observation: Any, terminated: bool) -> HindsightGoals:
        steps, length = self._steps, len(self._steps)
        goal_indices = self._generator.integers(
            np.arange(length)[:, None], length, (length, self._format.hindsight_goal_count)
        )
        # The columns are the goal after the step and before it, the achieved one, and the new ones.
        goals = [
            [step.desired_goal, step.previous_desired_goal, step.achieved_goal]
            + [steps[index].achieved_goal for index in indices]
            for step, indices in zip(steps, goal_indices.tolist(), strict=True)
        ]
        rewards = _evaluate_goals(self._env.get_wrapper_attr("compute_reward"), steps, goals)
        for wrapper in self._reward_wrappers:
            rewards = np.vectorize(wrapper.reward, [float])(rewards)
        if not np.isfinite(rewards).all():
            raise ValueError("a reward is NaN or infinite")
        reward_gaps = rewards[:, 2:3] - rewards
        if function := _find_function(self._env, "compute_terminated", observation):
            reward_gaps[_evaluate_goals(function, steps, goals) != 0] = -np.inf

        # An env may replace its goal before or after it computes a step's reward. What remains of
        # that reward, such as an action cost, does not depend on the goal.
        residuals = np.array([[step.reward] for step in steps]) - rewards[:, :2]
        own_goals = np.arange(length), np.abs(residuals).argmin(axis=1)
        return HindsightGoals(
            env=self._index,
            goals={
                entry.name: np.array(
                    [extract_input({DESIRED_GOAL: step.achieved_goal}, entry) for step in steps],
                    entry.dtype,
                )[goal_indices]
                for entry in self._format.goal_inputs
            },
            rewards=rewards[:, 3:] + residuals[own_goals][:, None],
            reward_gaps=reward_gaps[:, 3:].astype(np.float32),
            own_reward_gaps=reward_gaps[own_goals].astype(np.float32),
            terminated=terminated,
        )


def _evaluate_goals(
    function: Callable[..., Any], steps: Sequence[_GoalStep], goals: Sequence[Sequence[Any]]
) -> np.ndarray:
    """Return `function(achieved_goal, goal, info)` with shape (step, goal).

    Single calls come first: given a batch, an unvectorised function may return wrong values.
    """
    calls = [
        (step.achieved_goal, goal, step.info)
        for step, step_goals in zip(steps, goals, strict=True)
        for goal in step_goals
    ]
    shape = len(steps), len(goals[0])
    try:
        return np.array([function(*arguments) for arguments in calls], float).reshape(shape)
    except Exception:
        with suppress(Exception):  # Stable-Baselines3 passes only batches.
            return np.array(function(*map(np.array, zip(*calls, strict=True))), float).reshape(
                shape
            )
        raise


def _find_layers(env: Env, name: str) -> list[Env]:
    """Return the layers from the outermost to the first with the method `name`, if one has it."""
    layers = []
    for layer in iterate_layers(env):
        layers.append(layer)
        if callable(getattr(layer, name, None)):
            return layers
    return []


def _find_function(env: Env, name: str, observation: Any) -> Callable[..., Any] | None:
    """Return the method `name`, unless it is missing, abstract, or takes other arguments."""
    if not (layers := _find_layers(env, name)):
        return None
    function: Callable[..., Any] = getattr(layers[-1], name)
    arguments: tuple[Any, ...] = observation[ACHIEVED_GOAL], observation[DESIRED_GOAL], {}
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return None
    try:
        return None if function(*arguments) is None else function
    except Exception as error:  # It may need the `info` of a step, or a batch.
        return None if isinstance(error, NotImplementedError) else function


def _describe_goal(space: gym.Space[Any]) -> list[object]:
    return [
        (entry.path, entry.kind, entry.env_shape, entry.network_shape)
        for entry in read_inputs(space)
    ]


def _are_equivalent(first: gym.Space[Any], second: gym.Space[Any]) -> bool:
    """Return whether two spaces are equal apart from the dtype of a Box."""
    if isinstance(first, Box) and isinstance(second, Box) and first.shape == second.shape:
        return np.allclose([first.low, first.high], [second.low, second.high])
    return first == second


def _copy_containers(value: Any) -> Any:
    """Copy what an env may overwrite in its next step. Other objects may not support copying."""
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_containers, value))
    return value.copy() if isinstance(value, np.ndarray) else value
