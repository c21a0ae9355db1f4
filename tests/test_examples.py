"""The projects in examples/ run as documented, on tiny budgets."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import everlearn as el

EXAMPLES = Path(__file__).parents[1] / "examples"
VARIANTS = ["rehearsal", "no-rehearsal", "grow", "ewc", "finetune", "scratch"]
WITHOUT_EVERLEARN = (
    "import runpy, sys; sys.modules['torch'] = sys.modules['everlearn'] = None; "
    "runpy.run_module('drive', run_name='__main__')"
)


@pytest.fixture(autouse=True)
def _unload_example_modules():
    yield
    for path in EXAMPLES.glob("*/*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.slow
def test_the_comparison_ends_in_a_table_of_every_variant(run_train_command):
    settings = ("learning_starts=20", "steps_per_update=8", "eval_every=40", "eval_episodes=1")
    flags = [f"--set={setting}" for setting in settings]
    output = run_train_command(
        EXAMPLES / "comparison/comparison.toml", "--steps", 40, "--seeds", 1, *flags
    )
    assert output.exit_code == 0

    table = Path("out/report-files/metrics.tex").read_text(encoding="utf-8")
    assert [line.split(" & ")[0] for line in table.splitlines() if " & " in line][1:] == VARIANTS
    assert "no-rehearsal" in Path("out/report.html").read_text(encoding="utf-8")

    runs = json.loads(Path("out/results.json").read_text(encoding="utf-8"))["runs"]
    last_stages = {run["method"]: run["stages"][-1] for run in runs}
    assert [last_stages[name]["settings"]["rehearsal.strength"] for name in VARIANTS[:2]] == [10, 0]
    # Scratch holds three of the example's own networks, and rehearsal one trunk for all.
    assert last_stages["scratch"]["parameters"] == 3_950
    assert last_stages["rehearsal"]["parameters"] == 3_950 - 2 * (32 * 32 + 32)


@pytest.mark.slow
def test_the_upgrade_exports_files_that_act_as_its_policies(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "upgrade")
    upgrade, drive = import_module("upgrade"), import_module("drive")
    monkeypatch.setitem(upgrade.SETTINGS, "eval_every", 0)
    agent = upgrade.main(tmp_path, steps=1_000)

    for version in (1, 2):
        session = drive.onnxruntime.InferenceSession(tmp_path / f"v{version}.onnx")
        policy, selected_actions = agent.policy(f"v{version}"), set()
        for seed in range(3):
            policy.reset()
            for observation, action, _ in drive.run_episode(session, drive.Cart(version), seed):
                assert action == policy(observation)
                selected_actions.add(action)
        assert len(selected_actions) > 1

    command = [sys.executable, "-c", WITHOUT_EVERLEARN, tmp_path / "v2.onnx", "2"]
    score = subprocess.check_output(command, cwd=EXAMPLES / "upgrade", text=True)
    assert float(score) == pytest.approx(agent.evaluate("v2", episodes=50).mean, abs=0.5)


@pytest.mark.slow
def test_the_robot_example_uses_each_source_and_infers_each_task(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES / "robot")
    prepare, adapt = import_module("prepare"), import_module("adapt")
    prepare.main(tmp_path, steps=64, episode_count=10)
    settings = {"pretraining_updates": 1, "steps_per_update": 100, "eval_every": 0, "cores": 1}
    adapt.train_agent(tmp_path, 600, settings)
    original, _, camera = capsys.readouterr().out.splitlines()
    assert "learned from [['PPO'" in original
    assert "learned from [['" in camera
    assert adapt.deploy_agent(tmp_path) == ["original", "changed", "camera"]


def test_the_tuning_example_ends_pruned_trials_early(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "tuning")
    tune = import_module("tune")
    monkeypatch.setattr(tune, "TASK", el.Task("CartPole-v1", max_episode_steps=30))
    trials = tune.main(trial_count=5, steps=80, startup_trial_count=1).trials

    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial in trials:
        last_step = max(trial.intermediate_values)
        assert last_step < 80
        assert trial.user_attrs["steps"] == (last_step if trial.state.name == "PRUNED" else 80)
