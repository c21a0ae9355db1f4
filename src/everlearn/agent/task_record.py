"""An agent's record of one learned task."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn

from everlearn.core.errors import UsageError, prefix_errors
from everlearn.core.formats import Input, TaskFormat
from everlearn.core.imports import create_import_denied_error, resolve_saved_reference
from everlearn.envs.external import ExternalTask
from everlearn.envs.identity.code_digest import compute_code_digest
from everlearn.envs.identity.redaction import normalize_definition
from everlearn.envs.task import Task
from everlearn.networks.blueprint import Layout
from everlearn.policies.env_model import EnvModel
from everlearn.policies.preprocessor import Preprocessor
from everlearn.training.continuation import Continuation


@dataclass
class TaskRecord:
    """All that an agent stores about a task, except for its network.

    Attributes:
        name: The task's name.
        definition: The text form of the `Task` arguments, which a revisit must match.
        arguments: The arguments that rebuild the `Task`, or None if they are Python objects.
        layout: The layers of the task's network.
        preprocessor: The task's observation scaling and memory.
        options: The method's options that the network was built with.
        overrides: The settings that the user passed, over all visits.
        task: The `Task`. None after loading, until the env is needed.
        algorithm_state: The critics and temperature that a revisit starts from, on the CPU.
        continuation: The training state of the agent's latest call, if that was on this task.
        env_model: What identifies the task to a policy without a name. Older agents have none.
    """

    name: str
    definition: dict[str, str]
    arguments: dict[str, Any] | None
    layout: Layout
    preprocessor: Preprocessor
    options: Any
    overrides: dict[str, Any]
    task: Task | None = None
    algorithm_state: Mapping[str, Tensor] = field(default_factory=dict)
    continuation: Continuation | None = None
    env_model: EnvModel | None = None

    def __post_init__(self) -> None:
        self.definition = normalize_definition(self.definition)

    @property
    def is_external(self) -> bool:
        """Whether `create_trainer` defined the task, so that any env with its spaces matches."""
        return "env" not in self.definition

    def compute_digest(self, network: nn.Module) -> str:
        """Hash the tensors of the preprocessor and of `network`."""
        digest = hashlib.sha256()
        for module in (self.preprocessor, network):
            for name, tensor in module.state_dict().items():
                # It affects no action, and agents of formats 1 and 2 keep their digests.
                if name != "value_compression":
                    digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def restore_task(self, allowed_imports: Collection[str]) -> Task:
        """Return the task, rebuilding it from the stored arguments if necessary."""
        if self.task is not None:
            return self.task.read_as(self.preprocessor.format)
        if self.is_external:
            raise UsageError(
                f"Task {self.name!r} was learned through create_trainer, so it has no env. Pass "
                f"el.Task(env, name={self.name!r}) with the same spaces in place of its name."
            )
        if self.arguments is None:
            raise UsageError(
                f"Task {self.name!r} came from Python objects, and a saved agent holds no code. "
                "Pass its Task in place of its name."
            )
        with prefix_errors(f"Task {self.name!r}"):
            try:
                task = Task(**self.arguments)
            except TypeError as error:
                raise UsageError(f"Its saved arguments do not fit: {error}.") from None
            env = str(task.env)
            if task.names_a_factory:
                resolve_saved_reference(env, allowed_imports)
            elif ":" in env and not {env, env.rpartition(":")[0]} & set(allowed_imports):
                raise create_import_denied_error(env)
            task = task.recover_redacted_kwargs()
        return self.bind_task(task)

    def bind_task(self, task: Task) -> Task:
        """Attach `task` to the record, or raise `UsageError` if its definition or spaces differ."""
        self.require_same_definition(task)
        if describe_spaces(self.preprocessor.format) != describe_spaces(task.format):
            raise UsageError(
                f"The env of task {self.name!r} has other spaces than when it was learned. "
                "Give the changed task another name."
            )
        if not isinstance(task, ExternalTask):
            self.task = task
        return task.read_as(self.preprocessor.format)

    def read_changed_task(self, task: Task) -> Task:
        """Return another env in this task's format, or raise `UsageError` if its spaces differ."""
        expected, actual = self.preprocessor.format, task.format
        differences: dict[str, list[object]] = {
            "observations": [_describe_inputs(own) for own in (expected, actual)],
            "actions": [expected.actions, actual.actions],
            "action_mask": [expected.masked, actual.masked],
        }
        hidden = [own.get("hide") for own in (self.definition, task.definition)]
        # Equal shapes may hold other sensors. An env with additional sensors hides more of them.
        if all(hidden) and expected.input_names != actual.input_names:
            differences["hide"] = [*hidden]
        for part, (old, new) in differences.items():
            if old != new:
                raise UsageError(
                    f"env must have the spaces of task {self.name!r}, but has {part} {new}, not "
                    f"{old}. Pass a Task with the same observe, hide, discretize and action_mask."
                )
        return task.read_as(replace(expected, step_limit=actual.step_limit))

    def require_same_definition(self, task: Task) -> None:
        """Raise a `UsageError` that names the first difference from the stored definition."""
        if self.task is task or (self.task and _has_same_env_factory(self.task, task)):
            return
        expected, actual = dict(self.definition), dict(task.definition)
        if self.is_external or isinstance(task, ExternalTask):
            # The task's spaces identify it. Omitted options are those that it was learned with.
            actual = {key: actual[key] for key in ("memory", "action_mask") if key in actual}
            expected = {key: expected[key] for key in actual if key in expected}
        elif self.task:
            # Both are hashed now, so that state which they share is equal.
            for definition, env in ((expected, self.task.env), (actual, task.env)):
                definition["code"] = str(callable(env) and compute_code_digest(env))
        for key in expected | actual:
            if expected.get(key) != actual.get(key):
                old, new = expected.get(key, "the default"), actual.get(key, "the default")
                difference = f"{key} = {old}, not {new}"
                if key == "code" or (key == "env" and callable(task.env)):
                    difference = "another callable, or one that referred to other values"
                raise UsageError(
                    f"Task {self.name!r} is already defined with {difference}. Give the new task "
                    "another name, or pass the name alone to mean the learned one."
                )


def describe_spaces(task: TaskFormat) -> object:
    """Return the spaces that the env declares, independent of how they are preprocessed."""
    arrays = [(e.name, e.env_shape, e.dtype, _get_bounds(e)) for e in task.inputs]
    return arrays, task.actions


def _describe_inputs(task: TaskFormat) -> dict[str, str]:
    """Describe what a policy relies on. The bounds of a Box may change with an env's physics."""
    return {
        "/".join(map(str, e.path)) or "observation": f"categories from {e.low} to {e.high}"
        if e.kind == "categories"
        else f"{'float' if e.dtype.startswith('float') else e.dtype} of shape {e.env_shape}"
        for e in task.inputs
    }


def _get_bounds(entry: Input) -> object:
    # A Box of two or four axes may have been learned as a vector or as an image.
    return (entry.low, entry.high) if len(entry.env_shape) not in (2, 4) else None


def _has_same_env_factory(first: Task, second: Task) -> bool:
    """Return whether the callable is the same object, even if its closure has changed."""
    has_same_arguments = first.definition | {"env": ""} == second.definition | {"env": ""}
    return first.env is second.env and has_same_arguments


def count_critic_parameters(records: Mapping[str, TaskRecord]) -> int:
    """Count the weights that tasks store only for further training."""
    return sum(t.numel() for record in records.values() for t in record.algorithm_state.values())
