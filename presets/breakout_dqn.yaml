# DQN on Breakout with the usual preprocessing, in 8 GB. Too long to confirm on two cores, so it has no expect.
env: {type: Atari, level: breakout}
agent:
  type: DQN
  learning_rate: 1e-4
  batch_size: 32
  train_every: 4
  updates_per_train: 1
  updates_per_target_copy: 2000
exploration: {epsilon: {from: 1, to: 0.01, steps: 1e6}}
memory: {capacity: 1e6}
schedule: {total_steps: 1e7, heatup_steps: 50_000, evaluation_episodes: 5}
