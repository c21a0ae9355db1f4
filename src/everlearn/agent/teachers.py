"""The public `Teacher`, and the conversion of what users pass as teachers."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from torch import nn

from everlearn.agent.inferring_policy import InferringPolicy
from everlearn.agent.policy import Policy
from everlearn.core.actions import get_action_group
from everlearn.core.errors import UsageError, prefix_errors
from everlearn.core.formats import TaskFormat
from everlearn.envs.batched import SerialEnv
from everlearn.envs.identity.code_digest import compute_code_digest
from everlearn.envs.identity.fingerprint import compute_fingerprint
from everlearn.envs.spaces import read_actions, read_inputs
from everlearn.envs.task import Task
from everlearn.policies.matching import FormatMatch
from everlearn.policies.preprocessor import Preprocessor
from everlearn.policies.teachers import FunctionTeacher, StoredTeacher, TeacherPolicy

_WHOLE_OBSERVATION = "all"


@dataclass(frozen=True)
class Teacher:
    """A teacher that reads other parts of the env's observation than the task does.

    Args:
        policy: A function from one observation to an action, or a Stable-Baselines3 model.
        observe: What it receives: a list of keys of the env's Dict, `"pixels"`, `"ram"` or `"both"`
            on Atari, or `"all"` for the observation before `hide` and `observe`. None is what the
            task observes.
    """

    policy: Any
    observe: str | Sequence[str] | None = None


def create_user_teacher(teacher: Any, task: Task) -> tuple[TeacherPolicy, str]:
    """Return a teacher for anything but a task's name, after a first call, and its digest."""
    policy, observe = (
        (teacher.policy, teacher.observe) if isinstance(teacher, Teacher) else (teacher, None)
    )
    if isinstance(policy, str):
        raise UsageError(f"Pass {policy!r} without el.Teacher: a learned task finds its inputs.")
    if isinstance(policy, InferringPolicy):  # It follows one episode, and a teacher serves several.
        raise UsageError("A policy that infers its task cannot teach. Pass the task's name.")
    name = getattr(policy, "__name__", type(policy).__name__)
    with prefix_errors(f"Teacher {name!r}"):
        view = None if observe is None else _read_view(task, observe)
        result: TeacherPolicy
        if isinstance(policy, Policy):
            modules = policy._actor.preprocessors[0], policy._actor.network.module
            view = find_teacher_view(task, modules[0], view)
            result = StoredTeacher(name, task.format, view, *modules)
            return result, _hash_modules(*modules)
        if hasattr(policy, "predict") and hasattr(policy, "observation_space"):
            function = _wrap_model(policy, view or task.format)
        elif callable(policy):
            function = policy
        else:
            raise UsageError(
                "It must be a learned task's name, a function from an observation to an action, "
                "a Stable-Baselines3 model or an el.Teacher."
            )
    result = FunctionTeacher(name, task.format, view, function)
    with closing(SerialEnv(task, task.format, 1, result.raw_inputs)) as env:
        result.start_episodes(env.reset_envs([range(1)]), None)
    result.propose_actions(np.ones(1, bool))
    return result, f"{observe}:{_compute_digest(policy)}"


