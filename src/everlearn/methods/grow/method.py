"""The grow method: warm start, training and compression over a store of frozen modules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import Annotated, Any, final

import msgspec
from torch import nn

from everlearn import (
    Batch,
    FormatMatch,
    Layout,
    Lesson,
    Method,
    Network,
    Path,
    Plan,
    Slot,
    UsageError,
)
from everlearn.methods.grow import budget, dynamics
from everlearn.methods.grow.comparison import PolicyCandidate
from everlearn.methods.grow.compression import CompressedNetwork, NetworkCompressor
from everlearn.methods.grow.factorization import MIN_STEPS_AFTER_COPY, factorize_wide_layer
from everlearn.methods.grow.low_rank import LowRankLinear, create_trainable_copy
from everlearn.methods.grow.selection import LossTolerance, select_network
from everlearn.methods.grow.warm_start import SourceTask, WarmStartPlan
from everlearn.methods.grow.weight_transfer import can_copy_weights, transfer_policy

_MAX_TEACHERS = 3


class GrowOptions(msgspec.Struct, frozen=True):
    """See docs/grow.md."""

    shortlist: Annotated[int, msgspec.Meta(ge=0, le=16)] = 8
    trial_share: Annotated[float, msgspec.Meta(ge=0, le=0.1)] = 0.02
    choosing_share: Annotated[float, msgspec.Meta(ge=0, le=0.4)] = 0.08
    teach: bool = True
    fold: bool = True
    fold_updates: Annotated[int, msgspec.Meta(ge=0, le=10**7)] = 0
    tolerance: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.03


class _ModuleSource(msgspec.Struct, omit_defaults=True):
    """How to build a layer's module: `held_by` an earlier task, or a new one of that `rank`."""

    held_by: tuple[str, str] | None = None
    rank: int = 0
    base: "_ModuleSource | None" = None
    selected_count: int = 0


