import json
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import create_agent, create_cue_task, format_task_table, learn_task, write_experiment

import everlearn as el
from everlearn.cli.main import main

WALK = format_task_table("walk", env="probes:Drift")
RECALL = format_task_table("recall", env="probes:Recall", extra='memory = "reservoir"')
REVISIT = format_task_table("walk", steps=30, env=None)


def read_runs(out="out"):
    return json.loads(Path(out, "results.json").read_text())["runs"]


def read_outcome(out):
    """Return the scores and weight checksums, which are deterministic."""
    return {
        (run["method"], run["seed"]): (
            [(stage["task"], stage["steps"], stage["returns"]) for stage in run["stages"]],
            json.loads(Path(out, run["agent"], "agent.json").read_text())["sha256"],
        )
        for run in read_runs(out)
    }


@pytest.fixture
def write_file(tmp_path):
    return lambda *parts: write_experiment(tmp_path, "\n".join(parts))


def test_results_hold_every_stage_of_every_run(run_train_command, write_file):
    corridor = format_task_table("corridor", env="probes:Corridor", extra='success = "terminated"')
    experiment = write_file('methods = ["learn-to-grow", "finetune"]\nseeds = [5]', corridor, WALK)
    output = run_train_command(experiment, "--set", "eval_every=20", "--set", "envs=1")
    assert output.exit_code == 0
    assert json.loads(Path("out/results.json").read_text())["format"] == 1

    growing, finetuned = read_runs()
    assert [(run["method"], run["seed"], run["agent"]) for run in read_runs()] == [
        ("learn-to-grow", 5, "learn-to-grow/seed-5/agent"),
        ("finetune", 5, "finetune/seed-5/agent"),
    ]
    first, second = growing["stages"]
    expected = {
        "task": "corridor",
        "steps": 40,
        "parameters": 5 * 16 + 17 * 16 + 17 * 2,
        "curve": [[0, 3], [20, 3], [40, 3]],
        "returns": {"corridor": 3},
        "solved_episode": 10,
        "path": {"fc1": "new", "fc2": "new", "fc3": "new"},
    }
    assert {key: first[key] for key in expected} == expected
    assert first["seconds"] > 0
    assert (second["solved_episode"], finetuned["stages"][1]["path"]) == (None, None)

    agent = el.load(Path("out", growing["agent"]), "cpu", imports=["probes"])
    assert second["returns"] == {task: agent.evaluate(task, 3).mean for task in agent.tasks}
    assert second["parameters"] == agent.parameter_count
    assert all(word in output.stdout for word in ("finetune", "corridor", "1 of 1", "results.json"))


def test_metrics_and_the_report_follow_training(run_train_command, write_file):
    corridor = format_task_table("corridor", env="probes:Corridor")
    output = run_train_command(write_file('methods = ["scratch"]', corridor))
    metrics = json.loads(Path("out/results.json").read_text())["metrics"]
    task = metrics["variants"]["scratch"]["tasks"]["corridor"]
    assert task["final_return"] == {"value": 3, "interval": None}
    assert "forgetting" in output.stdout
    assert output.stdout.endswith(f"Report: {Path('out/report.html')}\n")
    assert "corridor" in Path("out/report.html").read_text(encoding="utf-8")


def test_a_report_that_cannot_be_written_loses_no_results(run_train_command, write_file):
    Path("out/report.html").mkdir(parents=True)
    output = run_train_command(write_file(WALK))
    assert (output.exit_code, len(read_runs())) == (0, 1)
    assert "No report was written" in output.stderr


def test_the_scores_of_earlier_tasks_show_forgetting(run_train_command, write_file):
    swapped = format_task_table("swapped", 160, extra="shift_actions = 1")
    run_train_command(
        write_file('methods = ["scratch", "finetune"]', format_task_table("cue", 160), swapped)
    )
    scores = {
        run["method"]: [stage["returns"]["cue"] for stage in run["stages"]] for run in read_runs()
    }
    assert scores == {"scratch": [1, 1], "finetune": [1, 0]}


