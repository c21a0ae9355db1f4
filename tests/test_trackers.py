"""`WandbCallback` in offline mode and `MLflowCallback` on a local store, read back from disk."""

import json
import struct
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import use_local_trackers
from probes import Drift

import everlearn as el
from everlearn.experiments.loggers.trackers import format_task_key
from everlearn.training import loop
from everlearn.training.checkpoints import CheckpointManager

SETTINGS = {"eval_every": 20, "eval_episodes": 1, "learning_starts": 8, "envs": 2, "cores": 1}
LOG_BLOCK_BYTES, LOG_HEADER_BYTES = 32_768, 7


class StoredRun(NamedTuple):
    points: dict
    settings: dict


class WandbTracker:
    def __init__(self):
        import wandb

        self.library, self.create_callback = wandb, el.WandbCallback

    def start_run(self, is_active=True):
        settings = self.library.Settings(
            console="off", silent=True, x_disable_stats=True, x_disable_machine_info=True
        )
        reinit = "finish_previous" if is_active else "create_new"
        return self.library.init(mode="offline", settings=settings, reinit=reinit)

    def make_unwritable(self, run):
        run.finish()

    def read_run(self, run):
        from wandb.proto.wandb_internal_pb2 import Record

        path = Path(run.settings.sync_file)
        run.finish()
        points, settings, step_metrics = defaultdict(list), {}, {}
        for record in map(Record.FromString, read_leveldb_log(path.read_bytes())):
            step_metrics[record.metric.name] = record.metric.step_metric
            settings |= {item.key: item.value_json for item in record.config.update}
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            for key in filter(step_metrics.get, row):
                points[key].append((row[step_metrics[key]], row[key]))
        return StoredRun(dict(points), settings)

    def close(self):
        self.library.teardown()


class MLflowTracker:
    def __init__(self):
        import mlflow

        self.library, self.create_callback = mlflow, el.MLflowCallback
        self.client = mlflow.MlflowClient()

    def start_run(self, is_active=True):
        return self.library.start_run() if is_active else self.client.create_run("0")

    def make_unwritable(self, run):
        self.library.end_run()
        self.client.delete_run(run.info.run_id)

    def read_run(self, run):
        self.library.end_run()
        data = self.client.get_run(run.info.run_id).data
        histories = [self.client.get_metric_history(run.info.run_id, key) for key in data.metrics]
        points = {history[0].key: [(p.step, p.value) for p in history] for history in histories}
        return StoredRun(points, data.params)

    def close(self):
        self.library.end_run()


def read_leveldb_log(content):
    """Yield the payloads of a .wandb file. One that crosses a block is stored in fragments."""
    offset, payload = LOG_HEADER_BYTES, b""
    while offset < len(content):
        if (padding := -offset % LOG_BLOCK_BYTES) < LOG_HEADER_BYTES:
            offset += padding
        _, length, fragment_type = struct.unpack_from("<IHB", content, offset)
        offset += LOG_HEADER_BYTES + length
        payload += content[offset - length : offset]
        if fragment_type in (1, 4):  # A whole payload, or its last fragment.
            yield payload
            payload = b""


@pytest.fixture(scope="module", params=[WandbTracker, MLflowTracker], ids=["wandb", "mlflow"])
def tracker(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "_PROGRESS_INTERVAL_SECONDS", 0)
        use_local_trackers(tmp_path_factory.mktemp("tracker"), patch)
        tracker = request.param()
        yield tracker
        tracker.close()


def create_task(name):
    return el.Task(Drift, name=name)


def shift_points(points, offset=0):
    return [(offset + step, pytest.approx(value)) for step, value in points]


@pytest.mark.sampled(stride=2)
def test_tasks_consecutive_calls_and_joint_tasks_continue_one_axis(tracker):
    run, agent = tracker.start_run(), el.Agent("finetune")
    stages = [
        agent.learn(
            create_task(name),
            40,
            {**SETTINGS, "batch_size": batch_size},
            callbacks=[tracker.create_callback()],
        )
        for name, batch_size in [("a", 4), ("a", 6), ("b/<c>", 8)]
    ]
    joint_tasks = [create_task("d"), create_task("e")]
    joint_stages = agent.learn(joint_tasks, 20, SETTINGS, callbacks=[tracker.create_callback()])
    points, settings = tracker.read_run(run)

    task_key = format_task_key("b/<c>")
    assert points["greedy/a"] == shift_points(stages[0].curve) + shift_points(stages[1].curve, 40)
    for name in ("loss", "q_value", "td_error", "epsilon"):
        assert points[f"{name}/{task_key}"] == shift_points(stages[2].metrics[name], 80)
    assert points[f"training/{task_key}"][-1][0] == 120
    for stage in joint_stages:
        expected = shift_points([(2 * step, value) for step, value in stage.curve], 120)
        assert points[f"greedy/{stage.task}"] == expected
    assert (settings["a/batch_size"], settings[f"{task_key}/batch_size"]) == ("4", "8")


