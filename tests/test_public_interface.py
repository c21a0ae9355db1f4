"""Every name in public_interface.json still exists. Additions pass; removals and renames fail.

The file lists what the manual and the examples show, and what is stored. Add a name to it when the
manual begins to show it. Removing one breaks users' code or files.
"""

import inspect
import json
import re
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from stored_user_code import SETTINGS, build_dense_model, create_sign_task

import everlearn as el

SNAPSHOT = json.loads(Path(__file__).with_name("public_interface.json").read_text())
STORED_DIRECTORY = Path(__file__).parent / "stored"
TASKS = """
[[tasks]]
name = "sign"
env = "stored_user_code:SignEnv"
score_range = [0, 4]
success = 2
steps = 60

[[tasks]]
name = "pendulum"
env = "Pendulum-v1"
max_episode_steps = 5
hide = [2]
memory = "reservoir"
settings.reservoir = { sees_start = false, integrators = false }
steps = 60
"""


def describe_parameters(function):
    """Return parameter names, with "*" before keyword-only ones and "=" after optional ones."""
    return [
        "*" * (parameter.kind == parameter.KEYWORD_ONLY)
        + name
        + "=" * (parameter.default is not parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]


def get_public_object(qualified_name):
    name, _, member = qualified_name.partition(".")
    return getattr(getattr(el, name), member) if member else getattr(el, name)


def collect_json_keys(value, prefix):
    """Return the path of every key, with "*" for the names of variants, tasks and inputs."""
    if isinstance(value, list):
        return {key for item in value for key in collect_json_keys(item, prefix)}
    if not isinstance(value, dict):
        return set()
    has_user_keys = prefix.endswith(
        ("/variants", "/*/tasks", "/score_ranges", "/encoders", "/description")
    )
    paths = set()
    for key, item in value.items():
        path = f"{prefix}/{'*' if has_user_keys else key}"
        paths |= {path} | collect_json_keys(item, path)
    return paths


def collect_stored_keys(directory):
    """Return the JSON key paths and the safetensors keys of all files below `directory`."""
    json_keys, tensor_keys = set(), set()
    for path in directory.rglob("*.json"):
        json_keys |= collect_json_keys(json.loads(path.read_text()), path.name)
    for path in directory.rglob("*.safetensors"):
        # Saving again copies a method's keys unread, so only those of a new run are evidence.
        is_new = path.is_relative_to(directory / "run")
        keys = (key for key in load_file(path) if is_new or not key.startswith("method/"))
        tensor_keys |= {re.sub(r"\b\d+(?=[./]|$)", "N", key) for key in keys}
    return json_keys, tensor_keys


def write_all_formats(command, directory):
    """Train every method, and save again the stored agents, which hold the rarer structures."""
    settings = "\n".join(f"{key} = {json.dumps(value)}" for key, value in SETTINGS.items())
    header = 'network = "stored_user_code:build_dense_model"\nepisodes = 1\n'
    experiment = directory / "experiment.toml"
    experiment.write_text(f"{header}[settings]\n{settings}\n{TASKS}")
    flags = ["--methods", ",".join(SNAPSHOT["methods"]), "--set", "eval_every=60", "--jobs", 1]
    output = command("train", experiment, "--out", directory / "run", *flags)
    assert output.exit_code == 0, output.stderr
    for index, path in enumerate(sorted(STORED_DIRECTORY.rglob("agent.json"))):
        el.load(path.parent, "cpu").save(directory / f"agent-{index}")


def test_every_export_exists():
    assert set(SNAPSHOT["exports"]) <= set(el.__all__)
    assert all(callable(getattr(el, name)) for name in SNAPSHOT["exports"])


@pytest.mark.parametrize("name", SNAPSHOT["signatures"])
def test_a_signature_accepts_the_calls_that_it_did(name):
    expected = SNAPSHOT["signatures"][name].split()
    actual = describe_parameters(get_public_object(name))
    for index, parameter in enumerate(expected):
        accepted = {parameter, parameter.rstrip("=") + "="}
        if parameter.startswith("*"):
            assert {*accepted, *(text[1:] for text in accepted)} & set(actual), parameter
        else:
            assert accepted & set(actual[index : index + 1]), parameter
    expected_names = {parameter.strip("*=") for parameter in expected}
    assert [p for p in actual if p.strip("*=") not in expected_names and p[-1] != "="] == []


def test_the_objects_that_users_receive_have_their_attributes():
    objects = {}

    class InspectingMethod(el.Method):
        def build(self, layout, options):
            return el.Network(layout, lambda slot: slot.layer.build())

        def finish(self, lesson, plan, sample):
            layout, arena = lesson.layout, lesson.arena
            objects.update(
                Arena=arena,
                Batch=sample(2),
                Blueprint=layout.blueprint,
                Input=layout.format.inputs[0],
                Layout=layout,
                Lesson=lesson,
                Method=self,
                Network=plan.network,
                Path=el.Path(arena.senses, plan.network),
                Plan=plan,
                Slot=layout.slots["fc1"],
                TaskFormat=layout.format,
                actions=layout.format.actions,
            )
            return plan.network

    def store_progress(progress):
        objects.update(Progress=progress, MemberProgress=progress.members[0])

    agent = el.Agent(InspectingMethod, network=build_dense_model)
    stage = agent.learn(create_sign_task("sign"), 40, SETTINGS, on_progress=store_progress)
    objects.update(Agent=agent, Stage=stage, Evaluation=agent.evaluate("sign", episodes=1))
    missing = [
        f"{owner}.{name}"
        for owner, names in SNAPSHOT["attributes"].items()
        for name in names.split()
        if not hasattr(objects[owner], name)
    ]
    assert missing == []


@pytest.mark.parametrize("group", SNAPSHOT["settings"])
@pytest.mark.sampled(stride=3)
def test_every_setting_is_reported_and_accepted(group):
    method = group if group in SNAPSHOT["methods"] else "scratch"
    keys = [f"{group}.{key}".lstrip(".") for key in SNAPSHOT["settings"][group].split()]
    task = el.Task("stored_user_code:SignEnv", memory="reservoir")
    reported = el.Agent(method, network=build_dense_model).learn(task, 30, SETTINGS).settings
    settings = {key: reported[key] for key in keys}
    stage = el.Agent(method, network=build_dense_model).learn(task, 30, SETTINGS | settings)
    assert {key: stage.settings[key] for key in keys} == settings


@pytest.mark.parametrize("name", SNAPSHOT["flags"])
def test_a_command_has_its_flags(name, run_command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    output = run_command(name, "--help")
    assert output.exit_code == 0
    assert f"everlearn {name}" in output.stdout
    # Only the first column of the table counts: descriptions mention flags too.
    flags = re.findall(r"^\W[ *]*(--[a-z-]+)", output.stdout, re.MULTILINE)
    assert set(SNAPSHOT["flags"][name].split()) - set(flags) == set()


def test_written_files_have_their_json_keys_and_safetensors_keys(run_command, tmp_path):
    write_all_formats(run_command, tmp_path)
    json_keys, tensor_keys = collect_stored_keys(tmp_path)
    expected_json_keys = {
        f"{parent}/{key}" for parent, keys in SNAPSHOT["json_keys"].items() for key in keys.split()
    }
    assert expected_json_keys - json_keys == set()
    assert set(SNAPSHOT["safetensors_keys"]) - tensor_keys == set()


@pytest.mark.slow
def test_a_warm_start_with_a_fold_has_its_notes():
    settings = SETTINGS | {"grow.trial_share": 0.1, "grow.choosing_share": 0.2, "grow.tolerance": 1}
    agent = el.Agent(network=build_dense_model)
    agent.learn(create_sign_task("sign"), 400, settings)
    notes = agent.learn(create_sign_task("scaled", reward=2.0), 800, settings).notes
    expected = {f"notes/{key}" for key in SNAPSHOT["grow_notes"].split()}
    assert expected - collect_json_keys(notes, "notes") == set()
