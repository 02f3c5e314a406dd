# PPO swings up the Control Suite's cart-pole. Needs the control extra.
normalization: absolute  # the rules under which its score was measured
env:
  type: ControlSuite
  level: cartpole:swingup
  frame_skip: 8
  num_envs: 4
  normalize_observation: true
  normalize_reward: true
agent:
  type: PPO
  learning_rate: {from: 2e-3, to: 0}
  discount: 0.97
  gae_lambda: 0.9
  rollout_steps_per_env: 125
  batch_size: 125
  epochs: 10
  initial_log_std: -0.3
# With half as many steps, two seeds in five fall short.
schedule: {total_steps: 40_000, evaluate_every: 0, evaluation_episodes: 10}
expect: {min_return: 700}