@pytest.mark.sampled(stride=2)
def test_agents_log_to_their_own_runs_or_under_a_prefix(tracker):
    runs = [tracker.start_run(is_active=False) for _ in range(2)]
    agents, callback = (
        [el.Agent("finetune", seed=s) for s in range(3)],
        tracker.create_callback(*runs),
    )
    first_stages, second_stages = (
        el.learn_together(agents, create_task(name), 20, SETTINGS, callbacks=[callback])
        for name in "ab"
    )
    first_run, second_run = map(tracker.read_run, runs)
    for index, (run, prefix) in enumerate(
        [(first_run, ""), (second_run, ""), (first_run, "agent-2/")]
    ):
        assert run.points[f"{prefix}loss/a"] == shift_points(first_stages[index].metrics["loss"])
        expected = shift_points(second_stages[index].metrics["loss"], 20)
        assert run.points[f"{prefix}loss/b"] == expected
        assert run.settings[f"{prefix}b/population"] == "3"
    assert not [key for key in second_run.points if key.startswith("agent-")]


@pytest.mark.sampled(stride=2)
def test_a_resumed_stage_keeps_its_start_and_the_points_before_the_error(
    tracker, tmp_path, monkeypatch
):
    def learn_task(name, **arguments):
        callbacks = [tracker.create_callback()]
        return agent.learn(create_task(name), 40, SETTINGS, callbacks=callbacks, **arguments)

    def raise_at_step_30(progress):
        step_counts.append(progress.steps)
        if progress.steps >= 30:
            raise ZeroDivisionError

    run, agent, step_counts = tracker.start_run(), el.Agent("finetune"), [0]
    learn_task("a")
    monkeypatch.setattr(CheckpointManager, "is_due", property(lambda _: step_counts[-1] == 24))
    with pytest.raises(ZeroDivisionError):
        learn_task("b", checkpoints=tmp_path, on_progress=raise_at_step_30)
    losses = learn_task("b", checkpoints=tmp_path).metrics["loss"]
    expected = [p for p in losses if p[0] <= 30] + [p for p in losses if p[0] > 24]
    assert tracker.read_run(run).points["loss/b"] == shift_points(expected, 40)


@pytest.mark.sampled(stride=2)
def test_an_unwritable_run_warns_once_and_does_not_end_training(tracker):
    run = tracker.start_run()
    callback = tracker.create_callback()
    tracker.make_unwritable(run)
    with pytest.warns(el.UsageWarning, match="could not be written") as caught:
        stage = el.Agent("finetune").learn(create_task("a"), 20, SETTINGS, callbacks=[callback])
    assert (stage.steps, [w.category for w in caught].count(el.UsageWarning)) == (20, 1)


@pytest.mark.sampled(stride=2)
def test_a_callback_without_a_run_is_refused(tracker):
    with pytest.raises(el.UsageError, match=r"no active run. Call (wandb.init|mlflow.start_run)"):
        tracker.create_callback()
    with pytest.raises(el.UsageError, match="'my-project' is not a run"):
        tracker.create_callback("my-project")


@pytest.mark.parametrize(
    ("name", "package"), [("WandbCallback", "wandb"), ("MLflowCallback", "mlflow")]
)
def test_a_missing_package_names_its_extra(name, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(el.UsageError, match=rf'pip install "everlearn\[{package}\]"'):
        getattr(el, name)()


def test_task_keys_are_valid_and_distinct():
    assert format_task_key("ALE/Freeway-v5") == "ALE/Freeway-v5"
    names = ["a.b", "a*b", "a_b", "/a", "a/", "a//b", "../a", "x" * 300, "x" * 301]
    keys = set(map(format_task_key, names))
    assert len(keys) == len(names)
    for key in keys:
        assert len(key) < 200
        assert all(part.replace("-", "_").isidentifier() for part in key.split("/"))
