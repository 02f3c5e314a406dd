"""Agents that learn a policy from fresh rollouts."""

AGENTS = {
    "PPO": "ppo:PPOAgent",
}
ALIASES = {"ClippedPPO": "PPO"}
