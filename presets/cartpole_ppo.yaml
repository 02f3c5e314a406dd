# PPO balances CartPole.
env: {type: Gym, level: CartPole-v1, num_envs: 8}
agent:
  type: PPO
  learning_rate: {from: 1e-3, to: 0}
  clip_range: {from: 0.2, to: 0}
  discount: 0.98
  gae_lambda: 0.8
  rollout_steps_per_env: 32
  batch_size: 256
  epochs: 20
schedule: {total_steps: 50_000, evaluate_every: 25_000}
expect: {min_return: 475}