def test_flags_override_the_file(run_train_command, write_file):
    flags = ["--methods", "scratch", "--seeds", "3,8", "--steps", "3e1", "--recipe", "paper"]
    settings = ["--set", "gamma=0.5", "--set", "optimizer=rmsprop"]
    run_train_command(
        write_file('methods = ["finetune"]\nseeds = 5', WALK, REVISIT), *flags, *settings
    )
    assert [(run["method"], run["seed"]) for run in read_runs()] == [("scratch", 3), ("scratch", 8)]
    used = [
        (s["steps"], s["settings"]["gamma"], s["settings"]["optimizer"])
        for s in read_runs()[0]["stages"]
    ]
    assert used == [(30, 0.5, "rmsprop")] * 2
    assert el.load(Path("out", read_runs()[0]["agent"]), "cpu").recipe == "paper"


def test_an_env_id_can_be_trained_without_a_file(run_train_command):
    assert run_train_command("CartPole-v1", "--steps", 40, "--set", "eval_every=0").exit_code == 0
    assert [(s["task"], s["steps"]) for s in read_runs()[0]["stages"]] == [("CartPole-v1", 40)]


def test_a_sweep_s_runs_train_as_one_population_and_keep_their_own_values(
    run_train_command, write_file
):
    run_train_command(
        write_file('seeds = 2\npopulation = 4\n[sweep]\n"reservoir.leak" = [0.5, 1.0]', RECALL)
    )
    used = [(run["seed"], run["sweep"], run["stages"][0]["settings"]) for run in read_runs()]
    assert [(seed, sweep, s["reservoir.leak"], s["population"]) for seed, sweep, s in used] == [
        (seed, {"reservoir.leak": leak}, leak, 4) for leak in (0.5, 1.0) for seed in (0, 1)
    ]
    assert len({run["agent"] for run in read_runs()}) == 4


def test_running_a_finished_experiment_again_takes_no_step(
    run_train_command, write_file, actions_taken
):
    run_train_command(write_file(WALK, REVISIT))
    before = read_runs()
    actions_taken.clear()
    assert run_train_command(write_file(WALK, REVISIT)).exit_code == 0
    assert (read_runs(), actions_taken) == (before, [])


