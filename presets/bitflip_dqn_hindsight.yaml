# DQN with hindsight replay matches 15 bits to a goal. The best mean return is -6.5, and failure is -15.
env:
  level: coachlite.environments.tasks:BitFlip
  kwargs: {bits: 15}
agent:
  type: DQN
  learning_rate: 1e-3
  discount: 0.9
  batch_size: 128
  train_every: 64
  updates_per_train: 16
network: {hidden: [256], dueling: true}
exploration: {type: EGreedy, epsilon: 0.1}
memory: {type: Hindsight, capacity: 100_000}
schedule: {total_steps: 20_000, evaluate_every: 0, evaluation_episodes: 100}
expect: {min_return: -8}
