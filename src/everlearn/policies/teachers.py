"""Teachers: policies that act during exploration, and label the states that the student visits."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, final

import msgspec
import numpy as np
import torch
from torch import nn

from everlearn.core.env_step import EnvStep, Observations
from everlearn.core.errors import UsageError
from everlearn.core.formats import MASK, Input, TaskFormat
from everlearn.core.state import StateDict
from everlearn.envs.spaces import restore_observation
from everlearn.networks.outputs import QValueDecoder, create_decoder
from everlearn.policies.actor import Actor
from everlearn.policies.matching import FormatMatch
from everlearn.policies.preprocessor import Preprocessor

# Relative to the mean regret of a uniformly random action.
_LABEL_TEMPERATURE = 0.25
_REGRET_AVERAGING_ROWS = 10_000
_MASKED_VALUE = -1e9


class Proposal(NamedTuple):
    """A teacher's answer, with a row for each env.

    Attributes:
        actions: Its actions, as replay stores them.
        labels: What the student imitates: action probabilities, or the continuous action.
        is_valid: False where the teacher was not asked, or the action mask rules out its action.
    """

    actions: np.ndarray
    labels: np.ndarray
    is_valid: np.ndarray


class TeacherPolicy(ABC):
    """A policy that may read other parts of the env's observation than the student does.

    Attributes:
        name: Its name in messages and notes.
        raw_inputs: What the env must emit for it, besides the student's inputs.
    """

    def __init__(self, name: str, task_format: TaskFormat, view: TaskFormat | None) -> None:
        """`view` describes what the teacher reads, if that is not the student's observation."""
        self.name = name
        self._format, self._view = task_format, view or task_format
        self._decoder = create_decoder(task_format.actions)
        self.raw_inputs = tuple(_locate_raw_input(e, view) for e in view.inputs) if view else ()
        self._observations: Observations = {}
        self._masks: np.ndarray | None = None

    def start_episodes(self, observations: Observations, env_mask: np.ndarray | None) -> None:
        """Observe the first step of an episode in the envs of `env_mask`, or in all if None."""
        self._observations, self._masks = self._read_view(observations), observations.get(MASK)

    def record_step(self, actions: np.ndarray, step: EnvStep) -> None:
        """Observe the outcome of the actions that were taken."""
        TeacherPolicy.start_episodes(self, step.observations, None)

    @abstractmethod
    def propose_actions(self, env_mask: np.ndarray) -> Proposal:
        """Answer for the current observations, at least in the envs of `env_mask`."""

    def get_state(self) -> StateDict:
        return {"observations": self._observations, "masks": self._masks}

    def load_state(self, state: StateDict) -> None:
        self._observations, self._masks = state["observations"], state["masks"]

    def _read_view(self, observations: Observations) -> Observations:
        pairs = zip(self._view.inputs, self.raw_inputs or self._view.inputs, strict=True)
        return {entry.name: observations[emitted.name] for entry, emitted in pairs}


@final
class FunctionTeacher(TeacherPolicy):
    """A user's function from one observation, as the env returns it, to an action."""

    def __init__(
        self,
        name: str,
        task_format: TaskFormat,
        view: TaskFormat | None,
        function: Callable[[Any], Any],
    ) -> None:
        super().__init__(name, task_format, view)
        self._function = function

    def propose_actions(self, env_mask: np.ndarray) -> Proposal:
        actions = self._format.actions.create_zeros(len(env_mask))
        for index in np.flatnonzero(env_mask).tolist():
            actions[index] = self._call_function(index)
        labels = self._decoder.encode_actions(torch.from_numpy(actions)).numpy()
        if self._masks is not None:
            env_mask = env_mask & (labels <= self._masks).all(axis=1)
        return Proposal(actions, labels, env_mask)

    def _call_function(self, index: int) -> np.ndarray:
        observation = restore_observation(self._observations, self._view.inputs, index)
        try:
            with torch.no_grad():
                action = self._function(observation)
        except Exception as error:
            raise UsageError(f"The teacher {self.name!r} failed with {error!r}.") from error
        if isinstance(action, tuple) and len(action) == 2 and action[1] is None:
            raise UsageError(
                f"The teacher {self.name!r} returned (action, None), as Stable-Baselines3's "
                "predict does. Pass the model itself, or return only the action."
            )
        try:
            is_tensor = isinstance(action, torch.Tensor)
            return self._format.actions.from_env(action.numpy(force=True) if is_tensor else action)
        except (UsageError, ValueError) as error:
            raise UsageError(f"The action of teacher {self.name!r} {error}") from None


