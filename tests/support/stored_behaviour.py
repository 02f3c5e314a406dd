"""What is recorded beside a stored run, and later compared."""

import contextlib

import gymnasium
import numpy as np
from running import make_agent, weights


def behaviour_of(run):
    """Sampled actions show a change in the policy's probabilities that greedy ones would hide."""
    agent = make_agent(None, run_dir=run, evaluate=True)
    with contextlib.closing(agent.env):
        return {
            "returns": agent.evaluate(3).returns,
            "stochastic_returns": agent.evaluate(3, deterministic=False).returns,
        }


def some_weights(run):
    named = sorted(weights(run).items())
    kernels = [array.ravel() for name, array in named if "kernel" in name and "optimizer" not in name]
    flat = np.concatenate(kernels)
    return flat[:: max(len(flat) // 100, 1)]


def returns_of(policy, level):
    env, returns = gymnasium.make(level), []
    for seed in range(3):
        observation, _ = env.reset(seed=seed)
        policy.reset()
        total, over = 0.0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            total, over = total + float(reward), terminated or truncated
        returns.append(total)
    return returns
