# PPO on MuJoCo's Walker2d. Needs the mujoco extra.
normalization: absolute  # Hopper learns far better under these rules and their defaults
env:
  level: Walker2d-v5
  kwargs: {camera_name: track}  # or it leaves the image
  num_envs: 8
  normalize_observation: true
  normalize_reward: true
agent:
  type: PPO
  learning_rate: {from: 5e-4, to: 0}
  discount: 0.99
  rollout_steps_per_env: 256
  batch_size: 128
  epochs: 10
  initial_log_std: -0.5
schedule: {total_steps: 1_000_000, evaluate_every: 100_000, evaluation_episodes: 5}
expect: {min_return: 3000}
