# Double DQN crosses the slippery 4x4 FrozenLake. The best policy succeeds about 74% of the time.
env: {type: Gym, level: FrozenLake-v1}
agent:
  type: DDQN
  learning_rate: {from: 2e-3, to: 0}
  batch_size: 128
  train_every: 64
  updates_per_train: 16
  updates_per_target_copy: 64
network: {hidden: [32]}
exploration:
  epsilon: {from: 1, to: 0.1, steps: 20_000}
schedule: {total_steps: 50_000, evaluate_every: 0, evaluation_episodes: 500}
expect: {min_return: 0.65}
