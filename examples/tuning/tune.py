"""Optuna searches for settings on Acrobot, and prunes the trials whose learning curve lags.

python examples/tuning/tune.py

It needs optuna.
"""

import optuna

import everlearn as el

TASK = el.Task("Acrobot-v1")
CURVE_POINT_COUNT = 5


class PruningCallback(el.Callback):
    """Reports the learning curve to `trial`, and ends the stage if the pruner rejects it."""

    def __init__(self, trial, steps):
        self.is_pruned = False
        self._trial = trial
        self._steps = steps

    def handle_evaluation(self, step_count, mean_return, index):
        # The first point precedes learning, and pruning at the last would save nothing.
        if 0 < step_count < self._steps and not self.is_pruned:
            self._trial.report(mean_return, step_count)
            if self._trial.should_prune():
                self.is_pruned = True
                raise el.StopLearning


def run_trial(trial, steps):
    """Train an agent with the trial's settings, and return its mean return."""
    settings = {
        "learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        "gamma": trial.suggest_categorical("gamma", [0.9, 0.99, 0.997]),
        "batch_size": trial.suggest_categorical("batch_size", [32, 64, 128]),
        "eval_every": steps // CURVE_POINT_COUNT,  # The pruner compares trials at equal steps.
    }
    agent, pruning = el.Agent(seed=trial.number), PruningCallback(trial, steps)
    stage = agent.learn(TASK, steps, settings, callbacks=[pruning])
    trial.set_user_attr("steps", stage.steps)
    if pruning.is_pruned:
        raise optuna.TrialPruned
    # Other episodes than the curve's, which the pruner has already selected on.
    return agent.evaluate(stage.task, episodes=10, seed=1_000).mean


def main(trial_count=15, steps=10_000, startup_trial_count=3):
    """Run the search. The first `startup_trial_count` trials are never pruned."""
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=startup_trial_count),
    )
    # A trial that diverges raises RunError. It counts as failed, and the search continues.
    study.optimize(lambda trial: run_trial(trial, steps), trial_count, catch=[el.RunError])
    print(f"Mean return {study.best_value:.1f} with {study.best_params}")
    return study


if __name__ == "__main__":
    main()
