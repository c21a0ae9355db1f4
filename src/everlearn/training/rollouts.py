"""Rollouts that a method requests, on one env that is opened on demand."""

from collections.abc import Callable, Mapping, Sequence
from typing import final

import numpy as np

from everlearn.algorithms.action_noise import CycleDetector
from everlearn.core.actions import ContinuousActions
from everlearn.core.env_step import Observations, RecordedEpisode
from everlearn.core.errors import RunError, UsageError
from everlearn.core.formats import MASK
from everlearn.core.state import StateDict
from everlearn.envs.batched import SerialEnv
from everlearn.envs.task import Task, get_timing
from everlearn.methods.rollouts import Arena, Path, RolloutResult, Trajectory
from everlearn.policies.actor import Actor
from everlearn.policies.preprocessor import Preprocessor
from everlearn.replay.batch import Transitions

# Above training's episode seeds, and within an int32.
_FIRST_SEED_RANGE = (2**30 + 2**28, 2**30 + 2**29)
_EPSILON = 0.02

_Row = tuple[Observations, np.ndarray, np.ndarray]


@final
class RolloutRunner(Arena):
    """The `Arena` of one agent and task.

    Attributes:
        rollout_steps: The number of steps taken in rollouts.
        step_budget: The current limit on `rollout_steps`.
        training_steps: The stage's steps in the training envs, set when training ends.
        sample_replay: The sampler that `recall` uses, set when training ends.
        recorded_episodes: If it is a list, `play` appends its episodes.
    """

    def __init__(
        self,
        task: Task,
        preprocessor: Preprocessor,
        known_preprocessors: Mapping[str, Preprocessor],
        generator: np.random.Generator,
    ) -> None:
        self.senses, self.known_senses = preprocessor, known_preprocessors
        self.rollout_steps = self.step_budget = self.training_steps = 0
        self.sample_replay: Callable[[int], Transitions] | None = None
        self.recorded_episodes: list[RecordedEpisode] | None = None
        self._task = task
        self._generator = generator
        self._first_seed = int(generator.integers(*_FIRST_SEED_RANGE))
        self._env: SerialEnv | None = None
        self._initial_crash_count = get_timing(task).crash_count

    @property
    def steps_left(self) -> int:
        return self.step_budget - self.rollout_steps

    @property
    def steps_used(self) -> int:
        return self.rollout_steps + self.training_steps

    def play(
        self,
        path: Path | None,
        steps: int,
        first_episode: int = 0,
        record: bool = False,
        explore: bool = False,
    ) -> RolloutResult:
        if not 0 < steps <= self.steps_left:
            raise UsageError(
                f"Arena.play got steps={steps:,}, but steps_left is {self.steps_left:,}. "
                "Call it in Plan.prepare, or set Plan.reserve to call it in Method.finish."
            )
        if get_timing(self._task).crash_count > self._initial_crash_count:
            # In this process, another crash or hang would lose the weights.
            raise RunError(f"The env of task {self._task.name!r} has crashed in a worker process.")
        self.rollout_steps += steps
        self._env = self._env or SerialEnv(self._task, self._task.format, 1)
        observations = self._env.reset_envs([range(self._first_seed + first_episode, 2**31)])
        actor = Actor([path.senses], [path.network]).get_low_latency_actor() if path else None
        observations = actor.initialize_memory(observations) if actor else observations
        is_recording = record or self.recorded_episodes is not None
        cycle_detector = CycleDetector(1) if explore else None
        returns, partial_return = [], 0.0
        episodes: list[RecordedEpisode] = []
        rows: list[_Row] = []
        for _ in range(steps):
            actions = self._select_actions(actor, observations, cycle_detector)
            self._env.send_actions(actions)
            step = self._env.receive_step()
            if is_recording:
                rows.append((observations, actions, step.rewards))
            if actor:
                step = actor.add_memory_to_step(observations, actions, step)
            partial_return += step.rewards.item()
            for episode in step.finished_episodes:
                returns.append(episode.score)
                if rows:
                    last = episode.last_observation or _get_first_row(observations)
                    episodes.append(self._create_episode(rows, last, episode.terminated))
                if cycle_detector:
                    cycle_detector.end_episode(0)
                partial_return, rows = 0.0, []
            observations = step.observations
        if rows:
            episodes.append(self._create_episode(rows, _get_first_row(observations), False))
        if self.recorded_episodes is not None:
            self.recorded_episodes += episodes
        return RolloutResult(returns, partial_return, _join_episodes(episodes) if record else None)

    def recall(self, count: int) -> Transitions:
        if self.sample_replay is None:
            raise UsageError("Arena.recall is available only in Method.finish.")
        return self.sample_replay(count)

    def close(self) -> None:
        """Close the env until it is next needed."""
        env, self._env = self._env, None
        if env:
            env.close()

    def get_state(self) -> StateDict:
        return {
            "rollout_steps": self.rollout_steps,
            "step_budget": self.step_budget,
            "generator": self._generator,
        }

    def load_state(self, state: StateDict) -> None:
        self.rollout_steps = state["rollout_steps"]
        self.step_budget = state["step_budget"]

    def _select_actions(
        self, actor: Actor | None, observations: Observations, cycles: CycleDetector | None
    ) -> np.ndarray:
        """Act at random without an actor, and greedily without `cycles`."""
        action_format, generator = self._task.format.actions, self._generator
        shape = (1, action_format.create_zeros().size)
        if actor and cycles and isinstance(action_format, ContinuousActions):
            return actor.sample_actions(observations, generator.standard_normal(shape, np.float32))
        if actor and not (
            cycles and (cycles.detect_cycles(observations)[0] or generator.random() < _EPSILON)
        ):
            return actor.select_greedy_actions(observations)
        return action_format.sample_uniformly(generator.random(shape), observations.get(MASK))

    def _create_episode(
        self, rows: Sequence[_Row], last: Observations, terminated: bool
    ) -> RecordedEpisode:
        observation_rows, actions, rewards = zip(*rows, strict=True)
        observations = {
            entry.name: np.stack(
                [*(row[entry.name][0] for row in observation_rows), last[entry.name]]
            )
            for entry in self._task.format.observed
        }
        return RecordedEpisode(
            observations, np.concatenate(actions), np.concatenate(rewards), terminated
        )


def _get_first_row(observations: Observations) -> Observations:
    return {name: array[0] for name, array in observations.items()}


def _join_episodes(episodes: Sequence[RecordedEpisode]) -> Trajectory:
    return Trajectory(
        {
            name: np.concatenate([episode.observations[name][:-1] for episode in episodes])
            for name in episodes[0].observations
        },
        np.concatenate([episode.actions for episode in episodes]),
        np.concatenate([episode.rewards for episode in episodes]),
        np.concatenate([np.arange(len(episode.rewards)) > 0 for episode in episodes]),
    )