@final
class Grow(Method):
    """Trains all weights on each task, then distils the result into stored and low-rank modules.

    Stored modules are frozen, so there is no forgetting.
    """

    name = "grow"
    Options = GrowOptions
    accepts_start_from = True

    def build(self, layout: Layout, options: Any) -> Network:
        return Network(layout, lambda slot: slot.layer.build())

    def begin(self, lesson: Lesson) -> Plan:
        if is_revisit := lesson.task in self.networks:
            stored = self._get_network(lesson.task)
            network = Network(
                stored.layout, lambda slot: create_trainable_copy(slot.layer, stored.by_slot[slot])
            )
        else:
            network = self.build(lesson.layout, lesson.options)
        if lesson.is_continuation:  # It is the same stage, so there is no incumbent to beat.
            plan = Plan(network)
            if lesson.options.fold and self._find_reusable_modules(lesson, plan):
                plan.reserve = budget.compute_compression_reserve(lesson)
            return plan
        if is_revisit and not lesson.steps:
            raise UsageError(
                f"Task {lesson.task!r} is learned, and grow replaces its policy only after a "
                "comparison in the env, which steps=0 rules out. Pass more steps, or drop the "
                "task and learn it from all the episodes."
            )
        if is_revisit:
            plan, episode_length = (
                WarmStartPlan(network, lesson, []),
                self._get_episode_length(lesson, lesson.task),
            )
            if lesson.arena.has_env:
                budget.warn_if_revisit_is_too_short(lesson, episode_length)
            plan.reserve = budget.compute_revisit_reserve(lesson, episode_length or lesson.steps)
            return plan
        source_tasks, teachers = self._find_sources_and_teachers(lesson)
        plan = WarmStartPlan(network, lesson, source_tasks) if source_tasks else Plan(network)
        plan.teachers = teachers
        return plan

    def begin_jointly(self, lessons: Sequence[Lesson]) -> list[Plan]:
        """Plan each task from the stored networks alone. A joint stage has no teachers."""
        return [self.begin(replace(lesson, teacher_tasks=())) for lesson in lessons]

    def finish(self, lesson: Lesson, plan: Plan, sample: Callable[[int], Batch]) -> nn.Module:
        arena, trained = lesson.arena, plan.network
        assert isinstance(trained, Network)
        incumbent = None
        if lesson.task in self.networks and not lesson.is_continuation and arena.has_env:
            path = Path(arena.known_senses[lesson.task], self._get_network(lesson.task))
            incumbent = PolicyCandidate(
                path, self._get_episode_length(lesson, lesson.task) or arena.episode_steps
            )
        students: Iterator[CompressedNetwork] = iter(())
        can_compress = lesson.options.fold and arena.steps_left
        if can_compress and (reusable := self._find_reusable_modules(lesson, plan)):
            students = NetworkCompressor(trained, reusable, sample, lesson).generate_candidates()
        tolerance = LossTolerance(lesson.options.tolerance, plan.notes.get("random_score", -inf))
        selected, notes = select_network(arena, trained, students, incumbent, tolerance)
        is_first_task = not self.networks.keys() - {lesson.task}
        # A copied policy reaches states that a short stage's replay does not have.
        is_copied = incumbent is not None or plan.source_task is not None
        has_enough_data = not is_copied or arena.steps_used >= MIN_STEPS_AFTER_COPY
        if selected is trained and lesson.options.fold and has_enough_data and not is_first_task:
            selected, factorization_notes = factorize_wide_layer(trained, sample, lesson)
            notes |= factorization_notes
        if incumbent and selected is incumbent.path.network:
            arena.senses.load_state_dict(incumbent.path.senses.state_dict())
        else:
            self._store_dynamics(lesson.task, dynamics.estimate_statistics(arena))
        plan.notes = {**plan.notes, **notes}
        return selected.requires_grad_(False)

    def finish_snapshot(
        self, lesson: Lesson, plan: Plan, sample: Callable[[int], Batch]
    ) -> nn.Module:
        self._store_dynamics(lesson.task, dynamics.estimate_statistics(lesson.arena))
        return plan.network.requires_grad_(False)

    def drop(self, task: str) -> None:
        super().drop(task)
        self._store_dynamics(task, {})

    def path(self, task: str) -> dict[str, str]:
        return {
            label: "reuse" if source.held_by else "adapt" if source.base else "new"
            for label, source in self.describe(task).items()
        }

    def describe(self, task: str) -> dict[str, _ModuleSource]:
        addresses = self.addresses_before(task)

        def describe_module(module: nn.Module) -> _ModuleSource:
            if module in addresses or not isinstance(module, LowRankLinear):
                return _ModuleSource(addresses.get(module))
            base = describe_module(module.base) if module.base else None
            return _ModuleSource(None, module.rank, base, module.selected_count)

        network = self._get_network(task)
        return {
            label: describe_module(network.by_slot[slot])
            for label, slot in network.layout.slots.items()
        }

    def rebuild(self, layout: Layout, options: Any, description: Any) -> nn.Module:
        def build_module(slot: Slot, source: _ModuleSource) -> nn.Module:
            if source.held_by:
                return self.module_at(source.held_by)
            if not source.rank:
                return slot.layer.build()
            base = build_module(slot, source.base) if source.base else None
            return LowRankLinear(slot.layer, source.rank, base, source.selected_count)

        sources_by_label = msgspec.convert(description, dict[str, _ModuleSource])
        sources = {slot: sources_by_label[label] for label, slot in layout.slots.items()}
        return Network(layout, lambda slot: build_module(slot, sources[slot])).requires_grad_(False)

    def _find_sources_and_teachers(self, lesson: Lesson) -> tuple[list[SourceTask], list[str]]:
        """Return the stored tasks to copy, most recent first, and those that can only teach."""
        preprocessor, start_from = lesson.arena.senses, lesson.start_from
        source_tasks, teachers = [], set()
        for task in [start_from] if start_from else reversed(self.networks):
            path = Path(lesson.arena.known_senses[task], self._get_network(task))
            match = FormatMatch(preprocessor.format, path.senses.format)
            can_copy = can_copy_weights(preprocessor, lesson.layout, path)
            if can_copy and start_from:  # Trials skip a source whose layers do not fit.
                can_copy = bool(
                    transfer_policy(preprocessor, lesson.layout, path, match.action_map)
                )
            # All Atari games have one format, which therefore shows no relation.
            is_related = not path.senses.format.atari or task in lesson.same_env_tasks
            can_teach = task in lesson.teacher_tasks and lesson.options.teach and lesson.steps
            if can_teach and not (can_copy and match.covers_old_inputs):
                teachers.add(task)
            elif can_copy and (start_from or (is_related and match.similarity)):
                effects = self.tensors.get(f"effects/{task}")
                length = self._get_episode_length(lesson, task)
                source_tasks.append(SourceTask(task, path, match, effects, length))
        if start_from and not (source_tasks or teachers):
            raise UsageError(
                f"Task {lesson.task!r} cannot start from {start_from!r}: they differ in the type "
                "of their actions, in all their inputs, in their layers or in memory. Nor can "
                f"{start_from!r} teach, which needs env steps, and an env that gives its inputs."
            )
        if not (lesson.options.shortlist or start_from):
            return [], []
        return source_tasks, [t for t in lesson.teacher_tasks if t in teachers][:_MAX_TEACHERS]

    def _find_reusable_modules(self, lesson: Lesson, plan: Plan) -> dict[Slot, nn.Module]:
        """Return the other tasks' modules that the trained network was initialised from."""
        if lesson.task in self.networks:
            stored = self._get_network(lesson.task).by_slot
            others = nn.ModuleList(n for task, n in self.networks.items() if task != lesson.task)
            shared = set(others.modules())
            # Replacing a module that only this task uses adds no parameters.
            return {slot: m for slot, m in stored.items() if shared & set(m.modules())}
        if not (isinstance(plan, WarmStartPlan) and plan.source_task):
            return {}
        source, slots = self._get_network(plan.source_task), lesson.layout.slots
        by_label = {label: source.by_slot[slot] for label, slot in source.layout.slots.items()}
        return {slots[new]: by_label[old] for new, old in plan.copied_layers.items()}

    def _get_episode_length(self, lesson: Lesson, task: str) -> int:
        """Return a stored task's maximum recent episode length, else its time limit, else 0."""
        stored = self.tensors.get(f"episode_steps/{task}")
        return (lesson.arena.senses.format.step_limit or 0) if stored is None else int(stored)

    def _store_dynamics(self, task: str, statistics: dynamics.DynamicsStatistics) -> None:
        self.tensors = {k: t for k, t in self.tensors.items() if k.partition("/")[2] != task}
        self.tensors |= {f"{key}/{task}": t for key, t in statistics.items() if t is not None}

    def _get_network(self, task: str) -> Network:
        network = self.networks[task]
        assert isinstance(network, Network)
        return network
