"""When one task's updates are due, on which batches, and at which learning rate."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any, final

import torch
from torch import Tensor

from everlearn.algorithms.base import Algorithm
from everlearn.backend.capture import GraphRunner
from everlearn.backend.devices import Precision, configure_cudnn
from everlearn.backend.module_stack import ModuleStack
from everlearn.backend.optimizers import Optimizer, create_optimizer
from everlearn.backend.undo_log import capture_without_effects
from everlearn.core.settings import Settings
from everlearn.core.state import StateDict
from everlearn.methods.base import Plan, Update
from everlearn.networks.blueprint import Layout
from everlearn.networks.network import count_parameters
from everlearn.policies.actor import Actor
from everlearn.replay.batch import Batch, Transitions, index_batch
from everlearn.training.collector import Collector
from everlearn.training.gradient_updater import GradientUpdater, UpdateObjective, UpdateRequest
from everlearn.training.imitation import ImitationLoss
from everlearn.training.sampler import BatchSampler, preprocess_transitions

# Several updates share one sample, as long as it fits a core's cache or just fills a GPU.
_ELEMENTS_PER_SAMPLE = {"cpu": 2**18, "cuda": 2**25}
_ACTIVATIONS_PER_ROW = 256
_MAX_CACHED_OBJECTIVES = 16
_PRETRAINING_UPDATES_PER_CALL = 4
# Where updates are infrequent, those for the steps of `Plan.prepare` run this much faster still.
_MAX_CATCH_UP_FACTOR = 4
# The bias of prioritised sampling speeds up early learning. The exponent rises linearly to one.
_INITIAL_IMPORTANCE_EXPONENT = 0.3


@final
class UpdateScheduler:
    """Requests one update for every `steps_per_update` env steps after `learning_starts`.

    Attributes:
        update_count: The updates after pretraining.
        pretraining_count: The updates on the dataset alone, before the first env step.
        has_constraints: Whether an `Update` has changed weights itself, through `afterwards`.
    """

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        actor: Actor,
        algorithm: Algorithm,
        collector: Collector,
        sampler: BatchSampler,
        settings: Settings,
        precision: Precision,
        imitation: ImitationLoss | None = None,
        limits_bursts: bool = False,
    ) -> None:
        """With `limits_bursts`, overdue updates are spread over the following env steps."""
        self._limits_bursts = limits_bursts
        self._imitation = imitation
        self.update_count = self.pretraining_count = 0
        self.has_constraints = False
        self._plan = plan
        self._actor = actor
        self._algorithm = algorithm
        self._collector = collector
        self._sampler = sampler
        self._settings = settings
        self._optimizer = create_optimizer(settings.optimizer, settings.learning_rate)
        self._precision = precision
        self._autocast = torch.autocast(
            actor.device.type, torch.bfloat16, enabled=precision == "bfloat16"
        )
        self._graph_runner = GraphRunner(actor.device, plan.repeatable)
        self._objectives: dict[int, UpdateObjective] = {}
        row_count = settings.batch_size * len(actor.preprocessors)
        row_size = sum(entry.size for entry in layout.format.inputs) + _ACTIVATIONS_PER_ROW
        # Large weights leave the cache anyway, and cost less per row in a larger sample.
        sample_size = max(
            _ELEMENTS_PER_SAMPLE[actor.device.type], 2 * count_parameters(plan.network)
        )
        self._updates_per_sample = max(1, sample_size // (row_size * row_count))

    @property
    def is_pretraining(self) -> bool:
        """Whether updates on the dataset alone are still due."""
        is_due = self.pretraining_count < self._settings.pretraining_updates
        return is_due and self._sampler.dataset is not None

    @property
    def _max_update_count(self) -> int:
        settings = self._settings
        factor = min(max(settings.steps_per_update, 1), _MAX_CATCH_UP_FACTOR)
        factor = factor if self._collector.first_step else 1
        return ceil(2 * (settings.envs * factor / settings.steps_per_update))

    def capture_graphs(self, updater: GradientUpdater) -> None:
        """Capture the graphs of the first updates on a sample that is discarded."""
        if not self._graph_runner.enabled:
            return
        plan, algorithm, sampler = self._plan, self._algorithm, self._sampler
        attributes, diagnostics = dict(vars(plan)), dict(algorithm.diagnostics)
        has_constraints = self.has_constraints
        generator_states = [generator.bit_generator.state for generator in sampler.generators]
        updates: list[Update | None] = [plan.update(self._collector.step_count)]
        updates += [None] if algorithm.critic_size else []

        def run_updates() -> None:
            for count in range(1, min(self._max_update_count, self._updates_per_sample) + 1):
                row_count = count * self._settings.batch_size
                batches = self._run_batch_graph(sampler.sample_placeholders(row_count), row_count)
            for update in updates:
                updater.run_update([self._create_request(update, batches[0])])

        capture_without_effects(run_updates)
        vars(plan).update(attributes)
        algorithm.diagnostics, self.has_constraints = diagnostics, has_constraints
        for generator, state in zip(sampler.generators, generator_states, strict=True):
            generator.bit_generator.state = state

    def generate_updates(self) -> Iterator[UpdateRequest]:
        """Yield the updates that are due. Each must be run before the next is requested."""
        settings, step_count = self._settings, self._collector.step_count
        learning_steps = step_count - settings.learning_starts
        due_count = int(learning_steps / settings.steps_per_update) - self.update_count
        if self._limits_bursts:
            due_count = min(due_count, self._max_update_count)
        if due_count > 0:
            self.update_count += due_count
            yield from self._generate_requests(due_count, self._compute_learning_rate(step_count))

    def generate_pretraining_updates(self) -> Iterator[UpdateRequest]:
        """Yield the next few updates on the dataset. Without env steps, their rate is annealed."""
        settings = self._settings
        remaining_count = settings.pretraining_updates - self.pretraining_count
        annealing_count = settings.anneal_share * settings.pretraining_updates
        learning_rate = settings.learning_rate
        if not self._collector.step_budget and remaining_count < annealing_count:
            learning_rate *= remaining_count / annealing_count
        self.pretraining_count += (count := min(remaining_count, _PRETRAINING_UPDATES_PER_CALL))
        yield from self._generate_requests(count, learning_rate, dataset_only=True)

    def get_optimizers(self) -> dict[str, tuple[Optimizer, ModuleStack[Any]]]:
        """Return the task's optimisers by name, each with the modules that it trains."""
        return {"policy": (self._optimizer, self._actor.network)} | self._algorithm.get_optimizers()

    def select_seeds(self, rows: Sequence[int]) -> None:
        """Keep only these rows of the seed axis, in the actor, the algorithm and the optimiser."""
        previous_parameters = self._actor.network.parameters
        self._actor.select_seeds(rows)
        self._algorithm.select_seeds(rows)
        self._optimizer.select_seeds(rows, previous_parameters, self._actor.network.parameters)
        self._clear_graphs()

    def get_state(self) -> StateDict:
        # Without active seeds, the stacked weights keep a shape that cannot be constructed again.
        components = [self._actor.network.module, self._algorithm, self._optimizer]
        return {
            "update_count": self.update_count,
            "pretraining_count": self.pretraining_count,
            "has_constraints": self.has_constraints,
            "components": components if self._actor.active_seeds else [],
        }

    def load_state(self, state: StateDict) -> None:
        self.update_count, self.has_constraints = state["update_count"], state["has_constraints"]
        self.pretraining_count = state["pretraining_count"]

    def _generate_requests(
        self, count: int, learning_rate: float, dataset_only: bool = False
    ) -> Iterator[UpdateRequest]:
        settings, collector, algorithm = self._settings, self._collector, self._algorithm
        step_count, active_seeds = collector.step_count, self._actor.active_seeds
        progress = step_count / collector.schedule_steps
        self._optimizer.learning_rate = learning_rate * algorithm.learning_rate_multiplier
        if self._imitation:
            self._imitation.apply_schedule()
        if (factors := collector.reward_scaler.update_scales()) is not None:
            compressions = collector.reward_scaler.compressions
            previous_flags = _get_flags(algorithm)
            algorithm.rescale_values(factors[active_seeds], compressions[active_seeds])
            if _get_flags(algorithm) != previous_flags:
                self._clear_graphs()
        for batch in self._generate_batches(count, dataset_only):
            updates_policy = algorithm.begin_update(learning_rate, progress)
            yield self._create_request(
                self._plan.update(step_count) if updates_policy else None, batch
            )
            self._sampler.record_td_errors(algorithm.diagnostics["td_errors"])
        # Pretraining updates move the target network as the env steps of regular ones would.
        extra_steps = self.pretraining_count * settings.steps_per_update
        algorithm.update_target_network(
            step_count + int(extra_steps), collector.episode_counts[active_seeds]
        )

    def _create_request(self, update: Update | None, batch: Batch) -> UpdateRequest:
        noise = self._algorithm.sample_noise(self._settings.batch_size) if update else None
        if not (update and update.batch_loss):  # A graph copies every input on each call.
            batch = batch._replace(returns=None, discounts=None, next_inputs=None, next_masks=None)
        return UpdateRequest(self._get_objective(update), batch, noise)

    def _clear_graphs(self) -> None:
        self._objectives.clear()
        self._graph_runner.clear_graphs()

    def _generate_batches(self, batch_count: int, dataset_only: bool) -> Iterator[Batch]:
        collector, initial = self._collector, _INITIAL_IMPORTANCE_EXPONENT
        exponent = initial + (1 - initial) * collector.step_count / collector.schedule_steps
        for start in range(0, batch_count, self._updates_per_sample):
            row_count = (
                min(batch_count - start, self._updates_per_sample) * self._settings.batch_size
            )
            transitions = self._sampler.sample_transitions(row_count, exponent, dataset_only)
            yield from self._run_batch_graph(transitions, row_count)

    def _run_batch_graph(self, transitions: Transitions, row_count: int) -> list[Batch]:
        noise, key = self._algorithm.sample_noise(row_count), self._actor.preprocessor_version
        return self._graph_runner.run_function(key, self._create_batches, transitions, noise)

    def _create_batches(self, transitions: Transitions, noise: Tensor | None) -> list[Batch]:
        """Preprocess a sample, compute its targets, and split it into batches.

        The target network is constant within one env step, so one forward pass serves all its
        updates, which is much cheaper for a small network.
        """
        image_dtype = torch.bfloat16 if self._precision == "bfloat16" else torch.float32
        sample = preprocess_transitions(transitions, self._actor, image_dtype)
        with configure_cudnn(self._actor.device, self._precision), self._autocast:
            sample = sample._replace(targets=self._algorithm.compute_targets(sample, noise))
        row_count, batch_size = sample.targets.shape[1], self._settings.batch_size
        if row_count == batch_size:
            return [sample]
        return [
            index_batch(sample, (slice(None), slice(start, start + batch_size)))
            for start in range(0, row_count, batch_size)
        ]

    def _get_objective(self, update: Update | None) -> UpdateObjective:
        """Return one objective per `Update`, so that its captured graph is reused."""
        if id(update) not in self._objectives:
            if len(self._objectives) == _MAX_CACHED_OBJECTIVES:
                self._objectives.clear()
            network = self._actor.network
            parameters = network.parameters
            # A population has only plain plans, whose weights are trained in stacked form.
            if update and len(self._actor.preprocessors) == 1:
                if update.network is not self._plan.network:
                    network = ModuleStack([update.network])
                parameters = list(update.parameters)
            self.has_constraints |= bool(update and update.afterwards)
            self._objectives[id(update)] = UpdateObjective(
                self._algorithm,
                update,
                network,
                parameters if update else (),
                (update and update.optimizer) or self._optimizer,
                self._precision,
                self._autocast,
                GraphRunner(self._actor.device, self._graph_runner.enabled),
                self._imitation,
            )
        return self._objectives[id(update)]

    def _compute_learning_rate(self, step_count: int) -> float:
        """A linear warm-up over `ramp_share`, and linear annealing over `anneal_share`."""
        settings, budget = self._settings, self._collector.step_budget
        ramps = (
            (step_count, settings.ramp_share * budget),
            (budget - step_count, settings.anneal_share * budget),
        )
        return settings.learning_rate * min(
            distance / span if distance < span else 1.0 for distance, span in ramps
        )


def _get_flags(algorithm: Algorithm) -> list[bool]:
    """Return the booleans of the algorithm's state, which select the kernels that it runs."""
    return [value for value in algorithm.get_state().values() if isinstance(value, bool)]
