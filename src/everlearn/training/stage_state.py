"""One agent's state while it learns one task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from typing import final

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.algorithms.critics import get_critic_settings, get_required_critic_settings
from everlearn.backend.devices import use_torch_threads
from everlearn.core.results import Stage
from everlearn.core.settings import Settings
from everlearn.core.state import StateDict
from everlearn.methods.base import Method, Plan
from everlearn.networks.network import is_stackable
from everlearn.policies.env_model import EnvModel
from everlearn.policies.matching import FormatMatch
from everlearn.policies.preprocessor import Preprocessor
from everlearn.policies.teachers import TeacherPolicy
from everlearn.training.config import StageConfig, find_conflict
from everlearn.training.continuation import Continuation
from everlearn.training.recipes import get_copied_critic_settings
from everlearn.training.rollouts import RolloutRunner


class RngStream(IntEnum):
    """The independent streams of torch's generator. The values determine seeded results."""

    BEGIN = 0
    FINISH = 1
    PREPARE = 2
    TRAINING = 3


@final
class StageState:
    """The method's side of a stage: what it is given, its plan, and its result.

    Attributes:
        index: The position of the agent or joint task in the call, as callbacks see it.
        is_joint: Whether the agent learns other tasks at the same time.
        is_uncalibrated: Whether the preprocessor was unfitted when training started.
        plan: What `Method.begin` returned.
        network: What `Method.finish` returned.
        stage: The result, once the stage has ended.
        algorithm_state: The critics to store with the task; at first, those that it has.
        continuation: What the next call on the task continues from, once the stage has ended.
        env_model: The model of the env that was fitted to replay, once the stage has ended.
        is_cached: Whether the checkpoint directory already holds the finished stage.
        checkpoint_key: A hash of the agent and the request.
    """

    index = 0
    is_joint = False
    is_uncalibrated = False
    plan: Plan
    network: nn.Module | None = None
    stage: Stage | None = None
    continuation: Continuation | None = None
    env_model: EnvModel | None = None
    is_cached = False
    checkpoint_key = ""

    def __init__(
        self,
        config: StageConfig,
        method: Method,
        preprocessor: Preprocessor,
        known_preprocessors: Mapping[str, Preprocessor],
        known_critics: Mapping[str, Mapping[str, Tensor]],
        entropy: list[int],
    ) -> None:
        self.known_critics = known_critics
        self.config = config
        self.method = method
        self.algorithm_state = config.algorithm_state
        self.preprocessor = preprocessor
        self.seed_sequence = np.random.SeedSequence(entropy)
        # Rollouts have their own generator, so that they do not change what training draws.
        generator = np.random.default_rng([*entropy, 1])
        self.arena = RolloutRunner(config.task, preprocessor, known_preprocessors, generator)
        plan_state = config.previous_state.plan_state if config.previous_state else {}
        self.lesson = replace(config.lesson, arena=self.arena, continuation_state=plan_state)

    @property
    def is_warm(self) -> bool:
        """Whether training started from a trained policy, which `Plan.prepare` may decide."""
        if self.config.continuation:
            return self.config.continuation.is_warm
        return self.plan.warm or self.config.is_warm_revisit

    @cached_property
    def source_critics(self) -> Mapping[str, Tensor]:
        """The critics of `Plan.source_task`, if they fit the task. Read it after `Plan.prepare`."""
        if (source := self.plan.source_task) is None or not self.config.is_new:
            return {}
        match = FormatMatch(self.preprocessor.format, self.arena.known_senses[source].format)
        critics, reward_scaling = self.known_critics[source], self.config.settings.reward_scaling
        overrides = self.config.overrides | get_required_critic_settings(reward_scaling)
        has_same_shape = not find_conflict(overrides, get_critic_settings(critics))
        return (
            critics if has_same_shape and match.has_same_inputs and match.has_same_actions else {}
        )

    @cached_property
    def teachers(self) -> list[TeacherPolicy]:
        """The user's teachers, or else those of the plan. Read it after `Plan.prepare`."""
        guidance = self.config.guidance
        names = [] if self.is_joint else list(self.plan.teachers)
        if guidance.teachers:  # The user has named `start_from` too.
            given_names = {teacher.name for teacher in guidance.teachers}
            names = [
                name for name in names if name == guidance.start_from and name not in given_names
            ]
        stored_teachers = [guidance.find_teacher_factories()[name]() for name in names]
        return [*guidance.teachers, *stored_teachers]

    @property
    def is_guided(self) -> bool:
        """Whether the stage has teachers or a dataset."""
        return bool(self.teachers or self.config.guidance.dataset)

    @property
    def settings(self) -> Settings:
        """The settings to train with."""
        config = self.config
        if critics := self.source_critics:
            values = get_copied_critic_settings(critics, config.lesson.steps)
            return replace(
                config.settings, **{k: values[k] for k in values.keys() - config.overrides}
            )
        return config.warm_start_settings if self.is_warm else config.settings

    @contextmanager
    def seed_torch(self, stream: RngStream) -> Iterator[None]:
        """Seed torch's generator for a block, and restore the user's state afterwards."""
        child = np.random.SeedSequence(self.seed_sequence.entropy, spawn_key=(int(stream),))
        with torch.random.fork_rng(devices=[]), use_torch_threads(1):
            torch.default_generator.manual_seed(int(child.generate_state(1)[0]))
            yield

    def get_population_key(self) -> object:
        """Stages with equal keys train as one batch. A plan with its own hooks trains alone."""
        config, plan, network = self.config, self.plan, self.plan.network
        if (
            type(plan) is not Plan
            or plan.teachers
            or plan.source_task
            or config.guidance.digest
            or config.is_single_instance
            or config.task.format.has_images
            or not is_stackable(network)
        ):
            return id(self)
        return (
            config.settings,
            config.is_new,
            config.reservoir and config.reservoir.structure_key,
            (plan.warm, plan.reserve),
            config.continuation and config.continuation.population_key,
            tuple(config.lesson.layout.slots.values()),
            self.preprocessor.device,
            bool(self.preprocessor.awaiting_data),
            tuple(type(module) for module in network.modules()),
            tuple((name, p.shape, p.requires_grad) for name, p in network.named_parameters()),
        )

    def get_state(self) -> StateDict:
        return {
            "preprocessor": self.preprocessor,
            "network": self.plan.network,
            "method": self.method,
            "plan": self.plan,
            "arena": self.arena,
            "is_uncalibrated": self.is_uncalibrated,
        }

    def load_state(self, state: StateDict) -> None:
        self.is_uncalibrated = state["is_uncalibrated"]