@final
class StoredTeacher(TeacherPolicy):
    """A copy of a learned task's policy, with its own normalisation and memory."""

    def __init__(
        self,
        name: str,
        task_format: TaskFormat,
        view: TaskFormat | None,
        preprocessor: Preprocessor,
        network: nn.Module,
    ) -> None:
        super().__init__(name, task_format, view)
        self._modules = copy.deepcopy(nn.ModuleList([preprocessor, network]))
        self._actor = Actor([self._modules[0]], [self._modules[1]])  # type: ignore[list-item]
        self._match = FormatMatch(self._view, preprocessor.format)
        self._action_map = FormatMatch(task_format, preprocessor.format).action_map
        self._mean_regret, self._row_count = 0.0, 0

    def start_episodes(self, observations: Observations, env_mask: np.ndarray | None) -> None:
        previous = self._observations
        super().start_episodes(observations, env_mask)
        self._observations = self._actor.initialize_memory(self._observations)
        if env_mask is not None:
            for entry in self._actor.preprocessors[0].memory_inputs:
                self._observations[entry.name][~env_mask] = previous[entry.name][~env_mask]

    def record_step(self, actions: np.ndarray, step: EnvStep) -> None:
        previous = self._observations
        super().record_step(actions, step)
        if self._actor.preprocessors[0].memory is None:
            return
        continues_episode = np.ones(len(actions), bool)
        continues_episode[[episode.env for episode in step.finished_episodes]] = False
        own_actions = self._convert_to_own_actions(actions)
        self._observations = self._actor.advance_memory(
            previous, own_actions, step.rewards, continues_episode, self._observations
        )

    def propose_actions(self, env_mask: np.ndarray) -> Proposal:
        outputs = torch.from_numpy(self._actor.compute_outputs(self._observations))
        outputs, decoder = outputs @ self._action_map.T, self._decoder
        if not isinstance(decoder, QValueDecoder):
            actions = decoder.select_greedy_actions(outputs).numpy()
            return Proposal(actions, actions, env_mask)
        is_allowed = self._action_map.any(1).expand_as(outputs)
        if self._masks is not None:
            is_allowed = is_allowed & torch.from_numpy(self._masks)
        greedy_actions = decoder.select_greedy_actions(outputs, is_allowed)
        mean_values = (outputs * is_allowed).sum(1) / is_allowed.sum(1).clamp(min=1)
        regrets = decoder.gather_action_values(outputs, greedy_actions) - mean_values
        self._row_count = min(self._row_count + len(regrets), _REGRET_AVERAGING_ROWS)
        fraction = min(len(regrets) / self._row_count, 1)
        self._mean_regret += fraction * (regrets.mean().item() - self._mean_regret)
        # Soft labels tell the student which mistakes are costly.
        temperature = _LABEL_TEMPERATURE * max(self._mean_regret, 1e-6)
        logits = (outputs / temperature).where(is_allowed, _MASKED_VALUE)
        branches = torch.split(logits, list(decoder.branches), 1)
        labels = torch.cat([branch.softmax(1) for branch in branches], 1).numpy()
        is_valid = decoder.gather_action_values(is_allowed.float(), greedy_actions).numpy() == 1
        return Proposal(greedy_actions.numpy(), labels, env_mask & is_valid)

    def get_state(self) -> StateDict:
        return super().get_state() | {
            "modules": self._modules,
            "mean_regret": self._mean_regret,
            "row_count": self._row_count,
        }

    def load_state(self, state: StateDict) -> None:
        super().load_state(state)
        self._mean_regret, self._row_count = state["mean_regret"], state["row_count"]

    def _read_view(self, observations: Observations) -> Observations:
        view = super()._read_view(observations)
        return self._match.convert_observations(view, self._actor.preprocessors[0])

    def _convert_to_own_actions(self, actions: np.ndarray) -> np.ndarray:
        decoder = self._actor.decoder
        encoded = self._decoder.encode_actions(torch.from_numpy(actions))
        encoded = encoded @ self._action_map[: encoded.shape[1], : decoder.encoded_size]
        is_discrete = isinstance(decoder, QValueDecoder)
        return (decoder.select_greedy_actions(encoded) if is_discrete else encoded).numpy()


def _locate_raw_input(entry: Input, view: TaskFormat) -> Input:
    """Return an input as the env emits it. An Atari env's raw observation has pixels and RAM."""
    path = (entry.name,) if view.atari else entry.path
    return msgspec.structs.replace(entry, name=f"<raw>{path}", path=path)
