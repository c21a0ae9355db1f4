"""What each mechanism of transfer is worth: a related task's AUC with and without it.

    python benchmarks/transfer/ablation.py --out DIRECTORY [PAIR ...] [--seeds 0 1 2]

Each result is one entry of DIRECTORY/ablation.json. Those that exist are not run again.
"""

import argparse
import json
import tomllib
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

import everlearn as el
from everlearn.experiments.presets import read_preset
from everlearn.methods.grow import dynamics
from everlearn.training import task_trainer

ENTRIES = {
    entry["name"]: entry
    for preset in ("mixed-12", "minigrid-curriculum")
    for entry in tomllib.loads(read_preset(preset))["tasks"]
}


def disable_fallback():
    """Return a context in which the learning network is always the task's policy."""
    fallback = task_trainer.WarmStartFallback
    return patch.object(
        task_trainer,
        "WarmStartFallback",
        lambda *args, **kwargs: fallback(*args, **kwargs | {"is_enabled": False}),
    )


def disable_action_matching():
    """Return a context in which actions are matched by name alone."""
    return patch.object(dynamics, "infer_action_map", return_value=None)


# A variant is settings, or a function that returns a context.
COMMON_VARIANTS = {"everything": {}, "nothing": {"grow.shortlist": 0}}
PAIRS = {
    "pendulum-heavy": (["pendulum"], {"no critics": {}, "no fallback": disable_fallback}),
    "lander-windy": (["lander"], {"no fallback": disable_fallback}),
    "acrobot-shifted": (
        ["acrobot"],
        {"no matching by effect": disable_action_matching, "no fallback": disable_fallback},
    ),
    "cartpole-hidden": (
        ["cartpole"],
        {
            "no imitation": {"imitation_weight": 0},
            "no episodes of the teacher": {"teacher_share": 0},
        },
    ),
    "doorkey-6x6": (
        ["empty-5x5", "doorkey-5x5"],
        {"no cycle penalty": {"cycle_penalty": 0}, "no fallback": disable_fallback},
    ),
}


def learn_entry(agent, name, settings):
    """Learn a preset's task, and return the AUC of its curve."""
    arguments = dict(ENTRIES[name])
    steps, (low, high) = arguments.pop("steps"), arguments["score_range"]
    settings = {"cores": 1, "grow.fold": False, **arguments.pop("settings", {}), **settings}
    x, y = np.array(agent.learn(el.Task(**arguments), steps, settings).curve).T
    return np.trapezoid(((y - low) / (high - low)).clip(0, 1), x) / steps


def run_variant(pair, variant, seed, output_directory):
    """Return the AUC of the task `pair`, after its sources, which are trained only once."""
    sources, variants = PAIRS[pair]
    path = output_directory / f"{pair}-sources-{seed}"
    if not path.exists():
        agent = el.Agent(seed=seed)
        for source in sources:
            learn_entry(agent, source, {})
        agent.save(path / "whole")
        agent.save(path / "no-critics", critics=False)
    agent = el.load(path / ("no-critics" if variant == "no critics" else "whole"))
    change = (COMMON_VARIANTS | variants)[variant]
    with change() if callable(change) else nullcontext():
        return learn_entry(agent, pair, {} if callable(change) else change)


def main():
    """Run the variants that have no result yet, and print all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=list(PAIRS))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    path = options.out / "ablation.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for pair in options.pairs:
        for variant in COMMON_VARIANTS | PAIRS[pair][1]:
            aucs = results.setdefault(pair, {}).setdefault(variant, {})
            for seed in options.seeds:
                if str(seed) not in aucs:
                    aucs[str(seed)] = round(run_variant(pair, variant, seed, options.out), 3)
                    path.write_text(json.dumps(results, indent=1))
            print(f"| {pair} | {variant} | {', '.join(map(str, aucs.values()))} |", flush=True)


if __name__ == "__main__":
    main()
