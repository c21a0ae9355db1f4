"""Batched inference, from raw observations to actions."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, final

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.backend.capture import GraphRunner
from everlearn.backend.devices import configure_cudnn
from everlearn.backend.module_stack import ModuleStack
from everlearn.backend.tracing import is_capturable
from everlearn.backend.trees import map_arrays
from everlearn.core.env_step import EnvStep, Episode, Observations
from everlearn.core.formats import MASK
from everlearn.networks.network import count_parameters
from everlearn.networks.outputs import GaussianDecoder, create_decoder
from everlearn.policies.preprocessor import Preprocessor

T = TypeVar("T")

_MIN_PARAMETERS_FOR_GPU_INFERENCE = 1_500_000


@final
class Actor:
    """Runs each seed's preprocessor and network, for training, evaluation and `Policy`.

    Arrays have a row per env, grouped by seed. The actor is stateless: the memory state is passed
    as part of the observations.

    Attributes:
        active_seeds: The seeds that are still training. The rows of other seeds are ignored.
        preprocessor_version: Incremented when the tensors that `preprocess_observations` reads are
            replaced, which invalidates captured graphs.
    """

    def __init__(
        self,
        preprocessors: Sequence[Preprocessor],
        networks: Sequence[nn.Module],
        capturable: bool | None = None,
    ) -> None:
        """Stack the seeds' modules. `capturable` defaults to `is_capturable(*networks)`."""
        self.preprocessors = preprocessors
        self.format = preprocessors[0].format
        self.decoder = create_decoder(self.format.actions)
        self.active_seeds = list(range(len(preprocessors)))
        self.device = preprocessors[0].device
        self._has_memory = preprocessors[0].memory is not None
        self.network = ModuleStack(networks)
        if capturable is None:
            capturable = is_capturable(*networks)
        self.preprocessor_version = 0
        self._graph_runner = GraphRunner(self.device, capturable)
        self.refresh_preprocessors()

    def refresh_preprocessors(self) -> None:
        """Restack the active seeds' preprocessors after a change, and clear captured graphs."""
        self._preprocessor_stack = ModuleStack(
            [self.preprocessors[seed] for seed in self.active_seeds]
        )
        self._graph_runner.clear_graphs()
        self.preprocessor_version += 1

    def reload_preprocessors(self) -> None:
        """Apply a change to the values of the preprocessors' buffers, and keep captured graphs."""
        self._preprocessor_stack.reload_buffers()

    def select_seeds(self, rows: Sequence[int]) -> None:
        """Keep only these rows of `active_seeds`."""
        self.active_seeds = [self.active_seeds[row] for row in rows]
        self.network.select_seeds(rows)
        if self.active_seeds:
            self.refresh_preprocessors()

    def get_low_latency_actor(self) -> "Actor":
        """Return a CPU copy if the network runs faster than a GPU round trip, and else `self`."""
        network = self.network.module
        is_small = (
            len(self.preprocessors) == 1
            and count_parameters(network) < _MIN_PARAMETERS_FOR_GPU_INFERENCE
        )
        if self.device.type == "cpu" or not is_small:
            return self
        preprocessor = copy.deepcopy(self.preprocessors[0]).cpu()
        return Actor([preprocessor], [copy.deepcopy(network).cpu()], self._graph_runner.enabled)

    def preprocess_observations(
        self, observations: Mapping[str, Tensor], image_dtype: torch.dtype = torch.float32
    ) -> dict[str, Tensor]:
        """Return network inputs for observations with the leading axes (active seed, batch)."""
        inputs: dict[str, Tensor] = self._preprocessor_stack(observations, image_dtype=image_dtype)
        return inputs

    def compute_outputs(self, observations: Observations) -> np.ndarray:
        """Return the network's float32 outputs for each env."""
        return self._scatter_to_envs(self._run_captured(self._compute_outputs, observations))

    def select_greedy_actions(self, observations: Observations) -> np.ndarray:
        """Return the greedy valid action for each env, as replay stores it."""
        return self._scatter_to_envs(self._run_captured(self._select_greedy_actions, observations))

    def sample_actions(self, observations: Observations, noise: np.ndarray) -> np.ndarray:
        """Return the continuous action for each env's standard normal `noise`."""
        return self._scatter_to_envs(self._run_captured(self._sample_actions, observations, noise))

    def initialize_memory(self, observations: Observations) -> Observations:
        """Return episodes' first `observations`, with the memory state added."""
        env_count = len(next(iter(observations.values())))
        initial_memory = self.preprocessors[0].create_initial_memory(env_count)
        actions, continues_episode = (
            self.format.actions.create_zeros(env_count),
            np.zeros(env_count, bool),
        )
        return self.advance_memory(
            observations | initial_memory,
            actions,
            np.zeros(env_count),
            continues_episode,
            observations,
        )

    def add_memory_to_step(
        self, previous_observations: Observations, actions: np.ndarray, step: EnvStep
    ) -> EnvStep:
        """Return `step` with the memory state added to its observations, final ones included."""
        if not self._has_memory:
            return step
        episodes, continues_episode = step.finished_episodes, np.ones(len(actions), bool)
        if any(episode.last_observation for episode in episodes):
            final_observations = {name: array.copy() for name, array in step.observations.items()}
            for episode in episodes:
                for name, array in (episode.last_observation or {}).items():
                    final_observations[name][episode.env] = array
            final_observations = self.advance_memory(
                previous_observations, actions, step.rewards, continues_episode, final_observations
            )
            episodes = [
                _replace_last_observation(episode, final_observations) for episode in episodes
            ]
        continues_episode[[episode.env for episode in episodes]] = False
        observations = self.advance_memory(
            previous_observations, actions, step.rewards, continues_episode, step.observations
        )
        return step._replace(observations=observations, finished_episodes=episodes)

    def advance_memory(
        self,
        previous_observations: Observations,
        actions: np.ndarray,
        rewards: np.ndarray,
        continues_episode: np.ndarray,
        observations: Observations,
    ) -> Observations:
        """Return `observations` with the memory state after `actions` added."""
        if not self._has_memory:
            return observations
        memory = self._run_captured(
            self._advance_memory,
            previous_observations,
            actions,
            rewards,
            continues_episode,
            observations,
        )
        return observations | {name: self._scatter_to_envs(array) for name, array in memory.items()}

    def _run_captured(self, function: Callable[..., T], *arrays: Any) -> T:
        return self._graph_runner.run_function(
            function.__name__, function, *map_arrays(self._gather_active_seeds, arrays)
        )

    @torch.no_grad()
    def _compute_outputs(self, observations: Mapping[str, Tensor]) -> Tensor:
        with configure_cudnn(self.device, "float32"), self._disable_autocast():
            outputs: Tensor = self.network(self._preprocessor_stack(observations))
        return outputs

    def _select_greedy_actions(self, observations: Mapping[str, Tensor]) -> Tensor:
        outputs = self._compute_outputs(observations)
        return self.decoder.select_greedy_actions(outputs, observations.get(MASK))

    def _sample_actions(self, observations: Mapping[str, Tensor], noise: Tensor) -> Tensor:
        assert isinstance(self.decoder, GaussianDecoder)
        return self.decoder.sample_actions(self._compute_outputs(observations), noise)

    def _advance_memory(self, *arguments: Any) -> dict[str, Tensor]:
        stack = self._preprocessor_stack
        with self._disable_autocast():
            memory: dict[str, Tensor] = stack.apply_per_seed(
                stack.module.advance_memory, *arguments
            )
        return memory

    def _disable_autocast(self) -> torch.autocast:
        """Keep inference in float32, even inside a caller's autocast block."""
        return torch.autocast(self.device.type, enabled=False)

    def _gather_active_seeds(self, array: np.ndarray) -> np.ndarray:
        by_seed = array.reshape(len(self.preprocessors), -1, *array.shape[1:])
        if len(self.active_seeds) == len(self.preprocessors):
            return by_seed
        return by_seed[self.active_seeds]

    def _scatter_to_envs(self, tensor: Tensor) -> np.ndarray:
        """Return a copy with a row per env, because a captured graph reuses its output tensor."""
        # force=True dispatches four operations, even where none is needed.
        active_rows = tensor.numpy(force=not tensor.is_cpu or tensor.requires_grad)
        if len(self.active_seeds) == len(self.preprocessors):
            return active_rows.reshape(-1, *active_rows.shape[2:]).copy()
        array = np.zeros((len(self.preprocessors), *active_rows.shape[1:]), active_rows.dtype)
        array[self.active_seeds] = active_rows
        return array.reshape(-1, *array.shape[2:])


def _replace_last_observation(episode: Episode, observations: Observations) -> Episode:
    if not episode.last_observation:
        return episode
    row = {name: array[episode.env] for name, array in observations.items()}
    return episode._replace(last_observation=row)
