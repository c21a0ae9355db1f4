"""One Atari game from pixels and from RAM: the steps to a score, with and without a teacher.

    python benchmarks/transfer/formats.py Pong --out DIRECTORY [--seed 0]

One agent learns pixels, then RAM, drops the pixel task, and learns it again from the RAM policy.
Another learns RAM alone. `grow` learns a first task as `scratch` does, so those are the baselines.
Finished stages are reused, so the same command resumes.
"""

import argparse
import json
import tomllib
from pathlib import Path

import everlearn as el

# The target score, the budget of a stage, and the steps after which a student stops.
GAMES = {"Freeway": (28, 300_000, 60_000), "Pong": (18, 500_000, 100_000)}
STUDENT_EVAL_STEPS, BASELINE_EVAL_STEPS = 5_000, 20_000


def learn_format(agent, observe, arguments, *, is_student, is_teacher):
    """Learn one stage and return its record. Only a later teacher goes on past the target."""
    target_score, budget, student_steps = GAMES[arguments.game]

    class EarlyStop(el.Callback):
        def handle_evaluation(self, step_count, mean_return, index):
            is_reached = mean_return >= target_score
            if (is_student and step_count >= student_steps) or (is_reached and not is_teacher):
                raise el.StopLearning

    kwargs = {"repeat_action_probability": 0.0}
    task = el.Task(f"ALE/{arguments.game}-v5", name=observe, kwargs=kwargs, observe=observe)
    eval_steps = STUDENT_EVAL_STEPS if is_student else BASELINE_EVAL_STEPS
    settings = {"eval_every": eval_steps, "eval_episodes": 2, "cores": 1, "grow.fold": False}
    if is_student:
        settings |= tomllib.loads("\n".join(arguments.set))
    stage = agent.learn(
        task,
        budget,
        settings,
        callbacks=EarlyStop(),
        checkpoints=el.Checkpointing(arguments.out / "checkpoints", keep_continuation=False),
    )
    return {
        "steps_to_target": next((x for x, y in stage.curve if y >= target_score), None),
        "steps": stage.steps,
        "score": agent.evaluate(task, 10, cores=1).mean,
        "curve": stage.curve,
        "notes": stage.notes,
    }


def generate_records(arguments):
    """Yield the name and the record of each stage."""
    agent = el.Agent("grow", seed=arguments.seed)
    yield "pixels", learn_format(agent, "pixels", arguments, is_student=False, is_teacher=True)
    yield "RAM, taught", learn_format(agent, "ram", arguments, is_student=True, is_teacher=True)
    agent.drop("pixels")
    record = learn_format(agent, "pixels", arguments, is_student=True, is_teacher=False)
    yield "pixels, taught", record
    agent = el.Agent("grow", seed=arguments.seed)
    yield "RAM", learn_format(agent, "ram", arguments, is_student=False, is_teacher=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=GAMES)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], help="a student's KEY=TOML_VALUE")
    arguments = parser.parse_args()
    records = {}
    for name, record in generate_records(arguments):
        records[name] = record
        print(name, record, flush=True)
        path = arguments.out / f"{arguments.game.lower()}-seed-{arguments.seed}.json"
        path.write_text(json.dumps(records))
