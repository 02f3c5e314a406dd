# Dueling Double DQN swings Acrobot up.
env: {type: Gym, level: Acrobot-v1, num_envs: 4}
agent:
  type: DDQN
  learning_rate: {from: 2e-3, to: 0}
  discount: 0.98
  n_step: 3
  batch_size: 128
  train_every: 128
  updates_per_train: 64
  updates_per_target_copy: 128
network: {hidden: [64, 64], dueling: true}
exploration: {type: EGreedy, epsilon: {from: 1, to: 0.02, steps: 12_000}}
schedule: {total_steps: 99_968, evaluate_every: 0, evaluation_episodes: 100}
expect: {min_return: -84}
