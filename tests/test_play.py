import sys

import av
import gymnasium as gym
import numpy as np
import pygame
import pytest
from helpers import create_trained_agent
from probes import Drift, Endless, Faulty

import everlearn as el
from everlearn.agent import playback
from everlearn.agent.playback import play
from everlearn.core.errors import UsageWarning


class Painted(Endless):
    """Takes no render_mode, never ends, and renders a red frame with odd dimensions."""

    def render(self):
        return np.full((5, 7, 3), (255, 0, 0), np.uint8)


class MaskedDrift(Drift):
    """Renders only with render_mode, and allows only one action on every other step."""

    def __init__(self, render_mode=None):
        self.can_render = render_mode == "rgb_array"

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": [1, 1]}

    def step(self, action):
        assert action == 1 or self.step_count % 2 == 0
        return *super().step(action)[:-1], {"action_mask": [self.step_count % 2 == 0, 1]}

    def render(self):
        return np.zeros((8, 8)) if self.can_render else None


pytestmark = pytest.mark.filterwarnings("ignore:.*will learn nothing")
PAINTED = el.Task(Painted, "painted", max_episode_steps=3)


def read_frames(path):
    with av.open(path) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


@pytest.mark.parametrize(
    "task",
    [
        el.Task("CartPole-v1", max_episode_steps=6, hide=[1], memory="reservoir"),
        el.Task("MinAtar/Breakout-v1", max_episode_steps=6),
        el.Task("ALE/Pong-v5", observe="ram", max_episode_steps=6),
        el.Task(lambda: gym.make("CartPole-v1"), max_episode_steps=6),
    ],
    ids=["classic control", "minatar", "atari", "factory without render_mode"],
)
def test_a_video_shows_every_step(task, tmp_path):
    scores = play(create_trained_agent(task, 4, envs=1), task, tmp_path / "new" / "video.mp4")
    frames = read_frames(tmp_path / "new" / "video.mp4")
    assert len(frames) == 1 + scores.lengths[0] == 7
    assert max(frames[0].shape) >= 400
    assert np.ptp(frames[0]) > 100
    assert not np.array_equal(frames[0], frames[-1])


def test_it_plays_the_episodes_of_evaluate_with_memory_rewards_and_masks(tmp_path):
    task = el.Task(MaskedDrift, memory="reservoir", action_mask=True)
    agent = create_trained_agent(task, reservoir={"sees_reward": True})
    assert play(agent, task, tmp_path / "a.mp4", episodes=3, seed=5) == agent.evaluate(task, 3, 5)


@pytest.mark.parametrize("name", ["a.MP4", "a.webm", "a.gif"])
def test_every_video_format_keeps_the_colours(name, tmp_path):
    play(create_trained_agent(PAINTED, 4), PAINTED, tmp_path / name)
    np.testing.assert_allclose(read_frames(tmp_path / name)[-1][9, 9], (255, 0, 0), atol=8)


def test_an_endless_env_is_truncated(tmp_path, monkeypatch):
    monkeypatch.setattr(playback, "DEFAULT_STEP_LIMIT", 9)
    agent = create_trained_agent(el.Task(Painted), 4)
    with pytest.warns(UsageWarning, match="--max-steps"):
        assert play(agent, "Painted", tmp_path / "a.mp4").lengths == [9]
    assert play(agent, "Painted", tmp_path / "a.mp4", max_steps=12).lengths == [12]


def test_a_failure_names_its_cause_and_leaves_no_file(tmp_path):
    class Breaking(Faulty, Painted):
        pass

    with pytest.raises(el.UsageError, match=r"cannot be shown.*render\(\) must return"):
        play(create_trained_agent(el.Task(Drift), 4), "Drift", tmp_path / "a.mp4")
    agent = create_trained_agent(el.Task(Breaking, kwargs={"after": 4}), 4)
    with pytest.raises(el.RunError, match="the probe broke"):
        play(agent, "Breaking", tmp_path / "a.mp4", episodes=9)
    assert not list(tmp_path.iterdir())


def test_a_window_shows_the_env_until_it_is_closed(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    pixels = []

    def record_pixel_and_close():
        pixels.append(tuple(pygame.display.get_surface().get_at((9, 9)))[:3])
        if len(pixels) == 2:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(pygame.display, "flip", record_pixel_and_close)
    assert play(create_trained_agent(PAINTED, 4), PAINTED, episodes=5).lengths == [1]
    assert pixels == [(255, 0, 0)] * 2


def test_the_command_plays_and_gives_a_hint_for_each_usage_error(
    run_command, monkeypatch, tmp_path
):
    (tmp_path / "my_tasks.py").write_text(
        "import everlearn, gymnasium\n"
        "def make(): return gymnasium.make('CartPole-v1', max_episode_steps=3)\n"
        "POLE = everlearn.Task(make, 'pole')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from my_tasks import POLE

    agent = create_trained_agent(POLE, 4)
    agent.learn(el.Task("my_tasks:make", "named"), 4, {"eval_every": 0})
    agent.save("agent")
    named = ("play", "agent", "--task", "named", "--import", "my_tasks")
    assert run_command(*named, "--video", "a.mp4", "--episodes", 2).exit_code == 0
    assert len(read_frames("a.mp4")) == 8
    assert (
        run_command("play", "agent", "--task", "my_tasks:POLE", "--video", "b.mp4").exit_code == 0
    )

    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    monkeypatch.setattr(pygame.display, "init", lambda: None)
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "offscreen")
    monkeypatch.setitem(sys.modules, "av", None)
    for arguments, hint in [
        (named, "--video FILE"),
        (named[:4], "--import my_tasks"),
        ((*named, "--episodes", 0), "episodes"),
        ((*named, "--video", "a.txt"), ".mp4"),
        ((*named, "--video", "a.mp4"), 'pip install "everlearn[video]"'),
        (("play", "agent", "--task", "my_tasks:make.__name__"), "Unknown task"),
    ]:
        output = run_command(*arguments)
        assert output.exit_code == 2
        assert hint in output.stderr
