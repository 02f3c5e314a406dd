# Rainbow balances CartPole, and stops once 20 evaluation episodes in a row last the full 500 steps.
env: {type: Gym, level: CartPole-v1, normalize_observation: true}
agent:
  type: Rainbow
  learning_rate: {from: 2e-3, to: 0}
  n_step: 10
  train_every: 128
  updates_per_train: 32
  updates_per_target_copy: 64
  v_min: 0
  v_max: 100  # a reward of 1 for ever, at a discount of 0.99
network: {hidden: [64, 64]}
schedule: {total_steps: 100_000, evaluate_every: 5000, evaluation_episodes: 20, stop_at_return: 500}
expect: {min_return: 475}
