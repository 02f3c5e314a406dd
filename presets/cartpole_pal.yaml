# PAL balances CartPole, and stops once 20 evaluation episodes in a row last the full 500 steps.
env: {type: Gym, level: CartPole-v1, normalize_observation: true}
agent:
  type: PAL
  learning_rate: {from: 2e-3, to: 0}
  discount: 0.995
  n_step: 16  # long enough to see the cart drifting off the track
  train_every: 128
  updates_per_train: 32
  updates_per_target_copy: 64
network: {hidden: [64, 64]}
exploration: {type: EGreedy, epsilon: {from: 1, to: 0.05, steps: 8000}}
schedule: {total_steps: 100_000, evaluate_every: 5000, evaluation_episodes: 20, stop_at_return: 500}
expect: {min_return: 475}
