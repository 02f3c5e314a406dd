"""Recorded data for tests."""

import warnings

import minari
import numpy as np
from minari.data_collector import EpisodeBuffer


def stacked(values):
    if isinstance(values[0], dict):
        return {key: stacked([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(stacked(part) for part in zip(*values, strict=True))
    return np.array(values)


def random_episodes(env, count):
    """Each as Minari's fields, with a list for each."""
    env.action_space.seed(0)
    episodes = []
    for seed in range(count):
        observation, info = env.reset(seed=seed)
        observations, infos, steps = [observation], [info], []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample(*([info["action_mask"]] if "action_mask" in info else []))
            observation, reward, terminated, truncated, info = env.step(action)
            observations.append(observation)
            infos.append(info)
            steps.append((action, reward, terminated, truncated))
        fields = zip(
            ("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True
        )
        episodes.append({"observations": observations, "infos": infos} | {k: list(v) for k, v in fields})
    return episodes


def write_minari(name, env, episodes):
    """Through Minari's own writer, into the folder that MINARI_DATASETS_PATH names."""
    buffers = [
        EpisodeBuffer(**{key: stacked(values) for key, values in fields.items()}) for fields in episodes
    ]
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with warnings.catch_warnings(action="ignore"):
        return minari.create_dataset_from_buffers(name, buffers, **spaces, jpeg_encoding=False)
