# TD3 swings Pendulum up.
env: {type: Gym, level: Pendulum-v1}
agent:
  type: TD3
  learning_rate: 2e-3
  discount: 0.98
  batch_size: 128
  train_every: 8
  updates_per_train: 8
  target_update_rate: 0.04
network: {hidden: [64, 64]}
exploration: {type: AdditiveNoise, std: 0.2}
# The return depends much on where the pendulum starts, hence the many episodes.
schedule: {total_steps: 10_000, heatup_steps: 500, evaluate_every: 0, evaluation_episodes: 100}
expect: {min_return: -200}
