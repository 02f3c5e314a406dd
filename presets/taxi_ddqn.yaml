# Double DQN drives the Taxi, within its action mask. The best policy earns about 8.
env: {type: Gym, level: Taxi-v4}
agent:
  type: DDQN
  learning_rate: {from: 3e-3, to: 3e-4}
  discount: 0.95
  batch_size: 128
  train_every: 128
  updates_per_train: 16
  updates_per_target_copy: 32
network: {hidden: [64]}
exploration:
  epsilon: {from: 1, to: 0.1, steps: 30_000}
memory: {capacity: 50_000}
schedule: {total_steps: 60_000, evaluate_every: 0, evaluation_episodes: 100}
expect: {min_return: 7}
