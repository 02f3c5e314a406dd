"""Trains Stable-Baselines3 with the settings of a resolved coachlite preset. Runs in the peer's environment.

Usage: python sb3_train.py RESOLVED_JSON THREADS. Prints the steps, updates and final return as JSON.
"""

import json
import math
import sys
import time

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def rate(value):
    if not isinstance(value, dict):
        return value
    return lambda remaining: value["to"] + remaining * (value["from"] - value["to"])


def make_model(preset, env):
    agent, network, schedule = preset["agent"], preset["network"], preset["schedule"]
    activation = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}[network["activation"]]
    shared = {
        "policy": "MlpPolicy",
        "env": env,
        "seed": preset["seed"],
        "device": "cpu",
        "learning_rate": rate(agent["learning_rate"]),
        "gamma": agent["discount"],
        "batch_size": agent["batch_size"],
        "policy_kwargs": {"net_arch": network["hidden"], "activation_fn": activation},
    }
    if agent["type"] == "PPO":
        return sb3.PPO(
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
        return sb3.SAC(**shared, tau=agent["target_update_rate"])
    epsilon = preset["exploration"]["epsilon"]
    return sb3.DQN(
        **shared,
        # Stable-Baselines3 counts this in steps.
        target_update_interval=agent["updates_per_target_copy"]
        * agent["train_every"]
        // agent["updates_per_train"],
        exploration_initial_eps=epsilon["from"],
        exploration_final_eps=epsilon["to"],
        exploration_fraction=epsilon["steps"] / schedule["total_steps"],
        max_grad_norm=agent["max_gradient_norm"],
    )


def main():
    preset = json.loads(sys.argv[1])
    torch.set_num_threads(int(sys.argv[2]))
    level, schedule = preset["env"]["level"], preset["schedule"]
    model = make_model(preset, make_vec_env(level, preset["env"]["num_envs"], seed=preset["seed"]))
    started = time.perf_counter()
    model.learn(schedule["total_steps"])
    learning_seconds = time.perf_counter() - started
    mean_return, _ = evaluate_policy(
        model, make_vec_env(level, seed=preset["seed"]), schedule["evaluation_episodes"]
    )
    updates = model._n_updates
    if isinstance(model, sb3.PPO):  # which counts epochs
        updates *= math.ceil(model.n_steps * model.n_envs / model.batch_size)
    counts = {"steps": model.num_timesteps, "updates": updates}
    print(json.dumps(counts | {"mean_return": float(mean_return), "learning_seconds": learning_seconds}))


if __name__ == "__main__":
    main()
