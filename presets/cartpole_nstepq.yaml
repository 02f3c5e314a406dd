# N-step Q-learning balances CartPole, and stops once 20 evaluation episodes in a row last the full 500 steps.
env: {type: Gym, level: CartPole-v1, num_envs: 4, normalize_observation: true}
agent:
  type: NStepQ
  learning_rate: {from: 4e-3, to: 0}
  discount: 0.995
  rollout_steps_per_env: 32
  updates_per_target_copy: 10
network: {hidden: [64, 64], layer_norm: true}
exploration: {type: EGreedy, epsilon: {from: 1, to: 0.05, steps: 30_000}}
schedule: {total_steps: 200_000, evaluate_every: 10_000, evaluation_episodes: 20, stop_at_return: 500}
expect: {min_return: 475}
