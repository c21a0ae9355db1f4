"""The default curve of a slow env."""

import pytest
from helpers import create_agent, create_method_settings
from probes import Corridor

import everlearn as el
from everlearn.envs.timing import EnvTiming

STEPS = 1_000


@pytest.fixture
def learn_curve(monkeypatch, actions_taken):
    """Return the digest, the curve's steps and its env steps, if a step takes `seconds`."""

    def learn_stage(seconds, method="scratch", **overrides):
        monkeypatch.setattr(EnvTiming, "exceeds_step_seconds", lambda _, limit: seconds > limit)
        settings = create_method_settings(method, steps_per_update=50)
        del settings["eval_every"]
        agent, task = create_agent(method), el.Task(Corridor, kwargs={"length": 12})
        actions_taken.clear()
        stage = agent.learn(task, STEPS, settings | overrides)
        assert {score for _, score in stage.curve} == {12}
        curve_steps = [step for step, _ in stage.curve]
        return agent.digest(task.name), curve_steps, len(actions_taken) - stage.steps

    return learn_stage


@pytest.mark.parametrize("arguments", [{}, {"envs": 1}, {"method": "grow"}], ids=str)
@pytest.mark.sampled(stride=4)
def test_a_slow_env_has_a_cheaper_curve_and_equal_weights(learn_curve, arguments):
    digest, steps, cost = learn_curve(0.01, **arguments)
    cheap_digest, cheap_steps, cheap_cost = learn_curve(1e-4, **arguments)
    assert digest == cheap_digest
    assert (len(cheap_steps) >= 11, cheap_cost >= 11 * 5 * 12) == (True, True)
    assert (steps[0], steps[-1], len(steps) > 2) == (0, STEPS, True)
    assert cost < 0.15 * STEPS


def test_explicit_settings_are_obeyed(learn_curve):
    assert learn_curve(0.01, eval_every=250)[1:] == ([0, 250, 500, 750, 1000], 5 * 5 * 12)
    assert learn_curve(0.01, eval_episodes=7)[1:] == ([0, STEPS], 2 * 7 * 12)
