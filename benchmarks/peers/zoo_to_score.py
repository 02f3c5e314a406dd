"""Trains one of RL Zoo's agents with its tuned settings until it passes a test, in the peers' environment.

Usage: python zoo_to_score.py JSON, with the keys that `main` takes. Prints the outcome as JSON.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time

STARTED = time.perf_counter()

import torch  # noqa: E402
from rl_zoo3.exp_manager import ExperimentManager  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import sync_envs_normalization  # noqa: E402


class Over(Exception):
    """Raised to end training, since not every agent stops when a callback asks it to."""


class StoppingTest(BaseCallback):
    def __init__(self, make_env, score, every, episodes, give_up_after):
        super().__init__()
        self.make_env, self.env = make_env, None
        self.score, self.every, self.episodes, self.give_up_after = score, every, episodes, give_up_after
        self.due, self.seconds, self.passed = every, 0.0, False

    def _on_step(self):
        now = time.perf_counter()
        if self.num_timesteps >= self.due:
            self.due = (self.num_timesteps // self.every + 1) * self.every
            self.env = self.env or self.make_env()
            if self.model.get_vec_normalize_env():
                sync_envs_normalization(self.training_env, self.env)
            self.passed = evaluate_policy(self.model, self.env, self.episodes)[0] >= self.score
            self.seconds += time.perf_counter() - now
        if self.passed or now - STARTED - self.seconds > self.give_up_after:
            raise Over
        return True


def main(agent, level, seed, threads, **test_settings):
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(sys.stderr):
        zoo = ExperimentManager(argparse.Namespace(), agent, level, logs, eval_freq=0, seed=seed, verbose=0)
        model, _ = zoo.setup_experiment()
        test = StoppingTest(
            lambda: zoo.create_envs(test_settings["episodes"], eval_env=True, no_log=True), **test_settings
        )
        with contextlib.suppress(Over):
            model.learn(zoo.n_timesteps, callback=test)
    print(json.dumps({"passed": bool(test.passed), "steps": model.num_timesteps, "testing": test.seconds}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
