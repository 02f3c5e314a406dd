# PQN plays MinAtar's Breakout, where random play scores about 0.4. Needs the minatar extra.
env: {type: Gym, level: MinAtar/Breakout-v1, num_envs: 32, normalize_reward: false}
agent:
  type: PQN
  learning_rate: {from: 1e-3, to: 0}
  rollout_steps_per_env: 32
  batch_size: 128
  epochs: 2
exploration: {epsilon: {from: 1, to: 0.02, steps: 50_000}}
schedule: {total_steps: 300_000, evaluate_every: 0, evaluation_episodes: 50}
expect: {min_return: 7}
