"""The time that a workload's environment steps and matrix products take, with nothing around them.

Usage: python -m benchmarks.speed.floor RESOLVED_JSON UPDATES. Prints both as JSON.
"""

import itertools
import json
import statistics
import sys
import time
import timeit

import gymnasium
import numpy as np
from threadpoolctl import threadpool_limits

SAMPLED_STEPS = 5000
# The Nature CNN on 84 x 84 x 4, each layer as one product: rows for an image, inputs, outputs.
NATURE = [(20 * 20, 8 * 8 * 4, 32), (9 * 9, 4 * 4 * 32, 64), (7 * 7, 3 * 3 * 64, 64)]


def make_env(settings):
    if settings["batched"]:
        return gymnasium.make_vec(settings["level"], settings["num_envs"], "vector_entry_point")
    if settings["type"] == "Atari":
        return gymnasium.make(f"ale_py:{settings['level']}", frameskip=settings["frame_skip"], obs_type="ram")
    return gymnasium.make(settings["level"], disable_env_checker=True)


def step_seconds(env):
    env.reset(seed=0)
    copies = getattr(env, "num_envs", 0)  # a vector environment resets its own copies
    actions = [env.action_space.sample() for _ in range(SAMPLED_STEPS)]
    started = time.perf_counter()
    for action in actions:
        endings = env.step(action)[2:4]
        if not copies and any(endings):
            env.reset()
    return (time.perf_counter() - started) / SAMPLED_STEPS / (copies or 1)


def product_seconds(rows, inner, columns):
    """The time of one matrix product with NumPy's BLAS, at the faster thread count."""
    left, right = np.ones((rows, inner), np.float32), np.ones((inner, columns), np.float32)
    result, times = left @ right, []
    for threads in (1, 2):
        with threadpool_limits(threads):
            times.append(
                statistics.median(timeit.repeat(lambda: left.dot(right, result), number=2, repeat=9))
            )
    return min(times) / 2


def forward(layers, batch):
    return sum(product_seconds(rows * batch, inputs, outputs) for rows, inputs, outputs in layers)


def backward(layers, batch, *, to_weights=True):
    seconds = sum(product_seconds(rows * batch, outputs, inputs) for rows, inputs, outputs in layers[1:])
    if to_weights:
        seconds += sum(product_seconds(inputs, rows * batch, outputs) for rows, inputs, outputs in layers)
    return seconds


def products(preset, env, updates):
    agent, network, copies = preset["agent"], preset["network"], preset["env"]["num_envs"]
    batch, actions = (
        agent["batch_size"],
        gymnasium.spaces.flatdim(getattr(env, "single_action_space", env.action_space)),
    )
    seen = gymnasium.spaces.flatdim(getattr(env, "single_observation_space", env.observation_space))

    def dense(inputs, outputs):
        return [(1, *pair) for pair in itertools.pairwise([inputs, *network["hidden"], outputs])]

    def learned(layers):
        return forward(layers, batch) + backward(layers, batch)

    if network["torso"] == "nature":
        actor = NATURE + dense(7 * 7 * 64, actions + 1)
        update = learned(actor)
    elif agent["type"] == "PPO":
        actor = dense(seen, actions)
        update = learned(actor) + learned(dense(seen, 1))
    elif agent["type"] == "DQN":
        actor = dense(seen, actions)
        update = forward(actor, batch) + learned(actor)
    else:
        actor, critic = dense(seen, 2 * actions), dense(seen + actions, 1)
        # Each critic gives a target, learns, and passes the actor's gradient back.
        each_critic = 2 * forward(critic, batch) + learned(critic) + backward(critic, batch, to_weights=False)
        update = forward(actor, batch) + learned(actor) + 2 * each_critic
    return updates * update + preset["schedule"]["total_steps"] / copies * forward(actor, copies)


def main():
    preset, updates = json.loads(sys.argv[1]), int(sys.argv[2])
    env = make_env(preset["env"])
    environment = preset["schedule"]["total_steps"] * step_seconds(env)
    print(json.dumps({"environment": environment, "products": products(preset, env, updates)}))


if __name__ == "__main__":
    main()
