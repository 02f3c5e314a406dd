"""Agents that learn a policy from fresh rollouts."""

AGENTS = {
    "PPO": "ppo:PPOAgent",
    "KLPenaltyPPO": "kl_penalty_ppo:KLPenaltyPPOAgent",
    "ActorCritic": "actor_critic:ActorCriticAgent",
    "PolicyGradient": "policy_gradient:PolicyGradientAgent",
}
ALIASES = {"ClippedPPO": "PPO", "A2C": "ActorCritic", "PolicyGradients": "PolicyGradient"}
