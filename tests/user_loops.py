"""A user's own training loop around `create_trainer`, with quick settings."""

from helpers import create_quick_settings


def create_trainer(agent, env, steps=60, name="robot", settings=None, **arguments):
    settings = create_quick_settings(envs=1, **settings or {})
    spaces = env.observation_space, env.action_space
    return agent.create_trainer(name, *spaces, steps, settings, **arguments)


def run_steps(trainer, env, step_count=None, seed=0):
    """Start an episode, and take `step_count` steps or the whole budget. Return the rewards."""
    trainer.abort_episode()
    (observation, info), rewards = env.reset(seed=seed), []
    while trainer.is_learning if step_count is None else len(rewards) < step_count:
        action = trainer.select_action(observation, info.get("action_mask"))
        observation, reward, terminated, truncated, info = env.step(action)
        trainer.record_step(observation, reward, terminated, truncated, info)
        rewards.append(reward)
        if terminated or truncated:
            observation, info = env.reset()
    return rewards


def train_in_loop(agent, env, steps=60, name="robot", settings=None, **arguments):
    trainer = create_trainer(agent, env, steps, name, settings, **arguments)
    run_steps(trainer, env)
    return trainer.finish()
