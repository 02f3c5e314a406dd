"""Exporting an untrained agent, and holding the file against the live policy."""

import os
from pathlib import Path

import numpy as np
from running import make_agent, tiny

from coachlite.environments.spaces.observations import scaled
from coachlite.experiments.export.formats import ONNX
from coachlite.experiments.export.write import write

FILE = Path("policy.onnx")


def scrambled(name="DQN", level="probes:Wander", **overrides):
    """An agent with weights and statistics as arbitrary as trained ones, which spares the training."""
    agent, rng = make_agent(tiny(name, level, **overrides)), np.random.default_rng(0)
    for network in agent.weights.networks().values():
        spread = 0.2 if network.flat.shape[0] < 20_000 else 0.01
        network.flat.assign_add(rng.normal(0, spread, network.flat.shape).astype(np.float32))
        for statistic in getattr(network, "statistics", {}).values():
            if statistic.dtype.is_floating:
                statistic.assign_add(rng.uniform(0, 0.5, statistic.shape).astype(np.float32))
        network.drop_snapshot()
    if agent.normalizer:
        seen = [agent.spaces.observations.encode(agent.env.reset(seed=seed)[0]) for seed in range(20)]
        agent.normalizer.update(scaled(np.array(seen)))
    return agent


def onnx_session(path=FILE):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime.InferenceSession(path)


def leaves(observation, name="observation"):
    if not isinstance(observation, dict | tuple):
        return {name: observation}
    items = observation.items() if isinstance(observation, dict) else enumerate(observation)
    return {path: leaf for key, item in items for path, leaf in leaves(item, f"{name}_{key}").items()}


def assert_plays_alike(agent, env=None, *, episodes=3):
    """Exports the agent and lets the file play. Returns its metadata and its actions."""
    metadata = write(agent, FILE, ONNX())
    session, policy, env, actions = onnx_session(), agent.current_policy(), env or agent.env, []
    ports = {port["name"]: port for port in metadata["inputs"]}
    for seed in range(episodes):
        (observation, info), is_over = env.reset(seed=seed), False
        state = np.zeros(ports["state"]["shape"]) if "state" in ports else None
        policy.reset()
        while not is_over:
            extras = {name: info[name] for name in ("action_mask", "measurements") if name in ports}
            given = leaves(observation) | extras | {"state": state}
            inputs = {name: np.array([given[name]], port["dtype"]) for name, port in ports.items()}
            action, *state = (batch[0] for batch in session.run(None, inputs))
            state = state[0] if state else None
            np.testing.assert_allclose(action, policy.act(observation, **extras), rtol=1e-5, atol=1e-5)
            action = np.asarray(action)
            assert env.action_space.contains(action)
            actions.append(action)
            observation, _, terminated, truncated, info = env.step(
                action if action.dtype.kind == "f" else action[()]
            )
            is_over = terminated or truncated
    return metadata, np.array(actions)
