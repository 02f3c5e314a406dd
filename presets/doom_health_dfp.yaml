# DFP on Doom's health gathering, which it learns from its health alone. Needs the doom extra.
env:
  type: Doom
  level: health_gathering
  num_envs: 4
  kwargs: {screen_resolution: RES_160X120}
  filters: {resize: [45, 60]}
agent:
  type: DFP
  learning_rate: {from: 3e-4, to: 1e-5}
  offset_weights: [0, 0, 0, 0.5, 0.5, 1]
  train_every: 64
  updates_per_train: 4
exploration: {epsilon: {from: 1, to: 0.02, steps: 100_000}}
schedule: {total_steps: 1e6, evaluate_every: 20_000, evaluation_episodes: 5, stop_at_return: 2000}
expect: {min_return: 1500}
