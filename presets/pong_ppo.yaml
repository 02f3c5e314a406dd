# PPO on Pong, from a small image of the playing field. Too long to confirm on two cores, so it has no expect.
env:
  type: Atari
  level: pong
  num_envs: 8
  sticky_actions: 0
  filters: {crop: {top: 34, bottom: 16}, resize: [52, 52]}  # under a third of the work of 84 by 84
agent:
  type: PPO
  learning_rate: 5e-4
  rollout_steps_per_env: 128
  batch_size: 128
  epochs: 4
  clip_range: 0.2
  value_weight: 0.5
schedule: {total_steps: 2e6, evaluation_episodes: 3}
