# Bootstrapped DQN balances CartPole, and stops once 20 evaluation episodes show it.
env: {type: Gym, level: CartPole-v1}
agent:
  type: BootstrappedDQN
  learning_rate: 1e-3
  n_step: 10
  train_every: 128
  updates_per_train: 32
network: {hidden: [64, 64], layer_norm: true}
exploration: {type: Bootstrapped, epsilon: 0.05}
schedule: {total_steps: 80_000, evaluate_every: 2500, evaluation_episodes: 20, stop_at_return: 495}
expect: {min_return: 475}
