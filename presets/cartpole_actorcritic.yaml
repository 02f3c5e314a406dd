# Advantage actor-critic (A2C) balances CartPole.
env: {type: Gym, level: CartPole-v1, num_envs: 8, normalize_observation: true, normalize_reward: true}
agent:
  type: ActorCritic
  learning_rate: {from: 2e-3, to: 0}
  rollout_steps_per_env: 16
schedule: {total_steps: 100_000, evaluate_every: 0, evaluation_episodes: 20}
expect: {min_return: 475}
