"""Agents that act on action values."""

AGENTS = {
    "DQN": "dqn:DQNAgent",
    "DDQN": "ddqn:DDQNAgent",
}
ALIASES = {"DoubleDQN": "DDQN"}
