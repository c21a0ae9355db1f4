"""Statistics of a task's dynamics, which are kept after its replay buffer is freed.

Action effects identify a later task's actions.
"""

from collections.abc import Mapping
from math import isqrt, prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from everlearn import Arena, Preprocessor, TaskFormat, Transitions, create_decoder
from everlearn.methods.grow.low_rank import fit_ridge_regression

DynamicsStatistics = Mapping[str, Tensor | None]

_SAMPLE_STEP_COUNT = 4_096
_MIN_STEPS = 16
_MAX_FEATURES = 1_024
_MAX_ACTIONS = 64
_MAX_BYTES = 48_000_000
_ELEMENTS_PER_CHUNK = 2**22
_RIDGE = 1e-3
# Relative to that of a random map. Actions without an effect are told apart only by noise.
_MAX_REGRET_BY_NAME = 0.25
# Actions are scaled up in the regression, so that the ridge penalty does not shrink their effects.
_ACTION_SCALE = 100


def estimate_statistics(arena: Arena) -> DynamicsStatistics:
    """Estimate the statistics of the ending stage, if its inputs and actions are few enough."""
    preprocessor, task_format = arena.senses, arena.senses.format
    statistics: dict[str, Tensor | None] = {}
    if arena.episode_steps:
        statistics["episode_steps"] = torch.tensor(arena.episode_steps)
    vector_size = sum(entry.size for entry in task_format.inputs if entry.kind != "image")
    if vector_size <= _MAX_FEATURES and task_format.actions.count <= _MAX_ACTIONS:
        transitions = arena.recall(min(_SAMPLE_STEP_COUNT, compute_max_rows(task_format)))
        if len(transitions.actions) >= _MIN_STEPS:
            statistics["effects"] = _compute_action_discriminants(preprocessor, transitions)
    return {
        key: tensor.to(preprocessor.device)
        for key, tensor in statistics.items()
        if tensor is not None
    }


def compute_max_rows(task_format: TaskFormat) -> int:
    """Return the number of observations that fit in `_MAX_BYTES`."""
    size = sum(prod(entry.shape) * np.dtype(entry.dtype).itemsize for entry in task_format.inputs)
    return max(_MIN_STEPS, _MAX_BYTES // size)


def infer_action_map(
    preprocessor: Preprocessor,
    effects: Tensor,
    transitions: Transitions,
    task_format: TaskFormat,
    by_name: Tensor,
) -> Tensor | None:
    """Map each new action to the old action with the most similar effect on the observation.

    It returns None if the map `by_name` explains the effects nearly as well.
    `preprocessor` and `effects` belong to the old task, and `task_format` to the new one.
    `transitions` has the old task's inputs and the new task's actions.
    """
    if not _is_small_discrete(task_format) or len(transitions.actions) < _MIN_STEPS:
        return None
    new_effects, _ = _regress_action_effects(preprocessor, transitions, task_format)
    scores = new_effects @ effects[:, :-1].T.cpu() - effects[:, -1].cpu()
    best_scores = scores.amax(1)
    regret = (best_scores - (scores * by_name).sum(1)).sum()
    random_regret = (best_scores - scores.mean(1)).sum()
    if by_name.sum(1).all() and regret <= _MAX_REGRET_BY_NAME * random_regret:
        return None
    return functional.one_hot(scores.argmax(1), len(effects)).float()


def _compute_action_discriminants(
    preprocessor: Preprocessor, transitions: Transitions
) -> Tensor | None:
    """Return a linear discriminant for each action: its whitened effect, then its threshold."""
    if not _is_small_discrete(preprocessor.format):
        return None
    effects, residuals = _regress_action_effects(preprocessor, transitions, preprocessor.format)
    noise_covariance = residuals.T @ residuals / len(residuals)
    noise_covariance.diagonal().add_(
        _RIDGE * (noise_covariance.diagonal().mean() + effects.square().mean()) + 1e-12
    )
    weights = torch.linalg.solve(noise_covariance.double(), effects.T.double()).T.float()
    return torch.cat([weights, (weights * effects).sum(1, keepdim=True) / 2], 1)


def _regress_action_effects(
    preprocessor: Preprocessor, transitions: Transitions, task_format: TaskFormat
) -> tuple[Tensor, Tensor]:
    """Return each action's centred effect on the features, and the regression's residuals."""
    before = _extract_features(preprocessor, transitions.observations)
    changes = _extract_features(preprocessor, transitions.next_observations) - before
    # The observation is a regressor too, because it confounds the action and the change.
    actions = create_decoder(task_format.actions).encode_actions(
        torch.from_numpy(transitions.actions)
    )
    regressors = torch.cat([actions * _ACTION_SCALE, before], 1)
    weight, bias = fit_ridge_regression(
        regressors, changes, ridge=_RIDGE + before.shape[1] / len(before) / 10
    )
    effects = weight[:, : task_format.actions.count].T * _ACTION_SCALE
    return effects - effects.mean(0), changes - torch.addmm(bias, regressors, weight.T)


def _extract_features(preprocessor: Preprocessor, observations: dict[str, np.ndarray]) -> Tensor:
    device, parts = preprocessor.device, []
    chunk_size = max(
        1, _ELEMENTS_PER_CHUNK // sum(entry.size for entry in preprocessor.format.inputs)
    )
    for start in range(0, len(next(iter(observations.values()))), chunk_size):
        rows = {
            entry.name: torch.from_numpy(observations[entry.name][start:][:chunk_size]).to(device)
            for entry in preprocessor.format.inputs
        }
        inputs = preprocessor.normalize_observations(rows).values()
        parts.append(torch.cat([_pool_features(x) for x in inputs], 1).cpu())
    return torch.cat(parts)


def _pool_features(x: Tensor) -> Tensor:
    if x.dim() == 4 and x[0].numel() > _MAX_FEATURES:
        x = functional.adaptive_avg_pool2d(x, max(1, isqrt(_MAX_FEATURES // x.shape[1])))
    return x[:, :_MAX_FEATURES] if x.dim() == 2 else x.flatten(1)


def _is_small_discrete(task_format: TaskFormat) -> bool:
    return (
        task_format.actions.count <= _MAX_ACTIONS
        and len(getattr(task_format.actions, "branches", ())) == 1
    )
