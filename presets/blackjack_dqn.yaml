# DQN plays Blackjack. The best play loses about 0.04 a hand, and random play 0.4.
env: {type: Gym, level: Blackjack-v1}
agent:
  type: DQN
  learning_rate: {from: 1e-3, to: 0}
  discount: 1
  batch_size: 256
  train_every: 128
  updates_per_train: 8
  updates_per_target_copy: 64
network: {hidden: [64]}
exploration:
  epsilon: 0.5
schedule: {total_steps: 50_000, evaluate_every: 0, evaluation_episodes: 10_000}
expect: {min_return: -0.08}
