"""Learn to Grow (Li et al. 2019), as the thesis applies it to reinforcement learning."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from math import log
from typing import Annotated, Any, Literal, final

import msgspec
import torch
from torch import Tensor, nn

from everlearn import (
    Adam,
    AdaptedModule,
    Batch,
    Layer,
    Layout,
    Lesson,
    Method,
    Network,
    Plan,
    Slot,
    Update,
    get_trainable_parameters,
)

# The thesis searches for a fifth of its 5M steps.
_SEARCH_BUDGET_DIVISOR = 5
_ALPHA_BETAS = (0.5, 0.999)
_INITIAL_ALPHA_BIAS = 0.1

Choice = Literal["reuse", "adapt", "new"]


class LearnToGrowOptions(msgspec.Struct, frozen=True):
    """The defaults are those of the `paper` recipe. See docs/methods.md."""

    size_penalty: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    search_until: Annotated[int, msgspec.Meta(ge=0, le=10**12)] = 1_000_000
    search_updates: Annotated[int, msgspec.Meta(ge=1, le=10**12)] = 10
    weight_updates: Annotated[int, msgspec.Meta(ge=1, le=10**12)] = 10
    alpha_learning_rate: Annotated[float, msgspec.Meta(ge=0)] = 3e-3
    first_choice: Choice = "adapt"


@final
class CandidateModules(nn.Module):
    """The 2|S| + 1 candidates for a slot: reuse each stored module, adapt each, or a new one."""

    log_sizes: Tensor

    def __init__(
        self, layer: Layer, stored: Sequence[nn.Module], first_choice: Choice = "reuse"
    ) -> None:
        super().__init__()
        self._stored = list(stored)
        self._adapted = [AdaptedModule(layer, module) for module in stored]
        self._new = [layer.build()]
        self.options = nn.ModuleList([*self._stored, *self._adapted, *self._new])
        # Only the leading candidate is trained, so the first choice matters. Reuse wins ties.
        alpha = torch.zeros(len(self.options))
        alpha[len(stored) : -1] = _INITIAL_ALPHA_BIAS * (first_choice == "adapt")
        alpha[-1] = _INITIAL_ALPHA_BIAS * (first_choice == "new")
        self.alpha = nn.Parameter(alpha)
        added_modules = [*(adapted.adapter for adapted in self._adapted), *self._new]
        sizes = [sum(weight.numel() for weight in module.parameters()) for module in added_modules]
        self.register_buffer("log_sizes", torch.tensor(list(map(log, sizes))), persistent=False)

    @property
    def selected_module(self) -> nn.Module:
        """The candidate with the largest alpha."""
        return self.options[int(self.alpha.argmax())]

    def forward(self, x: Tensor) -> Tensor:
        """Return the selected candidate's output (equation 3.3)."""
        output: Tensor = self.selected_module(x)
        return output

    def compute_mixture(self, x: Tensor) -> Tensor:
        """Return the sum of the candidates' outputs, weighted by softmax(alpha) (equation 3.2)."""
        reused = [module(x) for module in self._stored]
        adapted = [
            module.add_adapter_output(x, output)
            for module, output in zip(self._adapted, reused, strict=True)
        ]
        pairs = zip(self.alpha.softmax(0), [*reused, *adapted, self._new[0](x)], strict=True)
        first, *others = (weight * output for weight, output in pairs)
        mixed: Tensor = sum(others, first)
        return mixed

    def compute_size_cost(self) -> Tensor:
        """Return the sum of alpha * log(size) over candidates that add weights (equation 3.4)."""
        return self.alpha[len(self._stored) :] @ self.log_sizes


class _Mixture(nn.Module):
    def __init__(self, candidates: CandidateModules) -> None:
        super().__init__()
        self.candidates = candidates

    def forward(self, x: Tensor) -> Tensor:
        return self.candidates.compute_mixture(x)


@final
class ArchitectureSearchPlan(Plan):
    """Algorithm 10: search steps on alpha alternate with weight steps, until the path is fixed."""

    def __init__(self, network: Network, options: LearnToGrowOptions) -> None:
        super().__init__(network)
        self._network = network
        self._options = options
        self._update_count = 0
        self._candidate_modules = [
            module for module in network.layers if isinstance(module, CandidateModules)
        ]
        self._alpha_optimizer = Adam(options.alpha_learning_rate, _ALPHA_BETAS)
        self._search_update = Update(
            self._replace_candidates(_Mixture),
            [candidates.alpha for candidates in self._candidate_modules],
            self._compute_penalty,
            self._alpha_optimizer,
        )
        self._weight_update: Update | None = None
        # One `Update` per selection, so that each is captured only once.
        self._get_weight_update = cache(
            lambda _: Update(path := self.build_selected_network(), get_trainable_parameters(path))
        )

    def update(self, steps: int) -> Update:
        phase = self._update_count % (self._options.search_updates + self._options.weight_updates)
        self._update_count += 1
        if steps < self._options.search_until and phase < self._options.search_updates:
            self._weight_update = None
            return self._search_update
        if self._weight_update is None:
            self._weight_update = self._get_weight_update(
                tuple(candidates.selected_module for candidates in self._candidate_modules)
            )
        return self._weight_update

    def get_state(self) -> dict[str, Any]:
        return {"update_count": self._update_count, "alpha_optimizer": self._alpha_optimizer}

    def load_state(self, state: dict[str, Any]) -> None:
        self._update_count = state["update_count"]

    def build_selected_network(self) -> Network:
        """Return a network of only the selected candidates."""
        return self._replace_candidates(lambda candidates: candidates.selected_module)

    def _replace_candidates(self, replace: Callable[[CandidateModules], nn.Module]) -> Network:
        def get_module(slot: Slot) -> nn.Module:
            module = self._network.by_slot[slot]
            return replace(module) if isinstance(module, CandidateModules) else module

        return Network(self._network.layout, get_module)

    def _compute_penalty(self) -> Tensor:
        costs = torch.stack(
            [candidates.compute_size_cost() for candidates in self._candidate_modules]
        )
        return self._options.size_penalty * costs.sum()


