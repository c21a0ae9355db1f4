"""`grow`: which copies get a trial, for how long, and how the chosen one starts."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import create_agent, create_method_settings
from probes import Probe

import everlearn as el
from everlearn.training.rollouts import RolloutRunner


class OffsetSign(Probe):
    """One step that rewards the action with the sign of the first input, less its `offset`."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, offset=0.0, constant=0.0, is_continuous=False):
        self.offset, self.constant = offset, constant
        if is_continuous:
            self.action_space = Box(-1, 1, (1,))

    def begin_episode(self):
        self.sign = self.np_random.choice([-1, 1])

    def observe(self):
        return np.float32([self.offset + self.sign, self.constant])

    def compute_outcome(self, action):
        return float(self.sign * (1 if np.ravel(action)[0] > 0 else -1)), True


def learn_sign(agent, name, steps=400, settings=(), **kwargs):
    task = el.Task(OffsetSign, name, kwargs=kwargs, input_names=["sign", "constant"])
    settings = create_method_settings(
        "grow", grow={"fold": False, "shortlist": 8}, **dict(settings)
    )
    return agent.learn(task, steps, settings)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("kwargs", [{"offset": 40.0}, {"constant": 300.0}])
def test_a_copy_works_at_once_on_features_far_outside_its_range(kwargs):
    agent = create_agent("grow")
    learn_sign(agent, "source")
    stage = learn_sign(agent, "shifted", settings={"learning_rate": 0}, **kwargs)
    assert stage.notes["started_from"] == "source"
    # The second trial is that of the copy without centring.
    assert len(stage.notes["trials"]) == 2
    assert agent.evaluate("shifted").mean == 1


def test_a_copy_keeps_statistics_that_fit():
    agent = create_agent("grow")
    learn_sign(agent, "source")
    stage = learn_sign(agent, "near", settings={"learning_rate": 0}, offset=0.2)
    assert len(stage.notes["trials"]) == 1
    source, near = (agent.policy(name).values(np.float32([1, 0])) for name in agent.tasks)
    assert near.tolist() == source.tolist()


@pytest.mark.slow
def test_tied_candidates_play_two_further_rounds(monkeypatch):
    agent, step_counts = create_agent("grow"), []
    learn_sign(agent, "source")
    for name in "abcd":
        learn_sign(agent, name, 200, {"steps_per_update": 10_000, "envs": 8})
    play = RolloutRunner.play
    monkeypatch.setattr(
        RolloutRunner,
        "play",
        lambda self, path, steps, *args, **kwargs: (
            step_counts.append(steps) or play(self, path, steps, *args, **kwargs)
        ),
    )
    learn_sign(agent, "new", 400)
    # A trial has 40 steps. The five share two trials, and each further round takes half of one.
    assert step_counts == [40, *[16] * 5, *[5] * 4, *[10] * 2]


def test_random_linear_policies_do_not_replace_a_copy_with_critics():
    agent, settings = create_agent("grow"), create_method_settings("grow", store_critics=True)
    del settings["clues"], settings["epsilon_start"], settings["epsilon_end"]
    tasks = [el.Task(OffsetSign, name, kwargs={"is_continuous": True}) for name in "ab"]
    assert agent.learn(tasks[0], 24, settings).settings["clues"] == 4
    assert agent.learn(tasks[1], 24, settings, start_from="a").settings["clues"] == 0


class ScaledSign(OffsetSign):
    def __init__(self, scale=0.0):
        super().__init__()
        self.scale = scale

    def compute_outcome(self, action):
        return self.scale * super().compute_outcome(action)[0], True


@pytest.mark.parametrize(("source_env", "expected"), [(ScaledSign, "source"), (OffsetSign, None)])
def test_without_any_reward_in_the_trials_only_a_source_on_the_same_env_is_copied(
    source_env, expected
):
    agent, settings = create_agent("grow"), create_method_settings("grow", grow={"fold": False})
    kwargs = {"scale": 1.0} if source_env is ScaledSign else {}
    agent.learn(el.Task(source_env, "source", kwargs=kwargs), 100, settings)
    notes = agent.learn(el.Task(ScaledSign, "sparse"), 100, settings).notes
    assert (notes["random_score"], notes["trials"]) == (0, [["source", 0]])
    assert notes.get("started_from") == expected
