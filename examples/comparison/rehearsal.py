"""A method of your own: a shared trunk, with rehearsal of earlier tasks against forgetting.

everlearn train examples/comparison/comparison.toml --out runs/comparison
"""

import msgspec
import torch

import everlearn as el


class RehearsalOptions(msgspec.Struct, frozen=True):
    """Set these as `rehearsal.strength` and so on."""

    strength: float = 10.0
    memories: int = 2_000
    batch_size: int = 32


class RehearsalPlan(el.Plan):
    """Adds a penalty to every update, and also trains the earlier tasks' own layers."""

    def __init__(self, network, previous_networks, compute_penalty):
        super().__init__(network)
        parameters = list(torch.nn.ModuleList([network, *previous_networks]).parameters())
        self._update = el.Update(network, parameters, compute_penalty)

    def update(self, steps):
        return self._update


class Rehearsal(el.Method):
    """Stores a sample of each task's inputs and outputs, and penalises changes to the outputs."""

    name = "rehearsal"
    Options = RehearsalOptions

    def build(self, layout, options):
        trunk = {s: module for s, module in self.stored_modules().items() if s.scope == "trunk"}
        return el.Network(layout, lambda slot: trunk[slot] if slot in trunk else slot.layer.build())

    def begin(self, lesson):
        network = super().begin(lesson).network
        previous_tasks = [
            task
            for task in self.networks
            if f"output/{task}" in self.tensors and task != lesson.task
        ]
        if not previous_tasks:
            return el.Plan(network)

        def compute_penalty():
            task = previous_tasks[torch.randint(len(previous_tasks), ())]
            return lesson.options.strength * self.compute_drift(task, lesson.options.batch_size)

        return RehearsalPlan(
            network, [self.networks[task] for task in previous_tasks], compute_penalty
        )

    def finish(self, lesson, plan, sample):
        inputs = sample(lesson.options.memories).inputs
        self.tensors |= {f"input/{name}/{lesson.task}": x for name, x in inputs.items()}
        self.tensors[f"output/{lesson.task}"] = plan.network(inputs).detach()
        return plan.network

    def drop(self, task):
        for entry in self.networks[task].layout.format.inputs:
            del self.tensors[f"input/{entry.name}/{task}"]
        del self.tensors[f"output/{task}"]
        super().drop(task)

    def compute_drift(self, task, batch_size):
        """Return the mean squared change of a task's outputs, on a batch of its stored inputs."""
        network, outputs = self.networks[task], self.tensors[f"output/{task}"]
        rows = torch.randint(len(outputs), (batch_size,))
        names = (entry.name for entry in network.layout.format.inputs)
        inputs = {name: self.tensors[f"input/{name}/{task}"][rows] for name in names}
        return (network(inputs) - outputs[rows]).square().mean()
