# TQC swings Pendulum up.
env: {type: Gym, level: Pendulum-v1}
agent:
  type: TQC
  learning_rate: 2e-3
  discount: 0.98
  batch_size: 64
  train_every: 8
  updates_per_train: 8
  target_update_rate: 0.02
  initial_temperature: 0.2
  quantiles: 15
  dropped_quantiles_per_critic: 1
network: {hidden: [64, 64]}
# The return depends much on where the pendulum starts, hence the many episodes.
schedule: {total_steps: 6_000, heatup_steps: 500, evaluate_every: 0, evaluation_episodes: 100}
expect: {min_return: -200}
