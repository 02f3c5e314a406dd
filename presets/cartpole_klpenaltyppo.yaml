# PPO with an adaptive KL penalty balances CartPole.
env: {type: Gym, level: CartPole-v1, num_envs: 8}
agent:
  type: KLPenaltyPPO
  learning_rate: {from: 1e-3, to: 0}
  target_kl: 0.005
  discount: 0.98
  gae_lambda: 0.8
  rollout_steps_per_env: 32
  batch_size: 256
  epochs: 20
schedule: {total_steps: 50_000, evaluate_every: 0, evaluation_episodes: 20}
expect: {min_return: 475}
