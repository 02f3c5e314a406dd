"""The settings with which each agent's paper plays Atari, in steps of four frames."""

from coachlite.config.document import Sections, merge

_EXPLORING_STEPS = 1_000_000

_DQN: Sections = {
    "agent": {"updates_per_target_copy": 2500},
    "memory": {"capacity": 1_000_000},
    "schedule": {"heatup_steps": 50_000},
}
_C51 = merge(_DQN, {"agent": {"learning_rate": 2.5e-4, "adam_epsilon": 0.01 / 32, "v_min": -10, "v_max": 10}})
_RAINBOW = {"learning_rate": 6.25e-5, "adam_epsilon": 1.5e-4, "updates_per_target_copy": 2000}
_PPO: Sections = {
    "env": {"num_envs": 8},
    "agent": {
        "learning_rate": {"from": 2.5e-4, "to": 0},
        "rollout_steps_per_env": 128,
        "epochs": 3,
        "batch_size": 256,
        "value_weight": 1.0,
        "entropy_weight": 0.01,
    },
}
_PQN = {"learning_rate": 2.5e-4, "rollout_steps_per_env": 32, "epochs": 2, "batch_size": 128}

# For each agent: its sections, and the final epsilon if it explores by EGreedy.
_PAPERS: dict[str, tuple[Sections, float | None]] = {
    **dict.fromkeys(("DQN", "DDQN", "PAL", "MMC"), (_DQN, 0.1)),
    "BootstrappedDQN": (_DQN, None),
    "C51": (_C51, 0.01),
    "QRDQN": (
        merge(_DQN, {"agent": {"learning_rate": 5e-5, "adam_epsilon": 0.01 / 32, "quantiles": 200}}),
        0.01,
    ),
    "Rainbow": (merge(_C51, {"agent": _RAINBOW, "schedule": {"heatup_steps": 20_000}}), None),
    "NEC": ({"agent": {"n_step": 100, "updates_per_train": 16}, "memory": {"capacity": 100_000}}, None),
    "PQN": ({"env": {"num_envs": 32}, "agent": _PQN}, 0.001),
    "NStepQ": (
        {"env": {"num_envs": 16}, "agent": {"learning_rate": 7e-4, "updates_per_target_copy": 125}},
        0.1,
    ),
    "ActorCritic": (
        {"env": {"num_envs": 16}, "agent": {"learning_rate": 7e-4, "rollout_steps_per_env": 5}},
        None,
    ),
    "PPO": (merge(_PPO, {"agent": {"clip_range": {"from": 0.1, "to": 0}}}), None),
    "KLPenaltyPPO": (_PPO, None),
}


def atari_defaults(agent: str, total_steps: int) -> Sections:
    """In a short run, epsilon falls over half of the steps."""
    sections, epsilon = _PAPERS.get(agent, ({}, None))
    if epsilon is None:
        return dict(sections)
    steps = min(_EXPLORING_STEPS, max(total_steps // 2, 1))
    return sections | {"exploration": {"epsilon": {"from": 1, "to": epsilon, "steps": steps}}}
