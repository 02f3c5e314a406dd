# REINFORCE balances CartPole.
env: {type: Gym, level: CartPole-v1, num_envs: 4}
agent:
  type: PolicyGradient
  learning_rate: {from: 5e-3, to: 0}
  rollout_steps_per_env: 256
schedule: {total_steps: 100_000, evaluate_every: 0, evaluation_episodes: 20}
expect: {min_return: 475}
