# N-step Q-learning balances CartPole, and stops once 20 evaluation episodes in a row last the full 500 steps.
env: {type: Gym, level: CartPole-v1, num_envs: 16, normalize_observation: true}
agent:
  type: NStepQ
  learning_rate: {from: 1e-3, to: 0}
  rollout_steps_per_env: 16
  epochs: 2
  batch_size: 64
  updates_per_target_copy: 16
network: {hidden: [64, 64], layer_norm: true}
exploration: {type: EGreedy, epsilon: {from: 1, to: 0.05, steps: 30_000}}
schedule: {total_steps: 200_000, evaluate_every: 10_000, evaluation_episodes: 20, stop_at_return: 500}
expect: {min_return: 475}
