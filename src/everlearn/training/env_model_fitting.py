"""Fitting a task's `EnvModel` to a replay buffer, or to rollouts of its stored policy."""

import warnings
from contextlib import suppress
from math import inf

import numpy as np

from everlearn.core.errors import UsageWarning
from everlearn.core.formats import MASK, TaskFormat
from everlearn.core.settings import ScalingSettings
from everlearn.envs.batched import BatchedEnv
from everlearn.policies.actor import Actor
from everlearn.policies.env_features import create_model_inputs, encode_actions, encode_observations
from everlearn.policies.env_model import EnvModel, StepSamples, fit_env_model
from everlearn.replay.buffer import ReplayBuffer

_MIN_STEP_COUNT = 16
_MAX_WINDOW_SIZE = 200_000
_MAX_BAND_ENTRIES = 2_000_000
_MAX_SAMPLE_COUNT = 2_048
_MAX_FIRST_OBSERVATIONS = 512
_FRAMES_PER_BLOCK = 128
# A task is identified in an episode's first steps, so those are sampled more often.
_EARLY_STEP_COUNT = 16
_HELD_OUT_PERIOD = 4
_MAX_HELD_OUT_RUN = 32
_MAX_ROLLOUT_EPISODE_STEPS = 500


def fit_to_replay(
    replay: ReplayBuffer, seed: int, task_format: TaskFormat, settings: ScalingSettings
) -> EnvModel | None:
    """Fit a model to one seed's newest transitions, or return None if there are too few.

    It draws from a generator of its own, so training is unaffected. An exception would roll back
    the trained stage, so a failure gives a warning and None.
    """
    try:
        with np.errstate(all="ignore"):
            samples = _sample_steps(replay, seed, task_format, settings.gamma)
            if samples is None:
                return None
            if settings.termination_reward is not None:  # Replay does not hold the env's rewards.
                samples.rewards[:] = np.nan
            return fit_env_model(samples, 1.0 if settings.reward_scaling == "clip" else inf)
    except Exception as error:
        with suppress(UsageWarning):  # A warning filter may turn it into an exception.
            warnings.warn(
                f"The stage is kept, but fitting its env model failed ({error!r}). Only "
                "agent.policy() without a task name uses that model: see Agent.fit_env_model.",
                UsageWarning,
                stacklevel=1,
            )
        return None