@pytest.mark.slow
def test_adding_tasks_seeds_and_methods_gives_the_result_of_one_command(
    run_train_command, write_file
):
    run_train_command(write_file('methods = ["learn-to-grow"]', WALK))
    first_stage = read_runs()[0]["stages"][0]
    full_experiment = write_file(
        'methods = ["learn-to-grow", "soft-module"]\nseeds = 2', WALK, RECALL, REVISIT
    )
    assert (
        run_train_command(full_experiment).exit_code
        == run_train_command(full_experiment, out="one-go").exit_code
        == 0
    )
    assert read_runs()[0]["stages"][0] == first_stage
    assert read_outcome("out") == read_outcome("one-go")
    assert len(read_runs()) == 4


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("interrupted", ["evaluate", "save"])
def test_an_interrupted_experiment_resumes_to_the_same_result(
    interrupted, run_train_command, write_file, monkeypatch
):
    experiment = write_file('methods = ["finetune"]', WALK, RECALL, REVISIT)
    original = getattr(el.Agent, interrupted)

    def interrupt_training(agent, *arguments, **keywords):
        if agent.stage_count == 2:
            raise KeyboardInterrupt
        return original(agent, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(el.Agent, interrupted, interrupt_training)
        assert run_train_command(experiment).exit_code == 130
    assert (
        run_train_command(experiment).exit_code
        == run_train_command(experiment, out="one-go").exit_code
        == 0
    )
    assert read_outcome("out") == read_outcome("one-go")


@pytest.mark.sampled(stride=3)
@pytest.mark.parametrize(
    ("tasks", "flags"),
    [
        ([WALK, REVISIT], ["--steps", 50]),
        ([WALK, REVISIT], ["--set", "gamma=0.5"]),
        ([WALK, REVISIT], ["--recipe", "paper"]),
        ([WALK + "shift_actions = 1", REVISIT], []),
        ([WALK, RECALL], ["--methods", "scratch"]),
        ([WALK], []),
    ],
    ids=["steps", "setting", "recipe", "definition", "another method's tasks", "fewer tasks"],
)
def test_a_different_experiment_in_the_directory_is_refused(
    tasks, flags, run_train_command, write_file
):
    run_train_command(write_file(WALK, REVISIT))
    before = read_runs()
    output = run_train_command(write_file(*tasks), *flags)
    assert (output.exit_code, read_runs()) == (2, before)
    assert "holds a different experiment" in output.stderr


def test_someone_else_s_results_are_not_overwritten(run_train_command, write_file):
    Path("results.json").write_text("mine")
    assert run_train_command(write_file(WALK), out=".").exit_code == 2
    assert Path("results.json").read_text() == "mine"


def test_a_directory_that_another_process_trains_in_is_refused(run_train_command, write_file):
    Path("out").mkdir()
    with FileLock("out/.lock"):
        output = run_train_command(write_file(WALK))
    assert output.exit_code == 2
    assert "Another process" in output.stderr


def test_from_continues_a_saved_agent_and_leaves_it_as_it_was(run_train_command, write_file):
    run_train_command(write_file('methods = ["finetune"]', WALK, RECALL, REVISIT), out="one-go")
    run_train_command(write_file('methods = ["finetune"]', WALK), out="start")
    before = read_outcome("start")
    start = ["--from", "start/finetune/seed-0/agent", "--import", "probes"]
    assert run_train_command(write_file(RECALL, REVISIT), *start).exit_code == 0
    stages, weights = read_outcome("one-go")["finetune", 0]
    assert read_outcome("out") == {("finetune", 0): (stages[1:], weights)}
    assert read_outcome("start") == before


def test_a_saved_task_whose_env_is_unavailable_has_no_score(run_train_command, write_file):
    agent = create_agent()
    learn_task(agent, create_cue_task())
    agent.save("agent")
    assert (
        run_train_command(
            write_file(format_task_table("corridor", env="probes:Corridor")), "--from", "agent"
        ).exit_code
        == 0
    )
    assert read_runs()[0]["stages"][0]["returns"] == {"cue": None, "corridor": 3}


def test_from_cannot_change_the_method(run_train_command, write_file):
    create_agent("scratch").save("agent")
    output = run_train_command(write_file(WALK), "--from", "agent", "--methods", "finetune")
    assert output.exit_code == 2
    assert "cannot change" in output.stderr


@pytest.mark.slow
def test_two_jobs_are_spawned_not_forked_and_give_the_result_of_one(
    run_train_command, write_file, monkeypatch
):
    experiment = write_file(
        "seeds = 2", WALK, format_task_table("child", env="probes:create_inheritance_probe")
    )
    assert run_train_command(experiment, out="one-job").exit_code == 0
    monkeypatch.setattr("probes.inherited_from_parent", True)
    assert run_train_command(experiment, "--jobs", 2).exit_code == 0
    assert [run["stages"][1]["returns"]["child"] for run in read_runs()] == [0, 0]
    assert read_outcome("out") == read_outcome("one-job")


def test_a_failing_env_exits_with_1_and_keeps_what_was_finished(run_train_command, write_file):
    faulty = format_task_table("faulty", env="probes:Faulty", extra="kwargs = { after = 5 }")
    output = run_train_command(write_file("seeds = 2", WALK, faulty))
    assert output.exit_code == 1
    assert "the probe broke" in output.stderr
    assert "Traceback" not in output.stderr
    assert [[stage["task"] for stage in run["stages"]] for run in read_runs()] == [
        ["walk"],
        ["walk"],
    ]


@pytest.mark.parametrize("name", ["../x", "..", "[bold]", "[/nothing]", "results.json", "表"])
def test_names_stay_text(name, run_train_command, write_file, tmp_path):
    method = f'methods = [{{ name = "{name}", method = "scratch" }}]'
    output = run_train_command(write_file(method, format_task_table(name)))
    assert output.exit_code == 0
    assert [line.split()[:2] for line in output.stdout.splitlines()].count([name, name]) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["experiment.toml", "out"]
    (run,) = read_runs()
    assert (run["method"], el.load(Path("out", run["agent"]), "cpu").tasks) == (name, [name])


def test_a_stage_whose_scoring_fails_is_kept_and_scored_next_time(
    tmp_path, monkeypatch, actions_taken
):
    def fail(*_, **__):
        raise el.RunError("no scores today")

    command = [
        "train",
        str(write_experiment(tmp_path, format_task_table("a"))),
        "--out",
        str(tmp_path / "out"),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(el.Agent, "evaluate", fail)
        assert main(command) == 1
    actions_taken.clear()
    assert main(command) == 0
    assert len(actions_taken) == 3  # The three scoring episodes, and no training.
    (run,) = json.loads((tmp_path / "out" / "results.json").read_text())["runs"]
    assert list(run["stages"][0]["returns"]) == ["a"]
