"""Observation statistics follow a task's first stage, and are frozen after it."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import create_agent, create_quick_settings, create_trained_agent, learn_task
from probes import ClassificationEnv, Probe

import everlearn as el
from everlearn.core.formats import Input
from everlearn.policies.normalization import create_normalizer
from everlearn.policies.running_moments import RunningMoments


class LateSensor(Probe):
    """It rewards the sign of a sensor that reads `idle_scale` times its value for 250 steps."""

    observation_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, idle_scale):
        self.idle_scale, self.observation_count = idle_scale, 0

    def observe(self):
        self.observation_count += 1
        self.reading = self.np_random.normal()
        scale = self.idle_scale if self.observation_count < 250 else 1
        return np.float32([1_000 * scale * self.reading])

    def compute_outcome(self, action):
        return float(action == (self.reading > 0)), False


def compute_moments(values):
    moments = RunningMoments(seed_count=1, feature_count=1)
    for batch in np.split(values, 10):
        moments.add_batch(batch[:, None])
        moments.merge_pending()
    return moments.mean.item(), moments.variance.item()


def get_normalizer_gain(agent):
    return agent._registry.records["task"].preprocessor.scalers[0].gain.item()


def test_running_moments_equal_those_of_all_values():
    values = 1e9 + np.random.default_rng(0).normal(size=1_000) + np.linspace(0, 5, 1_000)
    assert compute_moments(values) == pytest.approx((values.mean(), values.var()), rel=1e-6)


def test_a_constant_has_no_variance():
    assert compute_moments(np.full(1_000, 0.1)) == (0.1, 0)


def test_a_spike_hardly_changes_the_variance():
    values = np.random.default_rng(0).normal(size=1_000)
    values[500] = 1e30
    assert compute_moments(values)[1] == pytest.approx(1, abs=0.2)


@pytest.mark.sampled(stride=2)
@pytest.mark.parametrize("idle_scale", [0.0, 1e-9])
def test_each_seed_scales_a_late_sensor_by_its_later_readings(idle_scale):
    agents = [create_agent(seed=seed) for seed in range(2)]
    task = el.Task(LateSensor, "task", kwargs={"idle_scale": idle_scale})
    el.learn_together(agents, task, 1_400, create_quick_settings(gamma=0, steps_per_update=8))
    for agent in agents:
        assert 1 / 3_000 < get_normalizer_gain(agent) < 1 / 1_500
        assert [agent.policy(task)(np.float32([x])) for x in (-500, 500)] == [0, 1]


def test_a_feature_that_stays_near_its_warm_up_scale_keeps_its_statistics():
    task = el.Task(LateSensor, "task", kwargs={"idle_scale": 0.5})
    settings = {"steps_per_update": 50, "learning_starts": 200}
    gains = [
        get_normalizer_gain(create_trained_agent(task, 1_400, scaling_share=share, **settings))
        for share in (0, 0.8)
    ]
    assert gains[0] == gains[1]


def test_the_small_warm_up_mean_of_a_signed_feature_is_not_subtracted():
    entry = Input("x", "vector", (3,), "float32", (3,), low=(None, None, 0), high=(None,) * 3)
    normalizer = create_normalizer(entry, fitted=True, use_fourier_features=False)
    normalizer.fit_statistics(np.float32([[-0.5, 1, 0], [-0.5, 1, 0], [-0.5, 1, 0], [3.5, 5, 4]]))
    assert normalizer.get_raw_mean().tolist() == [0, 2, 1]


def test_a_revisit_keeps_the_scaling():
    task = el.Task(LateSensor, "task", kwargs={"idle_scale": 1e-3})
    agent = create_trained_agent(task, 400, steps_per_update=50, learning_starts=200)
    gain = get_normalizer_gain(agent)
    learn_task(agent, task, 1_000, steps_per_update=50)
    assert get_normalizer_gain(agent) == gain


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(-np.inf, np.inf, (10, 12)), "vector"),
        (Box(0, 1e6, (200, 20)), "vector"),
        (Box(np.zeros((10, 10), "f"), np.tile(np.float32([1, 0.01]), (10, 5))), "vector"),
        (Box(0, 1, (10, 10)), "image"),
        (Box(0, 255, (10, 10), np.uint8), "image"),
        (Box(0, np.inf, (64, 64)), "image"),
    ],
)
def test_a_matrix_that_may_mix_units_is_read_as_a_vector(space, expected):
    task = el.Task(lambda: ClassificationEnv(space, np.zeros((2, *space.shape), space.dtype)))
    assert task.format.inputs[0].kind == expected


def test_short_consecutive_calls_adapt_the_scaling(monkeypatch):
    task = el.Task(LateSensor, "task", kwargs={"idle_scale": 1.0})
    settings = {"steps_per_update": 50, "continuation_megabytes": 1}
    agent = create_trained_agent(task, 400, **settings)
    gain, observe = get_normalizer_gain(agent), LateSensor.observe
    monkeypatch.setattr(LateSensor, "observe", lambda self: 100 * observe(self))
    for _ in range(2):
        learn_task(agent, task, 200, **settings)
    assert get_normalizer_gain(agent) < gain / 10