def fit_to_rollouts(envs: BatchedEnv, actor: Actor, step_count: int, seed: int) -> EnvModel:
    """Fit a model to `step_count` steps of one env, of which a third are in short episodes.

    Each episode has its own probability of random actions, because the policies of other tasks
    act until a task is identified.
    """
    task_format, generator = actor.format, np.random.default_rng(seed)
    action_shape = (1, task_format.actions.create_zeros().size)
    long_limit = min(task_format.step_limit or inf, _MAX_ROLLOUT_EPISODE_STEPS)
    replay = None
    for limit, count in (
        (min(_EARLY_STEP_COUNT, long_limit), step_count // 3),
        (long_limit, step_count - step_count // 3),
    ):
        first_seed = int(generator.integers(2**29, 2**30))
        observations = envs.reset_envs([range(first_seed, 2**31)], int(limit))
        if replay is None:
            replay = ReplayBuffer(
                task_format.inputs,
                observations,
                seeds=1,
                capacity=2 * step_count,  # A truncation takes an extra frame.
                n_step=1,
                gamma=1.0,
                actions=task_format.actions,
            )
        replay.restart_episodes(np.ones(1, bool), observations)
        observations, epsilon = actor.initialize_memory(observations), 0.0
        for _ in range(count):
            if generator.random() < epsilon:
                noise = generator.random(action_shape)
                actions = task_format.actions.sample_uniformly(noise, observations.get(MASK))
            else:
                actions = actor.select_greedy_actions(observations)
            envs.send_actions(actions)
            replay.add_step(actions, step := envs.receive_step())
            observations = actor.add_memory_to_step(observations, actions, step).observations
            if step.autoreset_mask is not None:
                replay.restart_episodes(step.autoreset_mask, step.observations)
                observations = actor.initialize_memory(step.observations)
            epsilon = generator.random() ** 2 if step.finished_episodes else epsilon
    samples = replay and _sample_steps(replay, 0, task_format, 1.0)
    assert samples
    return fit_env_model(samples, inf)


def _sample_steps(
    replay: ReplayBuffer, seed: int, task_format: TaskFormat, gamma: float
) -> StepSamples | None:
    columns = replay.get_columns(seed)
    max_length = int(replay.fields["return_lengths"].max(initial=1))
    window_size = min(_MAX_WINDOW_SIZE, _MAX_BAND_ENTRIES // max_length)
    rows = replay.get_rows(seed)[-window_size // len(columns) :]
    if len(rows) * len(columns) < _MIN_STEP_COUNT:
        return None

    def read_field(name: str) -> np.ndarray:
        """Return one env's steps after another's."""
        return np.concatenate([replay.fields[name][rows, column] for column in columns])

    steps, frames, actions = map(read_field, ("episode_steps", "frame_numbers", "actions"))
    step_columns = np.repeat(columns, len(rows))

    def read_features(indices: np.ndarray, offsets: np.ndarray | int = 0) -> np.ndarray:
        return _read_features(replay, task_format, step_columns[indices], frames[indices] + offsets)

    generator = np.random.default_rng(0)
    has_previous = (np.diff(frames, prepend=0) == 1) & (np.diff(steps, prepend=0) == 1)
    has_previous[:: len(rows)] = False
    priorities = generator.exponential(size=len(steps)) * (steps + _EARLY_STEP_COUNT)
    lengths = read_field("return_lengths")
    is_first = (steps == 0) & (lengths > 0)  # A step that only resets a vector env has no length.
    usable = np.flatnonzero(has_previous | is_first)
    if len(usable) < _MIN_STEP_COUNT // 2:
        return None
    count = min(len(usable), _MAX_SAMPLE_COUNT)
    indices = np.sort(usable[np.argpartition(priorities[usable], count - 1)[:count]])
    starts = np.sort(generator.permutation(np.flatnonzero(is_first))[:_MAX_FIRST_OBSERVATIONS])

    features, is_continued = read_features(indices), has_previous[indices]
    changes = read_features(indices, 1) - features
    changes[~read_field("not_terminated")[indices]] = np.nan
    inputs = create_model_inputs(
        features,
        encode_actions(task_format.actions, actions[indices]),
        features - read_features(indices, -is_continued.astype(int)),
        encode_actions(task_format.actions, actions[indices - 1]) * is_continued[:, None],
    )
    # Consecutive steps are similar, so holding out single steps would understate the errors.
    run_length = np.clip(count // (4 * _HELD_OUT_PERIOD**2), 1, _MAX_HELD_OUT_RUN)
    rewards = _recover_rewards(read_field("returns"), lengths.clip(min=1), frames, gamma)
    return StepSamples(
        first_features=read_features(starts) if len(starts) else features[:0],
        features=features,
        inputs=inputs,
        changes=changes,
        rewards=rewards[indices],
        is_held_out=generator.permutation(count // run_length + 1)[np.arange(count) // run_length]
        % _HELD_OUT_PERIOD
        == 0,
    )


def _read_features(
    replay: ReplayBuffer, task_format: TaskFormat, columns: np.ndarray, frames: np.ndarray
) -> np.ndarray:
    """Encode the frames in blocks, because images are large. `columns` must be sorted."""
    parts = []
    for column in np.unique(columns):
        own = frames[columns == column]
        for start in range(0, len(own), _FRAMES_PER_BLOCK):
            block = replay.read_frames(column, own[start : start + _FRAMES_PER_BLOCK])
            block |= {e.name: block[e.name][:, None] for e in task_format.inputs if e.stacked}
            parts.append(encode_observations(task_format.inputs, block))
    return np.concatenate(parts)


def _recover_rewards(
    returns: np.ndarray, lengths: np.ndarray, frames: np.ndarray, gamma: float
) -> np.ndarray:
    """Solve consecutive steps' n-step returns for their rewards; NaN where that is impossible."""
    if (bandwidth := int(lengths.max()) - 1) == 0:
        return returns
    from scipy.linalg import solve_banded  # The import is slow.

    bands = np.zeros((bandwidth + 1, len(returns)))
    for lag in range(min(bandwidth + 1, len(returns))):
        bands[bandwidth - lag, lag:] = gamma**lag * (lengths > lag)[: len(returns) - lag]
    # A continued stage has dropped the steps that some returns end with.
    ends = np.arange(len(returns)) + lengths - 1
    is_cut = frames.take(ends, mode="clip") != frames + lengths - 1
    rewards, cut_weights = solve_banded((0, bandwidth), bands, np.c_[returns, is_cut]).T
    return np.where(cut_weights == 0, rewards, np.nan)
