# PPO on Doom's basic level: step sideways until the monster is ahead, and shoot it.
normalization: absolute  # the rules under which its score was measured
env:
  type: Doom
  level: basic
  num_envs: 4
  kwargs: {screen_resolution: RES_160X120}
  filters: {resize: [45, 60], reward_scale: 0.01}
  normalize_observation: true
agent:
  type: PPO
  learning_rate: {from: 5e-4, to: 0}
  discount: 0.95
  rollout_steps_per_env: 128
  batch_size: 64
  entropy_weight: 0.01
network: {hidden: [128]}
schedule: {total_steps: 30_000, evaluate_every: 0, evaluation_episodes: 50}
expect: {min_return: 70}
