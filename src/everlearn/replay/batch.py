"""The two batch types: raw transitions from replay, and preprocessed ones for a network."""

from typing import Any, NamedTuple

from torch import Tensor

from everlearn.backend.trees import map_arrays


class Transitions(NamedTuple):
    """Transitions with raw observations, as arrays or tensors. Unused fields are None.

    Attributes:
        observations: The observation of each row, by input name.
        actions: The action taken on it, as replay stores it.
        next_observations: The observation to bootstrap from, up to `n_step` steps later.
        returns: The discounted sum of the rewards up to `next_observations`.
        discounts: The weight of the value of `next_observations`; zero after termination.
        weights: The importance weights of prioritised sampling.
        indices: The rows' indices in the replay buffer.
    """

    observations: dict[str, Any]
    actions: Any
    next_observations: dict[str, Any]
    returns: Any = None
    discounts: Any = None
    weights: Any = None
    indices: Any = None


class Batch(NamedTuple):
    """Preprocessed n-step transitions on the device.

    A method's hooks receive tensors that start with the batch axis. Inside an algorithm, a seed
    axis precedes it, and fields that an update does not read are None.

    Attributes:
        inputs: The network inputs by input name, each with shape (batch, *input_shape).
        actions: Shape (batch,) for one discrete choice, numbered from zero; otherwise
            (batch, entries), with continuous entries in [-1, 1].
        returns: The discounted sum of scaled rewards up to `next_inputs`, with shape (batch,).
        discounts: The weight of the value of `next_inputs`, with shape (batch,).
        next_inputs: The inputs to bootstrap from.
        weights: The importance weights of prioritised sampling, or None.
        masks: True for each valid action, with shape (batch, actions); None without a mask.
        next_masks: The same for `next_inputs`.
        targets: The TD targets, with shape (batch,). They are set for `Update.batch_loss` only.
        labels: With teachers or a dataset, each row's encoded target action, then its weight and
            its source; otherwise None.
    """

    inputs: dict[str, Tensor]
    actions: Tensor
    returns: Any
    discounts: Any
    next_inputs: Any
    weights: Tensor | None = None
    masks: Tensor | None = None
    next_masks: Tensor | None = None
    targets: Any = None
    labels: Tensor | None = None


def index_batch(batch: Batch, index: Any) -> Batch:
    """Apply one index to every tensor of a batch."""
    indexed: Batch = map_arrays(lambda tensor: tensor[index], batch)
    return indexed
