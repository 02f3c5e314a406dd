# SAC sized for a CPU makes MuJoCo's Walker2d walk in minutes. Needs the mujoco extra.
env:
  level: Walker2d-v5
  kwargs: {camera_name: track}  # or it leaves the image
  num_envs: 8
  normalize_observation: true
  normalize_reward: true
agent:
  type: SAC
  learning_rate: {from: 2e-3, to: 1e-4}
  batch_size: 128
  n_step: 3
  # An update of the critics for two steps, and one of the actor for four.
  train_every: 64
  updates_per_train: 32
  updates_per_policy_update: 2
  target_update_rate: 0.01
  initial_temperature: 0.01
  target_entropy_per_dimension: -0.5
network: {hidden: [64, 64]}
schedule: {total_steps: 250_000, heatup_steps: 5000}
expect: {min_return: 2000}
