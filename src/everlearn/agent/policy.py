"""A task's greedy policy, for use outside everlearn."""

import copy
from collections.abc import Sequence
from typing import Any, final

import numpy as np
import torch
from torch import nn

from everlearn.agent import policy_arguments as arguments
from everlearn.backend.devices import use_torch_threads
from everlearn.core.env_step import Observations
from everlearn.core.errors import UsageError
from everlearn.networks.outputs import QValueDecoder, create_decoder
from everlearn.networks.value_transform import expand_outputs
from everlearn.policies.actor import Actor
from everlearn.policies.preprocessor import Preprocessor


@final
class Policy:
    """Maps an observation of `task.make_env()` to an element of its action space.

    It includes the task's scaling and memory. It is a copy on the CPU: later learning does not
    change it, and it needs no env. Without memory it is thread-safe. With memory, a call that
    overlaps another raises `UsageError`. `Agent.policy` creates one.

    Args:
        preprocessor: The task's observation scaling and memory.
        network: The task's network.
    """

    def __init__(self, preprocessor: Preprocessor, network: nn.Module) -> None:
        self._format = preprocessor.format
        self._compression = preprocessor.value_compression.cpu().clone()
        self._reward_scale = float(preprocessor.reward_unit) or 1.0
        self._gap_increase = float(preprocessor.gap_increase)
        self._needs_reward = (
            preprocessor.memory is not None and preprocessor.memory.settings.sees_reward
        )
        self._actor = Actor([copy.deepcopy(preprocessor).cpu()], [copy.deepcopy(network).cpu()])
        self._has_memory = preprocessor.memory is not None
        self._lock = arguments.CallLock(blocking=not self._has_memory)
        self._last_actions = self._format.actions.create_zeros(0)
        self._continues_episode = np.zeros(0, bool)
        self.reset()

    def reset(self, rows: Any = None) -> None:
        """Clear the memory. Call this at the start of each episode.

        Args:
            rows: The rows of `act_batch` whose episodes start, as indices or as one boolean per
                row. By default all of them.
        """
        with self._lock:
            if rows is None:
                self._previous_observations: Observations | None = None
            elif self._previous_observations is not None:
                self._continues_episode &= ~arguments.read_row_mask(rows, len(self._last_actions))

    def __call__(
        self,
        observation: Any,
        previous_action: Any = None,
        reward: float | None = None,
        action_mask: Any = None,
    ) -> Any:
        """Return the greedy action. Each call advances the memory by one step.

        Args:
            observation: The observation, as the env returned it.
            previous_action: The last action taken, if it differs from the one this policy chose.
            reward: The reward that came with the observation, if `reservoir.sees_reward` is set.
            action_mask: `info["action_mask"]`, if the task has one.
        """
        previous_actions = None if previous_action is None else [previous_action]
        masks = None if action_mask is None else [action_mask]
        return self._select_actions([observation], 1, previous_actions, reward, masks)[0]

    def act_batch(
        self,
        observations: Any,
        previous_actions: Any = None,
        rewards: Any = None,
        action_masks: Any = None,
    ) -> Any:
        """Return each row's greedy action, batched as a vector env takes them.

        With memory, each row is one env's episode, and each call advances it by one step.

        Args:
            observations: A list of observations, or a batch as a vector env returns it.
            previous_actions: Each row's last action, if they differ from those this policy chose.
            rewards: Each row's last reward, if `reservoir.sees_reward` is set.
            action_masks: Each row's `info["action_mask"]`, if the task has one.
        """
        row_count = arguments.count_rows("observations", observations)
        previous_actions = arguments.split_rows("previous_actions", previous_actions, row_count)
        masks = arguments.split_rows("action_masks", action_masks, row_count)
        return arguments.stack_actions(
            self._select_actions(observations, row_count, previous_actions, rewards, masks)
        )

    def values(
        self, observation: Any, previous_action: Any = None, reward: float | None = None
    ) -> np.ndarray:
        """Return the Q-values, with shape (action,). The memory does not advance.

        They are in units of the env's rewards, or of clipped rewards if training clipped them.
        A `MultiDiscrete` space has one value for each combination or, above 64 combinations, for
        each option of each choice.

        Args:
            observation: The observation, as the env returned it.
            previous_action: The last action taken, if it differs from the one this policy chose.
            reward: The reward that came with the observation, if `reservoir.sees_reward` is set.
        """
        decoder = create_decoder(self._format.actions)
        if not isinstance(decoder, QValueDecoder):
            raise UsageError(
                "A policy for continuous actions has no values: it does not include the critics."
            )
        previous_actions = None if previous_action is None else [previous_action]
        with self._lock, use_torch_threads(1):
            outputs = self._actor.compute_outputs(
                self._prepare_observations([observation], 1, previous_actions, reward)
            )[0]
        values = expand_outputs(torch.from_numpy(outputs), self._compression).numpy()
        # Undo advantage learning, which scales the action gaps by 1 / (1 - gap_increase).
        max_values = np.maximum.reduceat(values, np.cumsum((0, *decoder.branches[:-1])))
        values = values + self._gap_increase * (max_values.repeat(decoder.branches) - values)
        return np.asarray(values * np.float64(self._reward_scale))

    def _select_actions(
        self,
        batch: Any,
        row_count: int,
        previous_actions: Sequence[Any] | None,
        rewards: Any,
        masks: Sequence[Any] | None,
    ) -> list[Any]:
        mask_inputs = arguments.read_action_masks(masks, self._format)
        with self._lock, use_torch_threads(1):
            observations = self._prepare_observations(batch, row_count, previous_actions, rewards)
            inputs, select_actions = observations | mask_inputs, self._actor.select_greedy_actions
            if row_count == 1 or self._has_memory:
                actions = select_actions(inputs)
            else:
                actions = arguments.run_padded(select_actions, inputs, np.arange(row_count))
            if self._has_memory:
                self._previous_observations, self._last_actions = observations, actions
                self._continues_episode = np.ones(row_count, bool)
        return self._format.actions.to_env(actions)

    def _prepare_observations(
        self, batch: Any, row_count: int, previous_actions: Sequence[Any] | None, rewards: Any
    ) -> Observations:
        observations = arguments.read_valid_observations(batch, self._format.inputs, row_count)
        if not self._has_memory:
            return observations
        if self._previous_observations is None:
            return self._actor.initialize_memory(observations)
        arguments.require_row_count(row_count, len(self._last_actions))
        actions, continues_episode = self._last_actions.copy(), self._continues_episode
        for row, action in enumerate(previous_actions or ()):
            if continues_episode[row]:
                actions[row] = arguments.read_previous_action(action, self._format.actions)
        if not (self._needs_reward and continues_episode.any()):
            rewards = np.zeros(row_count)
        elif rewards is None:
            raise UsageError(arguments.MISSING_REWARD_MESSAGE)
        else:
            rewards = arguments.read_rewards(rewards, continues_episode)
        return self._actor.advance_memory(
            self._previous_observations, actions, rewards, continues_episode, observations
        )
