# PPO with random network distillation finds the only reward, at the end of a chain of 30. The best return is 10.
env:
  level: coachlite.environments.tasks:Chain
  kwargs: {length: 30, lure: 0}
  num_envs: 4
agent:
  type: PPO
  learning_rate: 1e-3
  discount: 0.95
  rollout_steps_per_env: 64
  batch_size: 64
  epochs: 4
network: {hidden: [64]}
exploration:
  distillation: {weight: 1}
schedule: {total_steps: 25_000, evaluate_every: 0, evaluation_episodes: 1}
expect: {min_return: 10}
