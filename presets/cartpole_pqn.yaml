# PQN balances CartPole, and stops once 20 evaluation episodes in a row last the full 500 steps.
env: {type: Gym, level: CartPole-v1, num_envs: 16, normalize_observation: true}
agent:
  type: PQN
  learning_rate: {from: 1e-3, to: 0}
  q_lambda: 0.9
  rollout_steps_per_env: 32
  batch_size: 64
network: {hidden: [64, 64]}
exploration: {type: EGreedy, epsilon: {from: 1, to: 0.1, steps: 30_000}}
schedule: {total_steps: 200_000, evaluate_every: 10_000, evaluation_episodes: 20, stop_at_return: 500}
expect: {min_return: 475}