def find_teacher_view(
    task: Task, stored: Preprocessor, view: TaskFormat | None = None
) -> TaskFormat | None:
    """Return what a stored policy reads from the task's env; None for the task's own observation.

    Raises:
        UsageError: If the env cannot give its inputs, or the actions do not match.
    """
    old, match = stored.format, FormatMatch(task.format, stored.format)
    if not (match.has_comparable_actions and match.action_map.any()):
        raise UsageError(f"Its actions do not match those of task {task.name!r}.")
    if view is None and match.covers_old_inputs:
        return None
    observe: str | list[str] = _WHOLE_OBSERVATION
    if old.atari:
        observe = old.inputs[0].name if len(old.inputs) == 1 else "both"
    elif all(entry.path and isinstance(entry.path[0], str) for entry in old.inputs):
        observe = sorted({str(entry.path[0]) for entry in old.inputs})
    with suppress(UsageError):
        view = view or _read_view(task, observe)
        signatures = [(e.kind, e.shape, e.dtype) for e in (*view.inputs, *old.inputs)]
        has_own_names = bool(task.input_names and old.input_names)
        if len(old.inputs) == 1 and signatures.count(signatures[-1]) == 2 and not has_own_names:
            # Unless names disagree, the only array of that type is the stored one, at any key.
            entry = view.inputs[signatures.index(signatures[-1])]
            entry = msgspec.structs.replace(entry, name=old.inputs[0].name)
            return msgspec.structs.replace(view, inputs=(entry,), input_names=old.input_names)
        for names in (task.input_names or old.input_names, ()):
            named_view = msgspec.structs.replace(view, input_names=tuple(names))
            entry_count = sum(entry.shape[0] for entry in view.inputs if entry.kind != "image")
            if len(names) in (0, entry_count) and FormatMatch(named_view, old).covers_old_inputs:
                return named_view
    raise UsageError(f"The env of task {task.name!r} does not give the inputs that it reads.")


def _read_view(task: Task, observe: str | Sequence[str]) -> TaskFormat:
    return task.with_observation(None if observe == _WHOLE_OBSERVATION else observe).format


def _wrap_model(model: Any, view: TaskFormat) -> Callable[[Any], Any]:
    """Return the greedy policy of a model with Stable-Baselines3's interface."""
    actions = read_actions(model.action_space)
    if type(actions) is not type(view.actions) or actions.count != view.actions.count:
        raise UsageError(f"Its action space, {model.action_space}, is not that of the task.")
    inputs = list(read_inputs(model.observation_space))
    # A model of one array reads the only key that it is given.
    path = view.inputs[0].path if len(view.inputs) == 1 and not inputs[0].path else ()
    shapes = {entry.path[len(path) :]: entry.shape for entry in view.inputs}
    if {entry.path: entry.shape for entry in inputs} != shapes:
        found = ", ".join(f"{entry.name} {entry.env_shape}" for entry in view.inputs)
        raise UsageError(
            f"It observes {model.observation_space}, but would receive {found}. To give it other "
            "parts of the env's observation, pass el.Teacher(model, observe=...)."
        )
    normalizer = _get_normalizer(model)
    if normalizer is None and _was_trained_with_normalizer(model):
        raise UsageError(
            "It was trained with VecNormalize, whose statistics a saved model does not contain. "
            "Load it with them: PPO.load(path, env=VecNormalize.load(statistics_path, vec_env)). "
            "If norm_obs was False, pass lambda o: model.predict(o, deterministic=True)[0]."
        )

    def select_action(observation: Any) -> Any:
        for key in path:
            observation = observation[key]
        if normalizer is not None:
            observation = normalizer.normalize_obs(observation)
        action, state = model.predict(observation, deterministic=True)
        if state is not None:
            raise UsageError("A recurrent model cannot be a teacher. Pass its episodes as dataset.")
        # A model of a MultiBinary space returns floats.
        is_array = not (view.is_continuous or get_action_group(view.actions))
        return np.asarray(action).astype(np.int64) if is_array else action

    return select_action


def _get_normalizer(model: Any) -> Any:
    return getattr(model, "get_vec_normalize_env", lambda: None)()


def _was_trained_with_normalizer(model: Any) -> bool:
    """An on-policy model sets this attribute only under VecNormalize; an off-policy one always."""
    is_on_policy = hasattr(model, "rollout_buffer")
    return is_on_policy and getattr(model, "_last_original_obs", None) is not None


def _compute_digest(policy: Any) -> str:
    module = getattr(policy, "policy", policy)
    if isinstance(module, nn.Module):
        statistics = getattr(_get_normalizer(policy), "obs_rms", None)
        return f"{_hash_modules(module)}:{hashlib.sha256(pickle.dumps(statistics)).hexdigest()}"
    return f"{compute_fingerprint(policy)}:{compute_code_digest(policy)}"


def _hash_modules(*modules: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in nn.ModuleList(modules).state_dict().values():
        digest.update(tensor.double().numpy(force=True).tobytes())
    return digest.hexdigest()
