"""Trains Stable-Baselines3's PPO through SuperSuit, with the task and settings of `simple_spread_ppo`.

Usage: python supersuit_spread.py SEED SECONDS EPISODES, in the peers' environment. Prints JSON.
"""

import json
import statistics
import sys
import time

STARTED = time.monotonic()

import numpy as np  # noqa: E402
import supersuit  # noqa: E402
import torch  # noqa: E402
from mpe2 import simple_spread_v4  # noqa: E402
from stable_baselines3 import PPO  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback  # noqa: E402
from stable_baselines3.common.utils import set_random_seed  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize  # noqa: E402

COPIES, AGENTS = 64, 3


def main(seed, seconds, episodes):
    def time_left():
        return max(1 - (time.monotonic() - STARTED) / seconds, 0)

    class Clock(BaseCallback):
        def _on_step(self):
            return time_left() > 0

    torch.set_num_threads(1)
    set_random_seed(seed)  # SuperSuit's vector environment takes no seed from PPO
    vector = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    vector = VecNormalize(
        supersuit.concat_vec_envs_v1(vector, COPIES, base_class="stable_baselines3"), gamma=0.85
    )
    model = PPO(
        "MlpPolicy",
        vector,
        learning_rate=lambda _: 2e-3 * time_left(),
        gamma=0.85,
        gae_lambda=0.8,
        ent_coef=0.04,
        n_steps=25,
        batch_size=600,
        n_epochs=8,
        policy_kwargs={"net_arch": [128, 128], "activation_fn": torch.nn.ReLU},
    ).learn(10**9, callback=Clock())
    env, returns = simple_spread_v4.parallel_env(), []
    for episode in range(episodes):
        observations, _ = env.reset(seed=episode)
        returns.append(0.0)
        while env.agents:
            seen = vector.normalize_obs(np.array([observations[agent] for agent in env.agents]))
            actions = model.predict(seen, deterministic=True)[0]
            observations, rewards, *_ = env.step(dict(zip(env.agents, actions, strict=True)))
            returns[-1] += statistics.fmean(rewards.values())
    print(json.dumps({"mean_return": statistics.fmean(returns), "steps": model.num_timesteps // AGENTS}))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
