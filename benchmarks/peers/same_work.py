"""Trains Stable-Baselines3 or SBX with a resolved coachlite preset's settings, in the peers' environment.

Usage: python same_work.py sb3|sbx THREADS RESOLVED_JSON [trial]. Prints what was done as JSON.
A trial trains twice and times the second, which has nothing left to compile.
"""

import json
import math
import os
import sys
import time

import gymnasium
import numpy as np

PEER, THREADS = sys.argv[1], int(sys.argv[2])
if PEER == "sbx":  # JAX takes a thread for each core that it may use
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    import flax.linen
    import sbx as library

    ACTIVATIONS = {"relu": flax.linen.relu, "tanh": flax.linen.tanh}
else:
    import stable_baselines3 as library
    import torch

    torch.set_num_threads(THREADS)
    ACTIVATIONS = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}

from stable_baselines3.common.env_util import make_atari_env, make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack  # noqa: E402


def rate(value):
    if not isinstance(value, dict):
        return value
    return lambda remaining: value["to"] + max(remaining, 0) * (value["from"] - value["to"])


class Batched(VecEnv):
    """A minimal adapter. The peer also learns from steps that only reset, since filtering would slow it."""

    def __init__(self, level, copies, seed):
        self.env, self.first_seed = gymnasium.make_vec(level, copies, "vector_entry_point"), seed
        super().__init__(copies, self.env.single_observation_space, self.env.single_action_space)
        self.infos = [{} for _ in range(copies)]

    def reset(self):
        return self.env.reset(seed=self.first_seed)[0]

    def step_async(self, actions):
        self.actions = np.asarray(actions)

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.env.step(self.actions)
        return observations, rewards, terminated | truncated, self.infos

    def get_attr(self, name, indices=None):
        return [getattr(self.env, name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def close(self):
        self.env.close()

    set_attr = env_method = None


def make_env(preset, copies):
    env = preset["env"]
    if env["batched"] and copies > 1:
        return Batched(env["level"], copies, preset["seed"])
    if env["type"] != "Atari":
        return make_vec_env(env["level"], copies, seed=preset["seed"])
    # The wrapper skips the frames, so the emulator must not.
    emulator = {"frameskip": 1, "repeat_action_probability": env["sticky_actions"]}
    games = make_atari_env(f"ale_py:{env['level']}", copies, seed=preset["seed"], env_kwargs=emulator)
    return VecFrameStack(games, env["filters"]["frame_stack"])


def make_model(preset):
    agent, network, schedule = preset["agent"], preset["network"], preset["schedule"]
    shared = {
        "policy": "MlpPolicy",
        "env": make_env(preset, preset["env"]["num_envs"]),
        "seed": preset["seed"],
        "device": "cpu",
        "learning_rate": rate(agent["learning_rate"]),
        "gamma": agent["discount"],
        "batch_size": agent["batch_size"],
        "policy_kwargs": {"net_arch": network["hidden"], "activation_fn": ACTIVATIONS[network["activation"]]},
    }
    if network["torso"] == "nature":
        (features,) = network["hidden"]
        shared |= {
            "policy": "CnnPolicy",
            "policy_kwargs": {"features_extractor_kwargs": {"features_dim": features}},
        }
    if agent["type"] == "PPO":
        return library.PPO(
            **shared,
            n_steps=agent["rollout_steps_per_env"],
            n_epochs=agent["epochs"],
            gae_lambda=agent["gae_lambda"],
            clip_range=rate(agent["clip_range"]),
            ent_coef=agent["entropy_weight"],
            vf_coef=agent["value_weight"],
            max_grad_norm=agent["max_gradient_norm"],
        )
    shared |= {
        "buffer_size": preset["memory"]["capacity"],
        "learning_starts": schedule["heatup_steps"],
        "train_freq": agent["train_every"],
        "gradient_steps": agent["updates_per_train"],
    }
    if agent["type"] == "SAC":
        return library.SAC(**shared, tau=agent["target_update_rate"])
    if PEER == "sb3":  # SBX's DQN cannot clip gradients
        shared["max_grad_norm"] = agent["max_gradient_norm"]
    epsilon = preset["exploration"]["epsilon"]
    return library.DQN(
        **shared,
        # The peers count this in steps.
        target_update_interval=agent["updates_per_target_copy"]
        * agent["train_every"]
        // agent["updates_per_train"],
        exploration_initial_eps=epsilon["from"],
        exploration_final_eps=epsilon["to"],
        exploration_fraction=epsilon["steps"] / schedule["total_steps"],
    )


def main():
    preset, is_trial = json.loads(sys.argv[3]), sys.argv[4:] == ["trial"]
    schedule, model = preset["schedule"], make_model(preset)
    if is_trial:
        model.learn(schedule["total_steps"])
    started = time.perf_counter()
    model.learn(schedule["total_steps"], reset_num_timesteps=not is_trial)
    result = {"steps": model.num_timesteps, "updates": model._n_updates}
    if isinstance(model, library.PPO):  # PPO counts epochs, not minibatches
        result["updates"] *= math.ceil(model.n_steps * model.n_envs / model.batch_size)
    if not is_trial:
        mean_return, _ = evaluate_policy(model, make_env(preset, 1), schedule["evaluation_episodes"])
        result["mean_return"] = float(mean_return)
    print(json.dumps(result | {"wall_time": time.perf_counter() - started}))


if __name__ == "__main__":
    main()
