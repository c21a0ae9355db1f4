"""Synthetic records of runs, so that metrics and reports are tested without training."""

from pathlib import Path

from everlearn.experiments.directory import ExperimentDirectory, RunResult, StageResult

SPECIAL_CHARACTER_NAMES = ["../x", "<b>", "$x$", "=1+1", "a_b%", "_表"]


def create_stage_result(task, returns, curve=(), budget=100, success=None, **fields):
    """Create a stage whose task scores from 0 to 10, unless `score_range` says otherwise."""
    definition = {"name": task, "env": "'Env-v0'"} | ({"success": success} if success else {})
    defaults = {
        "steps": budget,
        "seconds": 1.0,
        "parameters": 100,
        "episodes": 1,
        "solved_episode": None,
        "path": None,
        "settings": {"gamma": 0.99},
        "score_range": (0.0, 10.0),
        "request": {"task": definition, "steps": budget, "settings": {}},
    }
    return StageResult(task=task, returns=returns, curve=list(curve), **defaults | fields)


def create_run_result(name, *stages, seed=0, sweep=None, **request):
    """Create a run. Pass `method=` if it differs from `name`."""
    request = {"method": name, "recipe": "fast", "from": None} | request
    agent = ExperimentDirectory(Path()).create_run_record(name, sweep or {}, seed, request).agent
    return RunResult(name, seed, agent, request, list(stages), {"torch": "2.13.0"}, sweep or {})


def create_flat_curve(value):
    """Create a curve with a constant return."""
    return [(0, value), (100, value)]


def write_runs(path, *runs):
    for record in runs:
        ExperimentDirectory(Path(path)).write_run(record)
    return Path(path)


def create_sequence_run(name, tasks, seed=0, retention=1.0, sweep=None, **request):
    """Create a run with every report section. Each stage scales earlier returns by `retention`."""
    stages, returns = [], {}
    for index, task in enumerate(tasks):
        best = 9.0 - 0.4 * ((seed + index) % 3)
        decay = 0.9 + 0.03 * retention + 0.01 * (seed % 5)
        returns = {earlier: retention * value for earlier, value in returns.items()} | {task: best}
        weights = [0.7, 0.2, 0.1]
        routing = {"fc2": [weights, weights[::-1], [0.3, 0.4, 0.3]], "fc3": [weights]}
        stages.append(
            create_stage_result(
                task,
                returns,
                [
                    (steps, best * (1 - decay**steps))
                    for steps in (0, 5 + seed % 5, 20, 45, 70, 100)
                ],
                success="terminated",
                solved_episode=20 + seed,
                success_rates=dict.fromkeys(returns, 0.8),
                parameters=round(20_000 * (1 + index * retention)) + seed,
                path={"fc1": "new", "fc2": "reuse", "fc3": "adapt"} if index else {"fc1": "new"},
                sources={"fc2": tasks[0], "fc3": tasks[index - 1]} if index else {},
                notes={"routing": routing} if retention < 1 else {},
                metrics={
                    "loss": [(steps, 10 * decay**steps + seed) for steps in range(5, 101, 5)],
                    "q_value": [(steps, best * steps / 100) for steps in range(5, 101, 5)],
                },
                settings={"gamma": 0.99, **(sweep or {})},
            )
        )
    return create_run_result(name, *stages, seed=seed, sweep=sweep, **request)
