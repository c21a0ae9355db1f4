"""One step of a policy as a pure function of tensors, from the env's arrays to the env's action."""

import copy
from math import prod
from typing import Any, NamedTuple, final

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.agent.export.env_mapping import EnvMapping
from everlearn.core.actions import (
    ACTION_RANGE_SCALE,
    ActionFormat,
    Actions,
    ContinuousActions,
    HybridActions,
    MultiActions,
    get_action_group,
)
from everlearn.core.formats import MASK, Input
from everlearn.networks.outputs import HybridDecoder, create_decoder
from everlearn.policies.preprocessor import Preprocessor

_REWARD = "<reward>"
_STATE = "<state>"
_CONTINUES_EPISODE = "<continues episode>"
_LAST_ACTION = "<last action>"
_SOURCES = {MASK: "action_mask", _REWARD: "reward", _STATE: "state"}


class TensorSpec(NamedTuple):
    """The shape, without the batch axis, and the dtype of a tensor."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def torch_dtype(self) -> torch.dtype:
        """The torch equivalent of `dtype`."""
        return torch.from_numpy(np.zeros(0, self.dtype)).dtype


@final
class PolicyStep(nn.Module):
    """A stateless `Policy`: its memory is one float32 input and output, initially zero.

    Attributes:
        inputs: The specs of the tensors that `forward` takes, in order.
    """

    def __init__(self, preprocessor: Preprocessor, network: nn.Module, mapping: EnvMapping) -> None:
        super().__init__()
        self._mapping = mapping
        self.preprocessor, self.network = (
            copy.deepcopy(preprocessor).cpu(),
            copy.deepcopy(network).cpu(),
        )
        self._format = task_format = preprocessor.format
        self.inputs = {
            entry.name: TensorSpec(entry.env_shape, entry.dtype) for entry in task_format.inputs
        }
        self._state: dict[str, TensorSpec] = {}
        if task_format.masked:
            self.inputs[MASK] = TensorSpec((_get_mask_size(task_format.actions),), "int8")
        if memory := preprocessor.memory:
            zero_action = task_format.actions.create_zeros(1)
            self._state = {
                _CONTINUES_EPISODE: TensorSpec((), "bool"),
                _LAST_ACTION: TensorSpec(zero_action.shape[1:], zero_action.dtype.name),
                **{e.name: TensorSpec(e.shape, e.dtype) for e in preprocessor.memory_inputs},
                **{e.name: TensorSpec(e.shape, "float32") for e in memory.traced_images},
            }
            if memory.settings.sees_reward:
                self.inputs[_REWARD] = TensorSpec((), "float32")
            self.inputs[_STATE] = TensorSpec((sum(self._state_sizes),), "float32")
        self.requires_grad_(False).eval()

    @property
    def input_names(self) -> list[str]:
        """The names of the observation's arrays, then of the mask, reward and state, if any."""
        return [
            self._make_unique_name(_SOURCES[key]) if key in _SOURCES else key for key in self.inputs
        ]

    @property
    def output_names(self) -> list[str]:
        """The names of the tensors that `forward` returns."""
        group = get_action_group(self._format.actions)
        names = [f"action/{part.name}" for part in group.parts] if group else ["action"]
        names += ["next_state"] * bool(self._state)
        if self._mapping.env_actions is not None:
            names.append("env_action")
        return list(map(self._make_unique_name, names))

    def describe_env_interface(self) -> dict[str, Any]:
        """Return each input's source in the unwrapped env, and the output that the env takes."""
        sources: dict[str, dict[str, Any]] = {key: {"source": _SOURCES[key]} for key in _SOURCES}
        if self._mapping.mask_indices is not None:
            sources[MASK]["indices"] = self._mapping.mask_indices
        for entry in self._format.inputs:
            sources[entry.name] = {"source": "observation", "path": entry.path}
            if self._mapping.observation_indices is not None:
                sources[entry.name]["indices"] = self._mapping.observation_indices
        input_keys = zip(self.input_names, self.inputs, strict=True)
        action_output: Any = self.output_names[0 if self._mapping.env_actions is None else -1]
        if group := get_action_group(self._format.actions):
            action_output = group.nest_values(iter(self.output_names))
        return {
            "inputs": {name: sources[key] for name, key in input_keys},
            "action_output": action_output,
        }

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return the action's parts, any next state, and the env action if it is mapped."""
        inputs_by_name, action_format = (
            dict(zip(self.inputs, tensors, strict=True)),
            self._format.actions,
        )
        observations = {
            entry.name: _convert_observation(inputs_by_name[entry.name], entry)
            for entry in self._format.inputs
        }
        if self._state:
            previous_state = self._unpack_state(inputs_by_name[_STATE])
            continues_episode = previous_state[_CONTINUES_EPISODE]
            rewards = inputs_by_name.get(_REWARD, torch.zeros(()))
            observations |= self.preprocessor.advance_memory(
                previous_state,
                previous_state[_LAST_ACTION],
                rewards,
                continues_episode,
                observations,
            )
        action_mask = (
            _convert_action_mask(action_format, inputs_by_name[MASK])
            if MASK in inputs_by_name
            else None
        )
        greedy_actions = create_decoder(action_format).select_greedy_actions(
            self.network(self.preprocessor(observations)), action_mask
        )
        outputs = _convert_to_env_arrays(action_format, greedy_actions)
        if self._state:
            new_state = observations | {
                _CONTINUES_EPISODE: torch.ones_like(continues_episode),
                _LAST_ACTION: greedy_actions,
            }
            parts = zip(self._state, self._state_sizes, strict=True)
            outputs.append(
                torch.cat([new_state[name].float().reshape(-1, n) for name, n in parts], 1)
            )
        if self._mapping.env_actions is not None:
            outputs.append(
                torch.from_numpy(self._mapping.env_actions).index_select(0, greedy_actions)
            )
        return outputs

    @property
    def _state_sizes(self) -> list[int]:
        return [prod(spec.shape) for spec in self._state.values()]

    def _unpack_state(self, state: Tensor) -> dict[str, Tensor]:
        parts = zip(self._state.items(), torch.split(state, self._state_sizes, 1), strict=True)
        return {name: x.reshape(-1, *spec.shape).to(spec.torch_dtype) for (name, spec), x in parts}

    def _make_unique_name(self, name: str) -> str:
        """Prefix `name` with underscores until it differs from every observation key."""
        return self._make_unique_name(f"_{name}") if name in self.inputs else name