@final
class LearnToGrow(Method):
    """Each layer of a new task reuses a stored module, adapts one, or gets a new one.

    A module that another task uses is frozen, so there is no forgetting.
    """

    name = "learn-to-grow"
    Options = LearnToGrowOptions

    @classmethod
    def default_options(cls, recipe: str, steps: int) -> dict[str, Any]:
        if recipe == "paper":
            return {}
        # `fast` scales rewards down, and the thesis's penalty would outweigh its loss.
        return {
            "size_penalty": 1e-7,
            "search_until": steps // _SEARCH_BUDGET_DIVISOR,
            "first_choice": "new",
        }

    def build(self, layout: Layout, options: Any) -> Network:
        def build_candidates(slot: Slot) -> nn.Module:
            stored = [module.requires_grad_(False) for module in self._get_tasks_by_module(slot)]
            if not stored:
                return slot.layer.build()
            return CandidateModules(slot.layer, stored, options.first_choice)

        return Network(layout, build_candidates)

    def begin(self, lesson: Lesson) -> Plan:
        if lesson.task in self.networks:
            return Plan(self._build_revisit_network(lesson.task))
        network = self.build(lesson.layout, lesson.options)
        if not any(isinstance(module, CandidateModules) for module in network.layers):
            return Plan(network)
        return ArchitectureSearchPlan(network, lesson.options)

    def begin_jointly(self, lessons: Sequence[Lesson]) -> list[Plan]:
        """Plan each task independently, because only finished modules can be reused."""
        new_plans = {
            lesson.task: self.begin(lesson)
            for lesson in lessons
            if lesson.task not in self.networks
        }
        # A revisit must not train a module that a new task may select.
        candidate_modules = {
            module for plan in new_plans.values() for module in plan.network.modules()
        }
        return [
            new_plans.get(lesson.task)
            or Plan(self._build_revisit_network(lesson.task, candidate_modules))
            for lesson in lessons
        ]

    def finish(self, lesson: Lesson, plan: Plan, sample: Callable[[int], Batch]) -> nn.Module:
        if isinstance(plan, ArchitectureSearchPlan):
            return plan.build_selected_network()
        return plan.network

    def path(self, task: str) -> dict[str, str]:
        return {
            label: "adapt" if adapted else "new" if source is None else "reuse"
            for label, (source, adapted) in self.describe(task).items()
        }

    def describe(self, task: str) -> dict[str, tuple[str | None, bool]]:
        """Return each layer's source task (None for a new module), and whether it is adapted."""
        network, description = self._get_network(task), {}
        for label, slot in network.layout.slots.items():
            module = network.by_slot[slot]
            source = self._get_tasks_by_module(slot)[_get_base_module(module)][0]
            is_adapted = isinstance(module, AdaptedModule)
            description[label] = (None if source == task else source, is_adapted)
        return description

    def rebuild(self, layout: Layout, options: Any, description: Any) -> nn.Module:
        sources = {slot: description[label] for label, slot in layout.slots.items()}

        def build_module(slot: Slot) -> nn.Module:
            source, adapted = sources[slot]
            module = self._get_network(source).by_slot[slot] if source else slot.layer.build()
            base = _get_base_module(module)
            return AdaptedModule(slot.layer, base) if adapted else base

        return Network(layout, build_module)

    def _build_revisit_network(
        self, task: str, candidate_modules: Collection[nn.Module] = ()
    ) -> Network:
        """Return a task's network for training. Shared modules stay frozen and get an adapter."""
        network = self._get_network(task)

        def get_module(slot: Slot) -> nn.Module:
            module = network.by_slot[slot].requires_grad_(True)
            base = _get_base_module(module)
            if self._get_tasks_by_module(slot)[base] == [task] and base not in candidate_modules:
                return module
            base.requires_grad_(False)
            return AdaptedModule(slot.layer, base) if module is base else module

        return Network(network.layout, get_module)

    def _get_tasks_by_module(self, slot: Slot) -> dict[nn.Module, list[str]]:
        """Return the modules stored in `slot`, each with the tasks that use it."""
        tasks_by_module: dict[nn.Module, list[str]] = {}
        for task in self.networks:
            if (module := self._get_network(task).by_slot.get(slot)) is not None:
                tasks_by_module.setdefault(_get_base_module(module), []).append(task)
        return tasks_by_module

    def _get_network(self, task: str) -> Network:
        network = self.networks[task]
        assert isinstance(network, Network)
        return network


def _get_base_module(module: nn.Module) -> nn.Module:
    return module.base if isinstance(module, AdaptedModule) else module