def _convert_observation(raw: Tensor, entry: Input) -> Tensor:
    return (raw.movedim(-1, -3) if entry.channels_last else raw).reshape(-1, *entry.shape)


def _get_mask_size(action_format: ActionFormat) -> int:
    return (
        sum(action_format.sizes) if isinstance(action_format, MultiActions) else action_format.count
    )


def _convert_action_mask(action_format: ActionFormat, mask: Tensor) -> Tensor:
    if not isinstance(action_format, MultiActions) or len(action_format.branches) > 1:
        return mask.bool()
    # Each output is a combination. Row i marks the combinations that mask entry i excludes.
    is_excluded = np.stack(
        [~action_format.read_mask(row) for row in 1 - np.eye(_get_mask_size(action_format))]
    )
    return (1 - mask.bool().float()) @ torch.from_numpy(is_excluded.astype(np.float32)) == 0


def _convert_to_env_arrays(action_format: ActionFormat, greedy_actions: Tensor) -> list[Tensor]:
    """Return the env's action, or each part of a Dict or Tuple action."""
    if isinstance(action_format, Actions):
        return [greedy_actions + action_format.start]
    if isinstance(action_format, HybridActions):
        decoder = HybridDecoder(action_format)
        options, reals = decoder.split_actions(greedy_actions)
        indices = decoder.choices.select_greedy_actions(options)
        integers = indices.reshape(-1, len(action_format.sizes)) + torch.tensor(
            action_format.starts
        )
        reals = _scale_to_bounds(action_format, reals)
    elif isinstance(action_format, ContinuousActions):
        integers = reals = _scale_to_bounds(action_format, greedy_actions)
    else:
        if len(action_format.branches) == 1:
            combinations = np.unravel_index(np.arange(action_format.count), action_format.sizes)
            greedy_actions = torch.from_numpy(np.stack(combinations, 1)).index_select(
                0, greedy_actions
            )
        integers = reals = greedy_actions + torch.tensor(action_format.starts)
    if group := action_format.group:
        return [
            _cast_rows(
                (reals if part.is_continuous else integers)[:, columns], part.shape, part.dtype
            )
            for part, columns in group.locate_parts()
        ]
    return [_cast_rows(reals, action_format.env_shape, action_format.dtype)]


def _scale_to_bounds(action_format: ContinuousActions, stored: Tensor) -> Tensor:
    low, high = (
        torch.from_numpy(np.array(bound)) for bound in (action_format.low, action_format.high)
    )
    fraction = (1 + stored.double() * ACTION_RANGE_SCALE) / 2
    return (low + fraction * (high - low)).maximum(low).minimum(high)


def _cast_rows(rows: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
    return rows.reshape(rows.shape[0], *shape).to(TensorSpec(shape, dtype).torch_dtype)
